"""The operands of an MMA, each cut into the windows that its instructions read.

A layout is a sum over axes, so an operand is cut along each axis on its own, and one instruction's address is the
sum of two starts. A method that finds a fault reports it and leaves `sound` false.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from layoutalg.algebra.digits import Digits, evaluate, merge, sums
from layoutalg.diagnostics import Problem, Rule
from layoutalg.diagnostics.rules import descriptors
from layoutalg.diagnostics.rules import mma as rules
from layoutalg.hardware.kinds import FOLD, Kind
from layoutalg.hardware.matrices import MatrixForm, matrix_form
from layoutalg.hardware.memory import LANES, NO_SWIZZLE, WORD_BITS
from layoutalg.hardware.memory import TMEM_LANE_STRIDE as LANE
from layoutalg.ir.operations import Mma
from layoutalg.planning.tensor_core import mma_fixes as fixes
from layoutalg.planning.tensor_core.shared import Blocks, address_faults, block_shape, spelt
from layoutalg.planning.tensor_core.windows import Axis, axis_of, block_stride, cut, starts, window, without_xor
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import label

_LAYOUT_RULES = {
    "d": rules.ACCUMULATOR_LAYOUT,
    "a": rules.A_LAYOUT,
    "metadata": rules.METADATA_LAYOUT,
    "a_scale": rules.SCALE_LAYOUT,
    "b_scale": rules.SCALE_LAYOUT,
}
_LANE_AND_PHASE = ~(LANE - 1) | 4 * WORD_BITS - 1  # all that a rule can ask of an address


class Operand:
    __slots__ = ("op", "problems", "role", "sound", "tile")

    def __init__(self, op: Mma, role: str, tile: Tile, problems: list[Problem]) -> None:
        self.op, self.role, self.tile, self.problems, self.sound = op, role, tile, problems, True

    @property
    def name(self) -> str:
        return label(self.tile, self.role)

    def report(self, rule: Rule, message: str) -> None:
        self.problems.append(rule.problem(message, partial(fixes.relaid, self.op, self.role)))
        self.sound &= rule.severity == "warning"


class SharedOperand(Operand):
    """A or B in shared memory. `rows` runs along M or N, and `depth` along K."""

    __slots__ = ("depth", "depth_axis", "form", "row_axis", "rows")

    form: MatrixForm

    def __init__(self, op: Mma, role: str, tile: Tile, kind: Kind, problems: list[Problem]) -> None:
        Operand.__init__(self, op, role, tile, problems)
        storage, at = tile.storage, role == "b"
        self.row_axis, self.depth_axis = axis_of(tile, storage.layout, at), axis_of(tile, storage.layout, 1 - at)
        self.rows: list[Blocks] = []
        self.depth: list[Blocks] = []
        mn_major = _first_stride(self.depth_axis) != 1 and _first_stride(self.row_axis) == 1
        swizzle, bits = storage.swizzle, storage.element.bits
        self.form = matrix_form(swizzle or NO_SWIZZLE, mn_major, kind.slot_bits)
        if swizzle is None:
            self.report(descriptors.SMEM_LAYOUT, f"the XOR map of {self.name} is none of the hardware's swizzles")
        elif bits < 8 and storage.padded != (kind.slot_bits == 8):
            has, wants = ("padded", "packed") if storage.padded else ("packed", "padded")
            hint = "" if kind.scales else "; the mxf4 kinds, which read it packed, take a_scale and b_scale"
            self.report(
                rules.PACKING, f"{self.name} is {has} {tile.dtype}, and kind {kind.name} reads it {wants}{hint}"
            )
        elif mn_major and bits < 8:
            self.report(rules.MAJOR, f"{self.name} is {'MN'[at]}-major, and {tile.dtype} can only be K-major")
        elif (swizzle.atom == 32) != (mn_major and bits == 32):
            what = f"{'MN'[at] if mn_major else 'K'}-major {tile.dtype}"
            needs = "cannot have swizzle_atom=32" if swizzle.atom == 32 else "needs swizzle=128 and swizzle_atom=32"
            self.report(rules.MAJOR, f"{self.name} is {what}, which {needs}")

    def cut_rows(self, size: int) -> None:
        self.rows = self._blocks(self.row_axis, size, "M")

    def cut_depth(self, size: int) -> None:
        form = self.form
        if size > form.width and not form.steps_along_k:
            reads = f"one sparse instruction reads {size * form.bits // 8} bytes of K from {self.name}"
            self.report(descriptors.SMEM_LAYOUT, f"{reads}, and its swizzled rows have {form.swizzle.width}")
        else:
            self.depth = self._blocks(self.depth_axis, size, "K")

    def _blocks(self, axis: Axis, size: int, side: str) -> list[Blocks]:
        found: list[Blocks] = []
        if self.sound and axis[2] % size == 0:
            form = self.form
            for base, digits, repeats in cut(axis, size):
                stride = block_stride(digits, form.depth if side == "K" else form.rows)
                if stride is None or (side == "K" and not form.steps_along_k and digits != ((size, 1),)):
                    self._report_window(side, axis[1] + len(found) * size, size, digits)
                    return []
                found.append((base, size, stride, repeats))
        return found

    def _report_window(self, side: str, start: int, size: int, digits: Digits | None) -> None:
        window = f"elements {start}:{start + size} along {side} of {self.name} {spelt(digits)}"
        self.report(descriptors.SMEM_LAYOUT, f"{window}; {block_shape(self.form)}")

    def fit(self, start: int, width: int) -> Blocks | None:
        """Each CTA's columns `start:start + width` of B, if one descriptor can name them."""
        base, digits = window(self.row_axis[0], self.row_axis[1] + start, width, self.form.rows[0])
        stride = block_stride(digits, self.form.rows)
        return None if stride is None else (base, width, stride, ())

    def refuse(self, start: int, width: int) -> None:
        start += self.row_axis[1]
        self._report_window("N", start, width, window(self.row_axis[0], start, width)[1])

    def check_addresses(self) -> None:
        """An axis that was not cut still has its start."""
        if self.tile.storage.swizzle:
            rows = self.rows or [(evaluate(*self.row_axis[:2]), 1, 0, ())]
            depth = self.depth or [(evaluate(*self.depth_axis[:2]), 1, 0, ())]
            for rule, message in address_faults(self.tile, self.role, self.form, rows, depth):
                if self.sound or rule is descriptors.SWIZZLE_ALIGNMENT:
                    self.problems.append(rule.problem(message, partial(fixes.relaid, self.op, self.role)))


