"""A machine with its shared memory, barriers and tensor memory: all that a front end drives."""

from __future__ import annotations

import numpy as np

from layoutalg.sim.machine.barriers import Barriers
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.memory import Memory, store
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.tmem import Tmem
from layoutalg.sim.machine.values import Bits

MOST_SHARED_BYTES = 232_448


class Cluster:
    def __init__(self, machine: Machine, shared_bytes: int) -> None:
        self.machine = machine
        self.shared = Memory("shared memory", shared_bytes, "shared", machine.ctas)
        self.barriers = Barriers(machine, self.shared)
        self._tmem: Tmem | None = None

    @property
    def tmem(self) -> Tmem:
        if self._tmem is None:
            self._tmem = Tmem(self.machine)
        return self._tmem

    def allocate(self, first: int, slot: int, columns: int, cta_group: int) -> bool:
        """`tcgen05.alloc` by the warp that thread `first` leads. False while it must wait for room."""
        address = self.tmem.allocate(first, columns, cta_group)
        if address is None:
            return False
        data = Bits(np.array([[address]], np.uint32).view(np.uint8))
        store(self.machine, self.shared, np.array([first]), np.array([slot]), data)
        self.machine.clocks.synchronise(first + np.arange(WARP))
        return True

    def finish(self) -> None:
        """What must hold when a kernel ends. Freeing TMEM has already shown that no work on it is in flight."""
        self.machine.land_all()
        if self._tmem is not None and self.machine.hazards:
            self._tmem.check_freed()
