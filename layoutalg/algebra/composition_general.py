"""Composition where `substitute` does not apply: inner swizzles, unequal radices, carries and negative strides."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from layoutalg.algebra.bases import continued
from layoutalg.algebra.digits import Digits, bounds, evaluate, grow, merge, places_of, refine, restrict, split
from layoutalg.algebra.f2 import set_bits
from layoutalg.algebra.fitting import Function, evaluator, fit, require_enumerable, strided
from layoutalg.algebra.image import one_period, packed_bounds, without_swizzle
from layoutalg.algebra.layout import (
    OFFSET,
    Layout,
    flat_digits,
    output_places,
    point_at,
    trusted,
    with_inputs,
    with_outputs,
)
from layoutalg.algebra.linear import Matrix, from_matrix, matrix, tidy
from layoutalg.algebra.substitution import substitute
from layoutalg.algebra.xor import Xor, after, is_power_of_two, scramble, trim, width, written
from layoutalg.diagnostics.rules.algebra import AXES, OUT_OF_DOMAIN


def compose_general(a: Layout, b: Layout, extend: bool, what: str = "a(b(i))") -> Layout:
    a = _in_order_of_outputs(a, b)
    a = _covering(a, b, extend)
    result = _by_digits(a, b)
    if result is not None:
        return result
    return fit(Function(b.inputs, b.shape, a.outputs, a.radices, pointwise(a, b)), what, (a.xor, b.xor))


def pointwise(a: Layout, b: Layout) -> Callable[[int], int]:
    """The packed `a(b(i))`, where a's inputs are b's outputs, in order, and every value of `b` is a point of `a`."""
    outer, inner = evaluator(a), evaluator(b)
    if not b.radices:
        return lambda index: outer(inner(index))
    # b's packed value has its last output fastest, and a's flat index its first input.
    places = places_of(a.shape)[:-1]
    to_flat = tuple(zip((a.shape[0], *b.radices), places, strict=True))[::-1]
    return lambda index: outer(evaluate(to_flat, inner(index)))


def repack(layout: Layout, radices: tuple[int, ...]) -> Layout | None:
    """An equal layout with other radices, which must exceed the values. None if the digits do not show one."""
    if radices == layout.radices:
        return layout
    if packed_bounds(layout)[0] < 0:
        return None
    moved = _weigh_outputs(layout, output_places(radices))
    return None if moved is None else with_outputs(moved, layout.outputs, radices)


def output_bounds(layout: Layout, output: int) -> tuple[int, int]:
    """The least and the greatest value of one output."""
    if output and layout.xor and (plain := without_swizzle(layout)):
        layout = trusted(OFFSET, (plain[1],), layout.outputs, layout.radices, plain[0])
    place = output_places(layout.radices)[output]
    low, high = packed_bounds(layout)
    if output == 0:
        return low // place, high // place
    alone = _weigh_outputs(layout, [int(at == output) for at in range(len(layout.outputs))]) if low >= 0 else None
    if alone is not None:
        return packed_bounds(alone)
    radix = layout.radices[output - 1]
    part = one_period(layout, place * radix)
    require_enumerable(part.size, f"the range of output {layout.outputs[output]!r}")
    values = {value // place % radix for value in part.values()}
    return min(values), max(values)


def _weigh_outputs(layout: Layout, weights: list[int]) -> Layout | None:
    """The sum of the outputs, none of them negative, each times its weight."""
    extents = (packed_bounds(layout)[1] // prod(layout.radices) + 1, *layout.radices)
    digits = tuple(zip(extents, weights, strict=True))[::-1]
    return _over_packed(trusted(OFFSET, (digits,)), layout)


def _in_order_of_outputs(a: Layout, b: Layout) -> Layout:
    """`a` with exactly one input for each output of `b`, in their order."""
    if b.outputs == OFFSET:
        return with_inputs(a, (flat_digits(a),), OFFSET)
    if sorted(a.inputs) != sorted(b.outputs):
        raise AXES.error(f"b's outputs {b.outputs} cannot feed a's inputs {a.inputs}: the names differ")
    return with_inputs(a, tuple(a.digits[a.inputs.index(name)] for name in b.outputs), b.outputs)


def _covering(a: Layout, b: Layout, extend: bool) -> Layout:
    """`a`, once it is known that every value of `b` is one of its points."""
    shape = list(a.shape)
    for at, (name, extent) in enumerate(zip(a.inputs, a.shape, strict=True)):
        if (at and b.radices[at - 1] <= extent) or _clearly_below(b, at, extent):
            continue
        low, high = output_bounds(b, at)
        if low < 0 or (high >= extent and not extend):
            limit = f"a has {extent} points" if name == "offset" else f"a's input {name!r} has extent {extent}"
            hint = "" if low < 0 else "; extend=True continues a's slowest digit, as CuTe does"
            raise OUT_OF_DOMAIN.error(f"b reaches {low if low < 0 else high}, but {limit}{hint}")
        shape[at] = high + 1
    return continued(a, shape)


def _clearly_below(b: Layout, output: int, extent: int) -> bool:
    """A quick proof that an output of a swizzled `b` stays in range, even if every bit that can change is set."""
    digits, place = flat_digits(b), output_places(b.radices)[output]
    low, high = bounds(digits, b.offset)
    if not b.xor or low < 0 or not all(map(is_power_of_two, b.radices)):
        return False
    changed = written(b.xor)
    if output:
        modulus = place * b.radices[output - 1]
        high = bounds([(count, stride % modulus) for count, stride in digits], b.offset % modulus)[1]
        changed %= modulus
    return (high | ((1 << changed.bit_length()) - 1)) // place < extent


def _by_digits(a: Layout, b: Layout) -> Layout | None:
    """Makes a's extents agree with b's radices, or else the other way round."""
    inner = [restrict(grow(axis, radix), 0, radix) for axis, radix in zip(a.digits[1:], b.radices, strict=True)]
    if all(inner):
        digits = sum((window[1] for window in reversed(inner) if window), ()) + a.digits[0]
        if (result := _over_packed(with_inputs(a, (digits,)), b)) is not None:
            return result
    repacked = repack(b, a.shape[1:]) if b.radices != a.shape[1:] else None
    return None if repacked is None else _over_packed(with_inputs(a, (sum(a.digits[::-1], ()),)), repacked)


def _over_packed(a: Layout, b: Layout) -> Layout | None:
    """`a`, which has one input, at b's packed value."""
    if b.xor:
        return _after_swizzle(a, b)
    outer = merge(a.digits[0])
    return substitute(a, outer, b) or _without_carries(a, outer, b)


