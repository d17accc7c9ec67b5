"""Integer arithmetic.

Registers hold unsigned bits, which `typed` views as the instruction's type. Results that need more than 64 bits are
worked out in Python's integers. Undefined bits spread only upwards in a sum or a product: if bit 4 of an operand is
undefined, bits 0 to 3 of the result are still defined.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from layoutalg.sim.machine.values import Array, Bits, by_thread, computed, origins_of, tracked
from layoutalg.sim.ptx.decoding import INTEGERS, Builder, Decoder, Step, width
from layoutalg.sim.ptx.packing import resized, typed
from layoutalg.sim.ptx.state import UNSIGNED, Run
from layoutalg.sim.ptx.syntax import Register

_PAIRS = ("u16x2", "s16x2")
_S32 = np.iinfo(np.int32)
_CARRY = Register("the carry flag", 1, 0)


def _rippled(values: Array, *operands: Bits) -> Bits:
    """The result of a sum or a product, in which an undefined bit spoils only itself and those above it."""
    masks = [~operand.defined for operand in operands if operand.defined is not None]
    if not masks:
        return Bits(values)
    undefined = np.bitwise_or.reduce(masks)
    # x | -x: x's lowest bit, and all above.
    return tracked(values, ~(undefined | -undefined), origins_of(*operands))


def _elementwise(op: Decoder, dtype: str, count: int, function: Callable[..., Array]) -> Step:
    """An instruction whose result is wholly undefined if any bit of its `count` operands is."""

    def compute(*operands: Bits) -> Bits:
        return computed(
            function(*(typed(each, dtype) for each in operands)).view(UNSIGNED[width(dtype)]),
            *operands,
        )

    return op.computing(dtype, [dtype] * count, compute)


def _with_carry(op: Decoder, dtype: str, first: Callable[..., Bits], count: int) -> Step:
    """Extended precision: `first` of all operands but the last, plus or minus the last and any carry.

    A device subtracts by adding the complement, so its flag is clear for a borrow. That shows only
    where sums and differences share a chain.
    """
    carries_out, carries_in, subtracts = (
        op.maybe("cc"),
        op.name.endswith("c"),
        op.name.startswith("sub"),
    )
    target, *operands = op.operands(1 + count)
    write, readers = op.result(target, dtype), [op.source(operand, dtype) for operand in operands]

    def total(*operands: Bits, carrying: bool) -> Bits:
        *others, last, carry = operands
        start, term = first(*others), ~last.values if subtracts else last.values
        exact = start.values.astype(object) + term.astype(object) + carry.values.astype(int)
        if carrying:
            return computed((exact >> width(dtype)).astype(bool), start, last, carry)
        return computed((exact % (1 << width(dtype))).astype(last.values.dtype), start, last, carry)

    def step(run: Run) -> None:
        values = [read(run) for read in readers]
        values.append(run.read(_CARRY) if carries_in else Bits(np.full(len(run.active), subtracts)))
        write(run, by_thread(functools.partial(total, carrying=False), *values))
        if carries_out:
            run.write(_CARRY, by_thread(functools.partial(total, carrying=True), *values))

    return step


def _add(op: Decoder) -> Step:
    dtype, function = op.need(*INTEGERS, *_PAIRS), np.add if op.name == "add" else np.subtract
    if op.name.endswith("c") or "cc" in op.modifiers:
        return _with_carry(op, dtype, lambda a: a, 2)
    if dtype == "s32" and op.maybe("sat"):
        return _elementwise(
            op,
            dtype,
            2,
            lambda a, b: function(a, b, dtype="i8").clip(_S32.min, _S32.max).astype("i4"),
        )
    if dtype in _PAIRS:
        return _elementwise(op, dtype, 2, function)
    return op.computing(
        dtype,
        (dtype, dtype),
        lambda a, b: _rippled(function(a.values, b.values), a, b),
        broadcasts=True,
    )


def _multiply(op: Decoder) -> Step:
    part, dtype = op.need("lo", "hi", "wide"), op.need(*INTEGERS)
    size, signed = width(dtype), dtype[0] == "s"
    if part == "wide" and (size == 64 or op.name == "madc"):
        raise op.malformed("this product has no wide form")
    result = f"{dtype[0]}{2 * size}" if part == "wide" else dtype
    result_size = width(result)

    def product(a: Bits, b: Bits) -> Bits:
        if part == "hi":
            high = (typed(a, dtype).astype(object) * typed(b, dtype).astype(object) >> size) % (
                1 << size
            )
            return computed(high.astype(UNSIGNED[size]), a, b)
        a, b = resized(a, result_size, signed), resized(b, result_size, signed)
        # Compilers shift by multiplying with a power of two, and the undefined bits then only move.
        if a.defined is not None and b.defined is None and not (b.values & (b.values - 1)).any():
            return tracked(a.values * b.values, ~(~a.defined * b.values), a.origins)
        return _rippled(a.values * b.values, a, b)

    def multiply_add(a: Bits, b: Bits, c: Bits) -> Bits:
        term = product(a, b)
        return _rippled(term.values + c.values, term, c)

    if op.name == "madc" or ("cc" in op.modifiers and op.name == "mad" and part != "wide"):
        return _with_carry(op, dtype, product, 3)
    if op.name == "mul":
        return op.computing(result, (dtype, dtype), product, broadcasts=True)
    return op.computing(result, (dtype, dtype, result), multiply_add, broadcasts=True)


def _divide(op: Decoder) -> Step:
    """Quotients round towards zero. Division by zero has no defined result; JAX's tests expect all ones."""
    dtype, line = op.need(*INTEGERS), op.statement.line

    def compute(a: Bits, b: Bits) -> Bits:
        top, bottom = typed(a, dtype), typed(b, dtype)
        remainder = np.fmod(top, bottom)
        values = (remainder if op.name == "rem" else (top - remainder) // bottom).view(
            a.values.dtype
        )
        values = np.where(bottom == 0, ~np.zeros_like(values), values)
        nonzero = tracked(bottom != 0, bottom != 0, ((None, f"a division by zero on line {line}"),))
        return computed(values, a, b, nonzero)

    return op.computing(dtype, (dtype, dtype), compute)


