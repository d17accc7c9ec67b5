"""Tiles like a given one that descriptors can name: what the fixes of MMAs and copies are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from layoutalg.algebra.layout import trusted
from layoutalg.algebra.xor import trim
from layoutalg.diagnostics import LayoutError
from layoutalg.hardware.memory import SWIZZLES, VECTOR_BYTES, Swizzle, round_up
from layoutalg.tiles import SmemTile, Tile
from layoutalg.tiles.tile import label, view_like


class Change(NamedTuple):
    description: str
    tile: Tile  # replaces the old one


def attempt(description: str, build: Callable[..., Tile], *arguments: Any, **options: Any) -> Iterator[Change]:
    """The change, unless its tile cannot be built."""
    with suppress(LayoutError):
        yield Change(description, build(*arguments, **options))


def rebuilt(tile: Tile, role: str, **changes: Any) -> Iterator[Change]:
    """`tile` with other arguments, if it was built by a call that has them."""
    spelt = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items())
    return attempt(f"build {label(tile, role)} with {spelt}", tile.replace, **changes)


def _swizzle_on_bytes(tile: Tile) -> Swizzle | None:
    """The hardware swizzle that the tile's XOR map would be on bytes. CuTe prints both kinds as `S<3,4,3>`."""
    xor = trim(tile.storage.layout.xor)
    return next((swizzle for swizzle in SWIZZLES if tile.storage.swizzle is None and swizzle.xor(8) == xor), None)


def bytes_hint(tile: Tile) -> str:
    """What to add when a tile's XOR map is refused."""
    swizzle = _swizzle_on_bytes(tile)
    return (
        f"; it acts on elements here, and is the {swizzle.width}-byte swizzle if it is meant on bytes"
        if swizzle
        else ""
    )


def swizzled_on_bytes(tile: Tile, role: str) -> Iterator[Change]:
    if swizzle := _swizzle_on_bytes(tile):
        own = tile.storage.layout
        options = {"swizzle": swizzle.width} | ({"swizzle_atom": swizzle.atom} if swizzle.atom != VECTOR_BYTES else {})
        plain = trusted(own.inputs, own.digits, offset=own.offset)
        spelt = ", ".join(f"{name}={value}" for name, value in options.items())
        description = f'swizzle bytes: build {label(tile, role)} with layout="{plain.to_cute()}", {spelt}'
        yield from attempt(description, tile.replace, layout=plain, **options)


def realigned(tile: Tile, role: str) -> Iterator[Change]:
    storage = tile.storage
    pin = storage.byte_offset or 0
    period = storage.swizzle.period if storage.swizzle else VECTOR_BYTES
    if pin % period:
        yield from rebuilt(tile, role, byte_offset=round_up(pin, period))
        description = f"leave out byte_offset, so that {label(tile, role)} is placed for you"
        yield from attempt(description, tile.replace, byte_offset=None)


def blocked(tile: Tile, role: str, contiguous: int, padded: bool, atom: int = 16) -> Iterator[Change]:
    """The same view of a matrix that is stored in a descriptor's blocks, which run along axis `contiguous`.

    The tile's own swizzle comes first, then the others from the widest.
    """
    storage = tile.storage
    if len(tile.shape) != 2:
        return
    own = storage.swizzle.width if storage.swizzle and storage.swizzle.width > VECTOR_BYTES else 128
    flipped = tile.spans[contiguous].axis == 0
    name = label(tile, role)
    action = f"store {name} transposed, as the .T of a {storage.shape[::-1]} tile" if flipped else f"build {name}"
    for width in (128,) if atom == 32 else dict.fromkeys((own, 128, 64, 32, VECTOR_BYTES)):
        options = block_options(storage.element.register_bits, width, padded, atom)
        spelt = ", ".join(f"{name}={value}" for name, value in options.items())
        yield from attempt(f"{action} with {spelt}", _blocked, tile, flipped, options)


def block_options(bits: int, width: int, padded: bool, atom: int = 16) -> dict[str, Any]:
    """The arguments of a `SmemTile` whose last axis is contiguous in blocks of this swizzle."""
    padded &= bits == 4
    options: dict[str, Any] = {"tiling": (128 // atom, width if padded else 8 * width // bits)}
    options["swizzle"] = width if width > VECTOR_BYTES else None
    return options | ({"swizzle_atom": atom} if atom == 32 else {}) | ({"padded": True} if padded else {})


def _blocked(tile: Tile, flipped: bool, options: dict[str, Any]) -> Tile:
    storage, split = tile.storage, tile.storage.cta_split
    shape, split = (storage.shape[::-1], None if split is None else 1 - split) if flipped else (storage.shape, split)
    whole = SmemTile(shape, tile.dtype, **options, byte_offset=storage.byte_offset, cta_split=split, name=tile.name)
    if not flipped:
        return view_like(tile, whole)
    view = whole.T[tuple(slice(*ends) for ends in tile.box)]
    return view.T if tile.spans[0].axis else view
