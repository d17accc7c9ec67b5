"""Finding an operation's lowering.

Nothing else in the planner asks which route an operation takes.
"""

from __future__ import annotations

from typing import Any

from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.targets import Target
from layoutalg.ir.operations import Operation
from layoutalg.ir.reduction import Reduction
from layoutalg.planning.lowerings import registers  # noqa: F401 - they register
from layoutalg.planning.lowerings.base import LOWERINGS, Lowering
from layoutalg.planning.lowerings.boxes_only import taking_views
from layoutalg.planning.lowerings.mma import lowering as mma  # noqa: F401
from layoutalg.planning.lowerings.tmem_copy import lowering as tmem_copy  # noqa: F401


def lowering_of(op: Operation, target: Target) -> Lowering[Any, Any]:
    """The one that takes `op` on `target`."""
    lowering = _registered(op, target)
    if lowering is None:
        # These two would slow the first answer, so they wait for an operation that no other takes.
        if isinstance(op, Reduction):
            from layoutalg.planning.lowerings import reductions  # noqa: F401, PLC0415
        else:
            from layoutalg.planning.lowerings.tma import lowering as tma  # noqa: F401, PLC0415

        lowering = _registered(op, target)
    if lowering is None:
        raise BAD_ARGUMENT.error(f"no lowering takes this {type(op).__name__} on {target}")
    return taking_views(lowering, op)


def _registered(op: Operation, target: Target) -> Lowering[Any, Any] | None:
    for lowering in LOWERINGS.get(type(op), ()):
        if lowering.takes(op, target):
            return lowering
    return None
