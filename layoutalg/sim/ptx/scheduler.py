"""Which threads run next.

Threads at one statement form a group, and the group that is furthest behind runs, so that threads meet again after
they diverge. Under a seeded schedule a group is never more than a warp, and chance picks among the warps.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence

import attrs
import numpy as np

from layoutalg.diagnostics.rules.hazards import DEADLOCK, STEP_LIMIT, WARP_DIVERGENCE
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.values import Array
from layoutalg.sim.ptx.decoding import Instruction, Reader
from layoutalg.sim.ptx.state import Run, Wait


@attrs.define(eq=False)
class _Group:
    """`turn` grows at each loop and wait, so others catch up. A `gathering` group waits for the rest of its warps."""

    site: int
    threads: Array
    turn: int = 0
    gathering: bool = False


class Scheduler:
    def __init__(self, run: Run, instructions: Sequence[Instruction], limit: int, chance: random.Random | None) -> None:
        self.run, self.machine, self.instructions, self.limit, self.chance = (
            run,
            run.machine,
            instructions,
            limit,
            chance,
        )
        self.steps = 0
        self.turns = itertools.count(1)
        self.ready: dict[tuple[int, int], _Group] = {}
        self.waiting: list[tuple[int, Wait, str]] = []  # the site, the wait, and what it last awaited
        self.timed_out: set[object] = set()
        warps = run.active // WARP
        for threads in [run.active[warps == warp] for warp in np.unique(warps)] if chance else [run.active]:
            self._add(_Group(0, threads))

    def execute(self) -> None:
        while self.ready or self.waiting:
            if self.chance and self.chance.random() < 0.25:  # so that a waiter can run ahead of other warps
                self.machine.land_a_signal()
            self._wake()
            if group := self._choose():
                self._advance(group)
            elif not (self.machine.land_a_signal() or self._time_out()):
                raise self._stuck()

    def _key(self, site: int, threads: Array) -> tuple[int, int]:
        return site, int(threads[0]) // WARP if self.chance else 0

    def _add(self, group: _Group) -> None:
        if not len(group.threads):
            return
        if group.site >= len(self.instructions):
            self.run.exited[group.threads] = True
            for other in self.ready.values():
                other.gathering = False
            return
        key = self._key(group.site, group.threads)
        if ahead := self.ready.get(key):
            group = _Group(group.site, np.union1d(ahead.threads, group.threads), min(ahead.turn, group.turn))
        self.ready[key] = group

    def _choose(self) -> _Group | None:
        keys = [key for key, group in self.ready.items() if not group.gathering]
        if keys and self.chance:
            warp = self.chance.choice(keys)[1]
            keys = [key for key in keys if key[1] == warp]
        return self.ready.pop(min(keys, key=lambda key: (self.ready[key].turn, key))) if keys else None

    def _advance(self, group: _Group) -> None:
        """Runs a group until it branches, waits or catches up with another."""
        run, threads = self.run, group.threads
        whole = len(threads) == WARP * len(np.unique(threads // WARP)) if len(threads) < len(run.exited) else True
        stop = min((site for site, _ in self.ready if site > group.site), default=len(self.instructions))
        for site in range(group.site, stop):
            step, guard, members, jump = self.instructions[site]
            self._count(site, threads)
            if members and not whole and self._gather(_Group(site, threads, group.turn), members):
                return
            if guard:
                run.active = threads[run.known(guard(run), "a predicate")]
                if not len(run.active):
                    continue
            if jump:
                for target, going in jump(run):
                    self._add(_Group(target, going, next(self.turns) if target <= site else group.turn))
                self._go_on(site, threads, run.active, group.turn)
                return
            if (waits := step(run)) is not None:
                blocked = [wait.threads for wait in list(waits) if self._blocks(site, wait)]
                if self.ready or self.waiting:
                    self._go_on(site, threads, np.concatenate([threads[:0], *blocked]), next(self.turns))
                    return
        self._add(_Group(stop, threads, group.turn))

    def _go_on(self, site: int, threads: Array, others: Array, turn: int) -> None:
        if len(others) < len(threads):
            self._add(_Group(site + 1, np.setdiff1d(threads, others, assume_unique=True), turn))

    def _count(self, site: int, threads: Array) -> None:
        self.machine.begin(site)
        self.run.active = threads
        self.steps += 1
        if self.steps > self.limit:
            message = f"the kernel is still running after {self.limit} instructions; max_steps raises the limit"
            raise self.machine.error(STEP_LIMIT, threads[0], message)

    def _gather(self, group: _Group, members: Reader) -> bool:
        """Holds back the threads that lanes still elsewhere must join, and says whether there are any."""
        run = self.run
        late = (members(run).values & ~run.lane_masks(group.threads) & ~run.lane_masks(run.exited)) != 0
        if not late.any():
            return False
        if late.all():
            self._add(attrs.evolve(group, gathering=True))
        else:
            self._advance(_Group(group.site, group.threads[~late], group.turn))
            self._add(_Group(group.site, group.threads[late], group.turn))
        return True

    def _blocks(self, site: int, wait: Wait) -> bool:
        self.run.active = wait.threads
        awaited = wait.awaited()
        if awaited:
            self.waiting.append((site, wait, awaited))
        return bool(awaited)

    def _wake(self) -> None:
        waiting, self.waiting = self.waiting, []
        for site, wait, _ in waiting:
            self.machine.begin(site)
            if not self._blocks(site, wait):
                self._add(_Group(site + 1, wait.threads))

    def _time_out(self) -> bool:
        """Lets each `try_wait` fail, in case its thread has something else to do, unless that has been tried."""
        state = frozenset((site, wait.threads.tobytes(), awaited) for site, wait, awaited in self.waiting)
        if state in self.timed_out or not any(wait.give_up for _, wait, _ in self.waiting):
            return False
        self.timed_out.add(state)
        for site, wait, _ in self.waiting:
            if wait.give_up:
                self.run.active = wait.threads
                wait.give_up()
                self._add(_Group(site + 1, wait.threads))
        self.waiting = [each for each in self.waiting if not each[1].give_up]
        return True

    def _stuck(self) -> Exception:
        machine = self.machine
        if not self.waiting:
            group = next(iter(self.ready.values()))
            machine.site = group.site
            return machine.error(
                WARP_DIVERGENCE, group.threads[0], "the rest of its warp never reaches the instruction"
            )
        (machine.site, wait, awaited), *others = self.waiting
        elsewhere = {
            site: f"; {machine.name_thread(w.threads[0])} waits at {machine.describe(site)}" for site, w, _ in others
        }
        return machine.error(DEADLOCK, wait.threads[0], f"it waits for ever for {awaited}{''.join(elsewhere.values())}")
