"""Real matrices to narrow values and block scales, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.arguments import choose, flag, integer
from layoutalg.diagnostics.rules.scales import SCALES_SHAPE, SCALES_UNDERFLOW, SCALES_VALUE
from layoutalg.hardware.bits import float_limits, numpy_dtype, require_unsigned
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.hardware.memory import round_up
from layoutalg.hardware.scales import SCALE_BLOCKS
from layoutalg.tiles.host import (
    Piece,
    element_type,
    first_place,
    matrices,
    native_dtype,
    pieces,
    taken_as_numbers,
    warn,
    widened,
)

_BLOCKS_AT_ONCE = 1 << 11
_FLOAT32 = np.finfo(np.float32)
_MOST_OVERSHOOT = 2.0**-6  # any element type still rounds this much more than its largest value down to it
_STARVED_SHARE = 0.1  # a few nearly dead blocks are normal in trained weights
_USUAL_FOR_BITS = ("uint8", "uint16", "int16")
_Reals = NDArray[np.float64]


class _Format(NamedTuple):
    element: str
    scale: str
    block: int


_FORMATS = {
    "mxfp8": _Format("e4m3", "ue8m0", 32),
    "mxfp8_e5m2": _Format("e5m2", "ue8m0", 32),
    "mxfp6_e2m3": _Format("e2m3", "ue8m0", 32),
    "mxfp6_e3m2": _Format("e3m2", "ue8m0", 32),
    "mxfp4": _Format("e2m1", "ue8m0", 32),
    "nvfp4": _Format("e2m1", "ue4m3", 16),
}
_ALIASES = {"mxfp8_e4m3": "mxfp8", "mxfp4_e2m1": "mxfp4", "mxf8": "mxfp8", "mxf4": "mxfp4", "nvf4": "nvfp4"}


def quantize(
    dense: ArrayLike, format: str, *, block: int | None = None, pad: bool = False
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The values (..., rows, K) and scales (..., rows, K/block) that stand for `dense` in a block-scaled format.

    `format` is "mxfp8", "mxfp4", "nvfp4", "mxfp8_e5m2", "mxfp6_e2m3" or "mxfp6_e3m2". Each scale is the smallest
    under which its block fits, so nothing saturates; values then round to nearest. A block that no scale fits is
    refused, and many blocks too small for any scale get a warning. For both, divide the matrix by a tensor scale
    first: for NVFP4, its largest magnitude over 2688. A sparse MMA needs twice the format's `block`. With `pad`,
    zeros fill K up to a whole block.

    >>> values, scales = quantize([[24.0, -4.0] * 16], "mxfp4")
    >>> values[0, :2].tolist(), scales.tolist()
    ([6.0, -1.0], [[4.0]])
    """
    chosen, matrix = choose(format, _FORMATS, "block-scaled format", _ALIASES), matrices(dense, "the matrix")
    block, k = chosen.block if block is None else integer(block, "block"), matrix.shape[-1]
    if block not in SCALE_BLOCKS:
        raise SCALES_SHAPE.error(f"block={block} is not 16, 32 or, for a sparse operand, 64")
    if not flag(pad, "pad") and k % block:
        raise SCALES_SHAPE.error(f"K={k} is not whole blocks of {block}; pad=True fills it to {round_up(k, block)}")
    values = np.empty((*matrix.shape[:-1], round_up(k, block)), numpy_dtype(DTYPES[chosen.element]))
    scales = np.empty((*matrix.shape[:-1], -(-k // block)), numpy_dtype(DTYPES[chosen.scale]))
    if matrix.dtype.name in _USUAL_FOR_BITS:
        warn(taken_as_numbers(matrix, "the matrix", "a float type"))
    ladder, elements = _ladder(chosen.scale), _ladder(chosen.element)
    reaches, overshoot = ladder * elements[-1], _overshoot(matrix)
    occupied = starved = 0
    for piece in pieces(scales.shape, _BLOCKS_AT_ONCE):
        part = matrix[widened(piece, block)].astype(np.float64)
        part = np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, -part.shape[-1] % block)])
        blocks = part.reshape(*part.shape[:-1], -1, block)
        peaks = np.abs(blocks).max(axis=-1)
        steps = ladder[_rungs(peaks, reaches, overshoot, piece, format)]
        scales[piece] = steps
        values[widened(piece, block)] = _quotients(blocks, peaks, steps, elements).reshape(part.shape)
        occupied += int(np.count_nonzero(peaks))
        starved += int(np.count_nonzero((peaks > 0) & (peaks < reaches[0] / 2)))  # a smaller scale would have fitted
    if starved > _STARVED_SHARE * occupied:
        warn(_underflow(starved, occupied, format, reaches[-1] if chosen.scale == "ue4m3" else elements[-1]))
    return values, scales


