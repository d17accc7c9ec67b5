"""Plans as NVVM, through Mosaic GPU: as kernels of their own, or inside yours."""

from layoutalg_mosaic.compiler import compile_ptx, jit_ptx
from layoutalg_mosaic.kernels import MosaicBackend

__all__ = ["MosaicBackend", "compile_ptx", "jit_ptx"]
