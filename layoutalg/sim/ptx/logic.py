"""Moves, comparisons and operations on bits. Each keeps track of undefined bits one by one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from layoutalg.sim.machine.values import (
    Array,
    Bits,
    bitwise,
    computed,
    join,
    origins_of,
    selected,
    split,
    tracked,
    viewed,
)
from layoutalg.sim.machine.warps import BytePicker
from layoutalg.sim.ptx.decoding import BITS, FLOATS, INTEGERS, Builder, Decoder, Step, resized, shifted, width
from layoutalg.sim.ptx.integers import typed
from layoutalg.sim.ptx.operands import Operand
from layoutalg.sim.ptx.rounding import numbers_of
from layoutalg.sim.ptx.state import UNSIGNED, Run

_SCALARS = (*BITS, *INTEGERS, "f32", "f64")
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_ORDERS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def packed(parts: list[Bits]) -> Bits:
    """The first part takes the lowest bits."""
    size = 8 * parts[0].values.itemsize * len(parts)
    return split(viewed(join(parts), UNSIGNED[size]))[0]


def unpacked(whole: Bits, count: int) -> list[Bits]:
    return split(viewed(join([whole]), UNSIGNED[8 * whole.values.itemsize // count]))


def _steered(result: Bits, *controls: Bits) -> Bits:
    """`result`, undefined as a whole wherever one of the operands that chose it is."""
    if all(control.defined is None for control in controls):
        return result
    return tracked(result.values, result.mask & computed(result.values, *controls).mask, origins_of(result, *controls))


def _inverted(bits: Bits) -> Bits:
    return bits._replace(values=~bits.values)


def _move(op: Decoder) -> Step:
    dtype, (target, source) = op.need("pred", *_SCALARS), op.operands(2)
    targets, sources = op.items(target, 1, 2, 4), op.items(source, 1, 2, 4)
    count = len(targets) * len(sources)
    if count == 1:
        write, read = op.result(targets[0], dtype), op.source(sources[0], dtype)
        return lambda run: write(run, read(run))
    if min(len(targets), len(sources)) > 1 or width(dtype) < 8 * count:
        raise op.malformed(f"it cannot pack or unpack .{dtype} so")
    part = f"b{width(dtype) // count}"
    if len(sources) > 1:
        write, readers = op.result(targets[0], dtype), [op.source(each, part) for each in sources]
        return lambda run: write(run, packed([read(run) for read in readers]))
    writers, read = [op.result(each, part) for each in targets], op.source(sources[0], dtype)

    def unpack(run: Run) -> None:
        for write, bits in zip(writers, unpacked(read(run), count), strict=True):
            write(run, bits)

    return unpack


def _bitwise(op: Decoder) -> Step:
    dtype = op.need("pred", *BITS)
    if op.name == "not":
        return op.computing(dtype, (dtype,), _inverted)
    if op.name == "cnot":
        return op.computing(dtype, (dtype,), lambda a: computed((a.values == 0).astype(a.values.dtype), a))
    return op.computing(dtype, (dtype, dtype), functools.partial(bitwise, op.name))


def _chosen(mask: Bits, where_set: Bits, where_clear: Bits) -> Bits:
    """Bit by bit. Where both sides agree, the mask does not matter."""
    either = bitwise("or", bitwise("and", mask, where_set), bitwise("and", _inverted(mask), where_clear))
    return either if mask.defined is None else bitwise("or", either, bitwise("and", where_set, where_clear))


def _lookup3(op: Decoder) -> Step:
    op.need("b32")
    table = op.immediate(op.operands(5)[-1])

    def compute(a: Bits, b: Bits, c: Bits, _: Bits) -> Bits:
        leaves = [Bits(np.full_like(a.values, 0xFFFFFFFF * (table >> row & 1))) for row in range(8)]
        for mask in (c, b, a):
            leaves = [_chosen(mask, high, low) for low, high in zip(leaves[::2], leaves[1::2], strict=True)]
        return leaves[0]

    return op.computing("b32", ["b32"] * 4, compute)


def _shift_left(array: Array, counts: Array) -> Array:
    """NumPy, like PTX, gives all zeros or all signs for a count beyond the width."""
    moved: Array = array << np.minimum(counts, 64).astype(array.dtype)
    return moved


def _shift_right(array: Array, counts: Array, signed: bool = False) -> Array:
    kind = f"{'i' if signed else 'u'}{array.itemsize}"
    moved: Array = (array.view(kind) >> np.minimum(counts, 64).astype(kind)).view(array.dtype)
    return moved


def _shift(op: Decoder) -> Step:
    dtype = op.need(*BITS, *INTEGERS)
    move = _shift_left if op.name == "shl" else functools.partial(_shift_right, signed=dtype[0] == "s")
    return op.computing(dtype, (dtype, "u32"), lambda a, n: _steered(shifted(a, lambda x: move(x, n.values)), n))


def _count_of(op: Decoder) -> Callable[[Array], Array]:
    return (lambda n: np.minimum(n, 32)) if op.need("clamp", "wrap") == "clamp" else (lambda n: n & 31)


def _funnel(op: Decoder) -> Step:
    left, count_of = op.need("l", "r") == "l", _count_of(op)
    op.need("b32")

    def compute(low: Bits, high: Bits, n: Bits) -> Bits:
        down = 32 - count_of(n.values) if left else count_of(n.values)
        return _steered(resized(shifted(packed([low, high]), lambda x: _shift_right(x, down)), 32), n)

    return op.computing("b32", ("b32", "b32", "u32"), compute)


def _field(a: Bits, start: Array, length: Array, signed: bool) -> Bits:
    size = 8 * a.values.itemsize
    spare = size - np.minimum(length, size)

    def extract(array: Array) -> Array:
        top_aligned = _shift_left(_shift_right(array, start, signed), spare)
        return _shift_right(top_aligned, spare, signed)

    return shifted(a, extract)


def _extract(op: Decoder) -> Step:
    dtype = op.need("u32", "u64", "s32", "s64")

    def compute(a: Bits, start: Bits, length: Bits) -> Bits:
        return _steered(_field(a, start.values & 0xFF, length.values & 0xFF, dtype[0] == "s"), start, length)

    return op.computing(dtype, (dtype, "u32", "u32"), compute)


def _extend(op: Decoder) -> Step:
    count_of, dtype = _count_of(op), op.need("u32", "s32")
    return op.computing(
        dtype, (dtype, "u32"), lambda a, n: _steered(_field(a, 0 * n.values, count_of(n.values), dtype[0] == "s"), n)
    )


def _mask(like: Array, start: Array, length: Array) -> Array:
    return _shift_left(~_shift_left(~np.zeros_like(like), length), start)


def _bit_mask(op: Decoder) -> Step:
    count_of = _count_of(op)
    op.need("b32")
    return op.computing(
        "b32", ("u32", "u32"), lambda a, n: computed(_mask(a.values, count_of(a.values), count_of(n.values)), a, n)
    )


def _insert(op: Decoder) -> Step:
    dtype = op.need("b32", "b64")

    def compute(field: Bits, base: Bits, start: Bits, length: Bits) -> Bits:
        at = start.values & 0xFF
        mask = Bits(_mask(base.values, at, length.values & 0xFF))
        return _steered(_chosen(mask, shifted(field, lambda x: _shift_left(x, at)), base), start, length)

    return op.computing(dtype, (dtype, dtype, "u32", "u32"), compute)


@functools.lru_cache(maxsize=256)
def _picker(selectors: bytes) -> BytePicker:
    return BytePicker(np.frombuffer(selectors, np.uint16))


def _permute(op: Decoder) -> Step:
    op.need("b32")

    def compute(low: Bits, high: Bits, selector: Bits) -> Bits:
        selector = resized(selector, 16)
        return _steered(_picker(selector.values.tobytes())(low, high), selector)

    return op.computing("b32", ["b32"] * 3, compute)


def _select(op: Decoder) -> Step:
    dtype = op.need(*_SCALARS)

    def compute(yes: Bits, no: Bits, condition: Bits) -> Bits:
        return _steered(selected(condition.values, yes, no), condition)

    return op.computing(dtype, (dtype, dtype, "pred"), compute)


def _comparison(op: Decoder, dtype: str) -> Callable[[Bits, Bits], Bits]:
    if dtype not in FLOATS:
        order = op.need(*_ORDERS, *_UNSIGNED_ORDERS)
        test, kind = (
            _ORDERS[_UNSIGNED_ORDERS.get(order, order)],
            f"u{dtype[1:]}" if order in _UNSIGNED_ORDERS else dtype,
        )
        return lambda a, b: computed(test(typed(a, kind), typed(b, kind)), a, b)
    order, flush = op.need(*_ORDERS, *(f"{name}u" for name in _ORDERS), "num", "nan"), bool(op.maybe("ftz"))

    def compare(a: Bits, b: Bits) -> Bits:
        x, y = (numbers_of(each.values, dtype.removesuffix("x2"), flush) for each in (a, b))
        ordered = _ORDERS[order[:2]](x, y) if order[:2] in _ORDERS else order == "num"
        return computed(np.where(np.isnan(x) | np.isnan(y), order == "nan" or order[2:] == "u", ordered), a, b)

    return compare


def _tests(op: Decoder, dtype: str) -> tuple[Operand, Callable[[Run], list[Bits]]]:
    """The target of a `setp` or `set`, and its two verdicts: the test and its negation, or the tests of two halves."""
    compare, joiner = _comparison(op, dtype), op.maybe("and", "or", "xor")
    target, left, right, *extra = op.operands(4 if joiner else 3)
    readers = op.source(left, dtype), op.source(right, dtype)
    read_extra = op.source(extra[0], "pred") if extra else None

    def verdicts(run: Run) -> list[Bits]:
        a, b = (read(run) for read in readers)
        if dtype.endswith("x2"):
            found = list(map(compare, unpacked(a, 2), unpacked(b, 2)))
        else:
            found = [verdict := compare(a, b), _inverted(verdict)]
        return [bitwise(joiner, each, read_extra(run)) for each in found] if read_extra else found

    return target, verdicts


def _set_predicate(op: Decoder) -> Step:
    target, verdicts = _tests(op, op.need(*BITS, *INTEGERS, *FLOATS))
    writers = op.results(target, "pred")

    def step(run: Run) -> None:
        for write, verdict in zip(writers, verdicts(run), strict=True):
            write(run, verdict)

    return step


def _set(op: Decoder) -> Step:
    result = op.need("u32", "s32", "f32")
    target, verdicts = _tests(op, op.need(*_SCALARS, "f16", "bf16"))
    write, true = op.result(target, result), np.uint32(0x3F800000 if result == "f32" else 0xFFFFFFFF)
    return lambda run: write(run, computed((verdict := verdicts(run)[0]).values * true, verdict))


BUILDERS: dict[str, Builder] = {
    "mov": _move,
    **dict.fromkeys(("and", "or", "xor", "not", "cnot"), _bitwise),
    "lop3": _lookup3,
    **dict.fromkeys(("shl", "shr"), _shift),
    "shf": _funnel,
    "bfe": _extract,
    "szext": _extend,
    "bmsk": _bit_mask,
    "bfi": _insert,
    "prmt": _permute,
    "selp": _select,
    "setp": _set_predicate,
    "set": _set,
}
