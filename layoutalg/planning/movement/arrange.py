"""Rearranging what each thread already holds into new words, with `prmt`, `selp` and `bfi`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layoutalg.hardware.memory import THREADS
from layoutalg.ir.index import Index
from layoutalg.ir.instructions import Insert, Permute, Select
from layoutalg.planning.movement.code import NOTHING, Code, Ints
from layoutalg.planning.movement.formulas import formula, predicate

Row = tuple[int, ...]


class _Word(NamedTuple):
    """The source of each part of a word, with a row for each value of the thread-id `bits` that it depends on."""

    bits: tuple[int, ...]
    rows: tuple[Row, ...]


def arrange(code: Code, where: Ints) -> list[int]:
    """Registers that hold `where[thread, position]` in order, densely packed. Negative entries may hold anything."""
    parts = code.per_word
    if spare := -where.shape[1] % parts:
        where = np.pad(where, ((0, 0), (0, spare)), constant_values=NOTHING)
    if where.min() < 0:
        where = np.where(where < 0, np.maximum(where.max(axis=0), NOTHING), where)
    bits: list[int] = []
    if (where == where[0]).all():
        where = where[:1]
    for bit in reversed(range(len(where).bit_length() - 1)):
        halves = where.reshape(-1, 2, 1 << bit, where.shape[1])
        if (halves[:, 0] == halves[:, 1]).all():
            where = halves[:, 0].reshape(-1, where.shape[1])
        else:
            bits.insert(0, bit)
    words = where.reshape(len(where), -1, parts).transpose(1, 0, 2).tolist()
    builder = _Builder(code)
    return [builder.word(_Word(tuple(bits), tuple(map(tuple, rows)))) for rows in words]


def arranging_cost(code: Code, where: Ints) -> int:
    trial = code.trial()
    arrange(trial, where)
    return trial.cost


class _Builder:
    """Builds each distinct word once, so that trees of selects share their branches and become butterflies."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.built: dict[_Word, int] = {}

    def word(self, word: _Word) -> int:
        word = _simplified(word)
        if word not in self.built:
            self.built[word] = self._build(word)
        return self.built[word]

    def _build(self, word: _Word) -> int:
        parts = len(word.rows[0])
        sources = _sources(word)
        if not sources:
            return self.code.constant(0)
        if parts == 1:
            return self._select(word) if word.bits else sources[0]
        if parts > 4:
            steady = all(len({at // parts for at in column}) == 1 for column in zip(*word.rows, strict=True))
            return self._insert(word) if steady else self._select(word)
        if len(sources) <= 2:
            return self._permute(word, sources)
        return self._select(word) if word.bits else self._gather_bytes(word.rows[0], sources)

    def _permute(self, word: _Word, sources: list[int]) -> int:
        parts = len(word.rows[0])
        width = 4 // parts

        def selector(row: Row) -> int:
            picks = [0 if at < 0 else 4 * sources.index(at // parts) + width * (at % parts) for at in row]
            return sum((picks[byte // width] + byte % width) << 4 * byte for byte in range(4))

        result = self.code.register()
        self.code.add(Permute(result, sources[0], sources[-1], _by_thread(word, selector)))
        return result

    def _gather_bytes(self, row: Row, sources: list[int]) -> int:
        """Two `prmt`s deep. The first carries each byte's neighbour too, which the next word of a transpose wants."""
        moved: dict[int, int] = {}
        for pair in (sources[:2], sources[2:]):
            wanted = sorted({at for at in row if at // 4 in pair})
            if len(pair) == 1:
                moved |= {at: at for at in wanted}
                continue
            carried = sorted({*wanted, *(at ^ 1 for at in wanted)})
            carried = carried if len(carried) <= 4 else wanted
            register = self.word(_Word((), ((*carried, NOTHING)[:4],)))
            moved |= {at: 4 * register + carried.index(at) for at in wanted}
        return self.word(_Word((), (tuple(moved.get(at, NOTHING) for at in row),)))

    def _select(self, word: _Word) -> int:
        kinds = list(dict.fromkeys(word.rows))
        if len(kinds) == 2:
            chosen = tuple(row == kinds[1] for row in word.rows)
            branches = [_Word((), (row,)) for row in kinds]
        else:
            at = min(reversed(range(len(word.bits))), key=lambda at: len(_sources(_fixed(word, at, 0))))
            chosen = tuple(bool(row >> at & 1) for row in range(len(word.rows)))
            branches = [_fixed(word, at, 0), _fixed(word, at, 1)]
        if_false, if_true = map(self.word, branches)
        result = self.code.register()
        self.code.add(Select(result, _condition(word.bits, chosen), if_true, if_false))
        return result

    def _insert(self, word: _Word) -> int:
        """Fields narrower than a byte, one run at a time, on top of the source that already has most in place."""
        columns = list(zip(*word.rows, strict=True))
        parts = len(columns)
        width = 32 // parts

        def in_place(register: int) -> list[int]:
            return [to for to, column in enumerate(columns) if set(column) == {register * parts + to}]

        result = max(_sources(word), key=lambda register: len(in_place(register)))
        done = {*in_place(result), *(to for to, column in enumerate(columns) if column[0] < 0)}
        for to, column in enumerate(columns):
            if to in done:
                continue
            run = 1
            while to + run < parts and all(
                after == at + run and after % parts for at, after in zip(column, columns[to + run], strict=True)
            ):
                done.add(to + run)
                run += 1
            from_bit = _value(word.bits, tuple(at % parts * width for at in column))
            base, result = result, self.code.register()
            self.code.add(Insert(result, base, column[0] // parts, from_bit, to * width, run * width))
        return result


def _sources(word: _Word) -> list[int]:
    parts = len(word.rows[0])
    return sorted({at // parts for row in word.rows for at in row if at >= 0})


def _fixed(word: _Word, at: int, value: int) -> _Word:
    rows = tuple(row for number, row in enumerate(word.rows) if number >> at & 1 == value)
    return _Word(word.bits[:at] + word.bits[at + 1 :], rows)


def _simplified(word: _Word) -> _Word:
    """The same word, in the widest parts that move whole, and without the thread bits that do not matter."""
    while len(word.rows[0]) > 1 and (wider := _in_pairs(word.rows)):
        word = _Word(word.bits, wider)
    for at in reversed(range(len(word.bits))):
        if (low := _fixed(word, at, 0)) == _fixed(word, at, 1):
            word = low
    return word


def _in_pairs(rows: tuple[Row, ...]) -> tuple[Row, ...] | None:
    paired = []
    for row in rows:
        pairs = []
        for low, high in zip(row[::2], row[1::2], strict=True):
            if (low >= 0 and low & 1) or (high >= 0 and (not high & 1 or 0 <= low != high - 1)):
                return None
            pairs.append(max(low, high) >> 1)
        paired.append(tuple(pairs))
    return tuple(paired)


def _by_thread(word: _Word, value_of: Callable[[Row], int]) -> Index:
    return _value(word.bits, tuple(map(value_of, word.rows)))


def _spread(bits: tuple[int, ...], values: tuple[int, ...]) -> Ints:
    threads = np.arange(max(THREADS, 2 << bits[-1]))
    spread: Ints = np.array(values)[sum((threads >> bit & 1) << at for at, bit in enumerate(bits))]
    return spread


@lru_cache(maxsize=1024)
def _value(bits: tuple[int, ...], values: tuple[int, ...]) -> Index:
    return formula(_spread(bits, values)) if bits else values[0]


@lru_cache(maxsize=1024)
def _condition(bits: tuple[int, ...], chosen: tuple[bool, ...]) -> Index:
    return predicate(_spread(bits, chosen).astype(bool))
