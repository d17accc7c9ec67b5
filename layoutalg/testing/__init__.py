"""Assertions, and Hypothesis strategies, for testing your own layouts. The strategies need the `testing` extra."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.testing.assertions import assert_inverse, assert_permutation, assert_same_layout
    from layoutalg.testing.conformance import ConformanceError, check_backend
    from layoutalg.testing.layout_strategies import composable_pairs, layouts, linear_layouts, permutations
    from layoutalg.testing.mma_strategies import mmas, tmem_copies
    from layoutalg.testing.operation_strategies import copies, faulty_operations, kernels, operations
    from layoutalg.testing.register_strategies import array_shapes, fragments, register_layouts, tiled_layouts, tilings
    from layoutalg.testing.sparse_strategies import sparse_matrices
    from layoutalg.testing.tile_strategies import tiles

__all__ = [
    "ConformanceError",
    "array_shapes",
    "assert_inverse",
    "assert_permutation",
    "assert_same_layout",
    "check_backend",
    "composable_pairs",
    "copies",
    "faulty_operations",
    "fragments",
    "kernels",
    "layouts",
    "linear_layouts",
    "mmas",
    "operations",
    "permutations",
    "register_layouts",
    "sparse_matrices",
    "tiled_layouts",
    "tiles",
    "tilings",
    "tmem_copies",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.testing.assertions": "assert_inverse assert_permutation assert_same_layout",
        "layoutalg.testing.conformance": "ConformanceError check_backend",
        "layoutalg.testing.layout_strategies": "composable_pairs layouts linear_layouts permutations",
        "layoutalg.testing.mma_strategies": "mmas tmem_copies",
        "layoutalg.testing.operation_strategies": "copies faulty_operations kernels operations",
        "layoutalg.testing.register_strategies": "array_shapes fragments register_layouts tiled_layouts tilings",
        "layoutalg.testing.sparse_strategies": "sparse_matrices",
        "layoutalg.testing.tile_strategies": "tiles",
    },
)
