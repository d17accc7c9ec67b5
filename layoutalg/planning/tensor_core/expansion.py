"""Lists the instructions of a cover."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import Any

from layoutalg.algebra.digits import sums
from layoutalg.diagnostics import LayoutError, Problem, Report
from layoutalg.hardware.instr_descriptor import InstrDescriptor
from layoutalg.hardware.matrices import DECOMPRESSIONS, MatrixForm
from layoutalg.hardware.memory import TMEM_LANE_STRIDE as LANE
from layoutalg.hardware.memory import VECTOR_BYTES, WORD_BITS
from layoutalg.hardware.smem_descriptor import SmemDescriptor
from layoutalg.hardware.targets import Target
from layoutalg.ir.instructions import Address, Instruction, SharedMatrix, TmemCopy, TmemMma
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Mma
from layoutalg.planning.tensor_core import copy, mma
from layoutalg.planning.tensor_core.operands import SharedOperand
from layoutalg.planning.tensor_core.shared import Blocks
from layoutalg.tiles import Tile

_Window = tuple[int, int, int]  # a start, the stride of the blocks from there, and a size


def expand_mma(op: Mma, target: Target) -> list[Instruction]:
    """The instructions of an `Mma` that `check_mma` accepts. Each accumulator is finished before the next."""
    problems: list[Problem] = []
    cover = mma.cover(op, target, problems)
    _require(problems)
    assert cover is not None
    matrices = {role: _matrices(operand) for role, operand in cover.shared.items()}
    rows, steps = len(cover.tmem["d"].rows), len(matrices["b"][0])
    return [_mma(op, cover, matrices, *at) for at in product(range(rows), range(len(cover.widths)), range(steps))]


def _mma(op: Mma, cover: mma.Cover, matrices: dict[str, list[list[SharedMatrix]]], i: int, j: int, k: int) -> TmemMma:
    d = cover.tmem["d"]
    places = {"d": d.layout.offset + d.rows[i] + d.columns[j]}
    for role, operand in cover.tmem.items():
        if operand is not d:
            lane = 0 if role.endswith("scale") else places["d"] // LANE
            place = operand.address(operand.rows[j if role == "b_scale" else i], operand.columns[k], lane)
            assert place is not None
            places[role] = place
    options: dict[str, Any] = {f"{role}_major": "MN" for role, part in cover.shared.items() if part.form.mn_major}
    if "metadata" in places:
        selector = places["metadata"] // WORD_BITS % 2
        places["metadata"] -= selector * WORD_BITS
        options |= {"sparse": True, "selector": selector}
    if op.a_scale is not None:
        options |= {f"{role}_id": places[role] % WORD_BITS // 8 for role in ("a_scale", "b_scale")}
        options["scale"] = op.a_scale.dtype
    kind, m = cover.form.kind.name, cover.path.height * op.cta_group
    options |= {"negate_a": op.negate_a, "negate_b": op.negate_b, "saturate": op.saturate}
    descriptor = _instruction_bits(kind, m, cover.widths[j], op.a.dtype, op.b.dtype, op.d.dtype, **options)
    at = {role: _in_tmem(cover.tmem[role].tile, place) for role, place in places.items()}
    a, b = at.get("a") or matrices["a"][i][k], matrices["b"][j][k]
    extras = at.get("metadata"), at.get("a_scale"), at.get("b_scale")
    return TmemMma(kind, at["d"], a, b, descriptor, op.accumulate or k > 0, *extras, cover.form.block, op.cta_group)


def expand_tmem_copy(op: Copy, target: Target, cta_group: int) -> list[Instruction]:
    """The instructions of a copy that `check_tmem_copy` accepts. Every target that has TMEM has all their shapes."""
    problems: list[Problem] = []
    parts = copy.cover(op, problems)
    _require(problems)
    source = op.src.storage
    decompress = DECOMPRESSIONS[source.element.bits] if source.padded else None
    return [
        TmemCopy(
            _in_tmem(op.dst, part.target + target_step),
            _matrix(op.src, part.form, rows, _windows([part.depth])[0]),
            part.shape.name,
            part.shape.multicast,
            decompress,
            cta_group,
        )
        for part in parts
        for rows, target_step in zip(_windows([part.rows]), sums(part.target_repeats), strict=True)
    ]


def _require(problems: list[Problem]) -> None:
    if not (report := Report(problems)):
        raise LayoutError(report)


def _in_tmem(tile: Tile, bit: int) -> Address:
    return Address("tmem", name_of(tile), bit // WORD_BITS)


def _matrices(operand: SharedOperand) -> list[list[SharedMatrix]]:
    depth = _windows(operand.depth)
    return [[_matrix(operand.tile, operand.form, rows, step) for step in depth] for rows in _windows(operand.rows)]


def _windows(axis: list[Blocks]) -> list[_Window]:
    return [(start, stride, size) for base, size, stride, repeats in axis for start in sums(repeats, base)]


def _matrix(tile: Tile, form: MatrixForm, rows: _Window, depth: _Window) -> SharedMatrix:
    start = (tile.storage.layout.offset + rows[0] + depth[0]) * form.bits // 8
    # A K-major matrix that is one block deep never uses its leading offset, and the manual wants a 1 there.
    one_block = not form.mn_major and depth[2] <= form.width
    return SharedMatrix(Address("shared", name_of(tile), start), _matrix_bits(form, rows[1], depth[1], one_block))


@lru_cache(maxsize=256)
def _matrix_bits(form: MatrixForm, row_stride: int, depth_stride: int, one_block: bool) -> int:
    leading, stride = form.offsets(row_stride, depth_stride)
    swizzle = form.swizzle
    return SmemDescriptor(
        0, VECTOR_BYTES if one_block else leading, stride, swizzle.width, swizzle_atom=swizzle.atom
    ).encode()


@lru_cache(maxsize=256)
def _instruction_bits(*arguments: Any, **options: Any) -> int:
    return InstrDescriptor(*arguments, **options).encode()
