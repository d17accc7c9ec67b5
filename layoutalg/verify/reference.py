"""What each operation means, on logical arrays. Nothing here knows a layout."""

from __future__ import annotations

from math import ceil
from typing import Any

import numpy as np

from layoutalg.hardware.bits import from_raw, numpy_dtype, raw_dtype
from layoutalg.ir.operations import Copy, Mma, Operation, ReduceLoad
from layoutalg.sim.machine.values import Array
from layoutalg.tiles import Tile

_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum, **_BITWISE}
_KEPT_PAIRS = np.array([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)])
_S32 = np.iinfo(np.int32)
_NAN = np.array(0x7FFFFFFF, np.uint32).view(np.float32)  # the one that the hardware makes
_I8_DEPTH = 32  # the K of one dense instruction


def is_arithmetic(op: Operation) -> bool:
    return not isinstance(op, Copy) or op.reduce is not None


def runs_for(op: Operation) -> int:
    """How many sets of numbers it takes for every element of the operands to decide some result."""
    if isinstance(op, ReduceLoad):
        return ceil(op.src.shape[1] / op.src.shape[0])  # each row tries one column in a run
    return 3 if isinstance(op, Copy) else 1


def numbers_for(op: Operation, role: str, random: np.random.Generator, run: int = 0) -> Array:
    """Legal values for one operand, on which the operation is exact in any order of summation."""
    tile = op.tiles[role]
    element = tile.storage.element
    if isinstance(op, Copy) and run % 3:  # each side in turn gives the result alone, with all its bits in use
        neutral_role = "dst" if run % 3 == 1 else "src"
        return _neutral(tile, op.reduce) if role == neutral_role else _any_bits(tile, random)
    if isinstance(op, ReduceLoad):
        return _rows_with_winners(op, random, run)
    if role == "metadata":
        pairs = _KEPT_PAIRS[[0, -1]] if isinstance(op, Mma) and op.a.dtype == "tf32" else _KEPT_PAIRS
        return np.asarray(pairs[random.integers(len(pairs), size=tile.shape[:-1])])
    if role.endswith("_scale"):
        return 2.0 ** random.integers(-1, 2, tile.shape)
    if element.category == "float":
        largest = 2 if role in ("a", "b") else 1 << 20 if isinstance(op, Copy) and element.bits >= 32 else 100
        return random.integers(-largest, largest + 1, tile.shape)
    limits = np.iinfo(element.numpy_name)
    if isinstance(op, Mma) and role == "d":  # sums that wrap or saturate, and sums that do neither
        centres = random.choice([limits.min + 1000, 0, limits.max - 1000], tile.shape)
        return centres + random.integers(-999, 999, tile.shape)
    return random.integers(limits.min, limits.max, tile.shape, np.dtype(element.numpy_name), endpoint=True)


def _neutral(tile: Tile, reduce: str | None) -> Array:
    """The values that leave the other operand of a reduction as it is."""
    element = tile.storage.element
    if element.category == "float":
        return np.full(tile.shape, {"min": np.inf, "max": -np.inf}.get(reduce or "", 0.0))
    limits, zeros = np.iinfo(element.numpy_name), np.zeros(tile.shape, element.numpy_name)
    return ~zeros if reduce == "and" else zeros + {"min": limits.max, "max": limits.min}.get(reduce or "", 0)


def _any_bits(tile: Tile, random: np.random.Generator) -> Array:
    """Floats are finite and normal, since the hardware may change any others."""
    element = tile.storage.element
    numbers = from_raw(random.integers(0, 1 << element.bits, tile.shape, raw_dtype(element)), element)
    if element.category != "float":
        return numbers
    with np.errstate(invalid="ignore"):
        sizes = np.abs(numbers.astype(np.float64))
    return np.where(np.isfinite(sizes) & (sizes > 2.0**-126), numbers, np.ones((), numpy_dtype(element)))


def _rows_with_winners(op: ReduceLoad, random: np.random.Generator, run: int) -> Array:
    """Each row has one extreme. From row to row, and on through the runs, it visits every column."""
    height, width = op.src.shape
    rows = np.arange(height)
    winners = (rows + run * height) % width
    numbers = random.integers(-(1 << 22), 1 << 22, (height, width))
    numbers[rows, winners] = (1 << 22) * (1 if op.reduce == "max" else -1)
    # Rows of one sign, and rows of both, tell a float's order from an integer's, and a number from its magnitude.
    if op.absolute:
        numbers = (numbers + (1 << 23)) * random.choice((-1, 1), numbers.shape)
    else:
        numbers += random.integers(-1, 2, (height, 1)) << 23
    if op.src.dtype != "f32":
        return numbers + (1 << 31 if op.src.dtype == "u32" else 0)
    is_nan = random.random(numbers.shape) < 0.1 / width
    is_nan[rows, winners] = False
    if op.propagate_nan:  # a NaN then wins, so it must stand where the winner does
        is_nan = is_nan.any(axis=1, keepdims=True) & (np.arange(width) == winners[:, None])
    return np.where(is_nan, _NAN, numbers.astype(np.float32))


def results(op: Operation, operands: dict[str, Array]) -> dict[str, Array]:
    """The new value of each operand that is written, from the old values, by role."""
    if isinstance(op, Mma):
        return {"d": _mma(op, {role: array.astype(np.float64) for role, array in operands.items()})}
    if isinstance(op, ReduceLoad):
        extreme = _REDUCTIONS[op.reduce] if op.propagate_nan else {"min": np.fmin, "max": np.fmax}[op.reduce]
        rows = extreme.reduce(np.abs(operands["src"]) if op.absolute else operands["src"], axis=1)
        return {"dst": operands["src"], "rows": np.where(np.isnan(rows), _NAN, rows) if op.propagate_nan else rows}
    assert isinstance(op, Copy)
    moved = _fitted(operands["src"], op.dst.shape)
    return {"dst": _REDUCTIONS[op.reduce](operands["dst"], moved) if op.reduce else moved}


def _fitted(source: Array, shape: tuple[int, ...]) -> Array:
    """Where a window overhangs, its view has been cut at the edge. A load fills the rest with 0; a store drops it."""
    if source.shape == shape:
        return source
    common = tuple(slice(min(sizes)) for sizes in zip(source.shape, shape, strict=True))
    fitted = np.zeros(shape, source.dtype)
    fitted[common] = source[common]
    return fitted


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
    """A sparse operand with its zeros put back. `metadata` is [row, group, kept]: the place of each kept element."""
    rows, groups, _ = metadata.shape
    places = 4
    if stored.shape[1] == groups:  # tf32 keeps one of two, and names it by both of its halves
        metadata, places = metadata[..., :1] // 2, 2
    kept = stored.reshape(rows, groups, metadata.shape[2], -1)
    dense = np.zeros((rows, groups, places, kept.shape[3]))
    np.put_along_axis(dense, metadata[..., None], kept, axis=2)
    return dense.reshape(rows, -1)
