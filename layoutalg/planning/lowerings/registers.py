"""The lowerings that move data through registers: any `Copy`, and the reducing load.

Every such operation has some plan, if only one element at a time, provided that data which changes
warp has scratch to go through. So `check` only asks whether it has, and decides nothing. The
search for the cheapest instructions is left to `linear`, or else to the tables of `movement`. Both
need NumPy, which `expand` is the first to load.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from math import gcd
from typing import TypeVar

from layoutalg.algebra.digits import restrict
from layoutalg.diagnostics import LayoutError, Problem
from layoutalg.diagnostics.rules import copies as rules
from layoutalg.hardware import costs
from layoutalg.hardware.memory import TMEM_LANE_STRIDE, WORD_BITS
from layoutalg.hardware.targets import Target, targets_with
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Operation, ReduceLoad
from layoutalg.planning import copy_rules, dynamic, linear, movement, points, tmem_alignment
from layoutalg.planning.lowerings.base import (
    Boxes,
    Choice,
    Expansion,
    Lowering,
    RegisterFile,
    Setting,
    lowers,
)
from layoutalg.planning.lowerings.tmem_copy.lowering import is_tmem_copy
from layoutalg.planning.moves import moves_of
from layoutalg.tiles import Fragment, GmemTile, Tile
from layoutalg.tiles.tile import is_broadcast, label

MovedT = TypeVar("MovedT", Copy, ReduceLoad)


class _ThroughRegisters(Lowering[MovedT, None]):
    USES_SCRATCH = True

    @abstractmethod
    def route_problems(self, op: MovedT, setting: Setting, paired: bool) -> Iterator[Problem]:
        """Those beyond `copy_rules`.

        Unless `paired`, the source and the destination do not even match.
        """

    @abstractmethod
    def search(
        self,
        code: movement.Code,
        op: MovedT,
        setting: Setting,
        registers: RegisterFile,
    ) -> None:
        """Adds the cheapest instructions to `code`."""

    def check(self, op: MovedT, setting: Setting) -> Choice[None]:
        unpaired: list[Problem] = list(copy_rules.pairing_problems(op))
        problems = [*unpaired, *copy_rules.operand_problems(op)]
        problems += self.route_problems(op, setting, paired=not unpaired)
        return Choice(problems)

    def expand(
        self,
        op: MovedT,
        decision: None,
        setting: Setting,
        registers: RegisterFile,
    ) -> Expansion:
        tiles = list(op.tiles.values())
        atom_bits = movement.atom_bits(tiles)
        code = movement.Code(
            setting.target,
            atom_bits,
            setting.scratch,
            registers.next_register,
            setting.warps,
            setting.costs,
        )
        code.may_stage = _may_stage(setting)
        try:
            self.search(code, op, setting, registers)
        except movement.OverBudget:
            raise rules.COPY_TOO_LARGE.error(
                f"the instructions for {' to '.join(map(name_of, tiles))} would take "
                f"more than the limit of {movement.MAX_WORK} steps: copy in slices, "
                f"or allow more than {setting.scratch} bytes of scratch"
            ) from None
        registers.next_register = code.next_register
        return Expansion(code.instructions, code.notes, code.scratch_bytes)


@lowers(Copy)
class RegisterCopyLowering(_ThroughRegisters[Copy]):
    """Loads, exchanges between threads, and stores."""

    def takes(self, op: Copy, target: Target) -> bool:
        return op.via == "registers" or (op.via is None and not is_tmem_copy(op))

    def route_problems(self, op: Copy, setting: Setting, paired: bool) -> Iterator[Problem]:
        if not paired:
            return
        yield from _start_problems(op)
        for role, tile in op.tiles.items():
            if tile.memory == "tmem" and tile.storage.padded:
                bits = "bits 2 to 5" if tile.dtype == "e2m1" else "bits 0 to 5"
                message = f"{label(tile, role)} is taken to keep {tile.dtype} in {bits}"
                yield rules.TMEM_PADDED_BITS.problem(message)
        if copy_rules.needs_pairs(op):
            yield from _pair_problems(op, setting.scratch)
        elif setting.scratch < costs.MIN_SCRATCH:
            yield from _crossing_problems(op.src, op.dst, setting.scratch)

    def spending(self, op: Copy, decision: None, setting: Setting) -> costs.Spending | None:
        same_name = op.src.name is not None and op.src.name == op.dst.name
        if same_name or op.src.storage is op.dst.storage:
            return None  # a copy in place waits for its own accesses
        route = linear_route(op, setting)
        return route.spent if route else None

    def expand(
        self,
        op: Copy,
        decision: None,
        setting: Setting,
        registers: RegisterFile,
    ) -> Expansion:
        route = linear_route(op, setting)
        if route is None:
            return super().expand(op, decision, setting, registers)
        return expansion_of(route, registers)

    def search(
        self,
        code: movement.Code,
        op: Copy,
        setting: Setting,
        registers: RegisterFile,
    ) -> None:
        movement.expand_copy(code, op, registers.fragments, setting.cta_group)


def linear_route(op: Copy, setting: Setting) -> linear.Route | None:
    """The one choice that both `price` and `plan` go by, where bits can make it."""
    frame = linear.frame_of(op.dst)
    if frame is None:
        return None
    target, scratch, paired = setting.target, setting.scratch, setting.cta_group == 2
    job = linear.Job(frame, target, scratch, setting.costs, _may_stage(setting), paired)
    return linear.route_of(op, job)


def expansion_of(route: linear.Route, registers: RegisterFile) -> Expansion:
    code = movement.Listing(registers.next_register)
    route.expand(code, registers.fragments)
    registers.next_register = code.next_register
    return Expansion(code.instructions, code.notes, route.step.scratch_bytes)


def _may_stage(setting: Setting) -> bool:
    return setting.scratch_offered and setting.scratch >= costs.MIN_SCRATCH


@lowers(ReduceLoad)
class ReduceLoadLowering(_ThroughRegisters[ReduceLoad]):
    """`tcgen05.ld.red`, and the exchanges that take its results to the fragments' layouts."""

    def boxes(self, op: ReduceLoad) -> Boxes:
        return Boxes("tcgen05.ld.red", ["src"])

    def route_problems(self, op: ReduceLoad, setting: Setting, paired: bool) -> Iterator[Problem]:
        target, scratch = setting.target, setting.scratch
        if target.tcgen05 and not target.load_reduce:
            message = f"{target} has no tcgen05.ld.red; {targets_with('load_reduce')} do"
            yield rules.LOAD_REDUCE_TARGET.problem(message)
        if reason := _bad_row_reduction(op):
            yield rules.LOAD_REDUCE_OPERANDS.problem(reason)
        elif paired:
            yield from _start_problems(op) or tmem_alignment.reducing_load_problems(op.src)
            if scratch < costs.MIN_SCRATCH:
                crossings = list(_crossing_problems(op.src, op.dst, scratch))
                yield from crossings or _unreachable(_rows_by_warp(op.src), op.rows, scratch)

    def search(
        self,
        code: movement.Code,
        op: ReduceLoad,
        setting: Setting,
        registers: RegisterFile,
    ) -> None:
        movement.expand_reduce_load(code, op, registers.fragments)


