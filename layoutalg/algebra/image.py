"""The set of values that a layout takes, and the points that take a value."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from math import gcd, lcm

from layoutalg.algebra.digits import Digit, Digits, bounds, merge, period, places_of
from layoutalg.algebra.f2 import Subspace
from layoutalg.algebra.fitting import MAX_ENUMERATION, require_enumerable
from layoutalg.algebra.layout import OFFSET, Layout, flat_digits, trusted, with_inputs
from layoutalg.algebra.linear import matrix
from layoutalg.algebra.xor import Xor, inverse, scramble, width, written


def packed_bounds(layout: Layout) -> tuple[int, int]:
    """The least and the greatest packed value."""
    digits = flat_digits(layout)
    return _swizzled_bounds(digits, layout.offset, layout.xor) if layout.xor else bounds(digits, layout.offset)


@functools.lru_cache(maxsize=64)  # one operation asks several times
def _swizzled_bounds(digits: Digits, offset: int, xor: Xor) -> tuple[int, int]:
    low, high = bounds(digits, offset)
    if found := matrix(trusted(OFFSET, (digits,), offset=offset, xor=xor)):
        low = high = found.origin
        for vector in reversed(Subspace(found.bases).echelon()):
            low, high = min(low, low ^ vector), max(high, high ^ vector)
        return low, high
    # A swizzle keeps each value in its block, so only the sums in the first and the last block can give the bounds.
    block = 1 << written(xor).bit_length()
    return (
        min(scramble(xor, low + gap) for gap in _small_sums(digits, block - 1 - low % block)),
        max(scramble(xor, high - gap) for gap in _small_sums(digits, high % block)),
    )


def without_swizzle(layout: Layout) -> tuple[int, Digits] | None:
    """An offset and digits whose sums are the same set as the packed values, where the digits show that."""
    digits = flat_digits(layout)
    if not layout.xor:
        return layout.offset, digits
    if found := matrix(layout):
        vectors = Subspace(found.bases).echelon()
        least, taken = packed_bounds(layout)[0], 0
        for vector in (least, *vectors):
            if taken & vector:
                return None
            taken |= vector
        return least, tuple((2, vector) for vector in vectors)
    # An invertible swizzle permutes each block, so it leaves a set of whole blocks as it is.
    block, low = 1 << written(layout.xor).bit_length(), bounds(digits, layout.offset)[0]
    ascending = merge(by_stride(digits))
    if not ascending or ascending[0][1] != 1 or inverse(layout.xor) is None:
        return None
    whole = gcd(low, ascending[0][0], *(stride for _, stride in ascending[1:])) % block == 0
    return (low, ascending) if whole else None


def by_stride(digits: Sequence[Digit]) -> list[Digit]:
    """The digits that move, with positive strides, smallest first. From the least sum, they give the same set."""
    return sorted(((extent, abs(stride)) for extent, stride in digits if extent > 1 and stride), key=lambda d: d[::-1])


def one_period(layout: Layout, modulus: int) -> Layout:
    """A corner of the layout that has every remainder that its packed values leave."""
    modulus = lcm(modulus, 1 << width(layout.xor))
    digits = tuple((min(extent, period(stride, modulus)), stride) for extent, stride in merge(flat_digits(layout)))
    return with_inputs(layout, (digits,))


def peel_periods(layout: Layout) -> tuple[Layout, Digits]:
    """A core that the swizzle acts on, and digits that only shift it: each value is one of each, added."""
    modulus = 1 << width(layout.xor)
    core, shifts = [], []
    for extent, stride in merge(flat_digits(layout)):
        cycle = period(stride, modulus)
        count = extent if extent % cycle else cycle
        core.append((count, stride))
        shifts.append((extent // count, stride * count))
    return with_inputs(layout, (tuple(core),)), tuple(shifts)


def collision(layout: Layout) -> tuple[int, int] | None:
    """Two flat indices with the same value, or None if there are none."""
    if layout.xor and (found := matrix(layout)):
        space = Subspace()
        for bit, basis in enumerate(found.bases):
            if not space.add(basis, 1 << bit):
                return 0, space.coordinates(basis) ^ 1 << bit
        return None
    pair = _equal_sums(merge(flat_digits(layout)))
    if pair is not None or inverse(layout.xor) is not None:
        return pair
    require_enumerable(layout.size, "whether two points share a value")
    first: dict[int, int] = {}
    pairs = ((first.setdefault(value, index), index) for index, value in enumerate(layout.values()))
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def solutions(digits: Digits, total: int) -> Iterator[list[int]]:
    """Each choice of digits whose sum is `total`. Where strides do not overlap, the search never branches."""
    order = sorted(range(len(digits)), key=lambda at: abs(digits[at][1]))
    below = [(0, 0, 0)]  # the bounds and the common divisor of what the smaller strides can add
    for at in order:
        low, high = bounds([digits[at]])
        below.append((below[-1][0] + low, below[-1][1] + high, gcd(below[-1][2], digits[at][1])))
    if not digits:
        yield from [[]] * (total == 0)
        return
    chosen = [0] * len(digits)
    stack = [(total, iter(_choices(digits[order[-1]], total, *below[-2])))]
    steps = 0
    while stack:
        level = len(digits) - len(stack)
        left, choices = stack[-1]
        digit = next(choices, None)
        if digit is None:
            stack.pop()
            continue
        chosen[order[level]] = digit
        if level == 0:
            steps = 0
            yield chosen.copy()
            continue
        steps += 1
        require_enumerable(steps, "which digits add up to a value")
        left -= digit * digits[order[level]][1]
        stack.append((left, iter(_choices(digits[order[level - 1]], left, *below[level - 1]))))


def _choices(digit: Digit, total: int, low: int, high: int, divisor: int) -> range:
    """The values of `digit` that leave a multiple of `divisor` between `low` and `high`."""
    extent, stride = digit
    if not stride:
        return range(extent if low <= total <= high else 0)
    nearest, furthest = (high, low) if stride > 0 else (low, high)
    first, last = max(0, -((nearest - total) // stride)), min(extent - 1, (total - furthest) // stride)
    shared = gcd(stride, divisor)
    if total % shared:
        return range(0)
    cycle = divisor // shared or 1
    wanted = total // shared * pow(stride // shared, -1, cycle)
    return range(first + (wanted - first) % cycle, last + 1, cycle)


def _equal_sums(digits: Digits) -> tuple[int, int] | None:
    """Solves for the difference of two points: each digit of it lies strictly between minus and plus the extent."""
    places = places_of(extent for extent, _ in digits)
    for place, (_, stride) in zip(places, digits, strict=False):
        if not stride:
            return 0, place
    widened = tuple((2 * extent - 1, stride) for extent, stride in digits)
    for chosen in solutions(widened, sum((extent - 1) * stride for extent, stride in digits)):
        moves = [
            (digit - extent + 1) * place for digit, (extent, _), place in zip(chosen, digits, places, strict=False)
        ]
        if any(moves):
            ends = sum(move for move in moves if move > 0), -sum(move for move in moves if move < 0)
            return min(ends), max(ends)
    return None


def _small_sums(digits: Digits, limit: int) -> set[int]:
    """The distances of at most `limit` from the least sum to the others, which are also those from the greatest."""
    found = {0}
    for extent, stride in merge(by_stride(digits)):
        if stride > limit:
            break
        count = min(extent, limit // stride + 1)
        if len(found) * count > MAX_ENUMERATION:
            require_enumerable(len(found) * count, "the range of a swizzled layout")
        found = {total for gap in found for total in range(gap, min(gap + count * stride, limit + 1), stride)}
    return found
