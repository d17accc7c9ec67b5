"""A Pallas ref as a view: its chain of `.at[...]` and transposes becomes one window of its
allocation.

For `s.at[stage].at[:, pl.ds(64, 32)].T`, axis 0 is dropped at `stage`, axis 1 is whole, axis 2 has
32 elements from 64, and the order is (2, 1). Dropped axes move the address. The rest slices the
view, which knows tiling and swizzle.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs

import layoutalg as la
from layoutalg.backend import BAD_ARGUMENT
from layoutalg_mosaic._jax import Value, arith, ir, jax, mgpu, tcgen05, utils
from layoutalg_mosaic._jax.pallas import Ref, pl
from layoutalg_mosaic.analysis import constant_of
from layoutalg_mosaic.conventions import operand_view
from layoutalg_mosaic.guards import require_start
from layoutalg_mosaic.memrefs import is_memref
from layoutalg_mosaic.operands import constant, word_of
from layoutalg_mosaic.views import Moving, View, scalar_of, view


@attrs.frozen(eq=False)
class Described:
    """What `view` returns. `ref` is Pallas's while a kernel is traced, and then a `Ref`."""

    ref: Any
    tile: la.Tile

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile.shape

    @property
    def dtype(self) -> Any:
        return jax.numpy.dtype(self.tile.storage.element.numpy_name)

    @property
    def source(self) -> Any:
        return self.ref.source


class Window(NamedTuple):
    """`starts` and `sizes` have an entry for each axis of the allocation, dropped or not."""

    starts: list[Any]
    sizes: list[int]
    order: list[int]  # the axes that remain

    @property
    def dropped(self) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if axis not in self.order]


def window_of(ref: Ref) -> Window:
    starts: list[Any] = [0] * len(ref.shape)
    sizes, order = list(ref.shape), list(range(len(ref.shape)))
    for step in ref.steps:
        if isinstance(step, list):  # a transpose
            order = [order[axis] for axis in step]
            continue
        for axis, entry in zip(list(order), step, strict=True):
            if not isinstance(entry, pl.Slice):  # an integer drops its axis
                order.remove(axis)
                entry = pl.Slice(entry, 1)
            if entry.stride != 1 or not isinstance(entry.size, int):
                raise BAD_ARGUMENT.error(
                    "a ref's slice must have stride 1 and a size that is known when it is traced"
                )
            starts[axis] = _sum(starts[axis], scalar_of(entry.start, least=None))
            sizes[axis] = entry.size
    return Window(starts, sizes, order)


def _sum(first: Any, second: Any) -> Any:
    """The sum of two starts. It emits an addition only where one is needed."""
    known_first, known_second = constant_of(first), constant_of(second)
    if known_first is not None and known_second is not None:
        return known_first + known_second
    if known_first == 0:
        return second
    if known_second == 0:
        return first
    return arith.addi(word_of(first), word_of(second))


def _as_index(start: Any) -> Any:
    if isinstance(start, int):
        return start
    return arith.index_castui(ir.IndexType.get(), word_of(start))


def is_global(ref: Ref | Described) -> bool:
    return is_memref(ref.source) and not utils.is_smem_ref(ref.source)


def _require_inside(ref: Ref, window: Window, axes: Iterable[int]) -> None:
    """For the axes that move the address, and so are no part of any plan."""
    for axis in axes:
        last = ref.shape[axis] - window.sizes[axis]
        if last < 0:
            raise BAD_ARGUMENT.error(
                f"a slice of {window.sizes[axis]} does not fit axis {axis} of {ref.shape}"
            )
        require_start(
            window.starts[axis],
            range(last + 1),
            f"the index of axis {axis} of a ref of shape {ref.shape}",
        )


