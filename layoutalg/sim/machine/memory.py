"""Shared and global memory: loads and stores, with their bounds, their undefined bits and their races.

Two accesses to one byte race if `_CONFLICTS` lists their kinds, and the clocks do not put the earlier one before the
later in the channel that it gives. A "read" after a "write" needs only a barrier (`PLAIN`); an "async" read after the
same write needs a proxy fence too (`PROXY`). Two writes of the same bits do not race.
"""

from __future__ import annotations

from collections import deque
from typing import Literal, NamedTuple

import numpy as np

from layoutalg.diagnostics.rules import hazards
from layoutalg.sim.machine.clocks import (
    ASYNC,
    BULK_READ,
    BULK_WRITTEN,
    COPIED,
    COPIED_PROXY,
    GLOBAL_PROXY,
    LANDED,
    PASSED,
    PLAIN,
    PROXY,
    READ,
)
from layoutalg.sim.machine.history import Access, Conflict, History, untouched
from layoutalg.sim.machine.pages import Pages
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.values import TRACED_STORES, Array, Bits, Origins, is_full

# "poll" is a read that may meet atomic writes: a volatile or acquiring load, or the use of an mbarrier.
# A "bulk load" is the write of a copy that an mbarrier counts, and a "bulk store" that of a copy in a bulk group.
# A "remote reduce" is to the first what a "bulk reduce" is to the second. A "commit" is tcgen05.commit's late arrival.
# A "copy" is the write of a cp.async, which like st.async and red.async uses the generic proxy.
Kind = Literal[
    "read",
    "write",
    "atomic",
    "poll",
    "async",
    "bulk load",
    "load source",
    "bulk store",
    "bulk reduce",
    "store source",
    "remote reduce",
    "commit",
    "copy",
    "copy source",
    "st.async",
    "red.async",
]

_BULK_COPIES: dict[Kind, int] = {"bulk load": LANDED, "bulk store": BULK_WRITTEN, "copy": COPIED, "st.async": LANDED}
_BULK_WRITES: dict[Kind, int] = {
    **_BULK_COPIES,
    "bulk reduce": BULK_WRITTEN,
    "remote reduce": LANDED,
    "red.async": LANDED,
}
_ASYNC_READS: dict[Kind, int] = {
    "async": ASYNC,
    "load source": LANDED,
    "store source": BULK_READ,
    "copy source": COPIED,
}
_BEFORE_ASYNC_READ: dict[Kind, int] = {"write": PROXY, "atomic": PROXY, **_BULK_WRITES, "copy": COPIED_PROXY}
_BEFORE_BULK_WRITE: dict[Kind, int] = {
    "read": PROXY,
    "poll": PASSED,
    **_BEFORE_ASYNC_READ,
    **_ASYNC_READS,
    "copy": COPIED,
}
_BEFORE_BULK_REDUCTION: dict[Kind, int] = {"read": PROXY, "write": PROXY, **_BULK_COPIES, **_ASYNC_READS}

