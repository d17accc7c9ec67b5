"""Assertions, and Hypothesis strategies, for testing your own layouts. The strategies need the `testing` extra."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
