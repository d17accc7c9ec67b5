"""Tilings, register layouts, and their exchange with JAX."""

from layoutalg.diagnostics.problems import Rule

TILING_MALFORMED = Rule(
    "tiling-malformed",
    "layoutalg",
    "each tile cuts the trailing axes of the tile before it into whole pieces",
    failing="la.Tiling(((8, 8), (3,)))",
    passing="la.Tiling(((8, 8), (2,)))",
)
TILING_SHAPE = Rule(
    "tiling-shape",
    "layoutalg",
    "a tiling covers the trailing axes of an array with whole tiles",
    failing='la.named("WGMMA").bind((32, 8))',
    passing='la.named("WGMMA").bind((64, 8))',
)
TILED_DIMS = Rule(
    "tiled-dims",
    "layoutalg",
    "warps, lanes and the vector each take their own dimensions of the tile, counted from the end",
    failing="la.Tiled(((128,), (32,), (1,)), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-2)",
    passing="la.Tiled(((128,), (32,), (1,)), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)",
)
THREAD_COUNT = Rule(
    "thread-count",
    "hardware",
    "a warpgroup is 4 warps of 32 lanes, and each thread holds the same number of registers",
    failing="la.Tiled(((64,), (16,), (1,)), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)",
    passing="la.Tiled(((64,), (16,), (1,)), warp_dims=(-3,), lane_dims=(-2, la.Replicated(2)), vector_dim=-1)",
)
STRIDED_SIZE = Rule(
    "strided-size",
    "layoutalg",
    "a strided layout deals whole vectors to all 128 threads in turn",
    failing="la.Strided(vec_size=1).bind((32,))",
    passing="la.Strided(vec_size=1).bind((128,))",
)
REDUCE_AXES = Rule(
    "reduce-axes",
    "layoutalg",
    "a reduction names axes of the array, each at most once",
    failing='la.named("WGMMA").reduce((0, 0), shape=(64, 8))',
    passing='la.named("WGMMA").reduce(0, shape=(64, 8))',
)
UNREDUCED_LAYOUT = Rule(
    "unreduced-layout",
    "layoutalg",
    "in an unreduced layout threads hold partial results, so no register holds an element of the array yet",
    failing='la.named("WGMMA").reduce(1, shape=(64, 8), partial="add").bind((64,))',
    passing='la.named("WGMMA").reduce(1, shape=(64, 8)).bind((64,))',
)
LAYOUT_PARAMETERS = Rule(
    "layout-parameters",
    "layoutalg",
    "a named layout takes exactly the parameters that define it",
    failing='la.named("FA_M64_COLLECTIVE")',
    passing='la.named("FA_M64_COLLECTIVE", columns=128)',
)
NOT_TILED = Rule(
    "not-a-tiling",
    "layoutalg",
    "a tiled layout cuts each axis into nested pieces, and orders a thread's registers as the pieces are nested",
    failing="la.Strided(vec_size=1).reduce(0, shape=(128, 3))",
    passing="la.Strided(vec_size=1).reduce(0, shape=(128, 4))",
)
JAX_INEXPRESSIBLE = Rule(
    "jax-inexpressible",
    "layoutalg",
    "JAX describes only layouts that are tilings, over all 128 threads or TMEM lanes",
    failing='la.to_jax(la.TmemTile((64, 32), "f32", layout="F"))',
    passing='la.to_jax(la.TmemTile((64, 32), "f32", layout="HALF_LANE"))',
)
JAX_METADATA_LAYOUT = Rule(
    "jax-metadata-layout",
    "layoutalg",
    "JAX's sparse_meta_layout() only marks a buffer as metadata; where each field lies depends on the operand's type",
    failing="from jax.experimental.mosaic.gpu import tcgen05\n"
    'la.TmemTile((128, 64), "u2", layout=tcgen05.sparse_meta_layout())',
    passing='la.sparse.metadata_tile("tmem", m=128, k=128, a_dtype="bf16")',
)
