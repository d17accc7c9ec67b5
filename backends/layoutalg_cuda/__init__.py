"""Plans as self-contained CUDA C++ with inline PTX."""

from layoutalg_cuda.backend import CudaBackend, compile_source

__all__ = ["CudaBackend", "compile_source"]
