"""Real matrices to narrow values and block scales, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.diagnostics.arguments import choose, flag, integer
from layoutalg.diagnostics.rules.scales import SCALES_SHAPE, SCALES_VALUE
from layoutalg.hardware.bits import numpy_dtype
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.hardware.memory import round_up
from layoutalg.hardware.scales import SCALE_BLOCKS
from layoutalg.tiles.host import Piece, first_place, matrices, pieces, widened

_BLOCKS_AT_ONCE = 1 << 11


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
    refused: divide the matrix by a scale of its own first, as is usual for NVFP4. A sparse MMA needs twice the
    format's `block`. With `pad`, zeros fill K up to a whole block.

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
    ladder, largest = _ladder(chosen.scale), _ladder(chosen.element)[-1]
    for piece in pieces(scales.shape, _BLOCKS_AT_ONCE):
        part = matrix[widened(piece, block)].astype(np.float64)
        part = np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, -part.shape[-1] % block)])
        blocks = part.reshape(*part.shape[:-1], -1, block)
        steps = ladder[_rungs(np.abs(blocks).max(axis=-1), ladder * largest, piece, format)]
        scales[piece] = steps
        values[widened(piece, block)] = (blocks / steps[..., None]).reshape(part.shape)
    return values, scales


def dequantize(values: ArrayLike, scales: ArrayLike) -> NDArray[np.float32]:
    """The float32 matrix that a block-scaled MMA sees: each value times its block's scale. uint8 scales are refused.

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
    dense = stored.astype(np.float32, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        dense.reshape(*factors.shape, block)[...] *= factors.astype(np.float32)[..., None]
    return dense


def _ladder(name: str) -> NDArray[np.float64]:
    """Every positive, finite value of a type of at most 8 bits, ascending."""
    every = np.arange(1 << DTYPES[name].bits, dtype=np.uint8).view(numpy_dtype(DTYPES[name])).astype(np.float64)
    return every[(every > 0) & np.isfinite(every)]


def _rungs(peaks: NDArray[np.float64], reaches: NDArray[np.float64], piece: Piece, format: str) -> NDArray[np.intp]:
    if (unfit := ~(peaks <= reaches[-1])).any():
        *row, block = first_place(unfit, piece)
        raise SCALES_VALUE.error(
            f"block {block} of row {', '.join(map(str, row))} holds a magnitude of {peaks[unfit][0]:g}, and {format} "
            f"reaches {reaches[-1]:g}"
        )
    return np.searchsorted(reaches, peaks)
