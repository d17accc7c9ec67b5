"""Cuts one axis of a tile into the windows that single instructions read."""

from __future__ import annotations

from functools import lru_cache

from layoutalg.algebra.digits import Digit, Digits, evaluate, extent_of, merge, restrict, split, sums
from layoutalg.algebra.layout import Layout, trusted
from layoutalg.tiles import Tile

# These are plain tuples because `check` builds dozens of them for each MMA.
Axis = tuple[Digits, int, int]  # the parent's digits, and the start and count of one CTA's part of the view
Run = tuple[int, Digits | None, Digits]  # windows of one shape: the first's place, its digits if regular, the repeats


def axis_of(tile: Tile, layout: Layout, at: int) -> Axis:
    axis, start, count, _ = tile.spans[at]
    return layout.digits[axis], start, count // 2 if axis == tile.storage.cta_split else count


@lru_cache(maxsize=512)  # a sweep combines few axes in many ways
def cut(axis: Axis, size: int) -> tuple[Run, ...]:
    """The windows of `size` elements that cover the axis, in order. Regular ones make one run, however many."""
    digits, start, count = axis
    whole = restrict(digits, start, count)
    if whole is not None:
        if count == size:
            return ((*whole, ()),)
        if parts := split(whole[1], size):
            return ((whole[0], *parts),)
    return tuple((*window(digits, at, size), ()) for at in range(start, start + count, size))


@lru_cache(maxsize=512)
def window(digits: Digits, start: int, count: int, block: int = 1) -> tuple[int, Digits | None]:
    """A window's place and digits. One that stops inside a `block` has those of the whole blocks that it touches."""
    found = restrict(digits, start, count)
    if found is None and count % block and start + (count := count + -count % block) <= extent_of(digits):
        found = restrict(digits, start, count)
    return found or (evaluate(digits, start), None)


def block_stride(digits: Digits | None, block: Digit) -> int | None:
    """`s` such that `digits` are blocks of the digit `block`, `s` apart; 0 for one block. None if there is no `s`.

    >>> block_stride(((8, 64), (16, 1024)), (8, 64)), block_stride(((128, 64),), (8, 64))
    (1024, 512)
    """
    extent, stride = block
    if not digits or digits[0][1] != stride:
        return None
    if len(digits) == 1:
        return 0 if digits[0][0] <= extent else extent * stride
    return digits[1][1] if len(digits) == 2 and digits[0][0] == extent else None


def starts(runs: tuple[Run, ...]) -> list[int]:
    return [start for base, _, repeats in runs for start in sums(repeats, base)]


def without_xor(layout: Layout) -> Layout | None:
    """The same layout as a sum of strides, if its XOR map only moves bits."""
    if not layout.xor:
        return layout
    if any(extent.bit_count() != 1 for extent in layout.shape):
        return None
    origin, place, axes = layout.packed(0), 1, []
    for extent in layout.shape:
        axes.append(merge((2, layout.packed(place << bit) - origin) for bit in range(extent.bit_length() - 1)))
        place *= extent
    plain = trusted(layout.inputs, tuple(axes), layout.outputs, layout.radices, origin)
    return plain if plain == layout else None
