"""Every value of a layout at once, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layoutalg.algebra.digits import Digits, bounds, merge
from layoutalg.algebra.layout import Layout, flat_digits
from layoutalg.algebra.xor import width
from layoutalg.diagnostics.rules.algebra import TOO_LARGE

Table = NDArray[np.int64]

MAX_TABLE = 1 << 26
_VALUE_BITS = 62  # one bit short of int64, so that the difference of two values fits too
_MAX_RANK = 64  # NumPy's own limit


def table(layout: Layout) -> Table:
    values = packed_table(layout)
    if not layout.radices:
        return values
    columns = np.empty((len(layout.outputs), len(values)), np.int64)
    for at in range(len(layout.radices), 0, -1):
        values, columns[at] = np.divmod(values, layout.radices[at - 1])
    columns[0] = values
    return columns.T


def grid(layout: Layout) -> Table:
    if len(layout.inputs) > _MAX_RANK:
        raise TOO_LARGE.error(f"an array has at most {_MAX_RANK} axes, and this layout has {len(layout.inputs)}")
    return packed_table(layout).reshape(layout.shape[::-1]).T


def packed_table(layout: Layout) -> Table:
    """The packed values in flat-index order."""
    digits = _checked_digits(layout)
    values = np.array([layout.offset], np.int64)
    for extent, stride in digits:
        values = (np.arange(extent)[:, None] * stride + values).ravel()
    return scramble_all(layout.xor, values)


def scramble_all(xor: Sequence[int], values: Table) -> Table:
    """`xor` applied to each value. Bits that move by the same distance move together, so a swizzle is one step."""
    masks: dict[int, int] = {}
    for source, image in enumerate(xor):
        flips = image ^ (1 << source)
        for target in range(flips.bit_length()):
            if flips >> target & 1:
                masks[source - target] = masks.get(source - target, 0) | 1 << source
    result = values
    for distance, mask in masks.items():
        result = result ^ ((values & mask) >> distance if distance >= 0 else (values & mask) << -distance)
    return result


def _checked_digits(layout: Layout) -> Digits:
    if layout.size > MAX_TABLE:
        raise TOO_LARGE.error(f"a table holds at most {MAX_TABLE} points, and this layout has {layout.size}")
    digits = merge(flat_digits(layout))
    low, high = bounds(digits, layout.offset)
    bits = max(max(-low, high, *layout.radices).bit_length(), width(layout.xor))
    if bits > _VALUE_BITS:
        raise TOO_LARGE.error(f"a table holds values of at most {_VALUE_BITS} bits, and this layout needs {bits}")
    return digits
