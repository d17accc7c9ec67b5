"""What must hold of a plan's TMA instructions, beyond moving the right bits in one run."""

from __future__ import annotations

from collections import Counter
from math import prod

from layoutalg.hardware.dtypes import dtype_of
from layoutalg.ir import instructions as ir
from layoutalg.ir.program import MBARRIER, Program
from layoutalg.verify.accesses import Mismatch, thread_values


def _ctas_of(program: Program, instruction: ir.Instruction) -> list[int]:
    """The CTA of each thread that issues the instruction. Only the first of each may."""
    [threads] = thread_values(program, [instruction.when])[0].nonzero()
    if (threads % program.threads).any():
        raise Mismatch(f"a {instruction.opcode} is not issued by a CTA's first thread alone")
    return [int(thread) // program.threads for thread in threads]


def _bytes_of(program: Program, load: ir.TmaLoad) -> int:
    if isinstance(load, ir.BulkLoad):
        return load.size
    tensor_map = program.tensor_maps[load.source.map].map
    return prod(tensor_map.box) * dtype_of(tensor_map.dtype).bits // 8


def check_completion(program: Program) -> None:
    """Each mbarrier expects exactly the bytes that arrive at it, and every store is in a group.

    The simulator would see most such faults in a kernel. A bare operation ends before its caller waits.
    """
    expected: Counter[tuple[int, ir.Address]] = Counter()
    arriving: Counter[tuple[int, ir.Address]] = Counter()
    arrivals: Counter[int] = Counter()
    uncommitted: set[int] = set()
    commits: Counter[int] = Counter()
    for instruction in program.instructions:
        if isinstance(instruction, ir.MbarrierExpect):
            for cta in _ctas_of(program, instruction):
                expected[cta, instruction.address] += instruction.size
                arrivals[cta] += 1
        elif isinstance(instruction, ir.TmaLoad):
            to_leader = isinstance(instruction, ir.TensorLoad) and instruction.leader
            for cta in _ctas_of(program, instruction):
                for counter in (0, 1) if instruction.multicast else (0 if to_leader else cta,):
                    arriving[counter, instruction.barrier] += _bytes_of(program, instruction)
        elif isinstance(instruction, ir.TmaStore):
            uncommitted.update(_ctas_of(program, instruction))
        elif isinstance(instruction, ir.BulkCommit):
            uncommitted.difference_update(ctas := _ctas_of(program, instruction))
            commits.update(ctas)
    for place in expected | arriving:
        if expected[place] != arriving[place]:
            raise Mismatch(f"an mbarrier expects {expected[place]} bytes, and {arriving[place]} arrive at it")
    if uncommitted:
        raise Mismatch("a TMA store is in no group, so nobody can wait for it")
    if not program.standalone:  # the caller counts arrivals and groups
        if any(barrier != ir.Address("shared", MBARRIER, 0) for _, barrier in expected) or {*arrivals.values()} - {1}:
            raise Mismatch("a TMA load must arrive once, at its caller's mbarrier")
        if commits and commits != Counter(range(program.cta_group)):
            raise Mismatch("a TMA store must commit one group in each CTA")
