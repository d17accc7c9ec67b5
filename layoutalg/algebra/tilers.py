"""What stands for a layout in a composition or a division: an integer, or a tile for each mode, nested to any depth."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from layoutalg.algebra.bases import continued
from layoutalg.algebra.digits import Digits, places_of
from layoutalg.algebra.image import packed_bounds
from layoutalg.algebra.layout import (
    Layout,
    flat_digits,
    is_sequence,
    mode_names,
    modes_of,
    require_layout,
    trusted,
    with_inputs,
    with_outputs,
)
from layoutalg.algebra.nesting import Mode, extents, leaves, members, require_shallow
from layoutalg.diagnostics.arguments import integer
from layoutalg.diagnostics.rules.algebra import AXES, OUT_OF_DOMAIN
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT


class Part(NamedTuple):
    """A mode that a tiler does not look into, and its tile. None leaves it alone."""

    name: str
    mode: Mode
    tile: Layout | None


Parts: TypeAlias = "Part | list[Parts]"


def as_tile(b: Any) -> Layout:
    if hasattr(b, "__index__") or isinstance(b, float):
        return trusted(("d0",), (((integer(b, "a tile that is not a Layout", 1), 1),),))
    require_layout(b, "b, or each entry of it that is not an integer,")
    if b.radices:
        raise AXES.error(f"a tile has one output, not {b.outputs}")
    return with_outputs(b)


def parts_of(a: Layout, b: Any) -> list[Parts]:
    """a's modes with their tiles, nested as the tiler is."""
    if len(b) > len(a.inputs):
        raise AXES.error(f"there are {len(b)} tiles for the {len(a.inputs)} inputs {a.inputs}")
    return [_parts(f"input {name!r}", mode, tile, 1) for name, mode, tile in zip_longest(a.inputs, modes_of(a), b)]


def _parts(name: str, mode: Mode, tiler: Any, depth: int) -> Parts:
    if not is_sequence(tiler):
        return Part(name, mode, None if tiler is None else as_tile(tiler))
    require_shallow(depth)
    if len(tiler) > len(members(mode)):
        raise AXES.error(f"there are {len(tiler)} tiles for {name}, which has the extents {extents(mode)}")
    pairs = enumerate(zip_longest(members(mode), tiler))
    return [_parts(f"mode {at} of {name}", member, tile, depth + 1) for at, (member, tile) in pairs]


def each(parts: Parts) -> Iterator[Part]:
    if isinstance(parts, list):
        for member in parts:
            yield from each(member)
    else:
        yield parts


def filled(parts: list[Parts], modes: Iterator[Mode]) -> list[Mode]:
    """The next of `modes` in the place of each part."""
    return [filled(part, modes) if isinstance(part, list) else next(modes) for part in parts]


def spread(a: Layout, parts: list[Parts]) -> Layout:
    """`a` with an input for each part."""
    return with_inputs(a, tuple(leaves(part.mode) for part in each(parts)))


def indices_of(part: Part, extent: int, extend: bool) -> Layout:
    """The indices that a part's tile takes of its mode, as one input."""
    tile = part.tile or as_tile(extent)
    low, high = packed_bounds(tile)
    if low < 0 or (high >= extent and not extend):
        raise OUT_OF_DOMAIN.error(f"b reaches {low if low < 0 else high}, but {part.name} has extent {extent}")
    return with_inputs(tile, (flat_digits(tile),))


def by_mode(a: Layout, parts: list[Parts], indices: list[Layout]) -> tuple[Layout, Layout]:
    """Two layouts whose composition feeds each input of `a` by one of `indices`. As one, it lets a swizzle see all."""
    a = continued(a, [packed_bounds(index)[1] + 1 for index in indices])
    modes: list[Digits] = []
    offset = 0
    for part, index, place in zip(each(parts), indices, places_of(a.shape), strict=False):
        if index.xor:
            raise BAD_ARGUMENT.error(f"the tile of {part.name} is swizzled; only a whole layout's tile can be")
        modes += [tuple((count, step * place) for count, step in mode) for mode in index.digits]
        offset += index.offset * place
    return a, trusted(mode_names(len(modes)), tuple(modes), offset=offset)
