"""Names for the tiles of a bare operation, and the kernel that feeds and drains it."""

from __future__ import annotations

from collections.abc import Container
from typing import TypeVar

from layoutalg.ir.operations import Copy, Operation
from layoutalg.tiles import GmemTile, Tile
from layoutalg.tiles.tile import is_whole, renamed

OperationT = TypeVar("OperationT", bound=Operation)


def name_of(tile: Tile) -> str:
    assert tile.name is not None, "tiles are named before they are planned"
    return tile.name


def fresh_name(wanted: str, taken: Container[str | None]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def with_names(op: OperationT) -> OperationT:
    """Names each unnamed tile after its argument. Views of one tile stay one buffer."""
    tiles = op.tiles
    taken = {tile.name for tile in tiles.values()}
    if None not in taken:
        return op
    taken |= {span.dynamic.name for tile in tiles.values() for span in tile.spans if span.dynamic}
    names: dict[int, str] = {}
    for role, tile in tiles.items():
        names.setdefault(id(tile.storage), tile.name or fresh_name(role, taken))
    return op.map_tiles(lambda tile: renamed(tile, names[id(tile.storage)]))


def harness(op: Operation) -> list[Operation]:
    op = with_names(op)
    taken = {tile.name for tile in op.tiles.values()}

    def on_chip(tiles: list[Tile]) -> list[Tile]:
        return list({tile.name: tile.parent for tile in tiles if not isinstance(tile, GmemTile)}.values())

    def mirror(tile: Tile, suffix: str, broadcast: bool = False) -> GmemTile:
        strides = (0,) * len(tile.shape) if broadcast else None
        return GmemTile(tile.shape, tile.dtype, strides=strides, name=fresh_name(f"{tile.name}_{suffix}", taken))

    filled = on_chip([*op.reads, *(tile for tile in op.writes if not is_whole(tile))])
    return [
        *(Copy(mirror(tile, "in", tile.storage.splat), tile) for tile in filled if tile.storage.value is None),
        op,
        *(Copy(tile, mirror(tile, "out")) for tile in on_chip(list(op.writes))),
    ]
