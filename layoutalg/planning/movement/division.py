"""Finding the vector and matrix instructions that make up a table of addresses.

The table gives the address of the atom at each [thread, position]. All threads run the same instruction, so one can
serve a set of positions only if its own layout *divides* the table there: in every thread, those positions must have
the addresses that the instruction would reach from one base. For a vector, they are consecutive and aligned.

Here two threads each hold six 32-bit atoms. Positions 0 to 3 make a 16-byte vector. Positions 4 and 5 are consecutive
too, but they are not aligned in the second thread, so each takes an access of its own.

>>> batches, leftover = by_vectors(np.array([[0, 1, 2, 3, 8, 9], [4, 5, 6, 7, 11, 12]]), 32, [4, 8, 16])
>>> [(batch.size, batch.positions[0].tolist(), batch.addresses.tolist()) for batch in batches]
[(16, [[0, 1, 2, 3]], [[0, 16]]), (4, [[4], [5]], [[32, 44], [36, 48]])]
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import attrs
import numpy as np

from layoutalg.algebra.xor import floor_log2
from layoutalg.hardware import banks, costs
from layoutalg.hardware.memory import LANES, VECTOR_BYTES, WORD_BITS
from layoutalg.hardware.targets import Target
from layoutalg.hardware.transfers import MATRIX_REGISTERS, MATRIX_SHAPES
from layoutalg.planning.movement.code import NOTHING, Bools, Ints, column_classes


@attrs.frozen(eq=False)
class Batch:
    """Accesses of one form by one set of threads."""

    form: str | None  # of a matrix; None for a vector
    size: int  # the bytes at each address
    active: Bools  # [thread]: who runs it
    addresses: Ints  # [access, thread], in bytes; -1 for a thread that gives none
    positions: Ints  # [thread or 1, access, atom]: what the registers hold, in order
    selects: int = 0  # for each register, to undo a staggered order

    @cached_property
    def conflicts(self) -> int:
        return banks.conflicts(self.addresses, self.size)

    def cost(self, atom_bits: int, conflict_cost: int) -> int:
        """With an estimate for the words that have to be packed or taken apart."""
        per_word = WORD_BITS // atom_bits
        words = self.positions[0].reshape(-1, min(per_word, self.positions.shape[2]))
        in_place = (words == words[:, :1] // per_word * per_word + np.arange(words.shape[1])).all(axis=1)
        repacked = len(words) - np.count_nonzero(in_place)
        alu = len(words) * self.selects + repacked
        return int(costs.MOVE * len(self.addresses) + costs.ALU * alu + conflict_cost * self.conflicts)


class Division(NamedTuple):
    """The accesses that make up a table."""

    batches: list[Batch]
    leftover: list[int]  # the positions that are too narrow for any instruction


def by_vectors(table: Ints, atom_bits: int, sizes: Collection[int]) -> Division:
    """The widest vectors of `sizes` bytes for `table[thread, position]`, taken greedily in the order of addresses."""
    widths = sorted((size * 8 // atom_bits for size in sizes if size * 8 >= atom_bits), reverse=True)
    batches, leftover = [], []
    for columns in column_classes(table >= 0):
        active = table[:, columns[0]] >= 0
        part = table[:, columns] if active.all() else table[active][:, columns]
        order = np.argsort(part[0], kind="stable")
        part, columns = part[:, order], columns[order]
        alignment = np.bitwise_or.reduce(part, axis=0).tolist()  # has a low bit if any thread's address has
        follows = (part[:, 1:] == part[:, :-1] + 1).all(axis=0).tolist()
        starts: dict[int, list[int]] = {}  # of the vectors of each width
        at = 0
        while at < len(columns):
            for width in widths:
                if not alignment[at] % width and at + width <= len(columns) and all(follows[at : at + width - 1]):
                    starts.setdefault(width, []).append(at)
                    at += width
                    break
            else:
                leftover.append(int(columns[at]))
                at += 1
        for width, firsts in starts.items():
            positions = columns[np.add.outer(firsts, np.arange(width))]
            addresses = np.where(active, table[:, positions[:, 0]].T * atom_bits // 8, NOTHING)
            batches.append(Batch(None, width * atom_bits // 8, active, addresses, positions[None]))
    return Division(batches, leftover)


class MatrixAtoms(NamedTuple):
    """A matrix's layout in atoms: the row and the column that each lane, and each atom of its registers, adds."""

    lane_row: Ints
    lane_column: Ints
    slot_row: Ints
    slot_column: Ints
    leaders: Ints  # the first of the lanes that share each row


class _Bundle(NamedTuple):
    rows: Ints  # [active warp, leader]: addresses, in rows of 16 bytes
    positions: dict[int, int]  # by their column in those rows


def matrix_forms(target: Target, loading: bool) -> list[str]:
    """The forms of `ldmatrix`, or of `stmatrix`, that the target has."""
    forms = [form for form, shape in MATRIX_SHAPES.items() if (shape.loads if loading else shape.stores)]
    return [form for form in forms if target.byte_matrices or not MATRIX_SHAPES[form].needs_byte_matrices]


