"""Checking operations, and turning them into verified plans."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.planning.allocation import Allocation, Placement, allocate
    from layoutalg.planning.analysis import (
        BankAccess,
        BankConflict,
        BankReport,
        bank_conflicts,
        conflict_free_tile,
        direct_layouts,
    )
    from layoutalg.planning.checking import check
    from layoutalg.planning.planner import plan, simulate

__all__ = [
    "Allocation",
    "BankAccess",
    "BankConflict",
    "BankReport",
    "Placement",
    "allocate",
    "bank_conflicts",
    "check",
    "conflict_free_tile",
    "direct_layouts",
    "plan",
    "simulate",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.planning.allocation": "Allocation Placement allocate",
        "layoutalg.planning.analysis": "BankAccess BankConflict BankReport bank_conflicts conflict_free_tile "
        "direct_layouts",
        "layoutalg.planning.checking": "check",
        "layoutalg.planning.planner": "plan simulate",
    },
)
