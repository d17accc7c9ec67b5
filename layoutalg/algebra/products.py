"""Division into tiles, and repetition of a tile. Each is a composition with a complement."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from math import gcd
from typing import NamedTuple

from layoutalg.algebra.complements import complement
from layoutalg.algebra.composition import compose
from layoutalg.algebra.fitting import Function, fit
from layoutalg.algebra.image import packed_bounds
from layoutalg.algebra.layout import (
    Layout,
    Tiler,
    flat_digits,
    is_sequence,
    mode_names,
    modes_of,
    nesting_of,
    require_layout,
    trusted,
    whole_mode,
    with_inputs,
    with_mode,
)
from layoutalg.algebra.linear import Matrix, from_matrix, matrix
from layoutalg.algebra.nesting import Mode, Nested, extents, leaves, nest
from layoutalg.algebra.tilers import Parts, as_tile, by_mode, each, parts_of, spread
from layoutalg.algebra.xor import width
from layoutalg.diagnostics.arguments import flag
from layoutalg.diagnostics.rules.algebra import OUT_OF_DOMAIN

_POINT = trusted((), ())


class Halves(NamedTuple):
    """The modes within a tile, and those that count tiles. Each operation below groups them in its own way."""

    result: Layout  # for its offset, swizzle and outputs
    inner: list[Mode]
    outer: list[Mode]
    zipped: list[Mode]  # each of the two as one mode
    logical: list[Mode]


def logical_divide(a: Layout, b: Tiler, *, extend: bool = False) -> Layout:
    """`a` as (point in a tile, tile): `r(i, j) == a(b(i) + c(j))`, where `c` is `complement(b, a.size)`.

    An integer `n` stands for `n:1`. A sequence divides input by input, and keeps the inputs; None leaves one alone.
    The tiles must cover `a` exactly, unless `extend` is set, which lets the last ones run past its end as in CuTe.

    >>> logical_divide(Layout.from_cute("(4,2,3):(2,1,8)"), Layout.from_cute("4:2")).to_cute()
    '((2,2),(2,3)):((4,1),(2,8))'
    """
    return _logical(a, b, _divide(a, b, extend))


def zipped_divide(a: Layout, b: Tiler, *, extend: bool = False) -> Layout:
    """`logical_divide`, regrouped into two inputs: all the modes within a tile, and all the others.

    >>> zipped_divide(Layout.from_cute("(8,6):(6,1)"), (4, 3)).to_cute()
    '((4,3),(2,2)):((6,1),(24,3))'
    """
    return _zipped(_divide(a, b, extend))


def tiled_divide(a: Layout, b: Tiler, *, extend: bool = False) -> Layout:
    """`zipped_divide`, with an input for each mode that counts tiles.

    >>> tiled_divide(Layout.from_cute("(8,6):(6,1)"), (4, 3)).to_cute()
    '((4,3),2,2):((6,1),24,3)'
    """
    return _tiled(_divide(a, b, extend))


def flat_divide(a: Layout, b: Tiler, *, extend: bool = False) -> Layout:
    """`tiled_divide`, with an input for each mode within a tile too.

    >>> flat_divide(Layout.from_cute("(8,6):(6,1)"), (4, 3)).to_cute()
    '(4,3,2,2):(6,1,24,3)'
    """
    return _flat(_divide(a, b, extend))


def logical_product(a: Layout, b: Tiler) -> Layout:
    """Copies of `a`, arranged as `b` says: `r(i, j) == a(i) + c(b(j))`, where `c` is a's complement, with `gaps`.

    An integer `n` stands for `n:1`. A sequence multiplies input by input, and keeps the inputs; None leaves one alone.

    >>> logical_product(Layout.from_cute("(2,2):(4,1)"), Layout.from_cute("6:1")).to_cute()
    '((2,2),(2,3)):((4,1),(2,8))'
    """
    return _logical(a, b, _multiply(a, b))


def zipped_product(a: Layout, b: Tiler) -> Layout:
    """`logical_product`, regrouped into two inputs: the modes that were multiplied, and all the others.

    >>> zipped_product(Layout.from_cute("(2,5):(5,1)"), (3, 4)).to_cute()
    '((2,5),(3,4)):((5,1),(1,5))'
    """
    return _zipped(_multiply(a, b))


def tiled_product(a: Layout, b: Tiler) -> Layout:
    """`zipped_product`, with an input for each mode that counts copies.

    >>> tiled_product(Layout.from_cute("(2,2):(1,2)"), Layout.from_cute("(3,4):(4,1)")).to_cute()
    '((2,2),3,4):((1,2),16,4)'
    """
    return _tiled(_multiply(a, b))


def flat_product(a: Layout, b: Tiler) -> Layout:
    """`tiled_product`, with an input for each of a's modes too.

    >>> flat_product(Layout.from_cute("(2,2):(1,2)"), Layout.from_cute("(3,4):(4,1)")).to_cute()
    '(2,2,3,4):(1,2,16,4)'
    """
    return _flat(_multiply(a, b))


def blocked_product(a: Layout, b: Layout) -> Layout:
    """`logical_product` with mode `k` made of a's mode `k` and then b's, so that each copy of `a` is one block.

    >>> blocked_product(Layout.from_cute("(2,5):(5,1)"), Layout.from_cute("(3,4):(1,3)")).to_cute()
    '((2,3),(5,4)):((5,10),(1,30))'
    """
    require_layout(b, "b")
    halves = _multiply(a, b)
    return _paired(a, halves.result, halves.inner, halves.outer)


def raked_product(a: Layout, b: Layout) -> Layout:
    """`logical_product` with mode `k` made of b's mode `k` and then a's, so that the copies of `a` interleave.

    >>> raked_product(Layout.from_cute("(2,5):(5,1)"), Layout.from_cute("(3,4):(1,3)")).to_cute()
    '((3,2),(4,5)):((10,5),(30,1))'
    """
    require_layout(b, "b")
    halves = _multiply(a, b)
    return _paired(a, halves.result, halves.outer, halves.inner)


def _logical(a: Layout, b: Tiler, halves: Halves) -> Layout:
    return with_mode(halves.result, halves.logical, a.inputs if is_sequence(b) else None)


def _zipped(halves: Halves) -> Layout:
    return with_mode(halves.result, halves.zipped)


def _tiled(halves: Halves) -> Layout:
    return with_mode(halves.result, [halves.zipped[0], *halves.outer])


def _flat(halves: Halves) -> Layout:
    return with_mode(halves.result, [*halves.inner, *halves.outer])


def _paired(a: Layout, result: Layout, fast: list[Mode], slow: list[Mode]) -> Layout:
    modes: list[Mode] = [[first, second] for first, second in zip_longest(fast, slow, fillvalue=(1, 0))]
    return with_mode(result, modes, a.inputs if len(modes) == len(a.inputs) else None)


def _halves(result: Layout, first: Layout, second: Layout) -> Halves:
    """`result` has the inputs of `first` and then of `second`, and takes their nesting."""
    count = len(first.inputs)
    modes = list(map(nest, result.digits, map(extents, modes_of(first) + modes_of(second))))
    inner, outer = modes[:count], modes[count:]
    zipped = [own[0] if isinstance(nesting_of(like), int) else own for own, like in ((inner, first), (outer, second))]
    return Halves(result, inner, outer, zipped, zipped)


def _halves_by_mode(result: Layout, parts: list[Parts], pairs: Iterator[list[Mode]]) -> Halves:
    """`pairs` has the inner and the outer mode of each part. One that is left alone counts among the outer modes."""
    inner: list[Mode] = []
    outer: list[Mode] = []
    logical: list[Mode] = []
    for part in parts:
        if isinstance(part, list):
            nested = _halves_by_mode(result, part, pairs)
            pair, both = nested.zipped, nested.logical
        else:
            pair = both = next(pairs)
        inner += pair[:-1]
        outer.append(pair[-1])
        logical.append(both if len(pair) == 2 else pair[0])
    return Halves(result, inner, outer, [inner, outer], logical)


def _divide(a: Layout, b: Tiler, extend: bool) -> Halves:
    require_layout(a, "a")
    extend = flag(extend, "extend")
    if is_sequence(b):
        return _divide_by_mode(a, parts_of(a, b), extend)
    tile = as_tile(b)
    both, shifts = _tiles_of(tile, a.size, "a", extend)
    return _halves(compose(a, both, extend=extend), tile, shifts)


def _divide_by_mode(a: Layout, parts: list[Parts], extend: bool) -> Halves:
    a = spread(a, parts)
    indices = []
    shapes: list[tuple[Nested, ...]] = []
    for part, extent in zip(each(parts), a.shape, strict=True):
        tile = part.tile or _POINT
        both, shifts = _tiles_of(tile, extent, part.name, extend)
        count = len(tile.inputs)
        indices.append(with_inputs(both, (sum(both.digits[:count], ()), sum(both.digits[count:], ()))))
        shapes.append((extents(whole_mode(tile)), nesting_of(shifts)) if part.tile else (extents(part.mode),))
    result = compose(*by_mode(a, parts, indices))
    halves = zip(result.digits[::2], result.digits[1::2], shapes, strict=True)
    pairs = (list(map(nest, (inner, outer)[-len(shape) :], shape)) for inner, outer, shape in halves)
    return _halves_by_mode(result, parts, pairs)


def _tiles_of(tile: Layout, size: int, what: str, extend: bool) -> tuple[Layout, Layout]:
    """The tile's modes followed by those that shift it across `size` points; and the latter alone."""
    shifts = complement(tile, size)
    both = _add(tile, shifts)
    covered = packed_bounds(both)[1] + 1
    if covered > size and not extend:
        raise OUT_OF_DOMAIN.error(
            f"whole tiles cover {covered} points, but {what} has {size}; extend=True lets them run past the end"
        )
    return both, shifts


