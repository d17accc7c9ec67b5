"""Recovers a layout from a table of its values, or from a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from math import prod
from typing import Any

import numpy as np

from layoutalg.algebra.axes import named_shape
from layoutalg.algebra.digits import bounds
from layoutalg.algebra.fitting import Function, bitwise, evaluator, no_layout, quick_mismatch, strided
from layoutalg.algebra.layout import (
    MAX_VALUES,
    Layout,
    Shape,
    axis_names,
    flat_digits,
    mode_names,
    output_places,
    point_at,
    trusted,
    unpack,
)
from layoutalg.algebra.tables import MAX_TABLE, VALUE_BITS, Table, packed_table
from layoutalg.algebra.xor import Xor, next_power_of_two, swizzle_xor, width
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.arguments import flag, shown
from layoutalg.diagnostics.rules.algebra import AXES, MALFORMED, NO_LAYOUT, TOO_LARGE
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT

_MAX_SWIZZLED_BITS = 24  # the highest bit that a swizzle is looked for in: 16 Mi elements, far beyond any tile
_ENTRIES_FOR_EACH_SLIP = 16  # a layout that misses more often than this is not the one that was meant
_SAMPLE, _SAMPLE_MISSES, _FINALISTS = 128, 12, 4  # candidates meet a sample first, and only the best the whole table


def from_function(function: Callable[..., Any], shape: Shape, outputs: Sequence[str], swizzled: bool) -> Layout:
    if not callable(function):
        raise BAD_ARGUMENT.error(f"the function must be callable, not {shown(function)}")
    names, extents = named_shape(shape, 1)
    if prod(extents) > MAX_VALUES:
        raise TOO_LARGE.error(f"a function is called at most {MAX_VALUES} times, and {extents} has {prod(extents)}")
    values = [function(*point[::-1]) for point in product(*map(range, extents[::-1]))]
    return from_table(values, dict(zip(names, extents, strict=True)), outputs, swizzled)


def from_table(table: Any, shape: Shape | None, outputs: Sequence[str], swizzled: bool) -> Layout:
    outputs, swizzled = axis_names(outputs, "outputs"), flag(swizzled, "swizzled")
    if not outputs:
        raise MALFORMED.error("there must be at least one output")
    names, extents, columns = _columns(integer_array(table), shape, len(outputs))
    refusals = []
    for radices in _radices(columns, outputs):
        values = columns @ np.array(output_places(radices), np.int64)
        function = Function(names, extents, outputs, radices, values.item)
        plain = strided(function)
        for candidate in chain([plain], _swizzled(function, values) if swizzled else []):
            if quick_mismatch(function, candidate) is None and np.array_equal(packed_table(candidate), values):
                return candidate
        refusals.append((function, plain, values))
    function, plain, values = refusals[0]
    if (near := _nearest(function, values, swizzled)) and near[0] != plain:
        raise _near_miss(function, *near)
    raise no_layout(function, plain, _first_mismatch(plain, values), "the table", swizzled)


def integer_array(table: Any) -> Table:
    if hasattr(table, "mask") and np.ma.is_masked(table):
        raise BAD_ARGUMENT.error("the table has masked entries, and a layout has a value at every point")
    try:
        array = np.asarray(table)
    except (TypeError, ValueError):
        raise BAD_ARGUMENT.error("the table must be a rectangular array of integers") from None
    if not array.size:
        raise BAD_ARGUMENT.error(f"the table is empty: its shape is {array.shape}")
    if array.dtype.kind not in "iu":
        raise BAD_ARGUMENT.error(f"the table must hold integers of at most 64 bits, not {array.dtype}")
    if array.size > MAX_TABLE:
        raise TOO_LARGE.error(f"a table holds at most {MAX_TABLE} values, and this has {array.size}")
    _require_narrow(max(-int(array.min()), int(array.max())))
    return array.astype(np.int64, copy=False)


def _require_narrow(magnitude: int) -> None:
    if magnitude.bit_length() > VALUE_BITS:
        raise TOO_LARGE.error(f"a table holds values of at most {VALUE_BITS} bits, not {magnitude.bit_length()}")


def _columns(array: Table, shape: Shape | None, count: int) -> tuple[tuple[str, ...], tuple[int, ...], Table]:
    """The inputs, and the values in flat-index order with a column for each output."""
    if count > 1 and array.shape[-1:] != (count,):
        raise AXES.error(f"the last axis of a table of shape {array.shape} must hold the {count} outputs")
    given = array.shape[:-1] if count > 1 else array.shape
    names, extents = (mode_names(len(given)), given) if shape is None else named_shape(shape, 1)
    if given not in (extents, (prod(extents),)):
        raise AXES.error(
            f"a table of shape {array.shape} is neither flat nor of the shape {extents}; "
            "if its last axis holds several outputs, name them with outputs="
        )
    return names, extents, array.reshape((-1, count), order="F")


def _radices(columns: Table, outputs: tuple[str, ...]) -> list[tuple[int, ...]]:
    """The tightest radices, which let one output carry into the next, and then powers of two, which suit a swizzle."""
    for name, least in zip(outputs[1:], columns[:, 1:].min(axis=0).tolist(), strict=True):
        if least < 0:
            raise BAD_ARGUMENT.error(f"only the first output can be negative, but {name!r} goes down to {least}")
    first, *tight = (most + 1 for most in np.abs(columns).max(axis=0).tolist())
    binary = tuple(map(next_power_of_two, tight))
    _require_narrow(first * prod(binary) - 1)
    return list(dict.fromkeys([tuple(tight), binary]))


def _swizzled(function: Function, values: Table) -> Iterator[Layout]:
    xors = bitwise(function)
    if xors and function.size == next_power_of_two(function.size):
        yield xors
    for xor in _swizzles(values):
        yield strided(function, xor, xor)
    if xors:
        yield xors


def _swizzles(values: Table) -> Iterator[Xor]:
    top = min(int(np.bitwise_or.reduce(values)) % (1 << VALUE_BITS), (1 << _MAX_SWIZZLED_BITS) - 1).bit_length()
    for bits in range(1, top // 2 + 1):
        for shift in range(bits, top - bits + 1):
            for base in range(top - bits - shift + 1):
                yield from (swizzle_xor(bits, base, shift), swizzle_xor(bits, base, -shift))


def _nearest(function: Function, values: Table, swizzled: bool) -> tuple[Layout, Table] | None:
    """A layout that has all but a few of the values, and the flat indices of those few.

    A candidate is read off a few entries, one of which may be the wrong one. So the table is read from both ends.
    """
    last, few = function.size - 1, function.size // _ENTRIES_FOR_EACH_SLIP
    if not few:
        return None
    sample = np.random.default_rng(0).choice(function.size, min(_SAMPLE, function.size), replace=False)
    expected = list(zip(sample.tolist(), values[sample].tolist(), strict=True))
    backwards = function._replace(at=lambda index: values.item(last - index))
    likely = []
    for candidate in chain(_guesses(function, values, swizzled), map(_reversed, _guesses(backwards, values, swizzled))):
        guess = evaluator(candidate)
        misses = len(list(islice((at for at, value in expected if guess(at) != value), _SAMPLE_MISSES)))
        if misses < _SAMPLE_MISSES and _fits_a_table(candidate):
            likely.append((misses, candidate))
    best = dict.fromkeys(candidate for _, candidate in sorted(likely, key=lambda pair: pair[0]))
    compared = (
        (candidate, np.flatnonzero(packed_table(candidate) != values)) for candidate in islice(best, _FINALISTS)
    )
    found = min(compared, key=lambda pair: len(pair[1]), default=None)
    return found if found and 0 < len(found[1]) <= few else None


def _guesses(function: Function, values: Table, swizzled: bool) -> Iterator[Layout]:
    yield strided(function, persist=True)
    if swizzled:
        yield from (strided(function, xor, xor, persist=True) for xor in _swizzles(values))
        if xors := bitwise(function, persist=True):
            yield xors


def _reversed(layout: Layout) -> Layout:
    digits = tuple(tuple((extent, -stride) for extent, stride in own) for own in layout.digits)
    offset = layout.offset + sum((extent - 1) * stride for extent, stride in flat_digits(layout))
    return trusted(layout.inputs, digits, layout.outputs, layout.radices, offset, layout.xor)


def _near_miss(function: Function, nearest: Layout, wrong: Table) -> LayoutError:
    index = wrong.item(0)
    value = unpack(function.at(index), function.radices) if function.radices else function.at(index)
    return NO_LAYOUT.error(
        f"the table has no layout: at {index}, which is {point_at(index, function.shape)}, the value is {value}, but "
        f"{nearest!r} gives {nearest(index)}, and fits all but {len(wrong)} of the {function.size} entries"
    )


def _fits_a_table(candidate: Layout) -> bool:
    """A wrong candidate's values can outgrow one."""
    low, high = bounds(flat_digits(candidate), candidate.offset)
    return max(max(-low, high).bit_length(), width(candidate.xor)) <= VALUE_BITS


def _first_mismatch(candidate: Layout, values: Table) -> int:
    if not _fits_a_table(candidate):
        return next(index for index in range(len(values)) if candidate.packed(index) != values.item(index))
    return int(np.argmax(packed_table(candidate) != values))