# later access -> earlier access -> the channel that must order them
_CONFLICTS: dict[Kind, dict[Kind, int]] = {
    "read": {"write": PLAIN, "atomic": PLAIN, **_BULK_WRITES},
    "write": {"read": READ, "atomic": PLAIN, "poll": PASSED, **_ASYNC_READS, **_BULK_WRITES},
    "atomic": {"write": PLAIN, "read": READ, **_BULK_COPIES, **_ASYNC_READS},
    "poll": {"write": PLAIN, **_BULK_COPIES},
    "async": _BEFORE_ASYNC_READ,
    "load source": _BEFORE_ASYNC_READ,
    "store source": _BEFORE_ASYNC_READ,
    "bulk load": _BEFORE_BULK_WRITE,
    "bulk store": _BEFORE_BULK_WRITE,
    "bulk reduce": _BEFORE_BULK_REDUCTION,
    "remote reduce": _BEFORE_BULK_REDUCTION,
    "commit": {},
}
_CONFLICTS |= {
    "copy": _CONFLICTS["write"],
    "copy source": _CONFLICTS["read"],
    "st.async": _CONFLICTS["write"],
    "red.async": _CONFLICTS["atomic"],
}
# The channel in which each kind of asynchronous access becomes known to be complete.
COMPLETES_IN: dict[Kind, int] = {**_ASYNC_READS, **_BULK_WRITES, "commit": ASYNC}
_VERBS = {
    "read": "read",
    "write": "write",
    "atomic": "atomic update",
    "poll": "read",
    "async": "asynchronous read",
    "bulk load": "asynchronous write",
    "load source": "asynchronous read",
    "bulk store": "asynchronous write",
    "bulk reduce": "asynchronous reduction",
    "remote reduce": "asynchronous reduction",
    "store source": "asynchronous read",
    "copy": "asynchronous write",
    "copy source": "asynchronous read",
    "st.async": "asynchronous write",
    "red.async": "asynchronous reduction",
}
# How asynchronous work in each channel is waited for.
_AWAITED_BY = {
    ASYNC: "that work must first be committed, and its mbarrier or its wgmma group waited for",
    COPIED: "that thread must first wait for its cp.async, and others then need a barrier; or else use an mbarrier",
    LANDED: "the phase of the mbarrier that counts its bytes must first be waited for",
    BULK_READ: "that thread must first commit the copy and run cp.async.bulk.wait_group; others then need a barrier",
    BULK_WRITTEN: (
        "that thread must first commit the copy and run cp.async.bulk.wait_group without .read; others then need "
        "a barrier"
    ),
}
# Searching the log is slow, and only a hazard needs it. So an instruction that has had this many with one kind of
# access is no longer compared with that kind; or, if they were missing fences, no longer for those.
_ENOUGH_REPORTS = 64
WIDEST = 32
_UNITS = {size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, WIDEST)}
_ALL_DEFINED = {size: np.full(size, 0xFF, np.uint8).view(unit) for size, unit in _UNITS.items()}


class Region(NamedTuple):
    """The part of a memory that an access must stay within: bytes, or columns of TMEM."""

    name: str
    start: int
    size: int


