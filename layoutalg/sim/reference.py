"""What each operation means, on logical arrays. Nothing here knows a layout."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.ir.operations import Copy, Mma, Operation, ReduceLoad
from layoutalg.tiles import Tile

Array = NDArray[Any]
_REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_KEPT_PAIRS = np.array([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)])
_S32 = np.iinfo(np.int32)
_NAN = np.array(0x7FFFFFFF, np.uint32).view(np.float32)  # the one that the hardware makes
_I8_DEPTH = 32  # the K of one dense instruction


def is_arithmetic(op: Operation) -> bool:
    return not isinstance(op, Copy) or op.reduce is not None


def numbers_for(op: Operation, role: str, random: np.random.Generator) -> Array:
    """Legal values for one operand, on which the operation is exact in any order of summation."""
    tile: Tile = getattr(op, role)
    element = tile.storage.element
    if role == "metadata":
        pairs = _KEPT_PAIRS[[0, -1]] if isinstance(op, Mma) and op.a.dtype == "tf32" else _KEPT_PAIRS
        return pairs[random.integers(len(pairs), size=tile.shape[:-1])]
    if role.endswith("_scale"):
        return 2.0 ** random.integers(-1, 2, tile.shape)
    if isinstance(op, ReduceLoad) and element.category != "unsigned":
        # Rows of one sign tell a float's order from an integer's.
        sides = random.integers(-1, 2, (tile.shape[0], *[1] * (len(tile.shape) - 1)))
        numbers = random.integers(-(1 << 20), 1 << 20, tile.shape) + (sides << 20)
        if tile.dtype != "f32":
            return numbers
        return np.where(random.random(tile.shape) < 0.1 / tile.shape[-1], _NAN, numbers.astype(np.float32))
    if element.category == "float":
        largest = 2 if role in ("a", "b") else 1 << 20 if isinstance(op, Copy) and element.bits >= 32 else 100
        return random.integers(-largest, largest + 1, tile.shape)
    limits = np.iinfo(element.numpy_name)
    if isinstance(op, Mma) and role == "d":  # sums that wrap or saturate, and sums that do neither
        return random.choice([limits.min + 1000, 0, limits.max - 1000], tile.shape) + random.integers(
            -999, 999, tile.shape
        )
    return random.integers(limits.min, limits.max, tile.shape, np.dtype(element.numpy_name), endpoint=True)


def results(op: Operation, operands: dict[str, Array]) -> dict[str, Array]:
    """The new value of each operand that is written, from the old values, by role."""
    if isinstance(op, Mma):
        return {"d": _mma(op, {role: array.astype(np.float64) for role, array in operands.items()})}
    if isinstance(op, ReduceLoad):
        extreme = _REDUCTIONS[op.reduce] if op.propagate_nan else getattr(np, f"f{op.reduce}")
        rows = extreme.reduce(np.abs(operands["src"]) if op.absolute else operands["src"], axis=1)
        return {"dst": operands["src"], "rows": np.where(np.isnan(rows), _NAN, rows) if op.propagate_nan else rows}
    assert isinstance(op, Copy)
    return {"dst": _REDUCTIONS[op.reduce](operands["dst"], operands["src"]) if op.reduce else operands["src"]}


def _mma(op: Mma, operands: dict[str, Array]) -> Array:
    a, b = operands["a"], operands["b"]
    if "metadata" in operands:
        a = _dense(a, operands["metadata"].astype(int))
    if "a_scale" in operands:
        a = a * operands["a_scale"].repeat(a.shape[1] // operands["a_scale"].shape[1], axis=1)
        b = b * operands["b_scale"].repeat(b.shape[0] // operands["b_scale"].shape[1], axis=1).T
    total: Array = operands["d"] if op.accumulate else np.zeros(op.d.shape)
    if op.saturate:  # the sum is clamped after each instruction
        step = _I8_DEPTH << ("metadata" in operands)
        for k in range(0, len(b), step):
            total = np.clip(total + a[:, k : k + step] @ b[k : k + step], _S32.min, _S32.max)
        return total
    total = total + (-1) ** (op.negate_a + op.negate_b) * (a @ b)
    return np.asarray(total.astype(np.int64).astype(np.int32) if op.d.dtype == "s32" else total)


def _dense(stored: Array, metadata: Array) -> Array:
    rows, groups, _ = metadata.shape
    if stored.shape[1] == groups:  # tf32 keeps one of two, and names it by both of its halves
        metadata, places = metadata[..., :1] // 2, 2
    else:
        places = 4
    kept = stored.reshape(rows, groups, metadata.shape[2], -1)
    dense = np.zeros((rows, groups, places, kept.shape[3]))
    np.put_along_axis(dense, metadata[..., None], kept, axis=2)
    return dense.reshape(rows, -1)
