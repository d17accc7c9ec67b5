"""mbarriers: barriers in shared memory, at which both threads and asynchronous work arrive.

An mbarrier goes through phases 0, 1, 2, ..., and a wait names only the parity of the phase that it waits for. So if
phase 1 completes before a slow warp has seen phase 0 complete, that warp sees the old parity again, and hangs. Such a
*missed phase* is found from the clocks, whatever the order of execution: each warp that waited for phase 0 must arrive
at phase 1 itself, or be known by a thread that does to have finished waiting.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from layoutalg.diagnostics.rules.hazards import BAD_BARRIER, MISSED_PHASE
from layoutalg.sim.machine.barriers import Phase
from layoutalg.sim.machine.clocks import PLAIN, WARP
from layoutalg.sim.machine.memory import ByteMemory, record, store
from layoutalg.sim.machine.scheduler import Wait
from layoutalg.sim.machine.state import Machine, Moment, grouped
from layoutalg.sim.machine.values import Array, Bits

MOST_ARRIVALS = (1 << 20) - 1
# An mbarrier's bytes are opaque. Keeping a mark in them shows when something else has overwritten it.
_MARK = np.frombuffer(b"mbarrier", np.uint8)


class Mbarrier:
    def __init__(self, name: str, expected: int) -> None:
        self.number = 0  # of the current phase
        self.current = Phase(name, expected)
        self.released: Array | None = None  # the clock of the last completed phase
        self.arrived_warps: set[int] = set()  # in the current phase
        self.waits: list[tuple[Array, Moment]] = []  # the threads that have seen the last phase complete


class Mbarriers:
    """Those of one cluster. `addresses` give each thread's mbarrier, as a place in the cluster's shared memory."""

    def __init__(self, machine: Machine, shared: ByteMemory) -> None:
        self._machine, self._shared = machine, shared
        self._by_address: dict[int, Mbarrier] = {}

    def initialise(self, threads: Array, addresses: Array, counts: Array) -> None:
        for (address, count), rows in grouped(addresses, counts):
            name = f"the mbarrier at {self._shared.name_address(address)}"
            if not 1 <= count <= MOST_ARRIVALS:
                raise self._machine.error(BAD_BARRIER, threads[rows[0]], f"{name} cannot expect {count} arrivals")
            store(self._machine, self._shared, threads[rows], addresses[rows], Bits(np.tile(_MARK, (len(rows), 1))))
            self._by_address[address] = Mbarrier(name, count)
        self._machine.forms.add("mbarrier")

    def invalidate(self, threads: Array, addresses: Array) -> None:
        for (address,), rows in grouped(addresses):
            self.find(threads[rows], address)
            del self._by_address[address]

    def find(self, threads: Array, address: int) -> Mbarrier:
        """The mbarrier at `address`, whose initialisation must happen before this use."""
        if address not in self._by_address or self._shared.data[address : address + 8].tobytes() != _MARK.tobytes():
            state = "has been overwritten" if address in self._by_address else "has not been initialised"
            message = f"the mbarrier at {self._shared.name_address(address)} {state}"
            raise self._machine.error(BAD_BARRIER, threads[0], message)
        record(self._machine, self._shared, "poll", threads, np.full(len(threads), address), 8)
        return self._by_address[address]

    def arrive(self, threads: Array, addresses: Array, counts: Array, relaxed: bool) -> Array:
        """Returns the number of the phase at which each thread arrived."""
        numbers = np.zeros(len(threads), np.uint64)
        for (address, count), rows in grouped(addresses, counts):
            mbarrier = self.find(threads[rows], address)
            while len(rows):  # threads beyond those that complete a phase count towards the next
                room = max((mbarrier.current.expected - mbarrier.current.arrived) // max(count, 1), 1)
                arriving, numbers[rows[:room]] = threads[rows[:room]], mbarrier.number
                known = self._machine.clocks.release(arriving, relaxed and self._machine.strict)
                self.signal(mbarrier, arriving, count * len(arriving), known)
                rows = rows[room:]
        return numbers

    def signal(self, mbarrier: Mbarrier, threads: Array, count: int, known: Array) -> None:
        """`count` arrivals in all, which carry the clock `known`. Only here does a phase complete."""
        phase = mbarrier.current
        if phase.arrived + count > phase.expected:
            raise self._machine.error(BAD_BARRIER, threads[0], f"{count} more arrivals are too many for {phase}")
        phase.add(count, known)
        mbarrier.arrived_warps.update((threads // WARP).tolist())
        if phase.is_complete:
            self._check_no_missed_phase(mbarrier, int(threads[0]))
            mbarrier.released, mbarrier.current = phase.known, Phase(phase.name, phase.expected)
            mbarrier.number += 1
            mbarrier.arrived_warps, mbarrier.waits = set(), []

    def wait(self, threads: Array, addresses: Array, parities: Array) -> Iterator[Wait]:
        for (address, parity), rows in grouped(addresses, parities):
            mbarrier = self.find(threads[rows], address)
            yield Wait(threads[rows], functools.partial(self._poll, mbarrier, threads[rows], parity))

    def _poll(self, mbarrier: Mbarrier, threads: Array, parity: int) -> str | None:
        if mbarrier.number % 2 == parity:
            return f"phase {mbarrier.number} of {mbarrier.current}"
        if mbarrier.released is not None:
            self._machine.clocks.acquire(threads, mbarrier.released)
            mbarrier.waits.append((threads, self._machine.moment))
        return None

    def _check_no_missed_phase(self, mbarrier: Mbarrier, thread: int) -> None:
        machine, known = self._machine, mbarrier.current.known
        if not (machine.strict and machine.hazards) or known is None:
            return
        for threads, waited in mbarrier.waits:
            has_passed = known[PLAIN, :-1].reshape(-1, WARP).max(axis=1) >= waited.time  # for each warp
            for warp in sorted(set((threads // WARP).tolist()) - mbarrier.arrived_warps):
                if not has_passed[warp]:
                    message = (
                        f"it can complete phase {mbarrier.number} of {mbarrier.current.name} while "
                        f"{machine.name_thread(warp * WARP)} is still waiting for phase {mbarrier.number - 1} in "
                        f"{machine.describe(waited.site)}: no barrier lies between them"
                    )
                    machine.report(MISSED_PHASE, thread, message)
