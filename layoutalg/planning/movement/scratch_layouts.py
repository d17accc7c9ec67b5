"""A shared-memory layout that suits both a writer and a reader, by linear algebra over bits.

Both sides want wide accesses and no bank conflict. Number the atoms by the bits of their coordinates. On each side,
flipping one bit of the thread id or of the position then XORs a fixed *vector* into the atom's number. A layout is an
ordered basis of these vectors: the one that each address bit flips. It has three parts, from the lowest bit:

- The *row* is what one access covers. An instruction's form says which vectors it must or may be.
- The *bank* vectors complete a line of 128 bytes.
- The *segments* choose the line. The last of them choose the round, if the scratch is too small.

A *phase* is the lanes that are served together. Two of them conflict if they differ only by segments. So there is no
conflict if the segments span nothing that either side's phase spans.

Take a 32x32 transpose of words. The writer's lanes run over the column bits `c0..c4`, and the reader's over the row
bits `r0..r4`. With `c0..c4` as the banks, segments `r0..r4` would put all of the reader's lanes in one bank. The
segments `c0^r0, ..., c4^r4` lie in neither phase, and give the familiar swizzle `32 * row + (column ^ row)`.

The search tries each pair of forms for the two sides, the most promising first.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from layoutalg.algebra.f2 import Subspace
from layoutalg.algebra.tables import scramble_all
from layoutalg.algebra.xor import floor_log2
from layoutalg.hardware import banks, costs
from layoutalg.hardware.memory import BANK_BYTES, BANKS, LANES, VECTOR_BYTES
from layoutalg.planning.movement.access import AddressTable
from layoutalg.planning.movement.code import Code, Ints
from layoutalg.planning.movement.division import matrix_atoms, matrix_forms

_LANE_BITS = floor_log2(LANES)
_ANY_SLOT = -1  # in a form's row: any vector of the side's own positions will do
# The fewest accesses win, and repacking only breaks ties: all warps, the tensor core and TMA share that memory.
_MOVE = 1 << 20


class ScratchLayout(NamedTuple):
    memory: AddressTable  # as if the scratch held all atoms
    block: int  # a round is cheapest when it takes whole blocks of this many atoms


class _Side(NamedTuple):
    """The writer or the reader."""

    threads: list[int]  # the vector of each thread-id bit; 0 if it is replicated or constant
    slots: Subspace  # what the positions of one thread span
    loads: bool

    @property
    def lanes(self) -> list[int]:
        return self.threads[:_LANE_BITS]


class _Form(NamedTuple):
    """An instruction, as it constrains one side."""

    row: tuple[int, ...]  # the vector at each low address bit, or _ANY_SLOT
    phase: tuple[int, ...]  # the thread vectors that vary within a phase
    row_slots: int = 0  # how many register vectors vary within a phase
    matrix: bool = False


class _Candidate(NamedTuple):
    """An entry of the search's queue. With `choice` 0, it stands for all rows of its pair of forms."""

    bound: float
    pair: int
    choice: int
    row: list[int]


def design(code: Code, shape: tuple[int, ...], writer: Ints, reader: Ints, budget: int) -> ScratchLayout | None:
    """None unless both sides are linear in the bits of the coordinates. `budget` is in atoms."""
    vectors = np.zeros(1, np.int64)  # of each atom: its coordinates' bits, side by side
    for extent in shape:
        vectors = np.add.outer(vectors << (extent - 1).bit_length(), np.arange(extent)).reshape(-1)
    write, read = _side(vectors, writer, loads=False), _side(vectors, reader, loads=True)
    if write is None or read is None:
        return None
    search = _Search(code, write, read, floor_log2(budget))
    basis = search.best()
    # Where the last vectors are positions on both sides, a cut between them leaves every thread in every round.
    free_cuts = len(list(takewhile(lambda vector: vector in write.slots and vector in read.slots, reversed(basis))))
    units = [1 << bit for bit in range(int(vectors[-1]).bit_length())]
    space = Subspace((*basis, *units))
    used = np.zeros(len(vectors) + 1, bool)
    used[reader] = True
    images = [space.coordinates(unit) for unit in units]  # the address of each bit of an atom's number
    addresses = scramble_all(vectors ^ vectors[used.argmax()], images) * used[:-1]
    block_bits = max(len(basis) - free_cuts, search.bank_bits)
    # Extents that are not powers of two leave blocks empty, and those take no room.
    if (gaps := np.bincount(addresses >> block_bits) == 0).any():
        addresses -= gaps.cumsum()[addresses >> block_bits] << block_bits
    return ScratchLayout(AddressTable("shared", "", addresses[None]), 1 << block_bits)


