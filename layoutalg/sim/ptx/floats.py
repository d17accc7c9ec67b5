"""Floating-point arithmetic. It is correctly rounded, also where the device only approximates.

Each operand is widened to float64, the operation is done there, and `rounding` narrows the result. A product of two
narrower floats is exact in float64, and a sum is rounded to odd, so even `fma.rz.f32` rounds only once. Plain
float32 arithmetic, which is most of what kernels do, takes a shorter way to the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from layoutalg.sim.machine.reductions import extreme
from layoutalg.sim.machine.values import Array, Bits, by_thread, computed
from layoutalg.sim.ptx.decoding import FLOATS, Builder, Decoder, Step, width
from layoutalg.sim.ptx.operands import parse_operands
from layoutalg.sim.ptx.packing import packed, unpacked
from layoutalg.sim.ptx.rounding import MODES, flushed, numbers_of, raw_of, sum_to_odd

_APPROXIMATED: dict[str, Callable[..., Array]] = {
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


_LEAST_NORMAL = np.finfo(np.float32).tiny
# NumPy rounds these correctly in float32.
_NATIVE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    **{name: _APPROXIMATED[name] for name in ("div", "rcp", "sqrt")},
}


def clamped(numbers: Array, how: str) -> Array:
    """`sat` keeps a result within 0 and 1, and `relu` at or above 0."""
    if how == "sat":
        return np.where(numbers > 0, np.minimum(numbers, 1), 0.0)
    return np.where(numbers <= 0, 0.0, numbers) if how else numbers


def _quickly(function: Callable[..., Array], operands: Sequence[Bits], flush: bool) -> Array | None:
    """The bits of a function of float32, unless one is a NaN, or may have been rounded up from a flushed one."""
    numbers = [each.values.view(np.float32) for each in operands]
    if flush:
        numbers = [flushed(each, "f32") for each in numbers]
    result = function(*numbers).astype(np.float32, copy=False)
    if math.isnan(np.vdot(result, result)):  # the quickest pass; squares never cancel
        return None
    if flush and np.count_nonzero(np.abs(result) == _LEAST_NORMAL):
        return None
    return (flushed(result, "f32") if flush else result).view(np.uint32)


def _elementwise(
    op: Decoder,
    dtype: str,
    count: int,
    function: Callable[..., Array],
    mode: str = "rn",
    quick: Callable[..., Array] | None = None,
) -> Step:
    """`function` works on float64. `quick` takes float32, and rounds to the same unless it gives a NaN."""
    element, flush, clamp = dtype.removesuffix("x2"), bool(op.maybe("ftz")), op.maybe("sat", "relu")
    if (element, mode, clamp) != ("f32", "rn", ""):
        quick = None

    def in_float64(*operands: Bits) -> Bits:
        numbers = function(*(numbers_of(each.values, element, flush) for each in operands))
        return computed(raw_of(clamped(numbers, clamp), element, mode, flush), *operands)

    def compute(*operands: Bits) -> Bits:
        if quick and (raw := _quickly(quick, operands, flush)) is not None:
            return computed(raw, *operands)
        return by_thread(in_float64, *operands)

    def compute_pairs(*operands: Bits) -> Bits:
        return packed(
            [
                compute(*halves)
                for halves in zip(*(unpacked(each, 2) for each in operands), strict=True)
            ]
        )

    return op.computing(
        dtype, [dtype] * count, compute if element == dtype else compute_pairs, broadcasts=True
    )


def _mode(op: Decoder, dtype: str) -> str:
    mode = op.maybe(*MODES) or "rn"
    if dtype == "f64" and mode != "rn":
        raise op.unsupported(f"rounding .{mode} of .f64")
    return mode


def _fused(a: float, b: float, c: float) -> float:
    """`fma.f64`, for which no wider float exists: exact in fractions, and then rounded."""
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fused_singles(a: Array, b: Array, c: Array) -> Array:
    return sum_to_odd(np.multiply(a, b, dtype=np.float64), c)


def _arithmetic(op: Decoder) -> Step:
    dtype = op.need(*FLOATS)
    mode = _mode(op, dtype)
    add = np.add if dtype == "f64" else functools.partial(sum_to_odd, mode=mode)
    fma = np.vectorize(_fused, [float]) if dtype == "f64" else lambda a, b, c: add(a * b, c)
    functions: dict[str, Callable[..., Array]] = {
        "add": add,
        "sub": lambda a, b: add(a, -b),
        "mul": np.multiply,
    }
    count, function = 2 if op.name in functions else 3, functions.get(op.name, fma)
    if dtype == "f32" and op.name in ("add", "sub", "fma") and (narrow := op.maybe("f16", "bf16")):
        return _mixed(op, [*[narrow] * (count - 1), dtype], function, mode)
    return _elementwise(op, dtype, count, function, mode, _NATIVE.get(op.name, _fused_singles))


def _mixed(op: Decoder, dtypes: list[str], function: Callable[..., Array], mode: str) -> Step:
    """Such as `add.f32.bf16`, of which all operands but the last are narrow."""
    clamp = op.maybe("sat")

    def compute(*operands: Bits) -> Bits:
        numbers = function(
            *(numbers_of(each.values, dtype) for each, dtype in zip(operands, dtypes, strict=True))
        )
        return computed(raw_of(clamped(numbers, clamp), "f32", mode), *operands)

    return op.computing("f32", dtypes, compute)


def _quick_quotient(a: Array, b: Array) -> Array:
    """`div.approx` multiplies by a reciprocal, which is zero where it would be subnormal."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(0.0, b), a / b)


