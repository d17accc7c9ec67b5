"""Layouts to and from JAX and Triton. Neither is imported until it is needed."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
