"""Layout conversions, and TMEM loads and stores in any layout, inside a Pallas kernel under either lowering semantics.

A layout is Pallas's, Mosaic GPU's or ours. Pallas infers layouts only after tracing, so an array's own is given as
`source`. `scratch` is a ref in shared memory, as for `layoutalg_mosaic.to_layout`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import layoutalg as la
from layoutalg.backend import BAD_ARGUMENT
from layoutalg_mosaic import embedding
from layoutalg_mosaic._jax import jax, tcgen05, utils
from layoutalg_mosaic._jax.pallas import FixedLayout, pl, plgpu, tmem_address, tmem_layout_of
from layoutalg_mosaic.origins import blaming, current_call
from layoutalg_mosaic.views import Moving

__all__ = ["layout_of", "load", "store", "to_layout"]


@blaming()
def layout_of(layout: Any, shape: tuple[int, ...]) -> FixedLayout:
    """Any register layout as one that `plgpu.layout_cast` and `plgpu.load` take, for an array of `shape`."""
    return FixedLayout(embedding.jax_layout(layout, la.Fragment(shape, "u32", layout)))


@blaming()
def to_layout(x: Any, layout: Any, scratch: Any = None, *, source: Any) -> jax.Array:
    """`x`, which has the layout `source`, in `layout`."""
    target = layout_of(layout, _shape_of(x))
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, target)
    return _inline(
        lambda arrays, scratch: embedding.to_layout(arrays[0], target.layout, scratch), [(x, source)], scratch, result
    )


@blaming()
def load(ref: Any, layout: Any, index: Any = None, scratch: Any = None) -> jax.Array:
    """`ref[index]` in `layout`, for a ref in TMEM. Call `plgpu.wait_load_tmem` before overwriting what it read.

    `index` holds slices, `pl.ds` or `layoutalg_mosaic.dynamic_slice`, along rows as well as columns.
    """
    part = _Part(ref, index)
    target = layout_of(layout, part.shape)

    def body(scalars: list[Any], scratch: Any) -> Any:
        tmem, index = part.lowered(scalars)
        return embedding.load(tmem, target.layout, index, scratch, is_signed=utils.is_signed(ref.dtype))

    return _inline(body, part.scalars, scratch, plgpu.ShapeDtypeStruct(part.shape, ref.dtype, target))


@blaming()
def store(x: Any, ref: Any, index: Any = None, scratch: Any = None, *, source: Any) -> None:
    """`ref[index] = x`, for `x` in the layout `source` and a ref in TMEM. Call `plgpu.commit_tmem` before an MMA."""
    part = _Part(ref, index)

    def body(arrays: list[Any], scratch: Any) -> None:
        tmem, index = part.lowered(arrays[1:])
        embedding.store(arrays[0], tmem, index, scratch=scratch, is_signed=utils.is_signed(ref.dtype))

    _inline(body, [(x, source), *part.scalars], scratch, None)


def _shape_of(x: Any) -> tuple[int, ...]:
    if not isinstance(x, jax.Array):
        raise BAD_ARGUMENT.error(f"expected an array inside a Pallas kernel, not {x!r}")
    return tuple(x.shape)


class _Part:
    """A TMEM ref and an index, split into what is static and the scalars that must be passed to the kernel's code."""

    def __init__(self, ref: Any, index: Any) -> None:
        self.layout = tmem_layout_of(ref)
        if self.layout is None or len(ref.shape) != 2:
            raise BAD_ARGUMENT.error(f"expected a Pallas ref to a matrix in TMEM, not {ref!r}")
        self.whole = jax.ShapeDtypeStruct(ref.shape, ref.dtype)
        entries = () if index is None else index if type(index) is tuple else (index,)
        self.entries = [_entry_of(entry) for entry in entries]
        starts = [jax.numpy.int32(entry.start) for entry in self.entries if isinstance(entry, Moving)]
        self.scalars = [(scalar, None) for scalar in (tmem_address(ref, self.layout), *starts)]
        sizes = tuple(slice(0, entry.size) if isinstance(entry, Moving) else entry for entry in self.entries)
        self.shape = la.GmemTile(ref.shape, "u8")[sizes].shape

    def lowered(self, scalars: list[Any]) -> tuple[Any, tuple[Any, ...]]:
        address, starts = scalars[0].registers.item(), iter(scalars[1:])
        ref = tcgen05.TMEMRef(address, self.whole.shape, utils.dtype_to_ir_type(self.whole.dtype), self.layout)
        return ref, tuple(one._replace(start=next(starts)) if isinstance(one, Moving) else one for one in self.entries)


def _entry_of(entry: Any) -> Any:
    if isinstance(entry, pl.Slice):
        if entry.stride != 1:
            raise BAD_ARGUMENT.error(f"a slice of TMEM has stride 1, not {entry.stride}")
        entry = Moving(entry.start, entry.size, None, None)
    if isinstance(entry, Moving) and isinstance(entry.start, int):
        return slice(entry.start, entry.start + entry.size)
    return entry


def _inline(body: Callable[[list[Any], Any], Any], arrays: list[tuple[Any, Any]], scratch: Any, result: Any) -> Any:
    """Calls `body` when the kernel is lowered, with each (array, layout) as a `FragmentedArray`. Scalars have none."""
    call, refs = current_call(), [] if scratch is None else [scratch]
    layouts = [plgpu.Layout.WG_SPLAT(()) if one is None else layout_of(one, _shape_of(x)) for x, one in arrays]
    values = [plgpu.layout_cast(x, one) if x.shape else x for (x, _), one in zip(arrays, layouts, strict=True)]

    def lowered(context: Any, *operands: Any) -> Any:
        with blaming(call):
            return body(list(operands[: len(values)]), operands[-1] if refs else None)

    types = (*layouts, *(plgpu.RefType() for _ in refs))
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(lowered)(*values, *refs)
