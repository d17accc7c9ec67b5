"""A tile's view as the tables that routes work on."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

import numpy as np

from layoutalg.hardware.memory import SECTOR_BYTES, TMEM_LANE_STRIDE, TMEM_LANES, VECTOR_BYTES, WORD_BITS
from layoutalg.ir.index import binary
from layoutalg.ir.instructions import Jump
from layoutalg.ir.naming import name_of
from layoutalg.planning.allocation import owned_columns
from layoutalg.planning.copy_rules import MAX_SPAN
from layoutalg.planning.movement.access import AddressTable
from layoutalg.planning.movement.code import NOTHING, Code, Ints
from layoutalg.planning.movement.starts import shift_of
from layoutalg.planning.movement.tmem import KEEP, QUARTERS, ZERO, Cells
from layoutalg.tiles import GmemTile, SmemTile, Tile, TmemTile, tables
from layoutalg.tiles.tile import is_whole
from layoutalg.tiles.tmem import halves_used


def atom_bits(tiles: Sequence[Tile]) -> int:
    """Elements that can lie astride their own width move two bits at a time."""
    astride = any(tile.storage.element.bits == 6 or (tile.memory == "tmem" and tile.storage.padded) for tile in tiles)
    return 2 if astride else min(tiles[0].storage.element.bits, WORD_BITS)


def parts_of(code: Code, tile: Tile) -> int:
    """How many atoms make an element."""
    return tile.storage.element.bits // code.atom_bits


def fragment_atoms(code: Code, tile: Tile) -> Ints:
    """The atom at each [thread, position]. A splat is taken to hold element 0."""
    elements = np.zeros((code.threads, 1), np.int64) if tile.storage.splat else tables.held_elements(tile)
    parts, room = parts_of(code, tile), tile.storage.element.register_bits // code.atom_bits
    if room == 1:
        return elements
    within = np.arange(room)
    atoms = np.where((elements[..., None] >= 0) & (within < parts), elements[..., None] * parts + within, NOTHING)
    return atoms.reshape(len(elements), -1)


def _atom_addresses(code: Code, tile: Tile) -> Ints:
    """[copy, *coordinates, part], in atoms."""
    return np.add.outer(tables.bit_addresses(tile) // code.atom_bits, np.arange(parts_of(code, tile)))


def memory_of(code: Code, tile: Tile, split: int | None, lone_writer: bool = False) -> AddressTable:
    """`split` is the axis whose halves the two CTAs copy. With `lone_writer`, only the first CTA takes part."""
    assert isinstance(tile, SmemTile | GmemTile)
    storage = tile.storage
    addresses = _atom_addresses(code, tile)[0]
    shift = shift_of(tile, 8 if storage.padded else storage.element.bits, 8)
    alignment = gcd(tile.alignment, VECTOR_BYTES, *(moves.divisor for moves in shift.moves))
    added = binary("+", shift.above_least, shift.least)
    jumps: tuple[Jump, ...] = ()
    if tile.nbytes > MAX_SPAN:  # offsets have 32 bits, so they count from the view's first sector
        origin = int(addresses.min()) * code.atom_bits // 8 // SECTOR_BYTES * SECTOR_BYTES
        origin = max(origin, -shift.least)  # so that the jump to it never goes backwards
        addresses = addresses - origin * 8 // code.atom_bits
        added, jumps = 0, (Jump(1, origin + shift.least), *shift.jumps)
    if isinstance(tile, GmemTile) and split is not None:
        addresses = np.stack(np.split(addresses, 2, axis=split)).reshape(2, -1)
    elif isinstance(tile, GmemTile) and lone_writer:
        addresses = np.stack([addresses.reshape(-1), np.full(addresses.size, NOTHING)])
    else:
        addresses = addresses.reshape(1, -1)
    xor = storage.swizzle.xor(8) if storage.swizzle else ()
    return AddressTable(storage.memory, name_of(tile), addresses, alignment, xor, added, jumps=jumps)  # type: ignore[arg-type]


def cells_of(code: Code, tile: Tile) -> Cells:
    """The view's atoms among the cells of its tile, with what a store must do to the other places."""
    assert isinstance(tile, TmemTile)
    assert code.warps == QUARTERS, "each quarter of TMEM is reached by its own warp"
    columns = owned_columns(tile)
    grid = np.full((TMEM_LANES, columns * code.per_word), NOTHING)

    def mark(view: Tile, values: Ints | int, moved: int = 0) -> None:
        lanes, places = np.divmod(_atom_addresses(code, view), TMEM_LANE_STRIDE // code.atom_bits)
        places += moved * code.per_word
        if tile.storage.padded:  # each element has a byte, of four atoms, to itself
            grid[lanes[..., :1], places[..., :1] // 4 * 4 + np.arange(4)] = KEEP if isinstance(values, int) else ZERO
        grid[lanes, places] = values

    shift = shift_of(tile, 1, WORD_BITS)
    grid[:, tile.columns * code.per_word :] = KEEP
    if not is_whole(tile):
        mark(tile.parent, KEEP)
    for moves in shift.moves:
        # At another start the same instructions meet other neighbours, and must stay inside the tile.
        distances = set(map(moves.at, range(moves.starts)))
        leftmost = min(distances)
        columns -= max(distances) - leftmost
        width = columns * code.per_word
        grid = np.minimum.reduce([grid[:, (move - leftmost) * code.per_word :][:, :width] for move in distances])
    shape = _atom_addresses(code, tile).shape[1:]
    mark(tile, np.arange(prod(shape)).reshape(shape), moved=shift.least)  # the view, at its leftmost start
    halves = frozenset(halves_used(tile.storage.layout))
    return Cells(name_of(tile), grid.reshape(TMEM_LANES, columns, -1), halves, shift.above_least)
