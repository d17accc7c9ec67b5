"""Tells the simulator the swizzle and tiling of each store to shared memory, which PTX does not show.

They are appended to the name of the store's source file. So they reach the line table, and the
kernel's instructions stay as they are. A frame of their own would not do: of a chain of calls, the
compiler keeps only the two ends.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from jax.experimental.mosaic.gpu import fragmented_array, utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

_STORE_TILED = fragmented_array.FragmentedArray.store_tiled
_NO_SWIZZLE = 16
# In the text of a location, whose innermost comes first.
_END_OF_FILE = re.compile(r'(?=":\d+:\d+)')


def declaring_stores() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(fragmented_array.FragmentedArray, "store_tiled", _store_tiled)


def _store_tiled(array: Any, ref: Any, swizzle: int | None, *rest: Any, **options: Any) -> Any:
    tiling_rank = rest[1] if len(rest) > 1 else options.get("tiling_rank")
    note = _note(ref, swizzle, tiling_rank)
    with _noting(note) if note else contextlib.nullcontext():
        return _STORE_TILED(array, ref, swizzle, *rest, **options)


def _note(ref: Any, swizzle: int | None, tiling_rank: int | None) -> str | None:
    """None unless `ref` is shared memory in tiles of two dimensions."""
    if not isinstance(ref, ir.Value) or not utils.is_smem_ref(ref):  # a multimem ref is no value
        return None
    shape, (strides, _) = ref.type.shape, ref.type.get_strides_and_offset()
    if (tiling_rank or len(shape) // 2) != 2 or len(shape) < 4 or min(*strides, *shape) < 1:
        return None
    row_axis, column_axis = (-2, -1) if strides[-1] == 1 else (-1, -2)
    if strides[column_axis] != 1 or min(shape[-2:]) == 1:
        return None
    bits, tile_axis = utils.bitwidth(ref.type.element_type), row_axis - 2
    pitch = strides[row_axis] * bits // 8
    between = strides[tile_axis] * bits // 8 if shape[tile_axis] > 1 else 0
    width = 0 if swizzle in (None, _NO_SWIZZLE) else int(swizzle or 0)
    return f"#swizzle={width},rows={shape[row_axis]},pitch={pitch},between={between}"


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    # A raw kernel's operations take their lines from the stack, which only making one will show.
    sample = arith.ConstantOp(ir.IndexType.get(), 0)
    text = _END_OF_FILE.sub(note, str(sample.location), count=1)
    sample.erase()
    from_stack = ir._globals.loc_tracebacks_enabled()
    ir._globals.set_loc_tracebacks_enabled(False)
    try:
        with ir.Module.parse(f"module {{}} {text}").operation.location:
            yield
    finally:
        ir._globals.set_loc_tracebacks_enabled(from_stack)
