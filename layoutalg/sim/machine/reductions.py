"""`red`, `atom` and `multimem`: updates of memory that do not race with each other within their scopes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutalg.diagnostics.rules.hazards import ILLEGAL_INSTRUCTION
from layoutalg.hardware.bits import numpy_dtype
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.sim.machine.memory import ByteMemory, record
from layoutalg.sim.machine.scopes import SYSTEM
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.values import Array, Bits, bitwise, computed

BITWISE = ("and", "or", "xor")
_NAN: Array = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
_HALVES = ("f16", "bf16", "f16x2", "bf16x2")


def element_type(name: str) -> np.dtype[Any]:
    """The NumPy type of one element of a PTX type, which for `f16x2` is one half."""
    name = name.removesuffix("x2").removesuffix("x4")
    return numpy_dtype(DTYPES["u" + name[1:] if name[1:].isdigit() and name[0] == "b" else name])


def _legal_sizes(space: str, operation: str, dtype: str) -> tuple[int, ...]:
    """The bytes that one thread may reduce at once."""
    integers = {
        **dict.fromkeys(BITWISE, ("b32", "b64")),
        **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64")),
        "add": ("u32", "s32", "u64", "f64"),
        **dict.fromkeys(("inc", "dec"), ("u32",) if space != "multimem" else ()),
        **dict.fromkeys(("exch", "cas"), ("b16", "b32", "b64") if space != "multimem" else ()),
    }
    if dtype in integers.get(operation, ()):
        return (int(dtype[1:]) // 8,)
    if operation == "add" and dtype in ("f32", *_HALVES):
        scalar = 2 if dtype in ("f16", "bf16") else 4
        return {"shared": (scalar,), "global": (scalar, 4, 8, 16)}.get(space, (4, 8, 16))
    if operation in ("min", "max") and dtype in _HALVES and space != "shared":
        return (8, 16) if dtype.endswith("x2") else (4, 8, 16)
    return ()


def check_reduction(
    machine: Machine, thread: int, space: str, operation: str, dtype: str, size: int
) -> None:
    if size not in _legal_sizes(space, operation, dtype):
        message = f"{space} memory has no reduction {operation}.{dtype} of {size} bytes"
        raise machine.error(ILLEGAL_INSTRUCTION, thread, message)
    machine.forms.add(
        f"{'multimem.red' if space == 'multimem' else f'red.{space}'}.{operation}.{dtype}"
    )


def extremum(operation: str, left: Array, right: Array) -> Array:
    """PTX's `min` or `max`: a NaN loses to a number, and -0 is less than +0."""
    with np.errstate(invalid="ignore"):
        first = (left < right) if operation == "min" else (left > right)
        if left.dtype.kind not in "iu":
            first |= np.isnan(right) | (
                (left == right) & (np.signbit(left) == (operation == "min"))
            )
    return np.where(first, left, right)


def extreme(
    operation: str, operands: Sequence[Array], absolute: bool = False, propagate: bool = False
) -> Array:
    """Of several, with the modifiers `.abs` and `.NaN`."""
    best = functools.reduce(
        functools.partial(extremum, operation), map(np.abs, operands) if absolute else operands
    )
    if not propagate:
        return best
    return np.where(functools.reduce(np.logical_or, map(np.isnan, operands)), _NAN, best)


class RegisterReduction(NamedTuple):
    """An operation over 32-bit registers, with the modifiers of `min` and `max`."""

    operation: str
    dtype: str
    absolute: bool
    propagate_nan: bool

    def of(self, registers: Sequence[Bits]) -> Bits:
        """Each thread's `min` or `max` of its own registers."""
        numbers = [register.values.view(element_type(self.dtype)) for register in registers]
        return computed(
            extreme(self.operation, numbers, self.absolute, self.propagate_nan).view(np.uint32),
            *registers,
        )


def flushed(values: Array) -> Array:
    """Subnormal float32 values become zeros of the same sign."""
    return np.where(
        np.abs(values) < np.finfo(np.float32).tiny,
        np.copysign(np.zeros_like(values), values),
        values,
    )


