"""Rearranging what each thread already holds into new words, with `prmt`, `selp` and `bfi`.

Stores and shuffles want their atoms packed in a certain order, and which place an atom comes from may differ between
threads. Registers cannot be indexed at run time, so such a difference becomes a select, or a computed selector.

`arrange` first drops the bits of the thread id that make no difference, which usually leaves one or two rows of the
table. It then splits the words into groups that share no source, and builds each group from the top down, making each
distinct intermediate word once. A transpose of 2x2 halves takes two `prmt`s, and words that are whole take nothing:

>>> from layoutalg.hardware.targets import target_of
>>> code = Code(target_of("sm_100a"), atom_bits=16, scratch_budget=0, next_register=3, warps=1)
>>> arrange(code, np.tile([0, 2, 1, 3, 4, 5], (32, 1)))
[3, 4, 2]
>>> [(step.low, step.high, hex(step.selector)) for step in code.instructions]
[(0, 1, '0x5410'), (0, 1, '0x7632')]
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from layoutalg.algebra.xor import floor_log2
from layoutalg.hardware.memory import WORD_BITS
from layoutalg.ir.index import Index
from layoutalg.ir.instructions import Insert, Permute, Select
from layoutalg.planning.movement.code import NOTHING, Code, Ints
from layoutalg.planning.movement.formulas import formula, predicate, thread_index

Row = tuple[int, ...]  # for each equal part of a word, its source: `register * parts + part`, or NOTHING


class _Word(NamedTuple):
    """The source of each part of a word, with a row for each value of the thread-id `bits` that it depends on."""

    bits: tuple[int, ...]
    rows: tuple[Row, ...]

    @property
    def parts(self) -> int:
        return len(self.rows[0])


def arrange(code: Code, where: Ints) -> list[int]:
    """Registers that hold `where[thread, position]` in order, densely packed. Negative entries may hold anything."""
    parts = code.per_word
    if spare := -where.shape[1] % parts:
        where = np.pad(where, ((0, 0), (0, spare)), constant_values=NOTHING)
    if where.min() < 0:  # A thread that does not care does as another does, which needs no select.
        where = np.where(where < 0, np.maximum(where.max(axis=0), NOTHING), where)
    bits, where = _deciding_bits(where)
    tables = where.reshape(len(where), -1, parts).transpose(1, 0, 2)  # [word, row, part]
    first_sources: list[int] = (tables[:, 0, 0] // parts).tolist()
    if not bits and min(first_sources) >= 0 and (where[0] == code.places(first_sources)).all():
        return first_sources  # every word exists already
    groups = list(_independent_groups(tables // parts))
    # Each source is renumbered within its own group, which makes groups that are alike equal.
    local = np.full(where.max() // parts + 2, NOTHING)
    for _, sources in groups:
        local[sources] = range(len(sources))
    patterns = np.where(tables < 0, NOTHING, local[tables // parts] * parts + tables % parts)
    registers: dict[int, int] = {}
    for words, sources in groups:
        registers.update(zip(words, _arrange_group(code, bits, patterns[words], sources), strict=True))
    return [registers[number] for number in range(len(tables))]


def _deciding_bits(where: Ints) -> tuple[tuple[int, ...], Ints]:
    """The bits of the thread id that `where` depends on, and its row for each value of those."""
    if (where == where[0]).all():
        return (), where[:1]
    bits: list[int] = []
    for bit in reversed(range(floor_log2(len(where)))):
        halves = where.reshape(-1, 2, 1 << bit, where.shape[1])
        if (halves[:, 0] == halves[:, 1]).all():
            where = halves[:, 0].reshape(-1, where.shape[1])
        else:
            bits.insert(0, bit)
    return tuple(bits), where


def _independent_groups(sources: Ints) -> Iterator[tuple[list[int], list[int]]]:
    """Each connected component, as its words and their source registers. `sources` is [word, row, part]."""
    group_of: dict[int, tuple[list[int], set[int]]] = {}  # by source: the words and the sources of its group so far
    for number, used in enumerate(map(set, sources.reshape(len(sources), -1).tolist())):
        if len(used) > 1:
            used.discard(NOTHING)
        joined = {id(group): group for source in used if (group := group_of.get(source))}
        (words, members), *others = *joined.values(), ([number], used)
        for more_words, more_members in others:
            words += more_words
            members |= more_members
        group_of.update(dict.fromkeys(members, (words, members)))
    for words, members in {id(group[0]): group for group in group_of.values()}.values():
        yield sorted(words), sorted(members)


def _arrange_group(code: Code, bits: tuple[int, ...], pattern: Ints, sources: list[int]) -> list[int]:
    """Most groups repeat an earlier one on other registers, so each pattern is worked out once, and renumbered."""
    if sources == [NOTHING]:
        return [code.constant(0)] * len(pattern)
    key = bits, pattern.shape, pattern.tobytes()
    if key not in code.patterns:
        trial = code.trial()
        trial.next_register = len(sources)
        words = [_Word(bits, tuple(map(tuple, rows))) for rows in pattern.tolist()]
        code.patterns[key] = _cheapest_way(trial, words), trial.instructions
    results, instructions = code.patterns[key]
    actual = [*sources, *code.registers(len(instructions))]
    for step in instructions:
        match step:
            case Permute():
                code.add(Permute(actual[step.result], actual[step.low], actual[step.high], step.selector))
            case Select():
                code.add(Select(actual[step.result], step.condition, actual[step.if_true], actual[step.if_false]))
            case Insert():
                registers = actual[step.result], actual[step.base], actual[step.source]
                code.add(Insert(*registers, step.from_bit, step.to_bit, step.width))
    return [actual[result] for result in results]


def _cheapest_way(code: Code, words: list[_Word]) -> list[int]:
    """Where words need both selects and permutes, either may come first, and the order decides how much is shared."""
    if words[0].bits and words[0].parts > 1 and any(len(_sources(word)) > 2 and _operand_pairs(word) for word in words):
        ways = (partial(_one_by_one, selects_first=True), _with_shared_permutes, _one_by_one)
        return code.cheapest(("", partial(way, words=words)) for way in ways)
    return _one_by_one(code, words)


def _one_by_one(code: Code, words: list[_Word], selects_first: bool = False) -> list[int]:
    return list(map(_Builder(code, selects_first).word, words))


def _with_shared_permutes(code: Code, words: list[_Word]) -> list[int]:
    """Words that draw on the same registers in different threads share one `prmt`, and then select its result."""
    bits, parts = words[0].bits, words[0].parts
    pools: dict[frozenset[int], list[dict[int, Row]]] = {}  # by their sources: permutes, as the rows fixed so far

    def shared(number: int, row: Row) -> dict[int, Row]:
        """A permute of the same sources that gives `row` in the threads of row `number`, or is still free there."""
        pool = pools.setdefault(frozenset(at // parts for at in row if at >= 0), [])
        if not (found := next((rows for rows in pool if rows.setdefault(number, row) == row), None)):
            pool.append(found := {number: row})
        return found

    choices = [[shared(number, row) for number, row in enumerate(word.rows)] for word in words]
    builder = _Builder(code, selects_first=False)
    registers: dict[int, int] = {}

    def register(rows: dict[int, Row]) -> int:
        if id(rows) not in registers:
            first = rows[min(rows)]
            registers[id(rows)] = builder.word(_Word(bits, tuple(rows.get(at, first) for at in range(1 << len(bits)))))
        return registers[id(rows)]

    return [builder.word(_Word(bits, tuple((register(rows),) for rows in choice))) for choice in choices]


def arranging_cost(code: Code, where: Ints) -> int:
    """What `arrange` would cost."""
    trial = code.trial()
    arrange(trial, where)
    return trial.cost


class _Builder:
    """Builds each distinct word once, so that trees of selects share their branches and become butterflies.

    With `selects_first`, whole registers are selected and then permuted, and otherwise the other way round.
    """

    def __init__(self, code: Code, selects_first: bool) -> None:
        self.code, self.selects_first = code, selects_first
        self.built: dict[_Word, int] = {}

    def word(self, word: _Word) -> int:
        word = _simplified(word)
        if word not in self.built:
            self.built[word] = self._build(word)
        return self.built[word]

    def _build(self, word: _Word) -> int:
        sources = _sources(word)
        if word.parts == 1:
            return self._select(word) if word.bits else sources[0]
        if word.parts > 4:  # narrower than the bytes that `prmt` moves
            uniform = all(len({at // word.parts for at in column}) == 1 for column in zip(*word.rows, strict=True))
            return self._insert(word) if uniform else self._select(word)
        if len(sources) <= 2:
            return self._permute(word, sources[0], sources[-1], [sources[0]] * len(word.rows))
        if self.selects_first and (pairs := _operand_pairs(word)):
            low, high = (self.word(_Word(word.bits, tuple((pair[at],) for pair in pairs))) for at in (0, 1))
            return self._permute(word, low, high, [pair[0] for pair in pairs])
        return self._select(word) if word.bits else self._gather_bytes(word.rows[0], sources)

    def _permute(self, word: _Word, low: int, high: int, in_low: list[int]) -> int:
        """`in_low` names, for each row, the source that the register `low` holds."""
        width = 4 // word.parts  # in bytes

        def selector(row: Row, first: int) -> int:
            """A nibble for each byte of the result, which picks from bytes 0 to 3 of `low` and 4 to 7 of `high`."""
            picks = [0 if at < 0 else 4 * (at // word.parts != first) + width * (at % word.parts) for at in row]
            return sum((picks[byte // width] + byte % width) << 4 * byte for byte in range(4))

        selectors = _value(word.bits, tuple(map(selector, word.rows, in_low)), self.code.threads)
        self.code.add(Permute(result := self.code.register(), low, high, selectors))
        return result

    def _gather_bytes(self, row: Row, sources: list[int]) -> int:
        """Two `prmt`s deep. The first carries each byte's neighbour too, which the next word of a transpose wants."""
        moved: dict[int, int] = {}  # where the first steps put each byte
        for pair in (sources[:2], sources[2:]):
            wanted = sorted({at for at in row if at // 4 in pair})
            if len(pair) == 1:
                continue  # a lone source needs no first step
            carried = sorted({*wanted, *(at ^ 1 for at in wanted)})
            carried = carried if len(carried) <= 4 else wanted
            register = self.word(_Word((), ((*carried, NOTHING)[:4],)))
            moved |= {at: 4 * register + carried.index(at) for at in wanted}
        return self.word(_Word((), (tuple(moved.get(at, at) for at in row),)))

    def _select(self, word: _Word) -> int:
        """Chooses between two simpler words: the only two rows, or the halves by the bit that sheds most sources."""
        kinds = list(dict.fromkeys(word.rows))
        if len(kinds) == 2:
            chosen = tuple(row == kinds[1] for row in word.rows)
            branches = [_Word((), (row,)) for row in kinds]
        else:
            at = min(reversed(range(len(word.bits))), key=lambda at: len(_sources(_fixed(word, at, 0))))
            chosen = tuple(bool(row >> at & 1) for row in range(len(word.rows)))
            branches = [_fixed(word, at, 0), _fixed(word, at, 1)]
        if_false, if_true = map(self.word, branches)
        condition = _condition(word.bits, chosen, self.code.threads)
        self.code.add(Select(result := self.code.register(), condition, if_true, if_false))
        return result

    def _insert(self, word: _Word) -> int:
        """Fields narrower than a byte, one run at a time, on top of the source that already has most in place."""
        columns = list(zip(*word.rows, strict=True))
        parts, width = word.parts, WORD_BITS // word.parts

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
            from_bit = _value(word.bits, tuple(at % parts * width for at in column), self.code.threads)
            base, result = result, self.code.register()
            self.code.add(Insert(result, base, column[0] // parts, from_bit, to * width, run * width))
        return result


def _sources(word: _Word) -> list[int]:
    return sorted({at // word.parts for row in word.rows for at in row if at >= 0})


def _operand_pairs(word: _Word) -> list[tuple[int, int]]:
    """Each row's two sources, with one that all rows use first. Empty if a row has more, or none."""
    used = [{at // word.parts for at in row if at >= 0} for row in word.rows]
    if not all(0 < len(sources) <= 2 for sources in used):
        return []
    common = set.intersection(*used)
    ordered = [sorted(sources, key=lambda source: (source not in common, source)) for sources in used]
    return [(sources[0], sources[-1]) for sources in ordered]


def _fixed(word: _Word, at: int, value: int) -> _Word:
    """The word in the threads where `word.bits[at]` has this value."""
    rows = tuple(row for number, row in enumerate(word.rows) if number >> at & 1 == value)
    return _Word(word.bits[:at] + word.bits[at + 1 :], rows)


def _simplified(word: _Word) -> _Word:
    """The same word, in the widest parts that move whole, and without the thread bits that do not matter."""
    while word.parts > 1 and (wider := _in_pairs(word.rows)):
        word = _Word(word.bits, wider)
    for at in reversed(range(len(word.bits))):
        if (low := _fixed(word, at, 0)) == _fixed(word, at, 1):
            word = low
    return word


def _in_pairs(rows: tuple[Row, ...]) -> tuple[Row, ...] | None:
    """The rows in parts twice as wide, if each aligned pair of parts comes from an aligned pair."""
    pairs = [list(zip(row[::2], row[1::2], strict=True)) for row in rows]
    for low, high in chain.from_iterable(pairs):
        misaligned = (low >= 0 and low % 2 == 1) or (high >= 0 and high % 2 == 0)
        if misaligned or (low >= 0 and high >= 0 and high != low + 1):
            return None
    return tuple(tuple(max(pair) >> 1 for pair in row) for row in pairs)


def _by_thread(bits: tuple[int, ...], values: tuple[int, ...], threads: int) -> tuple[Any, Index]:
    """From a value for each row of a word, a table by thread, and its index. The bits may reach a second CTA."""
    ids = np.arange(max(threads, 2 << bits[-1]))
    rows = sum((ids >> bit & 1) << at for at, bit in enumerate(bits))
    return np.array(values)[rows], thread_index(len(ids), threads)


@lru_cache(maxsize=1024)
def _value(bits: tuple[int, ...], values: tuple[int, ...], threads: int) -> Index:
    return formula(*_by_thread(bits, values, threads)) if bits else values[0]


@lru_cache(maxsize=1024)
def _condition(bits: tuple[int, ...], chosen: tuple[bool, ...], threads: int) -> Index:
    return predicate(*_by_thread(bits, chosen, threads))
