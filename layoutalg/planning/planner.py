"""From a checked operation to a verified plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from layoutalg.diagnostics import LayoutError, Report, VerificationError
from layoutalg.diagnostics.rules.copies import COPY_TOO_LARGE, TMEM_ACCESS_ALIGNMENT
from layoutalg.diagnostics.rules.kernels import PLAN_WRONG
from layoutalg.hardware.memory import TMEM_COLUMN_ALIGNMENT, VECTOR_BYTES, round_up
from layoutalg.hardware.targets import target_of
from layoutalg.ir import plan_json
from layoutalg.ir.index import binary
from layoutalg.ir.instructions import Barrier, Instruction
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Kernel, Operation, ReduceLoad
from layoutalg.ir.plan import Plan, Step
from layoutalg.ir.program import CONTROL, SCRATCH, Binding, Buffer, Program
from layoutalg.planning import dynamic, tmem_alignment
from layoutalg.planning.allocation import Allocation, owned_columns
from layoutalg.planning.checking import Setting, check, issue, settle
from layoutalg.planning.copy_rules import is_tensor_core_copy
from layoutalg.planning.movement import views
from layoutalg.planning.movement.code import MAX_COST, Code, OverBudget
from layoutalg.planning.movement.copies import Registers, expand_copy
from layoutalg.planning.movement.row_reductions import expand_reduce_load
from layoutalg.planning.movement.starts import of_start
from layoutalg.planning.placement import CONTROL_BYTES, place_tmem
from layoutalg.planning.synchronisation import Synchroniser, issuer
from layoutalg.tiles import Fragment, GmemTile, SmemTile, TmemTile
from layoutalg.tiles.tile import is_whole
from layoutalg.verify.interface import Mismatch
from layoutalg.verify.running import run_plan
from layoutalg.verify.trials import verify

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def plan(op: Operation | Kernel, *, target: str = "sm_100a", scratch_bytes: int | None = None) -> Plan:
    """Instructions that do `op`, verified on the simulator. Raises `LayoutError`, with `check`'s report, if none can.

    It also refuses a copy whose instructions turn out too many, which `check` cannot see.

    >>> from layoutalg import Copy, Fragment, TmemTile
    >>> plan(Copy(TmemTile((128, 64), "f32"), Fragment((128, 64), "f32", "TCGEN05"))).counts()
    {'tcgen05.ld': 2}
    """
    report = check(op, target=target, scratch_bytes=scratch_bytes)
    if not report.ok:
        raise LayoutError(report)
    made = _with_report(expand(settle(op, target_of(target), scratch_bytes, [])), report)
    try:
        verify(made)
    except (Mismatch, LayoutError) as error:
        raise VerificationError(
            f"layoutalg made a plan that fails verification. This is a bug in layoutalg, not in your program; please "
            f"report it with this text.\n{error}\noperation: {op!r}\ntarget={target!r}, scratch_bytes={scratch_bytes}"
        ) from error
    return made


def simulate(
    op: Operation | Kernel | Plan,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    target: str = "sm_100a",
    scratch_bytes: int | None = None,
    devices: int = 2,
) -> dict[str, NDArray[Any]]:
    """Runs the plan on the simulated GPU, and returns every global tile's logical array by name.

    `inputs` holds a logical array for each global tile that is read, and the start of each dynamic slice. Other
    global tiles start as zeros. A bare operation also takes and returns its other tiles, by name or else by argument.
    A multimem tile has a first axis of `devices`; an input without it stands for all of them.

    >>> from layoutalg import Copy, GmemTile
    >>> simulate(Copy(GmemTile((2, 2), "s32").T, GmemTile((2, 2), "s32")), {"src": [[1, 2], [3, 4]]})["dst"].tolist()
    [[1, 3], [2, 4]]
    """
    made = op if isinstance(op, Plan) else plan(op, target=target, scratch_bytes=scratch_bytes)
    return run_plan(made, {} if inputs is None else inputs, devices=devices)


def restore(text: str | bytes) -> Plan:
    stored = plan_json.read(text)
    report = check(stored.op, target=stored.target)
    if not report.ok:
        raise LayoutError(report)
    try:
        verify(stored)
    except (Mismatch, LayoutError) as error:
        raise PLAN_WRONG.error(f"the stored plan fails verification: {error}") from error
    return _with_report(stored, report)


def _with_report(made: Plan, report: Report) -> Plan:
    """`check`'s warnings, and the one that may show only in the instructions."""
    if TMEM_ACCESS_ALIGNMENT.code not in report.codes:
        report = Report([*report.problems, *tmem_alignment.instruction_problems(made.program)])
    return attrs.evolve(made, report=report)


