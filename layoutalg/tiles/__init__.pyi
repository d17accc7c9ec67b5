from .fragment import Fragment as Fragment
from .linear import GmemTile as GmemTile, SmemTile as SmemTile
from .named_layouts import layout_names as layout_names, named as named
from .registers import (
    RegisterLayout as RegisterLayout,
    Replicated as Replicated,
    Splat as Splat,
    Strided as Strided,
    Tiled as Tiled,
    Unreduced as Unreduced,
)
from .tile import Tile as Tile
from .tiling import Tiling as Tiling
from .tmem import TmemTile as TmemTile
from .tmem_layouts import tmem_layout as tmem_layout
from .views import DynamicSlice as DynamicSlice
