"""Mosaic GPU's messages about Hopper's wgmma, which has no TMEM, and whose words are often tcgen05's too."""

from layoutalg.explain.model import fragment, operand, to_layout, topic

_SHAPE = topic(
    "wgmma-shape",
    "the shapes do not suit wgmma",
    "both",
    """A is (M, K), B is (K, N), and the accumulator is (M, N), in registers. One instruction has 64 rows, and N in
    steps of 8. JAX also wants K to be whole rows of the swizzle. Pad the operands, or take a narrower swizzle.
    layoutalg plans the copies around a wgmma, but not the instruction.""",
    f"a = la.{operand(64, 32, swizzle=64)}\nb = la.{operand(128, 32, swizzle=64)}.T\n"
    f"accumulator = la.{fragment(dtype='f32', shape='(64, 128)')}",
    """
    WGMMA requires m and n to be multiples
    WGMMA requires A and B to have the same contraction dimension
    """,
)
_TYPES = topic(
    "wgmma-types",
    "wgmma, as JAX emits it, does not take these types",
    "both",
    """A and B have one type, or are a mix of e4m3 and e5m2. bf16 and tf32 accumulate in f32, f16 and the 8-bit floats
    in f32 or f16, and 8-bit integers in s32. JAX has not built u8. Only 16-bit operands can be transposed: store the
    others with K contiguous.""",
    f"a = la.{operand(64, 128, 'e4m3')}\nb = la.{operand(128, 128, 'e5m2')}.T\n"
    f"accumulator = la.{fragment(dtype='f32', shape='(64, 128)')}",
    """
    WGMMA requires A and B to have the same element type
    WGMMA with element type
    WGMMA with lhs of type
    WGMMA instruction only supports
    Unsupported wgmma types
    Only f16 WGMMA supports transposes
    unsigned WGMMA accumulators
    """,
)
_OPERANDS = topic(
    "wgmma-operands",
    "an operand is not where, or not laid out as, wgmma reads it",
    "both",
    """B is in shared memory, and A is there or in registers. In shared memory JAX wants a swizzle, tiles of 8 rows by
    its width, and slices that start on a tile. In registers, the accumulator has the WGMMA layout, and so has A, or
    WGMMA_8BIT if its elements are bytes.""",
    f"b = la.{operand(128, 64)}.T\n" + to_layout('Fragment((64, 64), "bf16", la.Strided(8))', fragment()),
    """
    Only WGMMA layouts supported in WGMMAAccumulator
    Unsupported A register array layout
    swizzle=32 not supported for s8 lhs in registers
    """,
)

TOPICS = (
    topic(
        "mma-instruction-n",
        "N is not a multiple of 8, or is more than 256",
        "hardware",
        """One instruction, wgmma or tcgen05.mma, covers N from 8 to 256 in steps of 8. Pad N to a multiple of 8. For
        more than 256, split B and the accumulator along N, and make one call for each part.""",
        f"b = la.{operand(512, 64)}.T\nparts = [b[:, start : start + 256] for start in (0, 256)]\n"
        "assert [part.shape for part in parts] == [(64, 256), (64, 256)]",
        "N must be a multiple of 8 and <= 256",
    ),
    _SHAPE,
    _TYPES,
    _OPERANDS,
)

# The messages of tcgen05's topics that wgmma raises too, and what they mean there.
SHARED_MESSAGES = {
    "M must be a multiple of 64, got": _SHAPE,
    "K must be a multiple of 64, got": _SHAPE,
    "Accumulator shape mismatch": _SHAPE,
    "Unsupported element type:": _TYPES,
    "No swizzle is not supported": _OPERANDS,
    "B must be a memref, got": _OPERANDS,
    "Expected a 4D memref": _OPERANDS,
    "Tiling should be (8, swizzle_elems)": _OPERANDS,
    "MMA tiles must be contiguous": _OPERANDS,
    "MMA layout with large tiles that is K-fastest": _OPERANDS,
    "MMA layout with large tiles that is MN-fastest": _OPERANDS,
    "The M or N MMA instruction size was chosen to be": _OPERANDS,
    "The K MMA instruction size was chosen to be": _OPERANDS,
    "Cannot encode value in an MMA descriptor": _OPERANDS,
}
