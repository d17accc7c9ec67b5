"""Exchanges within a warp that need no memory: `shfl` and `movmatrix`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from layoutalg.algebra.f2 import Subspace
from layoutalg.hardware import costs
from layoutalg.hardware.memory import LANES, THREADS
from layoutalg.hardware.transfers import MATRIX_SHAPES
from layoutalg.ir.instructions import MoveMatrix, Shuffle
from layoutalg.planning.movement.arrange import arrange, arranging_cost
from layoutalg.planning.movement.code import NOTHING, Code, Held, Ints
from layoutalg.planning.movement.formulas import formula

_THREAD = np.arange(THREADS)[:, None]


class Found(NamedTuple):
    """For each wanted atom, the nearest thread of the same warp that has it, and its register; or -1 for both."""

    thread: Ints
    where: Ints


def find(held: Held, atoms: Ints, lanes: int = LANES) -> Found:
    """Looks for `atoms` in each thread's group of `lanes`, nearest first."""
    count = max(held.atoms.max(), atoms.max()) + 2
    holder, place = np.full(count, NOTHING), np.full(count, NOTHING)
    holder[held.atoms], place[held.atoms] = _THREAD, held.where
    holder[NOTHING] = NOTHING
    present = held.atoms >= 0
    if np.count_nonzero(holder >= 0) == np.count_nonzero(present):
        thread = holder[atoms]
        near = (thread >= 0) & (thread ^ _THREAD < lanes)
        return Found(np.where(near, thread, NOTHING), np.where(near, place[atoms], NOTHING))

    keys, first = np.unique((held.atoms * THREADS + _THREAD)[present], return_index=True)
    places = held.where[present][first]
    found = Found(np.full(atoms.shape, NOTHING), np.full(atoms.shape, NOTHING))
    rows, columns = np.nonzero(atoms >= 0)
    for distance in range(lanes):
        wanted = atoms[rows, columns] * THREADS + (rows ^ distance)
        at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        hit = keys[at] == wanted
        found.thread[rows[hit], columns[hit]] = rows[hit] ^ distance
        found.where[rows[hit], columns[hit]] = places[at[hit]]
        rows, columns = rows[~hit], columns[~hit]
    return found


