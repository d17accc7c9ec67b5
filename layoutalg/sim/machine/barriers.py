"""Named barriers, cluster barriers and mbarriers. Each passes on what its arriving threads know."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from layoutalg.diagnostics.rules.hazards import BAD_BARRIER, MISSED_PHASE
from layoutalg.sim.machine.clocks import PLAIN, WARP
from layoutalg.sim.machine.memory import Memory, note, store
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.values import Array, Bits

MOST_ARRIVALS = (1 << 20) - 1
# An mbarrier's bytes are opaque. Keeping a mark in them shows when something else has overwritten it.
_MARK = np.frombuffer(b"mbarrier", np.uint8)


class Gate:
    """One use of a barrier: it opens when enough threads have arrived."""

    def __init__(self, name: str, expected: int) -> None:
        self.name = name
        self.expected = expected
        self.arrived = 0
        self.ayes = self.noes = 0  # for bar.red
        self.known: Array | None = None

    @property
    def is_open(self) -> bool:
        return self.arrived >= self.expected

    def add(self, count: int, known: Array) -> None:
        self.arrived += count
        self.known = known if self.known is None else np.maximum(self.known, known)

    def let_through(self, machine: Machine, threads: Array) -> None:
        if self.known is not None:
            machine.clocks.acquire(threads, self.known)

    def __str__(self) -> str:
        return f"{self.name}, which has {self.arrived} of its {self.expected} arrivals"


class Mbarrier:
    def __init__(self, name: str, expected: int) -> None:
        self.current = Gate(name, expected)
        self.completed: Gate | None = None
        self.phase = 0
        self.arrivers: set[int] = set()  # warps, in this phase
        self.waits: list[tuple[Array, int, int]] = []  # on the completed phase: threads, time, site


class Barriers:
    def __init__(self, machine: Machine, shared: Memory) -> None:
        self._machine = machine
        self._shared = shared
        self.gates: dict[Hashable, Gate] = {}
        self._mbarriers: dict[int, Mbarrier] = {}

    def arrive(self, key: Hashable, name: str, threads: Array, expected: int, relaxed: bool = False) -> Gate:
        """Counts `threads` in at a named or cluster barrier, and returns the gate at which they may wait."""
        gate = self.gates.get(key)
        if gate is None or gate.is_open:
            gate = self.gates[key] = Gate(name, expected)
        if gate.expected != expected:
            raise self._machine.error(BAD_BARRIER, threads[0], f"it expects {expected} threads at {gate}")
        gate.add(len(threads), self._machine.clocks.release(threads, relaxed and self._machine.strict))
        return gate

    def initialise(self, threads: Array, address: int, arrivals: int) -> None:
        name = f"the mbarrier at {self._shared.name_address(address)}"
        if not 1 <= arrivals <= MOST_ARRIVALS:
            raise self._machine.error(BAD_BARRIER, threads[0], f"{name} cannot expect {arrivals} arrivals")
        marks = Bits(np.tile(_MARK, (len(threads), 1)))
        store(self._machine, self._shared, threads, np.full(len(threads), address), marks)
        self._mbarriers[address] = Mbarrier(name, arrivals)
        self._machine.forms.add("mbarrier")

    def invalidate(self, threads: Array, address: int) -> None:
        self.find(threads, address)
        del self._mbarriers[address]

    def find(self, threads: Array, address: int) -> Mbarrier:
        """The mbarrier at `address`, whose initialisation must happen before this use."""
        if address not in self._mbarriers or self._shared.data[address : address + 8].tobytes() != _MARK.tobytes():
            state = "has been overwritten" if address in self._mbarriers else "has not been initialised"
            raise self._machine.error(
                BAD_BARRIER, threads[0], f"the mbarrier at {self._shared.name_address(address)} {state}"
            )
        note(self._machine, self._shared, "poll", threads, np.full(len(threads), address), 8)
        return self._mbarriers[address]

    def signal(self, mbarrier: Mbarrier, threads: Array, count: int, known: Array) -> None:
        """`count` arrivals in all, which carry `known`."""
        gate = mbarrier.current
        if gate.arrived + count > gate.expected:
            raise self._machine.error(BAD_BARRIER, threads[0], f"{count} more arrivals are too many for {gate}")
        gate.add(count, known)
        mbarrier.arrivers.update((threads // WARP).tolist())
        if gate.is_open:
            self._check_waiters_kept_up(mbarrier, int(threads[0]))
            mbarrier.completed, mbarrier.current = gate, Gate(gate.name, gate.expected)
            mbarrier.phase += 1
            mbarrier.arrivers, mbarrier.waits = set(), []

    def try_wait(self, mbarrier: Mbarrier, threads: Array, parity: int) -> bool:
        if mbarrier.phase % 2 == parity:
            return False
        if mbarrier.completed is not None:
            mbarrier.completed.let_through(self._machine, threads)
            mbarrier.waits.append((threads, self._machine.clocks.now, self._machine.site))
        return True

    def _check_waiters_kept_up(self, mbarrier: Mbarrier, thread: int) -> None:
        """A thread that is still waiting for a phase when the next completes sees the old parity again, and hangs."""
        machine, known = self._machine, mbarrier.current.known
        if not (machine.strict and machine.hazards) or known is None:
            return
        for threads, time, site in mbarrier.waits:
            seen = known[PLAIN, :-1].reshape(-1, WARP).max(axis=1) >= time
            for warp in sorted(set((threads // WARP).tolist()) - mbarrier.arrivers):
                if not seen[warp]:
                    raise machine.error(
                        MISSED_PHASE,
                        thread,
                        f"it can complete phase {mbarrier.phase} of {mbarrier.current.name} while "
                        f"{machine.name_thread(warp * WARP)} is still waiting for phase {mbarrier.phase - 1} in "
                        f"{machine.describe(site)}: no barrier lies between them",
                    )
