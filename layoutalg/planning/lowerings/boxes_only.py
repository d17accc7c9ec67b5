"""What stands in for a route that is planned on digits, when an operand is more than a box."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from layoutalg.diagnostics import Fix, LayoutError, Report
from layoutalg.diagnostics.rules.tiles import VIEW_ROUTE
from layoutalg.ir.operations import Copy, Operation
from layoutalg.planning.lowerings.base import Choice, Expansion, Lowering, RegisterFile, Setting
from layoutalg.tiles.tile import label


class _Refusal(Lowering[Operation, None]):
    def __init__(self, route: str, roles: list[str]) -> None:
        self.route, self.roles = route, roles

    def check(self, op: Operation, setting: Setting) -> Choice[None]:
        problems = []
        for role in self.roles:
            tile = op.tiles[role]
            steps = "".join(step.source for step in tile.steps)
            rule = f"{self.route} takes only slices and transposes"
            message = f"{label(tile, role)} is the view {steps}, and {rule}"
            problems.append(VIEW_ROUTE.problem(message, partial(_through_registers, op)))
        return Choice(problems)

    def expand(
        self, op: Operation, decision: None, setting: Setting, registers: RegisterFile
    ) -> Expansion:
        raise LayoutError(Report(self.check(op, setting).problems))


def taking_views(lowering: Lowering[Any, Any], op: Operation) -> Lowering[Any, Any]:
    """`lowering`, or a refusal if `op` has a view that it cannot take."""
    if (boxes := lowering.boxes(op)) is None:
        return lowering
    roles = [role for role, tile in op.tiles.items() if tile.steps and role in boxes.roles]
    return _Refusal(boxes.route, roles) if roles else lowering


def _through_registers(op: Operation) -> Iterator[Fix]:
    if isinstance(op, Copy):
        plain = op.replace(via="registers", multicast=False, leader=False)
        yield Fix('use via="registers"', plain)
