"""Each instruction of a plan, as run by some of its threads: all of them in step, or one warp."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from layoutalg.diagnostics.rules.hazards import ILLEGAL_INSTRUCTION
from layoutalg.ir import instructions as ir
from layoutalg.sim.machine import memory, mma, reductions, tmem_copy, warps
from layoutalg.sim.machine.barriers import Gate
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.tmem import Transfer
from layoutalg.sim.machine.values import Array, Bits, join, mix, selected, split, viewed
from layoutalg.sim.plan.threads import WARPGROUP, Threads

Wait = Callable[[], str | None]  # says what its threads still wait for, or lets them go on
StepT = TypeVar("StepT", bound=Callable[[Threads, Any], Wait | None])
STEPS: dict[type[ir.Instruction], Callable[[Threads, Any], Wait | None]] = {}


def _runs(kind: type[ir.Instruction]) -> Callable[[StepT], StepT]:
    def register(step: StepT) -> StepT:
        STEPS[kind] = step
        return step

    return register


@_runs(ir.Constant)
def _constant(run: Threads, op: ir.Constant) -> None:
    run.write(op.result, Bits(np.full(len(run.active), op.value & 0xFFFFFFFF, np.uint32)))


@_runs(ir.Permute)
def _permute(run: Threads, op: ir.Permute) -> None:
    key = op.selector, op.when
    picker = run.pickers.get(key) or run.pickers.setdefault(key, warps.BytePicker(run.index(op.selector)))
    run.write(op.result, picker(run.read(op.low), run.read(op.high)))


@_runs(ir.Select)
def _select(run: Threads, op: ir.Select) -> None:
    condition = run.index(op.condition)
    run.write(op.result, selected(condition, run.read(op.if_true), run.read(op.if_false)))


@_runs(ir.Insert)
def _insert(run: Threads, op: ir.Insert) -> None:
    from_bit, to_bit = run.index(op.from_bit), run.index(op.to_bit)
    if op.width < 1 or int(np.maximum(from_bit, to_bit).max()) + op.width > 32:
        raise run.malformed(
            f"a field of {op.width} bits, from bit {from_bit.max()} to bit {to_bit.max()}, does not fit"
        )
    field = (1 << op.width) - 1
    kept = ~(field << to_bit)

    def insert(base: Array, source: Array) -> Array:
        merged: Array = (base & kept) | (source >> from_bit & field) << to_bit
        return merged.astype(np.uint32)

    run.write(op.result, mix(insert, run.read(op.base), run.read(op.source)))


def _extremum_of(run: Threads, operands: Sequence[Bits], op: ir.Extremum | ir.TmemLoadReduce) -> Bits:
    absolute = isinstance(op, ir.TmemLoadReduce) and op.absolute
    types = ("f32",) if absolute or op.propagate_nan else ("f32", "s32", "u32")
    if op.reduce not in ("min", "max") or op.dtype not in types:
        raise run.malformed(f"there is no such {op.reduce}.{op.dtype}")
    return reductions.row_extreme(operands, op.reduce, op.dtype, absolute, op.propagate_nan)


@_runs(ir.Extremum)
def _extremum(run: Threads, op: ir.Extremum) -> None:
    run.write(op.result, _extremum_of(run, (run.read(op.left), run.read(op.right)), op))


@_runs(ir.Shuffle)
def _shuffle(run: Threads, op: ir.Shuffle) -> None:
    run.machine.whole_warps(run.active)
    run.machine.forms.add("shfl.idx")
    sources = (np.arange(len(run.active)) & -WARP) | (run.index(op.lane) & WARP - 1)
    run.write(op.result, run.read(op.source).moved(lambda array: array[sources]))


@_runs(ir.MoveMatrix)
def _move_matrix(run: Threads, op: ir.MoveMatrix) -> None:
    run.write(op.result, warps.move_matrix(run.machine, run.active, run.read(op.source)))


def _check_size(run: Threads, registers: Sequence[int], size: int) -> None:
    if size not in (1, 2, 4, 8, 16) or len(registers) != (size + 3) // 4:
        raise run.malformed(f"an access of {size} bytes cannot have {len(registers)} registers")


def _bytes_of(run: Threads, registers: Sequence[int], size: int) -> Bits:
    _check_size(run, registers, size)
    data = viewed(run.read_all(registers), np.uint8)
    return data if size >= 4 else data.moved(lambda array: array[:, :size].copy())


@_runs(ir.Load)
def _load(run: Threads, op: ir.Load) -> None:
    _check_size(run, op.results, op.size)
    (source,), starts = run.locate(op.address, op.size, ("shared", "global"))
    data = viewed(memory.load(run.machine, source, run.active, starts, op.size), f"u{min(op.size, 4)}")
    if op.size < 4:
        defined = None if data.defined is None else ~(~data.defined).astype(np.uint32)
        data = Bits(data.values.astype(np.uint32), defined, data.origins)
    run.write_all(op.results, data)


@_runs(ir.Store)
def _store(run: Threads, op: ir.Store) -> None:
    data = _bytes_of(run, op.sources, op.size)
    targets, starts = run.locate(op.address, op.size, ("shared", "global", "multimem"))
    if op.address.space == "multimem":
        if op.size < 4:
            raise run.machine.error(ILLEGAL_INSTRUCTION, run.active[0], f"multimem.st cannot store {op.size} bytes")
        run.machine.forms.add("multimem.st")
    for target in targets:
        memory.store(run.machine, target, run.active, starts, data)


@_runs(ir.Reduce)
def _reduce(run: Threads, op: ir.Reduce) -> None:
    data = _bytes_of(run, op.sources, op.size)
    targets, starts = run.locate(op.address, op.size, ("shared", "global", "multimem"))
    if op.reduce not in ("add", "min", "max", *reductions.BITWISE):
        raise run.malformed(f"there is no reduction {op.reduce!r}")
    reductions.check_reduction(run.machine, run.active[0], op.address.space, op.reduce, op.dtype, op.size)
    for target in targets:
        reductions.reduce(run.machine, target, run.active, starts, data, op.reduce, op.dtype)


@_runs(ir.LoadMatrix)
def _load_matrix(run: Threads, op: ir.LoadMatrix) -> None:
    if str(op.form) == "m8n16.b8":
        raise run.malformed("a plan has no ldmatrix that decompresses")
    lanes = warps.address_lanes(run.machine, run.active, "ldmatrix", op.form, len(op.results))
    (source,), starts = run.locate(op.address, warps.ROW_BYTES, ("shared",), lanes)
    rows = memory.load(run.machine, source, run.active[lanes], starts, warps.ROW_BYTES)
    run.write_all(op.results, warps.rows_to_registers(rows, op.form, len(op.results)))


@_runs(ir.StoreMatrix)
def _store_matrix(run: Threads, op: ir.StoreMatrix) -> None:
    lanes = warps.address_lanes(run.machine, run.active, "stmatrix", op.form, len(op.sources))
    (target,), starts = run.locate(op.address, warps.ROW_BYTES, ("shared",), lanes)
    rows = warps.registers_to_rows(run.read_all(op.sources), op.form)
    memory.store(run.machine, target, run.active[lanes], starts, rows)


def _checked(run: Threads, transfer: Transfer, registers: Sequence[int]) -> Transfer:
    wanted = run.tmem.registers_of(int(run.active[0]), transfer)
    if len(registers) != wanted:
        raise run.malformed(f"{transfer.shape}.x{transfer.num} moves {wanted} registers, not {len(registers)}")
    return transfer


@_runs(ir.TmemLoad)
def _tmem_load(run: Threads, op: ir.TmemLoad) -> None:
    transfer = _checked(run, Transfer(op.shape, op.num, op.packed, op.half_offset), op.results)
    run.tmem.load(run.active, *run.tmem_addresses(op.address), transfer, run.write_later(op.results))


@_runs(ir.TmemLoadReduce)
def _tmem_load_reduce(run: Threads, op: ir.TmemLoadReduce) -> None:
    transfer = _checked(run, Transfer(op.shape, op.num, False, op.half_offset), op.results)
    run.machine.require("tcgen05.ld.red", run.active[0])
    if op.shape not in ("32x32b", "16x32bx2") or op.num < 2:
        raise run.machine.error(ILLEGAL_INSTRUCTION, run.active[0], f"there is no ld.red.{op.shape}.x{op.num}")
    run.machine.forms.add("tcgen05.ld.red")
    write = run.write_later((*op.results, op.result))

    def deliver(words: Bits) -> None:
        columns = split(words)
        write(join([*columns, _extremum_of(run, columns, op)]))

    run.tmem.load(run.active, *run.tmem_addresses(op.address), transfer, deliver)


@_runs(ir.TmemStore)
def _tmem_store(run: Threads, op: ir.TmemStore) -> None:
    transfer = _checked(run, Transfer(op.shape, op.num, op.packed, op.half_offset), op.sources)
    run.tmem.store(run.active, *run.tmem_addresses(op.address), transfer, run.read_all(op.sources))


@_runs(ir.TmemCopy)
def _tmem_copy(run: Threads, op: ir.TmemCopy) -> None:
    for row, thread in enumerate(run.active.tolist()):
        target, source = run.tmem_operand(op.address, row), run.shared_operand(op.source, row)
        tmem_copy.copy(
            run.tmem, run.cluster.shared, thread, target, source, op.shape, op.multicast, op.decompress, op.cta_group
        )


@_runs(ir.TmemMma)
def _mma(run: Threads, op: ir.TmemMma) -> None:
    for row, thread in enumerate(run.active.tolist()):
        a = run.shared_operand(op.a, row) if isinstance(op.a, ir.SharedMatrix) else run.tmem_operand(op.a, row)
        metadata, a_scale, b_scale = (
            None if address is None else run.tmem_operand(address, row)
            for address in (op.metadata, op.a_scale, op.b_scale)
        )
        d, b = run.tmem_operand(op.d, row), run.shared_operand(op.b, row)
        issued = mma.Mma(
            op.kind, d, a, b, op.descriptor, op.accumulate, op.cta_group, metadata, a_scale, b_scale, op.scale_block
        )
        mma.multiply(run.tmem, run.cluster.shared, thread, issued)


@_runs(ir.TmemAllocate)
def _allocate(run: Threads, op: ir.TmemAllocate) -> Wait:
    run.machine.require("tcgen05", run.active[0])
    firsts = run.machine.whole_warps(run.active)
    slots = run.machine.common_to_warps(run.active, run.locate(op.slot, 4, ("shared",))[1], "the slot's address")
    waiting = list(zip(firsts, slots, strict=True))

    def wait() -> str | None:
        waiting[:] = [warp for warp in waiting if not run.cluster.allocate(*warp, op.columns, op.cta_group)]
        return f"{op.columns} free columns of TMEM" if waiting else None

    return wait


@_runs(ir.TmemRelinquish)
def _relinquish(run: Threads, op: ir.TmemRelinquish) -> None:
    for first in run.machine.whole_warps(run.active):
        run.tmem.relinquish(first, op.cta_group)


@_runs(ir.TmemLocate)
def _locate(run: Threads, op: ir.TmemLocate) -> None:
    (source,), starts = run.locate(op.slot, 4, ("shared",))
    address = memory.load(run.machine, source, run.active, starts, 4)
    run.machine.require_defined(address, run.active, "the address of the TMEM allocation")
    run.buffers.allocation[run.active] = address.values.view(np.uint32)[:, 0]


@_runs(ir.TmemFree)
def _free(run: Threads, op: ir.TmemFree) -> None:
    firsts = run.machine.whole_warps(run.active)
    addresses = run.machine.common_to_warps(run.active, run.allocation(), "the address")
    for first, address in zip(firsts, addresses, strict=True):
        run.tmem.free(first, address, op.columns, op.cta_group)


@_runs(ir.TmemWait)
def _tmem_wait(run: Threads, op: ir.TmemWait) -> None:
    if op.access not in ("ld", "st"):
        raise run.malformed(f"there is no tcgen05.wait::{op.access}")
    run.tmem.order.wait(run.active, op.access)


@_runs(ir.TmemFence)
def _tmem_fence(run: Threads, op: ir.TmemFence) -> None:
    if op.side == "before_thread_sync":
        run.tmem.order.fence_before(run.active)
    elif op.side == "after_thread_sync":
        run.tmem.order.fence_after(run.active)
    else:
        raise run.malformed(f"there is no tcgen05.fence::{op.side}")


@_runs(ir.ProxyFence)
def _proxy_fence(run: Threads, op: ir.ProxyFence) -> None:
    run.machine.clocks.proxy_fence(run.active)


def _grouped(threads: Array, keys: Array) -> Iterator[tuple[int, Array]]:
    distinct = sorted(set(keys.tolist()))
    return ((key, threads if len(distinct) == 1 else threads[keys == key]) for key in distinct)


@_runs(ir.Barrier)
def _barrier(run: Threads, op: ir.Barrier) -> Wait:
    if op.scope not in ("warpgroup", "cluster"):
        raise run.malformed(f"there is no barrier of scope {op.scope!r}")
    machine = run.machine
    machine.whole_warps(run.active)
    size = WARPGROUP * (machine.ctas if op.scope == "cluster" else 1)
    waiting: list[tuple[Gate, Array]] = [
        (run.cluster.barriers.arrive((op.scope, key), f"the {op.scope}'s barrier", threads, size), threads)
        for key, threads in _grouped(run.active, run.active // size)
    ]

    def wait() -> str | None:
        for gate, _ in waiting:
            if not gate.is_open:
                return str(gate)
        for gate, threads in waiting:
            gate.let_through(machine, threads)
        return None

    return wait


def _mbarriers(run: Threads, address: ir.Address) -> Iterator[tuple[int, Array]]:
    return _grouped(run.active, run.locate(address, 8, ("shared",))[1])


@_runs(ir.MbarrierInit)
def _mbarrier_init(run: Threads, op: ir.MbarrierInit) -> None:
    for address, threads in _mbarriers(run, op.address):
        run.cluster.barriers.initialise(threads, address, op.arrivals)


@_runs(ir.Commit)
def _commit(run: Threads, op: ir.Commit) -> None:
    stride = run.cluster.shared.stride
    for address, threads in _mbarriers(run, op.address):
        for thread in threads.tolist():
            addresses = [cta * stride + address % stride for cta in run.tmem.ctas_of(thread, op.cta_group)]
            tmem_copy.commit(run.tmem, run.cluster.barriers, thread, addresses, op.cta_group)


@_runs(ir.MbarrierWait)
def _mbarrier_wait(run: Threads, op: ir.MbarrierWait) -> Wait:
    if op.parity not in (0, 1):
        raise run.malformed(f"a parity is 0 or 1, not {op.parity}")
    barriers = run.cluster.barriers
    waiting = [(barriers.find(threads, address), threads) for address, threads in _mbarriers(run, op.address)]

    def wait() -> str | None:
        waiting[:] = [each for each in waiting if not barriers.try_wait(*each, op.parity)]
        return f"phase {waiting[0][0].phase} of {waiting[0][0].current}" if waiting else None

    return wait
