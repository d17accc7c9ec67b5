"""Candidate fixes for a copy that `tcgen05.cp` cannot make. `check` keeps those that work."""

from __future__ import annotations

from collections.abc import Iterator

from layoutalg.diagnostics import Fix
from layoutalg.hardware.memory import VECTOR_BYTES, WORD_BITS, round_up
from layoutalg.ir.operations import Copy
from layoutalg.planning.lowerings.matrix_fixes import Change, attempt, blocked, realigned, rebuilt, swizzled_on_bytes
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import label

_STRIDES = ("k_tile_stride", "row_tile_stride")
_FORMAT = ("a_dtype", "k", "kind", "folded", "atom_rows")


def candidates(op: Copy) -> Iterator[Fix]:
    src, dst = op.src, op.dst
    sources = [
        *swizzled_on_bytes(src, "the source"),
        *_nearest_strides(src),
        *realigned(src, "the source"),
        *_reformatted(src, dst),
    ]
    if _STRIDES[0] not in src.recipe.arguments:
        sources += blocked(src, "the source", 1, dst.storage.padded)
    for description, tile in sources:
        yield Fix(description, op.replace(src=tile))
    packing = WORD_BITS // (8 if src.storage.padded else src.storage.element.bits)
    for description, tile in rebuilt(dst, "the destination", packing=packing or 1):
        yield Fix(description, op.replace(dst=tile))
    yield Fix('copy through registers, with via="registers"', op.replace(via="registers"))


def _nearest_strides(tile: Tile) -> Iterator[Change]:
    """The nearest strides that keep the blocks of a metadata or scale tile aligned and apart."""
    unit = 8 * VECTOR_BYTES // tile.storage.element.bits
    for name in _STRIDES:
        if (given := tile.recipe.arguments.get(name)) is None:
            continue
        least = _default_stride(tile, name)
        below, above = max(given - given % unit, least), max(round_up(given, unit), least)
        near = sorted({below, above}, key=lambda stride: (abs(stride - given), stride))
        description = f"use {name}={' or '.join(map(str, near))} in place of {given}"
        if near[0] != given:
            yield from attempt(description, tile.replace, **{name: near[0]})
    if all(tile.recipe.arguments.get(name) is not None for name in _STRIDES):
        description = f"leave out both strides of {label(tile, 'the source')}"
        yield from attempt(description, tile.replace, **dict.fromkeys(_STRIDES))


def _default_stride(tile: Tile, name: str) -> int:
    """The stride that leaves no gaps, read off a tile that is long enough to have one."""
    arguments = tile.recipe.arguments
    if name == "k_tile_stride":
        return tile.parent.replace(k_tile_stride=None, k=arguments["k"] + 1024).storage.layout.digits[1][-1][1]
    return max(stride for _, stride in tile.parent.replace(row_tile_stride=None).storage.layout.digits[0])


def _reformatted(src: Tile, dst: Tile) -> Iterator[Change]:
    """Metadata or scales in the format that the destination has."""
    ours, theirs = src.recipe.arguments, dst.recipe.arguments
    changes = {name: theirs[name] for name in _FORMAT if name in ours and ours[name] != theirs.get(name, ours[name])}
    if changes:
        yield from rebuilt(src, "the source", **changes)
