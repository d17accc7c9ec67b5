"""Finds the layout of a function. A few of its values fix the only candidate, which then has to match all the rest."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import gcd
from typing import NamedTuple

from layoutalg.algebra.digits import Digit, evaluate, merge, places_of
from layoutalg.algebra.factors import divisors, prime_factors
from layoutalg.algebra.layout import Layout, flat_digits, point_at, trusted, unpack
from layoutalg.algebra.linear import Matrix, from_matrix
from layoutalg.algebra.xor import Xor, inverse, is_power_of_two, scramble
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.algebra import NO_LAYOUT, UNDECIDED

MAX_ENUMERATION = 1 << 18
_VALUES_SHOWN = 8
_DIVISORS_IN_TURN = 48  # about what a bisection costs


class Function(NamedTuple):
    """What a layout is wanted for: its axes, and its packed value at each flat index."""

    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    outputs: tuple[str, ...]
    radices: tuple[int, ...]
    at: Callable[[int], int]

    @property
    def size(self) -> int:
        return places_of(self.shape)[-1]


def evaluator(layout: Layout) -> Callable[[int], int]:
    """`layout.packed`, without its checks, for many flat indices that are known to be in range."""
    digits, offset, xor = merge(flat_digits(layout)), layout.offset, layout.xor
    if xor:
        return lambda index: scramble(xor, offset + evaluate(digits, index))
    return lambda index: offset + evaluate(digits, index)


def require_enumerable(points: int, what: str) -> None:
    if points > MAX_ENUMERATION:
        raise UNDECIDED.error(
            f"{what} does not follow from the digits, and would take {points} points to settle; "
            f"at most {MAX_ENUMERATION} are visited"
        )


def fit(function: Function, what: str, swizzles: Sequence[Xor] = ()) -> Layout:
    """The layout of `function`. It has plain strides unless the operands had `swizzles`, which are then tried too."""
    plain = strided(function)
    wrong = _mismatch(function, plain, what)
    if wrong is None:
        return plain
    if any(swizzles):
        for candidate in _swizzled_candidates(function, swizzles):
            if _mismatch(function, candidate, what) is None:
                return candidate
    early = (index for index in range(min(wrong, _VALUES_SHOWN)) if plain.packed(index) != function.at(index))
    raise no_layout(function, plain, next(early, wrong), what, any(swizzles))


def strided(function: Function, xor: Xor = (), undo: Xor = (), *, persist: bool = False) -> Layout:
    """The only layout with this `xor`, which `undo` inverts, that can have the function's values.

    Once the digits so far are seen to be wrong, no more are read, and the rest have stride 0. So only its first wrong
    point, or the first among its `probes`, is a witness. With `persist`, all are read even so.
    """
    at = (lambda index: scramble(undo, function.at(index))) if undo else function.at
    origin = last = at(0)  # `last` is what the digits so far give at their last point
    place, fits = 1, True
    axes = []
    for extent in function.shape:
        digits = []
        while extent > 1 and fits:
            run, stride = _next_digit(at, origin, place, extent)
            digits.append((run, stride))
            place, extent, last = place * run, extent // run, last + (run - 1) * stride
            fits = persist or at(place - 1) == last
        axes.append((*digits, (extent, 0)) if extent > 1 else tuple(digits))
    return trusted(function.inputs, tuple(axes), function.outputs, function.radices, origin, xor)


def bitwise(function: Function, *, persist: bool = False) -> Layout | None:
    """The only layout that can have the function's values if they are an XOR over the bits of the coordinates."""
    origin = function.at(0)
    widths = [(extent - 1).bit_length() for extent in function.shape]
    places = places_of(function.shape)
    bases, index, value = [], 0, origin
    for place, extent, bits in zip(places, function.shape, widths, strict=False):
        for bit in range(bits):
            bases.append(function.at(place << bit) ^ origin)
            # The point with all these bits set exposes most other functions early.
            if 2 << bit <= extent and not persist:
                index, value = index + (place << bit), value ^ bases[-1]
                if function.at(index) != value:
                    return None
    if min(origin, *bases, 0) < 0:
        return None
    if is_power_of_two(places[-1]):
        return from_matrix(Matrix(origin, bases), *function[:4])
    fields = places_of(1 << bits for bits in widths)
    digits = tuple(((extent, field),) for extent, field in zip(function.shape, fields, strict=False))
    return trusted(function.inputs, digits, function.outputs, function.radices, fields[-1], (*bases, origin))


