"""Layouts to and from JAX and Triton. Neither is imported until it is needed."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.interop.mosaic import from_jax, to_jax
    from layoutalg.interop.triton import TritonBases, from_triton, to_triton

__all__ = ["TritonBases", "from_jax", "from_triton", "to_jax", "to_triton"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {"layoutalg.interop.mosaic": "from_jax to_jax", "layoutalg.interop.triton": "TritonBases from_triton to_triton"},
)
