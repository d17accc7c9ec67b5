"""The values of a layout inside a box: what a view of a tile sees.

A box takes a window of each input, in any order. It need not have a layout of its own: elements 1 to 8 of
`(4,8):(1,10)` are at 1, 2, 3, 10, 11, 12, 13, 20, which no strides give. So these functions list values.
Nothing here loads NumPy; `tables.box_table` gives the same values as an array.
"""

from __future__ import annotations

from collections.abc import Sequence

from layoutalg.algebra.digits import bounds, evaluate, restrict
from layoutalg.algebra.layout import Layout
from layoutalg.algebra.xor import scramble

Window = tuple[int, int, int, *tuple[object, ...]]  # an input's position, a start and a size; the rest is ignored
Box = Sequence[Window]


def box_values(layout: Layout, box: Box) -> list[int]:
    """The packed values in the box, with the last window fastest. An input that has no window stays at 0.

    >>> box_values(Layout({"i": [(4, 1), (8, 10)], "j": [(2, 100)]}), [(1, 0, 2), (0, 3, 2)])
    [3, 10, 103, 110]
    """
    values = [layout.offset]
    for window in box:
        steps = _steps(layout, window)
        values = [value + step for value in values for step in steps]
    return [scramble(layout.xor, value) for value in values] if layout.xor else values


def box_spread(layout: Layout, box: Box) -> int:
    """The greatest of `box_values` less the least. Without a swizzle, each window adds its own spread."""
    if layout.xor:
        values = box_values(layout, box)
        return max(values) - min(values)
    total = 0
    for window in box:
        regular = restrict(layout.digits[window[0]], *window[1:3])
        steps = bounds(regular[1]) if regular else _steps(layout, window)
        total += max(steps) - min(steps)
    return total


def _steps(layout: Layout, window: Window) -> list[int]:
    axis, start, size, *_ = window
    return [evaluate(layout.digits[axis], at) for at in range(start, start + size)]
