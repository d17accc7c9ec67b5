"""Tiles: a logical shape, a dtype and a layout, in registers or in shared, global or tensor memory."""

from layoutalg.tiles.fragment import Fragment
from layoutalg.tiles.linear import GmemTile, SmemTile
from layoutalg.tiles.named_layouts import layout_names, named
from layoutalg.tiles.registers import RegisterLayout, Replicated, Splat, Strided, Tiled, Unreduced
from layoutalg.tiles.tile import Tile
from layoutalg.tiles.tiling import Tiling
from layoutalg.tiles.tmem import TmemTile
from layoutalg.tiles.tmem_layouts import tmem_layout
from layoutalg.tiles.views import DynamicSlice

__all__ = [
    "DynamicSlice",
    "Fragment",
    "GmemTile",
    "RegisterLayout",
    "Replicated",
    "SmemTile",
    "Splat",
    "Strided",
    "Tile",
    "Tiled",
    "Tiling",
    "TmemTile",
    "Unreduced",
    "layout_names",
    "named",
    "tmem_layout",
]
