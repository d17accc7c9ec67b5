"""Tiles point by point, as NumPy arrays. Nothing here is needed to build a tile or to check an operation."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layoutalg.algebra.layout import Layout, trusted
from layoutalg.algebra.tables import box_table, packed_table
from layoutalg.diagnostics.arguments import integers
from layoutalg.diagnostics.rules.algebra import COORDINATE, TOO_LARGE
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.bits import from_raw, read_bits, require_unsigned, to_raw, write_bits
from layoutalg.hardware.memory import TMEM_AXES, TMEM_LANE_STRIDE, TMEM_RADICES, WORD_BITS
from layoutalg.hardware.torch_tensors import from_torch
from layoutalg.tiles.tile import Tile, is_whole, local_shape, local_spans, require_inside

Ints = NDArray[np.int64]
MAX_POINTS = 1 << 27


def packed_values(tile: Tile) -> Ints:
    """The layout's value for each element of one CTA's part of a memory tile: an array [copy, *coordinates]."""
    require_inside(tile)
    layout, spans = tile.storage.layout, local_spans(tile)
    if prod(local_shape(tile)) > MAX_POINTS:
        raise TOO_LARGE.error(f"a table holds at most {MAX_POINTS} elements, and this tile has {tile.size}")
    copies = [(len(spans), 0, count) for count in layout.shape[len(spans) :]]
    return box_table(layout, [*copies, *spans]).reshape(-1, *local_shape(tile))


def bit_addresses(tile: Tile) -> Ints:
    """Where each element's bits start, from the buffer's base: an array [copy, *coordinates]."""
    storage, values = tile.storage, packed_values(tile)
    bits = storage.element.bits
    if storage.memory == "tmem":
        return values + 2 if storage.padded and bits == 4 else values  # e2m1 takes bits 2 to 5 of its byte
    return (values >> 4) * 128 + (values & 15) * bits if storage.padded else values * bits


def pack(tile: Tile, array: ArrayLike, nbytes: int) -> NDArray[np.uint8]:
    element = tile.storage.element
    raw, places = to_raw(array, element), bit_addresses(tile)[0]
    if raw.shape != places.shape:
        raise BAD_ARGUMENT.error(f"the array has shape {raw.shape}, and the tile holds {places.shape}")
    require_unsigned(raw, element, "the array")
    data = np.zeros(nbytes, np.uint8)
    write_bits(data, places, element.bits, raw)
    if (lost := read_bits(data, places, element.bits) != raw).any():
        where = tuple(np.argwhere(lost)[0].tolist())
        raise BAD_ARGUMENT.error(f"element {where} shares its place in the tile with an element of another value")
    return data


def unpack(tile: Tile, data: ArrayLike, nbytes: int) -> NDArray[Any]:
    data = from_torch(data, "the data", packed=True)
    given = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray) else np.ascontiguousarray(data)
    if given.nbytes != nbytes or given.dtype.hasobject:
        raise BAD_ARGUMENT.error(
            f"the tile's buffer has {nbytes} bytes, but {given.nbytes} of {given.dtype} were given"
        )
    element = tile.storage.element
    return from_raw(read_bits(given.reshape(-1).view(np.uint8), bit_addresses(tile)[0], element.bits), element)


def tmem_addresses(tile: Tile) -> Ints:
    lane, rest = np.divmod(packed_values(tile)[0], TMEM_LANE_STRIDE)
    places = np.stack([lane, *np.divmod(rest, WORD_BITS)], axis=-1)
    return places if tile.cta_split is None else np.concatenate([places, places], axis=tile.cta_split)


def tmem_layout_from_places(given: Layout, places: list[tuple[int, int, int]]) -> Layout:
    values = np.array(places) @ np.array([TMEM_LANE_STRIDE, WORD_BITS, 1])
    found = Layout.from_table(values.reshape(given.shape, order="F"))
    return trusted(given.inputs, found.digits, TMEM_AXES, TMEM_RADICES, found.offset, found.xor)


def held_elements(tile: Tile) -> Ints:
    """For each [thread, slot] of a fragment, the row-major index of its element in the view's local part, or -1."""
    layout = tile.storage.layout
    held = packed_table(layout).reshape(-1, layout.shape[0])
    if is_whole(tile) and list(tile.spans) == sorted(tile.spans):
        return held
    renumbered = np.full(local_shape(tile.parent), -1, np.int64)
    inside = renumbered[tuple(slice(span.start, span.start + span.size) for span in sorted(local_spans(tile)))]
    inside.transpose([span.axis for span in tile.spans])[...] = np.arange(inside.size).reshape(local_shape(tile))
    return renumbered.reshape(-1)[held]


def fragment_coords(tile: Tile) -> Ints:
    held = held_elements(tile)
    coords = np.stack(np.unravel_index(np.maximum(held, 0), local_shape(tile)), axis=-1)
    coords[held < 0] = -1
    if tile.cta_split is None:
        return coords
    second = coords.copy()
    second[held >= 0, tile.cta_split] += tile.shape[tile.cta_split] // 2
    return np.concatenate([coords, second])


def fragment_owners(tile: Tile, coordinates: Sequence[int]) -> list[tuple[int, int]]:
    wanted = integers(coordinates, "the coordinates")
    if len(wanted) != len(tile.shape) or not all(0 <= at < n for at, n in zip(wanted, tile.shape, strict=True)):
        raise COORDINATE.error(f"{wanted} is not an element of a fragment of shape {tile.shape}")
    return [(thread, slot) for thread, slot in np.argwhere((fragment_coords(tile) == wanted).all(axis=-1)).tolist()]


def transposed_fragment_layout(tile: Tile) -> Layout:
    whole = tile.storage.layout
    found = Layout.from_table(held_elements(tile).reshape(-1).reshape(whole.shape, order="F"))
    radices = local_shape(tile)[1:]
    return trusted(whole.inputs, found.digits, whole.outputs, radices, found.offset, found.xor)
