"""What a plan promises to whoever runs it, apart from its results."""

from __future__ import annotations

from layoutalg.hardware.memory import TMEM_COLUMNS, VECTOR_BYTES
from layoutalg.ir.accesses import Threads
from layoutalg.ir.instructions import (
    Barrier,
    Extremum,
    Instruction,
    Reduce,
    Store,
    StoreMatrix,
    TmemAllocate,
    TmemCopy,
    TmemLoadReduce,
    TmemMma,
)
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Operation, ReduceLoad
from layoutalg.ir.plan import Plan
from layoutalg.ir.program import SCRATCH, Program
from layoutalg.tiles import DynamicSlice, Fragment, Tile
from layoutalg.tiles.tile import is_whole


class Mismatch(Exception):
    """A plan does not do what its operation says."""


def variables_of(plan: Plan) -> dict[str, DynamicSlice]:
    spans = (span for op in plan.operations for tile in op.tiles.values() for span in tile.spans)
    return {span.dynamic.name: span.dynamic for span in spans if span.dynamic}


def wholes_of(plan: Plan) -> dict[str, Tile]:
    return {name_of(tile): tile.parent for op in plan.operations for tile in op.tiles.values()}


def check_interface(plan: Plan) -> None:
    """A stored plan may have been edited, so its parts must first be seen to fit its operation."""
    program, tiles = plan.program, wholes_of(plan)
    buffers = {buffer.name: buffer for buffer in program.buffers}
    for name, tile in tiles.items():
        if tile.memory == "registers":
            continue
        buffer = buffers.get(name)
        size = getattr(tile, "columns", None) or getattr(tile, "nbytes")  # noqa: B009
        if buffer is None or buffer.space != tile.memory or not size <= buffer.size < size + VECTOR_BYTES:
            raise Mismatch(f'no buffer fits the tile "{name}"')
        if buffer.alignment != getattr(tile, "alignment", buffer.alignment):
            raise Mismatch(f'the buffer of "{name}" does not have the tile\'s alignment')
    if program.cta_group == 1 and any(tile.cta_split is not None for tile in tiles.values()):
        raise Mismatch("a tile is split between two CTAs, and the program is for one")
    for binding in (*program.inputs, *(binding for step in plan.steps for binding in step.outputs)):
        if not isinstance(held := tiles.get(binding.name), Fragment) or held.registers != len(binding.registers):
            raise Mismatch(f'{len(binding.registers)} registers cannot hold a fragment "{binding.name}"')
    for op, step in zip(plan.operations, plan.steps, strict=True):
        if {binding.name for binding in step.outputs} != {
            tile.name for tile in op.writes if tile.memory == "registers"
        }:
            raise Mismatch("a step does not bind the fragments that its operation writes")
    begins = (0, *(step.stop for step in plan.steps))
    for op, begin, step in zip(plan.operations, begins, plan.steps, strict=False):
        for site, instruction in enumerate(program.instructions[begin : step.stop], begin):
            if not _computes_as(instruction, op):
                raise Mismatch(f"instruction {site} ({instruction.opcode}) does not compute what its operation does")
    if not program.standalone:
        [op], [step] = plan.operations, plan.steps
        needed = {t.name for t in _needing_values(op) if t.memory == "registers" and t.storage.value is None}
        if needed != {binding.name for binding in program.inputs} or program.outputs != step.outputs:
            raise Mismatch("the inputs and outputs are not the operation's fragments")
        if step.stop != len(program.instructions):
            raise Mismatch("there are instructions after the operation's end")
        _check_embedding(program)
    columns = next((step.columns for step in program.instructions if isinstance(step, TmemAllocate)), TMEM_COLUMNS)
    for buffer in program.buffers:
        if buffer.space == "tmem" and (buffer.offset & 0xFFFF) + buffer.size > min(columns, TMEM_COLUMNS):
            raise Mismatch(f'the tile "{buffer.name}" ends past the {columns} columns that are allocated')


def _computes_as(instruction: Instruction, op: Operation) -> bool:
    """Two kinds of reduction agree on many numbers, so the kind is read from the instruction and not left to them."""
    if isinstance(instruction, Extremum | TmemLoadReduce):
        return (
            isinstance(op, ReduceLoad)
            and (instruction.reduce, instruction.dtype) == (op.reduce, op.src.dtype)
            and instruction.propagate_nan == op.propagate_nan
            and getattr(instruction, "absolute", op.absolute) == op.absolute
        )
    if not isinstance(op, Copy) or op.reduce is None:  # narrow elements are stored by clearing and setting bits
        return not isinstance(instruction, Reduce) or instruction.reduce in ("and", "or")
    if isinstance(instruction, Store | StoreMatrix):
        return instruction.address.buffer != op.dst.name
    if not isinstance(instruction, Reduce):
        return True
    element, named = op.dst.storage.element, str(instruction.dtype).removesuffix("x2")
    signless = element.category != "float" and op.reduce not in ("min", "max")
    types = [f"{letter}{element.bits}" for letter in "bsu"] if signless else [element.name]
    return instruction.reduce == op.reduce and named in types


def _check_embedding(program: Program) -> None:
    """The caller commits from the first thread, and may reuse the scratch at once."""
    threads = Threads(program.cta_group, program.variables)
    for when in {step.when for step in program.instructions if isinstance(step, TmemCopy | TmemMma)}:
        if threads.values(when).nonzero()[0].tolist() != [0]:
            raise Mismatch("asynchronous work is not issued by the first thread alone")
    for step in reversed(program.instructions):
        if isinstance(step, Barrier) and step.when == 1:
            break
        if getattr(getattr(step, "address", None), "buffer", None) == SCRATCH:
            raise Mismatch("no barrier follows the last use of the scratch")


def _needing_values(op: Operation) -> list[Tile]:
    return [*op.reads, *(tile for tile in op.writes if not is_whole(tile))]