def _rows_by_warp(src: Tile) -> list[set[int]]:
    width = src.shape[1]
    return [{element // width for element in reached} for reached in points.elements_by_warp(src)]


def _start_problems(op: Operation) -> list[Problem]:
    return list(dynamic.movement_problems(op)) or list(tmem_alignment.view_problems(op))


def _pair_problems(op: Copy, scratch: int) -> Iterator[Problem]:
    """A reduction of pairs needs elements 2i and 2i + 1 both in the view, and in one thread."""
    src, dst, split = op.src, op.dst, op.src.cta_split
    assert isinstance(dst, GmemTile)
    halves = [dst]  # what each CTA writes
    if split is not None:
        middle, before = dst.shape[split] // 2, (slice(None),) * split
        halves = [dst[(*before, slice(middle))], dst[(*before, slice(middle, None))]]
    offsets = [next(points.places(half)) for half in halves]
    rows = halves[0].shape[0]
    if dst.alignment < 4 or _moves_by_odd_steps(dst) or not _are_pairs(offsets):
        message = f"{label(dst, 'the destination')} is not made of pairs aligned to 4 bytes"
        yield rules.REDUCE_VECTOR.problem(message)
    elif op.rows and not all(
        _pairs_share_rows(half, rows, op.rows.multiple_of) for half in offsets
    ):
        message = f"a row bound could part a pair of {label(dst, 'the destination')}"
        yield rules.REDUCE_VECTOR.problem(message)
    elif scratch < costs.MIN_SCRATCH and not _reaches_pairs(src, offsets):
        cause = f"reduce={op.reduce!r} takes pairs of elements that no one thread holds"
        yield _too_little(cause, scratch)


def _moves_by_odd_steps(tile: Tile) -> bool:
    for span in tile.spans:
        moves = moves_of(tile, span) if span.dynamic else None
        if moves and moves.divisor % 2:
            return True
    return False


def _are_pairs(offsets: list[list[int]]) -> bool:
    """Whether each CTA's `offsets` are whole pairs, and both agree on which elements are odd."""
    for half in offsets:
        if set(half) != {offset ^ 1 for offset in half}:
            return False
    return all(one % 2 == other % 2 for one, other in zip(offsets[0], offsets[-1], strict=True))


def _pairs_share_rows(offsets: list[int], rows: int, step: int) -> bool:
    """Whether both elements of each pair lie in one group of `step` rows.

    `offsets` is in row-major order.
    """
    group_size = len(offsets) // rows * gcd(step, rows)
    group_at = {offset: number // group_size for number, offset in enumerate(offsets)}
    return all(group == group_at[offset ^ 1] for offset, group in group_at.items())


def _reaches_pairs(src: Tile, offsets: list[list[int]]) -> bool:
    if src.memory == "registers" and not src.storage.splat:
        return all(points.holds_pairs(src, half) for half in offsets)
    return src.memory != "tmem"


def _crossing_problems(src: Tile, dst: Tile, scratch: int) -> Iterator[Problem]:
    """A warp reaches only its own registers and its own quarter of TMEM."""
    if {src.memory, dst.memory} <= {"registers", "tmem"}:
        if not linear.stays_in_warps(src, dst):
            yield from _unreachable(points.elements_by_warp(src), dst, scratch)
    elif src.memory == "registers" and is_broadcast(src):  # any warp may be dealt any element
        by_warp = points.elements_by_warp(src)
        if any(reached != by_warp[0] for reached in by_warp):
            yield _too_little("some warps lack some of a broadcast that is stored", scratch)


def _unreachable(reached: list[set[int]], dst: Tile, scratch: int) -> Iterator[Problem]:
    """`reached` has the elements that each warp can read."""
    for warp, (has, needs) in enumerate(zip(reached, points.elements_by_warp(dst), strict=True)):
        if missing := needs - has:
            element = points.coordinates(dst, min(missing))
            cause = f"warp {warp} needs element {element}, which only other warps can reach"
            yield _too_little(cause, scratch)
            return


def _too_little(cause: str, scratch: int) -> Problem:
    return rules.SCRATCH_TOO_SMALL.problem(
        f"{cause}: that needs {costs.MIN_SCRATCH} bytes of scratch (more saves rounds), and there are {scratch}"
    )


def _bad_row_reduction(op: ReduceLoad) -> str:
    """Why the instruction cannot take these operands. Empty if it can."""
    src, rows = op.src, op.rows
    is_tmem_matrix = src.memory == "tmem" and len(src.shape) == 2
    if not is_tmem_matrix or src.dtype not in ("f32", "s32", "u32") or src.shape[1] < 4:
        wanted = "a TMEM matrix of f32, s32 or u32 with at least 4 columns"
        return f"the source must be {wanted}, not {src!r}"
    if (op.absolute or op.propagate_nan) and src.dtype != "f32":
        return f"absolute and propagate_nan are for f32, not {src.dtype}"
    if not all(isinstance(tile, Fragment) and not tile.storage.splat for tile in (op.dst, rows)):
        return "dst and rows must be fragments, and not splats"
    if (rows.shape, rows.dtype, rows.cta_split) != (src.shape[:1], src.dtype, src.cta_split):
        wanted = f"{src.shape[:1]} {src.dtype} and split like the source"
        return f"rows must be {wanted}, not {rows.shape} {rows.dtype}"
    layout = src.storage.layout
    _, along = src.spans
    try:
        columns = restrict(layout.digits[along.axis], along.start, along.size)
        starts = next(points.places(src[:, :1]))
    except LayoutError:
        return "the columns must not be split between CTAs"
    same_columns = len({start % TMEM_LANE_STRIDE for start in starts}) == 1
    own_lanes = len(set(starts)) == len(starts)
    consecutive = columns is not None and columns[1] == ((along.size, WORD_BITS),)
    if layout.xor or not (same_columns and own_lanes and consecutive):
        return "each row must lie in consecutive columns of its own lane, and all rows in the same columns"
    return ""
