"""Copies from shared memory to TMEM that `tcgen05.cp` cannot make."""

from layoutalg.diagnostics.problems import Rule


def _copy(shape: str, dtype: str, source: str, target: str) -> str:
    return f'la.Copy(la.SmemTile({shape}, "{dtype}", {source}), la.TmemTile({shape}, "{dtype}", {target}))'


_LEGAL = _copy("(128, 64)", "f16", "swizzle=128", "packing=2")
_METADATA = (
    'la.Copy(la.sparse.metadata_tile("smem", 128, 256, "bf16", k_tile_stride={}),\n'
    '        la.sparse.metadata_tile("tmem", 128, 256, "bf16"))'
)

COPY_LANES = Rule(
    "tmem-copy-lanes",
    "hardware",
    "tcgen05.cp writes all 128 lanes, from 128 rows or from 64 or 32 rows that it repeats",
    failing=_copy("(64, 64)", "f16", "swizzle=128", "packing=2"),
    passing=_LEGAL,
)
COPY_COLUMNS = Rule(
    "tmem-copy-columns",
    "hardware",
    "tcgen05.cp moves runs of 16 bytes to four whole cells, and permutes nothing within them",
    failing=_copy("(128, 64)", "f16", "swizzle=128", "packing=1"),
    passing=_LEGAL,
)
COPY_OVERLAP = Rule(
    "tmem-copy-overlap",
    "layoutalg",
    "a source whose elements share their bytes cannot hold them all, so its strides must be a mistake",
    failing=_METADATA.format(4096),
    passing=_METADATA.format(8192),
)
COPY_UNCONFIRMED = Rule(
    "tmem-copy-unconfirmed",
    "unconfirmed",
    "the manual does not say which lane of each quarter the 4x256b shape writes; CUTLASS takes it to be the first",
    failing=_copy("(4, 8)", "f32", "swizzle=32", 'layout=la.Layout.from_cute("(4,8):(2097152,1)")'),
    passing=_LEGAL,
    severity="warning",
)
