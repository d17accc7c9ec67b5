"""A copy from shared memory to TMEM as `tcgen05.cp` instructions."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules.copies import DESTINATION_OVERLAPS
from layoutalg.hardware.memory import TMEM_COLUMN_ALIGNMENT, VECTOR_BYTES
from layoutalg.ir.operations import Copy
from layoutalg.planning import copy_rules, tensor_core
from layoutalg.planning.lowerings.base import Choice, Setting
from layoutalg.planning.lowerings.descriptors import Covered, DescriptorLowering
from layoutalg.planning.tensor_core.copy import Part, cover

if TYPE_CHECKING:
    from layoutalg.ir.instructions import Instruction


class TmemCopyLowering(DescriptorLowering[Copy, list[Part]]):
    # A copy reads whole rows of 16 bytes and writes whole groups of 4 columns, even where a tile stops short.
    PADDING = MappingProxyType({"shared": VECTOR_BYTES, "tmem": TMEM_COLUMN_ALIGNMENT})

    def check(self, op: Copy, setting: Setting) -> Choice[Covered[list[Part]]]:
        unpaired = list(copy_rules.pairing_problems(op))
        problems = [*unpaired, *copy_rules.operand_problems(op)]
        if unpaired or any(problem.rule is DESTINATION_OVERLAPS for problem in problems):
            return Choice(problems)
        choice = super().check(op.replace(reduce=None), setting)
        return Choice([*problems, *choice.problems], choice.decision)

    def cover(self, op: Copy, setting: Setting, problems: list[Problem]) -> list[Part]:
        return cover(op, problems)

    def instructions(self, op: Copy, cover: list[Part], setting: Setting) -> list[Instruction]:
        return tensor_core.expand_tmem_copy(op, setting.target, setting.cta_group)
