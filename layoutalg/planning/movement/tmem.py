"""`tcgen05.ld` and `tcgen05.st`: every way to cover a set of cells, and what each leaves in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutalg.hardware import costs
from layoutalg.hardware.memory import LANES, THREADS, TMEM_COLUMN_ALIGNMENT, TMEM_HALF_QUARTER, TMEM_LANES, WARPS
from layoutalg.hardware.transfers import TMEM_SHAPES, tmem_transfer
from layoutalg.ir.index import THREAD, Index, binary
from layoutalg.ir.instructions import Address, TmemLoad, TmemStore, TmemWait
from layoutalg.planning.movement.arrange import arrange
from layoutalg.planning.movement.code import NOTHING, Bools, Code, Held, Ints
from layoutalg.planning.movement.formulas import predicate
from layoutalg.planning.tmem_alignment import unaligned_column

KEEP = -2  # a place of the tile outside the view: a store must put back what it held
ZERO = -3  # the unused bits of a padded element's byte


class Cells(NamedTuple):
    """A view in TMEM, point by point."""

    buffer: str
    atoms: Ints  # [lane, column, place in the cell]: an atom, NOTHING, KEEP or ZERO
    halves: frozenset[int]  # of each quarter, that the tile owns: 0, 16 or both
    shift: Index = 0  # columns added at run time


class Transfer(NamedTuple):
    """One instruction."""

    shape: Any
    num: int
    packed: bool
    half_offset: int | None
    lane: int
    column: int
    warps: Bools

    def atoms(self, cells: Cells) -> Ints:
        """What each [thread, position] of its registers meets."""
        lane, column = np.divmod(tmem_transfer(self.shape, self.num, self.packed, self.half_offset).grid().T, 1 << 16)
        quarters = np.arange(0, TMEM_LANES, LANES)[:, None, None, None]
        met = cells.atoms[quarters + self.lane + lane, self.column + column, : cells.atoms.shape[2] >> self.packed]
        return np.where(self.warps[:, None, None, None, None], met, NOTHING).reshape(THREADS, -1)

    def address(self, cells: Cells) -> Address:
        quarter = binary("<<", binary("&", THREAD, THREADS - LANES), 16)
        offset = binary("+", binary("+", quarter, cells.shift), self.lane << 16 | self.column)
        return Address("tmem", cells.buffer, offset)

    @property
    def registers(self) -> int:
        return tmem_transfer(self.shape, self.num).shape[1]

    @property
    def when(self) -> Index:
        return predicate(self.warps.repeat(LANES))


Cover = list[Transfer]


def describe(cover: Cover) -> str:
    return f"{cover[0].shape}{' packed' * cover[0].packed}"


def atoms_of(cells: Cells, cover: Sequence[Transfer]) -> Ints:
    return np.concatenate([transfer.atoms(cells) for transfer in cover], axis=1)


def covers(cells: Cells, needed: Bools, partner: Ints | None = None, loading: bool = False) -> list[Cover]:
    """Each way to reach the `needed` [lane, column] cells within the tile. Aligned ones come first, and so win ties.

    `partner` is the register layout on the other side, which can suggest the immediate of 16x32bx2.
    """
    found = list(_covers_of(cells, needed, partner))
    if loading and needed.any(axis=0).argmax() % TMEM_COLUMN_ALIGNMENT:  # a load can drop what it does not need
        groups = np.arange(needed.shape[1]) // TMEM_COLUMN_ALIGNMENT
        whole_groups = np.logical_or.reduceat(needed, np.unique(groups) * TMEM_COLUMN_ALIGNMENT, axis=1)[:, groups]
        found += filter(_is_aligned, _covers_of(cells, whole_groups, partner))
    return sorted(found, key=_is_aligned, reverse=True)


def _is_aligned(cover: Cover) -> bool:
    return all(unaligned_column(*transfer[:4], transfer.column) is None for transfer in cover)


def _covers_of(cells: Cells, needed: Bools, partner: Ints | None) -> Iterator[Cover]:
    """Shape by shape, the fewest instructions first."""
    by_half = needed.reshape(WARPS, 2, TMEM_HALF_QUARTER, -1).any(axis=2)
    columns = np.flatnonzero(by_half.any(axis=(0, 1)))
    first, width = int(columns[0]), int(columns[-1] - columns[0]) + 1
    places = cells.atoms.shape[2]
    can_pack = places > 1 and (cells.atoms[:, :, places // 2 :] == NOTHING).all()
    seen = []
    for packed in (True, False) if can_pack else (False,):
        for name, shape in TMEM_SHAPES.items():
            if shape.lanes == LANES and len(cells.halves) < 2:
                continue  # the other half may be another tile's
            parts = {0: by_half.any(axis=1)} if shape.lanes == LANES else {0: by_half[:, 0], 16: by_half[:, 1]}
            unit = shape.columns << packed
            offsets = [-(-width // (2 * unit)) * unit, *_suggested(cells, partner)] if name == "16x32bx2" else [None]
            for half_offset in offsets:
                for origin in (first - first % unit, first, cells.atoms.shape[1] % unit + first - first % unit - unit):
                    cover = _cover(name, packed, half_offset, parts, origin)
                    key = [transfer[:-1] for transfer in cover]
                    if cover and key not in seen:
                        seen.append(key)
                        yield cover
                    if cover and origin == first:
                        break


def _suggested(cells: Cells, partner: Ints | None) -> list[int]:
    """How far apart the columns are that threads 0 and 16 of a warp want."""
    if partner is None:
        return []
    low, high = partner.reshape(WARPS, 2, -1).swapaxes(0, 1).reshape(2, -1)
    both = np.flatnonzero((low >= 0) & (high >= 0))[:1]
    found = [np.nonzero(cells.atoms == atom)[1][:1] for atom in (*low[both], *high[both])]
    return [int(found[1][0] - found[0][0])] if found and all(map(len, found)) and found[1] > found[0] else []


def _cover(name: str, packed: bool, half_offset: int | None, parts: dict[int, Bools], origin: int) -> Cover:
    """Runs of whole units from `origin`, each in powers of two. Empty if they would leave the tile's columns."""
    shape = TMEM_SHAPES[name]
    unit, reach = shape.columns << packed, half_offset or 0
    longest = min(shape.max_num, costs.BATCH_REGISTERS * LANES // (shape.lanes * shape.columns))
    if half_offset is not None:
        longest = 0 if half_offset % unit else min(shape.max_num, half_offset // unit)
    if origin < 0 or not longest:
        return []
    cover = []
    for lane, needed in parts.items():
        left = [any(needed[:, at : at + unit].flat) for at in range(origin, needed.shape[1], unit)]
        left += [False] * (reach // unit + 1)
        for at in range(len(left)):
            if left[at]:
                num = 1 << min(left.index(False, at) - at, longest).bit_length() - 1
                column, stop = origin + at * unit, origin + (at + num) * unit
                if stop + reach > needed.shape[1]:
                    return []
                warps = needed[:, column:stop].any(axis=1) | needed[:, column + reach : stop + reach].any(axis=1)
                cover.append(Transfer(name, num, packed, half_offset, lane, column, warps))
                for start in (at, at + reach // unit):
                    left[start : start + num] = [False] * num
    return cover


def load(code: Code, cells: Cells, cover: Sequence[Transfer]) -> Held:
    first = code.next_register
    for transfer in cover:
        results = code.registers(transfer.registers)
        code.add(TmemLoad(results, transfer.address(cells), *transfer[:4], when=transfer.when))
    held = np.maximum(atoms_of(cells, cover), NOTHING)
    return Held(held, np.broadcast_to(code.places(range(first, code.next_register)), held.shape))


def store(code: Code, cells: Cells, cover: Sequence[Transfer], where: Ints) -> None:
    """Stores atoms that are already in the threads that `atoms_of(cells, cover)` names. Neighbours are merged in."""
    met = [transfer.atoms(cells) for transfer in cover]
    parts = np.split(where, np.cumsum([atoms.shape[1] for atoms in met])[:-1], axis=1)
    repeats = len(where) // THREADS
    merged = False
    for at, (transfer, atoms) in enumerate(zip(cover, met, strict=True)):
        if (kept := np.tile(atoms == KEEP, (repeats, 1))).any():
            parts[at], merged = np.where(kept, load(code, cells, [transfer]).where[0], parts[at]), True
        if (zeros := np.tile(atoms == ZERO, (repeats, 1))).any():
            parts[at] = np.where(zeros, np.resize(code.places([code.constant(0)]), atoms.shape[1]), parts[at])
    if merged:
        code.add(TmemWait("ld"))
        code.notes.append("the view does not fill its instructions, so its neighbours are loaded and stored back")
    registers = arrange(code, np.concatenate(parts, axis=1))
    for transfer in cover:
        sources, registers = tuple(registers[: transfer.registers]), registers[transfer.registers :]
        code.add(TmemStore(sources, transfer.address(cells), *transfer[:4], when=transfer.when))
