"""Parses PTX text into kernels, with their declarations and statements.

What an operand means depends on its instruction, and most statements of a large kernel's module may never run. So
this recursive-descent parser leaves operands as tokens, and `decoding` reads them later. For example,

    @!%p1 add.s32 %r3, %r1, 4;

is a `Statement` with the opcode "add.s32", the operands ["%r3", ",", "%r1", ",", "4"] and the guard ["!", "%p1"]. Its
`scope` says what those names were declared as.
"""

from __future__ import annotations

import itertools
import math
import re
from typing import NamedTuple, TypeAlias

from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.hazards import PTX_SYNTAX, UNSUPPORTED
from layoutalg.sim.ptx.sources import SourceLines

MOST_NESTING = 64
MOST_VARIABLE_BYTES = 1 << 24
_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\f\v]+|//[^\n]*)
      | (?P<source>\.(?:loc|file)[ \t][^\n]*)
      | (?P<lines>\n|/\*.*?\*/)
      | "[^"\n]*" | [A-Za-z_$%.](?:[\w$.]|::)* | \d+\.\d*(?:[eE][-+]?\d+)? | \d\w*
      | << | >> | [<>=!]= | && | \|\| | /(?!\*) | [-+{}\[\](),;:@!|<>=*&~^?]
      | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")
_TYPE = re.compile(r"(?:[busf]|bf|tf)(8|16|32|64|128)(x2)?")
_SPACES = (".shared", ".global", ".const", ".local", ".param")
_LINKAGES = (".visible", ".extern", ".weak", ".common")


def integer_of(token: str) -> int | None:
    """The value of an integer literal, in any of C's bases; None for any other token."""
    if not _INTEGER.fullmatch(token):
        return None
    digits = token.removesuffix("U")
    return int(digits, 8) if digits[0] == "0" and digits.isdigit() else int(digits, 0)


def width_of(dtype: str) -> int | None:
    """The bits of a type's register."""
    match = _TYPE.fullmatch(dtype)
    return 1 if dtype == "pred" else match and int(match[1]) * (2 if match[2] else 1)


def is_name(token: str) -> bool:
    return token[:1].isalpha() or token[:1] in ("_", "$", "%")


class Register(NamedTuple):
    """`scope` is the number of the scope that declares it, since inner braces may use a name again."""

    name: str
    bits: int
    scope: int


class Variable(NamedTuple):
    """A `size` of 0 is dynamic shared memory. `initial` has a token for each of the first elements."""

    name: str
    space: str
    dtype: str
    size: int
    alignment: int
    scope: int
    initial: tuple[str, ...] = ()


Meaning: TypeAlias = Register | Variable | int | list[str]


class _Family(NamedTuple):
    """`.reg .b32 %r<8>` declares the 8 registers `%r0` to `%r7`, of 32 bits."""

    length: int
    bits: int


class Scope:
    """What a pair of braces declares. A label stands for the number of its statement, or for a list of labels."""

    def __init__(self, parent: Scope | None, number: int) -> None:
        self.parent, self.number = parent, number
        self.names: dict[str, Meaning] = {}
        self.families: dict[str, _Family] = {}

    def find(self, name: str) -> Meaning | None:
        if name not in self.names:
            prefix = name.rstrip("0123456789")
            family, number = self.families.get(prefix), name[len(prefix) :]
            if not (family and 0 < len(number) < 10 and int(number) < family.length):
                return self.parent.find(name) if self.parent else None
            self.names[name] = Register(name, family.bits, self.number)
        return self.names[name]


class Statement(NamedTuple):
    line: int
    opcode: str
    operands: list[str]
    guard: list[str]
    scope: Scope
    source: str | None = None  # the line of Python or CUDA that it came from

    def __str__(self) -> str:
        return (f"{self.source}, PTX " if self.source else "") + f"line {self.line} ({self.opcode})"


class Entry(NamedTuple):
    """`directives` are those of the launch, such as `.maxntid`. `variables` include the module's, but no `params`."""

    name: str
    target: str
    params: list[Variable]
    variables: list[Variable]
    directives: dict[str, tuple[int, ...]]
    statements: list[Statement]


