from .agreement import (
    max_common_layout as max_common_layout,
    max_common_vector as max_common_vector,
    nullspace as nullspace,
)
from .arranging import (
    make_layout_like as make_layout_like,
    make_ordered_layout as make_ordered_layout,
    tile_to_shape as tile_to_shape,
)
from .axes import (
    broadcast as broadcast,
    reduce as reduce,
    reshape as reshape,
    slice_layout as slice_layout,
    transpose as transpose,
)
from .comparison import first_difference as first_difference
from .complements import complement as complement
from .composition import coalesce as coalesce, compose as compose
from .inverses import left_inverse as left_inverse, right_inverse as right_inverse
from .layout import Layout as Layout
from .products import (
    blocked_product as blocked_product,
    flat_divide as flat_divide,
    flat_product as flat_product,
    logical_divide as logical_divide,
    logical_product as logical_product,
    raked_product as raked_product,
    tiled_divide as tiled_divide,
    tiled_product as tiled_product,
    zipped_divide as zipped_divide,
    zipped_product as zipped_product,
)
from .queries import (
    contiguous_run as contiguous_run,
    cosize as cosize,
    is_injective as is_injective,
    is_surjective as is_surjective,
    preimages as preimages,
)
from .recasting import recast as recast
from .xor import swizzle_xor as swizzle_xor
