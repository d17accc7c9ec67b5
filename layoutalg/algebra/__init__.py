"""`Layout` and its operations. Each returns a layout that satisfies its law, or raises `LayoutError`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
