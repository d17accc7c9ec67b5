"""The clusters of a launch: which are resident, which of those runs next, and which are cancelled.

A device of `core_count` SMs holds one block on each. A cluster runs until it ends, or until it *spins*: a strong load
or an atomic gives the same threads the same value as last time. Then the next resident cluster has a turn, and so
blocks can wait for each other. If all of them spin for many turns and no register changes, there is a deadlock.
Clusters share one count of time, so the race checks compare their accesses as they do those of one cluster.

Several devices each run the whole grid, and their resident clusters all take turns in the same way. On one device,
while no cluster spins, the next ones are first tried in `batches`.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.hazards import DEADLOCK
from layoutalg.sim.machine.batch import Batch
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.devices import Endings
from layoutalg.sim.machine.scheduler import Branch, Scheduler, Wait
from layoutalg.sim.machine.values import Array
from layoutalg.sim.ptx.batches import Batches
from layoutalg.sim.ptx.decoding import Instruction
from layoutalg.sim.ptx.foresight import signals_ahead
from layoutalg.sim.ptx.geometry import Geometry
from layoutalg.sim.ptx.instructions import PtxFrontEnd
from layoutalg.sim.ptx.profile import Profile
from layoutalg.sim.ptx.queue import Queue
from layoutalg.sim.ptx.spaces import Spaces
from layoutalg.sim.ptx.state import Cancel, Run
from layoutalg.sim.ptx.syntax import Register, Statement

# Idle turns of each cluster before a deadlock; under a seeded schedule, of each warp.
_PATIENCE = 64
_BRIEF_SPINS = 32
# A persistent block takes all the work of a short queue. Of a longer one it takes nine tiles, which goes twice round
# a ring of four stages, and so leaves blocks to be batched.
_SHORT_QUEUE, _MOST_CANCELLED = 16, 8
_STRONG = frozenset(("atom", "volatile", "relaxed", "acquire"))


def _polled_registers(statement: Statement) -> list[Register]:
    """Where a statement puts a value that another block may be about to change."""
    words = statement.opcode.split(".")
    is_load = words[0] in ("ld", "atom") or {"ld_reduce", "acquire"} <= set(words)
    if not is_load or _STRONG.isdisjoint(words):
        return []
    results = map(statement.scope.find, statement.operands[: statement.operands.index("[")])
    return [each for each in results if isinstance(each, Register) and each.bits <= 64]


class _Resident(PtxFrontEnd):
    """A cluster that has started. It watches its own loads for spinning."""

    def __init__(
        self, instructions: Sequence[Instruction], run: Run, polls: Sequence[list[Register]]
    ) -> None:
        super().__init__(instructions, run)
        self.run, self._polls = run, polls
        self.spinner: tuple[int, int] | None = None  # the site and the thread that ended its turn
        self.idle = False  # no register has changed since that thread last spun there
        self._last_values: dict[tuple[int, int], list[bytes]] = {}
        self._spins: dict[tuple[int, int], int] = {}  # since the value last changed
        self._last_registers: dict[tuple[int, int], dict[Register, Array]] = {}

    def execute(self, site: int, threads: Array) -> Iterable[Wait] | Branch | None:
        outcome = super().execute(site, threads)
        if self._polls[site] and len(self.run.active):
            key = site, int(self.run.active[0])
            values = [self.run.read(register).values.tobytes() for register in self._polls[site]]
            if self._last_values.get(key) == values:
                self.spinner, self.idle = key, self._is_idle(key)
            else:
                self._last_values[key], self._spins[key] = values, 0
        return outcome

    def _is_idle(self, key: tuple[int, int]) -> bool:
        """Comparing all registers is slow, and a wait that is soon over does not need it."""
        self._spins[key] += 1
        if self._spins[key] <= _BRIEF_SPINS:
            return False
        now, before = self.run.registers.values(), self._last_registers.get(key, {})
        self._last_registers[key] = now
        return _same(now, before)


def _same(now: dict[Register, Array], before: dict[Register, Array]) -> bool:
    return before.keys() == now.keys() and all(
        values is before[register] or np.array_equal(values, before[register])
        for register, values in now.items()
    )


def _state_of(device: int, spinning: list[_Resident]) -> str:
    """What a device waits for in a deadlock: one flag for each instruction at which it spins."""
    waits: dict[int, str] = {}
    for cluster in spinning:
        machine = cluster.run.machine
        if machine.device == device and cluster.spinner and machine.last_poll:
            (site, thread), (memory, starts) = cluster.spinner, machine.last_poll
            waits.setdefault(
                site,
                f"{machine.name_thread(thread)} waits for {memory.name_address(starts[0])} "
                f"in {machine.describe(site)}",
            )
    return "; ".join(waits.values()) or f"device {device} has ended"


class Grid:
    """`spaces_for(base, batch, profile)` makes the machine and the memories of a cluster, or of a batch.

    `base` is its first thread, counted through the grids of all `devices`.
    """

    def __init__(
        self,
        statements: Sequence[Statement],
        instructions: Sequence[Instruction],
        geometry: Geometry,
        core_count: int,
        spaces_for: Callable[[int, Batch | None, Profile | None], Spaces],
        profile: Profile | None,
        devices: int = 1,
    ) -> None:
        self._instructions, self._geometry, self._spaces_for = instructions, geometry, spaces_for
        self._statements, self._profile = statements, profile
        self._polls = [_polled_registers(statement) for statement in statements]
        self._clusters = clusters = math.prod(geometry.grid) // geometry.ctas  # of each device
        self.total = clusters * devices
        self._room = min(max(core_count // geometry.ctas, 1), clusters)
        cancels = any(each.opcode.startswith("clusterlaunchcontrol.try") for each in statements)
        # Blocks that poll run one at a time anyway, and may be waiting for one to take all the work.
        is_limited = clusters - self._room > _SHORT_QUEUE and not any(self._polls)
        most = _MOST_CANCELLED if is_limited else clusters
        self._queues = [Queue(clusters, self._room, most * cancels) for _ in range(devices)]
        self._resident: Counter[int] = Counter()  # by device
        self._endings = Endings()
        self.done = 0  # finished or cancelled

    def batches(self, shared_bytes: int, limit: float) -> Batches | None:
        """For `run`, unless only one cluster will start, or there are several devices."""
        if len(self._queues) > 1 or len(self._queues[0].foresee(2)) == 1:
            return None
        return Batches(
            self._statements,
            self._instructions,
            self._geometry,
            shared_bytes,
            self._run_of,
            self._profile,
            limit,
        )

    def run(
        self, chance: random.Random | None, limit: float, batches: Batches | None
    ) -> Iterator[set[str]]:
        """Runs the grid. As each cluster ends, it yields the instruction forms that have run."""
        geometry, sites = self._geometry, range(len(self._instructions))
        patience = _PATIENCE * (geometry.ctas * geometry.cta_threads // WARP if chance else 1)
        spinning: deque[tuple[_Resident, Scheduler]] = deque()
        now = idle_turns = 0
        if chance:  # which runs no batches, and so a block may as well take all the work
            for queue in self._queues:
                queue.most_cancelled = self._clusters
        queue = self._queues[0]
        while True:
            window = queue.foresee(batches.pace.next_width()) if batches and not spinning else []
            if batches and len(window) > 1:
                if (forms := batches.run(window, now + 1)) is not None:
                    now += 1
                    queue.skip(window)
                    for turn in window:
                        self.done += 1 + len(turn.share)
                        yield forms
                continue
            if cluster := self._start(chance):
                foresee = functools.partial(
                    signals_ahead, self._statements, self._instructions, cluster.run
                )
                scheduler = Scheduler(cluster.run.machine, cluster, sites, chance, limit, foresee)
                scheduler.start(geometry.threads())
            elif spinning:
                cluster, scheduler = spinning.popleft()
            else:
                return
            clocks = cluster.run.machine.clocks
            clocks.now, cluster.spinner = now, None
            with np.errstate(all="ignore"):
                while cluster.spinner is None and scheduler.step():
                    pass
                if cluster.spinner is None:
                    cluster.run.cluster.finish()
            now = clocks.now
            if cluster.spinner is None:
                self._end(cluster.run)
                idle_turns = 0
                yield cluster.run.machine.forms
                continue
            spinning.append((cluster, scheduler))
            idle_turns = idle_turns + 1 if cluster.idle else 0
            # The flag may be set once a `try_wait` has failed.
            if idle_turns > patience // 2 and scheduler.time_out():
                idle_turns = 0
            if idle_turns > patience * len(spinning):
                raise self._deadlock([cluster for cluster, _ in spinning])

    def _start(self, chance: random.Random | None) -> _Resident | None:
        """The next cluster of a device that has room."""
        devices = list(range(len(self._queues)))
        if chance:
            chance.shuffle(devices)
        for device in devices:
            if self._resident[device] == self._room:
                continue
            if (number := self._queues[device].start()) is not None:
                return self._started(device, number)
        return None

    def _started(self, device: int, number: int) -> _Resident:
        queue, tries = self._queues[device], itertools.count()
        self._resident[device] += 1

        def cancel() -> Array | None:
            if next(tries) >= queue.most_cancelled or (taken := queue.cancel()) is None:
                return None
            self.done += 1
            return self._geometry.first_block(np.array(taken))

        run = self._run_of(np.array([number]), None, self._profile, cancel, device)
        return _Resident(self._instructions, run, self._polls)

    def _end(self, run: Run) -> None:
        self.done += 1
        self._resident[run.machine.device] -= 1
        if len(self._queues) > 1:
            self._endings.add(run.machine)
            if self.done == self.total:
                buffers = run.spaces.layout.memory.buffers.values()
                self._endings.check(run.machine, itertools.chain(*buffers))

    def _run_of(
        self,
        numbers: Array,
        batch: Batch | None,
        profile: Profile | None,
        cancel: Cancel,
        device: int = 0,
    ) -> Run:
        geometry = self._geometry
        base = (device * self._clusters + int(numbers[0])) * geometry.ctas * geometry.cta_threads
        spaces = self._spaces_for(base, batch, profile)
        dynamic_bytes, core_count = spaces.layout.dynamic_bytes, spaces.machine.core_count
        return Run(spaces, geometry.specials(numbers, dynamic_bytes, core_count), cancel)

    def _deadlock(self, spinning: list[_Resident]) -> LayoutError:
        last, ctas = spinning[-1], self._geometry.ctas
        assert last.spinner is not None
        machine = last.run.machine
        machine.site, thread = last.spinner
        message = "it waits for ever for a value in memory that no running thread changes"
        if len(self._queues) > 1:
            for device in range(len(self._queues)):
                message += f"; {_state_of(device, spinning)}"
        if queued := max(queue.waiting for queue in self._queues):
            message += (
                f"; core_count={machine.core_count} lets {self._room * ctas} blocks be resident, "
                f"and the {queued * ctas} more cannot start until one of those ends"
            )
        return machine.error(DEADLOCK, thread, message)