@lru_cache(maxsize=32)
def matrix_atoms(form: str, atom_bits: int) -> MatrixAtoms | None:
    """None if the form would tear an atom apart."""
    grid = MATRIX_SHAPES[form].layout.grid()
    bits = (grid[:, 0, None] * 8 + np.arange(8)).reshape(-1, atom_bits)
    if (bits != bits[:, :1] + np.arange(atom_bits)).any():
        return None
    row = VECTOR_BYTES * 8 // atom_bits
    lanes, slots = grid[0] * 8 // atom_bits, bits[:, 0] // atom_bits
    leaders = np.unique(lanes // row, return_index=True)[1]
    return MatrixAtoms(lanes // row, lanes % row, slots // row, slots % row, leaders)


def by_matrices(table: Ints, atom_bits: int, form: str) -> list[Batch]:
    """`ldmatrix` or `stmatrix` of this form for as many positions as it divides.

    Several lanes share each 16-byte row of a matrix, and the first of them is its *leader*. A position fits if, once
    each lane's own column is subtracted, every lane has its leader's address, and all rows agree on what column is
    left. Positions that fit and have the same rows form a *bundle*, which is complete if it fills those rows.
    """
    if (shape := matrix_atoms(form, atom_bits)) is None:
        return []
    row_atoms, leaders = VECTOR_BYTES * 8 // atom_bits, shape.leaders
    leader_of = leaders[np.searchsorted(shape.lane_row[leaders], shape.lane_row)]
    batches: list[Batch] = []
    for columns in column_classes(table >= 0):
        warps = (table[:, columns[0]] >= 0).reshape(-1, LANES)
        if (warps != warps[:, :1]).any():
            continue  # whole warps must run it
        # The first active warp rules out most positions cheaply.
        probe = table[np.argmax(warps) :][:LANES, columns] - shape.lane_column[:, None]
        columns = columns[(probe == probe[leader_of]).all(axis=0)]
        if not len(columns):
            continue
        quotient = table[:, columns].reshape(-1, LANES, len(columns))[warps[:, 0]] - shape.lane_column[:, None]
        rows, within = np.divmod(quotient[:, leaders], row_atoms)
        divides = (quotient == quotient[:, leader_of]).all(axis=(0, 1)) & (within == within[0, 0]).all(axis=(0, 1))
        bundles: dict[bytes, _Bundle] = {}
        for at in np.flatnonzero(divides).tolist():
            bundle = bundles.setdefault(rows[..., at].tobytes(), _Bundle(rows[..., at], {}))
            bundle.positions[int(within[0, 0, at])] = int(columns[at])
        offsets = set(shape.slot_column.tolist())
        complete = [bundle for bundle in bundles.values() if offsets <= bundle.positions.keys()]
        batches += _instructions(form, shape, complete, warps[:, 0], atom_bits)
    return batches


def _instructions(form: str, shape: MatrixAtoms, bundles: list[_Bundle], warps: Bools, bits: int) -> Iterator[Batch]:
    """Any complete bundles make a matrix, and any matrices an instruction: `.x4` while they last, `.x2`, `.x1`."""
    depth = int(shape.slot_row.max()) + 1  # bundles in a matrix
    slots = list(zip(shape.slot_row.tolist(), shape.slot_column.tolist(), strict=True))
    together = MATRIX_REGISTERS * WORD_BITS // (len(slots) * bits)  # matrices in an instruction
    if depth == 1:  # neighbours in a row leave a swizzle few distinct addresses; deeper matrices must keep their pairs
        bundles = sorted(bundles, key=lambda bundle: bundle.rows[0, 0])
    while together:
        if count := len(bundles) // (together * depth):
            taken, bundles = bundles[: count * together * depth], bundles[count * together * depth :]
            positions = [taken[at + row].positions[col] for at in range(0, len(taken), depth) for row, col in slots]
            rows = np.array([bundle.rows for bundle in taken]).reshape(count, together, depth, -1, len(shape.leaders))
            # Lane i gives the address of the instruction's row i, whichever lanes receive that row.
            starts = rows.transpose(0, 3, 1, 4, 2).reshape(count, rows.shape[3], -1)  # [access, warp, lane]
            addresses = np.full((count, len(warps), LANES), NOTHING)
            addresses[:, warps, : starts.shape[2]] = starts * VECTOR_BYTES
            by_access = np.reshape(positions, (1, count, -1))
            yield Batch(form, VECTOR_BYTES, warps.repeat(LANES), addresses.reshape(count, -1), by_access)
        together //= 2


def staggered(batch: Batch, atom_bits: int, conflict_cost: int) -> Batch:
    """Lets lanes that collide take a batch's vectors in different orders, for as long as that pays.

    If all lanes meet in one bank in access 0, and in another in access 1, the odd lanes can take access 1 first. That
    halves the conflicts, and costs a select for each register. A *flip* is such a swap, for one bit of the lane and
    one of the access's number, as a table [access, thread] of the access to take instead.
    """
    count, threads = batch.addresses.shape
    words = count * max(batch.size // 4, 1)
    thread, access = np.arange(threads), np.arange(count)[:, None]
    flips = [
        access ^ (thread >> lane_bit & 1) << access_bit
        for lane_bit in range(floor_log2(banks.phase_threads(batch.size)))
        for access_bit in range(floor_log2(count & -count))  # those that pair all accesses off
    ]
    conflicts = batch.conflicts
    while conflicts and flips:
        after = [banks.conflicts(batch.addresses[flip, thread], batch.size) for flip in flips]
        if (conflicts - min(after)) * conflict_cost <= words * costs.ALU:
            break
        conflicts, flip = min(after), flips[after.index(min(after))]
        positions = np.broadcast_to(batch.positions, (threads, count, batch.size * 8 // atom_bits))
        addresses, positions = batch.addresses[flip, thread], positions[thread[:, None], flip.T]
        batch = attrs.evolve(batch, addresses=addresses, positions=positions, selects=batch.selects + 1)
    return batch
