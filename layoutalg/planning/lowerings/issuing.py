"""Changes to the instructions that one thread issues. It is loaded on first use, so that `check` starts quickly."""

from __future__ import annotations

from typing import Any

import attrs

from layoutalg.ir.index import binary, issuer
from layoutalg.ir.instructions import Instruction, with_offsets
from layoutalg.planning import movement
from layoutalg.tiles import DynamicSlice


def by_one_thread(instructions: list[Instruction], cta_group: int) -> list[Instruction]:
    when = issuer(cta_group)
    return [attrs.evolve(instruction, when=when) for instruction in instructions]


def without_offsets(instructions: list[Instruction]) -> tuple[list[Instruction], list[int]]:
    """The instructions with the offset of every address left out, and those offsets in order."""
    offsets: list[Any] = []
    return [with_offsets(instruction, offsets.append) for instruction in instructions], offsets


def at_any_start(instructions: list[Instruction], moving: DynamicSlice, offsets: list[list[int]]) -> list[Instruction]:
    """Adds to each address how far `moving` moves it, given `offsets[start][address]`."""
    by_address = zip(*offsets, strict=True)
    terms = iter([movement.of_start(moving, [offset - each[0] for offset in each]) for each in by_address])
    return [with_offsets(one, lambda offset: binary("+", offset, next(terms))) for one in instructions]
