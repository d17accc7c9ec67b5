"""One simulated GPU, with two front ends: `ProgramRun` for plans and `run_ptx` for compiled kernels."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.sim.programs import ProgramRun as ProgramRun

__all__ = ["ProgramRun"]

__getattr__, __dir__ = lazy_exports(__name__, {"layoutalg.sim.programs": "ProgramRun"})
