"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from layoutalg.sim.machine.values import Array, Bits, computed, origins_of, tracked
from layoutalg.sim.ptx.decoding import INTEGERS, Builder, Decoder, Step, resized, width
from layoutalg.sim.ptx.state import UNSIGNED, Run
from layoutalg.sim.ptx.syntax import Register

_PAIRS = ("u16x2", "s16x2")
_CARRY = Register("the carry flag", 1, 0)


def typed(bits: Bits, dtype: str) -> Array:
    """The values as signed or unsigned integers. A pair gives two for each thread."""
    size = width(dtype.removesuffix("x2")) // 8
    values = np.ascontiguousarray(bits.values) if dtype in _PAIRS else bits.values
    return values.view(f"{'i' if dtype[0] == 's' else 'u'}{size}")


def _carried(values: Array, *operands: Bits) -> Bits:
    """The result of a sum or a product, in which an undefined bit spoils only itself and those above it."""
    doubts = [~operand.defined for operand in operands if operand.defined is not None]
    if not doubts:
        return Bits(values)
    doubt = np.bitwise_or.reduce(doubts)
    return tracked(values, ~(doubt | -doubt), origins_of(*operands))


def _plain(op: Decoder, dtype: str, count: int, function: Callable[..., Array]) -> Step:
    def compute(*operands: Bits) -> Bits:
        return computed(function(*(typed(each, dtype) for each in operands)).view(UNSIGNED[width(dtype)]), *operands)

    return op.computing(dtype, [dtype] * count, compute)


def _with_carry(op: Decoder, dtype: str, first: Callable[..., Bits], count: int) -> Step:
    """Extended precision: `first` of all operands but the last, plus or minus the last and any carry."""
    sets, uses, subtracts = op.maybe("cc"), op.name.endswith("c"), op.name.startswith("sub")
    target, *operands = op.operands(1 + count)
    write, readers = op.result(target, dtype), [op.source(operand, dtype) for operand in operands]

    def step(run: Run) -> None:
        *others, last = (read(run) for read in readers)
        start, carry = first(*others), run.read(_CARRY) if uses else Bits(np.zeros(len(run.active), bool))
        term = last.values.astype(object) + carry.values.astype(int)
        exact = start.values.astype(object) + (-term if subtracts else term)
        write(run, computed((exact % (1 << width(dtype))).astype(last.values.dtype), start, last, carry))
        if sets:
            run.write(_CARRY, computed((exact >> width(dtype)).astype(bool), start, last, carry))

    return step


def _add(op: Decoder) -> Step:
    dtype, function = op.need(*INTEGERS, *_PAIRS), np.add if op.name == "add" else np.subtract
    if op.name.endswith("c") or "cc" in op.modifiers:
        return _with_carry(op, dtype, lambda a: a, 2)
    if dtype == "s32" and op.maybe("sat"):
        return _plain(op, dtype, 2, lambda a, b: function(a, b, dtype=np.int64).clip(-(2**31), 2**31 - 1).astype("i4"))
    if dtype in _PAIRS:
        return _plain(op, dtype, 2, function)
    return op.computing(dtype, (dtype, dtype), lambda a, b: _carried(function(a.values, b.values), a, b))


def _multiply(op: Decoder) -> Step:
    part, dtype = op.need("lo", "hi", "wide"), op.need(*INTEGERS)
    size, signed = width(dtype), dtype[0] == "s"
    if part == "wide" and (size == 64 or op.name == "madc"):
        raise op.malformed("this product has no wide form")
    result = f"{dtype[0]}{2 * size}" if part == "wide" else dtype

    def product(a: Bits, b: Bits) -> Bits:
        if part == "hi":
            high = (typed(a, dtype).astype(object) * typed(b, dtype).astype(object) >> size) % (1 << size)
            return computed(high.astype(UNSIGNED[size]), a, b)
        a, b = resized(a, width(result), signed), resized(b, width(result), signed)
        if a.defined is not None and b.defined is None and not (b.values & b.values - 1).any():
            return tracked(a.values * b.values, ~(~a.defined * b.values), a.origins)  # compilers shift this way
        return _carried(a.values * b.values, a, b)

    def multiply_add(a: Bits, b: Bits, c: Bits) -> Bits:
        term = product(a, b)
        return _carried(term.values + c.values, term, c)

    if op.name == "madc" or ("cc" in op.modifiers and op.name == "mad" and part != "wide"):
        return _with_carry(op, dtype, product, 3)
    if op.name == "mul":
        return op.computing(result, (dtype, dtype), product)
    return op.computing(result, (dtype, dtype, result), multiply_add)


def _divide(op: Decoder) -> Step:
    """Quotients round towards zero. Division by zero has no defined result."""
    dtype, line = op.need(*INTEGERS), op.statement.line

    def compute(a: Bits, b: Bits) -> Bits:
        top, bottom = typed(a, dtype), typed(b, dtype)
        remainder = np.fmod(top, bottom)
        values = (remainder if op.name == "rem" else (top - remainder) // bottom).view(a.values.dtype)
        return computed(
            values, a, b, tracked(bottom != 0, bottom != 0, ((None, f"a division by zero on line {line}"),))
        )

    return op.computing(dtype, (dtype, dtype), compute)


def _extremum(op: Decoder) -> Step:
    dtype, function = op.need(*INTEGERS, *_PAIRS), np.minimum if op.name == "min" else np.maximum
    if op.maybe("relu"):
        return _plain(op, dtype, 2, lambda a, b: np.maximum(function(a, b), 0))
    return _plain(op, dtype, 2, function)


def _sign(op: Decoder) -> Step:
    return _plain(op, op.need("s16", "s32", "s64"), 1, np.abs if op.name == "abs" else np.negative)


_COUNTS: dict[str, Callable[[int, int], int]] = {
    "popc": lambda value, size: value.bit_count(),
    "clz": lambda value, size: size - value.bit_length(),
    "brev": lambda value, size: int(f"{value:0{size}b}"[::-1], 2),
}


def _count(op: Decoder) -> Step:
    dtype, function = op.need("b32", "b64"), _COUNTS[op.name]
    result = dtype if op.name == "brev" else "u32"

    def compute(a: Bits) -> Bits:
        return computed(
            np.array([function(value, width(dtype)) for value in a.values.tolist()], UNSIGNED[width(result)]), a
        )

    return op.computing(result, (dtype,), compute)


def _find_bit(op: Decoder) -> Step:
    as_shift, dtype = op.maybe("shiftamt"), op.need("u32", "u64", "s32", "s64")

    def compute(a: Bits) -> Bits:
        found = np.array([max(value, ~value).bit_length() - 1 for value in typed(a, dtype).tolist()])
        return computed((np.where(found < 0, found, width(dtype) - 1 - found) if as_shift else found).astype("u4"), a)

    return op.computing("u32", (dtype,), compute)


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("add", "sub", "addc", "subc"), _add),
    **dict.fromkeys(("mul", "mad", "madc"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("min", "max"), _extremum),
    **dict.fromkeys(("abs", "neg"), _sign),
    **dict.fromkeys(_COUNTS, _count),
    "bfind": _find_bit,
}
