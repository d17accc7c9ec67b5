"""Descriptors that cannot be encoded or mean nothing, and shared tiles that no descriptor can name."""

from layoutalg.diagnostics.problems import Rule

_INSTRUCTION = 'la.hardware.InstrDescriptor.decode({}, "f16").check()'
_SHARED = "la.hardware.SmemDescriptor"
_COPY = 'la.Copy(la.SmemTile((128, 64), "f16", {}), la.TmemTile((128, 64), "f16", packing=2))'
_METADATA = (
    'la.Copy(la.sparse.metadata_tile("smem", 128, 256, "bf16", k_tile_stride={}),\n'
    '        la.sparse.metadata_tile("tmem", 128, 256, "bf16"))'
)
_ROWS = (
    'la.Copy(la.SmemTile((136, 64), "f16", tiling=(8, 64), swizzle=128)[{}],\n'
    '        la.TmemTile((128, 64), "f16", packing=2))'
)

DESCRIPTOR_FIELD = Rule(
    "descriptor-field",
    "hardware",
    "each value of a descriptor must fit the bits that it has there",
    failing=f"{_SHARED}(address=8)",
    passing=f"{_SHARED}(address=16)",
)
DESCRIPTOR_RESERVED = Rule(
    "descriptor-reserved-bits",
    "hardware",
    "bits that have no meaning must be 0, and the assembler does not look at them",
    failing=_INSTRUCTION.format("0x08200050"),
    passing=_INSTRUCTION.format("0x08200010"),
)
DESCRIPTOR_CODE = Rule(
    "descriptor-code",
    "hardware",
    "only some of the numbers that a field can hold have a meaning",
    failing=_INSTRUCTION.format("0x08200390"),
    passing=_INSTRUCTION.format("0x08200010"),
)
DESCRIPTOR_UNCONFIRMED = Rule(
    "descriptor-unconfirmed",
    "unconfirmed",
    "the manual does not say what the hardware does with this descriptor",
    failing=f"{_SHARED}(swizzle=128, base_offset=1).check()",
    passing=f"{_SHARED}(swizzle=128).check()",
    severity="warning",
)
SMEM_DESCRIPTOR_MODE = Rule(
    "smem-descriptor-mode",
    "hardware",
    "32-byte swizzle atoms and the absolute leading address each serve one form of operand only",
    failing=f'{_SHARED}(swizzle=128, absolute=True).check("sm_100a")',
    passing=f'{_SHARED}(swizzle=128, absolute=True).check("sm_103a")',
)
SMEM_LAYOUT = Rule(
    "smem-descriptor-layout",
    "hardware",
    "a shared-memory descriptor names evenly spaced blocks of adjacent rows, each as long as the swizzle is wide",
    failing=_COPY.format("swizzle=64"),
    passing=_COPY.format("tiling=(8, 32), swizzle=64"),
)
SMEM_ALIGNMENT = Rule(
    "smem-descriptor-alignment",
    "hardware",
    "a shared-memory descriptor stores addresses in units of 16 bytes",
    failing=_METADATA.format(8208),
    passing=_METADATA.format(8256),
)
SWIZZLE_ALIGNMENT = Rule(
    "smem-swizzle-alignment",
    "hardware",
    "the hardware swizzles addresses and not offsets, so a matrix must start where the pattern does",
    failing=_COPY.format("swizzle=128, byte_offset=128"),
    passing=_COPY.format("swizzle=128, byte_offset=1024"),
)
SWIZZLE_PHASE = Rule(
    "smem-swizzle-phase",
    "unconfirmed",
    "a block that starts inside the swizzle's pattern may need a base offset, whose effect is not documented",
    failing=_COPY.format("tiling=(8, 64), strides=(576, 512, 64, 1), swizzle=128"),
    passing=_COPY.format("tiling=(8, 64), strides=(1024, 512, 64, 1), swizzle=128"),
    severity="warning",
)
SMEM_START = Rule(
    "smem-descriptor-start",
    "hardware",
    "a swizzled matrix starts in the first row of a block, and no instruction reads past the end of a swizzled row",
    failing=_ROWS.format("4:132"),
    passing=_ROWS.format("8:136"),
)
