"""Tensor memory: its cells, its allocator, and `tcgen05.ld` and `tcgen05.st`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from layoutalg.diagnostics.rules import hazards
from layoutalg.sim.machine.clocks import PLAIN, WARP
from layoutalg.sim.machine.memory import Region
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.tmem_order import ALL_GROUPS, COLUMNS, GROUP_LANES, TmemOrder, Use, places_of
from layoutalg.sim.machine.values import Array, Bits, Origins, is_full, viewed

LANES = 128
CELLS = LANES * COLUMNS
FULL = np.uint32(0xFFFFFFFF)
ALLOCATION_SIZES = (32, 64, 128, 256, 512)
_REGISTERS_PER_NUM = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}


class TmemOperand(NamedTuple):
    """`(lane << 16) | column`, and the buffer that a plan says it lies in."""

    address: int
    region: Region | None = None

    @property
    def lane(self) -> int:
        return self.address >> 16

    @property
    def column(self) -> int:
        return self.address & 0xFFFF


class Transfer(NamedTuple):
    """The form of a `tcgen05.ld` or `tcgen05.st`."""

    shape: str
    num: int
    packed: bool = False
    half_offset: int | None = None


@functools.lru_cache(maxsize=256)
def _pattern(transfer: Transfer) -> tuple[Array, int]:
    """The cell of each (thread, register), or of each half of it if packed; and a bit for each column touched."""
    t, r = np.indices((WARP, transfer.num * _REGISTERS_PER_NUM[transfer.shape]))
    lane, column = {
        "32x32b": (t, r),
        "16x64b": (t // 4 + 8 * (t % 2), 2 * r + t // 2 % 2),
        "16x128b": (t // 4 + 8 * (r % 2), 4 * (r // 2) + t % 4),
        "16x256b": (t // 4 + 8 * (r // 2 % 2), 8 * (r // 4) + 2 * (t % 4) + r % 2),
        "16x32bx2": (t % 16, r),
    }[transfer.shape]
    if transfer.packed:
        lane, column = lane.repeat(2, axis=1), (2 * column[..., None] + np.arange(2)).reshape(WARP, -1)
    column = column + (transfer.half_offset or 0) * (t[:, :1] // 16)
    return lane * COLUMNS + column, sum(1 << at for at in set(column.ravel().tolist()))


class Tmem:
    """The tensor memory of each CTA of a cluster. A cell is numbered `(cta * 128 + lane) * 512 + column`."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.cells = np.zeros(machine.ctas * CELLS, np.uint32)
        self.defined = np.zeros(machine.ctas * CELLS, np.uint32)
        self.order = TmemOrder(machine)
        self.usable = [0] * machine.ctas  # a bit for each allocated column
        self._allocations: list[dict[int, tuple[int, int, int]]] = [{} for _ in range(machine.ctas)]
        self._last_size = [COLUMNS] * machine.ctas
        self._relinquished = [False] * machine.ctas
        self._last_allocation: dict[int, tuple[int, int]] = {}  # for each CTA, the thread and the time
        # What one CTA of a pair has done for both, and its peer has yet to ask for: (verb, column, columns, site).
        self._owed: list[list[tuple[str, int, int, int]]] = [[] for _ in range(machine.ctas)]
        self._cta_group: int | None = None
        self._undefined_stores: list[tuple[Array, Origins]] = []

    def name_cell(self, cell: int) -> str:
        cta, within = divmod(int(cell), CELLS)
        return f"TMEM lane {within // COLUMNS}, column {within % COLUMNS}" + (
            f" in CTA {cta}" if self.machine.ctas > 1 else ""
        )

    def ctas_of(self, thread: int, cta_group: int) -> tuple[int, ...]:
        """The CTAs for which an instruction of `thread` acts."""
        machine = self.machine
        if cta_group not in (1, 2) or machine.ctas % cta_group:
            message = f"cta_group {cta_group} does not fit a cluster of {machine.ctas} CTAs"
            raise machine.error(hazards.ILLEGAL_INSTRUCTION, thread, message)
        if self._cta_group not in (None, cta_group):
            raise machine.error(hazards.ILLEGAL_INSTRUCTION, thread, "a kernel may use only one cta_group")
        self._cta_group = cta_group
        cta = thread // machine.cta_threads
        return (cta,) if cta_group == 1 else (cta & ~1, cta | 1)

    def claim(
        self,
        use: Use,
        thread: int,
        cta: int,
        operand: TmemOperand,
        groups: Iterable[int],
        columns: int,
        shape: Hashable = None,
    ) -> None:
        """Checks the bounds and the ordering of an access. `columns` has a bit for each, counted from the operand's."""
        region, columns = operand.region, columns << operand.column
        allowed, owner = self.usable[cta], "the allocated TMEM"
        if region is not None and not columns & ~allowed:
            allowed = (1 << region.size) - 1 << region.start
            owner = f"{region.name}, which has columns {region.start} to {region.start + region.size - 1}"
        if outside := columns & ~allowed:
            message = (
                f"column {outside.bit_length() - 1}, reached from address {operand.address:#x}, is outside {owner}"
            )
            raise self.machine.error(hazards.OUT_OF_BOUNDS, thread, message)
        self.order.touch(use, thread, cta, places_of(groups, columns), shape)

    def get(self, thread: int, cells: Array) -> Bits:
        values, defined = self.cells.take(cells), self.defined.take(cells)
        if is_full(defined):
            return Bits(values)
        return Bits(values, defined, self._origins(thread, int(cells.flat[(defined != FULL).argmax()])))

    def put(self, cells: Array, data: Bits) -> None:
        self.cells[cells] = data.values
        self.defined[cells] = FULL if data.defined is None else data.defined
        if data.defined is not None:
            self._undefined_stores = [(cells, data.origins), *self._undefined_stores[:7]]

    def _origins(self, thread: int, cell: int) -> Origins:
        for cells, origins in self._undefined_stores:
            if origins and (cells == cell).any():
                return origins
        return ((self.machine.site, f"which read {self.name_cell(cell)}, where nothing had defined them"),)

    def registers_of(self, thread: int, transfer: Transfer) -> int:
        """How many registers each thread moves."""
        shape, num, _, half_offset = transfer
        registers = num * _REGISTERS_PER_NUM.get(shape, 0)
        if not 1 <= registers <= 128 or num & (num - 1):
            raise self.machine.error(hazards.ILLEGAL_INSTRUCTION, thread, f"there is no shape {shape}.x{num}")
        if (half_offset is None) == (shape == "16x32bx2") or not 0 <= (half_offset or 0) < COLUMNS:
            message = f"{shape} cannot have the half offset {half_offset}; 16x32bx2 alone has one, from 0 to 511"
            raise self.machine.error(hazards.ILLEGAL_INSTRUCTION, thread, message)
        return registers

    def load(
        self,
        threads: Array,
        addresses: Array,
        region: Region | None,
        transfer: Transfer,
        deliver: Callable[[Bits], None],
    ) -> None:
        """`deliver` gets a row of registers for each thread, once the load has landed."""
        cells, first = self._cells("ld", threads, addresses, region, transfer), int(threads[0])

        def run() -> None:
            loaded = self.get(first, cells)
            deliver(loaded.moved(lambda array: array.astype(np.uint16).view(np.uint32)) if transfer.packed else loaded)

        self.machine.issue("ld", first, run)

    def store(self, threads: Array, addresses: Array, region: Region | None, transfer: Transfer, words: Bits) -> None:
        machine, first = self.machine, int(threads[0])
        cells = self._cells("st", threads, addresses, region, transfer)
        if transfer.packed:
            halves = viewed(words, np.uint16)
            origins = (*halves.origins, (machine.site, "whose unpack::16b leaves bits 16 to 31 of each cell undefined"))
            words = Bits(halves.values.astype(np.uint32), halves.mask.astype(np.uint32), origins)
        if transfer.half_offset is not None and machine.hazards:
            self._check_halves_agree(threads, cells, words)
        if not machine.strict:
            machine.land("ld", first)
        machine.issue("st", first, lambda: self.put(cells, words))

    def _check_halves_agree(self, threads: Array, cells: Array, words: Bits) -> None:
        if cells[GROUP_LANES, 0] > cells[0, -1]:
            return
        _, firsts, inverse = np.unique(cells.ravel(), return_index=True, return_inverse=True)
        values = (words.values & words.mask).ravel()
        if (differs := values != values[firsts[inverse]]).any():
            at = int(differs.argmax())
            message = f"the two halves of its warp store different values to {self.name_cell(cells.flat[at])}"
            raise self.machine.error(hazards.RACE, threads[at // cells.shape[1]], message)

    def _cells(
        self, use: Literal["ld", "st"], threads: Array, addresses: Array, region: Region | None, transfer: Transfer
    ) -> Array:
        machine = self.machine
        firsts = machine.whole_warps(threads)
        pattern, columns = _pattern(transfer)
        machine.forms.add(f"tcgen05.{use}.{transfer.shape}" + transfer.packed * f".{'un' * (use == 'st')}pack::16b")
        starts = []
        for first, address in zip(firsts, machine.common_to_warps(threads, addresses, "the address"), strict=True):
            operand, cta = TmemOperand(address, region), first // machine.cta_threads
            lanes = WARP if transfer.shape == "32x32b" else GROUP_LANES
            lane = self._lane_of(first, operand, lanes)
            self.claim(use, first, cta, operand, range(lane // GROUP_LANES, (lane + lanes) // GROUP_LANES), columns)
            starts.append(cta * CELLS + lane * COLUMNS + operand.column)
        cells: Array = (np.array(starts)[:, None, None] + pattern).reshape(len(threads), -1)
        return cells

    def _lane_of(self, thread: int, operand: TmemOperand, lanes: int) -> int:
        machine, lane = self.machine, operand.lane
        quarter = thread % machine.cta_threads % LANES
        if lane < WARP and not machine.strict:  # JAX gives all four warps the address of the first quarter
            lane += quarter
        if lane - lane % WARP != quarter:
            message = f"address {operand.address:#x} is in lane {lane}; its warp has lanes {quarter} to {quarter + 31}"
            raise machine.error(hazards.WRONG_QUARTER, thread, message)
        if lane % lanes:
            message = f"address {operand.address:#x} is in lane {operand.lane}, which is not a multiple of {lanes}"
            raise machine.error(hazards.MISALIGNED, thread, message)
        return lane

    def allocate(self, thread: int, columns: int, cta_group: int) -> int | None:
        """The address of a new allocation, or None while there is no room."""
        machine, ctas = self.machine, self.ctas_of(thread, cta_group)
        own = thread // machine.cta_threads
        if columns not in ALLOCATION_SIZES:
            message = f"an allocation has 32, 64, 128, 256 or 512 columns, not {columns}"
            raise machine.error(hazards.BAD_ALLOCATION, thread, message)
        if self._relinquished[own]:
            raise machine.error(hazards.BAD_ALLOCATION, thread, "the CTA has relinquished its permit to allocate")
        if cta_group == 2 and machine.strict and machine.hazards and not self._knows_of(thread, own ^ 1):
            raise machine.error(
                hazards.RACE, thread, "its peer may not have started: no barrier of the cluster is before"
            )
        self._last_allocation[own] = thread, machine.clocks.now
        if self._owed[own]:
            return self._follow_peer(thread, "allocate", None, columns)
        if columns > self._last_size[own] and machine.strict:  # JAX allocates in the order in which tiles are listed
            message = f"it allocates {columns} columns after an allocation of only {self._last_size[own]}"
            raise machine.error(hazards.BAD_ALLOCATION, thread, message)
        # A strict run allocates from the top, so that code which takes the address for 0 is found out.
        starts, span = range(0, COLUMNS, columns)[:: -1 if machine.strict else 1], (1 << columns) - 1
        start = next((start for start in starts if not self.usable[own] & span << start), None)
        if start is None:
            return None
        for cta in ctas:
            self.usable[cta] |= span << start
            self._allocations[cta][start] = columns, thread, machine.site
            self._last_size[cta] = columns
            if cta != own:
                self._owed[cta].append(("allocate", start, columns, machine.site))
        machine.forms.add(f"tcgen05.alloc.cta_group::{cta_group}")
        return start

    def _knows_of(self, thread: int, cta: int) -> bool:
        clocks, size = self.machine.clocks, self.machine.cta_threads
        return bool(clocks.horizon(PLAIN, clocks.view[[thread]], slice(cta * size, (cta + 1) * size)).any())

    def relinquish(self, thread: int, cta_group: int) -> None:
        machine, own = self.machine, thread // self.machine.cta_threads
        self.ctas_of(thread, cta_group)
        allocator, time = self._last_allocation.get(own, (thread, 0))
        if machine.hazards and not machine.clocks.ordered(
            PLAIN, np.array([thread]), np.array([allocator + machine.clocks.base]), time
        ):
            message = (
                f"it is not ordered after the allocation by {machine.name_thread(allocator)}, which it would forbid"
            )
            raise machine.error(hazards.RACE, thread, message)
        self._relinquished[own] = True

    def free(self, thread: int, address: int, columns: int, cta_group: int) -> None:
        machine, ctas = self.machine, self.ctas_of(thread, cta_group)
        own, span = thread // machine.cta_threads, (1 << min(max(columns, 0), COLUMNS)) - 1 << address % COLUMNS
        for cta in ctas:
            self.order.touch("dealloc", thread, cta, places_of(ALL_GROUPS, span))
        if self._owed[own]:
            self._follow_peer(thread, "free", address, columns)
            return
        if address not in self._allocations[own] or self._allocations[own][address][0] != columns:
            message = f"there is no allocation of {columns} columns at address {address:#x} to free"
            raise machine.error(hazards.BAD_ALLOCATION, thread, message)
        machine.land_all()
        for cta in ctas:
            del self._allocations[cta][address]
            self.usable[cta] &= ~span
            self.defined.reshape(-1, LANES, COLUMNS)[cta, :, address : address + columns] = 0
            if cta != own:
                self._owed[cta].append(("free", address, columns, machine.site))

    def _follow_peer(self, thread: int, verb: str, address: int | None, columns: int) -> int:
        peer_verb, start, peer_columns, _ = self._owed[thread // self.machine.cta_threads].pop(0)
        if (verb, columns) != (peer_verb, peer_columns) or address not in (None, start):
            message = f"it would {verb} {columns} columns where its peer would {peer_verb} {peer_columns} at {start:#x}"
            raise self.machine.error(hazards.BAD_ALLOCATION, thread, message)
        return start

    def check_freed(self) -> None:
        machine = self.machine
        for cta in range(machine.ctas):
            for start, (columns, thread, machine.site) in self._allocations[cta].items():
                message = f"the {columns} columns that it allocates at address {start:#x} are never freed"
                raise machine.error(hazards.TMEM_NOT_FREED, thread, message)
            for verb, start, columns, machine.site in self._owed[cta]:
                message = f"CTA {cta} never joins it to {verb} the {columns} columns at address {start:#x}"
                raise machine.error(hazards.BAD_ALLOCATION, (cta ^ 1) * machine.cta_threads, message)