class ByteMemory:
    """One global buffer, or the shared memory of a whole cluster, each CTA's `stride` bytes after the last's."""

    def __init__(self, name: str, size: int, space: Literal["shared", "global", "local"], ctas: int = 1) -> None:
        self.name = name
        self.size = size
        self.space = space
        self.stride = (size // 1024 + 1) * 1024
        self.data = untouched(self.stride * ctas, np.uint8)
        self.defined = untouched(self.stride * ctas, np.uint8)
        self.regions: list[Region] = []  # only to name addresses
        self.pages: Pages | None = None  # if addresses have been packed; only to name them
        self.histories: dict[Kind, History] = {}
        self.undefined_stores: deque[tuple[Array, int, Origins]] = deque(maxlen=TRACED_STORES)
        self.published: dict[int, dict[tuple[int, int], tuple[int, Array]]] = {}  # see `flags`

    @property
    def whole(self) -> Region:
        return Region(self.name, 0, self.size)

    def name_address(self, address: int) -> str:
        cta, offset = divmod(int(address), self.stride)
        if self.pages:
            original = self.pages.original(offset)
            name = self.name
            return f"a byte of {name} that no view holds" if original is None else f"byte {original} of {name}"
        several_ctas = self.space == "shared" and len(self.data) > self.stride
        text = f"byte {offset} of {self.name}" + (f" in CTA {cta}" if several_ctas else "")
        inside = [region for region in self.regions if 0 <= offset - region.start < region.size]
        return f"{text} (byte {offset - inside[0].start} of {inside[0].name})" if len(inside) == 1 else text

    def get(self, machine: Machine, threads: Array, starts: Array, size: int) -> Bits:
        """The bytes at `starts`, as uint8 rows, with no regard to ordering."""
        unit, index = _UNITS[size], starts // size
        values = self.data.view(unit).take(index).view(np.uint8).reshape(-1, size)
        defined = self.defined.view(unit).take(index).view(np.uint8).reshape(-1, size)
        if is_full(defined):
            return Bits(values)
        row, byte = divmod(int((defined != 0xFF).argmax()), size)
        return Bits(values, defined, self._origins(machine, int(threads[row]), int(starts[row]) + byte))

    def put(self, starts: Array, data: Bits) -> None:
        size = data.values.shape[1]
        unit, index = _UNITS[size], starts // size
        self.data.view(unit)[index] = data.values.view(unit)[:, 0]
        if data.defined is None:
            self.defined.view(unit)[index] = _ALL_DEFINED[size]
        else:
            self.defined.view(unit)[index] = data.defined.view(unit)[:, 0]
            self.undefined_stores.appendleft((starts, size, data.origins))

    def _origins(self, machine: Machine, thread: int, address: int) -> Origins:
        for starts, size, origins in self.undefined_stores:
            if origins and (starts == address - address % size).any():
                return origins
        where = f"{machine.name_thread(thread)} read {self.name_address(address)}"
        return ((machine.site, f"where {where}, which nothing had defined"),)


def locate(machine: Machine, region: Region, threads: Array, offsets: Array, size: int) -> Array:
    """The addresses of `offsets` within `region`, once they are seen to be aligned and in bounds."""
    # The `or` of all offsets is negative or misaligned if any is, and at least the largest: one pass clears most.
    union = int(np.bitwise_or.reduce(offsets))
    if union < 0 or (union + size > region.size and int(offsets.max()) + size > region.size):
        at = int(((offsets < 0) | (offsets > region.size - size)).argmax())
        message = f"the {size} bytes at offset {offsets[at]} are outside {region.name}, which has {region.size} bytes"
        raise machine.error(hazards.OUT_OF_BOUNDS, threads[at], message)
    starts = offsets + region.start if region.start else offsets
    if (union | region.start) % size and (starts % size).any():
        at = int((starts % size != 0).argmax())
        message = f"the address of offset {offsets[at]} of {region.name}, {starts[at]}, is not a multiple of {size}"
        raise machine.error(hazards.MISALIGNED, threads[at], message)
    return starts


def load(machine: Machine, memory: ByteMemory, threads: Array, starts: Array, size: int, kind: Kind = "read") -> Bits:
    record(machine, memory, kind, threads, starts, size)
    return memory.get(machine, threads, starts, size)


def store(
    machine: Machine, memory: ByteMemory, threads: Array, starts: Array, data: Bits, kind: Kind = "write"
) -> None:
    """`data` has a contiguous row of bytes for each thread."""
    if memory.space == "global":
        machine.require_defined(data, threads, lambda at: memory.name_address(starts[at[0]] + at[1]))
    record(machine, memory, kind, threads, starts, data.values.shape[1], data if kind == "write" else None)
    memory.put(starts, data)


def check_multimem_store(machine: Machine, thread: int, size: int) -> None:
    if size not in (4, 8, 16):
        raise machine.error(hazards.ILLEGAL_INSTRUCTION, thread, f"multimem.st cannot store {size} bytes")
    machine.forms.add("multimem.st")


def record(
    machine: Machine,
    memory: ByteMemory,
    kind: Kind,
    threads: Array,
    at: Array,
    size: int,
    data: Bits | None = None,
    agent: Array | int | None = None,
) -> None:
    """Records an access to `size` bytes `at` each thread's address, and reports it if it races with an earlier one.

    `agent` is the column of the clocks that will say that a copy is complete: an mbarrier's, or the thread's own.
    """
    if not machine.hazards or memory.space == "local":
        return
    clocks = machine.clocks
    access = Access(threads, at, size, clocks.now, machine.site, clocks.base, clocks.settled, data)
    for earlier_kind in _CONFLICTS[kind]:
        if earlier_kind in memory.histories and not _has_raced_enough(memory.histories[earlier_kind], machine.site):
            channel = _channel(machine, memory, kind, earlier_kind)
            for conflict in memory.histories[earlier_kind].conflicts(access, clocks, channel):
                if kind == earlier_kind == "bulk store":
                    _report_if_differing(machine, memory, kind, access, conflict)
                else:
                    _report_race(machine, memory, kind, access, earlier_kind, conflict)
    if agent is not None:  # no barrier settles a copy
        issuer = None if agent is threads else int(threads[0])
        access = access._replace(threads=np.full(len(at), agent), settled=0, issuer=issuer)
    if kind not in memory.histories:
        memory.histories[kind] = History(len(memory.data), clocks.threads)
    if kind == "write":
        _record_write(machine, memory, access)
    else:
        memory.histories[kind].log.append(access)


def _has_raced_enough(history: History, site: int) -> bool:
    reports = history.reports
    if not reports:
        return False
    return reports[site, hazards.RACE.code] + reports[site, hazards.NOT_AWAITED.code] >= _ENOUGH_REPORTS


def _channel(machine: Machine, memory: ByteMemory, kind: Kind, earlier_kind: Kind) -> int:
    channel = _CONFLICTS[kind][earlier_kind]
    if channel not in (PROXY, COPIED_PROXY):
        return channel
    is_known = memory.histories[earlier_kind].reports[machine.site, hazards.MISSING_PROXY_FENCE.code] >= _ENOUGH_REPORTS
    if channel == COPIED_PROXY:
        return COPIED if is_known else channel
    if earlier_kind == "read" and (is_known or not machine.strict):  # JAX refills a buffer with no proxy fence
        return READ
    if is_known:
        return PLAIN
    return GLOBAL_PROXY if memory.space == "global" else PROXY


def _record_write(machine: Machine, memory: ByteMemory, access: Access) -> None:
    history = memory.histories["write"]
    follows_others, overlaps_itself = history.add_write(access, machine.clocks)
    follows_others = follows_others and not _has_raced_enough(history, machine.site)
    conflicts = list(history.search(access, machine.clocks, PLAIN)) if follows_others else []
    if overlaps_itself:
        # Comparing each row with one other at its address is enough to show that all agree.
        _, firsts, inverse = np.unique(access.starts, return_index=True, return_inverse=True)
        conflicts.append(Conflict(access, firsts[inverse], np.arange(len(inverse))))
    for conflict in conflicts:
        _report_if_differing(machine, memory, "write", access, conflict)


def _report_if_differing(machine: Machine, memory: ByteMemory, kind: Kind, access: Access, conflict: Conflict) -> None:
    earlier, theirs, ours = conflict
    differs = _differing(earlier, theirs, access, ours)
    if differs.any():
        _report_race(machine, memory, kind, access, kind, Conflict(earlier, theirs[differs], ours[differs]))


def _differing(first: Access, first_rows: Array, second: Access, second_rows: Array) -> Array:
    """Which pairs of overlapping rows write different bits to the bytes that they share."""
    starts = np.maximum(first.starts[first_rows], second.starts[second_rows])
    shared = starts[:, None] + np.arange(min(first.size, second.size))

    def written(access: Access, rows: Array) -> tuple[Array, Array]:
        assert access.data is not None
        where = rows[:, None], shared - access.starts[rows, None]
        defined = access.data.mask[where]
        return access.data.values[where] & defined, defined

    (values, defined), (other_values, other_defined) = written(first, first_rows), written(second, second_rows)
    differs: Array = ((values != other_values) | (defined != other_defined)).any(axis=1)
    return differs


def _report_race(
    machine: Machine, memory: ByteMemory, kind: Kind, access: Access, earlier_kind: Kind, conflict: Conflict
) -> None:
    earlier, theirs, ours = conflict
    channel = _CONFLICTS[kind].get(earlier_kind, PLAIN)

    def ordered(in_channel: int) -> Array:
        agents = earlier.threads[theirs] + earlier.base
        return machine.clocks.ordered(in_channel, access.threads[ours], agents, earlier.time)

    rule, missing = hazards.RACE, "no barrier lies between them"
    if channel == COPIED_PROXY and not ordered(COPIED).all():
        channel = COPIED
    if channel == COPIED_PROXY:
        rule, missing = hazards.MISSING_PROXY_FENCE, "no fence.proxy.async follows the wait for that copy"
    elif channel in _AWAITED_BY:
        rule, missing = hazards.NOT_AWAITED, _AWAITED_BY[channel]
    elif earlier is access:
        missing = "their values differ"
    elif channel == PROXY and (synchronised := ordered(READ if earlier_kind == "read" else PLAIN)).any():
        if not synchronised.all():  # a race, which the missing fence must not hide
            rest = Conflict(earlier, theirs[~synchronised], ours[~synchronised])
            _report_race(machine, memory, kind, access, earlier_kind, rest)
        theirs, ours = theirs[synchronised], ours[synchronised]
        fence = "fence.proxy.async" + (" for global memory" if memory.space == "global" else "")
        rule, missing = hazards.MISSING_PROXY_FENCE, f"no {fence} lies between them"
    elif ordered(PASSED)[0]:
        missing = "what lies between them is relaxed, or its scope is too narrow"
    thread, other = access.threads[ours], earlier.threads[theirs]
    address = max(access.starts[ours[0]], earlier.starts[theirs[0]])
    later = f"its {_VERBS[kind]} of {memory.name_address(address)}"
    former = _VERBS[earlier_kind] + ("" if channel == LANDED else f" by {machine.name_thread(other[0], earlier.base)}")
    memory.histories[earlier_kind].reports[machine.site, rule.code] += 1
    machine.report_unordered(rule, thread[0], later, former, earlier.site, missing)
