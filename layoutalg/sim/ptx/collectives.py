"""What the lanes of a warp do together in registers: shuffles, votes, reductions and elections."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from layoutalg.diagnostics.rules.hazards import WARP_DIVERGENCE
from layoutalg.sim.machine import reductions, warps
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.values import Array, Bits, computed, tracked
from layoutalg.sim.ptx.decoding import Builder, Decoder, Step
from layoutalg.sim.ptx.operands import Operand
from layoutalg.sim.ptx.state import Run


def _members(op: Decoder, operand: Operand) -> Callable[[Run], Array]:
    """Gives each thread the mask of the lanes that take part with it, once it is seen that they all do."""
    op.need("sync")
    read = op.members = op.source(operand, "b32")

    def members(run: Run) -> Array:
        masks = run.known(read(run), "a mask of lanes") & ~run.lane_masks(run.exited)
        wrong = (masks & ~run.lane_masks(run.active) != 0) | (masks >> run.active % WARP & 1 == 0)
        if wrong.any():
            message = f"its mask {masks[wrong.argmax()]:#x} must name itself, and only lanes that run the instruction"
            raise run.machine.error(WARP_DIVERGENCE, run.active[wrong.argmax()], message)
        return masks

    return members


def _shuffle(op: Decoder) -> Step:
    mode, (target, source, *controls, mask) = op.need("idx", "bfly", "up", "down"), op.operands(5)
    (write, write_in_range), read = op.results(target, op.need("b32")), op.source(source, "b32")
    readers, members = [op.source(control, "b32") for control in controls], _members(op, mask)

    def step(run: Run) -> None:
        run.machine.forms.add(f"shfl.{mode}")
        masks, lane = members(run), run.active % WARP
        step, limits = (run.known(read(run), "the choice of a lane").astype(np.int64) for read in readers)
        step, segment = step & 31, limits >> 8 & 31
        bound = lane & segment | limits & 31 & ~segment
        other = {"idx": lane & segment | step & ~segment, "bfly": lane ^ step, "up": lane - step, "down": lane + step}
        in_range = other[mode] >= bound if mode == "up" else other[mode] <= bound
        chosen = np.where(in_range, other[mode], lane)
        rows = np.searchsorted(run.active, run.active - lane + chosen).clip(max=len(lane) - 1)
        moved, present = read(run).moved(lambda array: array[rows]), masks >> chosen & 1 == 1
        if not present.all():
            origins = (*moved.origins, (run.machine.site, "which reads a lane that takes no part"))
            moved = tracked(moved.values, moved.mask * present, origins)
        write(run, moved)
        write_in_range(run, Bits(in_range))

    return step


def _vote(op: Decoder) -> Step:
    mode, (target, source, mask) = op.need("ballot", "all", "any", "uni"), op.operands(3)
    write = op.result(target, op.need("b32" if mode == "ballot" else "pred"))
    read, members = op.source(source, "pred"), _members(op, mask)

    def step(run: Run) -> None:
        masks = members(run)
        ayes = run.lane_masks(run.active[run.known(read(run), "a vote")]) & masks
        every, some = ayes == masks, ayes != 0
        write(run, Bits({"ballot": ayes, "all": every, "any": some, "uni": every | ~some}[mode]))

    return step


def _reduce(op: Decoder) -> Step:
    operation, dtype = op.need("add", "min", "max", *reductions.BITWISE), op.need("u32", "s32", "b32", "f32")
    absolute, propagate = (bool(dtype == "f32" and op.maybe(name)) for name in ("abs", "NaN"))
    target, source, mask = op.operands(3)
    write, read, members = op.result(target, dtype), op.source(source, dtype), _members(op, mask)
    element = reductions.element_type(dtype)

    def total(values: Array) -> Array:
        if operation in ("min", "max"):
            return reductions.extreme(operation, list(values[:, None]), absolute, propagate)
        combine = np.add if operation == "add" else getattr(np, f"bitwise_{operation}")
        return np.asarray(functools.reduce(combine, values[:, None]))

    def step(run: Run) -> None:
        values = run.known(read(run), "a reduction over a warp").view(element)
        teams, results = run.active // WARP << WARP | members(run), np.empty_like(values)
        for team in np.unique(teams):
            results[teams == team] = total(values[teams == team])
        write(run, Bits(results.view(np.uint32)))

    return step


def _elect(op: Decoder) -> Step:
    target, mask = op.operands(2)
    (write_lane, write_chosen), members = op.results(target, "b32"), _members(op, mask)

    def step(run: Run) -> None:
        masks = members(run)
        leaders = np.bitwise_count((masks & -masks) - 1).astype(np.uint32)
        write_lane(run, Bits(leaders))
        write_chosen(run, Bits(leaders == run.active % WARP))

    return step


def _active_mask(op: Decoder) -> Step:
    write = op.result(op.operands(1)[0], op.need("b32"))
    return lambda run: write(run, computed(run.lane_masks(run.active)))


def _move_matrix(op: Decoder) -> Step:
    op.aligned()
    for modifier in ("m8n8", "trans", "b16"):
        op.need(modifier)
    target, source = op.operands(2)
    write, read = op.result(target, "b32"), op.source(source, "b32")
    return lambda run: write(run, warps.move_matrix(run.machine, run.active, read(run)))


BUILDERS: dict[str, Builder] = {
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active_mask,
    "movmatrix": _move_matrix,
}
