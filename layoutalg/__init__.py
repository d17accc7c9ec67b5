"""Exact layout algebra, verified data-movement plans and tcgen05 code for NVIDIA Blackwell."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.algebra import Layout as Layout
    from layoutalg.algebra import blocked_product as blocked_product
    from layoutalg.algebra import broadcast as broadcast
    from layoutalg.algebra import coalesce as coalesce
    from layoutalg.algebra import complement as complement
    from layoutalg.algebra import compose as compose
    from layoutalg.algebra import contiguous_run as contiguous_run
    from layoutalg.algebra import cosize as cosize
    from layoutalg.algebra import first_difference as first_difference
    from layoutalg.algebra import is_injective as is_injective
    from layoutalg.algebra import is_surjective as is_surjective
    from layoutalg.algebra import left_inverse as left_inverse
    from layoutalg.algebra import logical_divide as logical_divide
    from layoutalg.algebra import logical_product as logical_product
    from layoutalg.algebra import preimages as preimages
    from layoutalg.algebra import raked_product as raked_product
    from layoutalg.algebra import recast as recast
    from layoutalg.algebra import reduce as reduce
    from layoutalg.algebra import reshape as reshape
    from layoutalg.algebra import right_inverse as right_inverse
    from layoutalg.algebra import slice_layout as slice_layout
    from layoutalg.algebra import swizzle_xor as swizzle_xor
    from layoutalg.algebra import tiled_divide as tiled_divide
    from layoutalg.algebra import tiled_product as tiled_product
    from layoutalg.algebra import transpose as transpose
    from layoutalg.algebra import zipped_divide as zipped_divide
    from layoutalg.algebra import zipped_product as zipped_product
    from layoutalg.diagnostics import Fix as Fix
    from layoutalg.diagnostics import LayoutError as LayoutError
    from layoutalg.diagnostics import Problem as Problem
    from layoutalg.diagnostics import Report as Report
    from layoutalg.diagnostics import VerificationError as VerificationError
    from layoutalg.interop import from_jax as from_jax
    from layoutalg.interop import to_jax as to_jax
    from layoutalg.ir import Copy as Copy
    from layoutalg.ir import Kernel as Kernel
    from layoutalg.ir import Mma as Mma
    from layoutalg.ir import Plan as Plan
    from layoutalg.ir import ReduceLoad as ReduceLoad
    from layoutalg.planning import check as check
    from layoutalg.planning import plan as plan
    from layoutalg.planning import simulate as simulate
    from layoutalg.tiles import DynamicSlice as DynamicSlice
    from layoutalg.tiles import Fragment as Fragment
    from layoutalg.tiles import GmemTile as GmemTile
    from layoutalg.tiles import Replicated as Replicated
    from layoutalg.tiles import SmemTile as SmemTile
    from layoutalg.tiles import Splat as Splat
    from layoutalg.tiles import Strided as Strided
    from layoutalg.tiles import Tile as Tile
    from layoutalg.tiles import Tiled as Tiled
    from layoutalg.tiles import Tiling as Tiling
    from layoutalg.tiles import TmemTile as TmemTile
    from layoutalg.tiles import Unreduced as Unreduced
    from layoutalg.tiles import layout_names as layout_names
    from layoutalg.tiles import named as named
    from layoutalg.tiles import tmem_layout as tmem_layout
    from layoutalg.tiles.registers import RegisterLayout as RegisterLayout
    from layoutalg.tiles.tmem_tiled import TmemTiled as TmemTiled

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        ".": "algebra diagnostics hardware interop ir planning scales sim sparse testing viz",
        "layoutalg.diagnostics": "Fix LayoutError Problem Report VerificationError",
        "layoutalg.algebra": "Layout blocked_product broadcast coalesce complement compose contiguous_run "
        "cosize first_difference is_injective is_surjective left_inverse "
        "logical_divide logical_product preimages raked_product recast reduce "
        "reshape right_inverse slice_layout swizzle_xor tiled_divide tiled_product "
        "transpose zipped_divide zipped_product",
        "layoutalg.tiles": "Splat Strided Tiled Replicated Tiling named Fragment SmemTile GmemTile TmemTile Tile "
        "DynamicSlice Unreduced layout_names tmem_layout",
        "layoutalg.tiles.registers": "RegisterLayout Unreduced",
        "layoutalg.tiles.named": "layout_names",
        "layoutalg.tiles.tmem_tiled": "TmemTiled",
        "layoutalg.interop": "from_jax to_jax from_triton to_triton",
        "layoutalg.ir": "Copy Mma ReduceLoad Kernel Plan",
        "layoutalg.planning": "check plan simulate",
        "layoutalg.backend": "Backend get_backend",
    },
)
