"""Questions about single elements that `check` must sometimes ask, answered without NumPy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from layoutalg.algebra.digits import bounds, evaluate, restrict, sums
from layoutalg.algebra.xor import scramble
from layoutalg.hardware.memory import LANES, THREADS, TMEM_LANE_STRIDE, WARPS
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import local_spans
from layoutalg.tiles.views import Span


def places(tile: Tile, spans: Sequence[Span] | None = None) -> Iterator[list[int]]:
    """For each copy of a memory tile, the layout's value at each element of the view, in row-major order."""
    layout = tile.storage.layout
    values = [layout.offset]
    for span in spans or local_spans(tile):
        steps = [evaluate(layout.digits[span.axis], at) for at in range(span.start, span.start + span.size)]
        values = [value + step for value in values for step in steps]
    for shift in sums(sum(layout.digits[len(tile.shape) :], ())):
        yield [scramble(layout.xor, value + shift) for value in values] if layout.xor else [v + shift for v in values]


def spread(tile: Tile) -> int:
    """The distance between the least and the greatest of the layout's values in the view."""
    layout, total = tile.storage.layout, 0
    if layout.xor:
        values = next(places(tile))
        return max(values) - min(values)
    for span in tile.spans:
        digits = layout.digits[span.axis]
        if window := restrict(digits, span.start, span.size):
            values = list(bounds(window[1]))
        else:
            values = [evaluate(digits, at) for at in range(span.start, span.start + span.size)]
        total += max(values) - min(values)
    return total


def holdings(fragment: Tile) -> list[list[int]]:
    """For each thread and slot, the row-major number in the view of the element held, or -1."""
    layout, spans = fragment.storage.layout, local_spans(fragment)
    strides = [prod(layout.radices[axis:]) for axis in range(len(spans))]
    box = product(
        *(range(s.start * strides[s.axis], (s.start + s.size) * strides[s.axis], strides[s.axis]) for s in spans)
    )
    number = {sum(element): at for at, element in enumerate(box)}
    held = [number.get(element, -1) for element in layout.values()]
    slots = len(held) // THREADS
    return [held[at : at + slots] for at in range(0, len(held), slots)]


def elements_by_warp(tile: Tile) -> list[set[int]]:
    """The elements of a fragment or of a TMEM tile that each warp can reach by itself."""
    if tile.storage.splat:
        return [set(range(prod(span.size for span in local_spans(tile))))] * WARPS
    if tile.memory == "registers":
        threads = holdings(tile)
        return [set().union(*threads[at : at + LANES]) - {-1} for at in range(0, THREADS, LANES)]
    reached: list[set[int]] = [set() for _ in range(WARPS)]
    for copy in places(tile):
        for element, place in enumerate(copy):
            reached[place // TMEM_LANE_STRIDE // LANES].add(element)
    return reached


def coordinates(tile: Tile, element: int) -> tuple[int, ...]:
    sizes = [span.size for span in local_spans(tile)]
    return tuple(element // prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


def holds_pairs(fragment: Tile, offsets: list[int]) -> bool:
    """Whether each aligned pair of `offsets` is stored from one thread, and from the same two slots in all."""
    seen: set[int] = set()
    roles: dict[int, tuple[int, int | None]] = {}
    for held in holdings(fragment):
        slot_of: dict[int, int] = {}
        for slot, element in enumerate(held):
            if element >= 0 and element not in seen:
                seen.add(element)
                slot_of[offsets[element]] = slot
        for offset, slot in slot_of.items():
            role = offset & 1, slot_of.get(offset ^ 1)
            if role[1] is None or roles.setdefault(slot, role) != role:
                return False
    return True
