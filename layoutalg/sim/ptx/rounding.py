"""Floats of any width as float64, and back under each of PTX's rounding modes.

NumPy rounds only to nearest. So a number is divided by its *ulp*, the spacing of the narrow type's values around it,
rounded to an integer in the wanted mode, and multiplied back. Between 1 and 2, e4m3 has an ulp of 1/8. The number 1.3
is 10.4 ulps, which gives 10/8 under `rz` and 11/8 under `rp`.

A sum that float64 cannot hold would be rounded twice that way. `sum_to_odd` prevents it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

import ml_dtypes

from layoutalg.hardware.bits import from_raw, numpy_dtype
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.sim.machine.values import Array

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
MODES = ("rn", "rz", "rm", "rp")
_TF32_FRACTION_BITS = 10
_BEYOND_HALF_A_FLOAT32 = (1 << 28) - 1  # the bits of a float64 that lie below half an ulp of one


@lru_cache(maxsize=16)
def _limits(dtype: str) -> Any:
    return ml_dtypes.finfo(numpy_dtype(DTYPES[dtype]))  # type: ignore[no-untyped-call]


def flushed(numbers: Array, dtype: str) -> Array:
    """Subnormal numbers become zeros of the same sign."""
    kept: Array = numbers * (np.abs(numbers) >= float(_limits(dtype).tiny))
    return kept


def numbers_of(raw: Array, dtype: str, flush: bool = False) -> Array:
    """The values of raw bits, as float64. `flush` is `.ftz`."""
    bits = DTYPES[dtype].bits
    numbers = from_raw(raw & ((1 << bits) - 1) if bits < 8 else raw, DTYPES[dtype]).astype(
        np.float64
    )
    return flushed(numbers, dtype) if flush else numbers


def raw_of(
    numbers: Array, dtype: str, mode: str = "rn", flush: bool = False, finite: bool = False
) -> Array:
    """The bits of `numbers`, rounded once. `finite` turns an overflow into the largest number. NaNs are canonical."""
    spec = DTYPES[dtype]
    with np.errstate(over="ignore"):
        rounded = None if finite else _cast(numbers, dtype, mode)
        if rounded is None:
            rounded = _in_ulps(numbers, dtype, mode, finite)
        if flush:
            rounded = rounded * ~_underflows(numbers, dtype, mode)
        narrow = rounded.astype(numpy_dtype(spec))
    raw = narrow.view(f"u{narrow.itemsize}")
    magnitude_bits = spec.bits if dtype == "ue8m0" else spec.bits - 1
    raw[np.isnan(numbers)] = (1 << magnitude_bits) - 1
    return raw


def _underflows(numbers: Array, dtype: str, mode: str) -> Array:
    """Whether each would be under the least normal number, if it were rounded to all of the type's bits.

    So one that reaches that number only by a subnormal's coarser rounding is flushed too.
    """
    least = float(_limits(dtype).tiny)
    is_under: Array = np.abs(numbers) < least
    if is_under.any():  # at twice the size, those that are in doubt are normal
        is_under &= np.abs(_in_ulps(2 * numbers, dtype, mode, finite=False)) < 2 * least
    return is_under


def _cast(numbers: Array, dtype: str, mode: str) -> Array | None:
    """The rounded numbers, where NumPy's conversions can make them."""
    if dtype == "f64":
        return numbers
    if (dtype, mode) == ("f16", "rn"):
        return numbers.astype(np.float16)
    if (dtype, mode) == ("bf16", "rn"):  # which goes by way of float32
        single = numbers.astype(np.float32)
        return single.astype(ml_dtypes.bfloat16) if (single == numbers).all() else None
    if dtype != "f32" or mode not in MODES:
        return None
    nearest = numbers.astype(np.float32)
    if mode != "rn":  # the answer is the nearest or a neighbour, whose bits differ by 1
        away = (mode != "rz") & ((numbers < 0) == (mode == "rm"))
        found, wanted, bits = np.abs(nearest), np.abs(numbers), nearest.view(np.uint32)
        bits += (found < wanted) & away
        bits -= (found > wanted) & ~away
    return nearest


def _in_ulps(numbers: Array, dtype: str, mode: str, finite: bool) -> Array:
    if dtype == "f64":
        return numbers
    info = _limits(dtype)
    fraction_bits = _TF32_FRACTION_BITS if dtype == "tf32" else info.nmant
    largest = min(float(info.max), (2 - 2.0**-fraction_bits) * 2.0 ** (info.maxexp - 1))
    ulp = np.ldexp(1.0, np.maximum(np.frexp(numbers)[1] - 1, info.minexp) - fraction_bits)
    rounded = TO_INTEGER[mode](numbers / ulp) * ulp
    shrinks: dict[str, Array | bool] = {"rz": True, "rm": numbers > 0, "rp": numbers < 0}
    towards_zero = np.isfinite(numbers) & shrinks.get(mode, False)
    on_overflow = np.copysign(np.where(towards_zero | finite, largest, np.inf), numbers)
    return np.where(np.abs(rounded) > largest, on_overflow, rounded)


def sum_to_odd(a: Array, b: Array, mode: str = "rn") -> Array:
    """`a + b`, such that rounding it to a narrower type rounds only once.

    That could fail only for an inexact sum that seems to be a float32, or halfway between two. Its last bit is set.
    """
    # Rounding down makes an exact zero negative.
    total: Array = -(-a - b) if mode == "rm" else a + b
    bits = total.view(np.int64)
    if np.count_nonzero(doubtful := bits & _BEYOND_HALF_A_FLOAT32 == 0):
        part = total - a
        error = (a - (total - part)) + (b - part)  # Knuth's two-sum: exactly what `total` lacks
        if np.count_nonzero(inexact := doubtful & (np.abs(error) > 0)):
            total[inexact] = np.nextafter(total[inexact], np.copysign(np.inf, error[inexact]))
    return total