def _approximated(op: Decoder) -> Step:
    dtype = op.need(*FLOATS)
    if (op.maybe("approx", "full"), op.name) == ("approx", "div"):
        return _elementwise(op, dtype, 2, _quick_quotient)
    function, count = _APPROXIMATED[op.name], 2 if op.name == "div" else 1
    quick = _NATIVE.get(op.name, lambda x: function(x.astype(np.float64)))
    return _elementwise(op, dtype, count, function, _mode(op, dtype), quick)


def _extremum(op: Decoder) -> Step:
    dtype, absolute, propagate, signed = (
        op.need(*FLOATS),
        op.maybe("abs"),
        op.maybe("NaN"),
        op.maybe("xorsign"),
    )
    count = 3 if len(parse_operands(op.statement.operands, op.statement)) == 4 else 2

    def function(*operands: Array) -> Array:
        best = extreme(op.name, list(operands), bool(absolute), bool(propagate))
        return (
            np.where(np.signbit(operands[0]) ^ np.signbit(operands[1]), -best, best)
            if signed
            else best
        )

    def quick(*operands: Array) -> Array:
        best: Array = functools.reduce(np.minimum if op.name == "min" else np.maximum, operands)
        if np.count_nonzero(best == 0):
            return function(*operands)  # which knows that -0 < +0
        return best

    return _elementwise(op, dtype, count, function, quick=None if absolute or signed else quick)


def _sign(op: Decoder) -> Step:
    """Only the sign bits change, so a NaN keeps its payload."""
    dtype = op.need(*FLOATS)
    if op.name != "copysign" and "ftz" in op.modifiers:
        return _elementwise(op, dtype, 1, np.abs if op.name == "abs" else np.negative)
    size = width(dtype)
    top = 1 << (size - 1)
    signs = top | top >> (size // 2) if dtype.endswith("x2") else top
    rest = (1 << size) - 1 - signs
    if op.name == "copysign":
        return op.computing(
            dtype, (dtype, dtype), lambda a, b: computed(a.values & signs | b.values & rest, a, b)
        )
    if op.name == "abs":
        return op.computing(dtype, (dtype,), lambda a: a._replace(values=a.values & rest))
    return op.computing(dtype, (dtype,), lambda a: a._replace(values=a.values ^ signs))


def _classify(op: Decoder) -> Step:
    dtype = op.need("f32", "f64")
    smallest_normal = np.finfo(f"f{width(dtype) // 8}").tiny
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        # The manual counts zeros as normal.
        "normal": lambda x: np.isfinite(x) & ~tests["subnormal"](x),
        "subnormal": lambda x: (x != 0) & (np.abs(x) < smallest_normal),
    }
    test = tests[op.need(*tests)]
    return op.computing("pred", (dtype,), lambda a: computed(test(numbers_of(a.values, dtype)), a))


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("add", "sub", "mul", "fma", "mad"), _arithmetic),
    **dict.fromkeys(_APPROXIMATED, _approximated),
    **dict.fromkeys(("min", "max"), _extremum),
    **dict.fromkeys(("abs", "neg", "copysign"), _sign),
    "testp": _classify,
}
