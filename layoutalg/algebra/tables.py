"""Every value of a layout at once, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.algebra.digits import Digits, bounds, evaluate, merge
from layoutalg.algebra.xor import moves, width
from layoutalg.diagnostics.rules.algebra import TOO_LARGE

if TYPE_CHECKING:
    from layoutalg.algebra.boxes import Box
    from layoutalg.algebra.layout import Layout

Table = NDArray[np.int64]

MAX_TABLE = 1 << 26
VALUE_BITS = 62  # one bit short of int64, so that the difference of two values fits too
_FEW = 32
_MAX_RANK = 64  # NumPy's own limit


def table(layout: Layout) -> Table:
    if not layout.radices:
        return packed_table(layout)
    _require_tabulable(layout)
    columns = np.empty((len(layout.outputs), layout.size), np.int64)
    if separate := _digits_by_output(layout):
        for column, (offset, digits) in zip(columns, separate, strict=True):
            _fill(column, offset, digits)
        return columns.T
    values = packed_table(layout)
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
    _require_tabulable(layout)
    return scramble_all(_fill(np.empty(layout.size, np.int64), layout.offset, sum(layout.digits, ())), layout.xor)


def box_table(layout: Layout, box: Box) -> Table:
    """`boxes.box_values` as an array."""
    total = np.array([layout.offset], np.int64)
    for axis, start, size, *_ in box:
        indices: Any = np.arange(start, start + size)
        total = (total[:, None] + evaluate(merge(layout.digits[axis]) or ((1, 0),), indices)).ravel()
    return scramble_all(total, layout.xor)


def _digits_by_output(layout: Layout) -> list[tuple[int, Digits]] | None:
    """Each output's own offset and digits, if nothing is swizzled and no output carries into another."""
    digits, offset = sum(layout.digits, ()), layout.offset
    columns = []
    for radix in reversed(layout.radices):
        own = tuple([(extent, stride % radix) for extent, stride in digits])
        if layout.xor or bounds(own, offset % radix)[1] >= radix:
            return None
        columns.append((offset % radix, own))
        digits, offset = tuple([(extent, stride // radix) for extent, stride in digits]), offset // radix
    return [(offset, digits), *reversed(columns)]


def _fill(out: Table, offset: int, digits: Digits) -> Table:
    """Writes the sums of the digits. Each NumPy call adds several digits to all that came before."""
    groups = _groups(merge(digits))
    values = next(groups) + offset
    for group in groups:
        if len(group) * len(values) == len(out):
            np.add(group[:, None], values, out=out.reshape(len(group), -1))
            return out
        values = (group[:, None] + values).ravel()
    out[:] = values
    return out


def _groups(digits: Digits) -> Iterator[Table]:
    """The sums of each run of digits. For a few points, Python is quicker than a NumPy call for each digit."""
    run = [0]
    for extent, stride in digits:
        if len(run) * extent > _FEW and len(run) > 1:
            yield np.array(run, np.int64)
            run = [0]
        if extent > _FEW:
            yield np.arange(extent) * stride
        else:
            run = [value + digit * stride for digit in range(extent) for value in run]
    yield np.array(run, np.int64)


def scramble_all(values: Table, xor: Sequence[int]) -> Table:
    """`xor` applied to each value. Bits that move by the same distance move together, so a swizzle is one step."""
    result, steps = values, moves(xor)
    if len(steps) > 2 and 1 << len(xor) <= 2 * values.size:
        flips = np.zeros(1 << len(xor), np.int64)
        for bit, image in enumerate(xor):
            np.bitwise_xor(flips[: 1 << bit], image ^ 1 << bit, out=flips[1 << bit : 2 << bit])
        return values ^ flips.take(values & len(flips) - 1)
    for distance, mask in steps.items():
        result = result ^ ((values & mask) >> distance if distance >= 0 else (values & mask) << -distance)
    return result


def _require_tabulable(layout: Layout) -> None:
    if layout.size > MAX_TABLE:
        raise TOO_LARGE.error(f"a table holds at most {MAX_TABLE} points, and this layout has {layout.size}")
    low, high = bounds(sum(layout.digits, ()), layout.offset)
    bits = max(max(-low, high, *layout.radices).bit_length(), width(layout.xor))
    if bits > VALUE_BITS:
        raise TOO_LARGE.error(f"a table holds values of at most {VALUE_BITS} bits, and this layout needs {bits}")