def by_movmatrix(code: Code, held: Held, atoms: Ints) -> Ints | None:
    """Makes each word of `atoms` by transposing a word that the warp already has, if every one can be made so."""
    if code.atom_bits > 16 or atoms.shape[1] % code.per_word:
        return None
    plain, transposed = (
        MATRIX_SHAPES[form].layout.grid()[::2].T.reshape(-1) for form in ("m8n8.b16", "m8n8.trans.b16")
    )
    warps, half = THREADS // LANES, code.per_word // 2
    halves = atoms.reshape(warps, LANES, -1, 2, half).swapaxes(2, 3).reshape(warps, 2 * LANES, -1, half)
    before = np.empty_like(halves)
    before[:, np.argsort(plain)[transposed // 2]] = halves
    needed = before.reshape(warps, LANES, 2, -1, half).swapaxes(2, 3).reshape(atoms.shape)
    if not {*needed[0].tolist()} <= {NOTHING, *held.atoms[0].tolist()}:  # one thread usually settles it
        return None
    where = find(held, needed, lanes=1).where
    if ((where < 0) & (needed >= 0)).any():
        return None
    moved: dict[int, int] = {}
    words = arrange(code, where)
    for word in words:
        if word not in moved:
            moved[word] = code.register()
            code.add(MoveMatrix(moved[word], word))
    return np.where(atoms >= 0, code.places(moved[word] for word in words), NOTHING)


def by_shuffles(code: Code, found: Found, atoms: Ints) -> Ints:
    """Moves `atoms` in rounds. In round `k`, thread `t` hears from `partner[t] ^ k`.

    Any one-to-one `partner` gives each thread one listener a round, so the identity always works. A partner that
    follows the exchange's own pattern needs fewer rounds.
    """
    # One shuffle brings a thread one word from one lane.
    heard = (
        np.bincount(found.thread[t][found.thread[t] >= 0], minlength=THREADS) * (_THREAD[:, 0] != t) for t in (0, 1)
    )
    code.expect(costs.MOVE * max(int((-(-counts // code.per_word)).sum()) for counts in heard))
    orders = [np.arange(atoms.shape[1]), found.where][: 1 + (code.per_word > 1)]
    options = sorted((_rounds(code, found, partner) for partner in _partners(found, atoms)), key=_Rounds.shuffles)
    for count, alike in groupby(options, _Rounds.shuffles):
        code.expect(costs.MOVE * count)
        if schedules := [s for rounds in alike for order in orders if (s := _schedule(code, found, rounds, order))]:
            break
    return code.cheapest([("", partial(_emit, found, schedule)) for schedule in schedules], arranging_cost)


class _Rounds(NamedTuple):
    partner: Ints
    of_atoms: Ints  # [thread, position]; LANES for an atom that is not wanted
    counts: Ints  # [thread, round]: how many atoms arrive
    words: Ints  # [round]: how many shuffles it takes

    def shuffles(self) -> int:
        return int(self.words.sum())


class _Schedule(NamedTuple):
    sent: Ints  # [thread, place]: the `where` of what goes in each shuffled word
    lanes: list[Ints]  # for each word, the thread that each thread reads
    arrival: Ints  # [thread, position]: the place at which an atom arrives, or -1 if it does not travel


def _partners(found: Found, atoms: Ints) -> Iterator[Ints]:
    identity = _THREAD[:, 0]
    complete = np.flatnonzero((found.thread >= 0).all(axis=0))
    if len(complete):
        partner = found.thread[:, complete[0]]
        bits = [1 << at for at in range(LANES.bit_length() - 1)]
        steps = {bit: int(partner[bit] ^ partner[0]) for bit in bits}
        reached, seen = Subspace(steps.values()), Subspace()
        unused = np.unique(found.thread[0, complete] ^ partner[0]).tolist()
        # A lane bit that does not change the first source must pick among the lanes that the other positions use.
        idle = [bit for bit in bits if not seen.add(steps[bit]) and (atoms[bit] != atoms[0]).any()]
        for bit in sorted(idle, key=lambda bit: bit not in unused):
            extra = next((step for step in (*[bit] * (bit in unused), *unused, bit, *bits) if reached.add(step)), 0)
            partner = partner ^ (identity // bit & 1) * extra
        if (partner ^ identity != partner[0]).any():
            yield partner
    yield identity


def _rounds(code: Code, found: Found, partner: Ints) -> _Rounds:
    rounds = np.where(found.thread >= 0, found.thread ^ partner[:, None], LANES)
    travelling = np.zeros(LANES + 1, bool)
    travelling[rounds[found.thread != _THREAD]] = True
    travelling[LANES] = False
    slots = (rounds + _THREAD * (LANES + 1)).reshape(-1)
    counts = np.bincount(slots, minlength=THREADS * (LANES + 1)).reshape(THREADS, LANES + 1)
    return _Rounds(partner, rounds, counts, -(-counts.max(axis=0) // code.per_word) * travelling)


def _schedule(code: Code, found: Found, option: _Rounds, order: Ints) -> _Schedule | None:
    partner, rounds, counts, words = option
    moves = words[rounds] > 0
    by_round = np.argsort(rounds << 40 | order & 0xFFFFFFFF, axis=1, kind="stable")
    rank = np.empty_like(rounds)
    rank[_THREAD, by_round] = np.arange(rounds.shape[1])
    rank -= (counts.cumsum(axis=1) - counts)[_THREAD, rounds]

    arrival = np.where(moves, (words.cumsum() - words)[rounds] * code.per_word + rank, NOTHING)
    sent = np.full((THREADS, words.sum() * code.per_word), NOTHING)
    sent[found.thread[moves], arrival[moves]] = found.where[moves]
    if (sent[found.thread[moves], arrival[moves]] != found.where[moves]).any():
        return None  # two listeners of one thread want different things
    return _Schedule(sent, [partner ^ step for step in np.repeat(np.arange(LANES + 1), words)], arrival)


def _emit(found: Found, schedule: _Schedule, code: Code) -> Ints:
    words = arrange(code, schedule.sent)
    results = code.registers(len(words))
    for result, word, source in zip(results, words, schedule.lanes, strict=True):
        code.add(Shuffle(result, word, formula(source % LANES)))
    return np.where(schedule.arrival >= 0, code.places(results)[schedule.arrival], found.where)
