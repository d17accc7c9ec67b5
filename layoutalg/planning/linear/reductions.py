"""A `Reduction` between fragments that are made of bits.

The stages are those of `movement.reductions`. Each bit of a reduced axis is a slot, a lane or a
warp. Slots are folded and lanes are halved. Warps are left: a conversion turns those into slots and
lanes, which then end the same way. Results keep the numbers that their bits have in the source.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from math import prod

from layoutalg.algebra.digits import ceil_div
from layoutalg.hardware.costs import BARRIER, SHUFFLE
from layoutalg.ir.instructions import Barrier
from layoutalg.ir.reduction import Reduction
from layoutalg.planning.linear.bits import LANE_BITS, Spread, holding_of, mask_of, padded
from layoutalg.planning.linear.conversions import convert, leaving
from layoutalg.planning.linear.copies import Route
from layoutalg.planning.linear.partials import Operator, Partials
from layoutalg.planning.linear.scratch import least_cost
from layoutalg.planning.linear.steps import (
    UNCHANGED,
    Job,
    Option,
    Registers,
    Step,
    best_option,
    chain,
    cheapest,
    noting,
)
from layoutalg.planning.movement.code import MAX_WORK, MOVE_WORK, Listing
from layoutalg.planning.movement.partials import has_redux, redux_pays

_LANES = range(LANE_BITS)


def reduction_route(op: Reduction, job: Job) -> Route | None:
    """None if it takes tables to plan `op`, which `check` has passed. `job` has the source's frame."""
    src, dst = holding_of(op.src, is_read=True), holding_of(op.dst)
    if src is None or dst is None:
        return None
    operator = Operator(op.reduce, op.src.dtype)
    step = _reduction(job, operator, op.axes, src.spread, dst.spread)
    if step is None or MOVE_WORK * step.counts.instructions > MAX_WORK:
        return None  # near the limit, tables count the work exactly
    return Route(op, step, src, dst)


@lru_cache(maxsize=4096)
def _reduction(
    job: Job, operator: Operator, axes: tuple[int, ...], held: Spread, wanted: Spread
) -> Step | None:
    frame = job.frame
    reduced = sum(sum(frame.axes[axis]) for axis in axes)
    kept = sorted(bit for bits in (frame.halves, *frame.axes) for bit in bits if not bit & reduced)
    in_source = {1 << at: bit for at, bit in enumerate(kept)}
    wanted = Spread(*(tuple([in_source.get(bit, bit) for bit in bits]) for bits in wanted))
    repeats = [(odd, axis in axes) for axis, odd in enumerate(frame.odd) if odd > 1]
    left = prod(odd for odd, is_reduced in repeats if not is_reduced)
    job = job._replace(frame=frame._replace(repeats=left))

    values = Partials(job, operator, held)
    values.fold(reduced, repeats)
    routes = [_Reducer(job, operator, reduced, wanted).run(values.spread)]
    if left > 1:  # if lanes are left when all slots are halved, repeats can be halved too
        axis = next(at for at, odd in enumerate(frame.odd) if odd > 1 and at not in axes)
        lanes = sum(bool(bit & reduced) for bit in held.threads[:LANE_BITS])
        short = lanes - len(values.choices[frame.word_bits :])
        for count in range(1, min(short, (left - 1).bit_length()) + 1):
            routes.append(_with_more_bits(values, reduced, wanted, axis, count))
    found = [route for route in routes if route]
    return chain(*values.steps, cheapest(job, found)) if found else None


