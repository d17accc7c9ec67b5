"""Loads and stores of the rows from `lo` to `hi`, where those are known only at run time.

The plan is made for all the rows. In global memory each of its accesses is then guarded by the row of its address, so
no other row is touched, and the others need not exist. The instructions for shared memory and TMEM move several rows
at once, so there all rows are read, and a select chooses among them.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import attrs

import layoutalg as la
from layoutalg import ir as plans
from layoutalg.backend import BACKEND_UNSUPPORTED, BAD_ARGUMENT, integer
from layoutalg_mosaic._jax import Value, arith, ir, jax, mgpu, utils
from layoutalg_mosaic.operands import constant, word_of
from layoutalg_mosaic.views import Moving, View, as_own_ref, entries_of, scalar_of

_BACK, _LENGTH = "$rows_back", "$rows_length"


class Rows(NamedTuple):
    """Two 32-bit values, with `0 <= lo <= hi <=` the number of rows."""

    lo: Value
    hi: Value

    def mask(self, like: Any) -> Any:
        """Which elements of the array `like` are in these rows."""
        word = self.lo.type
        row = mgpu.FragmentedArray.broadcasted_iota(word, like.shape, 0, like.layout, is_signed=True)
        lo, hi = (mgpu.FragmentedArray.splat(end, like.shape, like.layout, is_signed=True) for end in self)
        return (row >= lo) & (row < hi)


def _has_run_time_bound(entry: Any) -> bool:
    late = (ir.Value, mgpu.FragmentedArray, jax.Array)
    return isinstance(entry, slice) and (isinstance(entry.start, late) or isinstance(entry.stop, late))


def split_rows(index: Any, count: int) -> tuple[Rows | None, tuple[Any, ...]]:
    """The run-time bounds in `index`, clamped to `count` rows, and the index with all rows in their place."""
    entries = entries_of(index)
    _require_only_rows(entries)
    if not entries or not _has_run_time_bound(rows := entries[0]):
        return None, entries
    if rows.step not in (None, 1):
        raise BAD_ARGUMENT.error(f"rows with run-time bounds have step 1, not {rows.step}")
    lo = word_of(scalar_of(0 if rows.start is None else rows.start))
    hi = word_of(scalar_of(count if rows.stop is None else rows.stop))
    lo = arith.minsi(arith.maxsi(lo, constant(0)), constant(count))
    return Rows(lo, arith.minsi(arith.maxsi(hi, lo), constant(count))), (slice(None), *entries[1:])


def _require_only_rows(entries: Sequence[Any]) -> None:
    if any(map(_has_run_time_bound, entries[1:])):
        raise BAD_ARGUMENT.error("only the first axis takes run-time bounds; for another, use a start and a fixed size")


def loaded_shape(shape: tuple[int, ...], entries: Sequence[Any], layout: Any) -> tuple[int, ...]:
    """The slice's shape, or that with all the ref's rows if the slice's are not known or do not fill `layout`."""
    _require_only_rows(entries)
    sizes = [slice(0, integer(one.size, "a slice's size", 1)) if isinstance(one, Moving) else one for one in entries]
    if sizes and _has_run_time_bound(sizes[0]):
        sizes[0] = slice(None)
    sliced = la.GmemTile(shape, "u8")[tuple(sizes)].shape
    padded = (shape[0], *sliced[1:])
    is_fixed = bool(entries) and isinstance(entries[0], slice)
    return padded if is_fixed and not _fills(sliced, layout) and _fills(padded, layout) else sliced


def _fills(shape: tuple[int, ...], layout: Any) -> bool:
    try:
        la.Fragment(shape, "u32", layout)
    except la.LayoutError:
        return False
    return True


class Guard(NamedTuple):
    """Keeps a plan's accesses to global memory within `rows`, which are `stride` bytes apart.

    `outer` has the larger strides of the other axes, largest first.
    """

    rows: Rows
    stride: int
    outer: tuple[int, ...]

    def variables(self) -> dict[str, Value]:
        lo, hi = self.rows
        length = arith.muli(arith.subi(hi, lo), constant(self.stride))
        return {_BACK: arith.muli(lo, constant(-self.stride)), _LENGTH: length}

    def applied(self, program: plans.Program) -> plans.Program:
        return attrs.evolve(program, instructions=tuple(map(self._guarded, program.instructions)))

    def _guarded(self, instruction: plans.Instruction) -> plans.Instruction:
        address = getattr(instruction, "address", None)
        if address is None or address.space not in ("global", "multimem"):
            return instruction
        if isinstance(address, plans.FarAddress):
            raise BACKEND_UNSUPPORTED.error("rows with run-time bounds must lie within 2 GiB; slice the ref first")
        position = address.offset
        for stride in self.outer:
            position = plans.Binary("%", position, stride)
        # Below `lo` the sum wraps round, so one unsigned comparison tests both bounds.
        inside = plans.Binary("<", plans.Binary("+", position, plans.Variable(_BACK)), plans.Variable(_LENGTH))
        when = inside if instruction.when == 1 else plans.Binary("&", plans.Binary("<", 0, instruction.when), inside)
        return attrs.evolve(instruction, when=when)


def guarded(part: View, rows: Rows) -> tuple[View, Guard]:
    """A window of global memory as a ref of its own, aligned so that no access spans two rows; and its guard."""
    own = as_own_ref(part)
    if own is None:
        raise BACKEND_UNSUPPORTED.error("rows with run-time bounds need a global ref that is untiled, in its own type")
    kind = getattr(own.source, "ref", own.source).type
    bits = [stride * utils.bitwidth(kind.element_type) for stride in kind.get_strides_and_offset()[0]]
    row = bits[own.tile.spans[0].axis]
    outer = [step for step, extent in zip(bits, kind.shape, strict=True) if step > row and extent > 1]
    outer.sort(reverse=True)
    if not row or gcd(row, *outer) % 8:
        raise BACKEND_UNSUPPORTED.error(f"rows with run-time bounds must be whole bytes apart, not {row} bits")
    whole: Any = own.tile.parent
    aligned = whole.replace(alignment=gcd(whole.alignment, row // 8)).transpose(*(span.axis for span in own.tile.spans))
    return View(aligned, own.source), Guard(rows, row // 8, tuple(step // 8 for step in outer))
