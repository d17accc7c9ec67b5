"""Where the first release defined `ProgramRun`, and so where its pickles look for that class."""

from layoutalg.sim.plan.run import ProgramRun

__all__ = ["ProgramRun"]
