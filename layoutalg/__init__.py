"""Exact layout algebra, verified data-movement plans and tcgen05 code for NVIDIA Blackwell."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.diagnostics import Fix as Fix
    from layoutalg.diagnostics import LayoutError as LayoutError
    from layoutalg.diagnostics import Problem as Problem
    from layoutalg.diagnostics import Report as Report
    from layoutalg.diagnostics import VerificationError as VerificationError

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        ".": "algebra diagnostics hardware ir scales sim sparse testing viz",
        "layoutalg.diagnostics": "Fix LayoutError Problem Report VerificationError",
        "layoutalg.algebra": "Layout compose coalesce complement right_inverse left_inverse logical_divide "
        "logical_product",
        "layoutalg.tiles": "Splat Strided Tiled Replicated Tiling named Fragment SmemTile GmemTile TmemTile Tile "
        "DynamicSlice tmem_layout",
        "layoutalg.interop": "from_jax to_jax from_triton to_triton",
        "layoutalg.ir": "Copy Mma ReduceLoad Kernel Plan",
        "layoutalg.planning": "check plan simulate",
        "layoutalg.backend": "Backend get_backend",
    },
)
