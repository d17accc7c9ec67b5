"""mbarriers: barriers in shared memory, at which both threads and asynchronous work arrive.

An mbarrier goes through phases 0, 1, 2, ..., and a wait names only the parity of the phase that it waits for. So if
phase 1 completes before a slow warp has seen phase 0 complete, that warp sees the old parity again, and hangs. Such a
*missed phase* is found from the clocks, whatever the order of execution: each warp that waited for phase 0 must arrive
at phase 1 itself, or be known by a thread that does to have finished waiting.

A phase also waits for as many bytes as `expect_tx` has announced. The copies that bring them are the mbarrier's work,
and not their issuer's: the mbarrier has a column of the clocks' `LANDED` channel, so one wait vouches only for its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from layoutalg.diagnostics.rules.hazards import BAD_BARRIER, MISSED_PHASE, UNSUPPORTED
from layoutalg.sim.machine.barriers import Phase
from layoutalg.sim.machine.clocks import LANDED, PASSED, WARP
from layoutalg.sim.machine.memory import ByteMemory, record, store
from layoutalg.sim.machine.scheduler import Wait
from layoutalg.sim.machine.scopes import CLUSTER, CTA, SYNCHRONISING, Semantics, without_ordinary
from layoutalg.sim.machine.state import Machine, Moment, grouped
from layoutalg.sim.machine.values import Array, Bits

MOST_ARRIVALS = MOST_BYTES = (1 << 20) - 1
# An mbarrier's bytes are opaque. Keeping a mark in them shows when something else has overwritten it.
_MARK = np.frombuffer(b"mbarrier", np.uint8)


class Mbarrier:
    def __init__(self, name: str, expected: int, address: int) -> None:
        self.address = address
        self.number = 0  # of the current phase
        self.current = Phase(name, expected)
        self.released: Array | None = None  # the clock of the last completed phase
        # What other CTAs have released, which only a wait of cluster scope acquires: in this phase, and in the last.
        self.remote: Array | None = None
        self.remote_released: Array | None = None
        self.arrived_warps: set[int] = set()  # in the current phase
        self.waits: list[tuple[Array, Moment]] = []  # the threads that have seen the last phase complete
        self.expected_bytes = self.landed_bytes = 0  # in the current phase
        self.landed_until = 0  # when the last copy that has landed was issued

    def __str__(self) -> str:
        counts = f" and {self.landed_bytes} of its {self.expected_bytes} expected bytes"
        return f"phase {self.number} of {self.current}" + (counts if self.expected_bytes or self.landed_bytes else "")


class Mbarriers:
    """Those of one cluster. `addresses` give each thread's mbarrier, as a place in the cluster's shared memory."""

    def __init__(self, machine: Machine, shared: ByteMemory) -> None:
        self._machine, self._shared = machine, shared
        self._by_address: dict[int, Mbarrier] = {}
        self._agents: dict[int, int] = {}  # by address

    def initialise(self, threads: Array, addresses: Array, counts: Array) -> None:
        for (address, count), rows in grouped(addresses, counts):
            name = f"the mbarrier at {self._shared.name_address(address)}"
            if not 1 <= count <= MOST_ARRIVALS:
                raise self._machine.error(BAD_BARRIER, threads[rows[0]], f"{name} cannot expect {count} arrivals")
            store(self._machine, self._shared, threads[rows], addresses[rows], Bits(np.tile(_MARK, (len(rows), 1))))
            self._by_address[address] = Mbarrier(name, count, address)
        self._machine.scopes.note_initialisation(threads)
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

    def arrive(
        self, threads: Array, addresses: Array, counts: Array, semantics: Semantics, transactions: Array | None = None
    ) -> Array:
        """Returns the number of the phase at which each thread arrived, once it had announced its `transactions`."""
        numbers = np.zeros(len(threads), np.uint64)
        remote = addresses // self._shared.stride != threads // self._machine.cta_threads
        for (address, count, is_remote), rows in grouped(addresses, counts, remote):
            mbarrier = self.find(threads[rows], address)
            while len(rows):  # threads beyond those that complete a phase count towards the next
                room = max((mbarrier.current.expected - mbarrier.current.arrived) // max(count, 1), 1)
                arriving, numbers[rows[:room]] = threads[rows[:room]], mbarrier.number
                known = self._machine.scopes.release(arriving, semantics, CLUSTER if is_remote else CTA)
                if is_remote and self._machine.strict:  # JAX waits with .acquire.cta, whoever arrives
                    mbarrier.remote = known if mbarrier.remote is None else np.maximum(mbarrier.remote, known)
                    known = without_ordinary(known)
                if transactions is not None:
                    self._count_bytes(mbarrier, int(arriving[0]), expected=int(transactions[rows[:room]].sum()))
                self.signal(mbarrier, arriving, count * len(arriving), known)
                rows = rows[room:]
        return numbers

    def signal(self, mbarrier: Mbarrier, threads: Array, count: int, known: Array) -> None:
        """`count` arrivals in all, which carry the clock `known`."""
        phase = mbarrier.current
        if phase.arrived + count > phase.expected:
            raise self._machine.error(BAD_BARRIER, threads[0], f"{count} more arrivals are too many for {phase}")
        phase.add(count, known)
        mbarrier.arrived_warps.update((threads // WARP).tolist())
        self._advance(mbarrier, int(threads[0]))

    def expect(self, threads: Array, addresses: Array, sizes: Array) -> None:
        """`mbarrier.expect_tx`."""
        for (address,), rows in grouped(addresses):
            self._count_bytes(self.find(threads[rows], address), int(threads[rows[0]]), expected=int(sizes[rows].sum()))

    def complete(self, threads: Array, addresses: Array, sizes: Array) -> None:
        """`mbarrier.complete_tx`, which counts bytes and vouches for none."""
        for (address,), rows in grouped(addresses):
            self._count_bytes(self.find(threads[rows], address), int(threads[rows[0]]), landed=int(sizes[rows].sum()))

    def agent(self, mbarrier: Mbarrier, thread: int) -> int:
        """The mbarrier's column in the channel `LANDED`."""
        agent = self._agents.setdefault(mbarrier.address, len(self._agents))
        if agent >= self._machine.clocks.threads:
            message = f"copies to more mbarriers than the cluster's {agent} threads are not simulated"
            raise self._machine.error(UNSUPPORTED, thread, message)
        return agent

    def deliver(self, mbarrier: Mbarrier, threads: Array, size: int, write: Callable[[], None]) -> None:
        """Issues a copy of `size` bytes that `mbarrier` counts. One mbarrier's copies land in the order of issue."""
        machine, issued, thread = self._machine, self._machine.clocks.now, int(threads[0])
        # A copy vouches for none of its issuers' accesses, but it does show that they have come this far.
        known = machine.clocks.release(threads)
        known[:PASSED] = known[PASSED + 1 :] = 0

        def land() -> None:
            write()
            mbarrier.landed_until = issued
            mbarrier.current.add(0, known)
            self._count_bytes(mbarrier, thread, landed=size)

        machine.issue("landing", self.agent(mbarrier, thread), land, signals=True)

    def _count_bytes(self, mbarrier: Mbarrier, thread: int, expected: int = 0, landed: int = 0) -> None:
        mbarrier.expected_bytes += expected
        mbarrier.landed_bytes += landed
        if abs(mbarrier.expected_bytes - mbarrier.landed_bytes) > MOST_BYTES:
            message = f"a transaction count is at most {MOST_BYTES} bytes either way, and not so in {mbarrier}"
            raise self._machine.error(BAD_BARRIER, thread, message)
        self._machine.forms.add("mbarrier transactions")
        self._advance(mbarrier, thread)

    def _advance(self, mbarrier: Mbarrier, thread: int) -> None:
        """Only here does a phase complete."""
        phase = mbarrier.current
        if phase.known is None or not phase.is_complete or mbarrier.expected_bytes != mbarrier.landed_bytes:
            return
        self._check_no_missed_phase(mbarrier, thread)
        mbarrier.released, mbarrier.current = phase.known, Phase(phase.name, phase.expected)
        if mbarrier.landed_until:
            mbarrier.released = phase.known.copy()
            mbarrier.released[LANDED, self._agents[mbarrier.address]] = mbarrier.landed_until
        mbarrier.remote_released, mbarrier.remote = mbarrier.remote, None
        mbarrier.number += 1
        mbarrier.arrived_warps, mbarrier.waits = set(), []
        mbarrier.expected_bytes = mbarrier.landed_bytes = 0

    def wait(
        self, threads: Array, addresses: Array, parities: Array, semantics: Semantics = SYNCHRONISING
    ) -> Iterator[Wait]:
        for (address, parity), rows in grouped(addresses, parities):
            mbarrier = self.find(threads[rows], address)
            yield Wait(threads[rows], functools.partial(self._poll, mbarrier, threads[rows], parity, semantics))

    def _poll(self, mbarrier: Mbarrier, threads: Array, parity: int, semantics: Semantics) -> str | None:
        if mbarrier.number % 2 == parity:
            return str(mbarrier)
        if mbarrier.released is not None:
            self._machine.scopes.acquire(threads, mbarrier.released, semantics, CTA)
            if mbarrier.remote_released is not None:
                self._machine.scopes.acquire(threads, mbarrier.remote_released, semantics, CLUSTER)
            mbarrier.waits.append((threads, self._machine.moment))
        return None

    def _check_no_missed_phase(self, mbarrier: Mbarrier, thread: int) -> None:
        machine, known = self._machine, mbarrier.current.known
        if not machine.hazards or known is None:
            return
        for threads, waited in mbarrier.waits:
            has_passed = known[PASSED, :-1].reshape(-1, WARP).max(axis=1) >= waited.time  # for each warp
            for warp in sorted(set((threads // WARP).tolist()) - mbarrier.arrived_warps):
                if not has_passed[warp]:
                    message = (
                        f"it can complete phase {mbarrier.number} of {mbarrier.current.name} while "
                        f"{machine.name_thread(warp * WARP)} is still waiting for phase {mbarrier.number - 1} in "
                        f"{machine.describe(waited.site)}: no barrier lies between them"
                    )
                    machine.report(MISSED_PHASE, thread, message, waited.site)
