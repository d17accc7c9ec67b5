"""What a backend is, how one is found, and the parts that every backend needs, errors among them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