def _first_stride(axis: Axis) -> int:
    for extent, stride in axis[0]:
        if extent > 1:
            return stride
    return 0


class TmemOperand(Operand):
    """D, A, metadata or scales. `rows` and `columns` have the starts of its windows along its two axes, in bits.

    The hardware reads a copy of each element at each of the `echoes`, and no address may have a bit of `misaligned`.
    """

    __slots__ = ("columns", "copies", "echoes", "layout", "misaligned", "rows")

    def __init__(self, op: Mma, role: str, tile: Tile, problems: list[Problem]) -> None:
        Operand.__init__(self, op, role, tile, problems)
        plain = without_xor(tile.storage.layout)
        self.layout = layout = plain or tile.storage.layout
        self.copies = sums(layout.digits[-1]) if len(layout.digits) > len(tile.shape) else [0]
        self.echoes: tuple[int, ...] = ()
        self.misaligned = 4 * WORD_BITS - 1
        self.rows: list[int] = []
        self.columns: list[int] = []
        if plain is None:
            self.mislaid(f"{self.name} has an XOR map, and an MMA reads TMEM without one")

    def mislaid(self, message: str) -> None:
        self.report(_LAYOUT_RULES[self.role], message)

    def cut(self, at: int, size: int, wanted: Digits, what: str, why: str = "") -> list[int]:
        """The starts of the windows of `size` along axis `at`, each of which must have the digits `wanted`."""
        axis = axis_of(self.tile, self.layout, at)
        if not self.sound or axis[2] % size:
            return []
        runs = cut(axis, size)
        for number, (_, digits, _) in enumerate(runs):
            if digits != wanted:
                start = axis[1] + number * size
                self.mislaid(self._astray(at, start, size, wanted, what) + why)
                return []
        return starts(runs)

    def _astray(self, at: int, start: int, size: int, wanted: Digits, what: str) -> str:
        """Names the first element of a window that is not where the hardware looks."""
        digits = self.layout.digits[self.tile.spans[at].axis]
        first = evaluate(digits, start)
        step = next(i for i in range(size) if evaluate(digits, start + i) - first != evaluate(wanted, i))
        has, needs = _distance(evaluate(digits, start + step) - first), _distance(evaluate(wanted, step))
        return f"{what} {start + step} of {self.name} is {has} from {what} {start}, and the MMA looks {needs} from it"

    def fit(self, start: int, width: int, folded: bool) -> int | None:
        """Where an instruction finds each CTA's columns `start:start + width` of N, if they lie as it needs.

        In a pair it takes those of the first CTA, then those of the second: `folded`, or else next to them.
        """
        is_scale = self.role == "b_scale"
        digits, first, count = axis_of(self.tile, self.layout, not is_scale)
        half = count // self.op.cta_group
        if half == count or (width == half and not folded):
            return self._fit_window(digits, first + start, width * self.op.cta_group)
        left, right = (self._fit_window(digits, first + start + part, width) for part in (0, half))
        if left is None or right is None or (is_scale and width % LANES and not folded):
            return None
        return left if right - left == (FOLD if folded else width // (LANES if is_scale else 1) * WORD_BITS) else None

    def _fit_window(self, digits: Digits, start: int, count: int) -> int | None:
        if self.role == "d":
            base, found = window(digits, start, count)
            return base if found == ((count, WORD_BITS),) else None
        base, found = window(digits, start, count, LANES)
        return base if found == scale_rows(count if count < LANES else count + -count % LANES) else None

    def refuse(self, start: int, width: int, folded: bool) -> None:
        at, what = (0, "row") if self.role == "b_scale" else (1, "column")
        digits, first, count = axis_of(self.tile, self.layout, at)
        start += first
        if self._fit_window(digits, start, width) is None:
            wanted = ((width, WORD_BITS),) if at else scale_rows(width)
            self.mislaid(self._astray(at, start, width, wanted, what))
            return
        other = start + count // 2
        has = _distance(evaluate(digits, other) - evaluate(digits, start))
        needs = "64 lanes after them" if folded else "right after them, and has at most 256 of N"
        self.mislaid(
            f"{what} {other} of {self.name} is {has} from {what} {start}; an instruction of a pair takes as many "
            f"{what}s from each half of N, and puts those of the second {needs}"
        )

    def address(self, row: int, column: int, lane: int) -> int | None:
        """The place of a window whose first element is in `lane`, in a copy that has all the echoes."""
        place, copies = self.layout.offset + row + column, self.copies
        for copy in copies:
            if (place + copy) // LANE == lane and all(copy + echo in copies for echo in self.echoes):
                return place + copy
        return None

    def check_addresses(self, lanes: Iterable[Iterable[int | None]]) -> None:
        """`lanes` has, for each window of rows, the lanes in which its instructions start; None where any will do."""
        origin = self.layout.offset
        for row, wanted in zip(self.rows, lanes, strict=False):
            for column in {origin + row + column & _LANE_AND_PHASE: column for column in self.columns}.values():
                for given in wanted:
                    lane = (origin + row + column) // LANE if given is None else given
                    address = self.address(row, column, lane)
                    if address is None:
                        return self._report_lane(origin + row + column, lane)
                    if address & self.misaligned:
                        return self.report_misaligned(address)
        return None

    def _report_lane(self, place: int, lane: int) -> None:
        if not any(all(copy + echo in self.copies for echo in self.echoes) for copy in self.copies):
            has, needs = ([copy // LANE for copy in copies] for copies in (self.copies, (0, *self.echoes)))
            self.mislaid(f"{self.name} has its copies at lane offsets {has}, and the MMA reads them at {needs}")
        elif self.role.endswith("scale"):
            self.mislaid(f"an instruction's scales start in lane {place // LANE} of {self.name}, and must in lane 0")
        else:
            message = f"an instruction finds {self.name} in lane {place // LANE}, and d in lane {lane}"
            self.report(rules.LANE_OFFSET, message)

    def report_misaligned(self, address: int) -> None:
        column, bit = divmod(address % LANE, WORD_BITS)
        columns, bits = self.misaligned // WORD_BITS + 1, self.misaligned % WORD_BITS + 1
        if bit % bits:
            needs = "bit 0" if bits == WORD_BITS else f"a multiple of {bits}"
            message = f"an instruction starts at bit {bit} of column {column} of {self.name}, and must start at {needs}"
        else:
            message = f"an instruction starts at column {column} of {self.name}, which is not a multiple of {columns}"
        self.report(rules.COLUMN_ALIGNMENT, message)


def scale_rows(count: int) -> Digits:
    """The scales of 32 rows take one column."""
    return merge(((min(count, LANES), LANE), (-(-count // LANES), WORD_BITS)))


def _distance(bits: int) -> str:
    lanes = (bits + LANE // 2) // LANE
    rest = bits - lanes * LANE
    columns = int(rest / WORD_BITS)
    parts = ((lanes, "lane"), (columns, "column"), (rest - columns * WORD_BITS, "bit"))
    return " and ".join(f"{count} {unit}{'s' * (abs(count) != 1)}" for count, unit in parts if count) or "0 bits"
