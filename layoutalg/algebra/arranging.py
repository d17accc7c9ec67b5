"""Layouts that are made to a shape: compact in some order, or by repeating a block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from layoutalg.algebra.composition import compose
from layoutalg.algebra.digits import Digit, places_of
from layoutalg.algebra.layout import Layout, modes_of, nesting_of, require_layout, trusted, with_mode
from layoutalg.algebra.nesting import Mode, Nested, nest, nested_shape, size_of
from layoutalg.algebra.products import blocked_product
from layoutalg.diagnostics.arguments import integers, require_countable
from layoutalg.diagnostics.rules.algebra import AXES


def make_ordered_layout(shape: int | Sequence[Any], order: Sequence[int] | None = None) -> Layout:
    """The bijection onto `0 .. size - 1` in which mode `k` is the `order[k]`-th fastest. By default the first is.

    >>> make_ordered_layout((2, 3, 4), (2, 0, 1)).to_cute()
    '(2,3,4):(12,1,3)'
    """
    whole = nested_shape(shape)
    sizes = [size_of(mode) for mode in _top_level(whole)]
    require_countable(sizes, "a layout")
    ranks = tuple(range(len(sizes))) if order is None else integers(order, "the order")
    if sorted(ranks) != list(range(len(sizes))):
        raise AXES.error(f"the order {ranks} must give each of the {len(sizes)} modes a different place, from 0")
    places = places_of(size for _, size in sorted(zip(ranks, sizes, strict=True)))
    digits = (
        digit for mode, rank in zip(_top_level(whole), ranks, strict=True) for digit in _compact(mode, places[rank])
    )
    return with_mode(trusted((), ()), nest(tuple(digits), whole))


def make_layout_like(a: Layout, shape: Layout | int | Sequence[Any]) -> Layout:
    """The corner of `a` that has this shape, or this layout's: `r(i, j) == a(i, j, 0, ...)`.

    >>> make_layout_like(Layout.from_cute("(4,8,2):(2,8,64)"), (2, 4)).to_cute()
    '(2,4):(2,8)'
    """
    whole = nesting_of(shape) if isinstance(shape, Layout) else nested_shape(shape)
    modes = modes_of(compose(a, _top_level(whole)))[: len(_top_level(whole))]
    return with_mode(a, modes if isinstance(whole, tuple) or isinstance(modes[0], list) else modes[0])


def tile_to_shape(block: Layout, shape: int | Sequence[Any], order: Sequence[int] | None = None) -> Layout:
    """Copies of `block` that fill `shape`: its `blocked_product` with `make_ordered_layout(counts, order)`.

    As in CuTe, the block's swizzle then acts on all the copies as one.

    >>> tile_to_shape(Layout.from_cute("Sw<3,3,3> o (8,64):(64,1)"), (32, 128)).to_cute()
    'Sw<3,3,3> o ((8,4),(64,2)):((64,512),(1,2048))'
    """
    require_layout(block, "the block")
    sizes = tuple(map(size_of, _top_level(nested_shape(shape))))
    own = block.shape + (1,) * (len(sizes) - len(block.shape))
    if len(own) > len(sizes) or any(size % extent for size, extent in zip(sizes, own, strict=True)):
        raise AXES.error(f"the shape {sizes} is not a whole number of blocks of {block.shape}")
    if block.radices:
        raise AXES.error(f"a block has one output, not {block.outputs}")
    counts = make_ordered_layout([size // extent for size, extent in zip(sizes, own, strict=True)], order)
    plain = trusted(block.inputs, block.digits, nesting=nesting_of(block))
    modes: list[Mode] = modes_of(blocked_product(plain, counts))
    return with_mode(block, modes, block.inputs if len(modes) == len(block.inputs) else None)


def _top_level(shape: Nested) -> tuple[Nested, ...]:
    return shape if isinstance(shape, tuple) else (shape,)


def _compact(shape: Nested, stride: int) -> Iterator[Digit]:
    if not isinstance(shape, tuple):
        yield shape, stride
        return
    for member in shape:
        yield from _compact(member, stride)
        stride *= size_of(member)
