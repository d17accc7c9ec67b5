"""Which run-time starts to try, so that a plan that is right at those is right at all.

Once `Motion` has shown that each address moves with its view, a run at one start is a run at another, shifted. Only
these things can still tell two starts apart, and each asks for trials of its own:

| What differs                                       | Starts that are tried                                         |
|----------------------------------------------------|---------------------------------------------------------------|
| How near an access is to the ends of its buffer    | Those that move the view furthest each way                    |
| An address's alignment, or its place in a swizzle  | One for each remainder of the movement                        |
| Which of two views of one buffer an address serves | One that moves them differently                               |
| Whether two accesses meet                          | One for each distance at which they do with no wait between   |
| The gaps around a window that is written in TMEM   | All, unless each column of the tile is like the others        |

Without the proof, every combination of starts is tried.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, combinations, product
from math import prod

import numpy as np

from layoutalg.hardware.memory import LANES, THREADS, TMEM_LANE_STRIDE, VECTOR_BYTES, WORD_BITS
from layoutalg.ir import instructions as ir
from layoutalg.ir.plan import Plan
from layoutalg.sim.machine.pages import distinct
from layoutalg.sim.machine.values import Array
from layoutalg.sim.plan.threads import offsets_at_rest
from layoutalg.tiles import Tile
from layoutalg.verify.interface import Mismatch, variables_of
from layoutalg.verify.motion import MAX_LISTED, Motion, Touch, Unproved, moves_at
from layoutalg.verify.places import bit_addresses

Starts = dict[str, int]
MAX_TRIALS = 4096
_TMEM_ALIGNMENT = 8  # columns: the most that any instruction is known or thought to need
_SWIZZLE_PERIOD = 1024  # bytes: the longest that a descriptor can name
_READS = (ir.Load, ir.LoadMatrix, ir.TmemLoad, ir.TmemLoadReduce)
_ASYNCHRONOUS = (ir.TmemCopy, ir.TmemMma)


def starts_to_try(plan: Plan) -> Iterator[Starts]:
    """The first is all zeros."""
    variables = variables_of(plan)
    zeros = dict.fromkeys(variables, 0)
    yield zeros
    if not any(moving.max_start for moving in variables.values()):
        return
    try:
        wanted = _merged(list(_telling_starts(plan, Motion(plan))), zeros)
    except Unproved:
        count = prod(moving.max_start // moving.multiple_of + 1 for moving in variables.values())
        if count > MAX_TRIALS:
            raise Mismatch(
                f"it cannot be shown to be right at every start of {', '.join(variables)}: its addresses are not seen "
                f"to follow its tiles, and {count} starts are more than the {MAX_TRIALS} that can be tried"
            ) from None
        every = product(*(moving.starts for moving in variables.values()))
        wanted = [dict(zip(variables, values, strict=True)) for values in every]
    yield from (starts for starts in wanted if starts != zeros)


def _merged(requests: list[Starts], zeros: Starts) -> list[Starts]:
    """Each request names some of the variables, so one trial can serve several."""
    trials = [dict(zeros)]
    for request in {tuple(sorted(request.items())): request for request in requests}.values():
        agreeing = (t for t in trials if all(t.get(name, start) == start for name, start in request.items()))
        if (trial := next(agreeing, None)) is not None:
            trial.update(request)
        elif len(trials) == MAX_TRIALS:
            raise Unproved
        else:
            trials.append(dict(request))
    return [zeros | trial for trial in trials]


def _telling_starts(plan: Plan, motion: Motion) -> Iterator[Starts]:
    periods: dict[Tile, int] = defaultdict(int)
    for touch in motion.touches:
        periods[touch.view] = max(periods[touch.view], _period(touch))
    for view, moves in motion.moves.items():
        for extreme in (np.argmin, np.argmax):
            yield {name: int(motion.samples[name][extreme(some)]) for name, some in moves.items()}
        yield from _each_remainder(motion, view, periods[view] or 1)
    for op in plan.operations:
        for one, other in combinations(op.tiles.values(), 2):
            if one.name == other.name and one.memory != "registers":
                apart = _relative_moves(one, other, motion.samples)
                for name, moves in apart.items():
                    yield dict.fromkeys(apart, 0) | {name: int(motion.samples[name][np.flatnonzero(moves)[0]])}
        for view in op.writes:
            if view.memory == "tmem" and motion.moves[view] and not _has_like_columns(view.parent):
                names = list(motion.moves[view])
                for values in product(*(motion.every_start(name).tolist() for name in names)):
                    yield dict(zip(names, values, strict=True))
    yield from _meetings(plan, motion)


def _period(touch: Touch) -> int:
    """A movement by a multiple of this changes nothing that the instruction or the layout can see."""
    storage = touch.view.storage
    swizzle = 1 << max(len(storage.layout.xor), max(storage.layout.xor, default=0).bit_length())
    if storage.memory == "tmem":
        return max(_TMEM_ALIGNMENT, swizzle // WORD_BITS)
    needed = _SWIZZLE_PERIOD if isinstance(touch.instruction, _ASYNCHRONOUS) else _size(touch)
    return max(needed, swizzle * (8 if storage.padded else storage.element.bits) // 8)


def _size(touch: Touch) -> int:
    return max(getattr(touch.instruction, "size", VECTOR_BYTES), 1)


def _each_remainder(motion: Motion, view: Tile, period: int) -> Iterator[Starts]:
    found: dict[tuple[int, int], Starts] = {(0, 0): {}}
    for name, moves in motion.moves[view].items():
        lanes = (moves + (1 << 15)) >> 16 if view.memory == "tmem" else np.zeros_like(moves)
        firsts = np.unique(lanes * period + moves % period, return_index=True)[1]
        grown: dict[tuple[int, int], Starts] = {}
        for ((lane, remainder), starts), at in product(found.items(), firsts.tolist()):
            key = lane + int(lanes[at]), (remainder + int(moves[at])) % period
            grown.setdefault(key, starts | {name: int(motion.samples[name][at])})
        found = grown
    yield from found.values()


def _has_like_columns(tile: Tile) -> bool:
    lanes, bits = np.divmod(distinct([bit_addresses(tile)]), TMEM_LANE_STRIDE)
    uses = np.bincount(lanes * WORD_BITS + bits % WORD_BITS)
    return bool((uses[uses > 0] == bits.max() // WORD_BITS + 1).all())


def _relative_moves(one: Tile, other: Tile, starts: dict[str, Array]) -> dict[str, Array]:
    moves = {name: moves_at(one, name, some) - moves_at(other, name, some) for name, some in starts.items()}
    return {name: some for name, some in moves.items() if some.any()}


def _writes(touch: Touch) -> bool:
    if isinstance(touch.instruction, ir.TmemMma):
        return touch.address == touch.instruction.d
    if isinstance(touch.instruction, ir.TmemCopy):
        return touch.address.space == "tmem"
    return not isinstance(touch.instruction, _READS)


class _Waits:
    """Counts the waits before each instruction, to see which accesses are ordered wherever they may fall."""

    def __init__(self, plan: Plan) -> None:
        def count(*waits: ir.Instruction) -> list[int]:
            return list(accumulate((instruction in waits for instruction in plan.instructions), initial=0))

        self._local = count(ir.Barrier("warpgroup"), ir.Barrier("cluster"))
        self._global = self._local if plan.program.cta_group == 1 else count(ir.Barrier("cluster"))
        self._loads, self._stores = count(ir.TmemWait("ld")), count(ir.TmemWait("st"))

    def phase(self, touch: Touch) -> tuple[int, ...]:
        return tuple(counts[touch.site] for counts in (self._local, self._global, self._loads, self._stores))

    def separate(self, earlier: Touch, later: Touch) -> bool:
        if any(isinstance(touch.instruction, _ASYNCHRONOUS) for touch in (earlier, later)):
            return False
        if earlier.step == later.step and _writes(earlier):  # an operation must read its source as it was
            return False
        if earlier.address.space == "tmem":  # a warp reaches only its own lanes
            counts = self._stores if _writes(earlier) else self._loads
        else:
            counts = self._local if earlier.address.space == "shared" else self._global
        return counts[later.site] > counts[earlier.site]


def _meetings(plan: Plan, motion: Motion) -> Iterator[Starts]:
    waits = _Waits(plan)
    alike: dict[tuple[object, ...], list[Touch]] = defaultdict(list)
    for touch in motion.touches:
        alike[touch.view, touch.step, type(touch.instruction), _writes(touch), waits.phase(touch)].append(touch)
    whole: set[tuple[Tile, Tile]] = set()  # pairs that have been tried at every distance
    for earlier, later in combinations(alike.values(), 2):
        first, second = earlier[0], later[0]
        views = first.view, second.view
        if first.address.buffer != second.address.buffer or not (_writes(first) or _writes(second)):
            continue
        if views in whole or not any(motion.moves[view] for view in views) or waits.separate(first, second):
            continue
        every = {name: motion.every_start(name) for name in _relative_moves(*views, motion.samples)}
        if not every:
            continue
        if first.address.space == "tmem" or any(isinstance(t.instruction, _ASYNCHRONOUS) for t in (first, second)):
            whole.add(views)
            lows, highs = np.array([-(1 << 32)]), np.array([1 << 32])
        else:
            lows, highs = _meeting_distances(_bytes_of(plan, earlier), _bytes_of(plan, later))
        yield from _at_distances(every, _relative_moves(*views, every), lows, highs)


def _bytes_of(plan: Plan, touches: list[Touch]) -> tuple[Array, Array]:
    """The first and last bytes of each run that the accesses cover when all starts are 0."""
    covered = [np.zeros(0, np.int64)]
    for touch in touches:
        offsets, active = offsets_at_rest(plan.program, touch.address, touch.instruction.when)
        if isinstance(touch.instruction, ir.LoadMatrix | ir.StoreMatrix):
            rows = 8 * len(getattr(touch.instruction, "sources", None) or ir.results_of(touch.instruction))
            active = active & (np.arange(THREADS * plan.program.cta_group) % LANES < rows)
        covered.append((offsets[active, None] + np.arange(_size(touch))).reshape(-1))
    if not any(map(len, covered)):
        return covered[0], covered[0]
    places = distinct(covered)
    breaks = np.diff(places) > 1
    return places[np.append(True, breaks)], places[np.append(breaks, True)]


def _meeting_distances(moved: tuple[Array, Array], fixed: tuple[Array, Array]) -> tuple[Array, Array]:
    """Sorted, disjoint ranges, with both ends included, of the movements at which some runs overlap."""
    if len(moved[0]) * len(fixed[0]) > MAX_LISTED:
        return fixed[0][:1] - moved[1][-1:], fixed[1][-1:] - moved[0][:1]
    lows = np.sort(np.subtract.outer(fixed[0], moved[1]), axis=None)
    highs = np.sort(np.subtract.outer(fixed[1], moved[0]), axis=None)
    if not len(lows):
        return lows, highs
    gaps = lows[1:] > highs[:-1]
    return lows[np.append(True, gaps)], highs[np.append(gaps, True)]


def _at_distances(starts: dict[str, Array], moves: dict[str, Array], lows: Array, highs: Array) -> Iterator[Starts]:
    """One combination of starts for each sum of their moves that lies in one of the ranges."""
    if not len(lows):
        return
    sums, chosen = np.zeros(1, np.int64), np.zeros((1, 0), np.int64)
    names = sorted(moves, key=lambda name: -int(np.ptp(moves[name])))
    for done, name in enumerate(names, 1):
        values, firsts = np.unique(moves[name], return_index=True)
        # Only the sums that the other variables can still bring into range are kept.
        least, most = (sum(int(end(moves[other])) for other in names[done:]) for end in (np.min, np.max))
        begins = np.searchsorted(values, lows[0] - most - sums)
        counts = np.searchsorted(values, highs[-1] - least - sums, "right") - begins
        if counts.sum() > 8 * MAX_LISTED:
            raise Unproved
        rows = np.repeat(np.arange(len(sums)), counts)
        columns = np.arange(len(rows)) + np.repeat(begins + counts - counts.cumsum(), counts)
        sums, kept = np.unique(sums[rows] + values[columns], return_index=True)
        chosen = np.column_stack([chosen[rows[kept]], starts[name][firsts[columns[kept]]]])
    meeting = chosen[sums <= highs[np.searchsorted(lows, sums, "right") - 1]]
    if len(meeting) > MAX_TRIALS:
        raise Unproved
    yield from (dict(zip(names, values, strict=True)) for values in meeting.tolist())
