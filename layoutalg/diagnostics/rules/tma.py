"""Tensor maps that the driver refuses, and copies that TMA cannot make."""

from layoutalg.diagnostics.problems import Rule


def _map(arguments: str) -> str:
    return f'la.hardware.TensorMap("f16", {arguments}).check()'


_LEGAL_MAP = _map("(256, 64), (512,), (64, 64), swizzle=128")

MAP_RANK = Rule(
    "tensor-map-rank",
    "hardware",
    "a tensor map has 1 to 5 dimensions, each with a box extent, and each but the first with a stride",
    failing=_map("(256, 64), (2, 512), (64, 64)"),
    passing=_LEGAL_MAP,
)
MAP_EXTENT = Rule(
    "tensor-map-extent",
    "hardware",
    "the fields of a tensor map have fixed ranges, and a dimension of 4- or 6-bit elements holds whole units",
    failing=_map("(256, 512), (512,), (64, 512)"),
    passing=_LEGAL_MAP,
)
MAP_MODE = Rule(
    "tensor-map-mode",
    "hardware",
    "only some types, swizzles, interleaves and fills exist, and only some go together",
    failing=_map("(256, 64), (512,), (32, 64), swizzle=64, swizzle_atom=32"),
    passing=_LEGAL_MAP,
)
STRIDE = Rule(
    "tma-stride",
    "hardware",
    "TMA reads global memory in contiguous rows that are a multiple of 16 bytes apart, or 32 for padded types",
    failing=_map("(255, 64), (510,), (64, 64)"),
    passing=_LEGAL_MAP,
)
ALIGNMENT = Rule(
    "tma-alignment",
    "hardware",
    "a box starts on a multiple of 16 bytes in global memory (32 for padded types), and of 128 in shared memory",
    failing=_map("(256, 64), (512,), (64, 64), address=8"),
    passing=_LEGAL_MAP,
)
BOX_ROW = Rule(
    "tma-box-row",
    "hardware",
    "a row of a box is a multiple of 16 bytes, contiguous in both memories, and as wide as the swizzle if there is one",
    failing=_map("(256, 64), (512,), (128, 64), swizzle=128"),
    passing=_LEGAL_MAP,
)
