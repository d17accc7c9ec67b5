"""A `Copy` with `via="tma"` as bulk and tensor copies, issued by each CTA's first thread."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

import attrs

from layoutalg import ir
from layoutalg.algebra.tiling import JointDigit
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.problems import Rule
from layoutalg.diagnostics.rules import tma as rules
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.hardware.memory import VECTOR_BYTES
from layoutalg.hardware.targets import Target, targets_with
from layoutalg.hardware.tensor_map import (
    BOX_ALIGNMENT,
    PADDED_ALIGNMENT,
    TensorMap,
    bulk_reduction_type,
)
from layoutalg.ir.index import CTA, WORD_MASK, Index, Variable, binary, issuer
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy
from layoutalg.planning import copy_rules, movement
from layoutalg.planning.lowerings.base import (
    Boxes,
    Choice,
    Expansion,
    Lowering,
    RegisterFile,
    Setting,
    lowers,
)
from layoutalg.planning.lowerings.matrix_fixes import bytes_hint
from layoutalg.planning.lowerings.tma.cover import Batch, cover_copy, instructions_in
from layoutalg.planning.lowerings.tma.fixes import fixes_for
from layoutalg.planning.lowerings.tma.grids import MapDimensions, dimension_of, dims_of, origin_of
from layoutalg.planning.lowerings.tma.transfer import (
    Refusal,
    Slide,
    Transfer,
    has_common_padding,
    sides_of,
    transfer_of,
)
from layoutalg.planning.moves import moves_of
from layoutalg.tiles import GmemTile, SmemTile, Tile
from layoutalg.tiles.tile import label, rebuild


class Cover(NamedTuple):
    """How a copy is done: its digits, and the instructions that move them."""

    transfer: Transfer
    batches: list[Batch]


def _callers_barrier() -> ir.Address:
    """A function, since a constant would make `check` import all the instructions."""
    return ir.Address("shared", ir.MBARRIER, 0)


@lowers(Copy)
class TmaLowering(Lowering[Copy, Cover]):
    def takes(self, op: Copy, target: Target) -> bool:
        return op.via == "tma"

    def boxes(self, op: Copy) -> Boxes:
        return Boxes("TMA", op.ROLES)

    def alignment(self, op: Copy, tile: GmemTile | SmemTile) -> int:
        if isinstance(tile, GmemTile):
            return PADDED_ALIGNMENT if op.dst.storage.padded else 1
        if tile.byte_offset is not None:
            return 1  # a pinned tile keeps the alignment of its pin
        return BOX_ALIGNMENT

    def check(self, op: Copy, setting: Setting) -> Choice[Cover]:
        # TMA has its own table of reductions, so that of plain stores must not be consulted.
        unreduced = op.replace(reduce=None) if op.reduce else op
        problems = list(copy_rules.pairing_problems(op, clips=True))
        problems += copy_rules.operand_problems(unreduced)
        for rule, message in _route(op, setting.target):
            problems.append(rule.problem(message, partial(fixes_for, rule, op)))
        if problems:
            return Choice(problems)
        paddings = [False]
        if has_common_padding(op):  # moving the padding too may take fewer instructions
            paddings.append(True)
        covers: list[Cover] = []
        for padding in paddings:
            try:
                transfer = transfer_of(op, padding)
                batches, refusals = cover_copy(op, transfer)
            except Refusal as refusal:
                refusals = [refusal]
            if not refusals:
                covers.append(Cover(transfer, batches))
        if not covers:
            return Choice([_problem(refusal, op) for refusal in refusals])
        return Choice([], min(covers, key=lambda cover: instructions_in(cover.batches)))

    def expand(
        self,
        op: Copy,
        decision: Cover,
        setting: Setting,
        registers: RegisterFile,
    ) -> Expansion:
        transfer, batches = decision
        writer = _Writer(op, transfer)
        # An unsplit tile is alike in both CTAs of a pair, and only one of them may store it.
        is_load = op.dst.memory == "shared"
        is_once_per_pair = op.multicast or not is_load
        copies: list[ir.Instruction] = []
        for batch in batches:
            when = issuer(1)
            if is_once_per_pair and not batch.by_cta:
                when = issuer(setting.cta_group)
            copies += [attrs.evolve(copy, when=when) for copy in writer.instructions(batch)]
        if is_load:
            senders = 2 if op.leader else 1  # the CTAs whose loads one mbarrier counts
            elements = sum(_elements_in(piece.digits) for piece in transfer.pieces)
            size = senders * elements * transfer.units.bits // 8
            body = [ir.MbarrierExpect(_callers_barrier(), size, when=issuer(senders)), *copies]
        else:
            body = [*copies, ir.BulkCommit(when=issuer(1))]
        notes = [f"boxes of {binding.map!r}" for binding in writer.maps]
        if not notes:
            notes = ["contiguous runs need no tensor map"]
        return Expansion(body, notes, tensor_maps=writer.maps)

    def needs_mbarrier(self, op: Copy) -> bool:
        return op.dst.memory == "shared"

    def signalling(
        self,
        body: list[ir.Instruction],
        barrier: ir.Address,
        setting: Setting,
    ) -> list[ir.Instruction]:
        expect, *loads = body
        if not isinstance(expect, ir.MbarrierExpect):
            raise BAD_ARGUMENT.error(
                "a TMA store arrives at no barrier: its caller waits for the group that it commits"
            )
        kinds = ir.TensorLoad, ir.BulkLoad
        moved = (attrs.evolve(load, barrier=barrier) for load in loads if isinstance(load, kinds))
        return [attrs.evolve(expect, address=barrier), *moved]


def _elements_in(digits: tuple[JointDigit, ...]) -> int:
    return prod(digit.extent for digit in digits)


def _problem(refusal: Refusal, op: Copy) -> Problem:
    return refusal.rule.problem(refusal.message, partial(fixes_for, refusal.rule, op))


def _route(op: Copy, target: Target) -> Iterator[tuple[Rule, str]]:
    """What TMA cannot do, whatever the strides."""
    memories = op.src.storage.memory, op.dst.storage.memory
    if memories not in (("global", "shared"), ("shared", "global")):
        yield rules.ROUTE, "this copy goes from {} to {}".format(*memories)
        return
    outside, inside = sides_of(op)
    is_load = op.dst.memory == "shared"
    storage, name = inside.storage, label(inside, "the shared tile")
    if storage.swizzle is None or outside.storage.layout.xor:
        tile = name if storage.swizzle is None else label(outside, "the global tile")
        yield rules.LAYOUT, f"{tile} has an XOR map that TMA does not apply{bytes_hint(inside)}"
        return
    if op.reduce and is_load:
        yield rules.REDUCTION, f"reduce={op.reduce!r} was asked of a load"
    elif op.reduce and not bulk_reduction_type(op.reduce, inside.dtype, with_map=False):
        legal = [each for each in DTYPES if bulk_reduction_type(op.reduce, each, with_map=False)]
        types = ", ".join(legal)
        yield rules.REDUCTION, f"TMA has no {op.reduce} of {inside.dtype}, only of {types}"
    if not is_load and (early := [span for span in outside.spans if span.start < 0]):
        where = f"{early[0].start} on axis {early[0].axis} of {label(outside, 'the global tile')}"
        yield rules.STORE_START, f"the store can start at {where}"
    if storage.padded and not is_load:
        yield rules.ROUTE, f"{name} holds padded {inside.dtype}, which TMA can load but not store"
    if storage.padded and storage.swizzle.width in (32, 64):
        takes = f"padded {inside.dtype} takes the 128-byte swizzle or none"
        yield rules.MAP_MODE, f"{takes}, not {storage.swizzle.width}"
    if storage.padded or storage.swizzle.atom != VECTOR_BYTES:
        major = target.compute_capability[0]
        what = "padded elements" if storage.padded else "swizzle atoms of 32 bytes"
        if major < 10:
            yield rules.MAP_MODE, f"TMA on {target} cannot move {what}"
        elif major == 12 and op.multicast:
            yield rules.MAP_MODE, f"TMA on {target} cannot multicast {what}"
    yield from _pair_rules(op, inside, target)


def _pair_rules(op: Copy, inside: SmemTile, target: Target) -> Iterator[tuple[Rule, str]]:
    if (op.multicast or op.leader) and op.dst.memory != "shared":
        yield rules.PAIR, "multicast and leader are for loads, and this is a store"
    elif op.multicast and (op.leader or inside.cta_split is not None):
        why = "a multicast gives both CTAs all of a tile"
        yield rules.PAIR, f"{why}, so it goes with neither cta_split nor leader"
    elif op.leader and not target.tcgen05:
        able = targets_with("tcgen05")
        yield rules.PAIR, f"{target} cannot count a load at the peer's mbarrier; {able} can"


class _Writer:
    """Lists the instructions of batches, and collects their `maps`."""

    def __init__(self, op: Copy, transfer: Transfer) -> None:
        self._op, self._transfer = op, transfer
        self._outside, self._inside = map(name_of, sides_of(op))
        self.maps: list[ir.MapBinding] = []

    def instructions(self, batch: Batch) -> Iterator[ir.Instruction]:
        repeats = batch.cut.repeats[::-1]  # `product` runs its last range fastest
        for numbers in product(*(range(digit.extent) for digit in repeats)):
            steps: list[tuple[JointDigit, Index]] = list(zip(repeats, numbers, strict=True))
            if batch.by_cta:
                steps.append((batch.by_cta, CTA))
            yield self._instruction(batch, steps)

    def _instruction(self, batch: Batch, steps: list[tuple[JointDigit, Index]]) -> ir.Instruction:
        """The one at which each digit of `steps` has the value beside it."""
        op, transfer, units = self._op, self._transfer, self._transfer.units
        is_load = op.dst.memory == "shared"

        in_shared = [(digit.extent, digit.target, number) for digit, number in steps]
        start, moves = _moves(transfer.inside, transfer.target_slides, in_shared)
        offset = _bytes(batch.target + start, moves, VECTOR_BYTES, units.vector)
        shared = ir.Address("shared", self._inside, offset)

        in_global = [(digit.extent, digit.source, number) for digit, number in steps]
        start, moves = _moves(transfer.unrolled, transfer.source_slides, in_global)
        if batch.grid:
            box = self._box(batch.grid, moves)
            if is_load:
                return ir.TensorLoad(shared, box, _callers_barrier(), op.multicast, op.leader)
            return ir.TensorStore(box, shared, op.reduce)  # type: ignore[arg-type]

        address = self._address(batch.source + start, moves)
        size = _elements_in(batch.cut.box) * units.bits // 8
        if is_load:
            return ir.BulkLoad(shared, address, size, _callers_barrier(), op.multicast)
        dtype = None
        if op.reduce:
            dtype = bulk_reduction_type(op.reduce, op.src.dtype, with_map=False)
        return ir.BulkStore(address, shared, size, op.reduce, dtype)  # type: ignore[arg-type]

    def _address(self, least: int, moves: list[tuple[int, Index]]) -> ir.Address:
        bits = self._transfer.units.bits
        if self._transfer.outside.nbytes <= copy_rules.MAX_SPAN:
            return ir.Address("global", self._outside, _bytes(least, moves, bits, 8))
        # The offset may not fit a 32-bit index, so each term is added to the pointer by itself.
        jumps = []
        for stride, count in [(least, 1), *moves]:
            if stride and count != 0:
                jumps.append(ir.Jump(count, stride * bits // 8))
        return ir.FarAddress("global", self._outside, 0, tuple(jumps))

    def _box(self, grid: MapDimensions, moves: list[tuple[int, Index]]) -> ir.TensorBox:
        coordinates: list[Index] = [start & WORD_MASK for start in origin_of(self._transfer, grid)]
        for stride, count in moves:
            at = dimension_of(stride, grid.strides, self._transfer.units.padded) or 0
            moved = _times(count, stride // grid.strides[at])
            coordinates[at] = binary("+", coordinates[at], moved)
        if (binding := ir.MapBinding(self._outside, self._map(grid))) not in self.maps:
            self.maps.append(binding)
        return ir.TensorBox(self._outside, self.maps.index(binding), tuple(coordinates))

    def _map(self, grid: MapDimensions) -> TensorMap:
        """Only a reduction needs the true type. An unsigned one moves any bits unchanged."""
        op, transfer = self._op, self._transfer
        bits, storage = transfer.units.bits, transfer.inside.storage
        dtype = op.src.dtype if storage.padded else f"u{bits * grid.packing}"
        if op.reduce:
            reduced = bulk_reduction_type(op.reduce, op.src.dtype, with_map=True) or ""
            dtype = reduced.replace("b32", "u32")
        assert storage.swizzle is not None
        return TensorMap(
            dtype.replace("b64", "u64"),
            dims_of(transfer, grid),
            tuple(transfer.real(stride) * bits // 8 for stride in grid.strides[1:]),
            grid.box,
            storage.swizzle.width,
            address=grid.address * bits // 8,
            swizzle_atom=storage.swizzle.atom,
            padded=storage.padded,
        )


def _moves(
    tile: Tile, slides: tuple[Slide, ...], steps: list[tuple[int, int, Index]]
) -> tuple[int, list[tuple[int, Index]]]:
    """The least movement, and the (stride, count) pairs that are added to it.

    No stride or count is negative.

    Each of `steps` is a digit's extent, its stride, and its value.
    """
    least = sum(slide.least for slide in slides)
    moves = [(slide.stride, _count(tile, slide)) for slide in slides]
    for extent, stride, number in steps:
        if stride < 0:  # count from the other end
            least += stride * (extent - 1)
            if isinstance(number, int):
                moves.append((-stride, extent - 1 - number))
            else:  # the CTA's number, which is 0 or 1
                moves.append((-stride, binary("^", number, 1)))
        elif stride:
            moves.append((stride, number))
    return least, moves


def _count(tile: Tile, slide: Slide) -> Index:
    """How many of its strides a run-time start has moved the view from its least place."""
    moving, moves = slide.span.dynamic, moves_of(tile, slide.span)
    assert moving
    assert moves
    if len(moves.cycle) == 1 and moves.per_cycle > 0:
        return binary("/", Variable(moving.name), moving.multiple_of)
    alone = rebuild(type(tile), tile.storage, tile.recipe, (slide.span,))
    shift = movement.shift_of(alone, 1, slide.stride)
    return binary("+", shift.above_least, shift.least - slide.least // slide.stride)


def _times(count: Index, factor: int) -> Index:
    """A start is a multiple of what it is divided by, so `(row / 8) * 8` is `row`."""
    match count:
        case ir.Binary(op="/", left=Variable() as start, right=divisor) if divisor == factor:
            return start
    return binary("*", count, factor)


def _bytes(least: int, moves: list[tuple[int, Index]], numerator: int, denominator: int) -> Index:
    total: Index = least * numerator // denominator
    for stride, count in moves:
        total = binary("+", total, _times(count, stride * numerator // denominator))
    return total
