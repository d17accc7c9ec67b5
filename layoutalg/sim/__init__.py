"""One simulated GPU, with two front ends: `ProgramRun` for plans and `run_ptx` for compiled kernels."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.sim.programs import ProgramRun as ProgramRun
    from layoutalg.sim.ptx.launch import Multimem as Multimem
    from layoutalg.sim.ptx.launch import run_ptx as run_ptx

__all__ = ["Multimem", "ProgramRun", "run_ptx"]

__getattr__, __dir__ = lazy_exports(
    __name__, {"layoutalg.sim.programs": "ProgramRun", "layoutalg.sim.ptx.launch": "Multimem run_ptx"}
)
