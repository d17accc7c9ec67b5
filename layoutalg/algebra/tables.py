"""Every value of a layout at once, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layoutalg.algebra.digits import Digits, bounds, merge
from layoutalg.algebra.layout import Layout, flat_digits, unpack
from layoutalg.algebra.xor import moves, width
from layoutalg.diagnostics.rules.algebra import TOO_LARGE

Table = NDArray[np.int64]
Steps = Sequence[tuple[int, tuple[int, ...]]]  # each digit's extent, and its stride in each output

MAX_TABLE = 1 << 26
VALUE_BITS = 62  # one bit short of int64, so that the difference of two values fits too
_LONG_ROW = 1024  # long enough that NumPy's cost for each row does not count
_MAX_RANK = 64  # NumPy's own limit


def table(layout: Layout) -> Table:
    if not layout.radices:
        return packed_table(layout)
    steps = _steps_by_output(layout)
    if steps is not None:
        return _outer_sums(unpack(layout.offset, layout.radices), steps).T
    values = packed_table(layout)
    columns = np.empty((len(layout.outputs), len(values)), np.int64)
    for at in range(len(layout.radices), 0, -1):
        quotients = values // layout.radices[at - 1]
        np.subtract(values, quotients * layout.radices[at - 1], out=columns[at])
        values = quotients
    columns[0] = values
    return columns.T


def grid(layout: Layout) -> Table:
    if len(layout.inputs) > _MAX_RANK:
        raise TOO_LARGE.error(f"an array has at most {_MAX_RANK} axes, and this layout has {len(layout.inputs)}")
    return packed_table(layout).reshape(layout.shape[::-1]).T


def packed_table(layout: Layout) -> Table:
    """The packed values in flat-index order."""
    steps = [(extent, (stride,)) for extent, stride in _checked_digits(layout)]
    return scramble_all(layout.xor, _outer_sums((layout.offset,), steps)[0])


def _steps_by_output(layout: Layout) -> Steps | None:
    """What each digit adds to each output, if nothing is swizzled and no output carries into another."""
    _checked_digits(layout)
    steps = [(extent, unpack(stride, layout.radices)) for extent, stride in flat_digits(layout) if extent > 1]
    start = unpack(layout.offset, layout.radices)
    for at, radix in enumerate(layout.radices, 1):
        if start[at] + sum((extent - 1) * strides[at] for extent, strides in steps) >= radix:
            return None
    return None if layout.xor else steps


def _outer_sums(start: tuple[int, ...], steps: Steps) -> Table:
    """One row of sums for each entry of `start`. The fast and the slow digits meet in a single pass over the result."""
    cut, fast_points = 0, 1
    while cut < len(steps) and fast_points < _LONG_ROW:
        fast_points *= steps[cut][0]
        cut += 1
    fast = _sums(start, steps[:cut])
    if cut == len(steps):
        return fast
    slow = _sums((0,) * len(start), steps[cut:])
    return (slow[:, :, None] + fast[:, None, :]).reshape(len(start), -1)


def _sums(start: tuple[int, ...], steps: Steps) -> Table:
    values = np.array(start, np.int64)[:, None]
    for extent, strides in steps:
        multiples = np.array(strides, np.int64)[:, None, None] * np.arange(extent)[:, None]
        values = (multiples + values[:, None, :]).reshape(len(start), -1)
    return values


def scramble_all(xor: Sequence[int], values: Table) -> Table:
    """`xor` applied to each value. Bits that move by the same distance move together, so a swizzle is one step."""
    result = values
    for distance, mask in moves(xor).items():
        result = result ^ ((values & mask) >> distance if distance >= 0 else (values & mask) << -distance)
    return result


def _checked_digits(layout: Layout) -> Digits:
    if layout.size > MAX_TABLE:
        raise TOO_LARGE.error(f"a table holds at most {MAX_TABLE} points, and this layout has {layout.size}")
    digits = merge(flat_digits(layout))
    low, high = bounds(digits, layout.offset)
    bits = max(max(-low, high, *layout.radices).bit_length(), width(layout.xor))
    if bits > VALUE_BITS:
        raise TOO_LARGE.error(f"a table holds values of at most {VALUE_BITS} bits, and this layout needs {bits}")
    return digits
