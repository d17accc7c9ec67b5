"""Every access of one kind to one memory, searchable for those that a new access is not ordered after.

Comparing each access with all earlier ones would take quadratic time. So the log is the truth, but in front of it
stands a filter: a *stamp* for each granule of memory, `time << 32 | thread`, of the last access. If thread 3 writes a
word at time 5, and thread 4 reads it knowing thread 3 up to time 6, the stamp alone clears the read. A stamp that
cannot stand for all earlier accesses has `SEVERAL` for its thread. Only if a stamp is not cleared is the log searched.

Stamps are brought up to date only when asked about, so memory that is only read, or is read only behind a barrier,
costs next to nothing.
"""

from __future__ import annotations

import mmap
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from layoutalg.sim.machine.clocks import PASSED, PLAIN, READ, Clocks
from layoutalg.sim.machine.values import Array, Bits

SEVERAL = 0xFFFFFFFF  # in place of a stamp's thread
MOST_STAMPS = 4_194_301  # a prime, so that the strides of a larger buffer spread evenly
HUGE_PAGE = 1 << 21
_MAP_NORESERVE = 0x4000  # Linux's, which Python names only from 3.13; without it a mapping must fit in memory


def untouched(count: int, dtype: Any) -> Array:
    """Zeros that take no time and no memory until they are used. NumPy would back large ones with huge pages."""
    size = count * np.dtype(dtype).itemsize
    if size < HUGE_PAGE or sys.platform != "linux":
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_SHARED | _MAP_NORESERVE), dtype)


class Access(NamedTuple):
    """Thread `base + threads[i]` of the grid touched the `size` aligned bytes at `starts[i]`."""

    threads: Array
    starts: Array
    size: int
    time: int
    site: int
    base: int
    settled: int  # `Clocks.settled` at the time
    data: Bits | None = None
    issuer: int | None = None  # of a copy, whose `threads` may stand for an mbarrier


class Conflict(NamedTuple):
    """Row `theirs[i]` of `earlier` overlaps row `ours[i]` of the new access, and is not ordered before it."""

    earlier: Access
    theirs: Array
    ours: Array


def overlaps(first: Access, second: Access) -> tuple[Array, Array]:
    """All pairs of rows that share a byte."""
    size = max(first.size, second.size)
    order = np.argsort(first.starts, kind="stable")
    keys, wanted = first.starts[order] // size, second.starts // size
    low, high = np.searchsorted(keys, wanted), np.searchsorted(keys, wanted, "right")
    counts = high - low
    rows = np.repeat(np.arange(len(wanted)), counts)
    return order[np.arange(len(rows)) + np.repeat(high - counts.cumsum(), counts)], rows


class History:
    def __init__(self, memory_bytes: int, threads: int) -> None:
        self._memory_bytes = memory_bytes
        self.log: list[Access] = []
        self.reports: Counter[tuple[int, str]] = Counter()  # by later site and code, the conflicts that were hazards
        self._members = np.zeros(threads + 1, bool)
        self._stamps = np.zeros(0, np.int64)
        self._granule = 1 << 30
        self._extents: list[tuple[int, int]] = []
        self._stamped = 0
        self._bases: set[int] = set()  # of the clusters whose accesses have been stamped

    def conflicts(self, access: Access, clocks: Clocks, channel: int) -> Iterator[Conflict]:
        """The logged accesses that overlap `access` and do not happen before it, latest first."""
        is_settled = self.log[-1].time <= clocks.settled and self.log[0].base == clocks.base
        if is_settled and channel in (PLAIN, READ, PASSED):
            return
        self._catch_up(self._granule)
        stamps = self._stamps[self._cells(access)]
        if np.count_nonzero(stamps) and not self._ordered(stamps, access, clocks, channel).all():
            yield from self.search(access, clocks, channel)

    def add_write(self, access: Access, clocks: Clocks) -> tuple[bool, bool]:
        """Logs `access`. Says whether it may conflict with an earlier one, and whether it may overlap itself."""
        self._catch_up(access.size)
        self.log.append(access)
        self._stamped += 1
        return self._stamp(access, clocks)

    def search(self, access: Access, clocks: Clocks, channel: int) -> Iterator[Conflict]:
        self._extents += [(int(a.starts.min()), int(a.starts.max()) + a.size) for a in self.log[len(self._extents) :]]
        floor = self._floor(access, clocks, channel)
        start, stop = int(access.starts.min()), int(access.starts.max()) + access.size
        for earlier, (low, high) in zip(reversed(self.log), reversed(self._extents), strict=True):
            if earlier.time <= floor:
                return
            if low < stop and start < high and earlier is not access:
                theirs, ours = overlaps(earlier, access)
                agents = earlier.threads[theirs] + earlier.base
                racing = ~clocks.ordered(channel, access.threads[ours], agents, earlier.time)
                if racing.any():
                    yield Conflict(earlier, theirs[racing], ours[racing])

    def _floor(self, access: Access, clocks: Clocks, channel: int) -> int:
        """A time up to which everything in the log happens before `access`."""
        self._members[-1] = not self._is_all_from(clocks.base)
        return int(clocks.horizon(channel, clocks.view[access.threads], self._members).min())

    def _is_all_from(self, base: int) -> bool:
        return self._bases <= {base}

    def _ordered(self, stamps: Array, access: Access, clocks: Clocks, channel: int) -> Array:
        agents, times = stamps & SEVERAL, stamps >> 32
        ordered = clocks.ordered(channel, access.threads[:, None], agents, times)
        several = agents == SEVERAL
        if several.any():
            return np.where(several, times <= self._floor(access, clocks, channel), ordered)
        return ordered

    def _cells(self, access: Access) -> Array:
        cells = (access.starts // self._granule)[:, None]
        if access.size > self._granule:
            cells = cells + np.arange(access.size // self._granule)
        return cells % MOST_STAMPS if len(self._stamps) == MOST_STAMPS else cells

    def _catch_up(self, granule: int) -> None:
        for access in self.log[self._stamped :]:
            granule = min(granule, access.size)
        if granule < self._granule:
            self._granule, self._stamped = granule, 0
            self._stamps = untouched(min(self._memory_bytes // granule + 1, MOST_STAMPS), np.int64)
        for access in self.log[self._stamped :]:
            self._stamp(access, None)
        self._stamped = len(self.log)

    def _stamp(self, access: Access, clocks: Clocks | None) -> tuple[bool, bool]:
        """`clocks` is given only at the time of the access, when it can say exactly what came before."""
        self._members[access.threads] = True
        self._bases.add(access.base)
        cells = self._cells(access)
        old = self._stamps[cells]
        new = (access.threads + ((access.time << 32) + access.base))[:, None]
        follows_others = False
        if np.count_nonzero(old):
            settled = access.settled if self._is_all_from(access.base) else 0
            replaced = old < (settled + 1) << 32
            if not replaced.all():
                replaced |= (old & SEVERAL) == (new & SEVERAL)
            if clocks is not None and not replaced.all():
                replaced = self._ordered(old, access, clocks, PLAIN)
            if follows_others := not replaced.all():
                new = np.where(replaced, new, new | SEVERAL)
        self._stamps[cells] = new
        shared = self._stamps[cells] != new
        if overlaps_itself := bool(np.count_nonzero(shared)):
            self._stamps[cells[shared]] |= SEVERAL
        return follows_others, overlaps_itself or follows_others
