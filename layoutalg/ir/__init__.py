"""Operations, which say what to do, and plans, which say how. Backends translate `Plan.program`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
