"""Checkpoints in .safetensors files, with tensors that are compressed or quantised for tcgen05."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
