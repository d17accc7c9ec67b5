"""The largest box that one instruction can move.

A box is dense in shared memory, so it is a prefix of the copy's digits in the shared order, each of which becomes a
dimension. A digit of more than 256 is factored into several. The digits that are left over count the instructions.

A 128x128 f16 tile in swizzled blocks of 8x64 has the digits 64 (columns), 8 (rows), 2 (columns) and 16 (rows). That is
one box of four dimensions. With room for only three, it would be sixteen boxes.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

from layoutalg.algebra.tiling import JointDigit
from layoutalg.hardware.tensor_map import MAX_BOX
from layoutalg.planning.lowerings.tma.transfer import UNREAL, Units

Joint = tuple[JointDigit, ...]


class Cut(NamedTuple):
    """The digits of one instruction's box, and those by which it is repeated."""

    box: Joint
    repeats: Joint

    @property
    def instructions(self) -> int:
        return prod([digit.extent for digit in self.repeats])


@lru_cache(maxsize=512)
def largest_box(digits: Joint, units: Units, widest: int, rank: int) -> Cut | None:
    """None if every box has a repeat that starts off a line. The first digit is a row, cut at `widest` or less."""
    rows = [units.row] if units.row else _divisors(digits[0].extent, widest, units.grain)
    return _best_of(Cut((), digits), rows, units.line, rank)


def _best_of(cut: Cut, extents: list[int], line: int, rank: int) -> Cut | None:
    """The best box that goes on from `cut` with one of these extents of the next digit."""
    best = None
    (whole, source, target), *later = cut.repeats
    for extent in extents:
        rest = [JointDigit(whole // extent, source * extent, target * extent)] if extent < whole else []
        found = _grown(Cut((*cut.box, JointDigit(extent, source, target)), (*rest, *later)), line, rank)
        if found and (best is None or found.instructions < best.instructions):
            best = found
            if not best.repeats:
                break
    return best


def _grown(cut: Cut, line: int, rank: int) -> Cut | None:
    if cut.repeats and len(cut.box) < rank and _continues(cut.box[-1], digit := cut.repeats[0]):
        extents = [digit.extent] if digit.extent <= MAX_BOX else _divisors(digit.extent, MAX_BOX, 1)
        if larger := _best_of(cut, extents, line, rank):
            return larger
    return None if any(digit.target % line for digit in cut.repeats) else cut


def _continues(last: JointDigit, digit: JointDigit) -> bool:
    """A dimension runs forwards. An axis that is clipped has only one, since each would be clipped on its own."""
    stride = digit.source
    while stride >= UNREAL and stride % UNREAL == 0:
        stride //= UNREAL
    is_dimension = digit.source > 0 if digit.source < UNREAL else stride == 1
    return is_dimension and digit.target == last.extent * last.target


def _divisors(number: int, most: int, multiple_of: int) -> list[int]:
    """Those above 1, the largest first."""
    top = min(number, most) // multiple_of * multiple_of
    return [each for each in range(top, 1, -multiple_of) if number % each == 0]
