"""Block scale factors for MXFP8, MXFP4 and NVFP4, on the host and in every memory."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
