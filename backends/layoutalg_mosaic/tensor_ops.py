"""Loads, stores, copies and MMAs in tensor memory, as `nvvm.tcgen05` ops or `llvm.nvvm.tcgen05` intrinsics."""

from __future__ import annotations

from typing import Any

from layoutalg import ir as plan
from layoutalg_mosaic._jax import (
    MMA_COLLECTORS,
    READS_ALL_NVVM,
    Value,
    arith,
    ir,
    llvm,
    nvvm,
    tmem_word_is_scalar,
    vector,
)
from layoutalg_mosaic.operands import Operands, constant, integer, intrinsic

_SOURCE_FORMATS = {
    "b8x16.b4x16_p64": nvvm.Tcgen05CpSrcFormat.B4x16_P64,
    "b8x16.b6x16_p32": nvvm.Tcgen05CpSrcFormat.B6x16_P32,
}
_UNSCALED_KINDS = ("f16", "tf32", "f8f6f4", "i8")  # in the order of the intrinsics' flag
_DISCARD = 0  # the collector buffer is not used


def tensor_op(operands: Operands, instruction: plan.Instruction) -> list[Value] | None:
    """Emits `instruction` and returns its results; or None, if it has neither an op nor an intrinsic."""
    match instruction:
        case plan.TmemLoad(results, address, shape, _, packed, half_offset):
            loaded = nvvm.tcgen05_ld(
                _tmem_data(len(results)),
                nvvm.Tcgen05LdStShape[f"SHAPE_{shape.upper()}"],
                operands.llvm_pointer(address),
                pack=packed,
                offset=None if half_offset is None else constant(half_offset, 64),
            )
            if loaded.type == integer(32):
                return [loaded]
            return [llvm.extractelement(loaded, operands.index(number)) for number in range(len(results))]
        case plan.TmemStore(sources, address, shape, _, packed, half_offset):
            values, kind = [operands.registers[source] for source in sources], _tmem_data(len(sources))
            nvvm.tcgen05_st(
                nvvm.Tcgen05LdStShape[f"SHAPE_{shape.upper()}"],
                operands.llvm_pointer(address),
                values[0] if kind == integer(32) else vector.from_elements(kind, values),
                unpack=packed,
                offset=None if half_offset is None else constant(half_offset, 64),
            )
        case plan.TmemCopy(address, source, shape, multicast, decompress, cta_group) if (
            READS_ALL_NVVM or not decompress
        ):
            nvvm.tcgen05_cp(
                nvvm.Tcgen05CpShape[f"SHAPE_{shape}"],
                operands.llvm_pointer(address),
                operands.value(source),
                group=group_of(cta_group),
                multicast=nvvm.Tcgen05CpMulticast[(multicast or "none").upper().replace("::", "_")],
                src_format=decompress and _SOURCE_FORMATS[decompress],
            )
        case plan.TmemCopy(address, source, shape, multicast, str(decompress), cta_group):
            form = f"{shape}_{multicast.replace('::', '_')}" if multicast else shape
            name = f"tcgen05.cp.{form}.{decompress.removeprefix('b8x16.')}.cg{cta_group}"
            intrinsic(name, [operands.llvm_pointer(address), operands.value(source)])
        case plan.TmemMma():
            _mma(operands, instruction)
        # LLVM has no signed form.
        case plan.TmemLoadReduce(dtype="f32" | "u32"):
            return _load_reduce(operands, instruction)
        case plan.TmemWait(access):
            nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD if access == "ld" else nvvm.Tcgen05WaitKind.STORE)
        case plan.TmemFence(side):
            nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind[side.upper()])
        case _:
            return None
    return []


def _tmem_data(words: int) -> Any:
    return integer(32) if words == 1 and tmem_word_is_scalar() else ir.VectorType.get([words], integer(32))


def group_of(cta_group: int) -> Any:
    return nvvm.CTAGroupKind[f"CTA_{cta_group}"]


def _load_reduce(operands: Operands, load: plan.TmemLoadReduce) -> list[Value]:
    element, count = ir.F32Type.get() if load.dtype == "f32" else integer(32), len(load.results)
    data, address = ir.VectorType.get([count], element), operands.llvm_pointer(load.address)
    offset = None if load.half_offset is None else constant(load.half_offset, 64)
    if READS_ALL_NVVM:
        shape, kind = nvvm.Tcgen05LdStShape[f"SHAPE_{load.shape.upper()}"], nvvm.ReductionKind[load.reduce.upper()]
        loaded, extreme = nvvm.tcgen05_ld_red(
            data, element, shape, kind, address, offset=offset, abs=load.absolute, nan=load.propagate_nan
        )
    else:
        arguments = [address, *([] if offset is None else [offset]), constant(("min", "max").index(load.reduce))]
        if load.dtype == "f32":
            arguments += [constant(load.absolute, 1), constant(load.propagate_nan, 1)]
        name = f"tcgen05.ld.red.{load.shape}.x{load.num}.{element}"
        both = intrinsic(name, arguments, llvm.StructType.get_literal([data, element]))
        loaded, extreme = llvm.extractvalue(data, both, [0]), llvm.extractvalue(element, both, [1])
    values = [*(llvm.extractelement(loaded, operands.index(number)) for number in range(count)), extreme]
    return [arith.bitcast(integer(32), value) for value in values] if load.dtype == "f32" else values


def _mma(operands: Operands, mma: plan.TmemMma) -> None:
    at, a_is_in_tmem = operands.llvm_pointer, isinstance(mma.a, plan.Address)
    accumulate = mma.accumulate
    arguments = [
        at(mma.d),
        at(mma.a) if isinstance(mma.a, plan.Address) else operands.value(mma.a),
        operands.value(mma.b),
        operands.index(mma.descriptor),
        operands.predicate(accumulate) if isinstance(accumulate, plan.Variable) else constant(accumulate, 1),
        *(at(address) for address in (mma.metadata, mma.a_scale, mma.b_scale) if address),
    ]
    if READS_ALL_NVVM:
        emit = getattr(nvvm, f"tcgen05_mma{'_sp' if mma.metadata else ''}{'_block_scale' if mma.scale_block else ''}")
        scaling = {"block_scale": nvvm.Tcgen05MMABlockScale[f"BLOCK{mma.scale_block}"]} if mma.scale_block else {}
        emit(nvvm.Tcgen05MMAKind[mma.kind.upper()], group_of(mma.cta_group), *arguments, **scaling)
        return
    name = f"tcgen05.mma{'.sp' if mma.metadata else ''}.{'tensor' if a_is_in_tmem else 'shared'}"
    flags = [mma.cta_group, *[_DISCARD] * MMA_COLLECTORS]
    if mma.scale_block:
        name += f".{mma.kind}.block_scale.block{mma.scale_block}"
    else:
        flags.insert(0, _UNSCALED_KINDS.index(mma.kind))
    intrinsic(name, [*arguments, *map(constant, flags)])
