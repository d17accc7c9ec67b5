"""Questions about a layout's values. Each answer is exact."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from math import gcd, prod

from layoutalg.algebra.axes import Axis, positions, shape_of_outputs
from layoutalg.algebra.composition_general import output_bounds
from layoutalg.algebra.digits import Digits, bounds, merge, places_of
from layoutalg.algebra.f2 import Subspace, set_bits
from layoutalg.algebra.fitting import MAX_ENUMERATION, require_enumerable
from layoutalg.algebra.image import by_stride, collision, packed_bounds, solutions, without_swizzle
from layoutalg.algebra.layout import (
    Layout,
    Point,
    Shape,
    flat_digits,
    is_sequence,
    pack,
    point_at,
    require_layout,
    with_inputs,
)
from layoutalg.algebra.linear import Matrix, bit_strides, matrix
from layoutalg.algebra.xor import scramble, square, written
from layoutalg.diagnostics.arguments import integer, integers
from layoutalg.diagnostics.rules.algebra import AXES, TOO_LARGE


def cosize(a: Layout) -> int:
    """One more than the greatest packed value: the length of a buffer that `a` indexes.

    >>> cosize(Layout.from_cute("(4,8):(9,1)"))
    35
    """
    require_layout(a)
    return packed_bounds(a)[1] + 1


def is_injective(a: Layout) -> bool:
    """Whether no two points have the same value.

    >>> is_injective(Layout.from_cute("(3,2):(2,3)")), is_injective(Layout.from_cute("(4,3):(2,3)"))
    (True, False)
    """
    require_layout(a)
    return collision(a) is None


def is_surjective(a: Layout, shape: Shape | None = None) -> bool:
    """Whether the values are exactly the indices of an array of `shape`, by default the smallest that holds them.

    >>> is_surjective(Layout.from_cute("(4,8):(8,1)")), is_surjective(Layout.from_cute("(4,8):(8,1)"), 64)
    (True, False)
    """
    require_layout(a)
    wanted = None if shape is None else shape_of_outputs(a.outputs, shape)
    ranges = [output_bounds(a, at) for at in range(len(a.outputs))]
    box = tuple(high + 1 for _, high in ranges)
    if any(low for low, _ in ranges) or wanted not in (None, box) or prod(box) > a.size:
        return False
    if box[1:] == a.radices and matrix(a) is None and (plain := without_swizzle(a)):
        return _unbroken_reach(plain[1]) == prod(box)
    return _distinct_values(a) == prod(box)


def contiguous_run(a: Layout, axis: Axis | None = None) -> int:
    """The largest `n` such that `axis` falls into runs of `n` points that each have consecutive packed values.

    It is the widest vector that `a` can be read in, alignment aside. By default the runs lie along the flat index.

    >>> contiguous_run(Layout.from_cute("(8,64):(64,1)"), 1)
    64
    >>> contiguous_run(Layout.from_cute("Sw<3,3,3> o (8,64):(64,1)"), 1)
    8
    """
    require_layout(a)
    at = None if axis is None else positions((axis,), a.inputs)[0]
    along = merge(flat_digits(a) if at is None else a.digits[at])
    across = () if at is None else merge(sum(a.digits[:at] + a.digits[at + 1 :], ()))
    if not a.xor or not along:
        return along[0][0] if along and along[0][1] == 1 else 1
    lines = with_inputs(a, (along, across))
    if found := matrix(lines):
        return _run_of_matrix(found, lines.shape[0])
    return _run_by_breaks(lines)


def preimages(a: Layout, value: Point) -> list[tuple[int, ...]]:
    """The coordinates of every point with this value, in flat-index order: the slots and threads that hold an element.

    There may be at most 2**18 of them.

    >>> preimages(Layout({"slot": [(2, 1)], "lane": [(2, 0), (4, 2)]}), 5)
    [(1, 4), (1, 5)]
    """
    require_layout(a)
    coords = integers(value, "the value") if is_sequence(value) else (integer(value, "the value"),)
    if len(coords) != len(a.outputs):
        raise AXES.error(f"the value {value!r} must have an entry for each of the outputs {a.outputs}")
    if not all(0 <= coord < radix for coord, radix in zip(coords[1:], a.radices, strict=True)):
        return []
    indices = sorted(islice(_indices_of(a, pack(coords, a.radices)), MAX_ENUMERATION + 1))
    if len(indices) > MAX_ENUMERATION:
        raise TOO_LARGE.error(f"more than {MAX_ENUMERATION} points have the value {value!r}, too many to list")
    return [point_at(index, a.shape) for index in indices]


def _unbroken_reach(digits: Digits) -> int:
    """How many consecutive values the sums cover, from the least."""
    reach = 1
    for extent, stride in by_stride(digits):
        if stride > reach:
            break
        reach += (extent - 1) * stride
    return reach


def _distinct_values(a: Layout) -> int:
    if found := matrix(a):
        return found.distinct_values
    moving = with_inputs(a, (tuple(digit for digit in flat_digits(a) if digit[1]),))
    if collision(moving) is None:
        return moving.size
    require_enumerable(moving.size, "the number of distinct values")
    return len(set(moving.values()))


def _run_of_matrix(found: Matrix, extent: int) -> int:
    """A step that carries into bit `k` toggles the bases up to `k`. It must add 1, whatever the higher bits are."""
    before = found.origin
    for bit in range(extent.bit_length() - 1):
        following = found.origin ^ found.bases[bit]
        if following != before + 1 or any(basis & (before ^ following) for basis in found.bases[bit + 1 :]):
            return 1 << bit
        before ^= found.bases[bit]
    return extent


def _run_by_breaks(lines: Layout) -> int:
    """The common divisor of the places along the first input at which a value does not follow the one before."""
    (along, across), extent = lines.digits, lines.shape[0]
    involved = written(lines.xor) | sum(1 << bit for bit, image in enumerate(lines.xor) if image != 1 << bit)
    strides = [stride for _, stride in along[1:] + across]
    # Runs that lie below every bit that the swizzle involves are certain, so a few breaks may settle it.
    certain = gcd(involved & -involved, along[0][0], lines.offset, *strides) if along[0][1] == 1 else 1
    places = places_of(count for count, _ in along + across)
    starts = [
        place << bit for place, (n, _) in zip(places, along + across, strict=False) for bit in range(n.bit_length())
    ]
    run = extent
    for index in (start + step for start in (0, *starts) for step in (certain, 0)):
        if index < places[-1] and index % run and lines.packed(index) != lines.packed(index - 1) + 1:
            run = gcd(run, index)
        if run == certain:
            return run
    require_enumerable(places[-1], "the length of the runs")
    values = lines.values()
    return gcd(run, *(index for index in range(1, len(values)) if values[index] != values[index - 1] + 1))


def _indices_of(a: Layout, value: int) -> Iterator[int]:
    digits = merge(flat_digits(a))
    places = places_of(extent for extent, _ in digits)
    for total in _sums_of(a, digits, value):
        for chosen in solutions(digits, total - a.offset):
            yield sum(digit * place for digit, place in zip(chosen, places, strict=False))


def _sums_of(a: Layout, digits: Digits, value: int) -> list[int]:
    """The sums that the swizzle turns into `value`, leaving out bits that no sum has."""
    images = square(a.xor)
    low, high = bounds(digits, a.offset)
    strides = bit_strides(digits, a.offset)
    possible = -1 if low < 0 else (1 << high.bit_length()) - 1 if strides is None else low + sum(strides)
    mask = (1 << len(images)) - 1
    space = Subspace()
    dependent = [bit for bit in set_bits(possible & mask) if not space.add(images[bit], 1 << bit)]
    kernel = [space.coordinates(images[bit]) ^ 1 << bit for bit in dependent]
    missing, first = space.reduce(value & mask)
    if missing:
        return []
    require_enumerable(1 << len(kernel), "which sums the swizzle turns into the value")
    return [value & ~mask | first ^ scramble(kernel, choice) for choice in range(1 << len(kernel))]
