"""Reads CuTe text, as C++ CuTe, the CuTe DSL, pycute and tensor-layouts print it, and as C++ spells its types."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypeAlias

from layoutalg.algebra.digits import Digit, Digits
from layoutalg.algebra.layout import Layout, mode_names, trusted
from layoutalg.algebra.xor import Xor, after, is_power_of_two, swizzle_xor, width
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.arguments import shown
from layoutalg.diagnostics.rules.algebra import CUTE_TEXT, TOO_LARGE
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT

MAX_TEXT = 4096
MAX_NESTING = 32

Tree: TypeAlias = "int | list[Tree]"

# What editors and web pages put into text. Each character becomes one other, so that positions stay true.
_TYPOGRAPHY = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RING OPERATOR}": "o"}
    | dict.fromkeys("\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{WORD JOINER}", " ")
)
_QUOTED = re.compile(r"""\s*(?:!cute\.\w*layout<"([^"]*)">|"([^"]*)"|'([^']*)'|`+([^`]+)`+)\s*""")
_NUMBER = r"_?(-?[0-9]+)"
_THEN = r"\s*o"
_INTEGER = re.compile(rf"{_NUMBER}|(?:cute::)?(?:Int|C)\s*<\s*{_NUMBER}\s*>")
_OPEN = re.compile(r"\(|(?:cute::)?(?:Shape|Stride|tuple)\s*<")
_CONSTRUCTOR = re.compile(r"(?:cute::)?Layout\s*[<(]")
_CLOSERS = {"(": ")", "<": ">"}
_SWIZZLE = re.compile(
    rf"\(?(?:cute::)?(?:Swizzle|Sw|S)\s*[<(]\s*{_NUMBER}\s*,\s*{_NUMBER}\s*,\s*{_NUMBER}\s*[>)]\)?"
    rf"(?:{_THEN}|_(?=[a-z]))"
)
_PYCUTE_SWIZZLE = re.compile(rf"SW_([0-9]+)_([0-9]+)_(-?[0-9]+){_THEN}")
_POINTER = re.compile(
    rf"(?:[gsrt]mem_)?ptr\s*\[\s*([0-9]+)\s*b\s*\]\s*(?:\(\s*(?:unset|(0x[0-9a-fA-F]+))\s*\))?{_THEN}"
)
_OFFSET = re.compile(rf"(?:{_NUMBER}|{{{_NUMBER}}}){_THEN}")


def read(text: str) -> Layout:
    if not isinstance(text, str):
        raise BAD_ARGUMENT.error(f"CuTe text must be a string, not {shown(text)}")
    if len(text) > MAX_TEXT:
        raise TOO_LARGE.error(f"CuTe text has at most {MAX_TEXT} characters, and this has {len(text)}")
    reader = _Reader(text.translate(_TYPOGRAPHY))
    xor, offset = _read_prefix(reader)
    shape, stride = _read_trees(reader)
    if not reader.at_end():
        raise reader.error("the end of the text" if stride is not None else "':'")
    modes = _modes(shape, stride)
    return trusted(mode_names(len(modes)), modes, offset=offset, xor=xor)


class _Reader:
    def __init__(self, text: str) -> None:
        quoted = _QUOTED.fullmatch(text)
        start, stop = quoted.span(quoted.lastindex or 0) if quoted else (0, len(text))
        self.text = text[:stop]
        self._advance(start)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.at)
        if found:
            self._advance(found.end())
        return found

    def skip(self, symbol: str) -> bool:
        found = self.text.startswith(symbol, self.at)
        if found:
            self._advance(self.at + 1)
        return found

    def _advance(self, at: int) -> None:
        while self.text[at : at + 1].isspace():
            at += 1
        self.at = at

    def at_end(self) -> bool:
        return self.at == len(self.text)

    def is_bracketed(self) -> bool:
        """Whether one pair of brackets holds both the shape and the stride."""
        shape, colon, stride = self.text[self.at :].partition(":")
        return bool(colon) and shape.count("(") - shape.count(")") == stride.count(")") - stride.count("(") == 1

    def tree(self, depth: int = 0) -> Tree:
        if number := self.match(_INTEGER):
            return int(number[1] or number[2])
        if not (opener := self.match(_OPEN)):
            raise self.error("an integer or '('")
        if depth == MAX_NESTING:
            raise TOO_LARGE.error(f"CuTe text nests at most {MAX_NESTING} deep, and this goes deeper at {self.at}")
        closer = _CLOSERS[opener[0][-1]]
        items: list[Tree] = []
        while not self.skip(closer):
            items.append(self.tree(depth + 1))
            if not self.skip(",") and not self.text.startswith(closer, self.at):
                raise self.error(f"',' or '{closer}'")
        return items

    def error(self, wanted: str) -> LayoutError:
        rest = self.text[self.at : self.at + 20]
        hints = {"@": "; strides such as 1@0 are not read", "?": "; a layout needs the value of each dynamic integer"}
        found = f"found {rest!r}" if rest else "the text ends"
        return CUTE_TEXT.error(f"expected {wanted} at character {self.at}, but {found}{hints.get(rest[:1], '')}")


