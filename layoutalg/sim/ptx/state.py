"""The threads of one cluster as they run PTX: their registers, and which of them run the current instruction."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from layoutalg.sim.machine.barriers import Gate
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.tmem import Tmem
from layoutalg.sim.machine.values import Array, Bits, tracked
from layoutalg.sim.ptx.spaces import Spaces
from layoutalg.sim.ptx.syntax import Register

UNSIGNED: dict[int, np.dtype[Any]] = {1: np.dtype(bool), **{8 * size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}}


class Wait(NamedTuple):
    """`awaited` says what `threads` still wait for, or ends the wait. `give_up` ends one that may time out."""

    threads: Array
    awaited: Callable[[], str | None]
    give_up: Callable[[], None] | None = None


class Run:
    """Every value that is read or written has one entry for each of the `active` threads."""

    def __init__(self, spaces: Spaces, specials: Mapping[str, Array], exited: Array) -> None:
        self.spaces, self.cluster, self.machine = spaces, spaces.cluster, spaces.machine
        self.specials = specials
        self.exited = exited
        self.active = np.flatnonzero(~exited)
        self.fenced = False  # some thread has run a fence, so that a relaxed write can now publish something
        self.loading: set[Register] = set()  # written by tcgen05.ld, which may land late
        self.absent: dict[Gate, Array] = {}  # from barriers that do not wait for threads that have exited
        self.cluster_gates: dict[int, Gate] = {}  # where each thread last arrived
        self._registers: dict[Register, Bits] = {}

    @property
    def tmem(self) -> Tmem:
        self.machine.require("tcgen05", self.active[0])
        return self.cluster.tmem

    def read(self, register: Register) -> Bits:
        if register in self.loading:
            self.machine.land("ld", int(self.active[0]) & -WARP)
        bits = self._registers.get(register) or self._undefined(register, f"which reads {register.name} unwritten")
        active = self.active
        return bits if len(active) == len(self.exited) else bits.moved(lambda array: array[active])

    def write(self, register: Register, bits: Bits) -> None:
        active = self.active
        if register in self.loading:
            self.machine.land("ld", int(active[0]) & -WARP)
        if len(active) < len(self.exited):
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

    def _undefined(self, register: Register, cause: str) -> Bits:
        zeros = np.zeros(len(self.exited), UNSIGNED[register.bits])
        return Bits(zeros, zeros, ((self.machine.site, cause),))

    def known(self, bits: Bits, use: str) -> Array:
        """The values of `bits`, which are about to decide something and so must be defined."""
        self.machine.require_defined(bits, self.active, use)
        return bits.values

    def lane_masks(self, chosen: Array) -> Array:
        """For each active thread, a bit for each lane of its warp that is among the `chosen` threads."""
        marked = np.zeros(len(self.exited), bool)
        marked[chosen] = True
        masks: Array = np.packbits(marked, bitorder="little").view("<u4")[self.active // WARP]
        return masks
