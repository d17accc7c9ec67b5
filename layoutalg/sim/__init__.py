"""One simulated GPU, with two front ends: `ProgramRun` for plans and `run_ptx` for compiled kernels."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
