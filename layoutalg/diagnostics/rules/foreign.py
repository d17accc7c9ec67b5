"""Layouts as other tools write them, and the numbers of warps that they bring."""

from layoutalg.diagnostics.problems import Rule

_ON_WARPS = (
    'la.Fragment((256, 8), "f32", "#ttg.blocked<{{sizePerThread = [1, 8], threadsPerWarp = [32, 1], '
    'warpsPerCTA = [{}, 1], order = [1, 0]}}>")'
)

WARP_COUNTS_MIXED = Rule(
    "warp-counts-mixed",
    "layoutalg",
    "all the warps of a plan run all of it, so its fragments are on one number of warps",
    failing=f"la.plan(la.Copy({_ON_WARPS.format(8)}, {_ON_WARPS.format(4)}))",
    passing=f"la.plan(la.Copy({_ON_WARPS.format(8)}, {_ON_WARPS.format(8)}))",
)
TMEM_WARP_COUNT = Rule(
    "tmem-warp-count",
    "layoutalg",
    "a plan that uses TMEM runs on one warpgroup, whose four warps each reach their own quarter of the lanes",
    failing=f'la.plan(la.Copy(la.TmemTile((256, 8), "f32"), {_ON_WARPS.format(8)}))',
    passing=f'la.plan(la.Copy(la.TmemTile((256, 8), "f32"), {_ON_WARPS.format(4)}))',
)
LAYOUT_TEXT = Rule(
    "layout-text",
    "layoutalg",
    "the print of a layout is whole, defines each #name that it uses, and stands for one layout",
    failing='la.Fragment((256,), "f32", "#ttg.slice<{dim = 1, parent = #blocked}>")',
    passing='la.Fragment((512,), "f32", "#mosaic_gpu.WGStridedFragLayout<[512], 4>")',
)
FOREIGN_MALFORMED = Rule(
    "foreign-layout-malformed",
    "layoutalg",
    "another tool's layout has parameters that agree with each other and with the tile, as that tool requires",
    failing=_ON_WARPS.format(3),
    passing=_ON_WARPS.format(2),
)
FOREIGN_UNSUPPORTED = Rule(
    "foreign-layout-unsupported",
    "layoutalg",
    "the layouts that are read are those for NVIDIA's GPUs, in one CTA or a pair",
    failing='la.Fragment((64, 64), "f32", "#ttg.amd_mfma<{version = 3, warpsPerCTA = [2, 2]}>")',
    passing=_ON_WARPS.format(4),
)
