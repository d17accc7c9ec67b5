"""Whether two layouts have the same values, and where they first do not."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from math import lcm, prod

from layoutalg.algebra.composition_general import repack
from layoutalg.algebra.digits import Digits, evaluate, extent_of, merge, period, places_of, refine
from layoutalg.algebra.fitting import probes, require_enumerable
from layoutalg.algebra.layout import Layout, flat_digits, point_at, require_layout
from layoutalg.algebra.linear import bit_strides
from layoutalg.algebra.xor import inverse, next_power_of_two, trim, width
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.algebra import AXES

_EARLY_POINTS = 256  # compared even where there are too many to compare them all


def first_difference(a: Layout, b: Layout) -> tuple[int, ...] | None:
    """The coordinates of the first point, in flat-index order, at which `a` and `b` differ. None if there is none.

    They must have the same shape and equally many outputs. Names do not count.

    >>> first_difference(Layout.from_cute("(4,4):(1,4)"), Layout.from_cute("(4,(2,2)):(1,(4,9))"))
    (0, 2)
    """
    require_layout(a, "a")
    require_layout(b, "b")
    if a.shape != b.shape or len(a.outputs) != len(b.outputs):
        raise AXES.error(
            f"a has shape {a.shape} and outputs {a.outputs}, but b has shape {b.shape} and outputs {b.outputs}"
        )
    index = _first_index(a, b)
    return None if index is None else point_at(index, a.shape)


def same_values(a: Layout, b: Layout) -> bool:
    try:
        return _first_index(a, b) is None
    except LayoutError:
        # Any difference settles equality, even where the first cannot be found.
        if _first_among(a, b, probes(a)) is None:
            raise
        return False


def _first_index(a: Layout, b: Layout) -> int | None:
    if a.radices != b.radices:
        radices = tuple(next_power_of_two(max(pair)) for pair in zip(a.radices, b.radices, strict=True))
        a, b = repack(a, radices) or a, repack(b, radices) or b
    own, other = merge(flat_digits(a)), merge(flat_digits(b))
    if a.radices == b.radices and trim(a.xor) == trim(b.xor) and inverse(a.xor) is not None:
        # Sums of digits first differ where one of them starts a digit.
        starts = {0, *places_of(extent for extent, _ in own), *places_of(extent for extent, _ in other)}
        return _first_among(a, b, sorted(starts)[:-1])
    first, second = refine(own, other), refine(other, own)
    if first is None or second is None:
        return _first_in_box(a, b, ((a.size, 1),), [])
    places = places_of(extent for extent, _ in first)
    if a.radices == b.radices and None not in (bit_strides(first, a.offset), bit_strides(second, b.offset)):
        # Both are XORs over the same bits, so they first differ where just one bit is set.
        pairs = zip(first, places, strict=False)
        return _first_among(a, b, [0, *(p << bit for (n, _), p in pairs for bit in range((n - 1).bit_length()))])
    return _first_by_periods(a, b, first, second, places)


def _first_by_periods(a: Layout, b: Layout, first: Digits, second: Digits, places: list[int]) -> int | None:
    """After a period, a digit has only added a constant to each layout. So one period and one step more suffice."""
    moduli = [lcm(1 << width(x.xor), 1 if a.radices == b.radices else prod(x.radices)) for x in (a, b)]
    box, steps = [], []
    for (extent, own), (_, other), place in zip(first, second, places, strict=False):
        cycle = lcm(period(own, moduli[0]), period(other, moduli[1]))
        box.append((min(extent, cycle), place))
        if cycle < extent:
            steps.append(cycle * place)
    return _first_in_box(a, b, tuple(box), steps)


def _first_in_box(a: Layout, b: Layout, box: Digits, steps: list[int]) -> int | None:
    """The first difference among the indices that are sums of `box`, which increase, or are among `steps`."""
    moving = merge(box)
    indices: Iterator[int] = heapq.merge((evaluate(moving, at) for at in range(extent_of(box))), steps)
    early = _first_among(a, b, islice(indices, _EARLY_POINTS))
    if early is not None:
        return early
    require_enumerable(extent_of(box), "where these layouts first differ")
    return _first_among(a, b, indices)


def _first_among(a: Layout, b: Layout, indices: Iterable[int]) -> int | None:
    return next((index for index in indices if a(index) != b(index)), None)
