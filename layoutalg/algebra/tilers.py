"""What stands for a layout in a composition or a division: an integer, or a tile for each input."""

from __future__ import annotations

from typing import Any

from layoutalg.algebra.digits import Digits, extent_of, grow
from layoutalg.algebra.image import packed_bounds
from layoutalg.algebra.layout import (
    Layout,
    Tiler,
    flat_digits,
    mode_names,
    require_layout,
    trusted,
    with_inputs,
)
from layoutalg.diagnostics.arguments import integer
from layoutalg.diagnostics.rules.algebra import AXES, OUT_OF_DOMAIN
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT


def as_tile(b: Any) -> Layout:
    if hasattr(b, "__index__") or isinstance(b, float):
        return trusted(("d0",), (((integer(b, "a tile that is not a Layout", 1), 1),),))
    require_layout(b, "b, or each entry of it that is not an integer,")
    if b.radices:
        raise AXES.error(f"a tile has one output, not {b.outputs}")
    return trusted(b.inputs, b.digits, offset=b.offset, xor=b.xor)


def tiles_by_mode(a: Layout, b: Any) -> list[Layout | None]:
    tiles = list(b)
    if len(tiles) > len(a.inputs):
        raise AXES.error(f"there are {len(tiles)} tiles for the {len(a.inputs)} inputs {a.inputs}")
    return [None if tile is None else as_tile(tile) for tile in tiles] + [None] * (len(a.inputs) - len(tiles))


def indices_by_mode(a: Layout, b: Tiler, extend: bool) -> list[Layout]:
    """The indices that each of b's tiles takes of its input of `a`, as one mode."""
    tiles = [tile or as_tile(extent) for tile, extent in zip(tiles_by_mode(a, b), a.shape, strict=True)]
    for name, tile, extent in zip(a.inputs, tiles, a.shape, strict=True):
        low, high = packed_bounds(tile)
        if low < 0 or (high >= extent and not extend):
            raise OUT_OF_DOMAIN.error(f"b reaches {low if low < 0 else high}, but input {name!r} has extent {extent}")
    return [with_inputs(tile, (flat_digits(tile),)) for tile in tiles]


def by_mode(a: Layout, indices: list[Layout]) -> tuple[Layout, Layout]:
    """Two layouts whose composition feeds each input of `a` by one of `indices`. As one, it lets a swizzle see all."""
    axes: list[Digits] = []
    modes: list[Digits] = []
    offset, place = 0, 1
    for name, digits, index in zip(a.inputs, a.digits, indices, strict=True):
        if index.xor:
            raise BAD_ARGUMENT.error(f"the tile of input {name!r} is swizzled; only a whole layout's tile can be")
        axes.append(grow(digits, packed_bounds(index)[1] + 1))
        modes += [tuple((count, step * place) for count, step in mode) for mode in index.digits]
        offset += index.offset * place
        place *= extent_of(axes[-1])
    return with_inputs(a, tuple(axes)), trusted(mode_names(len(modes)), tuple(modes), offset=offset)
