"""Inverses of layouts with several outputs, offsets, swizzles or overlapping strides."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from layoutalg.algebra.composition import compose
from layoutalg.algebra.composition_general import pointwise, repack
from layoutalg.algebra.digits import Digit, Digits, evaluate, grow, merge, places_of, restrict
from layoutalg.algebra.f2 import Subspace
from layoutalg.algebra.fitting import MAX_ENUMERATION, Function, evaluator, fit, probes
from layoutalg.algebra.image import collision
from layoutalg.algebra.layout import OFFSET, Layout, as_modes, output_places, point_at, trusted, unpack, with_inputs
from layoutalg.algebra.linear import Matrix, from_matrix, matrix
from layoutalg.algebra.xor import inverse, is_power_of_two, next_power_of_two, written
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.algebra import NO_INVERSE, NOT_INJECTIVE

if TYPE_CHECKING:
    from layoutalg.algebra.inverses import Step


class Target(NamedTuple):
    """The outputs of an inverse, and what one step along each of a's inputs adds to their packed value."""

    outputs: tuple[str, ...]
    radices: tuple[int, ...]
    places: list[int]


class Column(NamedTuple):
    """One output of `a`: its value at a's least point, and the digits that move it, in its own unit."""

    start: int
    steps: list[Step]


def invert(a: Layout, coordinates: bool, left: bool) -> Layout:
    flat = a.outputs == OFFSET and not coordinates
    if left and (pair := collision(a)):
        first, second = (point_at(index, a.shape) for index in pair)
        raise NOT_INJECTIVE.error(f"the points {first} and {second} both have the value {a(pair[0])}")
    if flat or not a.inputs:
        target = Target(OFFSET, (), places_of(a.shape)[:-1])
    else:
        # A swizzle can move to the far side of the inverse only if each coordinate has bits of its own there.
        radices = tuple(map(next_power_of_two, a.shape[1:])) if a.xor else a.shape[1:]
        target = Target(a.inputs, radices, output_places(radices))
    result = _of_swizzled(a, target, left) if a.xor else _of_plain(a, target, left)
    return with_inputs(result, as_modes(merge(result.digits[0]))) if flat else result


def _of_plain(a: Layout, target: Target, left: bool) -> Layout:
    origin, columns = _columns(a, target)
    if not left:
        return _assemble(a, target, origin, [_right_digits(*named) for named in zip(a.outputs, columns, strict=True)])
    if columns[0].start < 0:
        raise NO_INVERSE.error(f"{a.outputs[0]!r} goes down to {columns[0].start}, and no layout has a point below 0")
    for aligned in (False, True):
        candidate = _assemble(a, target, origin, [_left_digits(column, aligned) for column in columns])
        if _undoes(candidate, a, _identity(a, target)):
            return candidate
    strides = [stride for column in columns for stride, _, _ in column.steps]
    raise NO_INVERSE.error(
        f"the strides {strides}, from the offset {a.offset}, do not nest: no digits were found that read the point "
        "back from its value"
    )


def _identity(a: Layout, target: Target) -> Layout:
    digits = tuple(((extent, place),) for extent, place in zip(a.shape, target.places, strict=True))
    return trusted(a.inputs, digits, target.outputs, target.radices)


def _undoes(candidate: Layout, a: Layout, identity: Layout) -> bool:
    # A few points expose most wrong candidates, far sooner than a composition that fails.
    round_trip, wanted = pointwise(candidate, a), evaluator(identity)
    try:
        return all(round_trip(i) == wanted(i) for i in probes(a)) and compose(candidate, a) == identity
    except LayoutError:
        return False


def _assemble(a: Layout, target: Target, origin: int, parts: list[tuple[int, Digits]]) -> Layout:
    digits = tuple(merge(digits) for _, digits in parts)
    return trusted(a.outputs, digits, target.outputs, target.radices, origin + sum(base for base, _ in parts))


def _columns(a: Layout, target: Target) -> tuple[int, list[Column]]:
    """The inverse's value at a's least point, and each digit under the slowest output that it moves."""
    least, origin = a.offset, 0
    steps: list[Step] = []
    for digits, place in zip(a.digits, target.places, strict=True):
        for extent, stride in merge(digits):
            if stride < 0:
                least, origin = least + (extent - 1) * stride, origin + (extent - 1) * place
            if stride:
                steps.append((abs(stride), extent, place if stride > 0 else -place))
            place *= extent
    columns = [Column(start, []) for start in unpack(least, a.radices)]
    for step in steps:
        for at, piece in _pieces(a, step):
            columns[at].steps.append(piece)
    for name, column, radix in zip(a.outputs[1:], columns[1:], a.radices, strict=True):
        if column.start + sum((extent - 1) * stride for stride, extent, _ in column.steps) >= radix:
            raise _carries(name, radix)
    for column in columns:
        column.steps.sort()
    return origin, columns


