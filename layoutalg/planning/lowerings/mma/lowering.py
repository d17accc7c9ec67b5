"""An `Mma` as `tcgen05.mma` instructions: one for each window of M, N and K in its cover."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import Any

from layoutalg import hardware, ir
from layoutalg.diagnostics import Problem
from layoutalg.hardware.memory import TMEM_LANE_STRIDE as LANE_STRIDE, WORD_BITS
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Mma
from layoutalg.planning import kernel_rules
from layoutalg.planning.lowerings.base import Boxes, Choice, Setting, lowers
from layoutalg.planning.lowerings.descriptors import Covered, DescriptorLowering
from layoutalg.planning.lowerings.matrices import descriptors_of
from layoutalg.planning.lowerings.mma.cover import MmaCover, cover_mma


@lowers(Mma)
class MmaLowering(DescriptorLowering[Mma, MmaCover]):
    SAME_LANE = True

    def boxes(self, op: Mma) -> Boxes:
        return Boxes("an MMA", op.tiles)

    def check(self, op: Mma, setting: Setting) -> Choice[Covered[MmaCover]]:
        problems, decision = super().check(op, setting)
        return Choice([*kernel_rules.alias_problems(op), *problems], decision)

    def cover(self, op: Mma, setting: Setting, problems: list[Problem]) -> MmaCover | None:
        return cover_mma(op, setting.target, problems)

    def instructions(self, op: Mma, cover: MmaCover, setting: Setting) -> list[ir.Instruction]:
        """K is innermost, so each part of the accumulator is finished before the next."""
        tiles, instructions = op.tiles, list[ir.Instruction]()
        shared = {
            role: descriptors_of(tiles[role], operand.form, operand.rows, operand.depth)
            for role, operand in cover.shared.items()
        }
        kind, block = cover.variant.kind.name, cover.variant.block
        counts = len(cover.tmem["d"].rows), len(cover.widths), len(shared["b"][0])
        for m, n, k in product(*map(range, counts)):
            bits = _tmem_addresses(cover, m, n, k)
            descriptor = _descriptor(op, cover, cover.widths[n], bits)
            if "metadata" in bits:  # its address is an even column, and the selector adds the rest
                bits["metadata"] &= ~WORD_BITS
            tmem = {}
            for role, bit in bits.items():
                tmem[role] = ir.Address("tmem", name_of(tiles[role]), bit // WORD_BITS)
            operands = tmem["d"], tmem.get("a") or shared["a"][m][k], shared["b"][n][k]
            accumulate = k > 0 or op.accumulate  # only the first step of K may overwrite D
            extras = tmem.get("metadata"), tmem.get("a_scale"), tmem.get("b_scale")
            mma = ir.TmemMma(kind, *operands, descriptor, accumulate, *extras, block, op.cta_group)
            instructions.append(mma)
        return instructions


def _tmem_addresses(cover: MmaCover, m: int, n: int, k: int) -> dict[str, int]:
    """By role, the bit at which the instruction for these windows finds each operand in TMEM."""
    d = cover.tmem["d"]
    addresses = {"d": d.layout.offset + d.rows[m] + d.columns[n]}
    for role, operand in cover.tmem.items():
        if operand is not d:
            row = operand.rows[n if role == "b_scale" else m]
            lane = operand.lane_beside(addresses["d"] // LANE_STRIDE)
            address = operand.address(row + operand.columns[k], lane)
            assert address is not None, "check has found a copy in each such lane"
            addresses[role] = address
    return addresses


def _descriptor(op: Mma, cover: MmaCover, width: int, addresses: dict[str, int]) -> int:
    """The instruction descriptor, which also has the low bits of metadata and scale addresses."""
    options: dict[str, Any] = {"negate_a": op.negate_a, "negate_b": op.negate_b}
    options["saturate"] = op.saturate
    for role, operand in cover.shared.items():
        if operand.form.mn_major:
            options[f"{role}_major"] = "MN"
    if op.metadata is not None:
        options |= {"sparse": True, "selector": addresses["metadata"] // WORD_BITS % 2}
    if op.a_scale is not None:
        options["scale"] = op.a_scale.dtype
        for role in ("a_scale", "b_scale"):
            options[f"{role}_id"] = addresses[role] % WORD_BITS // 8  # the byte within its cell
    kind, height = cover.variant.kind.name, cover.path.height * op.cta_group
    return _encoded(kind, height, width, op.a.dtype, op.b.dtype, op.d.dtype, **options)


@lru_cache(maxsize=256)
def _encoded(*arguments: Any, **options: Any) -> int:
    return hardware.InstrDescriptor(*arguments, **options).encode()
