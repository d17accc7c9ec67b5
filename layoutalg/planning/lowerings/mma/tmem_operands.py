"""The operands of an MMA that lie in TMEM. Their addresses count bits, and lanes are `LANE` bits apart.

An instruction gives only the address of such an operand; the hardware fixes the layout from there. So each window
must have exactly the hardware's digits. One step of K of a bf16 A, say, must be `((16, 16),)`: 16 elements, packed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, repeat

from layoutalg.algebra.digits import Digits, ceil_div, evaluate, merge, sums
from layoutalg.algebra.tiling import AxisSlice, bases, cut, window, without_xor
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules import mma as rules
from layoutalg.hardware.kinds import FOLD, DataPath
from layoutalg.hardware.memory import LANES, TMEM_LANE_STRIDE as LANE, WORD_BITS
from layoutalg.hardware.metadata import ATOM_GROUPS, Sparsity, metadata_in_tmem, sparsity_of
from layoutalg.ir.operations import Mma
from layoutalg.planning.lowerings.mma.operands import Operand
from layoutalg.planning.lowerings.mma.roles import axis_of
from layoutalg.planning.lowerings.mma.variants import Variant
from layoutalg.tiles import Tile

_LAYOUT_RULES = {"d": rules.ACCUMULATOR_LAYOUT, "a": rules.A_LAYOUT, "metadata": rules.METADATA_LAYOUT}
_QUARTER = LANES * LANE
_LANE_AND_PHASE = ~(LANE - 1) | 4 * WORD_BITS - 1  # the bits of an address that any rule looks at


class TmemOperand(Operand):
    """`rows` and `columns` have the bases of its windows along its first two axes.

    The tile holds each element at each of the offsets `copies`. The hardware reads it at an address and at each of the
    `replicas` from there. The bits of `alignment_mask` must be 0 in that address.
    """

    rows: Sequence[int] = ()
    columns: Sequence[int] = ()
    replicas: tuple[int, ...] = ()
    alignment_mask = 4 * WORD_BITS - 1

    def __init__(self, op: Mma, role: str, tile: Tile, path: DataPath, problems: list[Problem]) -> None:
        Operand.__init__(self, op, role, tile, problems)
        plain = without_xor(tile.storage.layout)
        self.layout = layout = plain or tile.storage.layout
        self.path, self.is_scale = path, role.endswith("scale")
        self.axes = [axis_of(tile, layout, at) for at in range(len(tile.spans))]
        self.copies = sums(layout.digits[-1]) if len(layout.digits) > len(self.axes) else [0]
        if plain is None:
            self.report_layout(f"{self.name} has an XOR map, and an MMA reads TMEM without one")

    def report_layout(self, message: str) -> None:
        self.report(rules.SCALE_LAYOUT if self.is_scale else _LAYOUT_RULES[self.role], message)

    def cut(self, at: int, size: int, wanted: Digits, unit: str, why: str = "") -> Sequence[int]:
        """The bases of the windows of `size` along axis `at`, each of which must have the digits `wanted`."""
        axis = self.axes[at]
        if not self.valid or axis.size % size:
            return ()
        found = _bases(axis, size, wanted)
        if isinstance(found, AxisSlice):
            self.report_layout(self._first_misplaced(found, wanted, unit) + why)
            return ()
        return found

    def _first_misplaced(self, part: AxisSlice, wanted: Digits, unit: str) -> str:
        """Names the first element of a window that is not where the hardware looks."""
        offsets = ((i, part.part(i, 1).base - part.base, evaluate(wanted, i)) for i in range(part.size))
        i, has, needs = next((i, has, needs) for i, has, needs in offsets if has != needs)
        found = f"{unit} {part.start + i} of {self.name} is {_distance(has)} from {unit} {part.start}"
        return f"{found}, and the MMA looks {_distance(needs)} from it"

    def window_along_n(self, start: int, width: int) -> int | None:
        """The base of each CTA's columns `start:start + width` of N, in D or B's scales, if they lie as they must.

        A pair's instruction takes the first CTA's columns, then the second's: a fold later, or else right after.
        """
        axis, folded = self.axes[0 if self.is_scale else 1], self.path.folded
        half = axis.size // self.op.cta_group
        if half == axis.size or (width == half and not folded):
            base = _base_along_n(axis, start, width * self.op.cta_group, self.is_scale)
        else:
            base, second = (_base_along_n(axis, at, width, self.is_scale) for at in (start, start + half))
            columns, ragged = divmod(width, LANES if self.is_scale else 1)
            if base is None or (ragged and not folded) or second != base + (FOLD if folded else columns * WORD_BITS):
                return None
        if base is None or not (self.is_scale and start):
            return base
        # Later scales must be in the same lane, and as well aligned, as the first. So N is cut at multiples of 64.
        step = base - axis.base
        return None if step % (2 * WORD_BITS) or abs(step) >= LANE // 2 else base

    def report_along_n(self, start: int, width: int) -> None:
        axis, unit = (self.axes[0], "row") if self.is_scale else (self.axes[1], "column")
        first, second = axis.part(start, width), axis.part(start + axis.size // 2, width)
        if _base_along_n(axis, start, width, self.is_scale) is None:
            return self.report_layout(self._first_misplaced(first, _digits_along_n(width, self.is_scale), unit))
        needs = "64 lanes after them" if self.path.folded else "right after them, and has at most 256 of N"
        return self.report_layout(
            f"{unit} {second.start} of {self.name} is {_distance(second.base - first.base)} from {unit} {first.start}; "
            f"an instruction of a pair takes as many {unit}s from each half of N, and puts those of the second {needs}"
        )

    def address(self, base: int, lane: int) -> int | None:
        """The address of the window at `base`, in a copy of the tile that starts in `lane` and has all the replicas."""
        first = self.layout.offset + base
        for copy in self.copies:
            if (first + copy) // LANE == lane and self._has_replicas(copy):
                return first + copy
        return None

    def _has_replicas(self, copy: int) -> bool:
        return {copy + replica for replica in self.replicas}.issubset(self.copies)

    def check_addresses(self, d_lanes: list[set[int]]) -> None:
        """Scales start in lane 0, and the others in D's lanes for the same window of rows, where those are known."""
        origin = self.layout.offset
        required: Iterable[set[int]] = repeat({0}) if self.is_scale else d_lanes or repeat(set())
        for row, lanes in zip(self.rows, required, strict=False):
            distinct = {(origin + row + column) & _LANE_AND_PHASE: row + column for column in self.columns}
            for base in distinct.values():
                own_lane = (origin + base) // LANE
                for lane in lanes or (own_lane,):
                    address = self.address(base, lane)
                    if address is None:
                        return self._report_lane(own_lane, lane)
                    if address & self.alignment_mask:
                        return self.report_misaligned(address)
        return None

    def _report_lane(self, lane: int, wanted: int) -> None:
        if not any(map(self._has_replicas, self.copies)):
            has, needs = ([copy // LANE for copy in copies] for copies in (self.copies, (0, *self.replicas)))
            self.report_layout(f"{self.name} has its copies at lane offsets {has}, and the MMA reads them at {needs}")
        elif self.is_scale:
            self.report_layout(f"an instruction's scales start in lane {lane} of {self.name}, and must in lane 0")
        else:
            self.report(rules.LANE_OFFSET, f"an instruction finds {self.name} in lane {lane}, and d in lane {wanted}")

    def report_misaligned(self, address: int) -> None:
        column, bit = divmod(address % LANE, WORD_BITS)
        columns, bits = self.alignment_mask // WORD_BITS + 1, self.alignment_mask % WORD_BITS + 1
        if bit % bits:
            needs = "bit 0" if bits == WORD_BITS else f"a multiple of {bits}"
            message = f"an instruction starts at bit {bit} of column {column} of {self.name}, and must start at {needs}"
        else:
            message = f"an instruction starts at column {column} of {self.name}, which is not a multiple of {columns}"
        self.report(rules.COLUMN_ALIGNMENT, message)


@lru_cache(maxsize=512)  # a sweep combines few axes in many ways
def _bases(axis: AxisSlice, size: int, wanted: Digits) -> tuple[int, ...] | AxisSlice:
    """The bases of the axis's windows of `size`, or else the first of them whose digits are not `wanted`."""
    windows = cut(axis, size)
    wrong = (axis.part(number * size, size) for number, each in enumerate(windows) if each.digits != wanted)
    return next(wrong, None) or tuple(bases(windows))


@lru_cache(maxsize=512)
def _base_along_n(axis: AxisSlice, start: int, size: int, is_scale: bool) -> int | None:
    found = window(axis.part(start, size), LANES if is_scale else 1)
    return found.base if found.digits == _digits_along_n(size, is_scale) else None


def _digits_along_n(size: int, is_scale: bool) -> Digits:
    return _scale_rows(size) if is_scale else ((size, WORD_BITS),)


def cut_accumulator(d: TmemOperand) -> None:
    """Cuts its rows. Its columns are cut along with the other operands that have an N."""
    path, why = d.path, ""
    if len(d.copies) > 1:
        d.report_layout(f"{d.name} is held {len(d.copies)} times, and an MMA would write only one of the copies")
    elif path.lanes != (0,):
        if _is_weight_stationary(d):
            d.report(rules.WEIGHT_STATIONARY, f"{d.name} has data-path layout E, which folds N over the lanes")
        sparse = ", when sparse," if path.name == "C" else ""
        why = f": M={path.height * d.op.cta_group}{sparse} takes 16 lanes of each quarter"
    d.rows = d.cut(0, path.height, path.rows, "row", why)


def _is_weight_stationary(d: TmemOperand) -> bool:
    if d.op.cta_group == 2 or not d.valid or d.tile.shape[0] != 64:
        return False
    rows, columns = (window(axis).digits or () for axis in d.axes)
    return rows == ((64, LANE),) and columns[-1:] == ((2, FOLD),)


def accumulator_lanes(d: TmemOperand) -> list[set[int]]:
    """For each window of rows, the lanes in which its instructions start. The list is empty if one is illegal."""
    path, lanes = d.path, []
    for row in d.rows:
        found = set()
        for column in d.columns or [d.axes[1].base]:
            address = d.layout.offset + row + column
            found.add(lane := address // LANE)
            if lane not in path.lanes:
                legal = f"data path {path.name} in lane {' or '.join(map(str, path.lanes))}"
                d.report(rules.LANE_OFFSET, f"{d.name} starts in lane {lane}, and {legal}")
                return []
            if address & d.alignment_mask and d.valid:
                d.report_misaligned(address)
        lanes.append(found)
    return lanes


def check_disjoint(d: TmemOperand, widths: list[int]) -> None:
    """Windows at lanes 0 and 16 share no lane, so two collide only where their ranges of addresses do."""
    lengths = [(n // 2 if d.path.folded else n) * WORD_BITS for n in widths]
    windows = sorted((row + base, bits) for row in d.rows for base, bits in zip(d.columns, lengths, strict=True))
    for (first, bits), (second, _) in pairwise(windows):
        if second < first + bits:
            column = (d.layout.offset + second) % LANE // WORD_BITS
            return d.report_layout(f"{d.name} overlaps itself: two of its instructions would write column {column}")
    return None


def _cut_a(a: TmemOperand, variant: Variant) -> None:
    kind, path = variant.kind, a.path
    a.replicas = (FOLD,) if path.folded else ()
    a.rows = a.cut(0, path.height, path.rows, "row", f": A's rows are in the lanes of data path {path.name}")
    why = f": kind {kind.name} needs packing={WORD_BITS // kind.slot_bits}"
    a.columns = a.cut(1, kind.depth(), ((kind.depth(), kind.slot_bits),), "column", why)


def _cut_metadata(metadata: TmemOperand, variant: Variant) -> None:
    kind, height = variant.kind, metadata.path.height
    sparsity = sparsity_of(next(iter(kind.operands)), kind.name)
    count = kind.depth(sparse=True) // sparsity.group
    rows, groups, fields = _metadata_digits(sparsity, height, count)
    why = f": it is not formatted for {metadata.op.a.dtype} under kind {kind.name}, in blocks of {height} rows"
    field = metadata.cut(2, 2, fields, "field", why)
    metadata.rows = [row + field[0] for row in metadata.cut(0, height, rows, "row", why)]
    metadata.columns = metadata.cut(1, count, groups, "group", why)
    # The selector picks either column of an even pair, where an instruction reads only one.
    metadata.alignment_mask = WORD_BITS - 1 if sparsity.interleaved else 2 * WORD_BITS - 1


@lru_cache(maxsize=16)
def _metadata_digits(sparsity: Sparsity, height: int, count: int) -> tuple[Digits, ...]:
    """The digits of the rows, the `count` groups and the fields that one instruction reads."""
    rows, groups, fields = metadata_in_tmem(sparsity, height, ATOM_GROUPS, height).digits
    return merge(rows), window(AxisSlice(groups, 0, count)).digits or (), fields


def _cut_scales(scales: TmemOperand, variant: Variant) -> None:
    assert variant.block is not None
    count, path = variant.kind.depth() // variant.block, scales.path
    folded = path.folded and scales.role == "b_scale"
    scales.replicas = (_QUARTER,) if folded else (_QUARTER, 2 * _QUARTER, 3 * _QUARTER)
    # The column is even. Within it, the scale id picks the first of an instruction's `count` bytes.
    scales.alignment_mask = WORD_BITS | (8 * count - 1)
    if scales.role == "a_scale":
        scales.rows = scales.cut(0, path.height, _scale_rows(path.height), "row")
    scales.columns = scales.cut(1, count, merge(((count, 8),)), "scale")


# By role, what cuts an input along every axis but N.
INPUT_CUTS = {"a": _cut_a, "metadata": _cut_metadata, "a_scale": _cut_scales, "b_scale": _cut_scales}


@lru_cache(maxsize=64)
def _scale_rows(count: int) -> Digits:
    """The scales of 32 rows take one column."""
    return merge(((min(count, LANES), LANE), (ceil_div(count, LANES), WORD_BITS)))


def _distance(bits: int) -> str:
    lanes = (bits + LANE // 2) // LANE
    rest = bits - lanes * LANE
    columns = int(rest / WORD_BITS)
    parts = ((lanes, "lane"), (columns, "column"), (rest - columns * WORD_BITS, "bit"))
    return " and ".join(f"{count} {unit}{'s' * (abs(count) != 1)}" for count, unit in parts if count) or "0 bits"