def no_layout(function: Function, plain: Layout, wrong: int, what: str, swizzled: bool) -> LayoutError:
    """The refusal, with its witness: an index at which the only candidate with plain strides is wrong."""

    def shown(value: int) -> str:
        return str(unpack(value, function.radices) if function.radices else value)

    values = ", ".join(shown(function.at(index)) for index in range(min(function.size, _VALUES_SHOWN)))
    point = f", which is {point_at(wrong, function.shape)}," if len(function.shape) > 1 else ""
    return NO_LAYOUT.error(
        f"{what} has no layout: it gives {values}{', ...' if function.size > _VALUES_SHOWN else ''}; "
        f"at {wrong}{point} the value is {shown(function.at(wrong))}, "
        f"but the only strides that could fit give {shown(plain.packed(wrong))}"
        + ("; no swizzle that was tried explains it" if swizzled else "")
    )


def quick_mismatch(function: Function, candidate: Layout) -> int | None:
    """An index at which the candidate is wrong, from among a few where that usually shows."""
    guess = evaluator(candidate)
    return next((index for index in probes(candidate) if guess(index) != function.at(index)), None)


def probes(layout: Layout) -> Iterator[int]:
    """The last point before each digit moves, in order, and then some that are spread out."""
    places = places_of(extent for extent, _ in flat_digits(layout))
    yield from (place - 1 for place in places)
    for step in range(1, min(places[-1], 24)):
        yield (step**3 * 0x9E3779B97F4A7C15 % (1 << 64) * places[-1]) >> 64


def _mismatch(function: Function, candidate: Layout, what: str) -> int | None:
    wrong = quick_mismatch(function, candidate)
    if wrong is not None:
        return wrong
    require_enumerable(function.size, what)
    return next((index for index, value in enumerate(candidate.values()) if value != function.at(index)), None)


def _swizzled_candidates(function: Function, swizzles: Iterable[Xor]) -> Iterator[Layout]:
    for xor in dict.fromkeys(swizzles):
        if undo := inverse(xor):
            yield strided(function, xor, undo)
    if found := bitwise(function):
        yield found


def _next_digit(at: Callable[[int], int], origin: int, place: int, extent: int) -> Digit:
    """A merged digit ends where the values first leave their line, and that can only be at a divisor of the extent."""
    stride = at(place) - origin

    def is_off(step: int) -> bool:
        return at(place * step) != origin + step * stride

    primes, multiple = prime_factors(extent), extent
    for tried, run in enumerate(divisors(extent, primes)):
        if run == extent or is_off(run):
            return run, stride
        if tried == _DIVISORS_IN_TURN and extent < sys.maxsize and is_off(extent - 1):
            # Values leave the line only where the digit wraps, so any such place is a multiple of its run.
            multiple = gcd(extent, bisect_left(range(extent), True, run, extent - 1, key=is_off))
            break
    return next(filter(is_off, divisors(multiple, primes)), extent), stride


def respelt(layout: Layout, swizzle: Xor = ()) -> Layout | None:
    """An equal layout whose `xor` is `swizzle`, which must be its own inverse. None if there is none."""
    function = Function(layout.inputs, layout.shape, layout.outputs, layout.radices, evaluator(layout))
    candidate = strided(function, swizzle, swizzle)
    return candidate if candidate == layout else None
