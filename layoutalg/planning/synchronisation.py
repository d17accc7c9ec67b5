"""Waits, fences and barriers, placed only where an access depends on an earlier one.

Every access is stamped with its time. A barrier stays open to the end: when a later access turns out to need a
fence or a wait before it, or a wider scope, the last barrier takes that on, and no second one is spent.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from layoutalg.hardware.memory import (
    LANES,
    THREADS,
    TMEM_COLUMNS,
    TMEM_HALF_QUARTER,
    TMEM_LANE_STRIDE,
    TMEM_LANES,
    VECTOR_BYTES,
    WORD_BITS,
)
from layoutalg.hardware.transfers import tmem_transfer
from layoutalg.ir import instructions as ir
from layoutalg.ir.accesses import Access, Threads
from layoutalg.ir.index import CTA, THREAD, Index, binary
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Mma, Operation
from layoutalg.ir.program import CONTROL, Buffer
from layoutalg.tiles import Tile, tables
from layoutalg.tiles.tile import is_whole

_SEVERAL = -1
_MBARRIER, _SLOT = ir.Address("shared", CONTROL, 0), ir.Address("shared", CONTROL, 8)
_FIRST_WARP = binary("<", THREAD, LANES)
_SHAPE_FIELDS = 0x1F7E0000  # M and N, in an instruction descriptor
Kind = Literal["ld", "st"]


def issuer(cta_group: int) -> Index:
    """The one thread that issues `tcgen05.mma`, `.cp` and `.commit`."""
    return binary("==", THREAD if cta_group == 1 else binary("+", THREAD, CTA), 0)


@attrs.define
class _Barrier:
    time: int
    waited: dict[Kind, int]  # when each kind of TMEM access had last been waited for
    waits: list[Kind] = attrs.Factory(list)
    proxy: bool = False
    fenced: bool = False
    cluster: bool = False
    locates: bool = False

    def instructions(self) -> Iterator[ir.Instruction]:
        yield from map(ir.TmemWait, self.waits)
        yield from [ir.ProxyFence()] * self.proxy
        yield from [ir.TmemFence("before_thread_sync")] * self.fenced
        yield ir.Barrier("cluster" if self.cluster else "warpgroup")
        yield from [ir.TmemFence("after_thread_sync")] * self.fenced
        yield from [ir.TmemLocate(_SLOT)] * self.locates


class _Stamps:
    """When each byte of a buffer was last touched in one way, and by which thread."""

    def __init__(self, size: int) -> None:
        self.time, self.thread = np.zeros(size, np.int32), np.zeros(size, np.int16)

    def reserve(self, size: int) -> None:
        """Makes room for more bytes. The last is never given out, so it holds what was done to the whole buffer."""
        if size >= len(self.time):
            self.time = np.pad(self.time, (0, size + 1), "edge")
            self.thread = np.pad(self.thread, (0, size + 1), "edge")

    def latest(self, places: Any, threads: Any) -> int:
        """The last time that another thread touched `places`."""
        others = (self.thread[places] != threads) | (threads == _SEVERAL)
        return int((self.time[places] * others).max(initial=0))

    def stamp(self, places: Any, threads: Any, time: int, settled: int) -> None:
        shared = (self.time[places] > settled) & (self.thread[places] != threads)
        self.time[places], self.thread[places] = time, threads
        shared |= self.thread[places] != threads
        if shared.any():
            self.thread[places if isinstance(places, slice) else places[shared]] = _SEVERAL


class Synchroniser:
    """Takes operations' instructions in order, and gives them back with all that must stand between them."""

    def __init__(self, buffers: Sequence[Buffer], cta_group: int, variables: tuple[str, ...], columns: int) -> None:
        """With `columns`, TMEM is also allocated and freed."""
        self._buffers = {buffer.name: buffer for buffer in buffers}
        self._cta_group, self._columns = cta_group, columns
        self._threads = Threads(cta_group, variables)
        self._items: list[ir.Instruction | _Barrier | None] = []  # None ends an operation
        self._barrier = _Barrier(0, {})
        self._last_cluster_barrier = self._proxy_fenced = 0
        self._stamps: dict[tuple[str, bool], _Stamps] = {}
        self._vectors: dict[str, dict[int, int]] = {}  # of each global buffer, numbered as they are first touched
        self._engine_reads: dict[str, NDArray[np.int32]] = {}

        def grid() -> NDArray[np.int32]:
            return np.zeros((TMEM_LANES // TMEM_HALF_QUARTER, TMEM_COLUMNS), np.int32)

        self._tmem = {kind: grid() for kind in ("ld", "st", "engine read", "copied", "accumulated")}
        self._chain = grid()  # which run of MMAs accumulates in each cell
        self._chains: dict[Hashable, int] = {}
        self._waited: dict[Kind, int] = {"ld": 0, "st": 0}
        self._published: dict[Kind, int] = {"ld": 0, "st": 0}
        self._issued = self._completed = self._ordered = self._phases = 0
        self._unlocated = 0
        self._deferred: list[Callable[[], None]] = []
        if columns:
            if cta_group == 2:  # a CTA may allocate for the pair only once it knows that its peer has started
                self._barrier_after(0, cluster=True)
            self._emit(ir.TmemAllocate(_SLOT, columns, cta_group, when=_FIRST_WARP))
            self._emit(ir.TmemRelinquish(cta_group, when=_FIRST_WARP))
            self._unlocated = self._now - 1

    @property
    def _now(self) -> int:
        return len(self._items) + 1

    def _emit(self, item: ir.Instruction) -> None:
        self._items.append(item)

    def add_movement(self, op: Operation, instructions: Sequence[ir.Instruction]) -> None:
        """The writes of one operation never collide with each other, so they are stamped only when it ends."""
        moving = {tile.name for tile in op.tiles.values() if any(span.dynamic for span in tile.spans)}
        self._deferred = []
        for instruction in instructions:
            if isinstance(instruction, ir.Barrier):
                self._new_barrier()
                continue
            if isinstance(instruction, ir.TmemWait):
                self._waited[instruction.access] = self._now
            elif isinstance(instruction, ir.TmemLoad | ir.TmemLoadReduce | ir.TmemStore):
                self._before_tmem(instruction, instruction.address.buffer in moving)
            elif isinstance(instruction, Access):
                self._before_access(instruction, instruction.address.buffer in moving)
            self._emit(instruction)
        for stamp in self._deferred:
            stamp()
        self._items.append(None)

    def _before_access(self, access: Access, moving: bool) -> None:
        name, writing = access.address.buffer, not isinstance(access, ir.Load | ir.LoadMatrix)
        shared = access.address.space == "shared"
        across = self._cta_group == 2 and not shared
        offsets, size = self._threads.offsets(access)
        givers = np.flatnonzero(offsets[: None if across else THREADS] >= 0)
        places: Any = slice(None)
        threads: Any = _SEVERAL
        if not moving:
            starts = offsets[givers] if shared else self._renumbered(access.address, offsets[givers])
            places = (starts[:, None] + np.arange(size)).reshape(-1)
            threads = _SEVERAL if isinstance(access, ir.LoadMatrix | ir.StoreMatrix) else givers.repeat(size)
        if writing and name in self._engine_reads:
            self._complete(int(self._engine_reads[name][places].max(initial=0)))
        self._make_stamps(name, writing)
        rivals = [self._stamps[key] for key in ((name, True), (name, not writing)) if key in self._stamps]
        latest = max((stamps.latest(places, threads) for stamps in rivals), default=0)
        if latest > (self._last_cluster_barrier if across else self._barrier.time):
            self._barrier_after(latest, cluster=across)
        stamps, time = self._stamps[name, writing], self._now

        def stamp() -> None:
            settled = self._last_cluster_barrier if across else self._barrier.time
            stamps.stamp(places, threads, time, settled)

        self._record(stamp, writing)

    def _renumbered(self, address: ir.Address, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Offsets as if a global buffer had only the vectors touched so far, so that its size costs nothing."""
        if isinstance(address, ir.FarAddress):
            offsets = offsets + sum(int(self._threads.values(jump.count)[0]) * jump.stride for jump in address.jumps)
        numbers = self._vectors.setdefault(address.buffer, {})
        vectors, within = np.divmod(offsets, VECTOR_BYTES)  # an access is aligned, so it lies in one vector
        found = [numbers.setdefault(vector, len(numbers)) for vector in vectors.tolist()]
        return np.array(found, np.int64) * VECTOR_BYTES + within

    def _make_stamps(self, name: str, writing: bool) -> None:
        buffer = self._buffers[name]
        size = buffer.size if buffer.space == "shared" else VECTOR_BYTES * len(self._vectors.get(name, ()))
        if (name, writing) not in self._stamps:
            self._stamps[name, writing] = _Stamps(size + 1)
        for key in self._stamps.keys() & {(name, True), (name, False)}:
            self._stamps[key].reserve(size)

    def _before_tmem(self, access: ir.TmemLoad | ir.TmemLoadReduce | ir.TmemStore, moving: bool) -> None:
        self._locate()
        cells = self._cells_of_buffer(access.address.buffer) if moving else self._cells_of_access(access)
        storing = isinstance(access, ir.TmemStore)
        engine = ("copied", "accumulated", "engine read")[: 2 + storing]
        self._complete(max(self._latest(kind, cells) for kind in engine), then_use_tmem=True)
        kinds: tuple[Kind, ...] = ("st", "ld") if storing else ("st",)
        for kind in kinds:
            if self._latest(kind, cells) > self._waited[kind]:
                self._waited[kind] = self._now
                self._emit(ir.TmemWait(kind))
        time = self._now

        def stamp() -> None:
            self._tmem["st" if storing else "ld"][cells] = time

        self._record(stamp, storing)

    def _record(self, stamp: Callable[[], None], writing: bool) -> None:
        if writing:
            self._deferred.append(stamp)
        else:
            stamp()

    def add_tensor_core(self, op: Operation, instructions: Sequence[ir.Instruction]) -> None:
        """MMAs and copies into TMEM: asynchronous, issued by one thread, and reading through another proxy."""
        self._locate()
        [target] = op.writes
        written = self._cells_of_tile(target)
        if not isinstance(op, Mma):  # a copy writes whole groups of four columns
            written = written.reshape(len(written), -1, 4).any(axis=2).repeat(4, axis=1)
        inputs = [tile for role, tile in op.tiles.items() if role not in ("d", "dst")]
        read = np.logical_or.reduce([written & False, *(self._cells_of_tile(t) for t in inputs if t.memory == "tmem")])
        shared = [(name_of(tile), self._bytes_of_tile(tile)) for tile in inputs if tile.memory == "shared"]

        # The hardware orders only MMAs of one shape on one accumulator, and a copy before the MMA that reads it.
        accumulators = frozenset(
            (i.d, i.kind, i.descriptor & _SHAPE_FIELDS) for i in instructions if isinstance(i, ir.TmemMma)
        )
        steady = accumulators and not any(span.dynamic for span in target.spans)
        chain = self._chains.setdefault(accumulators, len(self._chains) + 1) if steady else -1
        unordered = read | (written & ((self._chain != chain) | (chain < 0)))
        earlier = (
            self._latest("accumulated", unordered),
            *(self._latest(kind, written) for kind in ("copied", "engine read")),
        )
        self._complete(max(earlier), then_use_tmem=True)

        pair = self._cta_group == 2
        stores = [
            self._stamps[name, True].time[places].max() for name, places in shared if (name, True) in self._stamps
        ]
        self._publish(self._latest("ld", written), self._latest("st", written | read))
        if max(stores, default=0) > self._proxy_fenced:
            barrier = self._barrier_after(int(max(stores)), cluster=pair)
            barrier.proxy, self._proxy_fenced = True, barrier.time

        self._items += instructions
        self._issued = time = self._now - 1
        self._tmem["accumulated" if isinstance(op, Mma) else "copied"][written] = time
        self._tmem["engine read"][read], self._chain[written] = time, chain
        for name, places in shared:
            self._engine_reads.setdefault(name, np.zeros(self._buffers[name].size, np.int32))[places] = time
        self._items.append(None)

    def finish(self) -> tuple[list[ir.Instruction], list[int]]:
        """All instructions, and the index at which each operation's end."""
        if self._columns:
            self._complete(self._issued, then_use_tmem=True)
            self._publish(int(self._tmem["ld"].max()), int(self._tmem["st"].max()))
            if self._cta_group == 2:
                self._barrier_after(self._completed, cluster=True)
            self._emit(ir.TmemFree(self._columns, self._cta_group, when=_FIRST_WARP))
        instructions: list[ir.Instruction] = [ir.MbarrierInit(_MBARRIER, when=issuer(1))] * bool(self._phases)
        stops = []
        for item in self._items:
            if item is None:
                stops.append(len(instructions))
            else:
                instructions += item.instructions() if isinstance(item, _Barrier) else [item]
        return instructions, stops

    def _new_barrier(self) -> None:
        self._barrier = _Barrier(self._now, dict(self._waited))
        self._items.append(self._barrier)

    def _barrier_after(self, time: int, cluster: bool) -> _Barrier:
        if self._barrier.time <= time:
            self._new_barrier()
        if cluster:
            self._barrier.cluster, self._last_cluster_barrier = True, self._barrier.time
        return self._barrier

    def _locate(self) -> None:
        """All threads must see the allocation's address, and the mbarrier, before the first use of TMEM."""
        if self._unlocated:
            self._barrier_after(self._unlocated, cluster=self._cta_group == 2).locates = True
            self._unlocated = 0

    def _publish(self, load: int, store: int) -> None:
        """Orders the warps' TMEM accesses of these times before what one thread issues next."""
        accesses: dict[Kind, int] = {"ld": load, "st": store}
        pending = {kind: time for kind, time in accesses.items() if time > self._published[kind]}
        if pending:
            barrier = self._barrier_after(max(pending.values()), cluster=self._cta_group == 2)
            barrier.fenced = True
            for kind, time in pending.items():
                if barrier.waited[kind] < time:
                    barrier.waits.append(kind)
                    barrier.waited[kind] = barrier.time
                    self._waited[kind] = max(self._waited[kind], barrier.time)
                self._published[kind] = barrier.waited[kind]

    def _complete(self, time: int, then_use_tmem: bool = False) -> None:
        """Waits for the asynchronous work that was issued at `time`."""
        if time > self._completed:
            if self._phases:
                # A thread that has not yet seen the last phase end would miss it if the next one ended too.
                self._barrier_after(self._completed, cluster=self._cta_group == 2)
            self._emit(ir.Commit(_MBARRIER, self._cta_group, when=issuer(self._cta_group)))
            self._completed = self._now
            self._emit(ir.MbarrierWait(_MBARRIER, self._phases % 2))
            self._phases += 1
        if then_use_tmem and time > self._ordered:
            self._ordered = self._completed
            self._emit(ir.TmemFence("after_thread_sync"))

    def _latest(self, kind: str, cells: NDArray[np.bool_]) -> int:
        return int(self._tmem[kind][cells].max(initial=0))

    def _cells(self, buffer: str, addresses: NDArray[np.int64]) -> NDArray[np.bool_]:
        lanes, columns = np.divmod(addresses + self._buffers[buffer].offset, 1 << 16)
        cells = np.zeros(self._chain.shape, bool)
        cells[lanes // TMEM_HALF_QUARTER, columns] = True
        return cells

    def _cells_of_buffer(self, name: str) -> NDArray[np.bool_]:
        buffer = self._buffers[name]
        cells = np.zeros(self._chain.shape, bool)
        cells[:, buffer.offset & 0xFFFF :][:, : buffer.size] = True
        return cells

    def _cells_of_access(self, access: ir.TmemLoad | ir.TmemLoadReduce | ir.TmemStore) -> NDArray[np.bool_]:
        starts = self._threads.values(access.address.offset)[self._threads.values(access.when) != 0][::LANES]
        layout = tmem_transfer(access.shape, access.num, getattr(access, "packed", False), access.half_offset)
        return self._cells(access.address.buffer, np.add.outer(starts, layout.grid()))

    def _cells_of_tile(self, tile: Tile) -> NDArray[np.bool_]:
        if _inexact(tile):
            return self._cells_of_buffer(name_of(tile))
        lanes, bits = np.divmod(tables.packed_values(tile), TMEM_LANE_STRIDE)
        return self._cells(name_of(tile), lanes << 16 | bits // WORD_BITS)

    def _bytes_of_tile(self, tile: Tile) -> Any:
        if _inexact(tile) or is_whole(tile):
            return slice(None)
        return np.add.outer(tables.bit_addresses(tile) // 8, np.arange(max(tile.storage.element.bits // 8, 1)))


def _inexact(tile: Tile) -> bool:
    """Whether instructions may touch more than the view: it moves at run time, or padding may be copied with it."""
    padded = tile.storage.cta_split is None and tile.storage.layout.shape[: len(tile.shape)] != tile.storage.shape
    return padded or any(span.dynamic for span in tile.spans)
