"""A copy from shared memory to TMEM as `tcgen05.cp` instructions."""

from __future__ import annotations

from types import MappingProxyType

from layoutalg import ir
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules.copies import DESTINATION_OVERLAPS
from layoutalg.hardware.matrices import DECOMPRESSIONS
from layoutalg.hardware.memory import TMEM_COLUMN_ALIGNMENT, VECTOR_BYTES, WORD_BITS
from layoutalg.hardware.targets import Target
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy
from layoutalg.planning import copy_rules
from layoutalg.planning.lowerings.base import Boxes, Choice, Setting, lowers
from layoutalg.planning.lowerings.descriptors import Covered, DescriptorLowering
from layoutalg.planning.lowerings.matrices import descriptors_of
from layoutalg.planning.lowerings.tmem_copy.cover import Part, cover_copy


def is_tmem_copy(op: Copy) -> bool:
    """Whether `tcgen05.cp` is its route. It writes every lane, so it cannot keep to row bounds."""
    memories = op.src.memory, op.dst.memory
    return op.via is None and op.rows is None and memories == ("shared", "tmem")


@lowers(Copy)
class TmemCopyLowering(DescriptorLowering[Copy, list[Part]]):
    # A copy reads whole rows of 16 bytes and writes whole groups of 4 columns, even where a tile
    # stops short.
    PADDING = MappingProxyType({"shared": VECTOR_BYTES, "tmem": TMEM_COLUMN_ALIGNMENT})

    def takes(self, op: Copy, target: Target) -> bool:
        return is_tmem_copy(op)

    def boxes(self, op: Copy) -> Boxes:
        return Boxes("tcgen05.cp", op.ROLES)

    def check(self, op: Copy, setting: Setting) -> Choice[Covered[list[Part]]]:
        unpaired = list(copy_rules.pairing_problems(op))
        problems = [*unpaired, *copy_rules.operand_problems(op)]
        if unpaired or any(problem.rule is DESTINATION_OVERLAPS for problem in problems):
            return Choice(problems)
        choice = super().check(op.replace(reduce=None), setting)
        return Choice([*problems, *choice.problems], choice.decision)

    def cover(self, op: Copy, setting: Setting, problems: list[Problem]) -> list[Part]:
        return cover_copy(op, problems)

    def instructions(self, op: Copy, cover: list[Part], setting: Setting) -> list[ir.Instruction]:
        source, instructions = op.src.storage, list[ir.Instruction]()
        decompress = DECOMPRESSIONS[source.element.bits] if source.padded else None
        ctas = setting.cta_group
        for shape, form, rows, depth, targets in cover:
            matrices = descriptors_of(op.src, form, (rows,), (depth,))
            for (matrix,), bit in zip(matrices, targets, strict=True):
                cell = ir.Address("tmem", name_of(op.dst), bit // WORD_BITS)
                copy = ir.TmemCopy(cell, matrix, shape.name, shape.multicast, decompress, ctas)
                instructions.append(copy)
        return instructions
