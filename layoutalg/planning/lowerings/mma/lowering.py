"""An `Mma` as `tcgen05.mma` instructions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layoutalg.diagnostics import Problem
from layoutalg.ir.operations import Mma
from layoutalg.planning import kernel_rules, tensor_core
from layoutalg.planning.lowerings.base import Choice, Setting
from layoutalg.planning.lowerings.descriptors import Covered, DescriptorLowering
from layoutalg.planning.tensor_core.mma import Cover, cover

if TYPE_CHECKING:
    from layoutalg.ir.instructions import Instruction


class MmaLowering(DescriptorLowering[Mma, Cover]):
    SAME_LANE = True

    def check(self, op: Mma, setting: Setting) -> Choice[Covered[Cover]]:
        problems, decision = super().check(op, setting)
        return Choice([*kernel_rules.alias_problems(op), *problems], decision)

    def cover(self, op: Mma, setting: Setting, problems: list[Problem]) -> Cover | None:
        return cover(op, setting.target, problems)

    def instructions(self, op: Mma, cover: Cover, setting: Setting) -> list[Instruction]:
        return tensor_core.expand_mma(op, setting.target)
