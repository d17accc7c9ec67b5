"""The threads of one cluster as they run PTX: their registers, and which of them run the current instruction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.tmem import Tmem
from layoutalg.sim.machine.values import Array, Bits, tracked
from layoutalg.sim.ptx.spaces import Spaces
from layoutalg.sim.ptx.syntax import Register

UNSIGNED: dict[int, np.dtype[Any]] = {1: np.dtype(bool), **{8 * size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}}


class Run:
    """Every value that is read or written has one entry for each of the `active` threads."""

    def __init__(self, spaces: Spaces, specials: Mapping[str, Array]) -> None:
        self.spaces, self.cluster, self.machine = spaces, spaces.cluster, spaces.machine
        self.specials = specials
        self._count = len(self.machine.exited)
        self.active = np.arange(self._count)
        self.loading: set[Register] = set()  # written by tcgen05.ld, which may complete late
        self._registers: dict[Register, Bits] = {}

    @property
    def tmem(self) -> Tmem:
        return self.cluster.tmem_for(self.active[0])

    def read(self, register: Register) -> Bits:
        if register in self.loading:
            self.machine.complete("ld", int(self.active[0]) & -WARP)
        bits = self._registers.get(register) or self._undefined(register, f"which reads {register.name} unwritten")
        active = self.active
        return bits if len(active) == self._count else bits.moved(lambda array: array[active])

    def write(self, register: Register, bits: Bits) -> None:
        active = self.active
        if register in self.loading:
            self.machine.complete("ld", int(active[0]) & -WARP)
        if len(active) < self._count:
            old = self._registers.get(register) or self._undefined(register, "which some threads skip")
            values = old.values.copy()
            values[active] = bits.values
            if old.defined is None and bits.defined is None:
                bits = Bits(values)
            else:
                defined = old.mask.copy()
                defined[active] = bits.mask
                bits = tracked(values, defined, bits.origins or old.origins)
        self._registers[register] = bits

    def write_for(self, threads: Array, writers: Sequence[Callable[[Run, Bits], None]], values: Sequence[Bits]) -> None:
        """Writes the results of a wait or of asynchronous work, which may end while other threads are active."""
        active, self.active = self.active, threads
        for write, bits in zip(writers, values, strict=True):
            write(self, bits)
        self.active = active

    def _undefined(self, register: Register, cause: str) -> Bits:
        zeros = np.zeros(self._count, UNSIGNED[register.bits])
        return Bits(zeros, zeros, ((self.machine.site, cause),))

    def known(self, bits: Bits, use: str) -> Array:
        """The values of `bits`, which are about to decide something and so must be defined."""
        self.machine.require_defined(bits, self.active, use)
        return bits.values