def expand(setting: Setting) -> Plan:
    """The plan for operations that `check` has passed, not yet verified."""
    ops, standalone = setting.ops, setting.standalone
    inputs = () if standalone else tuple(_inputs(ops[0]))
    registers: Registers = {binding.name: binding.registers for binding in inputs}
    next_register = sum(len(binding.registers) for binding in inputs)
    codes, outputs = [], []
    for op in ops:
        code = Code(setting.target, views.atom_bits(list(op.tiles.values())), setting.scratch, next_register)
        try:
            _expand_operation(code, op, registers, setting)
        except OverBudget:
            raise COPY_TOO_LARGE.error(
                f"the instructions for {' to '.join(map(name_of, op.tiles.values()))} would cost more than the limit "
                f"of {MAX_COST}: copy in slices, or allow more than {setting.scratch} bytes of scratch"
            ) from None
        codes.append(code)
        outputs.append(tuple(Binding(name_of(t), registers[name_of(t)]) for t in op.writes if isinstance(t, Fragment)))
        next_register = code.next_register

    allocation = place_tmem(ops, reuse=standalone)
    scratch = max(code.scratch_bytes for code in codes)
    buffers = tuple(_buffers(setting, allocation, scratch))
    variables = tuple(dynamic.variables(ops))
    instructions, stops = codes[0].instructions, [len(codes[0].instructions)]
    if standalone or (_moves_registers(ops[0]) and len({tile.name for tile in ops[0].tiles.values()}) == 1):
        synchroniser = Synchroniser(buffers, setting.cta_group, variables, allocation.columns * standalone)
        for op, code in zip(ops, codes, strict=True):
            (synchroniser.add_movement if _moves_registers(op) else synchroniser.add_tensor_core)(op, code.instructions)
        instructions, stops = synchroniser.finish()
    if scratch and not standalone:
        instructions.append(Barrier())  # the caller may reuse the scratch at once
        stops[-1] += 1
    results = () if standalone else outputs[0]
    program = Program(
        tuple(instructions), buffers, inputs, results, variables, setting.target.name, setting.cta_group, standalone
    )
    steps = (Step(stop, bound, tuple(code.notes)) for stop, bound, code in zip(stops, outputs, codes, strict=True))
    return Plan(Kernel(ops) if standalone else ops[0], program, tuple(steps))


def _moves_registers(op: Operation) -> bool:
    return isinstance(op, ReduceLoad) or (isinstance(op, Copy) and not is_tensor_core_copy(op))


def _inputs(op: Operation) -> Iterator[Binding]:
    needed = [*op.reads, *(tile for tile in op.writes if not is_whole(tile))]
    first = 0
    for name, tile in {name_of(tile): tile for tile in needed}.items():
        if isinstance(tile, Fragment) and tile.storage.value is None:
            yield Binding(name, tuple(range(first, first + tile.registers)))
            first += tile.registers


def _expand_operation(code: Code, op: Operation, registers: Registers, setting: Setting) -> None:
    if isinstance(op, ReduceLoad):
        expand_reduce_load(code, op, registers)
    elif isinstance(op, Copy) and not is_tensor_core_copy(op):
        expand_copy(code, op, registers, setting.cta_group)
    else:
        when = issuer(setting.cta_group)
        code.instructions += [attrs.evolve(instruction, when=when) for instruction in _issue_at_any_start(op, setting)]
        code.notes.append("asynchronous, and issued by one thread")


def _issue_at_any_start(op: Operation, setting: Setting) -> list[Instruction]:
    """`check` has seen that a start changes only addresses, so each address gains a term for each start."""

    def offsets(starts: dict[str, int]) -> list[int]:
        found: list[int] = []
        for instruction in issue(dynamic.at_starts(op, starts), setting):
            dynamic.with_offsets(instruction, found.append)
        return found

    instructions = issue(dynamic.at_starts(op, {}), setting)
    for name, moving in dynamic.variables([op]).items():
        by_address = zip(*(offsets({name: start}) for start in moving.starts), strict=True)
        terms = iter([of_start(moving, [value - values[0] for value in values]) for values in by_address])
        instructions = [
            dynamic.with_offsets(instruction, lambda offset, terms=terms: binary("+", offset, next(terms)))  # type: ignore[misc]
            for instruction in instructions
        ]
    return instructions


def _buffers(setting: Setting, allocation: Allocation, scratch: int) -> Iterator[Buffer]:
    # tcgen05.cp reads whole rows of 16 bytes and writes whole groups of 4 columns, even where a tile stops short.
    copied = {
        t.name for op in setting.ops if isinstance(op, Copy) and is_tensor_core_copy(op) for t in (op.src, op.dst)
    }
    for name, tile in {name_of(tile): tile for op in setting.ops for tile in op.tiles.values()}.items():
        if isinstance(tile, GmemTile):
            yield Buffer(name, "multimem" if tile.multimem else "global", tile.nbytes, tile.alignment)
        elif isinstance(tile, SmemTile):
            size = round_up(tile.nbytes, VECTOR_BYTES if name in copied else 1)
            yield Buffer(name, "shared", size, tile.alignment, setting.shared.offsets[name])
        elif isinstance(tile, TmemTile):
            size = round_up(owned_columns(tile), TMEM_COLUMN_ALIGNMENT if name in copied else 1)
            yield Buffer(name, "tmem", size, TMEM_COLUMN_ALIGNMENT, allocation.placements[name].address)
    if setting.standalone and allocation.columns:
        yield Buffer(CONTROL, "shared", CONTROL_BYTES, CONTROL_BYTES, setting.shared.control)
    if scratch:
        yield Buffer(SCRATCH, "shared", scratch, VECTOR_BYTES, setting.shared.free.start)
