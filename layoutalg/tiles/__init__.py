"""Tiles: a logical shape, a dtype and a layout, in registers or in shared, global or tensor memory."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
