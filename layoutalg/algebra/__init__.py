"""`Layout` and its operations. Each returns a layout that satisfies its law, or raises `LayoutError`."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.algebra.axes import broadcast, reduce, reshape, slice_layout, transpose
    from layoutalg.algebra.comparison import first_difference
    from layoutalg.algebra.complements import complement
    from layoutalg.algebra.composition import coalesce, compose
    from layoutalg.algebra.inverses import left_inverse, right_inverse
    from layoutalg.algebra.layout import Layout
    from layoutalg.algebra.products import (
        blocked_product,
        logical_divide,
        logical_product,
        raked_product,
        tiled_divide,
        tiled_product,
        zipped_divide,
        zipped_product,
    )
    from layoutalg.algebra.queries import contiguous_run, cosize, is_injective, is_surjective, preimages
    from layoutalg.algebra.recasting import recast
    from layoutalg.algebra.xor import swizzle_xor

__all__ = [
    "Layout",
    "blocked_product",
    "broadcast",
    "coalesce",
    "complement",
    "compose",
    "contiguous_run",
    "cosize",
    "first_difference",
    "is_injective",
    "is_surjective",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "preimages",
    "raked_product",
    "recast",
    "reduce",
    "reshape",
    "right_inverse",
    "slice_layout",
    "swizzle_xor",
    "tiled_divide",
    "tiled_product",
    "transpose",
    "zipped_divide",
    "zipped_product",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.algebra.layout": "Layout",
        "layoutalg.algebra.xor": "swizzle_xor",
        "layoutalg.algebra.composition": "coalesce compose",
        "layoutalg.algebra.complements": "complement",
        "layoutalg.algebra.inverses": "left_inverse right_inverse",
        "layoutalg.algebra.products": "blocked_product logical_divide logical_product raked_product tiled_divide "
        "tiled_product zipped_divide zipped_product",
        "layoutalg.algebra.axes": "broadcast reduce reshape slice_layout transpose",
        "layoutalg.algebra.recasting": "recast",
        "layoutalg.algebra.comparison": "first_difference",
        "layoutalg.algebra.queries": "contiguous_run cosize is_injective is_surjective preimages",
    },
)
