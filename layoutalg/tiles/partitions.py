"""CuTe's two ways to cut up a tile, as layouts that our tiles take: among threads, and among instructions."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from layoutalg.algebra.digits import Digits, places_of
from layoutalg.algebra.layout import OFFSET, Layout, mode_names, output_places, require_layout, trusted, with_inputs
from layoutalg.diagnostics.arguments import integers
from layoutalg.diagnostics.rules.tiles import TILE_LAYOUT
from layoutalg.hardware.memory import LANES


def from_thread_value(layout: Layout | str, shape: Sequence[int]) -> Layout:
    """A fragment's layout, from CuTe's map of (thread, value) to the column-major index in a tile of `shape`.

    Value `v` of thread `t` is slot `v` of lane `t % 32` in warp `t // 32`. Modes after the first all count values, and
    basis strides may give the coordinates directly.

    >>> from_thread_value("((4,8),(2,2)):((32,1),(16,8))", (16, 8))(slot=3, lane=5, warp=0)
    (9, 3)
    """
    from layoutalg.algebra import compose  # noqa: PLC0415 - start-up time
    from layoutalg.algebra.composition_general import output_bounds  # noqa: PLC0415 - start-up time

    layout = Layout.from_cute(layout) if isinstance(layout, str) else layout
    require_layout(layout, "a thread-value layout that is not text")
    extents = integers(shape, "the shape", 1)
    if not extents or len(layout.inputs) < 2 or layout.shape[0] % LANES:
        raise TILE_LAYOUT.error(
            f"a thread-value layout has a mode of whole warps of {LANES} threads, then the values, and a tile with at "
            f"least one axis; these are {layout.shape} and {extents}"
        )
    axes, is_index = mode_names(len(extents)), len(layout.outputs) == 1
    ranges = [output_bounds(layout, at) for at in range(len(layout.outputs))]
    limits = (prod(extents),) if is_index else extents
    if len(ranges) != len(limits) or any(low < 0 or high >= n for (low, high), n in zip(ranges, limits, strict=True)):
        reach = ", ".join(f"{low} to {high}" for low, high in ranges)
        raise TILE_LAYOUT.error(f"the thread-value layout gives {reach}, which is not inside a tile of {extents}")
    threads = layout.shape[0]
    index = Layout(
        {"slot": [(layout.size // threads, threads)], "lane": [(LANES, 1)], "warp": [(threads // LANES, LANES)]}
    )
    digits = tuple((digit,) for digit in zip(extents, output_places(extents[1:]), strict=True))
    renamed = trusted(
        layout.inputs, layout.digits, OFFSET if is_index else axes, layout.radices, layout.offset, layout.xor
    )
    return compose(trusted(axes, digits, axes, extents[1:]), compose(renamed, index))


def unpartitioned(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The layout of a whole tile of `shape`, if `layout` has it as (one instruction's part, repeats along each axis).

    That is how CuTe gives an MMA's operand, and how `tiled_divide` leaves a tile.

    >>> unpartitioned(Layout.from_cute("((96,16),1,4):((64,1),0,16)"), (96, 64)).to_cute()
    '((96,1),(16,4)):((64,0),(1,16))'
    """
    rank = len(shape)
    if len(layout.inputs) <= rank or layout.size != prod(shape) or prod(layout.shape[rank + 1 :]) != 1:
        return None
    part, axes = layout.digits[0], list[Digits]()
    for extent, count, repeats in zip(shape, layout.shape[1:], layout.digits[1:], strict=False):
        places = places_of(size for size, _ in part)
        if extent % count or extent // count not in places:
            return None
        used = places.index(extent // count)
        axes.append(part[:used] + repeats)
        part = part[used:]
    return with_inputs(layout, tuple(axes))
