"""Reads CuTe text, as C++ CuTe, the CuTe DSL, pycute and tensor-layouts print it, and as C++ spells its types."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from layoutalg.algebra.bases import Vectors
from layoutalg.algebra.composition import compose
from layoutalg.algebra.layout import Layout, mode_names, trusted, with_nesting
from layoutalg.algebra.nesting import MAX_NESTING, Nested, is_implied
from layoutalg.algebra.xor import Xor, after, is_power_of_two, swizzle_xor, width
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.arguments import shown
from layoutalg.diagnostics.rules.algebra import CUTE_TEXT, TOO_LARGE
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT

MAX_TEXT = 4096
_MAX_OUTPUTS = 64


class _Basis(NamedTuple):
    """The stride `step@output`."""

    step: int
    output: int


class _Pointer(NamedTuple):
    bits: int
    address: int


Tree: TypeAlias = "int | _Basis | list[Tree]"
Swizzle = tuple[int, int, int]

# What editors and web pages put into text. Each character becomes one other, so that positions stay true.
_TYPOGRAPHY = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RING OPERATOR}": "o"}
    | dict.fromkeys("\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{WORD JOINER}", " ")
)
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|`+([^`]+)`+)\s*""")
_NUMBER = r"_?(-?[0-9]+)"
_THEN = r"\s*o"
_SCOPE = r"(?:cute(?:::|\.))?"
# `sA:`, `// tCsA:`, `>>> Layout:` or `using SmemLayout =`. In `N: 1`, the name may be an extent, so it is no label.
_LABEL = re.compile(
    r"(?://|>>>|>\?\?|#(?=\s))?\s*(?:(?!SW_\d)[A-Za-z][\w .]*(?:=|:(?=[\sA-Za-z!]))(?!\s*_?-?\d+\s*$))?"
)
_WRAPPER = re.compile(r"""tensor\s*<|!cute\.\w*layout<"|(?=!cute\.memref<)""")
_ENDING = re.compile(r"(?:\{\s*\})?\s*[;,]?\s*(?://[^\n]*)?")
_BRACES = re.compile(r"\{\s*\}")
_INTEGER = re.compile(rf"{_SCOPE}(?:{_NUMBER}|(?:Int|C)\s*<\s*{_NUMBER}\s*>|_m([0-9]+))")
_OUTPUT = re.compile(r"@\s*([0-9]+)")
_OPEN = re.compile(rf"\(|{_SCOPE}(?:(?:Shape|Stride|tuple)\s*<|make_(?:shape|stride)\s*\()")
_CONSTRUCTOR = re.compile(rf"{_SCOPE}(?:Layout\s*[<(]|make_layout\s*\()")
_STRIDE_KEYWORD = re.compile(r"stride\s*=")
_CLOSERS = {"(": ")", "<": ">"}
_PARAMETERS = rf"\s*[<(]\s*{_NUMBER}\s*,\s*{_NUMBER}\s*,\s*{_NUMBER}\s*[>)]"
_SWIZZLE = re.compile(rf"\(?{_SCOPE}(?:Swizzle|Sw|S){_PARAMETERS}\)?(?:{_THEN}|_(?=[a-z]))")
_PYCUTE_SWIZZLE = re.compile(rf"SW_([0-9]+)_([0-9]+)_(-?[0-9]+){_THEN}")
# In documents, an address is often a name or is cut short. It then counts as aligned, as `unset` does.
_POINTER = re.compile(
    rf"(?:(?:[gsrt]mem_|sub)?ptr|tmem_)\s*\[\s*([0-9]+)\s*b\s*\]\s*"
    rf"(?:\(\s*(?:(?:0x)?([0-9a-fA-F]+)|[\w.\N{{HORIZONTAL ELLIPSIS}}]+)\s*\))?{_THEN}"
)
_ELEMENT = r"\s*[a-z]+([0-9]+)\w*\s*,\s*\w+\s*(?:,\s*align<[0-9]+>\s*)?"
_DSL_POINTER = re.compile(rf"(?:(?:!cute\.)?ptr<|raw_ptr\(\w+:){_ELEMENT}(?:,\s*S{_PARAMETERS}\s*)?[>)]{_THEN}")
_MEMREF = re.compile(rf'!cute\.memref<{_ELEMENT}(?:,\s*S{_PARAMETERS}\s*)?,\s*"')
_ITERATOR = re.compile(rf"\w+::DescriptorIterator{_THEN}")
_ORIGIN = re.compile(rf"(?:ArithTuple|counting_iter)?\(((?:\s*_?-?[0-9]+\s*,)*\s*_?-?[0-9]+\s*)\){_THEN}")
_OFFSET = re.compile(rf"(?:{_NUMBER}|{{{_NUMBER}}}){_THEN}")
_NO_OFFSET_BETWEEN = re.compile(rf"_?0{_THEN}(?=\s*S[w<W])")  # two swizzles
_COMPOSED = re.compile("o")
_START = re.compile(
    rf"[\s\"'`]*{_LABEL.pattern}\s*(?:[(\d][\s\d_,()-]*:|_\d|!cute\.|tensor\s*<\s*(?:ptr|\()|SW_\d|\w+\[\d+b\]|raw_ptr\("
    rf"|ArithTuple\(|counting_iter\(|\w+::Desc|\(?{_SCOPE}(?:(?:Swizzle|Sw|S){_PARAMETERS}|Layout\s*<|make_layout\())"
)