def _multiply(a: Layout, b: Tiler) -> Halves:
    require_layout(a, "a")
    if not is_sequence(b):
        shifts = _shifts(a, as_tile(b))
        return _halves(_add(a, shifts), a, shifts)
    parts = parts_of(a, b)
    result = spread(a, parts)
    shapes: list[tuple[Nested, ...]] = []
    for part in each(parts):
        shifts = _shifts(with_inputs(a, (leaves(part.mode),)), part.tile) if part.tile else _POINT
        result = _add(result, with_inputs(shifts, (flat_digits(shifts),)))
        shapes.append((extents(part.mode), extents(whole_mode(shifts))) if part.tile else (extents(part.mode),))
    halves = zip(result.digits, result.digits[len(shapes) :], shapes, strict=False)
    return _halves_by_mode(result, parts, (list(map(nest, (own, copies), shape)) for own, copies, shape in halves))


def _shifts(a: Layout, b: Layout) -> Layout:
    """How far each copy lies from the first."""
    low, high = packed_bounds(a)
    free = complement(a, 2 * (high - low + 1) * max(packed_bounds(b)[1] + 1, 1), gaps=True)
    return compose(trusted(free.inputs, free.digits), b)


def _add(a: Layout, b: Layout) -> Layout:
    """The layout over a's inputs and then b's whose packed value is the sum of theirs."""
    names, shape = mode_names(len(a.inputs) + len(b.inputs)), a.shape + b.shape
    for swizzled, plain in ((a, b), (b, a)):
        unit = gcd(plain.offset, *(stride for extent, stride in flat_digits(plain) if extent > 1))
        if not plain.xor and unit % (1 << width(swizzled.xor)) == 0:
            return trusted(names, a.digits + b.digits, a.outputs, a.radices, a.offset + b.offset, swizzled.xor)
    first, second = matrix(a), matrix(b)
    if first and second and not first.support & second.support:
        both = Matrix(first.origin | second.origin, first.bases + second.bases)
        return from_matrix(both, names, shape, a.outputs, a.radices)
    size = a.size
    function = Function(names, shape, a.outputs, a.radices, lambda i: a.packed(i % size) + b.packed(i // size))
    return fit(function, "the sum of a swizzled layout and its shifts", (a.xor, b.xor))