def _extremum(op: Decoder) -> Step:
    dtype, function = op.need(*INTEGERS, *_PAIRS), np.minimum if op.name == "min" else np.maximum
    if op.maybe("relu"):
        return _elementwise(op, dtype, 2, lambda a, b: np.maximum(function(a, b), 0))
    return _elementwise(op, dtype, 2, function)


def _sign(op: Decoder) -> Step:
    return _elementwise(
        op, op.need("s16", "s32", "s64"), 1, np.abs if op.name == "abs" else np.negative
    )


_COUNTS: dict[str, Callable[[int, int], int]] = {
    "popc": lambda value, size: value.bit_count(),
    "clz": lambda value, size: size - value.bit_length(),
    "brev": lambda value, size: int(f"{value:0{size}b}"[::-1], 2),
}


def _count(op: Decoder) -> Step:
    dtype, function = op.need("b32", "b64"), _COUNTS[op.name]
    result = dtype if op.name == "brev" else "u32"

    def compute(a: Bits) -> Bits:
        counts = [function(value, width(dtype)) for value in a.values.tolist()]
        return computed(np.array(counts, UNSIGNED[width(result)]), a)

    return op.computing(result, (dtype,), compute)


def _find_bit(op: Decoder) -> Step:
    """`bfind`: the highest bit that differs from the sign, or -1. `.shiftamt` counts it from the top."""
    as_shift, dtype = op.maybe("shiftamt"), op.need("u32", "u64", "s32", "s64")

    def compute(a: Bits) -> Bits:
        found = np.array(
            [max(value, ~value).bit_length() - 1 for value in typed(a, dtype).tolist()]
        )
        return computed(
            (np.where(found < 0, found, width(dtype) - 1 - found) if as_shift else found).astype(
                "u4"
            ),
            a,
        )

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
