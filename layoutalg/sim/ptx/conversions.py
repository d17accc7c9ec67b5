"""`cvt`, between integers and floats of every width.

There are three conversions of one value: between integers, from a float to an integer, and from anything to a float.
A packed type applies one of them to each half. For example, `cvt.rn.f16x2.f32 d, a, b` converts `a` into the upper
half of `d`, and `b` into the lower.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from layoutalg.hardware.bits import numpy_dtype
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.sim.machine.values import Array, Bits, bitwise, by_thread, computed
from layoutalg.sim.ptx.decoding import FLOATS, INTEGERS, Builder, Decoder, Step, width
from layoutalg.sim.ptx.floats import clamped
from layoutalg.sim.ptx.packing import packed, resized, shifted, typed, unpacked
from layoutalg.sim.ptx.rounding import MODES, TO_INTEGER, numbers_of, raw_of, sum_to_odd
from layoutalg.sim.ptx.state import UNSIGNED, Run

_INTEGERS = (*INTEGERS, "u8", "s8")
_NARROW_PAIRS = {
    "e2m1x2": "b8",
    **dict.fromkeys(("e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2"), "b16"),
}
_TYPES = (*_INTEGERS, *FLOATS, "tf32", *_NARROW_PAIRS)
_INTEGRAL_MODES = tuple(f"{mode}i" for mode in MODES)  # these round to a whole number
_TF32_BITS, _TF32_ULP = np.uint32(0xFFFFE000), np.uint32(0x2000)
Convert = Callable[[Bits], Bits]


def _saturated(values: list[int], dtype: str) -> Array:
    size = width(dtype)
    low = -(1 << (size - 1)) if dtype[0] == "s" else 0
    high = low + (1 << size) - 1
    return np.array([min(max(value, low), high) % (1 << size) for value in values], UNSIGNED[size])


def _between_integers(op: Decoder, target: str, source: str) -> Convert:
    if op.maybe("sat"):
        return lambda a: computed(_saturated(typed(a, source).tolist(), target), a)
    return lambda a: resized(a, width(target), source[0] == "s")


def _to_integer(op: Decoder, target: str, source: str) -> Convert:
    rounded, flush = TO_INTEGER[op.need(*_INTEGRAL_MODES).removesuffix("i")], bool(op.maybe("ftz"))
    op.maybe("sat")  # it always saturates
    # The manual: a NaN gives 0, unless either type has 64 bits (and then the top bit alone is set).
    nan = 1 << (width(target) - 1) if source == "f64" or width(target) == 64 else 0

    def convert(a: Bits) -> Bits:
        numbers = rounded(numbers_of(a.values, source, flush))
        values = _saturated([int(number) for number in np.nan_to_num(numbers).tolist()], target)
        return computed(np.where(np.isnan(numbers), values.dtype.type(nan), values), a)

    return convert


def _to_float(op: Decoder, target: str, source: str) -> Convert:
    whole, mode = op.maybe(*_INTEGRAL_MODES).removesuffix("i"), op.maybe(*TO_INTEGER) or "rn"
    flush, finite, clamp = (
        bool(op.maybe("ftz")),
        bool(op.maybe("satfinite")),
        op.maybe("sat", "relu"),
    )
    if target == "f64" and mode != "rn" and source in ("s64", "u64"):
        raise op.unsupported(f"rounding .{mode} to .f64")
    # The manual has no such exception, but an H100 rounds a subnormal up to the least f16.
    flushes_source = flush and source == "f32" and target != "f16"

    def convert(a: Bits) -> Bits:
        if source in _INTEGERS:  # float64 holds each half of a 64-bit integer exactly
            values = typed(a, source).astype(np.uint64 if source[0] == "u" else np.int64)
            high, low = (values >> 32).astype(float) * 2**32, (values & 0xFFFFFFFF).astype(float)
            numbers = high + low if target == "f64" else sum_to_odd(high, low)
        else:
            numbers = numbers_of(a.values, source, flushes_source)
        numbers = clamped(TO_INTEGER[whole](numbers) if whole else numbers, clamp)
        if target == "ue8m0":  # which has no sign and no zero
            numbers = np.maximum(np.abs(numbers), 2.0**-127)
        return computed(raw_of(numbers, target, mode, flush and target == "f32", finite), a)

    def to_half(a: Bits) -> Bits:
        """The usual end of a sum. NumPy rounds it correctly, but keeps a NaN's payload."""
        singles = a.values.view(np.float32)
        if math.isnan(np.vdot(singles, singles)):
            return convert(a)
        return computed(singles.astype(numpy_dtype(DTYPES[target])).view(np.uint16), a)

    def to_tf32(a: Bits) -> Bits:
        """A NaN is only cut short. Under `rna` it keeps its other bits, and so may become a number."""
        rounded, is_nan = convert(a), np.isnan(a.values.view(np.float32))
        cut = (a.values if mode == "rna" else rounded.values) & _TF32_BITS
        if mode == "rna" and finite:
            cut -= _TF32_ULP
        return rounded._replace(values=np.where(is_nan, cut, rounded.values))

    if target == "tf32":
        return to_tf32
    if (source, target) == ("bf16", "f32") and not (flush or clamp):  # a shift, even of a NaN
        return lambda a: computed(a.values.astype(np.uint32) << 16, a)
    is_plain = mode == "rn" and not (whole or flush or finite or clamp)
    return to_half if is_plain and source == "f32" and target in ("f16", "bf16") else convert


def _halves(pair: Bits, dtype: str) -> list[Bits]:
    if dtype == "e2m1x2":
        return [shifted(pair, lambda x: x & 15), shifted(pair, lambda x: x >> 4)]
    return unpacked(pair, 2)


def _paired(low: Bits, high: Bits, dtype: str) -> Bits:
    if dtype == "e2m1x2":
        return bitwise("or", shifted(low, lambda x: x & 15), shifted(high, lambda x: x << 4))
    return packed([low, high])


def _convert(op: Decoder) -> Step:
    target, source = op.need(*_TYPES), op.need(*_TYPES)
    to_pair, from_pair = target.endswith("x2"), source.endswith("x2")
    if (from_pair and not to_pair) or (to_pair and not from_pair and source != "f32"):
        raise op.unsupported(f"a conversion from .{source} to .{target}")
    build = (
        _to_float
        if target not in _INTEGERS
        else _between_integers
        if source in _INTEGERS
        else _to_integer
    )
    convert = build(op, target.removesuffix("x2"), source.removesuffix("x2"))
    result, *operands = op.operands(3 if to_pair and not from_pair else 2)
    write = op.result(result, _NARROW_PAIRS.get(target, target), loose=True)
    readers = [
        op.source(operand, _NARROW_PAIRS.get(source, source), loose=True) for operand in operands
    ]

    def compute(*values: Bits) -> Bits:
        parts = [convert(value) for value in (_halves(values[0], source) if from_pair else values)]
        return _paired(parts[0], parts[1], target) if to_pair else parts[0]

    def step(run: Run) -> None:  # the first operand goes to the upper half
        write(run, by_thread(compute, *[read(run) for read in reversed(readers)]))

    return step


BUILDERS: dict[str, Builder] = {"cvt": _convert}
