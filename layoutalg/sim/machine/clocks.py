"""Happens-before: what each thread of a cluster knows to be complete, as vector clocks.

A race must be found even when the order of execution hides it. So time counts executed instructions, and each thread
has a *clock*: for each other thread, the time up to which that thread's work is known to be done. Arriving at a barrier
*releases* a clock, and leaving it *acquires* the maximum of those released:

    time 5   thread 0 writes x           thread 1 knows thread 0 up to time 0, so a read of x would race
    time 6   both pass a barrier         thread 1 knows thread 0 up to time 6, and 5 <= 6 orders the read

Different sorts of work complete by different means, so a clock has a row for each *channel*. Threads that have
synchronised share one clock, of which `view` holds the number, so a barrier costs one clock and not one a thread.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from layoutalg.sim.machine.values import Array

(
    PLAIN,  # ordinary accesses
    PROXY,  # ordinary accesses, followed by a proxy fence for shared memory
    GLOBAL_PROXY,  # and by one for global memory
    READ,  # ordinary reads, for which less is enough than for writes
    PASSED,  # the thread has come this far, though its accesses may not be complete
    ASYNC,  # tcgen05.mma and tcgen05.cp, or wgmma
    LANDED,  # copies that an mbarrier counts. A column stands for an mbarrier here, and not for a thread
    BULK_READ,  # the reading of a bulk store's source
    BULK_WRITTEN,  # the writing of its target
    COPIED,  # cp.async
    COPIED_PROXY,  # cp.async, followed by a proxy fence
    LOADED,  # tcgen05.ld
    STORED,  # tcgen05.st
) = range(CHANNELS := 13)
ORDINARY = slice(PASSED)  # the channels that need a release and an acquire
DISTANCES = range(3)  # see `scopes`
WARP = 32
FOREVER = np.iinfo(np.int64).max


class Clocks:
    """`base` numbers the cluster's first thread within the grid. One extra column stands for all other clusters."""

    def __init__(self, threads: int, base: int = 0, now: int = 0) -> None:
        self.threads = threads
        self.base = base
        self.now = now
        self.settled = 0  # every thread knows of all the cluster's ordinary accesses up to this time
        self._rows = np.zeros((4, CHANNELS, threads + 1), np.int64)
        self._used = 1
        self._views = np.zeros((2 + len(DISTANCES), threads), np.int64)
        self.view, self.view_at_after_fence, self.view_at_fence = self._views[0], self._views[1], self._views[2:]
        self.own = np.zeros((CHANNELS, threads), np.int64)  # what each thread can tell others about itself
        self.own[PLAIN] = self.own[READ] = self.own[PASSED] = FOREVER

    def release(self, threads: Array) -> Array:
        """All that `threads` know."""
        row = self.merged(self.view[threads])
        row[:, threads] = np.maximum(row[:, threads], np.minimum(self.own[:, threads], self.now))
        return row

    def acquire(self, threads: Array, row: Array) -> None:
        self._change(threads, lambda known: np.maximum(known, row))
        if len(threads) == self.threads:
            self.settled = max(self.settled, int(row[PLAIN, :-1].min()))

    def blank(self) -> Array:
        """A clock that knows of nothing."""
        return np.zeros(self._rows.shape[1:], np.int64)

    def complete(self, channel: int, thread: int, time: int) -> None:
        """`thread` has waited for its own work in `channel`, of all that it issued up to `time`."""
        row = self.blank()
        row[channel, thread] = time
        self.acquire(np.array([thread]), row)

    def synchronise(self, threads: Array) -> None:
        self.acquire(threads, self.release(threads))

    def translated(self, base: int, row: Array) -> Array:
        """A clock that was released in the cluster that starts at `base`, as this cluster can acquire it."""
        if base == self.base:
            return row
        earlier = np.zeros_like(row)
        earlier[:, -1] = row.max(axis=1)
        return earlier

    def proxy_fence(self, threads: Array, shared: bool = True, global_: bool = False) -> None:
        """Covers the thread's own writes, and those that it has already synchronised with."""
        channels = slice(PROXY if shared else GLOBAL_PROXY, (GLOBAL_PROXY if global_ else PROXY) + 1)

        def publish(known: Array) -> Array:
            known = known.copy()
            known[channels] = np.maximum(known[channels], known[PLAIN])
            if shared:
                known[COPIED_PROXY] = np.maximum(known[COPIED_PROXY], known[COPIED])
            return known

        self.own[channels, threads] = self.now
        if shared:
            self.own[COPIED_PROXY, threads] = self.own[COPIED, threads]
        self._change(threads, publish)

    def ordered(self, channel: int, threads: Array, agents: Array, times: Array | int) -> Array:
        """Whether what `agents` (numbered within the grid) did at `times` happens before what `threads` do now."""
        local = agents - self.base
        local = np.where((local < 0) | (local > self.threads), self.threads, local)
        known = self._rows[self.view[threads], channel, local]
        result: Array = (times <= known) | ((local == threads) & (times <= self.own[channel, threads]))
        return result

    def horizon(self, channel: int, views: Array, agents: Array | slice) -> Array:
        """For each of `views`, what it knows of each of `agents`."""
        if (views == views[0]).all():
            views = views[:1]
        return np.asarray(self._rows[views, channel][:, agents])

    def merged(self, views: Array) -> Array:
        distinct = list(set(views.tolist()))
        row: Array = self._rows[distinct[0]].copy() if len(distinct) == 1 else self._rows[distinct].max(axis=0)
        return row

    def _change(self, threads: Array, change: Callable[[Array], Array]) -> None:
        if self._used + len(set(self.view[threads].tolist())) > len(self._rows):
            self._make_room()
        views = self.view[threads]
        distinct = set(views.tolist())
        for view in distinct:
            self._rows[self._used] = change(self._rows[view])
            self.view[threads if len(distinct) == 1 else threads[views == view]] = self._used
            self._used += 1

    def _make_room(self) -> None:
        """Drops the clocks that no thread has any longer."""
        live, renumbered = np.unique(self._views, return_inverse=True)
        rows = np.empty((2 * len(live) + 16, *self._rows.shape[1:]), np.int64)
        rows[: len(live)] = self._rows[live]
        self._views[:] = renumbered.reshape(self._views.shape)
        self._rows, self._used = rows, len(live)
