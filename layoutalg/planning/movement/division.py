"""Dividing a table of addresses by the layouts of vector and matrix instructions."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import NamedTuple

import attrs
import numpy as np

from layoutalg.hardware import banks, costs
from layoutalg.hardware.memory import LANES, VECTOR_BYTES, WORD_BITS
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

    def cost(self, atom_bits: int, banked: bool) -> int:
        """With an estimate for the words that have to be packed or taken apart."""
        per_word = WORD_BITS // atom_bits
        words = self.positions[0].reshape(-1, min(per_word, self.positions.shape[2]))
        natural = (words == words[:, :1] // per_word * per_word + np.arange(words.shape[1])).all(axis=1)
        alu = len(words) * self.selects + len(words) - np.count_nonzero(natural)
        stalls = self.conflicts if banked else 0
        return int(costs.MOVE * len(self.addresses) + costs.ALU * alu + costs.BANK_CONFLICT * stalls)


def by_vectors(table: Ints, atom_bits: int, sizes: Collection[int]) -> tuple[list[Batch], list[int]]:
    """The widest vectors of `sizes` bytes for `table[thread, position]`, and the positions that fit none."""
    widths = sorted((size * 8 // atom_bits for size in sizes if size * 8 >= atom_bits), reverse=True)
    batches, left = [], []
    for columns in column_classes(table >= 0):
        active = table[:, columns[0]] >= 0
        part = table[:, columns] if active.all() else table[active][:, columns]
        order = np.argsort(part[0], kind="stable")
        part, columns = part[:, order], columns[order]
        alignment = np.bitwise_or.reduce(part, axis=0).tolist()
        follows = (part[:, 1:] == part[:, :-1] + 1).all(axis=0).tolist()
        starts: dict[int, list[int]] = {}
        at = 0
        while at < len(columns):
            for width in widths:
                if not alignment[at] % width and at + width <= len(columns) and all(follows[at : at + width - 1]):
                    starts.setdefault(width, []).append(at)
                    at += width
                    break
            else:
                left.append(int(columns[at]))
                at += 1
        for width, firsts in starts.items():
            positions = columns[np.add.outer(firsts, np.arange(width))]
            addresses = np.where(active, table[:, positions[:, 0]].T * atom_bits // 8, NOTHING)
            batches.append(Batch(None, width * atom_bits // 8, active, addresses, positions[None]))
    return batches, left


class MatrixAtoms(NamedTuple):
    """A matrix's layout in atoms: the row and the column that each lane, and each atom of its registers, adds."""

    lane_row: Ints
    lane_column: Ints
    slot_row: Ints
    slot_column: Ints


