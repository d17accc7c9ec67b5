"""The cause of an error from layoutalg or from Mosaic GPU, whose limit it is, and code that works."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
