"""Questions about single elements that `check` must sometimes ask, answered without NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from layoutalg.algebra.boxes import box_spread, box_values
from layoutalg.algebra.layout import unpack
from layoutalg.hardware.memory import LANES, TMEM_LANE_STRIDE, WARPS
from layoutalg.tiles import Fragment, Tile
from layoutalg.tiles.tile import local_shape, local_spans
from layoutalg.tiles.tiling import Tiling


def places(tile: Tile) -> Iterator[list[int]]:
    """For each copy of a memory tile, the layout's value at each element of the view, in row-major order."""
    layout, rank = tile.storage.layout, len(tile.shape)
    if len(layout.inputs) == rank:
        yield box_values(layout, local_spans(tile))
    else:
        yield from (box_values(layout, [(rank, copy, 1), *local_spans(tile)]) for copy in range(layout.shape[rank]))


def spread(tile: Tile) -> int:
    """The distance between the least and the greatest of the layout's values in the view."""
    return box_spread(tile.storage.layout, local_spans(tile))


def holdings(fragment: Tile) -> list[list[int]]:
    """For each thread and slot, the row-major number in the view of the element held, or -1."""
    layout = fragment.storage.layout
    row_major = Tiling(()).bind(local_shape(fragment.parent))
    number = {element: at for at, element in enumerate(box_values(row_major, local_spans(fragment)))}
    held, slots = [number.get(element, -1) for element in layout.values()], layout.shape[0]
    return [held[at : at + slots] for at in range(0, len(held), slots)]


def elements_by_warp(tile: Tile) -> list[set[int]]:
    """The elements of a fragment or of a TMEM tile that each warp can reach by itself."""
    if isinstance(tile, Fragment):
        if tile.storage.splat:
            return [set(range(prod(local_shape(tile))))] * tile.warps
        threads = holdings(tile)
        return [set().union(*threads[at : at + LANES]) - {-1} for at in range(0, len(threads), LANES)]
    reached: list[set[int]] = [set() for _ in range(WARPS)]
    for copy in places(tile):
        for element, place in enumerate(copy):
            reached[place // TMEM_LANE_STRIDE // LANES].add(element)
    return reached


def coordinates(tile: Tile, element: int) -> tuple[int, ...]:
    return unpack(element, local_shape(tile)[1:])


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
