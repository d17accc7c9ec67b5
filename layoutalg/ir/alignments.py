"""The alignment that a plan asks of a buffer, where its operations need more than the tile itself does."""

from __future__ import annotations

from collections.abc import Iterable

from layoutalg.hardware.tensor_map import BOX_ALIGNMENT, PADDED_ALIGNMENT
from layoutalg.ir.operations import Copy, Operation
from layoutalg.tiles import GmemTile, SmemTile


def buffer_alignments(ops: Iterable[Operation]) -> dict[str | None, int]:
    """In bytes, for each shared and global tile by name. A pinned tile keeps the alignment of its pin."""
    found: dict[str | None, int] = {}
    for op in ops:
        by_tma = isinstance(op, Copy) and op.via == "tma"
        for tile in op.tiles.values():
            if not isinstance(tile, GmemTile | SmemTile):
                continue
            needed = 1
            if by_tma and isinstance(tile, SmemTile) and tile.byte_offset is None:
                needed = BOX_ALIGNMENT
            elif by_tma and isinstance(tile, GmemTile) and any(each.storage.padded for each in op.writes):
                needed = PADDED_ALIGNMENT
            found[tile.name] = max(found.get(tile.name, tile.alignment), needed)
    return found
