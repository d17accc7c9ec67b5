"""The operands of one statement, from its tokens."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple, TypeAlias

from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.hazards import PTX_SYNTAX
from layoutalg.sim.ptx.syntax import integer_of, is_name, width_of

_FLOAT_BITS = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_DECIMAL = re.compile(r"\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE]\d+")


class Name(NamedTuple):
    text: str
    offset: int = 0
    negated: bool = False


class Real(NamedTuple):
    """A floating-point constant, as the bits of a float of `width` bits."""

    bits: int
    width: int


class Address(NamedTuple):
    base: Name | None
    offset: int


Scalar: TypeAlias = Name | Real | int
Operand: TypeAlias = Scalar | Address | list[Scalar]  # a list is a vector, or the `d|p` of two results


def constant_bits(constant: Real | int, dtype: str) -> int | None:
    """The bits of a constant as a value of `dtype`, if it can be one."""
    width = width_of(dtype) or 0
    if isinstance(constant, int) and dtype not in ("f32", "f64"):
        return int(constant != 0) if width == 1 else constant & (1 << width) - 1
    if isinstance(constant, Real) and constant.width == width:
        return constant.bits
    if dtype not in ("f32", "f64"):
        return None
    value: float = constant if isinstance(constant, int) else _value(constant)
    try:
        return int.from_bytes(struct.pack("<f" if width == 32 else "<d", value), "little")
    except OverflowError:
        return None


def _value(real: Real) -> float:
    return float(struct.unpack("<f" if real.width == 32 else "<d", real.bits.to_bytes(real.width // 8, "little"))[0])


def constant_of(token: str) -> Real | int | None:
    """A number with an optional minus sign."""
    negative, digits = token.startswith("-"), token.removeprefix("-")
    if (integer := integer_of(digits)) is not None:
        return -integer if negative else integer
    if _FLOAT_BITS.fullmatch(digits):
        width = 4 * len(digits) - 8
        return Real(int(digits[2:], 16) ^ negative << width - 1, width)
    if _DECIMAL.fullmatch(digits):
        return Real(int.from_bytes(struct.pack("<d", float(token)), "little"), 64)
    return None


def parse_operands(tokens: list[str], where: object) -> list[Operand]:
    return _Reader(tokens, where).operands() if tokens else []


class _Reader:
    def __init__(self, tokens: list[str], where: object) -> None:
        self.rest, self.where = ["", *reversed(tokens)], where

    def expected(self, what: str) -> LayoutError:
        return PTX_SYNTAX.error(f"{self.where}: expected {what}, and found {self.rest[-1][:40] or ';'!r}")

    def skip(self, token: str) -> bool:
        return self.rest[-1] == token and bool(self.rest.pop())

    def closed(self, token: str) -> None:
        if not self.skip(token):
            raise self.expected(repr(token))

    def operands(self) -> list[Operand]:
        found = [self.operand()]
        while self.skip(","):
            found.append(self.operand())
        if self.rest[-1]:
            raise self.expected("',' or ';'")
        return found

    def operand(self) -> Operand:
        if self.skip("{"):
            items = [self.scalar()]
            while self.skip(","):
                items.append(self.scalar())
            self.closed("}")
            return items
        if self.skip("["):
            place = self.scalar()
            if isinstance(place, Real):
                raise self.expected("an address")
            self.closed("]")
            return Address(None, place) if isinstance(place, int) else Address(Name(place.text), place.offset)
        first = self.scalar()
        return [first, self.scalar()] if self.skip("|") else first

    def scalar(self) -> Scalar:
        negated = self.skip("!")
        if is_name(self.rest[-1]):
            return Name(self.rest.pop(), self.offset(), negated)
        constant = self.constant()
        if isinstance(constant, Real):
            return constant
        return int(not constant) if negated else constant + self.offset()

    def constant(self) -> Real | int:
        sign = "-" * self.skip("-")
        constant = constant_of(sign + self.rest[-1])
        if constant is None:
            raise self.expected("a register or a number")
        self.rest.pop()
        return constant

    def offset(self) -> int:
        total = 0
        while self.skip("+") or self.rest[-1] == "-":
            term = self.constant()
            if isinstance(term, Real):
                raise self.expected("an integer offset")
            total += term
        return total
