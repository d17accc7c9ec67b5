"""What a plan promises to whoever runs it, apart from its results.

`ir.validation` says whether a plan's buffers and fragments are those of its operations. The checks here add what a
run on the simulator would not show, or would show only by luck.
"""

from __future__ import annotations

from layoutalg.hardware.memory import TMEM_COLUMNS, VECTOR_BYTES
from layoutalg.ir import instructions as ir
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Operation, ReduceLoad
from layoutalg.ir.plan import Plan
from layoutalg.ir.program import MBARRIER, SCRATCH, Program
from layoutalg.ir.validation import validate_signature
from layoutalg.tiles import DynamicSlice, Fragment, Tile, TmemTile
from layoutalg.verify.accesses import TENSOR_CORE, Mismatch as Mismatch, addresses_of, thread_values, with_steps
from layoutalg.verify.bulk_copies import check_completion


def variables_of(plan: Plan) -> dict[str, DynamicSlice]:
    spans = (span for op in plan.operations for tile in op.tiles.values() for span in tile.spans)
    return {span.dynamic.name: span.dynamic for span in spans if span.dynamic}


def parents_of(plan: Plan) -> dict[str, Tile]:
    """The whole tile behind each name that the operations use."""
    return {name_of(tile): tile.parent for op in plan.operations for tile in op.tiles.values()}


def check_interface(plan: Plan) -> None:
    """A stored plan may have been edited, so its parts must first be seen to fit its operations."""
    validate_signature(plan)
    _check_sizes(plan)
    check_completion(plan.program)
    for step, site, instruction in with_steps(plan):
        if not _computes_as(instruction, plan.operations[step], plan.program):
            raise Mismatch(f"instruction {site} ({instruction.opcode}) does not compute what its operation does")
    if not plan.program.standalone:
        if [step.stop for step in plan.steps] != [len(plan.instructions)]:
            raise Mismatch("there are instructions after the operation's end")
        _check_embedding(plan.program)


def _check_sizes(plan: Plan) -> None:
    """Each fragment has its number of registers, and each TMEM tile its columns, inside the allocation."""
    program, tiles = plan.program, parents_of(plan)
    for binding in (*program.inputs, *(binding for step in plan.steps for binding in step.outputs)):
        if not isinstance(held := tiles.get(binding.name), Fragment) or held.registers != len(binding.registers):
            raise Mismatch(f'{len(binding.registers)} registers cannot hold a fragment "{binding.name}"')
    allocated = next((each.columns for each in plan.instructions if isinstance(each, ir.TmemAllocate)), TMEM_COLUMNS)
    for buffer in program.buffers:
        if isinstance(tile := tiles.get(buffer.name), TmemTile):
            if not tile.columns <= buffer.size < tile.columns + VECTOR_BYTES:
                raise Mismatch(f'no buffer fits the tile "{buffer.name}"')
            if (buffer.offset & 0xFFFF) + buffer.size > allocated:
                raise Mismatch(f'the tile "{buffer.name}" ends past the {allocated} columns that are allocated')


def _computes_as(instruction: ir.Instruction, op: Operation, program: Program) -> bool:
    """Two kinds of reduction agree on many numbers, so the kind is read from the instruction and not left to them."""
    if isinstance(instruction, ir.Extremum | ir.TmemLoadReduce):
        return (
            isinstance(op, ReduceLoad)
            and (instruction.reduce, instruction.dtype) == (op.reduce, op.src.dtype)
            and instruction.propagate_nan == op.propagate_nan
            and (isinstance(instruction, ir.Extremum) or instruction.absolute == op.absolute)
        )
    if isinstance(instruction, ir.TmaLoad | ir.TmaStore):
        return isinstance(op, Copy) and op.via == "tma" and _moves_as(instruction, op, program)
    if not isinstance(op, Copy) or op.reduce is None:  # narrow elements are stored by clearing and setting bits
        return not isinstance(instruction, ir.Reduce) or instruction.reduce in ("and", "or")
    if isinstance(instruction, ir.Store | ir.StoreMatrix):
        return instruction.address.buffer != op.dst.name
    if not isinstance(instruction, ir.Reduce):
        return True
    return instruction.reduce == op.reduce and instruction.dtype.removesuffix("x2") in _types_for(op)


def _moves_as(instruction: ir.TmaLoad | ir.TmaStore, op: Copy, program: Program) -> bool:
    if isinstance(instruction, ir.TmaLoad):  # its caller waits, and orders the two CTAs, by what the operation says
        to_leader = isinstance(instruction, ir.TensorLoad) and instruction.leader
        return (instruction.multicast, to_leader) == (op.multicast, op.leader)
    if isinstance(instruction, ir.BulkStore):
        dtype = instruction.dtype
    else:
        dtype = program.tensor_maps[instruction.destination.map].map.dtype
    return instruction.reduce == op.reduce and (op.reduce is None or dtype in _types_for(op))


def _types_for(op: Copy) -> list[str]:
    """The PTX types that do a copy's reduction."""
    element = op.dst.storage.element
    signless = element.category != "float" and op.reduce not in ("min", "max")
    return [f"{letter}{element.bits}" for letter in "bsu"] if signless else [element.name]


def _check_embedding(program: Program) -> None:
    """A bare operation is committed by the first thread, once, and its caller may reuse the scratch at once.

    The commit is the plan's last instruction if the plan has its caller's mbarrier. Otherwise it is the caller's.
    """
    names, instructions = {buffer.name for buffer in program.buffers}, program.instructions
    commits = [(site, i.address, i.cta_group) for site, i in enumerate(instructions) if isinstance(i, ir.Commit)]
    closing = (len(instructions) - 1, ir.Address("shared", MBARRIER, 0), program.cta_group)
    by_tma = any(isinstance(each, ir.MbarrierExpect) for each in instructions)  # which arrives by itself
    if commits != ([closing] if MBARRIER in names and not by_tma else []):
        raise Mismatch("it must commit once, at its end, if it has its caller's mbarrier, and otherwise never")
    predicates = {each.when for each in instructions if isinstance(each, (*TENSOR_CORE, ir.Commit))}
    if any(issues.nonzero()[0].tolist() != [0] for issues in thread_values(program, predicates)):
        raise Mismatch("asynchronous work is not issued by the first thread alone")
    for instruction in reversed(instructions if SCRATCH in names else ()):
        if isinstance(instruction, ir.Barrier) and instruction.when == 1:
            break
        if any(address.buffer == SCRATCH for address in addresses_of(instruction)):
            raise Mismatch("no barrier follows the last use of the scratch")
