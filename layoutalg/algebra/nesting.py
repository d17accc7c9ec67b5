"""CuTe's nesting, which groups a layout's digits and changes none of its values.

A layout keeps flat digits, and beside them only the *nested shape* that it is meant to have, such as `(3, (2, 6))`.
`nest` lays the digits over that shape when someone asks. An extent that takes several digits becomes a group, as in
CuTe's composition: with the digits 3, 2, 2 and 3, that shape becomes `(3, (2, (2, 3)))`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

from layoutalg.algebra.digits import Digit, Digits, extent_of, merge, split
from layoutalg.diagnostics.arguments import integer, shown
from layoutalg.diagnostics.rules.algebra import COORDINATE, TOO_LARGE

MAX_NESTING = 32

Nested: TypeAlias = "int | tuple[Nested, ...]"
Mode: TypeAlias = "Digit | list[Mode]"


def flat_mode(digits: Digits) -> Mode:
    """The digits as one group, or as no group if there is only one."""
    return list(digits) if len(digits) > 1 else digits[0] if digits else (1, 0)


def leaves(mode: Mode) -> Digits:
    return sum(map(leaves, mode), ()) if isinstance(mode, list) else (mode,)


def members(mode: Mode) -> list[Mode]:
    """As in CuTe, a lone digit is its own only member."""
    return mode if isinstance(mode, list) else [mode]


def extents(mode: Mode, depth: int = 0) -> Nested:
    if not isinstance(mode, list):
        return mode[0]
    require_shallow(depth)
    return tuple([extents(member, depth + 1) for member in mode])


def is_implied(shape: Nested) -> bool:
    """Whether the inputs' digits alone give this shape, so that a layout need not keep it."""
    if not isinstance(shape, tuple):
        return True
    groups = [mode for mode in shape if isinstance(mode, tuple)]
    return len(shape) != 1 and all(len(group) > 1 and tuple not in map(type, group) for group in groups)


def size_of(shape: Nested) -> int:
    return prod(map(size_of, shape)) if isinstance(shape, tuple) else shape


def nested_shape(shape: Any, depth: int = 0) -> Nested:
    """A caller's shape, checked."""
    if not isinstance(shape, tuple | list):
        return integer(shape, "an extent", 1)
    require_shallow(depth)
    return tuple(nested_shape(member, depth + 1) for member in shape)


def require_shallow(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise TOO_LARGE.error(f"a layout nests at most {MAX_NESTING} deep")


def nest(digits: Digits, shape: Nested) -> Mode:
    """The digits, grouped as `shape` is; or in one group, if they cannot be cut at its extents.

    >>> nest(((12, 1), (3, 20)), (2, 18))
    [(2, 1), [(6, 2), (3, 20)]]
    """
    rest, fits = digits, True

    def take(part: Nested) -> Mode:
        nonlocal rest, fits
        if isinstance(part, tuple):
            return [take(member) for member in part]
        if rest and rest[0][0] == part:
            digit, rest = rest[0], rest[1:]
            return digit
        halves = split(rest, part) or split(merge(rest), part)
        fits = fits and halves is not None
        own, rest = halves or ((), rest)
        return flat_mode(tuple([digit for digit in own if digit[0] > 1]))

    mode = take(shape)
    return mode if fits and extent_of(rest) == 1 else flat_mode(digits)


def paired(mode: Mode, coordinate: Sequence[Any]) -> list[tuple[Mode, Any]]:
    """Each member of `mode` with its entry of a nested coordinate."""
    if len(coordinate) != len(members(mode)) or (
        not isinstance(mode, list) and isinstance(coordinate[0], tuple | list)
    ):
        raise COORDINATE.error(f"{shown(coordinate)} is not nested as the extents {extents(mode)} are")
    return list(zip(members(mode), coordinate, strict=True))


def index_in(mode: Mode, coordinate: Any) -> int:
    """The index of a coordinate that is nested as `mode` is, to any depth. The first entry is fastest."""
    if coordinate is None:
        raise COORDINATE.error("None keeps a whole mode, so it gives no value; slice_layout takes it")
    if not isinstance(coordinate, tuple | list):
        index, extent = integer(coordinate, "a coordinate"), extent_of(leaves(mode))
        if not 0 <= index < extent:
            raise COORDINATE.error(f"{index} is outside a mode of extent {extent}")
        return index
    index = 0
    for member, entry in reversed(paired(mode, coordinate)):
        index = index * extent_of(leaves(member)) + index_in(member, entry)
    return index