def _read_trees(reader: _Reader) -> tuple[Tree, Tree | None]:
    """The shape, and the stride if there is one: `S:D`, `(S:D)`, `Layout(S, D)` or `Layout<S, D>`."""
    separator, closer = ":", ""
    if constructor := reader.match(_CONSTRUCTOR):
        separator, closer = ",", _CLOSERS[constructor[0][-1]]
    elif reader.is_bracketed() and reader.skip("("):
        closer = ")"
    shape = reader.tree()
    stride = reader.tree() if reader.skip(separator) else None
    if closer and not reader.skip(closer):
        raise reader.error(f"'{closer}'")
    return shape, stride


def _read_prefix(reader: _Reader) -> tuple[Xor, int]:
    reader.match(_POINTER)  # a tensor's own pointer comes before its layout, whose swizzle is then on elements
    swizzles = []
    while found := reader.match(_SWIZZLE) or reader.match(_PYCUTE_SWIZZLE):
        swizzles.append((int(found[1]), int(found[2]), int(found[3])))
    pointer = reader.match(_POINTER)
    offset = reader.match(_OFFSET)
    xor: Xor = ()
    for bits, base, shift in swizzles:
        own = swizzle_xor(bits, base, shift)
        if pointer and bits:
            own = swizzle_xor(bits, _base_in_elements(pointer, base, 1 << width(own)), shift)
        xor = after(xor, own)
    return xor, int(offset[1] or offset[2]) if offset else 0


def _base_in_elements(pointer: re.Match[str], base: int, period: int) -> int:
    """Before a pointer, a swizzle acts on byte addresses."""
    bits = int(pointer[1])
    if not is_power_of_two(bits) or bits > 8 << base:
        raise CUTE_TEXT.error(f"a swizzle that moves units of {1 << base} bytes would split elements of {bits} bits")
    if pointer[2] and int(pointer[2], 16) % period:
        raise CUTE_TEXT.error(
            f"the address {pointer[2]} is not a multiple of the swizzle's period of {period} bytes; "
            "give the pointer as (unset), followed by the offset in elements"
        )
    return base + 4 - bits.bit_length()


def _modes(shape: Tree, stride: Tree | None) -> tuple[Digits, ...]:
    if stride is None:
        stride = _compact(shape, [1])
    if isinstance(shape, list) and isinstance(stride, list) and len(shape) == len(stride):
        return tuple(tuple(_digits(*mode)) for mode in zip(shape, stride, strict=True))
    return (tuple(_digits(shape, stride)),)


def _compact(shape: Tree, running: list[int]) -> Tree:
    """CuTe's default strides, first mode fastest."""
    if isinstance(shape, list):
        return [_compact(mode, running) for mode in shape]
    running.append(running[-1] * shape)
    return running[-2]


def _digits(shape: Tree, stride: Tree) -> Iterator[Digit]:
    if isinstance(shape, int) and isinstance(stride, int):
        if shape < 1:
            raise CUTE_TEXT.error(f"an extent must be at least 1, not {shape}")
        yield shape, stride
    elif isinstance(shape, list) and isinstance(stride, list) and len(shape) == len(stride):
        for mode in zip(shape, stride, strict=True):
            yield from _digits(*mode)
    else:
        raise CUTE_TEXT.error(f"the shape {_text(shape)} and the stride {_text(stride)} are not nested alike")


def _text(tree: Tree) -> str:
    return str(tree) if isinstance(tree, int) else f"({','.join(map(_text, tree))})"