def is_cute(text: str) -> bool:
    """Whether `text` starts as only CuTe's text does. It may still be malformed."""
    return bool(_START.match(text[:MAX_TEXT].translate(_TYPOGRAPHY)))


def read(text: str) -> Layout:
    if not isinstance(text, str):
        raise BAD_ARGUMENT.error(f"CuTe text must be a string, not {shown(text)}")
    if len(text) > MAX_TEXT:
        raise TOO_LARGE.error(f"CuTe text has at most {MAX_TEXT} characters, and this has {len(text)}")
    reader = _Reader(text.translate(_TYPOGRAPHY))
    reader.match(_LABEL)
    wrapper = reader.match(_WRAPPER)
    chain = [_read_layout(reader)]
    while reader.match(_COMPOSED):
        if len(chain) == MAX_NESTING:
            raise TOO_LARGE.error(f"CuTe text nests at most {MAX_NESTING} deep, and this composes more layouts")
        chain.append(_read_layout(reader))
    for closer in "" if not wrapper else ">" if wrapper[0].startswith("tensor") else '">':
        if not reader.skip(closer):
            raise reader.error(f"'{closer}'")
    reader.skip(":")  # print_tensor's heading ends in one
    reader.match(_ENDING)
    if not reader.at_end():
        raise reader.error("the end of the text")
    layout = chain.pop()
    while chain:
        layout = compose(chain.pop(), layout, extend=True)
    return layout


def _read_layout(reader: _Reader) -> Layout:
    xor, origin = _read_prefix(reader)
    shape, stride = _read_trees(reader)
    nesting = _nested(shape)
    if stride is None:
        if not reader.at_end() and reader.text[reader.at] not in '{;/">o':
            raise reader.error("':'")
        stride = _compact(nesting, [1])
    is_split = isinstance(nesting, tuple) and isinstance(stride, list) and len(nesting) == len(stride)
    pairs = zip(nesting, stride, strict=True) if is_split else [(nesting, stride)]  # type: ignore[arg-type]
    modes = [list(_digits(*pair)) for pair in pairs]
    if len(origin) > 1 or any(isinstance(step, _Basis) for mode in modes for _, step in mode):
        if xor:
            raise CUTE_TEXT.error("a swizzle acts on one offset, and basis strides give coordinates")
        return with_nesting(_with_bases(modes, origin), nesting)
    digits = tuple(tuple((extent, step) for extent, step in mode if isinstance(step, int)) for mode in modes)
    kept = None if is_implied(nesting) else nesting
    return trusted(mode_names(len(modes)), digits, offset=sum(origin), xor=xor, nesting=kept)


def _with_bases(modes: list[list[tuple[int, int | _Basis]]], origin: list[int]) -> Layout:
    strides = [stride for mode in modes for _, stride in mode if stride != 0]
    bases = [stride for stride in strides if isinstance(stride, _Basis)]
    if len(bases) != len(strides):
        raise CUTE_TEXT.error("beside coordinates, each stride is 0 or names its output, as 1@0 does")
    count = max([len(origin), *(basis.output + 1 for basis in bases)])
    if count > _MAX_OUTPUTS:
        raise CUTE_TEXT.error(f"basis strides name at most {_MAX_OUTPUTS} outputs, and these name {count}")

    def vector(stride: int | _Basis) -> tuple[int, ...]:
        return tuple(stride.step if isinstance(stride, _Basis) and stride.output == at else 0 for at in range(count))

    start = (*origin, *[0] * (count - len(origin)))
    vectors = Vectors(start, [[(extent, vector(stride)) for extent, stride in mode] for mode in modes])
    for at, (low, _) in enumerate(vectors.ranges()):
        if at and low < 0:
            raise CUTE_TEXT.error(f"only the first output can be negative, but output {at} goes down to {low}")
    # A digit of extent 1 never moves, but its stride must keep its output too, in case it is continued.
    least = [max([0, *(basis.step for basis in bases if basis.output == at)]) + 1 for at in range(1, count)]
    return vectors.packed(mode_names(len(modes)), mode_names(count), least)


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
            value = -int(number[3]) if number[3] else int(number[1] or number[2])
            self.match(_BRACES)
            return _Basis(value, int(output[1])) if (output := self.match(_OUTPUT)) else value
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
        self.match(_BRACES)
        return items

    def error(self, wanted: str) -> LayoutError:
        rest = self.text[self.at : self.at + 20]
        hints = {
            "@": "; nested bases such as 1@0@1 are not read",
            "?": "; a layout needs the value of each dynamic integer",
        }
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
    stride = None
    if reader.skip(separator):
        reader.match(_STRIDE_KEYWORD)
        stride = reader.tree()
    if closer and not reader.skip(closer):
        raise reader.error(f"'{closer}'")
    return shape, stride