def _pieces(a: Layout, step: Step) -> Iterator[tuple[int, Step]]:
    """One digit, cut where it passes from one output to the next."""
    stride, extent, weight = step
    for at in range(len(a.radices), 0, -1):
        radix = a.radices[at - 1]
        if stride % radix == 0:
            stride //= radix
        elif (extent - 1) * stride < radix:
            yield at, (stride, extent, weight)
            return
        elif radix % stride == 0 and extent % (piece := radix // stride) == 0:
            yield at, (stride, piece, weight)
            stride, extent, weight = 1, extent // piece, weight * piece
        else:
            raise _carries(a.outputs[at], radix)
    yield 0, (stride, extent, weight)


def _carries(output: str, radix: int) -> LayoutError:
    return NO_INVERSE.error(
        f"a digit runs across the end of output {output!r}, of extent {radix}, so the outputs cannot be read back "
        "one by one; compose a row-major layout with this one, and invert that"
    )


def _right_digits(name: str, column: Column) -> tuple[int, Digits]:
    """The longest chain of digits in which each, cut short if need be, ends at the stride of the next."""
    if column.start > 0:
        raise NO_INVERSE.error(f"{name!r} starts at {column.start}, so no point has the value 0")
    chains: dict[int, Digits] = {1: ()}  # by the number of values that they cover
    for stride, extent, weight in column.steps:
        if stride in chains:
            ends = {later // stride for later, _, _ in column.steps if later % stride == 0} | {extent}
            for end in ends:
                if end <= extent:
                    chains.setdefault(stride * end, (*chains[stride], (end, weight)))
    digits = chains[max(chains)]
    count = max(chains) + column.start
    for place in places_of(extent for extent, _ in digits):
        for length in (count - count % place, min(count, place - -column.start % place)):
            if length > 1 and (window := restrict(digits, -column.start, length)):
                return window
    if count < 1:
        raise NO_INVERSE.error(f"the run of values of {name!r} from {column.start} stops before 0")
    return evaluate(digits, -column.start), ()


def _left_digits(column: Column, aligned: bool) -> tuple[int, Digits]:
    """A candidate with one digit for each of a's, whose place is the stride rounded down until the places nest."""
    digits: list[Digit] = []
    below, used, weight = 1, 1, 0
    for stride, extent, wanted in column.steps:
        unit = below * used if aligned else below
        place = max(below, stride - stride % unit)
        digits.append((place // below, weight))
        below, used, weight = place, extent, wanted - evaluate(digits, stride - place)
    highest = column.start + sum((extent - 1) * stride for stride, extent, _ in column.steps)
    digits.append((highest // below + 1, weight))
    return -evaluate(digits, column.start), tuple(digits)


def _of_swizzled(a: Layout, target: Target, left: bool) -> Layout:
    binary = repack(a, tuple(map(next_power_of_two, a.radices))) if is_power_of_two(a.size) else None
    if binary and (found := matrix(binary)):
        return _of_matrix(binary, found, target, left)
    try:
        return _unswizzle_first(a, target, left)
    except LayoutError as error:
        refusal = error
    if not a.radices and a.size <= MAX_ENUMERATION:
        return _by_enumeration(a, target, left)
    raise NO_INVERSE.error(_SWIZZLE_FIRST + _hint(target)) from refusal


_SWIZZLE_FIRST = "the inverse would have to undo the swizzle before it splits a value into digits, not after"


def _hint(target: Target) -> str:
    return "; with coordinates=True it may not have to" if target.outputs == OFFSET and len(target.places) > 1 else ""


def _of_matrix(a: Layout, found: Matrix, target: Target, left: bool) -> Layout:
    tags = [place << bit for extent, place in zip(a.shape, target.places, strict=True) for bit in _bits(extent)]
    space = Subspace()
    for basis, tag in zip(found.bases, tags, strict=True):
        space.add(basis, tag)
    places = output_places(a.radices)
    extents = (next_power_of_two(found.support // places[0] + 1), *a.radices)
    if left:
        for bit in _bits(prod(extents)):
            space.add(1 << bit, tag=0)
    missing, origin = space.reduce(found.origin)
    if missing:
        raise NO_INVERSE.error(f"the values start at {a(0)}, and no point has the value 0")
    bases: list[int] = []
    shape = []
    for extent, place in zip(extents, places, strict=True):
        solved = [space.reduce(place << bit) for bit in _bits(extent)]
        count = next((bit for bit, (missing, _) in enumerate(solved) if missing), len(solved))
        bases += [tag for _, tag in solved[:count]]
        shape.append(1 << count)
    return from_matrix(Matrix(origin, bases), a.outputs, shape, target.outputs, target.radices)


def _bits(extent: int) -> range:
    return range(extent.bit_length() - 1)


def _unswizzle_first(a: Layout, target: Target, left: bool) -> Layout:
    undo = inverse(a.xor)
    if undo is None:
        raise NO_INVERSE.error("the swizzle loses information")
    plain = _of_plain(trusted(a.inputs, a.digits, a.outputs, a.radices, a.offset), target, left)
    if left and not a.radices:
        plain = with_inputs(plain, (grow(plain.digits[0], 1, 1 << written(undo).bit_length()),), plain.inputs)
    digits = tuple(((extent, place),) for extent, place in zip(plain.shape, output_places(a.radices), strict=True))
    return compose(plain, trusted(a.outputs, digits, a.outputs, a.radices, xor=undo))


def _by_enumeration(a: Layout, target: Target, left: bool) -> Layout:
    """Fits a layout to the first points of the values 0, 1, ..., as far as they go."""
    points = _identity(a, target).values()
    point_of = dict(zip(reversed(a.values()), reversed(points), strict=True))
    count = next(value for value in range(a.size + 1) if value not in point_of)
    if not count and not left:
        raise NO_INVERSE.error(f"the values start at {a(0)}, and no point has the value 0")
    if not left or count == a.size:
        function = Function(a.outputs, (count,), target.outputs, target.radices, point_of.__getitem__)
        try:
            return fit(function, "the inverse", (inverse(a.xor) or a.xor,))
        except LayoutError as error:
            raise NO_INVERSE.error(f"{error.report.problems[0].message}{_hint(target)}") from None
    raise NO_INVERSE.error(_SWIZZLE_FIRST + _hint(target))
