"""`recast`: the same memory, counted in elements of another width."""

from __future__ import annotations

from math import gcd

from layoutalg.algebra.axes import Axis, positions
from layoutalg.algebra.digits import Digits, extent_of, merge, split
from layoutalg.algebra.layout import Layout, modes_of, nesting_of, require_layout, trusted, with_nesting
from layoutalg.algebra.linear import from_matrix, matrix
from layoutalg.algebra.nesting import Mode, Nested, extents, leaves
from layoutalg.algebra.xor import is_power_of_two, trim
from layoutalg.diagnostics.arguments import integer
from layoutalg.diagnostics.rules.algebra import RECAST


def recast(a: Layout, old_bits: int, new_bits: int, *, axis: Axis | None = None) -> Layout:
    """The layout of the same bits as elements of `new_bits`, where `a` counts elements of `old_bits`.

    If an old element is `n` new ones, `r(..., n * i + k, ...) == n * a(..., i, ...) + k` along the input `axis`, and
    the other way round if it is an `n`-th of one. By default that happens along the digit of stride 1, as in CuTe.
    With several outputs, the last is the one that changes its unit.

    >>> recast(Layout.from_cute("Sw<3,3,3> o (8,64):(64,1)"), 16, 8).to_cute()
    'Sw<3,4,3> o (8,128):(128,1)'
    """
    require_layout(a)
    old_bits, new_bits = integer(old_bits, "old_bits", 1), integer(new_bits, "new_bits", 1)
    chosen = None if axis is None else positions((axis,), a.inputs)[0]
    if old_bits == new_bits:
        return a
    modes, is_bare = modes_of(a), isinstance(nesting_of(a), int)
    if a.xor and (found := matrix(a)):
        a = from_matrix(found, a.inputs, a.shape, a.outputs, a.radices)
    at, place = _unit_stride(a) if chosen is None else (chosen, 1)
    unit = gcd(old_bits, new_bits)
    result = _widen(_narrow(a, at, place, old_bits // unit), at, place, new_bits // unit)
    nesting = [_rescaled(mode, place, old_bits, new_bits) if k == at else extents(mode) for k, mode in enumerate(modes)]
    return result if is_bare else with_nesting(result, tuple(nesting))


def _rescaled(mode: Mode, place: int, old_bits: int, new_bits: int) -> Nested:
    """The mode's extents, where those from `place` on count new elements. A new one may use up several extents."""
    before = after = 1

    def scaled(part: Mode) -> Nested:
        nonlocal before, after
        if isinstance(part, list):
            return tuple(map(scaled, part))
        before *= part[0]
        reach = before if before <= place < extent_of(leaves(mode)) else max(before * old_bits // new_bits, after)
        extent, after = reach // after, reach
        return extent

    return scaled(mode)


def _unit_stride(a: Layout) -> tuple[int, int]:
    """The input with the digit of stride 1, and that digit's place in it. One that moves is preferred."""
    for spelling in (tuple(map(merge, a.digits)), a.digits):
        for at, digits in enumerate(spelling):
            for position, (_, stride) in enumerate(digits):
                if stride == 1:
                    return at, extent_of(digits[:position])
    raise RECAST.error(f"no digit of {a!r} has stride 1; axis= names the input along which elements split or join")


def _narrow(a: Layout, at: int, place: int, parts: int) -> Layout:
    if parts == 1:
        return a
    shift = _shift(a, parts)
    digits = [tuple((extent, stride * parts) for extent, stride in merge(axis)) for axis in a.digits]
    low, high = split(digits[at], place) or ((), digits[at])
    digits[at] = merge((*low, (parts, 1), *high))
    radices = (*a.radices[:-1], a.radices[-1] * parts) if a.radices else ()
    xor = trim([*(1 << bit for bit in range(shift)), *(image << shift for image in a.xor)])
    return trusted(a.inputs, tuple(digits), a.outputs, radices, a.offset * parts, xor)


def _widen(a: Layout, at: int, place: int, parts: int) -> Layout:
    if parts == 1:
        return a
    shift = _shift(a, parts)
    digits: list[Digits] = list(map(merge, a.digits))
    low, high = split(digits[at], place) or ((), digits[at])
    if not high or high[0][1] != 1 or high[0][0] % parts:
        run = high[0][0] if high and high[0][1] == 1 else 1
        raise RECAST.error(f"input {a.inputs[at]!r} has runs of {run} adjacent elements, and a new one takes {parts}")
    digits[at] = merge((*low, (high[0][0] // parts, parts), *high[1:]))
    amounts = [("the offset", a.offset), *(("the stride", stride) for axis in digits for _, stride in axis)]
    for what, amount in (*amounts, *(("the last output's extent", radix) for radix in a.radices[-1:])):
        if amount % parts:
            raise RECAST.error(f"{what} {amount} is not a multiple of the {parts} elements that make a new one")
    for bit, image in enumerate(a.xor):
        if image != 1 << bit if bit < shift else image % parts:
            raise RECAST.error(f"the swizzle turns bit {bit} into {image:#b}, which breaks up runs of {parts} elements")
    narrowed = tuple(tuple((extent, stride // parts) for extent, stride in axis) for axis in digits)
    radices = (*a.radices[:-1], a.radices[-1] // parts) if a.radices else ()
    xor = tuple(image >> shift for image in a.xor[shift:])
    return trusted(a.inputs, narrowed, a.outputs, radices, a.offset // parts, xor)


def _shift(a: Layout, parts: int) -> int:
    if trim(a.xor) and not is_power_of_two(parts):
        raise RECAST.error(f"a swizzle acts on bits, so it can be rescaled only by a power of two, not by {parts}")
    return parts.bit_length() - 1
