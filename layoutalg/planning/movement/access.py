"""Loads, stores and reductions between registers and shared or global memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from layoutalg.hardware import costs
from layoutalg.hardware.memory import THREADS, VECTOR_BYTES
from layoutalg.hardware.transfers import MATRIX_SHAPES
from layoutalg.ir.index import WORD_MASK, Index, binary
from layoutalg.ir.instructions import Address, FarAddress, Jump, Load, LoadMatrix, Reduce, Space, Store, StoreMatrix
from layoutalg.planning.movement.arrange import arrange
from layoutalg.planning.movement.code import NOTHING, Code, Held, Ints
from layoutalg.planning.movement.division import Batch, by_matrices, by_vectors, staggered
from layoutalg.planning.movement.formulas import formulas, predicate


class Memory(NamedTuple):
    """A view in shared or global memory, point by point."""

    space: Space
    buffer: str
    addresses: Ints  # [CTA or 1, atom], in atoms; -1 where a CTA takes no part
    alignment: int = VECTOR_BYTES
    xor: tuple[int, ...] = ()  # its swizzle, on bytes
    shift: Index = 0  # bytes added at run time
    conflict_cost: int = costs.BANK_CONFLICT
    jumps: tuple[Jump, ...] = ()  # to where `addresses` count from, in a buffer too large for 32-bit offsets

    def table(self, atoms: Ints) -> Ints:
        """The address of each [thread, position]."""
        return _blanked(self.addresses.take(atoms, axis=1), atoms).reshape(-1, atoms.shape[1])

    def sizes(self, least: int = 1) -> list[int]:
        return [size for size in (1, 2, 4, 8, 16) if least <= size <= self.alignment]


def _blanked(values: Ints, guide: Ints) -> Ints:
    """`values`, less those where `guide` has nothing. Usually it has no gap."""
    return values if guide.min() >= 0 else np.where(guide >= 0, values, NOTHING)


class Reduction(NamedTuple):
    name: Any
    forms: dict[int, str]


def load(code: Code, memory: Memory, atoms: Ints) -> Ints:
    """Loads `atoms`, and returns their `where`."""
    table = memory.table(atoms)
    original = _first_equal_columns(table)
    if repeats := (original != np.arange(len(original))).any():
        table = np.where(original == np.arange(len(original)), table, NOTHING)
    batches, left = divide(code, memory, table, memory.sizes(), loading=True)
    where = np.full(table.shape, NOTHING)
    for batch in batches:
        count, width = batch.positions.shape[1:]
        words = -(-width // code.per_word)
        first = code.next_register
        for address, when in _addresses(code, memory, batch):
            results = code.registers(words)
            form: Any = batch.form
            code.add(
                LoadMatrix(results, address, form, when=when) if form else Load(results, address, batch.size, when=when)
            )
        places = code.places(range(first, code.next_register)).reshape(count, -1)[:, :width]
        if len(batch.positions) == 1:
            where[:, batch.positions[0]] = places
        else:
            where[np.arange(len(where))[:, None, None], batch.positions] = places
    for batch in _containers(table, left, code.atom_bits, 1):
        [(address, when)] = _addresses(code, memory, batch)
        result, positions = code.register(), batch.positions[0, 0]
        code.add(Load((result,), address, 1, when=when))
        where[:, positions] = result * code.per_word + table[:, positions] % (8 // code.atom_bits)
    where = _blanked(where, table)[:, original if repeats else slice(None)]
    _note(code, memory, "loaded from", batches, left)
    return where[:THREADS] if len(where) > THREADS and (where[:THREADS] == where[THREADS:]).all() else where


def store(code: Code, memory: Memory, held: Held, reduction: Reduction | None = None) -> None:
    """Stores every atom of `held`, which must hold each only once."""
    table = memory.table(held.atoms)
    rows = max(len(table), len(held.where))  # either may differ between the CTAs of a pair
    table, where = (part if len(part) == rows else np.tile(part, (2, 1)) for part in (table, held.where))
    where = _blanked(where, table)
    sizes = memory.sizes(4 if memory.space == "multimem" else 1)
    if reduction:
        batches, left = by_vectors(table, code.atom_bits, [size for size in sizes if size in reduction.forms])
        assert not left, "check admits a reduction only if its instructions cover the tile"
    else:
        batches, left = divide(code, memory, table, sizes, loading=False)
        if left:  # an atomic covers a whole word, and would race with a plain store to another byte of it
            batches, left = divide(code, memory, table, memory.sizes(4), loading=False)
    for batch in batches:
        count, width = batch.positions.shape[1:]
        words = -(-width // code.per_word)
        wanted = np.full((len(where), count, words * code.per_word), NOTHING)
        if len(batch.positions) == 1:
            wanted[..., :width] = where[:, batch.positions[0]]
        else:
            wanted[..., :width] = where[np.arange(len(where))[:, None, None], batch.positions]
        registers = arrange(code, wanted.reshape(len(where), -1))
        for at, (address, when) in enumerate(_addresses(code, memory, batch)):
            sources = tuple(registers[at * words : (at + 1) * words])
            form: Any = batch.form
            if reduction:
                code.add(Reduce(sources, address, batch.size, reduction.name, reduction.forms[batch.size], when=when))
            else:
                code.add(
                    StoreMatrix(sources, address, form, when=when)
                    if form
                    else Store(sources, address, batch.size, when=when)
                )
    _store_parts_of_words(code, memory, table, where, left)
    _note(code, memory, "reduced into" if reduction else "stored to", batches, left)


def divide(
    code: Code, memory: Memory, table: Ints, sizes: Collection[int], loading: bool
) -> tuple[list[Batch], list[int]]:
    """The cheapest cover of `table`, and the positions that are too narrow for any instruction."""
    bits = code.atom_bits
    vectors = by_vectors(table, bits, sizes)
    if memory.space != "shared":
        return vectors

    def perfect(batches: list[Batch], left: list[int]) -> bool:
        ideal = costs.MOVE * sum(batch.positions[0].size for batch in batches) * bits // (8 * VECTOR_BYTES)
        return not left and sum(batch.cost(bits, banked=True) for batch in batches) == ideal

    if all(batch.size == VECTOR_BYTES for batch in vectors[0]) and perfect(*vectors):
        return vectors
    covers = []
    for form, shape in MATRIX_SHAPES.items():
        exists = (shape.loads if loading else shape.stores) and (
            code.target.byte_matrices or not shape.needs_byte_matrices
        )
        if exists and VECTOR_BYTES in sizes and (matrices := by_matrices(table, bits, form)):
            rest = table.copy()
            for batch in matrices:
                rest[:, batch.positions[0]] = NOTHING
            batches, left = by_vectors(rest, bits, sizes)
            if perfect(matrices + batches, left):
                return matrices + batches, left
            covers.append((matrices + batches, left))
    covers = [
        ([batch if batch.form else staggered(batch, bits, memory.conflict_cost) for batch in batches], left)
        for batches, left in (vectors, *covers)
    ]

    def price(cover: tuple[list[Batch], list[int]]) -> int:
        each = (batch.cost(bits, banked=False) + memory.conflict_cost * batch.conflicts for batch in cover[0])
        return sum(each) + 2 * costs.MOVE * len(cover[1])

    return min(covers, key=price)


def _addresses(code: Code, memory: Memory, batch: Batch) -> Iterator[tuple[Address, Index]]:
    if memory.space == "shared":
        code.bank_conflicts += batch.conflicts
    when, given = predicate(batch.active), batch.addresses[0] >= 0
    rows = batch.addresses
    if batch.form and not given[batch.active].all():
        # Lanes past the last row repeat the first ones: their addresses are ignored, but must be valid.
        lanes = np.arange(len(given))
        rows = rows[:, lanes // 32 * 32 + lanes % np.count_nonzero(given[batch.active][:32])]
    for offset in formulas(rows, batch.active, memory.xor):
        place = memory.space, memory.buffer, binary("+", offset, memory.shift)
        yield (FarAddress(*place, memory.jumps) if memory.jumps else Address(*place)), when


def _first_equal_columns(table: Ints) -> Ints:
    """For each column, the first that has the same addresses, so that a broadcast is loaded once."""
    if len(set(table.max(axis=0).tolist())) == table.shape[1]:
        return np.arange(table.shape[1])
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(column.tobytes(), at) for at, column in enumerate(table.T)])


def _containers(table: Ints, positions: list[int], atom_bits: int, size: int) -> Iterator[Batch]:
    """One access of `size` bytes for each group of `positions` that always lie within the same such unit."""
    groups: dict[bytes, list[int]] = {}
    for position in positions:
        groups.setdefault((table[:, position] * atom_bits // (8 * size)).tobytes(), []).append(position)
    for key, group in groups.items():
        units = np.frombuffer(key, np.int64)
        yield Batch(None, size, units >= 0, np.maximum(units * size, NOTHING)[None], np.array([[group]]))


def _store_parts_of_words(code: Code, memory: Memory, table: Ints, where: Ints, positions: list[int]) -> None:
    """Other threads own the rest of these bytes, so the zeros go in with an atomic AND, and the ones with an OR."""
    threads = np.arange(len(table))[:, None]
    for batch in _containers(table, positions, code.atom_bits, 4):
        group = batch.positions[0, 0]
        for reduce, neutral in (("and", WORD_MASK), ("or", 0)):
            word = np.tile(code.places([code.constant(neutral)]), (len(table), 1))
            word[threads, table[:, group] % code.per_word] = where[:, group]
            word[~batch.active] = NOTHING
            [(address, when)] = _addresses(code, memory, batch)
            code.add(Reduce(tuple(arrange(code, word)), address, 4, reduce, "b32", when=when))  # type: ignore[arg-type]


def _note(code: Code, memory: Memory, verb: str, batches: list[Batch], left: list[int]) -> None:
    forms = Counter(
        f"{batch.form} matrices" if batch.form else f"{batch.size}-byte vectors{', staggered' * bool(batch.selects)}"
        for batch in batches
    )
    if left:
        forms["pieces of a byte" if verb == "loaded from" else "atomics, where threads share a word"] = 1
    note = f"{verb} {memory.space} memory in {' and '.join(forms)}"
    if note not in code.notes:
        code.notes.append(note)
