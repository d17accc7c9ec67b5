"""A proof that a run-time start does nothing to a program but move its addresses with the views that they serve.

An address such as `thread * 16 + (j / 8) * 256` is a sum. Each term must depend on no start, or on one start and
nothing else. The terms of `j` then move all threads alike, and by an amount that is compared with what the view's
layout says. Where both are linear in `j`, a few starts settle it. Otherwise both are evaluated at all of them, which
is arithmetic on one array and no simulation.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import attrs
import numpy as np

from layoutalg.hardware.memory import WORD_BITS
from layoutalg.ir import instructions as ir
from layoutalg.ir.index import WORD_MASK, Binary, Index, Lookup, Variable, evaluate
from layoutalg.ir.plan import Plan
from layoutalg.sim.machine.values import Array
from layoutalg.tiles import Tile
from layoutalg.tiles.views import Span
from layoutalg.verify.interface import variables_of
from layoutalg.verify.places import along

MAX_LISTED = 1 << 22  # starts of one variable, or elements of its windows, that are put in an array
_LINEAR_SAMPLE = 256  # enough to meet every remainder that an alignment or a swizzle can tell apart


class Unproved(Exception):
    """The program is not of the form that the proof covers. It may still be right."""


class Touch(NamedTuple):
    """Instruction `site`, of operation `step`, uses `address`, which moves as `view` does."""

    site: int
    step: int
    instruction: ir.Instruction
    address: ir.Address
    view: Tile


def addresses_of(instruction: ir.Instruction) -> Iterator[ir.Address]:
    for operand in attrs.astuple(instruction, recurse=False):
        if isinstance(operand, ir.SharedMatrix):
            yield operand.address
        elif isinstance(operand, ir.Address):
            yield operand


def _terms(index: Index) -> list[Index]:
    return [*_terms(index.left), *_terms(index.right)] if isinstance(index, Binary) and index.op == "+" else [index]


def moves_at(view: Tile, name: str, starts: Array) -> Array:
    """How far each start of one variable moves a view's first element, before any swizzle: in bytes, or in TMEM in
    its own address units."""
    storage, total = view.storage, np.zeros_like(starts)
    for span in view.spans:
        if span.dynamic and span.dynamic.name == name:
            digits = storage.layout.digits[span.axis]
            total += along(digits, starts + span.start) - along(digits, np.array(span.start))
    if view.memory == "tmem":
        bits, unit = 1, WORD_BITS
    else:
        bits, unit = (8, 128) if storage.padded else (storage.element.bits, 8)
    if (total * bits % unit).any():
        raise Unproved
    return total * bits // (WORD_BITS if view.memory == "tmem" else 8)


def _has_one_stride(view: Tile, span: Span) -> bool:
    digits = [digit for digit in view.storage.layout.digits[span.axis] if digit[0] > 1]
    return all(extent * stride == following for (extent, stride), (_, following) in pairwise(digits))


class Motion:
    """Raises `Unproved`, or lists in `touches` the accesses to every buffer that has a moving view.

    `samples` has the starts of each variable that stand for all, and `moves` each view's movement at those.
    """

    def __init__(self, plan: Plan) -> None:
        self.variables = {name: moving for name, moving in variables_of(plan).items() if moving.max_start}
        self._names: dict[Index, frozenset[str]] = {}
        self._sums: dict[tuple[Index, ...], Array] = {}
        views = {tile: None for op in plan.operations for tile in op.tiles.values() if tile.memory != "registers"}
        used = [(site, step, at) for site, step in enumerate(plan.instructions) for at in addresses_of(step)]
        self._irregular: set[str] = set()
        for instruction in plan.instructions:
            self._check_form(instruction)
        for view in views:
            self._check_windows(view)
        self.samples = {name: self._sample(name) for name in self.variables}
        self.moves = {view: self._moves_of(view) for view in views}
        moving_buffers = {view.name for view in views if self.moves[view]}
        stops = [step.stop for step in plan.steps]
        self.touches: list[Touch] = []
        for site, instruction, address in used:
            if address.buffer in moving_buffers:
                step = int(np.searchsorted(stops, site, "right"))
                tiles = plan.operations[step].tiles.values() if step < len(stops) else ()
                view = next((t for t in tiles if t.name == address.buffer and self._follows(address, t)), None)
                if view is None:
                    raise Unproved
                self.touches.append(Touch(site, step, instruction, address, view))
            elif any(self._starts_in(index) for index in _indices_of(address)):
                raise Unproved

    def every_start(self, name: str) -> Array:
        moving = self.variables[name]
        if moving.max_start // moving.multiple_of >= MAX_LISTED:
            raise Unproved
        return np.arange(0, moving.max_start + 1, moving.multiple_of)

    def _sample(self, name: str) -> Array:
        moving = self.variables[name]
        if name in self._irregular or moving.max_start <= _LINEAR_SAMPLE * moving.multiple_of:
            return self.every_start(name)
        return np.append(np.arange(_LINEAR_SAMPLE) * moving.multiple_of, moving.max_start)

    def _moves_of(self, view: Tile) -> dict[str, Array]:
        moves = {name: moves_at(view, name, starts) for name, starts in self.samples.items()}
        return {name: some for name, some in moves.items() if some.any()}

    def _names_in(self, index: Index) -> frozenset[str]:
        if isinstance(index, int):
            return frozenset()
        if index not in self._names:
            if isinstance(index, Variable):
                self._names[index] = frozenset([index.name])
            elif isinstance(index, Binary):
                self._names[index] = self._names_in(index.left) | self._names_in(index.right)
            else:
                self._names[index] = self._names_in(index.index)
        return self._names[index]

    def _starts_in(self, index: Index) -> set[str]:
        return self.variables.keys() & self._names_in(index)

    def _check_form(self, instruction: ir.Instruction) -> None:
        """Only addresses may depend on a start, in terms of their own."""
        operands = attrs.astuple(instruction, recurse=False)
        if any(isinstance(each, Variable | Binary | Lookup) and self._starts_in(each) for each in operands):
            raise Unproved
        for address in addresses_of(instruction):
            if isinstance(address, ir.FarAddress):
                terms = [jump.count for jump in address.jumps]
                if self._starts_in(address.offset):  # a sum that wraps, inside one that does not
                    raise Unproved
            else:
                terms = _terms(address.offset)
            for term in filter(self._starts_in, terms):
                if len(self._names_in(term)) > 1:
                    raise Unproved
                if not self._is_linear(term):
                    self._irregular |= self._starts_in(term)

    def _is_linear(self, term: Index) -> bool:
        match term:
            case int() | Variable():
                return True
            case Binary("/", Variable(name), int(divisor)):
                return divisor > 0 and self.variables[name].multiple_of % divisor == 0
            case Binary("*", left, int()):
                return self._is_linear(left)
            case Binary("+", left, right):
                return self._is_linear(left) and self._is_linear(right)
        return False

    def _check_windows(self, view: Tile) -> None:
        """All the elements of a view must move alike."""
        for span in view.spans:
            if span.dynamic and span.dynamic.max_start and not _has_one_stride(view, span):
                self._irregular.add(span.dynamic.name)
                digits, starts = view.storage.layout.digits[span.axis], self.every_start(span.dynamic.name)
                period = view.storage.layout.shape[span.axis] // digits[-1][0]
                firsts = np.unique((starts + span.start) % period)
                if len(firsts) * span.size > MAX_LISTED:
                    raise Unproved
                steps = np.diff(along(digits, firsts[:, None] + np.arange(span.size)))
                if (steps != steps[0]).any():
                    raise Unproved

    def _growth(self, name: str, terms: tuple[Index, ...]) -> Array:
        """What the sum of one variable's terms gains, from a start of 0 to each sample."""
        if terms not in self._sums:
            try:
                with np.errstate(divide="raise", over="ignore"):
                    values: Any = sum(evaluate(term, {name: self.samples[name]}) for term in terms)
            except (IndexError, ArithmeticError):
                raise Unproved from None
            self._sums[terms] = values - values[0]
        return self._sums[terms]

    def _follows(self, address: ir.Address, view: Tile) -> bool:
        for name, starts in self.samples.items():
            error = np.zeros_like(starts) - self.moves[view].get(name, 0)
            if isinstance(address, ir.FarAddress):
                for jump in address.jumps:
                    if name in self._names_in(jump.count):
                        error += self._growth(name, (jump.count,)) * jump.stride
            elif terms := tuple(term for term in _terms(address.offset) if name in self._names_in(term)):
                error = (error + self._growth(name, terms)) & WORD_MASK
            if error.any():
                return False
        return True


def _indices_of(address: ir.Address) -> list[Index]:
    return [address.offset, *(jump.count for jump in (address.jumps if isinstance(address, ir.FarAddress) else ()))]
