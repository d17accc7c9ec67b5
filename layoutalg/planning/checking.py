"""The planner's first stage: rules, routes and allocation, with nothing expanded or simulated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from layoutalg.diagnostics import Fix, LayoutError, Problem, Report
from layoutalg.diagnostics.arguments import integer, shown
from layoutalg.diagnostics.rules.kernels import TARGET_LACKS_TMEM
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.memory import SHARED_ALIGNMENT, TMEM_COLUMN_ALIGNMENT, TMEM_COLUMNS
from layoutalg.hardware.targets import Target, target_of, targets_with
from layoutalg.ir.naming import name_of, with_names
from layoutalg.ir.operations import Copy, Kernel, Mma, Operation, ReduceLoad
from layoutalg.planning import copy_rules, dynamic, kernel_rules, tensor_core
from layoutalg.planning.placement import SharedPlaces, place_shared, place_tmem
from layoutalg.tiles import SmemTile, Tile, TmemTile
from layoutalg.tiles.tile import view_like

if TYPE_CHECKING:
    from layoutalg.ir.instructions import Instruction


class Setting(NamedTuple):
    """What was decided for a whole operation or kernel, and what each of its operations is planned in."""

    ops: tuple[Operation, ...]  # named
    standalone: bool
    target: Target
    cta_group: int
    shared: SharedPlaces
    scratch: int


def check(op: Operation | Kernel, *, target: str = "sm_100a", scratch_bytes: int | None = None) -> Report:
    """Every problem of `op`. It never raises, and `plan` succeeds when the report is `ok`, up to a limit on cost.

    Only planning finds what a copy costs, so `plan` alone refuses one that is past that limit.
    `scratch_bytes` limits the shared memory that conversions may use; by default they have all that is left.

    >>> from layoutalg import Copy, Fragment, GmemTile
    >>> check(Copy(GmemTile((64, 8), "f16"), Fragment((64, 8), "f32", "WGMMA"))).codes
    ('copy-dtype',)
    """
    try:
        problems = _problems(op, target_of(target), scratch_bytes)
    except LayoutError as error:
        return Report(Problem(problem.rule, problem.message) for problem in error.report.problems)
    if not problems:
        return Report()
    again = partial(check, target=target, scratch_bytes=scratch_bytes)
    return Report(Problem(found.rule, found.message, partial(_proven, found, problems, again)) for found in problems)


def _proven(problem: Problem, problems: list[Problem], again: Callable[[Any], Report]) -> Iterator[Fix]:
    """The candidate fixes that remove `problem` and add none."""
    allowed = Counter(other.code for other in problems) - Counter([problem.code])
    seen = []
    for fix in problem.fixes:
        if fix.op in seen:
            continue
        seen.append(fix.op)
        after = again(fix.op)
        if problem not in after.problems and not Counter(after.codes) - allowed:
            yield fix


def _problems(op: Operation | Kernel, target: Target, scratch_bytes: int | None) -> list[Problem]:
    if isinstance(op, Mma) and scratch_bytes is None and _plainly_fits(op, target):
        return tensor_core.check_mma(op, target)  # autotuners check these by the thousand
    problems: list[Problem] = []
    setting = settle(op, target, scratch_bytes, problems)
    if isinstance(op, Operation):
        return problems + _operation_problems(op, setting)
    problems += kernel_rules.unnamed_problems(op)
    named = Kernel(setting.ops)
    for at, step in enumerate(op.ops):
        for found in _operation_problems(step, setting):
            problems.append(Problem(found.rule, f"operation {at}: {found.message}", partial(_in_kernel, op, at, found)))
    return [
        *problems,
        *kernel_rules.cta_group_problems(named, setting.cta_group),
        *kernel_rules.unwritten_problems(named),
    ]


def _plainly_fits(op: Mma, target: Target) -> bool:
    """Whether the operands are distinct, unpinned and small enough that placing them cannot fail."""
    columns = size = 0
    names = []
    for tile in op.tiles.values():
        storage = tile.storage
        if isinstance(tile, TmemTile):
            columns += tile.columns + TMEM_COLUMN_ALIGNMENT
        elif isinstance(tile, SmemTile):
            size += tile.nbytes + SHARED_ALIGNMENT
        if storage.byte_offset is not None or any(span.dynamic for span in tile.spans):
            return False
        names.append(storage.name or id(storage))
    return target.tcgen05 and columns <= TMEM_COLUMNS and size <= target.shared_bytes and len(set(names)) == len(names)


def settle(op: Operation | Kernel, target: Target, scratch_bytes: int | None, problems: list[Problem]) -> Setting:
    """Names and places the buffers."""
    if not isinstance(op, Operation | Kernel):
        raise BAD_ARGUMENT.error(f"expected a Copy, an Mma or a Kernel, not {shown(op)}")
    limit = target.shared_bytes if scratch_bytes is None else integer(scratch_bytes, "scratch_bytes", 0)
    standalone = isinstance(op, Kernel)
    ops = kernel_rules.with_all_names(op).ops if isinstance(op, Kernel) else (with_names(op),)
    problems += kernel_rules.name_problems(ops)
    tiles = {name_of(tile): tile for step in ops for tile in step.tiles.values()}
    uses_tmem = any(tile.memory == "tmem" for tile in tiles.values())
    if uses_tmem and not target.tcgen05:
        problems.append(TARGET_LACKS_TMEM.problem(f"{target} has no tcgen05; {targets_with('tcgen05')} do"))
    if uses_tmem:
        try:
            place_tmem(ops, reuse=standalone)
        except LayoutError as error:
            problems += error.report.problems
    before = len(problems)
    shared = place_shared(tiles, standalone and uses_tmem, target, problems)
    scratch = limit if len(problems) > before else min(limit, len(shared.free))
    return Setting(ops, standalone, target, kernel_rules.cta_group_of(ops), shared, scratch)


def _operation_problems(op: Operation, setting: Setting) -> list[Problem]:
    if isinstance(op, Mma):
        return [*kernel_rules.alias_problems(op), *_descriptor_problems(op, tensor_core.check_mma, setting)]
    assert isinstance(op, Copy | ReduceLoad)
    unpaired = list(copy_rules.pairing_problems(op))
    problems = unpaired + list(copy_rules.operand_problems(op))
    if isinstance(op, ReduceLoad):
        problems += copy_rules.row_reduction_problems(op, setting.target, setting.scratch, not unpaired)
    elif not unpaired and not copy_rules.is_tensor_core_copy(op):
        problems += copy_rules.register_route_problems(op, setting.scratch)
    elif not unpaired and all(problem.code != "destination-overlaps" for problem in problems):
        problems += _descriptor_problems(op.replace(reduce=None), tensor_core.check_tmem_copy, setting)
    return problems


def _descriptor_problems(
    op: Operation, rules: Callable[[Any, Target], list[Problem]], setting: Setting
) -> list[Problem]:
    if not dynamic.variables([op]):
        return rules(op, setting.target)
    return dynamic.descriptor_problems(
        op, lambda static: rules(static, setting.target), lambda static: issue(with_names(static), setting)
    )


def issue(op: Operation, setting: Setting) -> list[Instruction]:
    """The `tcgen05.mma` or `tcgen05.cp` instructions of a legal operation with no dynamic slice."""
    if isinstance(op, Mma):
        return list(tensor_core.expand_mma(op, setting.target))
    assert isinstance(op, Copy)
    return list(tensor_core.expand_tmem_copy(op, setting.target, setting.cta_group))


def _in_kernel(kernel: Kernel, at: int, problem: Problem) -> Iterator[Fix]:
    """An operation's fixes, with each buffer that a fix rebuilds also changed in the other operations."""
    for fix in problem.fixes:
        rebuilt = {tile.name: tile.parent for tile in fix.op.tiles.values() if tile.name is not None}
        with suppress(LayoutError):
            ops = [op.map_tiles(partial(_follow, rebuilt)) for op in kernel.ops]
            yield Fix(fix.description, Kernel([*ops[:at], fix.op, *ops[at + 1 :]]))


def _follow(rebuilt: dict[str, Tile], tile: Tile) -> Tile:
    return view_like(tile, rebuilt[tile.name]) if tile.name in rebuilt else tile
