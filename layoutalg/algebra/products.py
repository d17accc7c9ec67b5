"""Division into tiles, and repetition of a tile. Each is a composition with a complement."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest
from math import gcd

from layoutalg.algebra.complements import complement
from layoutalg.algebra.composition import compose
from layoutalg.algebra.digits import Digits
from layoutalg.algebra.fitting import Function, fit
from layoutalg.algebra.image import packed_bounds
from layoutalg.algebra.layout import (
    Layout,
    Tiler,
    flat_digits,
    is_sequence,
    mode_names,
    require_layout,
    trusted,
    with_inputs,
)
from layoutalg.algebra.linear import Matrix, from_matrix, matrix
from layoutalg.algebra.tilers import as_tile, by_mode, tiles_by_mode
from layoutalg.algebra.xor import width
from layoutalg.diagnostics.arguments import flag
from layoutalg.diagnostics.rules.algebra import OUT_OF_DOMAIN

Halves = tuple[Layout, tuple[Digits, ...], tuple[Digits, ...]]  # the result, its inner modes and its outer modes

_POINT = trusted((), ())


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


def blocked_product(a: Layout, b: Layout) -> Layout:
    """`logical_product` with mode `k` made of a's mode `k` and then b's, so that each copy of `a` is one block.

    >>> blocked_product(Layout.from_cute("(2,5):(5,1)"), Layout.from_cute("(3,4):(1,3)")).to_cute()
    '((2,3),(5,4)):((5,10),(1,30))'
    """
    require_layout(b, "b")
    result, own, copies = _multiply(a, b)
    return _paired(a, result, own, copies)


def raked_product(a: Layout, b: Layout) -> Layout:
    """`logical_product` with mode `k` made of b's mode `k` and then a's, so that the copies of `a` interleave.

    >>> raked_product(Layout.from_cute("(2,5):(5,1)"), Layout.from_cute("(3,4):(1,3)")).to_cute()
    '((3,2),(4,5)):((10,5),(30,1))'
    """
    require_layout(b, "b")
    result, own, copies = _multiply(a, b)
    return _paired(a, result, copies, own)


def _logical(a: Layout, b: Tiler, halves: Halves) -> Layout:
    return _paired(a, *halves) if is_sequence(b) else _zipped(halves)


def _zipped(halves: Halves) -> Layout:
    result, inner, outer = halves
    return with_inputs(result, (sum(inner, ()), sum(outer, ())))


def _tiled(halves: Halves) -> Layout:
    result, inner, outer = halves
    return with_inputs(result, (sum(inner, ()), *outer))


def _paired(a: Layout, result: Layout, fast: Iterable[Digits], slow: Iterable[Digits]) -> Layout:
    digits = tuple(first + second for first, second in zip_longest(fast, slow, fillvalue=()))
    return with_inputs(result, digits, a.inputs if len(digits) == len(a.inputs) else None)


def _halves(result: Layout, count: int) -> Halves:
    return result, result.digits[:count], result.digits[count:]


def _divide(a: Layout, b: Tiler, extend: bool) -> Halves:
    require_layout(a, "a")
    extend = flag(extend, "extend")
    if is_sequence(b):
        return _divide_by_mode(a, [tile or _POINT for tile in tiles_by_mode(a, b)], extend)
    tile = as_tile(b)
    return _halves(compose(a, _tiles_of(tile, a.size, "a", extend), extend=extend), len(tile.inputs))


def _divide_by_mode(a: Layout, tiles: list[Layout], extend: bool) -> Halves:
    indices = []
    for name, extent, tile in zip(a.inputs, a.shape, tiles, strict=True):
        indices.append(_zipped(_halves(_tiles_of(tile, extent, f"input {name!r}", extend), len(tile.inputs))))
    result = compose(*by_mode(a, indices))
    return result, result.digits[::2], result.digits[1::2]


def _tiles_of(tile: Layout, size: int, what: str, extend: bool) -> Layout:
    """The tile's modes, and then those that shift it across `size` points."""
    both = _add(tile, complement(tile, size))
    covered = packed_bounds(both)[1] + 1
    if covered > size and not extend:
        raise OUT_OF_DOMAIN.error(
            f"whole tiles cover {covered} points, but {what} has {size}; extend=True lets them run past the end"
        )
    return both


def _multiply(a: Layout, b: Tiler) -> Halves:
    require_layout(a, "a")
    if not is_sequence(b):
        return _halves(_add(a, _shifts(a, as_tile(b))), len(a.inputs))
    result = a
    for digits, tile in zip(a.digits, tiles := tiles_by_mode(a, b), strict=True):
        shifts = _shifts(with_inputs(a, (digits,)), tile) if tile else _POINT
        result = _add(result, with_inputs(shifts, (flat_digits(shifts),)))
    result, own, copies = _halves(result, len(a.inputs))
    # An input that is left alone counts among the outer modes.
    pairs = [(mode, more) if tile else ((), mode) for mode, more, tile in zip(own, copies, tiles, strict=True)]
    return result, tuple(inner for inner, _ in pairs), tuple(outer for _, outer in pairs)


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
