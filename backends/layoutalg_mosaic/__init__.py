"""Plans as NVVM, through Mosaic GPU: as kernels of their own, or inside yours."""

from layoutalg_mosaic.compiler import compile_ptx, jit_ptx

__all__ = ["compile_ptx", "jit_ptx"]
