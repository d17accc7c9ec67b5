"""What the planner decides: allocations, bank conflicts and whole plans."""

from __future__ import annotations

from itertools import islice
from typing import Any

from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.ir.plan import Plan
from layoutalg.ir.program import Buffer
from layoutalg.planning.allocation import Allocation, Placement
from layoutalg.planning.analysis import BankReport
from layoutalg.solving import Solution
from layoutalg.viz.banks import banks_picture
from layoutalg.viz.model import Picture
from layoutalg.viz.panels import BLUE, Bar, Bars, Grid, colour
from layoutalg.viz.solutions import solution_picture
from layoutalg.viz.tma_boxes import box_panels

_MOST_COPIES = 4  # whose boxes are drawn


def planning_picture(obj: Any) -> Picture:
    if isinstance(obj, Allocation):
        return _allocation(obj)
    if isinstance(obj, Plan):
        return _plan(obj)
    if isinstance(obj, Solution):
        return solution_picture(obj)
    if isinstance(obj, BankReport):
        return banks_picture(obj)
    raise BAD_ARGUMENT.error(
        f"there are pictures of layouts, tiles, plans, allocations and bank reports, but not of a {type(obj).__name__}"
    )


def _allocation(allocation: Allocation) -> Picture:
    placements = sorted(
        allocation.placements.items(), key=lambda item: (item[1].column, item[1].lane)
    )
    bars = [
        Bar(str(name), at.column, at.column + at.columns, colour(number), _whereabouts(at))
        for number, (name, at) in enumerate(placements)
    ]
    used = len({column for bar in bars for column in range(bar.start, bar.stop)})
    panels = (
        (Bars(f"across: columns 0:{allocation.columns}", allocation.columns, bars),) if bars else ()
    )
    return Picture(
        f"An allocation of {allocation.columns} TMEM columns, {used} of them in use", panels
    )


def _whereabouts(at: Placement) -> str:
    lanes = (
        f", lanes {at.halves[0]}-{at.halves[0] + 15} of each quarter" if len(at.halves) == 1 else ""
    )
    steps = "" if at.lifetime is None else f", steps {at.lifetime[0]}-{at.lifetime[1]}"
    return f"{at.column}:{at.column + at.columns}{lanes}{steps}"


def _plan(plan: Plan) -> Picture:
    counts, panels = plan.counts(), list[Grid | Bars]()
    if counts:
        bars = [Bar(opcode, 0, count, BLUE, str(count)) for opcode, count in counts.items()]
        panels.append(Bars("instructions of one thread", max(counts.values()), bars))
    spaces = (
        ("shared", "shared memory, in bytes", plan.program.shared_bytes),
        ("tmem", "TMEM columns", plan.tmem_columns),
    )
    for space, caption, extent in spaces:
        if buffers := [
            buffer for buffer in plan.program.buffers if buffer.space == space and buffer.size
        ]:
            panels.append(
                Bars(
                    f"{caption}: 0:{extent}",
                    extent,
                    [_buffer(*entry) for entry in enumerate(buffers)],
                )
            )
    panels += islice(box_panels(plan), _MOST_COPIES)
    note = f"{plan.scratch_bytes} bytes of scratch, {plan.bank_conflicts} bank conflicts."
    return Picture(
        f"A plan of {len(plan.instructions)} instructions for {plan.target}",
        tuple(panels),
        notes=(note,),
    )


def _buffer(number: int, buffer: Buffer) -> Bar:
    lane, start = divmod(buffer.offset, 1 << 16) if buffer.space == "tmem" else (0, buffer.offset)
    stop = start + buffer.size
    return Bar(
        buffer.name,
        start,
        stop,
        colour(number),
        f"{start}:{stop}" + f", from lane {lane}" * bool(lane),
    )