def dequantize(values: ArrayLike, scales: ArrayLike) -> NDArray[np.float32]:
    """The float32 matrix that a block-scaled MMA sees: each value times its block's scale.

    It refuses uint8 scales, negative e4m3 scales, and a product that float32 cannot hold.

    >>> dequantize(*quantize([[24.0, -4.0] * 16], "mxfp4"))[0, :2].tolist()
    [24.0, -4.0]
    """
    stored, factors = matrices(values, "the values"), matrices(scales, "the scales")
    if factors.dtype == np.uint8:
        raise SCALES_VALUE.error("uint8 scales could be the bits of either scale type; give them one with .view()")
    block = next((size for size in SCALE_BLOCKS if size * factors.shape[-1] == stored.shape[-1]), None)
    if block is None or stored.shape[:-1] != factors.shape[:-1]:
        raise SCALES_SHAPE.error(
            f"scales of shape {factors.shape} are not one for each 16, 32 or 64 values of shape {stored.shape}"
        )
    if factors.dtype == numpy_dtype(DTYPES["ue4m3"]):
        require_unsigned(factors.view(np.uint8), DTYPES["ue4m3"], "the scales")
    if stored.dtype == np.uint8:
        warn(taken_as_numbers(stored, "the values", "a float type"))
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            dense = stored.astype(np.float32, order="C")
            dense.reshape(*factors.shape, block)[...] *= factors.astype(np.float32)[..., None]
    except FloatingPointError:
        raise SCALES_VALUE.error(f"a value times its scale is beyond {_FLOAT32.max:g}, the largest float32") from None
    return dense


def _ladder(name: str) -> _Reals:
    """Every positive, finite value of a type of at most 8 bits, ascending."""
    every = np.arange(1 << DTYPES[name].bits, dtype=np.uint8).view(numpy_dtype(DTYPES[name])).astype(np.float64)
    return every[(every > 0) & np.isfinite(every)]


def _overshoot(matrix: NDArray[Any]) -> float:
    """How far past a format's reach, as a fraction, dividing by a tensor scale can leave `matrix`: two roundings."""
    if element_type(matrix, "the matrix").category != "float":
        return 0.0
    epsilon = max(float(float_limits(native_dtype(matrix)).eps), float(_FLOAT32.eps))  # a scale is often float32
    return min(2 * epsilon, _MOST_OVERSHOOT)


def _rungs(peaks: _Reals, reaches: _Reals, overshoot: float, piece: Piece, format: str) -> NDArray[np.intp]:
    if (unfit := ~(peaks <= reaches[-1] * (1 + overshoot))).any():
        *row, block = first_place(unfit, piece)
        peak = peaks[unfit][0]
        raise SCALES_VALUE.error(
            f"block {block} of row {', '.join(map(str, row))} holds a magnitude of {peak:.9g}, and {format} reaches "
            f"{reaches[-1]:.9g}" + "; divide the matrix by a tensor scale first" * bool(np.isfinite(peak))
        )
    return np.searchsorted(reaches[:-1], peaks)


def _quotients(blocks: _Reals, peaks: _Reals, steps: _Reals, elements: _Reals) -> _Reals:
    """Each block over its scale. A block that float32 holds is kept from rounding up to 2**128, which it does not."""
    quotients = blocks / steps[..., None]
    at_risk = (peaks <= _FLOAT32.max) & (steps * elements[-1] > _FLOAT32.max)
    if at_risk.any():
        ceilings = elements[np.searchsorted(elements, _FLOAT32.max / steps[at_risk], "right") - 1, None]
        quotients[at_risk] = quotients[at_risk].clip(-ceilings, ceilings)
    return quotients


def _underflow(starved: int, occupied: int, format: str, reach: float) -> Problem:
    return SCALES_UNDERFLOW.problem(
        f"{starved} of {occupied} non-zero blocks are too small for {format}'s smallest scale, so their values lose "
        f"precision or become zero. Divide the matrix by a tensor scale first, s = float(abs(x).max()) / {reach:g}, "
        "and multiply the MMA's result by s"
    )
