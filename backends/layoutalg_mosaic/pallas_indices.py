"""The index of a Pallas load or store, whose starts and bounds may be traced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from layoutalg.backend import BAD_ARGUMENT
from layoutalg_mosaic._jax import ir, jax
from layoutalg_mosaic._jax.pallas import pl
from layoutalg_mosaic.views import Moving


def entries_of(index: Any) -> tuple[Any, ...]:
    if index is None:
        return ()
    if type(index) is not tuple:  # a `Moving` is a named tuple, yet one entry
        index = (index,)
    return tuple(_entry_of(entry) for entry in index)


def _entry_of(entry: Any) -> Any:
    if isinstance(entry, pl.Slice):
        if entry.stride != 1:
            raise BAD_ARGUMENT.error(f"a slice has stride 1, not {entry.stride}")
        entry = Moving(entry.start, entry.size, None, None)
    # A negative start stays a `Moving`, since a slice would count it from the end.
    if isinstance(entry, Moving) and isinstance(entry.start, int) and entry.start >= 0:
        return slice(entry.start, entry.start + entry.size)
    return entry


def traced_ends(entries: Sequence[Any]) -> Iterator[Any]:
    """The starts and bounds that the kernel computes."""
    ends = []
    for entry in entries:
        if isinstance(entry, slice):
            ends += [entry.start, entry.stop]
        elif isinstance(entry, Moving):
            ends.append(entry.start)
    for end in ends:
        if not isinstance(end, jax.Array):
            continue
        if end.shape or not jax.numpy.issubdtype(end.dtype, jax.numpy.integer):
            raise BAD_ARGUMENT.error(
                f"a slice starts and stops at one integer, not {jax.typeof(end)}"
            )
        yield end.astype("int32")


def with_ends(entries: Sequence[Any], scalars: Sequence[ir.Value]) -> tuple[Any, ...]:
    """`entries`, with `scalars` in the places that `traced_ends` found."""
    values = iter(scalars)

    def end(value: Any) -> Any:
        return next(values) if isinstance(value, jax.Array) else value

    def lowered(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(end(entry.start), end(entry.stop), entry.step)
        if isinstance(entry, Moving):
            return entry._replace(start=end(entry.start))
        return entry

    return tuple(map(lowered, entries))