def _described_view(ref: Ref, tile: la.Tile) -> View:
    if ref.swizzle is not None or ref.tiling_rank:
        raise BAD_ARGUMENT.error(
            "a ref with transforms describes itself; allocate it with none to give it a tile"
        )
    window = window_of(ref)
    if window.order != sorted(window.order):
        raise BAD_ARGUMENT.error("a transposed ref cannot be given a tile; transpose the tile")
    _require_inside(ref, window, range(len(ref.shape)))
    if isinstance(ref.source, tcgen05.TMEMRef):
        if window.sizes[-2:] != list(ref.shape[-2:]):
            raise BAD_ARGUMENT.error("a slice of TMEM cannot be given a tile; slice the tile")
        return view(_tmem_part(ref, window), tile=tile)
    if window.sizes == list(ref.shape):
        return view(ref.source, tile=tile)
    index = [_as_index(start) for start in window.starts]
    for axis in window.order:
        index[axis] = mgpu.ds(index[axis], window.sizes[axis])
    return view(_sliced(ref.source, tuple(index)), tile=tile)


def view_of(ref: Ref | Described, *, dtype: Any = None, unit_axes: int = 0) -> View:
    """`ref` as a view, with `unit_axes` more axes of extent 1 in front."""
    if isinstance(ref, Described):
        return _described_view(ref.ref, ref.tile)
    window = window_of(ref)
    _require_inside(ref, window, window.dropped)
    if isinstance(ref.source, tcgen05.TMEMRef):
        source, stored = _tmem_part(ref, window), {}
    else:
        source = _memref_part(ref, window)
        stored = {"swizzle": ref.swizzle, "tiling_rank": ref.tiling_rank}
    for _ in range(unit_axes):
        source = utils.memref_unsqueeze(source, 0)
    whole = operand_view(source, is_signed=utils.is_signed(ref.dtype), dtype=dtype, **stored)
    kept = sorted(window.order)
    slices = [Moving(window.starts[axis], window.sizes[axis], None, None) for axis in kept]
    in_front = [slice(None)] * unit_axes
    part = whole[(*in_front, *slices)]
    order = list(range(unit_axes))
    order += [unit_axes + kept.index(axis) for axis in window.order]
    return View(part.tile.transpose(*order), source, part.starts)


def scratch_of(ref: Ref | None) -> Value:
    """The bytes of a ref, whatever its tiling and swizzle."""
    if ref is None:
        return None
    if not is_memref(ref.source):
        return ref.source  # which is refused where scratch is checked
    window, untiled = window_of(ref), len(ref.shape) - ref.tiling_rank
    if window.sizes[untiled:] != list(ref.shape[untiled:]):
        raise BAD_ARGUMENT.error(
            "scratch may be tiled, but then only its untiled axes can be sliced"
        )
    _require_inside(ref, window, range(untiled))
    axes = zip(window.starts, window.sizes, strict=True)
    slices = [mgpu.ds(_as_index(start), size) for start, size in axes]
    if window.sizes == list(ref.shape):
        return ref.source
    return utils.memref_slice(ref.source, tuple(slices[:untiled]))


def _memref_part(ref: Ref, window: Window) -> Any:
    """The allocation without the axes that `window` drops."""
    if not window.dropped:
        return ref.source
    untiled = len(ref.shape) - ref.tiling_rank
    if max(window.dropped) >= untiled:
        raise BAD_ARGUMENT.error("an integer index cannot drop a tiled axis; use pl.ds(index, 1)")
    entries: list[Any] = [slice(None)] * untiled
    for axis in window.dropped:
        entries[axis] = _as_index(window.starts[axis])
    return _sliced(ref.source, tuple(entries))


def _sliced(source: Any, index: tuple[Any, ...]) -> Any:
    if isinstance(source, utils.MultimemRef):
        return utils.MultimemRef(utils.memref_slice(source.ref, index))
    return utils.memref_slice(source, index)


def _tmem_part(ref: Ref, window: Window) -> Any:
    """Pallas lays the matrices of a batch side by side."""
    batch, matrix, whole = ref.shape[:-2], ref.shape[-2:], ref.source
    if window.dropped != list(range(len(batch))):
        raise BAD_ARGUMENT.error(
            "a ref in TMEM must be a matrix: index each batch axis, and slice rows and columns"
        )
    address, stride = whole.address, whole.layout.cols_in_shape(matrix, utils.bitwidth(whole.dtype))
    for axis in reversed(range(len(batch))):
        address = arith.addi(address, arith.muli(word_of(window.starts[axis]), constant(stride)))
        stride *= batch[axis]
    return tcgen05.TMEMRef(address, matrix, whole.dtype, whole.layout)
