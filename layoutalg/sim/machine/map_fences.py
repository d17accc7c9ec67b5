"""The fences between a kernel's change to a tensor map and TMA's use of it.

TMA reads maps through a proxy of their own. So a map that the kernel has written needs, in this order:

    the write      fence.proxy.tensormap::generic.release      ....acquire [map], in the CTA that uses it      the copy

A map that only the host has written needs none.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from layoutalg.diagnostics.rules.hazards import MISSING_PROXY_FENCE
from layoutalg.sim.machine.clocks import PASSED
from layoutalg.sim.machine.history import Access
from layoutalg.sim.machine.memory import ByteMemory, record
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.tensor_maps import MAP_ALIGNMENT, MAP_BYTES
from layoutalg.sim.machine.values import Array

_Fences = list[tuple[Array, int]]  # the threads that ran each, and when


class MapFences:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._releases: _Fences = []
        self._acquires: dict[tuple[ByteMemory, int], _Fences] = defaultdict(list)  # those that follow a release
        self._searched: dict[tuple[ByteMemory, int], tuple[int, Access | None]] = {}  # how far, and what was found

    def release(self, threads: Array) -> None:
        self._releases.append((threads, self._machine.clocks.now))

    def acquire(self, threads: Array, memory: ByteMemory, start: int) -> None:
        clocks, write = self._machine.clocks, self._last_write(memory, start)
        # Another cluster's release is not kept, and is taken on trust.
        if write and (write.base != clocks.base or self._follows(threads[0], self._releases, write, in_cta=False)):
            self._acquires[memory, start].append((threads, clocks.now))

    def use(self, thread: int, memory: ByteMemory, start: int) -> None:
        machine, halves = self._machine, np.arange(start, start + MAP_BYTES, MAP_ALIGNMENT)
        record(machine, memory, "read", np.full(len(halves), thread), halves, MAP_ALIGNMENT)
        write = self._last_write(memory, start)
        if write and not self._follows(thread, self._acquires[memory, start], write, in_cta=True):
            ours = f"its use of the tensor map at {memory.name_address(start)}"
            missing = "a fence.proxy.tensormap::generic must release it, and then one in this CTA acquire it"
            machine.report_unordered(MISSING_PROXY_FENCE, thread, ours, "write", write.site, missing)

    def _follows(self, thread: int, fences: _Fences, write: Access, in_cta: bool) -> bool:
        """Whether one of `fences` comes after `write`, and happens before what `thread` does now."""
        clocks, size = self._machine.clocks, self._machine.cta_threads
        for threads, time in reversed(fences):
            if time < write.time:
                break
            agents = threads[threads // size == thread // size] if in_cta else threads
            if clocks.ordered(PASSED, np.full(len(agents), thread), agents + clocks.base, time).any():
                return True
        return False

    def _last_write(self, memory: ByteMemory, start: int) -> Access | None:
        log = memory.histories["write"].log if "write" in memory.histories else []
        searched, earlier = self._searched.get((memory, start), (0, None))
        newest_first = (log[at] for at in range(len(log) - 1, searched - 1, -1))
        writes = (each for each in newest_first if ((each.starts - start) // MAP_BYTES == 0).any())
        self._searched[memory, start] = len(log), (last := next(writes, earlier))
        return last
