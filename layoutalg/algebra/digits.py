"""One axis as a mixed-radix number: `f(i)` is the sum of the digits of `i`, each times its stride.

With the digits `((4, 1), (8, 10))`, the index 14 is written (2, 3), since 14 = 2 + 4 * 3, and `f(14)` is
2 * 1 + 3 * 10 = 32. A digit's *place* is the index at which it first moves: 1 and 4 here. The functions below work on
the digits and not on the values, so their cost does not grow with the extents.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import gcd

Digit = tuple[int, int]  # (extent, stride)
Digits = tuple[Digit, ...]  # fastest first


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def extent_of(digits: Iterable[Digit]) -> int:
    size = 1
    for extent, _ in digits:
        size *= extent
    return size


def evaluate(digits: Iterable[Digit], index: int) -> int:
    total = 0
    for extent, stride in digits:
        total += index % extent * stride
        index //= extent
    return total


def bounds(digits: Iterable[Digit], offset: int = 0) -> tuple[int, int]:
    """The least and the greatest value of `offset + f(i)`."""
    low = high = offset
    for extent, stride in digits:
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high


def interleaving(digits: Iterable[Digit]) -> tuple[int, int] | None:
    """`(reach, stride)` for the least stride that does not clear the reach of all smaller ones.

    Where there is none, no two indices have the same value. Where there is one, they still may not.

    >>> interleaving([(4, 1), (2, 4)]), interleaving([(4, 1), (2, 3)])
    (None, (3, 3))
    """
    reach = 0
    for stride, extent in sorted([(abs(stride), extent) for extent, stride in digits]):
        if extent > 1 and stride <= reach:
            return reach, stride
        reach += (extent - 1) * stride
    return None


def sums(digits: Iterable[Digit], offset: int = 0) -> list[int]:
    """`offset + f(i)` for every `i`."""
    values = [offset]
    for extent, stride in digits:
        values = (
            [value + step for step in range(0, extent * stride, stride) for value in values]
            if stride
            else (values * extent)
        )
    return values


def merge(digits: Iterable[Digit]) -> Digits:
    """The fewest digits with the same values. Two functions are equal exactly when their merged digits are.

    >>> merge([(2, 1), (1, 7), (3, 2), (4, 8)])
    ((6, 1), (4, 8))
    """
    merged = []
    run, step = 1, 0
    for extent, stride in digits:
        if stride == run * step:
            run *= extent
        elif extent != 1:
            if run != 1:
                merged.append((run, step))
            run, step = extent, stride
    if run != 1:
        merged.append((run, step))
    return tuple(merged)


def split(digits: Digits, extent: int) -> tuple[Digits, Digits] | None:
    """`(low, high)` with `f(i + extent * j) == low(i) + high(j)`, or None if `extent` falls between two places.

    >>> split(((4, 1), (6, 10)), 8)
    (((4, 1), (2, 10)), ((3, 20),))
    """
    for at, (size, stride) in enumerate(digits):
        if extent == 1:
            return digits[:at], digits[at:]
        if extent % size == 0:
            extent //= size
        elif size % extent == 0:
            return (*digits[:at], (extent, stride)), ((size // extent, stride * extent), *digits[at + 1 :])
        else:
            return None
    return (digits, ()) if extent == 1 else None


def places_of(extents: Iterable[int]) -> list[int]:
    """The index at which each digit first moves, and last their whole extent."""
    places = [1]
    for extent in extents:
        places.append(places[-1] * extent)
    return places


def refine(digits: Digits, other: Digits) -> Digits | None:
    """`digits`, split wherever `other` of the same extent starts a digit. None if their places do not nest."""
    refined: Digits = ()
    for extent, _ in other:
        parts = split(digits, extent)
        if parts is None:
            return None
        refined, digits = refined + parts[0], parts[1]
    return refined


def grow(digits: Iterable[Digit], extent: int, multiple: int = 1) -> Digits:
    """The merged digits, the slowest continued until they cover `extent` and their extent divides by `multiple`."""
    *lower, (top, stride) = merge(digits) or ((1, 0),)
    place = extent_of(lower)
    unit = multiple // gcd(multiple, place)
    needed = max(top, ceil_div(extent, place))
    return (*lower, (ceil_div(needed, unit) * unit, stride))


def period(stride: int, modulus: int) -> int:
    """The least number of strides that add up to a multiple of `modulus`."""
    return modulus // gcd(stride, modulus)


def restrict(digits: Iterable[Digit], start: int, count: int) -> tuple[int, Digits] | None:
    """`(base, g)` with `f(start + i) == base + g(i)` for `i < count`, and `g` merged. None if there is no such `g`.

    The window must be non-empty and lie inside the digits' extent.

    >>> restrict([(4, 1), (8, 10)], 8, 12)
    (20, ((4, 1), (3, 10)))
    >>> restrict([(4, 1), (8, 10)], 1, 8) is None
    True
    """
    merged = merge(digits)
    base = evaluate(merged, start)
    whole: list[Digit] = []
    for at, (extent, stride) in enumerate(merged):
        if count == 1:
            break
        inside = start % extent
        if inside + count <= extent:
            whole.append((count, stride))
            break
        if inside or count % extent:
            rest = _restrict_unaligned(merged[at:], start, count)
            return None if rest is None else (base, merge((*whole, *rest)))
        whole.append((extent, stride))
        start, count = start // extent, count // extent
    return base, merge(whole)


def _restrict_unaligned(digits: Digits, start: int, count: int) -> Digits | None:
    """Reads the only candidate off the window, one digit for each point at which the digits so far go wrong."""
    base = evaluate(digits, start)
    found: list[Digit] = []
    place = 1
    points: set[int] = set()
    while True:
        stride = evaluate(digits, start + place) - base
        guess = (*found, (count // place, stride))
        points = {i for i in points.union(_joint_carries(digits, start, place)) if place < i < count}
        wrong = next((i for i in sorted(points) if evaluate(digits, start + i) - base != evaluate(guess, i)), None)
        if wrong is None:
            return guess
        if wrong % place or count % wrong:
            return None
        found.append((wrong // place, stride))
        place = wrong


def _joint_carries(digits: Digits, start: int, place: int) -> Iterator[int]:
    """For each place of `digits`, the first multiples `i` of `place` at which `start + i` carries that far.

    A step's size depends only on how far it carries. Carries that go further still, on one side or the other, take
    at most three such multiples in a row, so the first four show every kind of step that occurs.
    """
    own = 1
    for extent, _ in digits:
        shared = gcd(own, place)
        if start % shared:
            return
        cycle = own // shared
        first = -start // shared * pow(place // shared, -1, cycle) % cycle or cycle
        yield from range(first * place, (first + 4 * cycle) * place, cycle * place)
        own *= extent