def _with_more_bits(
    values: Partials, reduced: int, wanted: Spread, axis: int, count: int
) -> Step | None:
    """The repeats, padded with copies until `count` further bits of `axis` divide them."""
    frame = values.job.frame
    first = 1 << sum(map(len, frame.axes)) + len(frame.halves)
    more = tuple([first << at for at in range(count)])
    axes = tuple([bits + more if at == axis else bits for at, bits in enumerate(frame.axes)])
    repeats = ceil_div(frame.repeats, 1 << count)
    job = values.job._replace(frame=frame._replace(axes=axes, repeats=repeats))
    held, goal = (Spread(slots + more, threads) for slots, threads in (values.spread, wanted))
    step = _Reducer(job, values.operator, reduced, goal).run(held)
    if step is None:
        return None
    before, after = (1 << len(side.slots) - frame.word_bits for side in (values.spread, wanted))

    def emit(code: Listing, registers: Registers) -> Registers:
        padding = [*registers[-before:]] * ((repeats << count) - frame.repeats)
        return step.emit(code, [*registers, *padding])[: after * frame.repeats]

    return Step(emit, *step[1:])


class _Reducer:
    """`reduced` is the mask of the bits that end, and `wanted` the spread of the destination."""

    def __init__(self, job: Job, operator: Operator, reduced: int, wanted: Spread) -> None:
        self.job, self.operator, self.reduced, self.wanted = job, operator, reduced, wanted
        self.has_redux = has_redux(*operator, job.target)
        self.spare = [at for at, bit in enumerate(wanted.threads) if not bit]

    def run(self, held: Spread) -> Step | None:
        """From values whose slots are folded."""
        values = Partials(self.job, self.operator, held)
        parts = [bit for bit in values.threads[LANE_BITS:] if bit & self.reduced]
        if not parts:
            return self._delivered(values, self._in_warps(values, self.wanted))

        # The parts go through scratch anyway, so every copy takes a share of the work.
        copies = [at for at, bit in enumerate(values.threads) if not bit]
        self._across_lanes(values, self.wanted, copies, gathered=[], is_last=False)
        options = [
            self._option(values.spread, parts, *sharing)
            for sharing in dict.fromkeys(self._sharings(len(parts)))
        ]
        rest = best_option(self.job, options)
        return rest and chain(*values.steps, rest)

    def _in_warps(self, values: Partials, goal: Spread) -> list[int]:
        """Ends the reduced lanes, on the way to `goal`. Returns the lanes to be gathered again."""
        threads, slots = values.threads, mask_of(values.slots)
        if not any(bit & self.reduced for bit in threads):
            return []
        gathered = []
        if all(threads[at] & self.reduced for at in leaving(values.spread, goal)):
            gathered = [at for at in _LANES if not goal.threads[at]]
        copies = [at for at in _LANES if not threads[at]]
        for at in range(LANE_BITS, len(threads)):  # a warp drops what only its copies want
            if not threads[at] and goal.threads[at] & slots and values.choices:
                values.keep(at, goal.threads[at])
        order = self._across_lanes(values, goal, copies, gathered, is_last=True)
        return [at for at in order if at in gathered and values.threads[at]]

    def _across_lanes(
        self,
        values: Partials,
        goal: Spread,
        copies: Sequence[int],
        gathered: Sequence[int],
        is_last: bool,
    ) -> list[int]:
        """Ends the reduced lanes, and spreads the results over those and the `copies`, in this order.

        The `gathered` lanes are spread over only where that saves more than gathering will cost.
        """
        shared = [at for at in _LANES if values.threads[at] & self.reduced]
        if shared:
            values.pack()
        if self._takes_redux(values, shared, copies, gathered):
            values.redux(shared)
            values.steps.append(_note("redux reduces over the lanes"))
            shared, copies = [], [*shared, *copies]
        if is_last and not shared:
            return []
        late_shared = [at for at in shared if at in gathered]
        late_copies = [at for at in copies if at in gathered and len(late_shared) > 1]
        early = [at for at in (*copies, *shared) if at not in gathered]
        order = [*early, *late_copies, *late_shared]
        for at in order:
            # A last halving, and the gathering that undoes it, would save nothing.
            choices = [] if [at] == late_shared[-1:] else values.choices
            if choices:
                split = values.halve if at in shared else values.keep
                split(at, _best_slot(choices, goal, at))
            elif at in shared:
                values.cross(at)
        if shared:
            values.steps.append(_note(f"shuffles reduce over {1 << len(shared)} lanes"))
        return order

    def _takes_redux(
        self,
        values: Partials,
        shared: Sequence[int],
        copies: Sequence[int],
        gathered: Sequence[int],
    ) -> bool:
        if not self.has_redux:
            return False
        masks = ([1 << at for at in some] for some in (shared, copies, gathered))
        return redux_pays(values.registers, *masks)

    def _delivered(self, values: Partials, gathered: Sequence[int]) -> Step | None:
        for lane in reversed(gathered):
            values.gather(lane)
        last = convert(self.job, values.spread, self.wanted)
        return last and chain(*values.steps, last)

    def _sharings(self, levels: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Among threads that want the same results: the bits that share out those, and the parts."""
        word_bits = self.job.frame.word_bits
        lanes = [at for at in self.spare if at < LANE_BITS]
        splits = len(Partials(self.job, self.operator, self.wanted).choices[word_bits:])
        by_result, others = tuple(lanes[:splits]), tuple(lanes[splits:])
        # Two parts take a thread as many passes as one part and a shuffle, and fewer instructions.
        yield by_result, others[: levels - 1]
        if self.has_redux and len(others) == LANE_BITS:
            yield (), others[:levels]
        if word_bits:  # one register holds several parts
            yield by_result, others[: max(levels - word_bits - 1, 0)]
        if splits and levels == 1:
            yield (), ()
        if splits > len(lanes) and len(self.spare) > len(lanes):
            yield tuple(self.spare[:splits]), ()

    def _option(
        self, held: Spread, parts: list[int], by_result: tuple[int, ...], by_part: tuple[int, ...]
    ) -> Option:
        job, word_bits = self.job, self.job.frame.word_bits
        slots, threads = [bit for bit in self.wanted.slots if bit > 0], list(self.wanted.threads)
        for at in by_result:
            threads[at] = slots.pop()
        goal = Spread(padded(slots, word_bits), tuple(threads))
        for at, bit in zip(by_part, parts, strict=False):
            threads[at] = bit
        dealt = Spread(padded([*slots, *parts[len(by_part) :]], word_bits), tuple(threads))

        shares_among_warps = any(at >= LANE_BITS for at in by_result)
        least = least_cost(job, held, dealt)
        if shares_among_warps:
            least += least_cost(job, goal, self.wanted)
        elif by_result:
            gathering = (1 << len(by_result)) - 1 << len(goal.slots) - word_bits
            least += job.costs.weigh(SHUFFLE) * job.frame.repeats * gathering
        name = f"parts are combined by threads in groups of {1 << len(by_result) + len(by_part)}"
        gathered = () if shares_among_warps else by_result
        return Option(name, least, partial(self._from_parts, held, dealt, goal, gathered))

    def _from_parts(
        self, held: Spread, dealt: Spread, goal: Spread, gathered: Sequence[int]
    ) -> Step | None:
        dealing = convert(self.job, held, dealt)
        if dealing is None:
            return None
        values = Partials(self.job, self.operator, dealt)
        values.fold(self.reduced)
        rest = self._delivered(values, [*gathered, *self._in_warps(values, goal)])
        if rest and rest.scratch_bytes:  # other warps may still be reading the parts
            return chain(dealing, Step(_barrier, BARRIER), rest)
        return rest and chain(dealing, rest)


def _best_slot(choices: list[int], goal: Spread, thread: int) -> int:
    """The one that `goal` has in this bit of the id; or else the last that no other bit waits for."""
    if goal.threads[thread] in choices:
        return goal.threads[thread]
    return next((bit for bit in reversed(choices) if bit not in goal.threads), choices[-1])


def _note(text: str) -> Step:
    return noting(UNCHANGED, lambda: [text])


def _barrier(code: Listing, registers: Registers) -> Registers:
    code.add(Barrier())
    return registers
