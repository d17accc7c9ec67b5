"""Checks on arguments, so that every constructor refuses bad ones in one voice."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from layoutalg.diagnostics.rules.values import BAD_ARGUMENT, UNKNOWN_NAME

T = TypeVar("T")


def integer(value: Any, what: str, minimum: int | None = None) -> int:
    """`value` as a plain int. NumPy integers count; bools and floats do not."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise BAD_ARGUMENT.error(f"{what} must be an integer, not {value!r}") from None
    if minimum is not None and value < minimum:
        raise BAD_ARGUMENT.error(f"{what} must be at least {minimum}, not {value}")
    checked: int = value
    return checked


def integers(values: Any, what: str, minimum: int | None = None) -> tuple[int, ...]:
    try:
        if isinstance(values, str | bytes | set | frozenset | dict):  # the last three have no order to rely on
            raise TypeError
        items = tuple(values)
    except TypeError:
        raise BAD_ARGUMENT.error(f"{what} must be a sequence of integers, not {values!r}") from None
    for item in items:
        if type(item) is not int or (minimum is not None and item < minimum):
            return tuple(integer(item, f"each entry of {what} {items}", minimum) for item in items)
    return items


def flag(value: Any, what: str) -> bool:
    """`value` as a plain bool. NumPy's count; 0 and 1 do not."""
    if value is True or value is False or getattr(getattr(value, "dtype", None), "kind", None) == "b":
        return bool(value)
    raise BAD_ARGUMENT.error(f"{what} must be True or False, not {value!r}")


def fold(name: str) -> str:
    """A name without what people vary when they type it: letter case, separators, quotes and surrounding space."""
    return "".join(letter for letter in name.casefold() if letter.isalnum())


def suggestion(name: str, known: Iterable[str]) -> str:
    """`"; did you mean ...?"`, or nothing where no known name is close."""
    import difflib  # slow to import, and needed only after a mistake

    folded = {fold(candidate): candidate for candidate in known}
    close = difflib.get_close_matches(fold(name), folded, n=1)
    return f"; did you mean {folded[close[0]]!r}?" if close else ""


def choose(name: Any, choices: Mapping[str, T], what: str, aliases: Mapping[str, str] | None = None) -> T:
    """Looks `name` up in any spelling. `aliases` gives other names for keys of `choices`."""
    if not isinstance(name, str):
        raise BAD_ARGUMENT.error(f"{what} must be a name such as {next(iter(choices))!r}, not {name!r}")
    if name in choices:
        return choices[name]
    if aliases and name in aliases:
        return choices[aliases[name]]
    spellings = {key: key for key in choices} | dict(aliases or {})
    wanted = fold(name)
    for spelling, key in spellings.items():
        if fold(spelling) == wanted:
            return choices[key]
    hint = suggestion(name, spellings) or "."
    raise UNKNOWN_NAME.error(f"unknown {what} {name!r}{hint} The choices are {', '.join(choices)}")
