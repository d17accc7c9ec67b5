"""Each instruction of a plan, as run by some of its threads: all of them in step, or one warp."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from layoutalg.ir import instructions as ir
from layoutalg.sim.machine import memory, mma, reductions, tma, tmem_copy, warps
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.scheduler import Wait
from layoutalg.sim.machine.scopes import Semantics
from layoutalg.sim.machine.tmem import TmemAccess
from layoutalg.sim.machine.values import Array, Bits, mix, selected, viewed
from layoutalg.sim.plan.threads import LockstepGroup

Step: TypeAlias = Callable[[LockstepGroup, Any], Iterable[Wait] | None]
STEPS: dict[type[ir.Instruction], Step] = {}


class PlanFrontEnd:
    """Runs instructions for the scheduler. `groups` is one group of all threads, or one for each warp."""

    def __init__(self, instructions: Sequence[ir.Instruction], groups: Sequence[LockstepGroup]) -> None:
        self._instructions, self._groups = instructions, groups

    def execute(self, site: int, threads: Array) -> list[Wait] | None:
        op, run = self._instructions[site], self._groups[threads.item(0) // WARP]
        if (step := STEPS.get(type(op))) is None:
            raise run.malformed(f"{op!r} is not an instruction")
        if not run.activate(op.when):
            run.skip(ir.results_of(op))
        elif (waits := step(run, op)) is not None:
            return [_all_of(list(waits), threads, run.active[0])]
        return None

    def partners(self, site: int, threads: Array) -> None:
        """A plan has no branches, so its warps never diverge."""


def _all_of(waits: list[Wait], threads: Array, waiter: int) -> Wait:
    """A group stays together, so all its `threads` are held while any of them waits."""

    def poll() -> str | None:
        polled = [(wait, wait.poll()) for wait in waits]
        waits[:] = [wait for wait, awaited in polled if awaited]
        return next((awaited for _, awaited in polled if awaited), None)

    return Wait(threads, poll, waiter=waiter)


def _runs(kind: type[ir.Instruction]) -> Callable[[Step], Step]:
    return lambda step: STEPS.setdefault(kind, step)


@_runs(ir.Constant)
def _constant(run: LockstepGroup, op: ir.Constant) -> None:
    run.write(op.result, Bits(np.full(len(run.active), op.value & 0xFFFFFFFF, np.uint32)))


@_runs(ir.Permute)
def _permute(run: LockstepGroup, op: ir.Permute) -> None:
    key = op.selector, op.when
    picker = run.pickers.get(key) or run.pickers.setdefault(key, warps.BytePicker(run.index(op.selector)))
    run.write(op.result, picker(run.read(op.low), run.read(op.high)))


@_runs(ir.Select)
def _select(run: LockstepGroup, op: ir.Select) -> None:
    condition = run.index(op.condition)
    run.write(op.result, selected(condition, run.read(op.if_true), run.read(op.if_false)))


@_runs(ir.Insert)
def _insert(run: LockstepGroup, op: ir.Insert) -> None:
    from_bit, to_bit = run.index(op.from_bit), run.index(op.to_bit)
    if op.width < 1 or int(np.maximum(from_bit, to_bit).max()) + op.width > 32:
        bits = f"from bit {from_bit.max()} to bit {to_bit.max()}"
        raise run.malformed(f"a field of {op.width} bits, {bits}, does not fit")
    field = (1 << op.width) - 1
    kept = ~(field << to_bit)

    def insert(base: Array, source: Array) -> Array:
        merged: Array = (base & kept) | (source >> from_bit & field) << to_bit
        return merged.astype(np.uint32)

    run.write(op.result, mix(insert, run.read(op.base), run.read(op.source)))


def _reduction(run: LockstepGroup, op: ir.Extremum | ir.TmemLoadReduce) -> reductions.RegisterReduction:
    absolute = isinstance(op, ir.TmemLoadReduce) and op.absolute
    types = ("f32",) if absolute or op.propagate_nan else ("f32", "s32", "u32")
    if op.reduce not in ("min", "max") or op.dtype not in types:
        raise run.malformed(f"there is no such {op.reduce}.{op.dtype}")
    return reductions.RegisterReduction(op.reduce, op.dtype, absolute, op.propagate_nan)


@_runs(ir.Extremum)
def _extremum(run: LockstepGroup, op: ir.Extremum) -> None:
    run.write(op.result, _reduction(run, op).of((run.read(op.left), run.read(op.right))))


@_runs(ir.Shuffle)
def _shuffle(run: LockstepGroup, op: ir.Shuffle) -> None:
    run.write(op.result, warps.shuffle_whole_warps(run.machine, run.active, run.read(op.source), run.index(op.lane)))


@_runs(ir.MoveMatrix)
def _move_matrix(run: LockstepGroup, op: ir.MoveMatrix) -> None:
    run.write(op.result, warps.move_matrix(run.machine, run.active, run.read(op.source)))


def _check_size(run: LockstepGroup, registers: Sequence[int], size: int) -> None:
    if size not in (1, 2, 4, 8, 16) or len(registers) != (size + 3) // 4:
        raise run.malformed(f"an access of {size} bytes cannot have {len(registers)} registers")


def _bytes_of(run: LockstepGroup, registers: Sequence[int], size: int) -> Bits:
    _check_size(run, registers, size)
    data = viewed(run.read_all(registers), np.uint8)
    return data if size >= 4 else data.moved(lambda array: array[:, :size].copy())


@_runs(ir.Load)
def _load(run: LockstepGroup, op: ir.Load) -> None:
    _check_size(run, op.results, op.size)
    (source,), starts = run.locate(op.address, op.size, ("shared", "global"))
    data = viewed(memory.load(run.machine, source, run.active, starts, op.size), f"u{min(op.size, 4)}")
    if op.size < 4:
        defined = None if data.defined is None else ~(~data.defined).astype(np.uint32)
        data = Bits(data.values.astype(np.uint32), defined, data.origins)
    run.write_all(op.results, data)


@_runs(ir.Store)
def _store(run: LockstepGroup, op: ir.Store) -> None:
    data = _bytes_of(run, op.sources, op.size)
    targets, starts = run.locate(op.address, op.size, ("shared", "global", "multimem"))
    if op.address.space == "multimem":
        memory.check_multimem_store(run.machine, run.active[0], op.size)
    for target in targets:
        memory.store(run.machine, target, run.active, starts, data)


@_runs(ir.Reduce)
def _reduce(run: LockstepGroup, op: ir.Reduce) -> None:
    data = _bytes_of(run, op.sources, op.size)
    targets, starts = run.locate(op.address, op.size, ("shared", "global", "multimem"))
    if op.reduce not in ("add", "min", "max", *reductions.BITWISE):
        raise run.malformed(f"there is no reduction {op.reduce!r}")
    reductions.check_reduction(run.machine, run.active[0], op.address.space, op.reduce, op.dtype, op.size)
    for target in targets:
        reductions.reduce(run.machine, target, run.active, starts, data, op.reduce, op.dtype)


@_runs(ir.LoadMatrix)
def _load_matrix(run: LockstepGroup, op: ir.LoadMatrix) -> None:
    if str(op.form) == "m8n16.b8":
        raise run.malformed("a plan has no ldmatrix that decompresses")
    lanes = warps.address_lanes(run.machine, run.active, "ldmatrix", op.form, len(op.results))
    (source,), starts = run.locate(op.address, warps.ROW_BYTES, ("shared",), lanes)
    rows = memory.load(run.machine, source, run.active[lanes], starts, warps.ROW_BYTES)
    run.write_all(op.results, warps.rows_to_registers(rows, op.form, len(op.results)))


@_runs(ir.StoreMatrix)
def _store_matrix(run: LockstepGroup, op: ir.StoreMatrix) -> None:
    lanes = warps.address_lanes(run.machine, run.active, "stmatrix", op.form, len(op.sources))
    (target,), starts = run.locate(op.address, warps.ROW_BYTES, ("shared",), lanes)
    rows = warps.registers_to_rows(run.read_all(op.sources), op.form)
    memory.store(run.machine, target, run.active[lanes], starts, rows)


def _checked(run: LockstepGroup, access: TmemAccess, registers: Sequence[int]) -> TmemAccess:
    wanted = run.tmem.registers_of(int(run.active[0]), access)
    if len(registers) != wanted:
        raise run.malformed(f"{access.shape}.x{access.num} moves {wanted} registers, not {len(registers)}")
    return access


@_runs(ir.TmemLoad)
def _tmem_load(run: LockstepGroup, op: ir.TmemLoad) -> None:
    access = _checked(run, TmemAccess(op.shape, op.num, op.packed, op.half_offset), op.results)
    run.tmem.load(run.active, *run.tmem_addresses(op.address), access, run.write_later(op.results))


@_runs(ir.TmemLoadReduce)
def _tmem_load_reduce(run: LockstepGroup, op: ir.TmemLoadReduce) -> None:
    access = _checked(run, TmemAccess(op.shape, op.num, False, op.half_offset, _reduction(run, op)), op.results)
    run.tmem.load(run.active, *run.tmem_addresses(op.address), access, run.write_later((*op.results, op.result)))


@_runs(ir.TmemStore)
def _tmem_store(run: LockstepGroup, op: ir.TmemStore) -> None:
    access = _checked(run, TmemAccess(op.shape, op.num, op.packed, op.half_offset), op.sources)
    run.tmem.store(run.active, *run.tmem_addresses(op.address), access, run.read_all(op.sources))


@_runs(ir.TmemCopy)
def _tmem_copy(run: LockstepGroup, op: ir.TmemCopy) -> None:
    form = tmem_copy.CopyForm(op.shape, op.multicast, op.decompress, op.cta_group)
    for row, thread in enumerate(run.active.tolist()):
        tmem_copy.copy(run.cluster, thread, run.tmem_operand(op.address, row), run.shared_operand(op.source, row), form)


@_runs(ir.TmemMma)
def _mma(run: LockstepGroup, op: ir.TmemMma) -> None:
    for row, thread in enumerate(run.active.tolist()):
        a = run.shared_operand(op.a, row) if isinstance(op.a, ir.SharedMatrix) else run.tmem_operand(op.a, row)
        metadata, a_scale, b_scale = (
            None if address is None else run.tmem_operand(address, row)
            for address in (op.metadata, op.a_scale, op.b_scale)
        )
        d, b = run.tmem_operand(op.d, row), run.shared_operand(op.b, row)
        adds = op.accumulate if isinstance(op.accumulate, bool) else bool(run.index(op.accumulate)[row])
        issued = mma.Mma(
            op.kind, d, a, b, op.descriptor, adds, op.cta_group, metadata, a_scale, b_scale, op.scale_block
        )
        mma.multiply(run.cluster, thread, issued)


def _shared(run: LockstepGroup, address: ir.Address, size: int) -> Array:
    return run.locate(address, size, ("shared",))[1]


@_runs(ir.TmemAllocate)
def _allocate(run: LockstepGroup, op: ir.TmemAllocate) -> Iterable[Wait]:
    allocator = run.cluster.allocator_for(run.active[0])
    return allocator.allocate(run.active, _shared(run, op.slot, 4), np.full(len(run.active), op.columns), op.cta_group)


@_runs(ir.TmemRelinquish)
def _relinquish(run: LockstepGroup, op: ir.TmemRelinquish) -> None:
    run.cluster.allocator_for(run.active[0]).relinquish(run.active, op.cta_group)


@_runs(ir.TmemLocate)
def _locate(run: LockstepGroup, op: ir.TmemLocate) -> None:
    address = memory.load(run.machine, run.cluster.shared, run.active, _shared(run, op.slot, 4), 4)
    run.machine.require_defined(address, run.active, "the address of the TMEM allocation")
    run.buffers.allocation[run.active] = address.values.view(np.uint32)[:, 0]


@_runs(ir.TmemFree)
def _free(run: LockstepGroup, op: ir.TmemFree) -> None:
    columns = np.full(len(run.active), op.columns)
    run.cluster.allocator_for(run.active[0]).free(run.active, run.allocation(), columns, op.cta_group)


@_runs(ir.TmemWait)
def _tmem_wait(run: LockstepGroup, op: ir.TmemWait) -> None:
    if op.access not in ("ld", "st"):
        raise run.malformed(f"there is no tcgen05.wait::{op.access}")
    run.tmem.order.wait(run.active, op.access)


@_runs(ir.TmemFence)
def _tmem_fence(run: LockstepGroup, op: ir.TmemFence) -> None:
    if op.side == "before_thread_sync":
        run.tmem.order.fence_before(run.active)
    elif op.side == "after_thread_sync":
        run.tmem.order.fence_after(run.active)
    else:
        raise run.malformed(f"there is no tcgen05.fence::{op.side}")


@_runs(ir.ProxyFence)
def _proxy_fence(run: LockstepGroup, op: ir.ProxyFence) -> None:
    run.machine.clocks.proxy_fence(run.active, global_=op.all_spaces)


@_runs(ir.Barrier)
def _barrier(run: LockstepGroup, op: ir.Barrier) -> Iterable[Wait]:
    if op.scope not in ("warpgroup", "cluster"):
        raise run.malformed(f"there is no barrier of scope {op.scope!r}")
    return run.cluster.barriers.sync_all(run.active, op.scope)


@_runs(ir.MbarrierInit)
def _mbarrier_init(run: LockstepGroup, op: ir.MbarrierInit) -> None:
    run.cluster.mbarriers.initialise(run.active, _shared(run, op.address, 8), np.full(len(run.active), op.arrivals))


@_runs(ir.Commit)
def _commit(run: LockstepGroup, op: ir.Commit) -> None:
    ranks = 0b11 if op.cta_group == 2 else None  # both CTAs of a pair hear of it
    for thread, address in zip(run.active.tolist(), _shared(run, op.address, 8).tolist(), strict=True):
        tmem_copy.commit(run.cluster, thread, address, op.cta_group, ranks)


@_runs(ir.MbarrierWait)
def _mbarrier_wait(run: LockstepGroup, op: ir.MbarrierWait) -> Iterable[Wait]:
    if op.parity not in (0, 1):
        raise run.malformed(f"a parity is 0 or 1, not {op.parity}")
    return run.cluster.mbarriers.wait(run.active, _shared(run, op.address, 8), np.full(len(run.active), op.parity))


@_runs(ir.MbarrierExpect)
def _mbarrier_expect(run: LockstepGroup, op: ir.MbarrierExpect) -> None:
    ones, releasing = np.ones_like(run.active), Semantics.of("release", "cta")
    run.cluster.mbarriers.arrive(run.active, _shared(run, op.address, 8), ones, releasing, ones * op.size)


def _loads(run: LockstepGroup, op: ir.TmaLoad, size: int) -> Iterator[tuple[int, int, int, tma.Signal]]:
    """For each issuing thread: its row, its number, its destination, and where it counts its bytes."""
    to_leader = isinstance(op, ir.TensorLoad) and op.leader
    barriers = _shared(run, op.barrier, 8).tolist()
    for row, (thread, start) in enumerate(zip(run.active.tolist(), run.shared_runs(op.address, size), strict=True)):
        barrier = barriers[row] % run.cluster.shared.stride if to_leader else barriers[row]
        yield row, thread, start, tma.Signal(barrier, 0b11 if op.multicast else None, 2 if to_leader else 1)


@_runs(ir.TensorLoad)
def _tensor_load(run: LockstepGroup, op: ir.TensorLoad) -> None:
    tensor, corners, size = run.box(op.source)
    for row, thread, start, signal in _loads(run, op, size):
        tma.load_tensor(run.cluster, thread, tensor, corners[row], start, signal)


@_runs(ir.TensorStore)
def _tensor_store(run: LockstepGroup, op: ir.TensorStore) -> None:
    tensor, corners, size = run.box(op.destination)
    for thread, corner, start in zip(run.active.tolist(), corners, run.shared_runs(op.address, size), strict=True):
        tma.store_tensor(run.cluster, thread, tensor, corner, start, op.reduce)


@_runs(ir.BulkLoad)
def _bulk_load(run: LockstepGroup, op: ir.BulkLoad) -> None:
    sources = run.global_runs(op.source, op.size)
    for row, thread, start, signal in _loads(run, op, op.size):
        tma.load_bytes(run.cluster, thread, sources[row], start, signal)


@_runs(ir.BulkStore)
def _bulk_store(run: LockstepGroup, op: ir.BulkStore) -> None:
    reduction = tma.Reduction(op.reduce, str(op.dtype)) if op.reduce else None
    targets, starts = run.global_runs(op.destination, op.size), run.shared_runs(op.address, op.size)
    for thread, target, start in zip(run.active.tolist(), targets, starts, strict=True):
        tma.store_bytes(run.cluster, thread, target, start, reduction)


@_runs(ir.BulkCommit)
def _bulk_commit(run: LockstepGroup, op: ir.BulkCommit) -> None:
    run.cluster.bulk_groups.commit(run.active)


@_runs(ir.BulkWait)
def _bulk_wait(run: LockstepGroup, op: ir.BulkWait) -> None:
    run.cluster.bulk_groups.wait(run.active, op.pending, op.read)