def _without_carries(a: Layout, outer: Digits, b: Layout) -> Layout | None:
    """Splits b's digits where the result's must start, and proves that each then moves a's digits in a straight line.

    Unlike `substitute`, a digit may move several of a's at once, and some of them down.
    """
    inner = flat_digits(b)
    sum_at = Function(b.inputs, b.shape, OFFSET, (), lambda index: evaluate(outer, b.offset + evaluate(inner, index)))
    candidate = strided(sum_at)
    extents = [extent for extent, _ in outer]
    start = point_at(b.offset, extents)
    low, high = list(start), list(start)
    result = []
    for own, wanted in zip(b.digits, candidate.digits, strict=True):
        pieces = refine(merge(own), wanted)
        if pieces is None:
            return None
        for count, step in pieces:
            for at, digit in enumerate(point_at(b.offset + step, extents)):
                (high if digit > start[at] else low)[at] += (count - 1) * (digit - start[at])
        result.append(tuple((count, evaluate(outer, b.offset + step) - candidate.offset) for count, step in pieces))
    if any(least < 0 or most >= extent for least, most, extent in zip(low, high, extents, strict=True)):
        return None
    return trusted(b.inputs, tuple(result), a.outputs, a.radices, a.offset + candidate.offset, a.xor)


def _after_swizzle(a: Layout, b: Layout) -> Layout | None:
    inner = matrix(b)
    outer = matrix(a) if inner else None
    if inner and outer:
        bases = [scramble(outer.bases, basis) for basis in inner.bases]
        product = Matrix(outer.origin ^ scramble(outer.bases, inner.origin), bases)
        return from_matrix(product, b.inputs, b.shape, a.outputs, a.radices)
    low, high = bounds(flat_digits(b), b.offset)
    if low < 0:
        return None
    xor = trim(b.xor[: high.bit_length()])
    digits = grow(a.digits[0], high + 1, 1 << width(xor))
    moved = _move_outward(xor, digits, a.offset)
    if moved is None:
        return None
    swizzled = trusted(a.inputs, (digits,), a.outputs, a.radices, a.offset, after(a.xor, moved))
    result = _over_packed(swizzled, trusted(b.inputs, b.digits, offset=b.offset))
    return None if result is None else tidy(result)


def _move_outward(xor: Xor, digits: Digits, offset: int) -> Xor | None:
    """The map `y` with `offset + f(xor(v)) == y(offset + f(v))`, if `f` just moves each bit that `xor` involves."""
    parts = split(digits, 1 << width(xor))
    if parts is None:
        return None
    strides = [stride << bit for extent, stride in parts[0] for bit in range(extent.bit_length() - 1)]

    def is_only_moved(bit: int) -> bool:
        own = strides[bit]
        others = [*((2, stride) for at, stride in enumerate(strides) if at != bit), *parts[1], (2, offset)]
        return is_power_of_two(own) and sum((extent - 1) * (stride % (2 * own)) for extent, stride in others) < own

    images: dict[int, int] = {}
    involved: set[int] = set()
    for source, image in enumerate(xor):
        if targets := [bit for bit in set_bits(image ^ (1 << source)) if strides[bit]]:
            involved.update(targets, (source,))
            images[strides[source]] = strides[source] ^ sum(strides[bit] for bit in targets)
    if not all(map(is_only_moved, involved)):
        return None
    return tuple(images.get(1 << bit, 1 << bit) for bit in range(max(images, default=0).bit_length()))