@lru_cache(maxsize=32)
def matrix_atoms(form: str, atom_bits: int) -> MatrixAtoms | None:
    """None if the form would tear an atom apart."""
    grid = MATRIX_SHAPES[form].layout.grid()
    bits = (grid[:, 0, None] * 8 + np.arange(8)).reshape(-1, atom_bits)
    if (bits != bits[:, :1] + np.arange(atom_bits)).any():
        return None
    row = VECTOR_BYTES * 8 // atom_bits
    lanes, slots = grid[0] * 8 // atom_bits, bits[:, 0] // atom_bits
    return MatrixAtoms(lanes // row, lanes % row, slots // row, slots % row)


def by_matrices(table: Ints, atom_bits: int, form: str) -> list[Batch]:
    """`ldmatrix` or `stmatrix` of this form for as many positions as it divides."""
    shape = matrix_atoms(form, atom_bits)
    if shape is None:
        return []
    row_atoms = VECTOR_BYTES * 8 // atom_bits
    leaders = np.unique(shape.lane_row, return_index=True)[1]
    leader_of = leaders[np.searchsorted(shape.lane_row[leaders], shape.lane_row)]
    batches = []
    for columns in column_classes(table >= 0):
        warps = (table[:, columns[0]] >= 0).reshape(-1, LANES)
        if (warps != warps[:, :1]).any():
            continue
        # The quotient: what is left of each address without the lane's own part.
        probe = table[np.argmax(warps) :][:LANES, columns] - shape.lane_column[:, None]
        columns = columns[(probe == probe[leader_of]).all(axis=0)]
        if not len(columns):
            continue
        rest = table[:, columns].reshape(-1, LANES, len(columns))[warps[:, 0]] - shape.lane_column[:, None]
        rows, within = np.divmod(rest[:, leaders], row_atoms)
        divides = (rest == rest[:, leader_of]).all(axis=(0, 1)) & (within == within[0, 0]).all(axis=(0, 1))
        bundles: dict[bytes, dict[int, int]] = {}
        for at in np.flatnonzero(divides).tolist():
            bundles.setdefault(rows[..., at].tobytes(), {})[int(within[0, 0, at])] = at
        offsets = set(shape.slot_column.tolist())
        whole = [bundle for bundle in bundles.values() if offsets <= bundle.keys()]
        batches += _instructions(form, shape, whole, rows, leaders, columns, warps[:, 0], atom_bits)
    return batches


def _instructions(
    form: str,
    shape: MatrixAtoms,
    bundles: list[dict[int, int]],
    rows: Ints,
    leaders: Ints,
    columns: Ints,
    warps: Bools,
    atom_bits: int,
) -> list[Batch]:
    """A bundle is the positions that share their rows. Any bundles make a matrix, and any matrices an instruction."""
    depth = int(shape.slot_row.max()) + 1
    height = depth * len(leaders)
    slots = list(zip(shape.slot_row.tolist(), shape.slot_column.tolist(), strict=True))
    matrices = np.array(
        [[bundles[at + row][column] for row, column in slots] for at in range(0, len(bundles) - depth + 1, depth)]
    )
    first_of_row = np.unique(shape.slot_row, return_index=True)[1]
    batches = []
    together = MATRIX_REGISTERS * WORD_BITS // (len(slots) * atom_bits)
    while len(matrices):
        count = len(matrices) // together
        if count:
            taken, matrices = matrices[: count * together], matrices[count * together :]
            starts = rows[:, :, taken[:, first_of_row]].transpose(2, 0, 1, 3)  # [matrix, warp, leader, row]
            starts = starts.reshape(count, together, -1, height).swapaxes(1, 2).reshape(count, -1, together * height)
            addresses = np.full((count, len(warps), LANES), NOTHING)
            addresses[:, warps, : together * height] = starts * VECTOR_BYTES
            positions = columns[taken].reshape(1, count, -1)
            batches.append(Batch(form, VECTOR_BYTES, warps.repeat(LANES), addresses.reshape(count, -1), positions))
        together //= 2
    return batches


def staggered(batch: Batch, atom_bits: int, conflict_cost: int) -> Batch:
    """Lets lanes that collide take a batch's vectors in different orders, for as long as that pays."""
    count, threads = batch.addresses.shape
    words = count * max(batch.size // 4, 1)
    thread, access = np.arange(threads), np.arange(count)[:, None]
    flips = [
        access ^ (thread >> lane_bit & 1) << access_bit
        for lane_bit in range(banks.phase_threads(batch.size).bit_length() - 1)
        for access_bit in range((count & -count).bit_length() - 1)
    ]
    stalls = batch.conflicts
    while stalls and flips:
        after = [banks.conflicts(batch.addresses[flip, thread], batch.size) for flip in flips]
        if (stalls - min(after)) * conflict_cost <= words * costs.ALU:
            break
        stalls, flip = min(after), flips[after.index(min(after))]
        positions = np.broadcast_to(batch.positions, (threads, count, batch.size * 8 // atom_bits))
        batch = attrs.evolve(
            batch,
            addresses=batch.addresses[flip, thread],
            positions=positions[thread[:, None], flip.T],
            selects=batch.selects + 1,
        )
    return batch
