"""Turning a table of one value for each thread into a short index expression.

Routes work out addresses, lanes and selectors as tables, but a thread must compute its own from its
id. So we fit the forms that layouts give rise to, simplest first, and check each fit against the
whole table:

1. a sum of the id's bits, each times a stride, for plain strides;
2. a XOR of the id's bits, each times a vector, for swizzles;
3. a sum of a few quotients of the id, for extents that are not powers of two;
4. one of those under a known swizzle.

Those are the *short* formulas. Failing them, an address is fitted by its `coordinates`. Then come a
longer sum of quotients, and for a table of few values, its bits in constants. A `Lookup` is a load
from global memory that the access must wait for, and is the last resort.

>>> formula(16 * np.arange(128) + 4, THREAD) == binary("+", binary("*", THREAD, 16), 4)
True
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from layoutalg.algebra.f2 import diagonals
from layoutalg.algebra.tables import scramble_all
from layoutalg.hardware.memory import WORD_BITS
from layoutalg.ir.index import CTA, THREAD, Index, Lookup, binary
from layoutalg.planning.movement.code import Bools, Ints
from layoutalg.planning.movement.quotients import MAX_TERMS, fit_terms, quotient, remainder, sum_of

_FEW_TERMS = 5  # quotients in a short formula
_MAX_CONSTANTS = 128  # words that may stand in for a table


class _Table(NamedTuple):
    """A table as bytes, so that fits can be cached: most accesses differ only by a constant."""

    values: bytes  # 0 in the rows that are not active
    active: bytes  # empty if all rows are

    @classmethod
    def of(cls, values: Ints, active: Bools | None) -> _Table:
        if active is None or active.all():
            return cls(values.tobytes(), b"")
        return cls((values * active).tobytes(), active.tobytes())

    def unpack(self) -> tuple[Ints, Ints]:
        """The values, and the numbers of the active rows."""
        values = np.frombuffer(self.values, np.int64)
        if self.active:
            return values, np.flatnonzero(np.frombuffer(self.active, bool))
        return values, np.arange(len(values))


def thread_index(rows: int, threads: int) -> Index:
    """The row that a thread reads in a table of so many."""
    if rows == threads:
        return THREAD
    return binary("+", THREAD, binary("*", CTA, threads))  # the table has both CTAs of a pair


def formula(
    values: Ints,
    index: Index,
    active: Bools | None = None,
    xor: Sequence[int] = (),
) -> Index:
    """An expression in `index` that equals `values[index]` wherever `active[index]`.

    No active value is negative. `xor` is a swizzle that the values may have gone through.
    """
    if (found := short_formula(values, index, active, xor)) is not None:
        return found
    return _long_formula(values, index, active, xor)


def short_formula(
    values: Ints,
    index: Index,
    active: Bools | None = None,
    xor: Sequence[int] = (),
) -> Index | None:
    """As `formula`, but only if it takes a handful of terms."""
    if active is not None and not active.any():  # as in a TMEM load that meets only padding
        return 0
    first = _first(values, active)
    rising = _Table.of(values - first, active)
    if (found := _sum_of_bits(rising, index)) is not None:
        return binary("+", found, first)
    if (flipped := _xor_of_bits(_Table.of(values ^ first, active), index)) is not None:
        found, changing = flipped
        # The bits that never change are added, so that they can become an immediate offset.
        return binary("+", binary("^", found, first & changing), first & ~changing)
    plain = _unswizzled(values, xor)
    if plain is not None and (found := short_formula(plain, index, active)) is not None:
        return swizzled(found, xor)
    if (found := _sum_of_quotients(rising, index, _FEW_TERMS)) is not None:
        return binary("+", found, first)
    return None


def _long_formula(values: Ints, index: Index, active: Bools | None, xor: Sequence[int]) -> Index:
    plain = _unswizzled(values, xor)
    if plain is not None and not isinstance(found := formula(plain, index, active), Lookup):
        return swizzled(found, xor)
    first = _first(values, active)
    rising = _Table.of(values - first, active)
    if (summed := _sum_of_quotients(rising, index, MAX_TERMS)) is not None:
        return binary("+", summed, first)
    if active is not None:
        values = np.where(active, values, first)
    if (packed := _from_constants(values, index)) is not None:
        return packed
    return Lookup(tuple(values.tolist()), index)


def _first(values: Ints, active: Bools | None) -> int:
    return int(values[0 if active is None else active.argmax()])


def is_own_inverse(xor: Sequence[int]) -> bool:
    images = np.array(xor, np.int64)
    return bool((scramble_all(images, xor) == 1 << np.arange(len(xor))).all())


def _unswizzled(values: Ints, xor: Sequence[int]) -> Ints | None:
    if xor and is_own_inverse(xor):
        return scramble_all(values, xor)
    return None


def swizzled(plain: Index, xor: Sequence[int]) -> Index:
    flipped_by_bit = [image ^ (1 << bit) for bit, image in enumerate(xor)]
    return binary("^", plain, _xor_of_shifts(flipped_by_bit, plain))


def formulas(
    rows: Ints,
    index: Index,
    active: Bools,
    xor: Sequence[int],
    otherwise: Callable[[int], Index | None],
) -> Iterator[Index]:
    """The `formula` of each row. Most differ from an earlier one only by a constant.

    `otherwise` takes the number of a row that has no short formula, and may know another.
    """
    live = rows if active.all() else rows[:, active]
    varying = int(np.bitwise_or.reduce(live ^ live[:, :1], axis=None))  # bits, between threads
    shifts = (live[:, 0] & ~varying).tolist()
    known: dict[bytes, tuple[Index, int]] = {}  # by a row's varying bits: its formula and shift
    for number, (rest, shift) in enumerate(zip(live & varying, shifts, strict=True)):
        key = rest.tobytes()
        if key not in known:
            found = short_formula(rows[number], index, active, xor)
            if found is None:
                found = otherwise(number)
            if found is None:
                found = _long_formula(rows[number], index, active, xor)
            known[key] = found, shift
        expression, its_shift = known[key]
        yield binary("+", expression, shift - its_shift)


def predicate(active: Bools, index: Index) -> Index:
    """An expression that is 1 for the threads in `active`, and 0 for the rest."""
    return _predicate(active.tobytes(), index)


@lru_cache(maxsize=1024)
def _predicate(mask: bytes, index: Index) -> Index:
    """Tries a test of some bits of the index, a range, and then both together."""
    threads = np.flatnonzero(np.frombuffer(mask, bool))
    if len(threads) == 0:
        return 0
    if len(threads) == len(mask):
        return 1
    everyone = np.arange(len(mask))
    low, high = int(threads[0]), int(threads[-1])
    fixed = (len(mask) - 1) & ~int(np.bitwise_or.reduce(threads ^ low))  # bits in which all agree
    on_fixed_bits = binary("==", binary("&", index, fixed), low & fixed)
    matching = everyone[(everyone & fixed) == low & fixed]
    if len(matching) == len(threads):
        return on_fixed_bits
    in_range = binary("<", binary("+", index, -low), high - low + 1)  # below `low`, it wraps
    if high - low + 1 == len(threads):
        return in_range
    if np.count_nonzero((low <= matching) & (matching <= high)) == len(threads):
        return binary("&", on_fixed_bits, in_range)
    # Within the range, a ragged edge comes round once in each row.
    values = np.frombuffer(mask, bool).astype(np.int64)
    within = (low <= everyone) & (everyone <= high)
    period = _period(values[within])
    if period <= WORD_BITS and within.all():
        return _field_of_constants(values[:period], 1, remainder(index, period))
    if period <= WORD_BITS:
        pattern = np.roll(values[within][:period], low)
        return binary("&", _field_of_constants(pattern, 1, remainder(index, period)), in_range)
    return formula(values, index)


def _bit_pairs(rows: Ints, count: int) -> list[tuple[int, int]]:
    """For each bit of the index, two active rows that differ only in it."""
    members = set(rows.tolist())

    def pair(bit: int) -> tuple[int, int]:
        for row in members:
            if not row & bit and row | bit in members:
                return row, row | bit
        return rows[0], rows[0]  # there are none, so the bit is taken to change nothing

    return [pair(1 << at) for at in range((count - 1).bit_length())]


@lru_cache(maxsize=1024)
def _sum_of_bits(table: _Table, index: Index) -> Index | None:
    values, rows = table.unpack()
    strides = [int(values[high] - values[low]) for low, high in _bit_pairs(rows, len(values))]
    totals = ((rows[:, None] >> np.arange(len(strides))) & 1) @ np.array(strides, np.int64)
    if (totals - totals[0] != values[rows]).any():
        return None
    total: Index = -int(totals[0])
    start = 0  # A run of bits whose strides double is one field, and takes one term.
    for stop in range(1, len(strides) + 1):
        if stop == len(strides) or strides[stop] != 2 * strides[stop - 1]:
            field = binary(">>", index, start)
            if stop < len(strides):
                field = binary("&", field, (1 << (stop - start)) - 1)
            total, start = binary("+", total, binary("*", field, strides[start])), stop
    return total


@lru_cache(maxsize=1024)
def _xor_of_bits(table: _Table, index: Index) -> tuple[Index, int] | None:
    """The expression, and the bits of the value that it can change."""
    values, rows = table.unpack()
    images = [int(values[high] ^ values[low]) for low, high in _bit_pairs(rows, len(values))]
    totals = scramble_all(rows, images)
    if (totals ^ totals[0] != values[rows]).any():
        return None
    changing = reduce(int.__or__, images, 0)
    return binary("^", _xor_of_shifts(images, index), int(totals[0])), changing


def _xor_of_shifts(images: Sequence[int], index: Index) -> Index:
    """The XOR of `images[i]` over the bits `i` of `index`."""
    total: Index = 0
    for distance, mask in diagonals(images).items():  # bits that move equally far share a term
        bits = binary("&", index, mask)
        moved = binary("<<", bits, -distance) if distance < 0 else binary(">>", bits, distance)
        total = binary("^", total, moved)
    return total


@lru_cache(maxsize=1024)
def _sum_of_quotients(table: _Table, index: Index, most: int) -> Index | None:
    values, rows = table.unpack()
    terms = fit_terms(rows, values[rows], most)
    if terms is None:
        return None
    return sum_of(terms, index, int(rows[0]))


def _period(values: Ints) -> int:
    """The least distance at which the values repeat, or else how many there are."""
    for period in np.flatnonzero(values == values[0])[1:].tolist():
        if (values[period:] == values[:-period]).all():
            return int(period)
    return len(values)


def _from_constants(values: Ints, index: Index) -> Index | None:
    """For a table of few distinct values, such as selectors: each row's choice among them."""
    distinct, choices = np.unique(values, return_inverse=True)
    if len(distinct) > MAX_TERMS:
        return None
    period = _period(choices)
    bits = 1 << ((len(distinct) - 1).bit_length() - 1).bit_length()  # so that fields fill words
    if period * bits > _MAX_CONSTANTS * WORD_BITS:
        return None
    if period < len(values):
        index = remainder(index, period)
    return formula(distinct, _field_of_constants(choices[:period], bits, index))


def _field_of_constants(fields: Ints, bits: int, index: Index) -> Index:
    """`fields[index]`, each of `bits` bits, shifted out of the word that has it."""
    per_word = WORD_BITS // bits
    words = [
        sum(field << place * bits for place, field in enumerate(fields[at:][:per_word].tolist()))
        for at in range(0, len(fields), per_word)
    ]
    terms: list[Index] = [*words]
    if len(words) > 1:
        number = quotient(index, per_word)
        terms = [binary("*", binary("==", number, at), word) for at, word in enumerate(words)]
    while len(terms) > 1:  # in pairs, so that the expression stays shallow
        terms = [reduce(partial(binary, "+"), terms[at : at + 2]) for at in range(0, len(terms), 2)]
    shift = binary("*", remainder(index, per_word), bits)
    return binary("&", binary(">>", terms[0], shift), (1 << bits) - 1)
