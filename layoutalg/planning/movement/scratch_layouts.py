"""A shared-memory layout that suits both a writer and a reader, by linear algebra over bits.

Number the atoms so that each side's thread bits and register bits are vectors under XOR. A layout is then an ordered
basis. An instruction form fixes what the first few vectors must be, and which vectors vary within one phase. There
is no bank conflict when the vectors past the bank bits span nothing that either side's phase spans.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from layoutalg.algebra.f2 import Subspace, independent
from layoutalg.algebra.tables import scramble_all
from layoutalg.hardware import banks, costs
from layoutalg.hardware.memory import BANK_BYTES, BANKS, LANES, THREADS, VECTOR_BYTES
from layoutalg.hardware.transfers import MATRIX_SHAPES
from layoutalg.planning.movement.code import Code, Ints
from layoutalg.planning.movement.division import matrix_atoms

_LANE_BITS = LANES.bit_length() - 1
_ANY_SLOT = -1
_MOVE = costs.MOVE + 1 / 64  # so that a tie goes to fewer accesses


class Design(NamedTuple):
    addresses: Ints  # of each atom, in atoms
    block: int  # a round is cheapest when it takes whole blocks of this many atoms


class _Side(NamedTuple):
    threads: list[int]  # the vector of each thread-id bit; 0 if it is replicated or constant
    slots: Subspace


class _Form(NamedTuple):
    """An instruction, as it constrains one side."""

    row: tuple[int, ...]  # the vector at each low address bit, or _ANY_SLOT
    phase: tuple[int, ...]  # the thread vectors that vary within a phase
    row_slots: int = 0  # how many register vectors vary within a phase
    matrix: bool = False


def design(code: Code, shape: tuple[int, ...], writer: Ints, reader: Ints, budget: int) -> Design | None:
    """None unless both sides are linear in the bits of the coordinates. `budget` is in atoms."""
    vectors = np.zeros(1, np.int64)
    for extent in shape:
        vectors = np.add.outer(vectors << (extent - 1).bit_length(), np.arange(extent)).reshape(-1)
    write, read = _side(vectors, writer), _side(vectors, reader)
    if write is None or read is None:
        return None
    search = _Search(code, write, read, budget.bit_length() - 1)
    basis = search.best()
    shared = len(list(takewhile(lambda vector: vector in write.slots and vector in read.slots, reversed(basis))))
    space = Subspace(basis)
    width = int(vectors[-1]).bit_length()
    for bit in range(width):
        space.add(1 << bit)
    used = np.zeros(len(vectors) + 1, bool)
    used[reader] = True
    images = [space.coordinates(1 << bit) for bit in range(width)]
    addresses = scramble_all(vectors ^ vectors[used.argmax()], images) * used[:-1]
    block_bits = max(len(basis) - shared, search.bank_bits)
    gaps = np.bincount(addresses >> block_bits) == 0
    if gaps.any():
        addresses -= gaps.cumsum()[addresses >> block_bits] << block_bits
    return Design(addresses, 1 << block_bits)


def _side(vectors: Ints, atoms: Ints) -> _Side | None:
    if not (full := atoms.min() >= 0):
        atoms = atoms[:, (atoms >= 0).any(axis=0)]
    held, table = atoms >= 0, vectors.take(atoms)
    everyone, threads = np.arange(THREADS), []
    for bit in (1 << at for at in range(THREADS.bit_length() - 1)):
        both = held if full else held & held[everyone ^ bit]
        thread, position = divmod(int(both.argmax()), atoms.shape[1])
        threads.append(int(table[thread, position] ^ table[thread ^ bit, position]) * bool(both[thread, position]))
    table ^= scramble_all(everyone, threads)[:, None]
    slots = table[0] if full else table[held.argmax(axis=0), np.arange(atoms.shape[1])]
    if ((table != slots) & held).any():
        return None
    return _Side(threads, Subspace(independent((slots ^ slots[0]).tolist())))


class _Search:
    def __init__(self, code: Code, write: _Side, read: _Side, window_bits: int) -> None:
        self.code, self.sides, self.window_bits = code, (write, read), window_bits
        self.word_bits, self.row_bits, self.bank_bits = (
            (size * 8 // code.atom_bits).bit_length() - 1 for size in (BANK_BYTES, VECTOR_BYTES, BANKS * BANK_BYTES)
        )
        everything = [vector for side in self.sides for vector in (*side.threads, *side.slots.basis)]
        self.vectors = list(dict.fromkeys(vector for vector in everything if vector))
        self.rank = len(Subspace(self.vectors))

    def best(self) -> list[int]:
        """Best first: a pair of forms is bounded by its accesses, and then each of its rows by its estimate."""
        pairs = list(product(self._forms(0), self._forms(1)))
        queue: list[tuple[float, int, int, list[int]]] = [
            (sum(map(self._accessing, self.sides, forms)), number, 0, []) for number, forms in enumerate(pairs)
        ]
        heapq.heapify(queue)
        best: tuple[float, list[int]] = float("inf"), Subspace(self.vectors).basis
        while queue and queue[0][0] < best[0]:
            _, number, choice, row = heapq.heappop(queue)
            forms = pairs[number]
            if not choice:
                for choice, row in enumerate(self._rows(forms), 1):
                    heapq.heappush(queue, (self._estimate(forms, row), number, choice, row))
            elif (basis := self._complete(forms, row)) is not None:
                best = min(best, (self._estimate(forms, row, basis), basis), key=lambda scored: scored[0])
        return best[1]

    @staticmethod
    def _accessing(side: _Side, form: _Form) -> float:
        return _MOVE * (1 << max(len(side.slots) - len(form.row), 0))

    def _forms(self, which: int) -> Iterator[_Form]:
        lanes, bits = self.sides[which].threads[:_LANE_BITS], self.code.atom_bits
        for width in range(min(self.row_bits, len(self.sides[which].slots)) + 1):
            phase = banks.phase_threads(max((bits << width) // 8, 1)).bit_length() - 1
            yield _Form((_ANY_SLOT,) * width, tuple(lanes[:phase]))
        for name, matrix in MATRIX_SHAPES.items():
            shape = matrix_atoms(name, bits)
            exists = (matrix.stores, matrix.loads)[which]
            if shape and exists and (self.code.target.byte_matrices or not matrix.needs_byte_matrices):
                in_row = {int(shape.lane_column[1 << at]): lane for at, lane in enumerate(lanes)}
                row = tuple(in_row.get(1 << bit, _ANY_SLOT) for bit in range(self.row_bits))
                phase_lanes = tuple(lane for at, lane in enumerate(lanes) if 0 < shape.lane_row[1 << at] < 8)
                if all(row):
                    yield _Form(row, phase_lanes, int(shape.slot_row.max()).bit_length(), matrix=True)

    def _rows(self, forms: tuple[_Form, ...]) -> Iterator[list[int]]:
        """The low vectors that both forms accept, with free choices made for either side's convenience."""
        seen = []
        for favoured in (0, 1):
            row = self._row(forms, favoured)
            if row is not None and row not in seen:
                seen.append(row)
                yield row

    def _row(self, forms: tuple[_Form, ...], favoured: int) -> list[int] | None:
        used = Subspace({vector for form in forms for vector in form.row if vector != _ANY_SLOT})
        row = []
        for bit in range(max(len(form.row) for form in forms)):
            demands = [
                (side, form.row[bit]) for side, form in zip(self.sides, forms, strict=True) if bit < len(form.row)
            ]
            fixed = {vector for _, vector in demands if vector != _ANY_SLOT}
            free = [side for side, vector in demands if vector == _ANY_SLOT]
            if fixed:
                choices = list(fixed) if len(fixed) == 1 else []
            elif len(free) == 2:
                choices = self.sides[favoured].slots.basis
            else:
                # A vector that the other side's phase runs over costs it no bank.
                other = forms[free[0] is self.sides[0]].phase if favoured else ()
                choices = sorted(free[0].slots.basis, key=lambda vector: vector not in other)
            vector = next((v for v in choices if all(v in s.slots for s in free) and (fixed or used.add(v))), None)
            if vector is None or vector in row:
                return None
            row.append(vector)
        return row

    def _estimate(self, forms: tuple[_Form, ...], row: list[int], basis: list[int] | None = None) -> float:
        """The cost of both sides; without the `basis`, as if all fitted in one round."""
        total = 0.0
        rounds = 1 if basis is None else 1 << max(len(basis) - self.window_bits, 0)
        inside = Subspace(basis[: self.window_bits]) if basis and rounds > 1 else None
        for which, (side, form) in enumerate(zip(self.sides, forms, strict=True)):
            slots = [vector for vector in side.slots.basis if inside is None or vector in inside]
            own = [vector for vector, wanted in zip(row, form.row, strict=False) if wanted == _ANY_SLOT]
            rest = [vector for vector in slots if vector not in own]
            if form.matrix:
                if len(rest) < form.row_slots or (inside and any(v not in inside for v in side.threads[:_LANE_BITS])):
                    return float("inf")
                inner = self.word_bits - form.row_slots
                own = own[:inner] + rest[: form.row_slots] + own[inner:]
            width = min(self.row_bits, len(slots)) if form.matrix else len(form.row)
            accesses = rounds << max(len(slots) - width, 0)
            atomic = which == 0 and self.code.atom_bits << width < 8
            words = max(1, (1 << len(side.slots)) >> min(self.word_bits, len(own)))
            natural = side.slots.basis[: self.word_bits]
            strangers = sum(vector not in natural for vector in own[: self.word_bits])
            repacks = 0 if own[: self.word_bits] == natural else max(1, strangers)
            predicated = rounds << len(slots) > 1 << len(side.slots) and which == 1
            selects = ((rounds << len(slots)) - (1 << len(side.slots))) >> self.word_bits if predicated else 0
            total += _MOVE * accesses * (1 + 2 * atomic) + costs.ALU * (words * repacks + selects)
        return total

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
        longer = len(forms[1].row) > len(forms[0].row)
        first, second = phases[longer], phases[not longer]
        size = min(self.bank_bits, self.rank)
        for span, other in ((first, second), (second, first)):
            for vector in (*other.basis, *self.vectors):
                if len(span) < size:
                    span.add(vector)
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
        grouped = []
        for side, form in zip(self.sides, forms, strict=True):
            if form.matrix:
                spare = [vector for vector in side.slots.basis if vector not in row]
                ranked = sorted(spare[form.row_slots :], key=lambda v: all(v in other.slots for other in self.sides))
                grouped += (spare[: form.row_slots] + ranked)[: self.row_bits - form.row.count(_ANY_SLOT)]
        lanes = [vector for side in self.sides for vector in side.threads[:_LANE_BITS]]
        return lambda vector: (
            vector not in lanes,
            sum(vector in side.slots for side in self.sides),
            vector not in grouped,
        )

    def _aligned(self, space: Subspace, side: _Side, form: _Form) -> bool:
        mask = (1 << len(form.row)) - 1
        if form.matrix:
            lanes = sum(1 << bit for bit, vector in enumerate(form.row) if vector != _ANY_SLOT)
            if any(space.coordinates(vector) & lanes for vector in side.slots.basis):
                return False
        return not any(space.coordinates(vector) & mask for vector in side.threads if vector not in form.row)
