"""Short index expressions for tables of one value a thread."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce

import numpy as np

from layoutalg.algebra.tables import scramble_all
from layoutalg.hardware.memory import THREADS
from layoutalg.ir.index import CTA, THREAD, Index, Lookup, binary
from layoutalg.planning.movement.code import Bools, Ints


def thread_index(rows: int) -> Index:
    """What a table's row number is: a table for a pair has a row for each thread of both CTAs."""
    return THREAD if rows == THREADS else binary("+", THREAD, binary("*", CTA, THREADS))


def formula(values: Ints, active: Bools | None = None, xor: Sequence[int] = (), of: Index | None = None) -> Index:
    """An expression that equals `values[i]` wherever `active[i]`, `i` being the thread unless `of` says otherwise.

    No active value is negative. `xor` is a swizzle that the values may have gone through.
    """
    index = thread_index(len(values)) if of is None else of
    mask = b"" if active is None or active.all() else active.tobytes()
    first = int(values[mask.index(1) if mask else 0])

    def key(table: Ints) -> bytes:
        return (table * active if active is not None and mask else table).tobytes()

    if (found := _sum_of_bits(key(values - first), mask, index)) is not None:
        return binary("+", found, first)
    if (flipped := _xor_of_bits(key(values ^ first), mask, index)) is not None:
        found, reach = flipped
        return binary("+", binary("^", found, first & reach), first & ~reach)
    if (found := _staircase(key(values - first), mask, index)) is not None:
        return binary("+", found, first)
    if xor:
        plain = scramble_all(values, xor)
        if (scramble_all(plain, xor) == values).all():
            inner = formula(plain, active, of=index)
            if not isinstance(inner, Lookup):
                return binary("^", inner, _linear([image ^ (1 << bit) for bit, image in enumerate(xor)], inner))
    return Lookup(tuple((values if active is None else np.where(active, values, first)).tolist()), index)


def formulas(rows: Ints, active: Bools, xor: Sequence[int]) -> Iterator[Index]:
    """The `formula` of each row. Most differ from an earlier one only in bits that all its threads share."""
    live = rows if active.all() else rows[:, active]
    varying = int(np.bitwise_or.reduce(live ^ live[:, :1], axis=None))
    shifts = (live[:, 0] & ~varying).tolist()
    known: dict[bytes, tuple[Index, int]] = {}
    for row, rest, shift in zip(rows, live & varying, shifts, strict=True):
        key = rest.tobytes()
        if key not in known or isinstance(known[key][0], Lookup):
            known[key] = formula(row, active, xor), shift
        yield binary("+", known[key][0], shift - known[key][1])


def predicate(active: Bools) -> Index:
    """An expression that is 1 for the threads in `active`, and 0 for the rest."""
    return _predicate(active.tobytes())


@lru_cache(maxsize=1024)
def _predicate(mask: bytes) -> Index:
    threads = np.flatnonzero(np.frombuffer(mask, bool))
    if len(threads) in (0, len(mask)):
        return int(len(threads) > 0)
    index, everyone = thread_index(len(mask)), np.arange(len(mask))
    low, high = int(threads[0]), int(threads[-1])
    fixed = (len(mask) - 1) & ~int(np.bitwise_or.reduce(threads ^ low))
    on_fixed_bits = binary("==", binary("&", index, fixed), low & fixed)
    matching = everyone[(everyone & fixed) == low & fixed]
    if len(matching) == len(threads):
        return on_fixed_bits
    in_range = binary("<", binary("+", index, -low), high - low + 1)
    if high - low + 1 == len(threads):
        return in_range
    if np.count_nonzero((low <= matching) & (matching <= high)) == len(threads):
        return binary("&", on_fixed_bits, in_range)
    return formula(np.frombuffer(mask, bool).astype(np.int64))


def _unkey(table: bytes, mask: bytes) -> tuple[Ints, Ints]:
    values = np.frombuffer(table, np.int64)
    return values, np.flatnonzero(np.frombuffer(mask, bool)) if mask else np.arange(len(values))


def _bit_pairs(rows: Ints, count: int) -> list[tuple[int, int]]:
    """For each bit of the index, two active rows that differ only in it; or one row twice, where there are none."""
    members = set(rows.tolist())
    return [
        next(((row, row | bit) for row in members if not row & bit and row | bit in members), (rows[0], rows[0]))
        for bit in (1 << at for at in range((count - 1).bit_length()))
    ]


@lru_cache(maxsize=1024)
def _sum_of_bits(table: bytes, mask: bytes, index: Index) -> Index | None:
    values, rows = _unkey(table, mask)
    strides = [int(values[high] - values[low]) for low, high in _bit_pairs(rows, len(values))]
    totals = ((rows[:, None] >> np.arange(len(strides))) & 1) @ np.array(strides, np.int64)
    if (totals - totals[0] != values[rows]).any():
        return None
    total: Index = -int(totals[0])
    start = 0
    for stop in range(1, len(strides) + 1):
        if stop == len(strides) or strides[stop] != 2 * strides[stop - 1]:
            field = binary(">>", index, start)
            if stop < len(strides):
                field = binary("&", field, (1 << (stop - start)) - 1)
            total, start = binary("+", total, binary("*", field, strides[start])), stop
    return total


@lru_cache(maxsize=1024)
def _xor_of_bits(table: bytes, mask: bytes, index: Index) -> tuple[Index, int] | None:
    """The expression, and the bits of the value that it can change."""
    values, rows = _unkey(table, mask)
    images = [int(values[high] ^ values[low]) for low, high in _bit_pairs(rows, len(values))]
    totals = scramble_all(rows, images)
    if (totals ^ totals[0] != values[rows]).any():
        return None
    return binary("^", _linear(images, index), int(totals[0])), reduce(int.__or__, images, 0)


def _linear(images: Sequence[int], index: Index) -> Index:
    """The XOR of `images[i]` over the bits `i` of `index`, with one mask and shift for each distance moved."""
    masks: dict[int, int] = {}
    for bit, image in enumerate(images):
        for to in range(image.bit_length()):
            if image >> to & 1:
                masks[to - bit] = masks.get(to - bit, 0) | 1 << bit
    total: Index = 0
    for distance, mask in masks.items():
        total = binary("^", total, binary("<<" if distance > 0 else ">>", binary("&", index, mask), abs(distance)))
    return total


@lru_cache(maxsize=1024)
def _staircase(table: bytes, mask: bytes, index: Index) -> Index | None:
    """A sum of terms `step * ((index + phase) / period)`, which is what a mixed radix makes of consecutive threads."""
    values, rows = _unkey(table, mask)
    if rows[-1] - rows[0] + 1 != len(rows):
        return None
    jumps, later = np.diff(values[rows]), rows[1:]
    total: Index = 0
    for _ in range(5):
        places = np.flatnonzero(jumps)
        if not len(places):
            return total
        period = int(np.diff(places).min()) if len(places) > 1 else len(values)
        phase = -int(later[places[0]]) % period
        hit = (later + phase) % period == 0
        step = int(np.sort(jumps[hit])[np.count_nonzero(hit) // 2])
        jumps = jumps - step * hit
        stairs = binary("+", binary("/", binary("+", index, phase), period), -((int(rows[0]) + phase) // period))
        total = binary("+", total, binary("*", stairs, step))
    return None
