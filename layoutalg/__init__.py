"""Exact layout algebra, verified data-movement plans and tcgen05 code for NVIDIA Blackwell."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