def parse(text: str) -> list[Entry]:
    return _Parser(text).module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens: list[str] = []
        self.lines: list[int] = []
        self.at = 0
        self.scope_numbers = itertools.count()
        self.sources = SourceLines()
        line = 1
        for match in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))):
            if match.lastgroup is None:
                self.tokens.append(match[0])
                self.lines.append(line)
            elif match.lastgroup == "lines":
                line += match[0].count("\n")
            elif match.lastgroup == "source":
                self.sources.add(line, match[0])
            elif match.lastgroup == "stray":
                raise PTX_SYNTAX.error(f"line {line}: the character {match[0]!r} has no meaning in PTX")
        self.tokens.append("")  # the end of the text
        self.lines.append(line)

    @property
    def next(self) -> str:
        return self.tokens[self.at]

    def expected(self, what: str) -> LayoutError:
        found = repr(self.next[:40]) if self.next else "the end of the text"
        return PTX_SYNTAX.error(f"line {self.lines[self.at]}: expected {what}, and found {found}")

    def take(self) -> str:
        if not self.next:
            raise self.expected("more")
        self.at += 1
        return self.tokens[self.at - 1]

    def skip(self, token: str) -> bool:
        """Takes the next token if it is `token`, and says whether it was."""
        found = self.next == token
        self.at += found
        return found

    def need(self, token: str) -> None:
        if not self.skip(token):
            raise self.expected(repr(token))

    def name(self) -> str:
        if not is_name(self.next):
            raise self.expected("a name")
        return self.take()

    def number(self) -> int:
        value = integer_of(self.next)
        if value is None:
            raise self.expected("an integer")
        self.take()
        return value

    def until(self, *ends: str) -> list[str]:
        """Takes the tokens before the first of `ends`, which is left."""
        start = self.at
        while self.next not in ends:
            if not self.next:
                raise self.expected(repr(ends[0]))
            self.at += 1
        return self.tokens[start : self.at]

    def skip_block(self) -> None:
        self.need("{")
        depth = 1
        while depth:
            depth += {"{": 1, "}": -1}.get(self.take(), 0)

    def module(self) -> list[Entry]:
        scope, target = Scope(None, next(self.scope_numbers)), None
        entries: list[Entry] = []
        variables: list[Variable] = []
        while self.next:
            if self.next in _SPACES:
                variables += self.variables(scope)
            elif self.skip(".target"):
                target = self.name()
                while self.skip(","):
                    self.name()
            elif self.skip(".address_size"):
                if self.number() != 64:
                    raise UNSUPPORTED.error("only .address_size 64 is simulated")
            elif self.skip(".version"):
                self.take()
            elif self.next in (".section", ".func", ".pragma", ".alias"):  # a function matters only if it is called
                self.until(";", "{")
                if not self.skip(";"):
                    self.skip_block()
            elif self.next == ".entry":
                if target is None:
                    raise self.expected("a .target before the first kernel")
                entries.append(self.entry(target, scope, variables))
            elif self.next in _LINKAGES:
                self.take()
            else:
                raise self.expected("a directive such as .target or .entry")
        return entries

    def entry(self, target: str, outer: Scope, variables: list[Variable]) -> Entry:
        self.need(".entry")
        entry = Entry(self.name(), target, params=[], variables=variables.copy(), directives={}, statements=[])
        scope = Scope(outer, next(self.scope_numbers))
        if self.skip("("):
            while not self.skip(")"):
                if entry.params:
                    self.need(",")
                self.need(".param")
                entry.params.append(self.variable(scope, "param", *self.attributes()))
        while self.next.startswith("."):
            directive, numbers = self.take(), []
            if directive == ".pragma":
                self.until(";")
                self.take()
            while self.next[:1].isdigit():
                numbers.append(self.number())
                self.skip(",")
            entry.directives[directive] = tuple(numbers)
        self.block(entry, scope, 1)
        return entry

    def block(self, entry: Entry, outer: Scope, depth: int) -> None:
        if depth > MOST_NESTING:
            raise self.expected(f"at most {MOST_NESTING} levels of braces")
        self.need("{")
        scope = Scope(outer, next(self.scope_numbers))
        while not self.skip("}"):
            if self.next == "{":
                self.block(entry, scope, depth + 1)
            elif self.next in _SPACES:
                entry.variables.extend(self.variables(scope))
            elif self.skip(".reg"):
                self.registers(scope)
            elif self.next in (".pragma", ".callprototype", ".calltargets"):
                self.until(";")
            elif not self.skip(";"):
                self.statement(entry.statements, scope)

    def statement(self, statements: list[Statement], scope: Scope) -> None:
        guard = []
        if self.skip("@"):
            guard = ["!", self.name()] if self.skip("!") else [self.name()]
        line, word = self.lines[self.at], self.name()
        if not guard and self.skip(":"):
            # A label. `.branchtargets a, b, c` makes it a list of labels, for an indirect branch.
            listed = self.until(";")[::2] if self.skip(".branchtargets") else None
            self.declare(scope, word, len(statements) if listed is None else listed)
        else:
            statements.append(Statement(line, word, self.until(";"), guard, scope, self.sources.at(line)))

    def declare(self, scope: Scope, name: str, meaning: Meaning) -> None:
        if name in scope.names:
            raise PTX_SYNTAX.error(f"line {self.lines[self.at - 1]}: {name} is declared twice")
        scope.names[name] = meaning

    def attributes(self) -> tuple[str, int, int]:
        """The type of a declaration, the elements in each of its vectors, and its alignment if it has one."""
        dtype, vector, alignment = None, 1, 0
        while self.next.startswith("."):
            for word in self.take().split(".")[1:]:
                if word == "align":
                    alignment = self.number()
                elif word in ("v2", "v4"):
                    vector = int(word[1])
                elif word == "ptr":
                    dtype, alignment = "ptr", 0
                elif width_of(word):
                    dtype = word
        if dtype is None or alignment & (alignment - 1) or alignment > MOST_VARIABLE_BYTES:
            raise self.expected("a type, and an alignment that is a power of two")
        return ("u64", 1, 0) if dtype == "ptr" else (dtype, vector, alignment)

    def registers(self, scope: Scope) -> None:
        dtype, vector, _ = self.attributes()
        bits = width_of(dtype) or 0
        if vector > 1:
            raise UNSUPPORTED.error(f"line {self.lines[self.at]}: vector registers are not simulated")
        while True:
            name = self.name()
            if self.skip("<"):
                scope.families[name] = _Family(self.number(), bits)
                self.need(">")
            else:
                self.declare(scope, name, Register(name, bits, scope.number))
            if not self.skip(","):
                return self.need(";")

    def variables(self, scope: Scope) -> list[Variable]:
        space, attributes = self.take()[1:], self.attributes()
        found = [self.variable(scope, space, *attributes)]
        while self.skip(","):
            found.append(self.variable(scope, space, *attributes))
        self.need(";")
        return found

    def variable(self, scope: Scope, space: str, dtype: str, vector: int, alignment: int) -> Variable:
        name, extents, initial = self.name(), [], []
        while self.skip("["):
            extents.append(0 if self.next == "]" else self.number())
            self.need("]")
        if self.skip("="):
            initial = "".join(self.until(";")).replace("{", "").replace("}", "").split(",")
        element = vector * max((width_of(dtype) or 0) // 8, 1)
        size = element * (math.prod(extents) or len(initial))
        if space == "shared" and not extents and dtype == "b8":  # how LLVM prints an array of no elements
            size = 0
        if size > MOST_VARIABLE_BYTES or len(initial) * element > size * vector:
            raise self.expected(f"a variable that holds its initial values in at most {MOST_VARIABLE_BYTES} bytes")
        variable = Variable(name, space, dtype, size, max(alignment, element), scope.number, tuple(initial))
        self.declare(scope, name, variable)
        return variable
