"""`pytest --layoutalg-simulate` runs a suite under `layoutalg_mosaic.simulated`, so that a hazard fails its test.

pytest loads this module in every run. Without the option, it imports nothing more and registers no other hook.
"""

from __future__ import annotations

import contextlib
from typing import Any

import pytest

import layoutalg as la


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("layoutalg").addoption
    add("--layoutalg-simulate", action="store_true", help="run Mosaic GPU and Pallas kernels on the simulator")
    add("--layoutalg-target", default="sm_100a", metavar="TARGET", help="the GPU to compile for (default: sm_100a)")
    add("--layoutalg-ignore", action="append", default=[], metavar="CODE", help="waive a problem code; may be repeated")
    add("--layoutalg-schedule", type=int, metavar="SEED", help="run warps in a random order, and their work late")
    add("--layoutalg-core-count", type=int, default=4, metavar="N", help="the number of SMs (default: 4)")


def pytest_configure(config: pytest.Config) -> None:
    """It starts before collection, because tests ask the device what it is when they decide whether to skip."""
    if not config.getoption("layoutalg_simulate"):
        return
    options = {name: config.getoption(f"layoutalg_{name}") for name in ("target", "ignore", "schedule", "core_count")}
    session = contextlib.ExitStack()
    config.add_cleanup(session.close)
    try:
        backend: Any = la.get_backend("mosaic")
        simulation = session.enter_context(backend.simulated(**options))
    except la.LayoutError as error:
        raise pytest.UsageError(str(error)) from error
    config.pluginmanager.register(_Summary(simulation))


class _Summary:
    """Says how many kernels ran, since a suite that skips them all passes too."""

    def __init__(self, simulation: Any) -> None:
        self._simulation = simulation
        self._launches_of_workers = 0

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        getattr(session.config, "workeroutput", {})["layoutalg_launches"] = self._simulation.launches

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:  # pytest-xdist's
        self._launches_of_workers += getattr(node, "workeroutput", {}).get("layoutalg_launches", 0)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        launches = self._simulation.launches + self._launches_of_workers
        terminalreporter.write_line(f"layoutalg: kernels simulated: {launches}")
