"""Which TMA instruction moves each element of a copy."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

import numpy as np

from layoutalg.hardware.tensor_map import BOX_ALIGNMENT
from layoutalg.ir import instructions as ir
from layoutalg.ir.accesses import ThreadValues
from layoutalg.ir.operations import Copy
from layoutalg.ir.plan import Plan
from layoutalg.tiles import Tile, tables
from layoutalg.tiles.tile import local_shape
from layoutalg.viz.panels import Cell, Grid, Ruler, colour, grid


def box_panels(plan: Plan) -> Iterator[Grid]:
    """For each TMA copy, one CTA's part of its shared view, at run-time starts of 0."""
    threads = ThreadValues(plan.program)
    for op, (first, stop) in zip(
        plan.operations, pairwise([0, *(step.stop for step in plan.steps)]), strict=True
    ):
        copies = [
            each
            for each in plan.instructions[first:stop]
            if isinstance(each, ir.TmaLoad | ir.TmaStore)
        ]
        if copies and isinstance(op, Copy):
            starts = {
                int(start)
                for each in copies
                for start in threads.values(each.address.offset)[threads.values(each.when) != 0]
            }
            yield _panel(op.dst if op.dst.memory == "shared" else op.src, sorted(starts))


def _panel(view: Tile, starts: Sequence[int]) -> Grid:
    """A box is a run of shared memory, so an element is in the last one that starts at or before it."""
    *outer, width = local_shape(view)
    addresses = tables.bit_addresses(view)[0].reshape(-1, width) // 8
    if view.storage.layout.xor:  # a swizzle moves bytes only within their line
        addresses -= addresses % BOX_ALIGNMENT

    def cell(row: int, column: int) -> Cell:
        number = bisect_right(starts, addresses[row, column]) - 1
        return Cell(str(number), colour(number))

    def row_label(row: int) -> str:
        return ",".join(str(index) for index in np.unravel_index(row, outer)) if outer else ""

    return grid(
        Ruler(f'the TMA boxes of "{view.name}": row', prod(outer), row_label),
        Ruler("column", width),
        cell,
    )