def _read_prefix(reader: _Reader) -> tuple[Xor, list[int]]:
    """The swizzle, on elements, and the offset or the first coordinates."""
    xor: Xor = ()
    # A tensor's own pointer comes before its layout, whose swizzle is then on elements. The pointer's is on bytes.
    if typed := reader.match(_DSL_POINTER) or reader.match(_MEMREF):
        if typed[2]:
            xor = _on_elements((int(typed[2]), int(typed[3]), int(typed[4])), _Pointer(int(typed[1]), 0))
    elif not reader.match(_POINTER):
        reader.match(_ITERATOR)
    swizzles = []
    while found := reader.match(_SWIZZLE) or reader.match(_PYCUTE_SWIZZLE):
        swizzles.append((int(found[1]), int(found[2]), int(found[3])))
        reader.match(_NO_OFFSET_BETWEEN)
    pointer = _Pointer(int(found[1]), int(found[2] or "0", 16)) if (found := reader.match(_POINTER)) else None
    for swizzle in swizzles:
        xor = after(xor, _on_elements(swizzle, pointer) if pointer else swizzle_xor(*swizzle))
    if origin := reader.match(_ORIGIN):
        return xor, [int(entry.replace("_", "")) for entry in origin[1].split(",")]
    offset = reader.match(_OFFSET)
    return xor, [int(offset[1] or offset[2])] if offset else []


def _on_elements(swizzle: Swizzle, pointer: _Pointer) -> Xor:
    """A pointer's swizzle acts on byte addresses."""
    (bits, base, shift), period = swizzle, 1 << width(swizzle_xor(*swizzle))
    if not bits:
        return swizzle_xor(*swizzle)
    if not is_power_of_two(pointer.bits) or pointer.bits > 8 << base:
        raise CUTE_TEXT.error(
            f"a swizzle that moves units of {1 << base} bytes would split elements of {pointer.bits} bits"
        )
    if pointer.address % period:
        raise CUTE_TEXT.error(
            f"the address {pointer.address:#x} is not a multiple of the swizzle's period of {period} bytes; "
            "give the pointer as (unset), followed by the offset in elements"
        )
    return swizzle_xor(bits, base + 4 - pointer.bits.bit_length(), shift)


def _nested(shape: Tree) -> Nested:
    if isinstance(shape, list):
        return tuple(map(_nested, shape))
    if isinstance(shape, _Basis) or shape < 1:
        raise CUTE_TEXT.error(f"an extent must be at least 1, not {_text(shape)}")
    return shape


def _compact(shape: Nested, running: list[int]) -> Tree:
    """CuTe's default strides, first mode fastest."""
    if isinstance(shape, tuple):
        return [_compact(mode, running) for mode in shape]
    running.append(running[-1] * shape)
    return running[-2]


def _digits(shape: Nested, stride: Tree) -> Iterator[tuple[int, int | _Basis]]:
    if isinstance(shape, int) and not isinstance(stride, list):
        yield shape, stride
    elif isinstance(shape, tuple) and isinstance(stride, list) and len(shape) == len(stride):
        for mode in zip(shape, stride, strict=True):
            yield from _digits(*mode)
    else:
        raise CUTE_TEXT.error(f"the shape {_text(shape)} and the stride {_text(stride)} are not nested alike")


def _text(tree: Tree | Nested) -> str:
    if isinstance(tree, _Basis):
        return f"{tree.step}@{tree.output}"
    return str(tree) if isinstance(tree, int) else f"({','.join(map(_text, tree))})"
