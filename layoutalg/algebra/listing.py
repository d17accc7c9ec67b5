"""The set of values of a swizzled layout, as plain digits: what `complement` needs to know of it."""

from __future__ import annotations

from collections.abc import Sequence

from layoutalg.algebra.digits import Digit, Digits, bounds, sums
from layoutalg.algebra.fitting import MAX_ENUMERATION, require_enumerable
from layoutalg.algebra.image import by_stride, peel_periods, without_swizzle
from layoutalg.algebra.layout import OFFSET, Layout, flat_digits, trusted
from layoutalg.algebra.xor import written
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.algebra import NO_COMPLEMENT

_BUDGETS = (64, 1024, 16384)  # values that are scattered nearly always show it among the least few


def listing(a: Layout) -> tuple[int, Digits]:
    """An offset and digits with the same set of values as `a`."""
    if found := without_swizzle(a):
        return found
    core, shifts = peel_periods(a)
    for budget in _BUDGETS:
        if budget < core.size:
            _in_order(_least_values(core, budget))
    require_enumerable(core.size, "the set of values of this swizzled layout")
    values = _least_values(core, MAX_ENUMERATION)
    digits = _in_order(values)
    if (last := bounds(digits, values[0])[1]) != values[-1]:
        raise _scattered(f"they end at {values[-1]}, and would have to go on to {last}")
    return values[0], digits + shifts


def _least_values(layout: Layout, budget: int) -> list[int]:
    """The first of the distinct values, in order, as far as `budget` points show them."""
    low = bounds(flat_digits(layout), layout.offset)[0]
    corner, left_out = [], []
    for extent, stride in by_stride(flat_digits(layout)):
        count = min(extent, budget)
        corner.append((count, stride))
        budget //= count
        if count < extent:
            left_out.append(low + count * stride)
    values = sorted(set(trusted(OFFSET, (tuple(corner),), offset=low, xor=layout.xor).values()))
    if not left_out:
        return values
    # A swizzle keeps each value in its block, so the blocks before the least sum that was left out are complete.
    end = min(left_out) & -(1 << written(layout.xor).bit_length())
    return [value for value in values if value < end]


def _in_order(values: Sequence[int]) -> Digits:
    """The only digits whose sums can start with `values`, which increase."""
    digits: list[Digit] = []
    place = 1
    while place < len(values):
        line, stride = values[::place], values[place] - values[0]
        run = next((n for n, value in enumerate(line) if value != values[0] + n * stride), len(line))
        digits.append((run, stride))
        place *= run
    for value, expected in zip(values, sums(digits), strict=False):
        if value != values[0] + expected:
            raise _scattered(f"{value} stands where {values[0] + expected} would have to")
    return tuple(digits)


def _scattered(witness: str) -> LayoutError:
    return NO_COMPLEMENT.error(f"the swizzle scatters the values so that no strides list them in order: {witness}")