def _with_one_nan(values: Array) -> Array:
    """A float of 32 bits or fewer loses a NaN's sign and payload."""
    if values.dtype.kind in "iu" or values.itemsize == 8:
        return values
    nan = np.array((1 << 8 * values.itemsize - 1) - 1, f"u{values.itemsize}").view(values.dtype)
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(values), nan, values)


def combine(operation: str, old: Array, new: Array, flush: bool = False) -> Array:
    if operation in ("min", "max"):
        return _with_one_nan(extremum(operation, old, new))
    if operation == "inc":
        return np.where(old >= new, 0, old + 1)
    if operation == "dec":
        return np.where((old == 0) | (old > new), new, old - 1)
    with np.errstate(all="ignore"):
        total: Array = flushed(flushed(old) + flushed(new)) if flush else old + new
    return _with_one_nan(total)


def _rounds(starts: Array) -> Iterator[Array]:
    """The rows, in groups within which no address comes twice."""
    rows = np.arange(len(starts))
    while len(rows):
        firsts = np.unique(starts[rows], return_index=True)[1]
        yield rows[firsts]
        rows = np.delete(rows, firsts)


def reduce(
    machine: Machine,
    memory: ByteMemory,
    threads: Array,
    starts: Array,
    data: Bits,
    operation: str,
    dtype: str,
    expected: Array | None = None,
    scope: int = SYSTEM,
) -> Bits:
    """Combines each row of bytes with memory, and returns what was there. `expected` is the comparand of `cas`."""
    record(machine, memory, "atomic", threads, starts, data.values.shape[1], scope=scope)
    flush = dtype == "f32" and memory.space == "global"
    return update(machine, memory, threads, starts, data, operation, dtype, flush, expected)


def update(
    machine: Machine,
    memory: ByteMemory,
    threads: Array,
    starts: Array,
    data: Bits,
    operation: str,
    dtype: str,
    flush: bool,
    expected: Array | None = None,
) -> Bits:
    """`reduce`, with no regard to ordering. With `flush`, a sum takes subnormals for zeros."""
    size, element = data.values.shape[1], element_type(dtype)

    def naming(addresses: Array) -> Callable[[tuple[int, ...]], str]:
        return lambda at: f"a reduction into {memory.name_address(addresses[at[0]] + at[1])}"

    if memory.space == "global" or operation not in (*BITWISE, "exch"):
        machine.require_defined(data, threads, naming(starts))
    before = Bits(np.empty_like(data.values), np.empty_like(data.values))
    for rows in _rounds(starts):
        old = memory.get(machine, threads[rows], starts[rows], size)
        new = data.moved(lambda array, rows=rows: array[rows])  # type: ignore[misc]
        if operation in BITWISE:
            new = bitwise(operation, old, new)
        elif operation != "exch":
            machine.require_defined(old, threads[rows], naming(starts[rows]))
            if expected is not None:
                new = Bits(
                    np.where(
                        (old.values == expected[rows]).all(axis=1, keepdims=True),
                        new.values,
                        old.values,
                    )
                )
            else:
                new = Bits(
                    combine(
                        operation, old.values.view(element), new.values.view(element), flush
                    ).view(np.uint8)
                )
        memory.put(starts[rows], new)
        before.values[rows], before.mask[rows] = old.values, old.mask
        before = before._replace(origins=before.origins or old.origins)
    return before


def across_devices(copies: Sequence[Bits], operation: str, dtype: str, accumulator: str) -> Bits:
    """What `multimem.ld_reduce` makes of the rows of bytes that it has loaded from each device."""
    if operation in BITWISE:
        return functools.reduce(functools.partial(bitwise, operation), copies)
    element = element_type(dtype)
    numbers = [copy.values.view(element).astype(element_type(accumulator)) for copy in copies]
    total = functools.reduce(functools.partial(combine, operation), numbers)
    return computed(total.astype(element).view(np.uint8), *copies)
