"""A tile's view as the tables that routes work on."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from layoutalg.hardware.memory import TMEM_LANE_STRIDE, TMEM_LANES, VECTOR_BYTES, WORD_BITS
from layoutalg.ir.index import Index, Variable, binary
from layoutalg.ir.naming import name_of
from layoutalg.planning import dynamic
from layoutalg.planning.allocation import owned_columns
from layoutalg.planning.movement.access import Memory
from layoutalg.planning.movement.code import NOTHING, Code, Ints
from layoutalg.planning.movement.formulas import formula
from layoutalg.planning.movement.tmem import KEEP, ZERO, Cells
from layoutalg.tiles import DynamicSlice, GmemTile, SmemTile, Tile, TmemTile, tables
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
    """A splat is taken to hold element 0."""
    elements = np.zeros((128, 1), np.int64) if tile.storage.splat else tables.held_elements(tile)
    parts, room = parts_of(code, tile), tile.storage.element.register_bits // code.atom_bits
    if room == 1:
        return elements
    within = np.arange(room)
    atoms = np.where((elements[..., None] >= 0) & (within < parts), elements[..., None] * parts + within, NOTHING)
    return atoms.reshape(len(elements), -1)


def _atom_addresses(code: Code, tile: Tile) -> Ints:
    """[copy, *coordinates, part], in atoms."""
    return np.add.outer(tables.bit_addresses(tile) // code.atom_bits, np.arange(parts_of(code, tile)))


def of_start(moving: DynamicSlice, values: Sequence[int]) -> Index:
    """An expression for the value that belongs to the slice's run-time start."""
    number = binary("/", Variable(moving.name), moving.multiple_of)
    if isinstance(values, range):
        return binary("*", number, values.step)
    return formula(np.array(values, np.int64), of=number) if len(values) > 1 else values[0]


def _shift(tile: Tile, numerator: int, denominator: int) -> tuple[Index, list[Sequence[int]]]:
    """What run-time starts add to the tile's addresses, in units of `denominator / numerator` of its layout's."""
    total: Index = 0
    tables_of_moves: list[Sequence[int]] = []
    for span in tile.spans:
        if span.dynamic and span.dynamic.max_start:
            moves = dynamic.shifts(tile, span)
            assert moves is not None
            if isinstance(moves, range):
                step = moves.step * numerator // denominator
                moves = range(0, step * len(moves), step)
            else:
                moves = [move * numerator // denominator for move in moves]
            total = binary("+", total, of_start(span.dynamic, moves))
            tables_of_moves.append(moves)
    return total, tables_of_moves


def memory_of(code: Code, tile: Tile, split: int | None, lone_writer: bool = False) -> Memory:
    """`split` is the axis whose halves the two CTAs copy. With `lone_writer`, only the first CTA takes part."""
    assert isinstance(tile, SmemTile | GmemTile)
    storage = tile.storage
    addresses = _atom_addresses(code, tile)[0]
    if isinstance(tile, GmemTile) and split is not None:
        addresses = np.stack(np.split(addresses, 2, axis=split)).reshape(2, -1)
    elif isinstance(tile, GmemTile) and lone_writer:
        addresses = np.stack([addresses.reshape(-1), np.full(addresses.size, NOTHING)])
    else:
        addresses = addresses.reshape(1, -1)
    shift, moves = _shift(tile, 8 if storage.padded else storage.element.bits, 8)
    alignment = min(
        tile.alignment, VECTOR_BYTES, *(move & -move for some in moves for move in some[: dynamic.MAX_STARTS] if move)
    )
    xor = storage.swizzle.xor(8) if storage.swizzle else ()
    return Memory(storage.memory, name_of(tile), addresses, alignment, xor, shift)  # type: ignore[arg-type]


def cells_of(code: Code, tile: Tile) -> Cells:
    assert isinstance(tile, TmemTile)
    columns = owned_columns(tile)
    grid = np.full((TMEM_LANES, columns * code.per_word), NOTHING)

    def mark(view: Tile, values: Ints | int) -> None:
        lanes, places = np.divmod(_atom_addresses(code, view), TMEM_LANE_STRIDE // code.atom_bits)
        if tile.storage.padded:
            grid[lanes[..., :1], places[..., :1] // 4 * 4 + np.arange(4)] = KEEP if isinstance(values, int) else ZERO
        grid[lanes, places] = values

    shift, moves = _shift(tile, 1, WORD_BITS)
    grid[:, tile.columns * code.per_word :] = KEEP
    if not is_whole(tile):
        mark(tile.parent, KEEP)
    for some in moves:
        # At another start the same instructions meet other neighbours, and must stay inside the tile.
        columns -= max(some)
        width = columns * code.per_word
        grid = np.minimum.reduce([grid[:, move * code.per_word :][:, :width] for move in some])
    shape = _atom_addresses(code, tile).shape[1:]
    mark(tile, np.arange(prod(shape)).reshape(shape))
    halves = frozenset(halves_used(tile.storage.layout))
    return Cells(name_of(tile), grid.reshape(TMEM_LANES, columns, -1), halves, shift)