def _side(vectors: Ints, atoms: Ints, loads: bool) -> _Side | None:
    """Reads each thread bit's vector off one pair of threads. None if all threads do not then agree on the rest."""
    if not (full := atoms.min() >= 0):
        atoms = atoms[:, (atoms >= 0).any(axis=0)]
    held, table = atoms >= 0, vectors.take(atoms)
    everyone, threads = np.arange(len(atoms)), []
    for bit in (1 << at for at in range(floor_log2(len(atoms)))):
        both = held if full else held & held[everyone ^ bit]
        thread, position = divmod(int(both.argmax()), atoms.shape[1])
        threads.append(int(table[thread, position] ^ table[thread ^ bit, position]) * bool(both[thread, position]))
    table ^= scramble_all(everyone, threads)[:, None]
    slots = table[0] if full else table[held.argmax(axis=0), np.arange(atoms.shape[1])]
    if ((table != slots) & held).any():
        return None
    return _Side(threads, Subspace((slots ^ slots[0]).tolist()), loads)


class _Search:
    """All its `bits` count the bits of an address in atoms. Each `forms` has the writer's, and then the reader's."""

    def __init__(self, code: Code, write: _Side, read: _Side, window_bits: int) -> None:
        self.code, self.sides, self.window_bits = code, (write, read), window_bits
        self.word_bits, self.row_bits, self.bank_bits = (
            floor_log2(size * 8 // code.atom_bits) for size in (BANK_BYTES, VECTOR_BYTES, BANKS * BANK_BYTES)
        )
        everything = (*write.threads, *write.slots.basis, *read.threads, *read.slots.basis)
        self.vectors = list(dict.fromkeys(filter(None, everything)))
        self.rank = len(Subspace(self.vectors))

    def best(self) -> list[int]:
        """Best first: a pair of forms is bounded by its accesses, and then each of its rows by its estimate."""
        pairs = list(product(*map(self._forms, self.sides)))
        bounds = [sum(map(self._access_cost, self.sides, forms)) for forms in pairs]
        queue = sorted(_Candidate(bound, pair, 0, []) for pair, bound in enumerate(bounds))  # and so a heap
        best_cost, best = float("inf"), Subspace(self.vectors).basis
        while queue and queue[0].bound < best_cost:
            candidate = heapq.heappop(queue)
            forms, row = pairs[candidate.pair], candidate.row
            if not candidate.choice:
                for choice, row in enumerate(self._rows(forms), 1):
                    heapq.heappush(queue, _Candidate(self._estimate(forms, row), candidate.pair, choice, row))
                continue
            basis = self._complete(forms, row)
            if basis is not None and (cost := self._estimate(forms, row, basis)) < best_cost:
                best_cost, best = cost, basis
        return best

    def _access_cost(self, side: _Side, form: _Form) -> float:
        return _MOVE * (1 << max(len(side.slots) - len(form.row), 0))

    def _forms(self, side: _Side) -> Iterator[_Form]:
        """Vectors of each width, and then matrices."""
        lanes, bits = side.lanes, self.code.atom_bits
        for width in range(min(self.row_bits, len(side.slots)) + 1):
            phase_bits = floor_log2(banks.phase_threads(max((bits << width) // 8, 1)))
            yield _Form((_ANY_SLOT,) * width, tuple(lanes[:phase_bits]))
        for name in matrix_forms(self.code.target, side.loads):
            if shape := matrix_atoms(name, bits):
                in_row = {int(shape.lane_column[1 << at]): lane for at, lane in enumerate(lanes)}
                row = tuple(in_row.get(1 << bit, _ANY_SLOT) for bit in range(self.row_bits))
                # A phase of a matrix instruction is eight rows.
                phase_lanes = tuple(lane for at, lane in enumerate(lanes) if 0 < shape.lane_row[1 << at] < 8)
                if all(row):  # lanes that hold the same atoms cannot make a row
                    yield _Form(row, phase_lanes, int(shape.slot_row.max()).bit_length(), matrix=True)

    def _rows(self, forms: tuple[_Form, ...]) -> list[list[int]]:
        """The low vectors that both forms accept, with free choices made for either side's convenience."""
        rows = [self._row(forms, favoured) for favoured in self.sides]
        return [row for at, row in enumerate(rows) if row is not None and row not in rows[:at]]

    def _row(self, forms: tuple[_Form, ...], favoured: _Side) -> list[int] | None:
        """Bit by bit, a vector that meets what both forms demand there. None if there is none."""
        used = Subspace({vector for form in forms for vector in form.row if vector != _ANY_SLOT})
        row, sides = [], list(zip(self.sides, forms, strict=True))
        for bit in range(max(len(form.row) for form in forms)):
            demands = [(side, form.row[bit]) for side, form in sides if bit < len(form.row)]
            fixed = {vector for _, vector in demands if vector != _ANY_SLOT}
            free = [side for side, vector in demands if vector == _ANY_SLOT]
            if fixed:
                choices = list(fixed) if len(fixed) == 1 else []
            elif len(free) == 2:
                choices = favoured.slots.basis
            else:
                # A vector that the other side's phase runs over costs it no bank.
                other_form = forms[0] if free[0].loads else forms[1]
                other = other_form.phase if favoured.loads else ()
                choices = sorted(free[0].slots.basis, key=lambda vector: vector not in other)
            acceptable = (choice for choice in choices if all(choice in side.slots for side in free))
            vector = next((choice for choice in acceptable if fixed or used.add(choice)), None)
            if vector is None or vector in row:
                return None
            row.append(vector)
        return row

    def _estimate(self, forms: tuple[_Form, ...], row: list[int], basis: list[int] | None = None) -> float:
        """The cost of both sides; without the `basis`, as if all fitted in one round."""
        rounds = 1 if basis is None else 1 << max(len(basis) - self.window_bits, 0)
        window = Subspace(basis[: self.window_bits]) if basis and rounds > 1 else None
        return sum(self._side_cost(*each, row, rounds, window) for each in zip(self.sides, forms, strict=True))

    def _side_cost(self, side: _Side, form: _Form, row: list[int], rounds: int, window: Subspace | None) -> float:
        """Accesses, repacking and selects. `window` spans what one round moves, if there are several."""
        slots = [vector for vector in side.slots.basis if window is None or vector in window]
        # The position vectors of one access, in the order in which its registers hold them.
        packed = [vector for vector, wanted in zip(row, form.row, strict=False) if wanted == _ANY_SLOT]
        if form.matrix:
            rest = [vector for vector in slots if vector not in packed]
            splits_warps = window and any(lane not in window for lane in side.lanes)
            if len(rest) < form.row_slots or splits_warps:
                return float("inf")
            inner = self.word_bits - form.row_slots
            packed = packed[:inner] + rest[: form.row_slots] + packed[inner:]
        width = min(self.row_bits, len(slots)) if form.matrix else len(form.row)
        accesses = rounds << max(len(slots) - width, 0)
        if not side.loads and self.code.atom_bits << width < 8:
            accesses *= 3  # a store of less than a byte takes two atomics, and their operands

        held = 1 << len(side.slots)
        words = max(1, held >> min(self.word_bits, len(packed)))
        word_as_held, word_as_moved = side.slots.basis[: self.word_bits], packed[: self.word_bits]
        from_other_words = sum(vector not in word_as_held for vector in word_as_moved)
        repacks = 0 if word_as_moved == word_as_held else max(1, from_other_words)
        # A reader that gets a position in different rounds in different threads must select among the loads.
        surplus = (rounds << len(slots)) - held
        selects = surplus >> self.word_bits if side.loads and surplus > 0 else 0
        return _MOVE * accesses + costs.ALU * (words * repacks + selects)

    def _complete(self, forms: tuple[_Form, ...], row: list[int]) -> list[int] | None:
        """`row`, then the rest of the bank bits, then a space that meets neither phase; None if that misaligns."""
        low = Subspace(row)
        for vector in (*forms[0].phase, *forms[1].phase, *self.vectors):
            if len(low) < self.word_bits:
                low.add(vector)
        phases = []
        for side, form in zip(self.sides, forms, strict=True):
            spare = [vector for vector in side.slots.basis if vector not in row[: len(form.row)]]
            own = low.basis[: max(len(form.row), self.word_bits)]
            phases.append(Subspace((*own, *spare[: form.row_slots], *form.phase)))
        # The phase of the side with the longer row becomes the banks. Both phases first grow to a whole line.
        longer = len(forms[1].row) > len(forms[0].row)
        first, second = phases[longer], phases[not longer]
        size = min(self.bank_bits, self.rank)
        for span, other in ((first, second), (second, first)):
            for vector in (*other.basis, *self.vectors):
                if len(span) < size:
                    span.add(vector)
        # The XOR of a vector that only one phase has with one that only the other has lies in neither.
        both = Subspace(first.basis)
        only_second = [vector for vector in second.basis if both.add(vector)]
        probe = Subspace(second.basis)
        only_first = [vector for vector in reversed(first.basis) if probe.add(vector)][::-1]
        # A vector of the row may be flipped only by a register of the side that moves whole rows.
        only_second.sort(key=lambda vector: vector not in self.sides[longer].slots)
        segments = [a ^ b for a, b in zip(only_first, only_second, strict=True)]
        segments += [vector for vector in sorted(self.vectors, key=self._window_order(forms, row)) if both.add(vector)]
        space = Subspace((*first.basis, *segments))
        return space.basis if all(self._aligned(space, s, f) for s, f in zip(self.sides, forms, strict=True)) else None

    def _window_order(self, forms: tuple[_Form, ...], row: list[int]) -> Callable[[int], tuple[int, ...]]:
        """Rounds split the last vectors, which is free for a side that holds them in registers."""
        grouped = []  # the positions that one matrix instruction takes together
        for side, form in zip(self.sides, forms, strict=True):
            if form.matrix:
                spare = [vector for vector in side.slots.basis if vector not in row]
                ranked = sorted(spare[form.row_slots :], key=lambda v: all(v in other.slots for other in self.sides))
                grouped += (spare[: form.row_slots] + ranked)[: self.row_bits - form.row.count(_ANY_SLOT)]
        lanes = [vector for side in self.sides for vector in side.lanes]
        write, read = (side.slots for side in self.sides)
        return lambda vector: (vector not in lanes, (vector in write) + (vector in read), vector not in grouped)

    def _aligned(self, space: Subspace, side: _Side, form: _Form) -> bool:
        """Whether each access starts a row: nothing outside the form's row may flip an address bit within it."""
        mask = (1 << len(form.row)) - 1
        lanes = sum(1 << bit for bit, vector in enumerate(form.row) if vector != _ANY_SLOT)  # only a matrix has any
        if lanes and any(space.coordinates(vector) & lanes for vector in side.slots.basis):
            return False
        return not any(space.coordinates(vector) & mask for vector in side.threads if vector not in form.row)
