"""Mosaic GPU's messages about sparse metadata and block scales."""

from layoutalg.explain.model import copy, mma, operand, topic


def _metadata(memory: str, m: int = 128, k: int = 256, dtype: str = "bf16", options: str = "") -> str:
    return f'sparse.metadata_tile("{memory}", m={m}, k={k}, a_dtype="{dtype}"{options})'


def _scales(rows: int = 128, k: int = 128, memory: str = "tmem", options: str = "") -> str:
    return f'scales.scale_tile("{memory}", rows={rows}, k={k}{options})'


_SPARSE_MMA = mma(b=operand(128, 128) + ".T", metadata=_metadata("tmem", k=128))
_SCALED_MMA = mma(a=operand(128, 128, "e4m3"), b=operand(128, 128, "e4m3") + ".T", a_scale=_scales(), b_scale=_scales())

TOPICS = (
    topic(
        "metadata-stride",
        "the K tiles of metadata or scales in shared memory are not back to back",
        "both",
        """Each K tile is copied by its own tcgen05.cp, whose descriptor stores the address in units of 16 bytes. So
        the stride between K tiles must be a multiple of 16 bytes, which is 64 two-bit elements of metadata, and tiles
        must not overlap. Strides of 8200 and 8208 cannot work; the nearest legal one is 8192. A stride of 8256 works,
        and so does M=256, though JAX takes only 8192 and M=128. JAX's "multiple of 16" counts elements where it
        should count bytes, and is never reached, since its test for contiguity comes first. Scales follow the same
        rule, with strides in bytes.""",
        copy(_metadata("smem", m=256, options=", k_tile_stride=8256"), _metadata("tmem", m=256)),
        """
        Only copies from contiguous SMEM references are supported
        K tile stride must be a multiple of 16
        Scale tile strides must be a multiple of 128
        Only M=128 supported
        """,
        "smem-descriptor-alignment tmem-copy-overlap",
    ),
    topic(
        "metadata-format",
        "JAX cannot format sparse metadata for this operand type",
        "both",
        """The permutation depends on the type of operand A, and JAX has only those for 8 and 16 bits. The hardware
        also has sparse MMA for tf32 (1 of 2) and for 4-bit operands, and layoutalg formats both. If the type is
        float32 or int32, check that you did not pass the accumulator's type; f32 operands are "tf32". f64 has no
        sparse MMA. The operand types that do are f16, bf16, tf32, e4m3, e5m2, e2m3, e3m2, e2m1, s8 and u8. Never fall
        back to another type's permutation: the MMA would run, and give wrong numbers.""",
        """
        dense = np.random.default_rng(0).integers(0, 4, size=(128, 256))
        for dtype in ("tf32", "e2m1"):
            values, meta = la.sparse.compress(la.sparse.prune(dense, dtype), dtype)
            formatted = la.sparse.format_metadata(meta, dtype)
        """,
        "Sparse metadata format not implemented for",
        "sparse-dtype",
    ),
    topic(
        "metadata-shape",
        "the sparse metadata has the wrong shape or type",
        "usage",
        """Each group along K has two 2-bit fields, so metadata is (M, groups, 2), where a group is 4 logical
        elements: 2 for tf32, and 8 for packed e2m1. In TMEM, JAX flattens that to (M, 2 * groups) of i2. In shared
        memory it must already be permuted, in blocks of 128 rows and 32 groups, as (M/128, groups/32, 128, 64).""",
        _SPARSE_MMA,
        """
        A sparse metadata shape mismatch
        A sparse metadata dtype mismatch
        Unsupported dtype: {}, only i2 supported
        Expected metadata dtype to be uint2
        Expected metadata to be 3-dimensional
        Expected the trailing dimension of the metadata to be 2
        """,
        "sparse-shape mma-metadata-layout",
    ),
    topic(
        "block-copy-shape",
        "metadata or scales are not whole, formatted blocks",
        "both",
        """tcgen05.cp permutes nothing, so shared memory must already hold the blocks that TMEM needs: 128 rows by 32
        groups of metadata, or 128 rows by 4 scales, and the TMEM buffer must have the matching layout. Other sizes
        are padded to whole blocks. JAX leaves the padding to you, and stops at 256 rows of scales; layoutalg's tiles
        do neither.""",
        copy(_scales(300, 192, "smem"), _scales(300, 192)),
        """
        TMEM reference must have a multiple of 128 rows, but got
        TMEM reference must have a multiple of 4 columns, but got
        TMEM reference must have a multiple of 64 colums, but got
        SMEM has {}, but expected {} for TMEM ref shape
        Only M/N up to 256 supported
        TMEM layout {} is not supported for scale copies
        """,
        "scales-shape sparse-shape",
    ),
    topic(
        "metadata-registers",
        "sparse metadata was loaded from TMEM, or stored to it, through registers",
        "jax",
        """JAX's sparse_meta_layout() only marks a buffer as metadata, and does not say where the fields are, so JAX
        can fill it only with tcgen05.cp. The cells are ordinary ones, which tcgen05.ld and tcgen05.st can reach.""",
        copy(_metadata("gmem", k=128), _metadata("tmem", k=128)),
        """
        Sparse meta layout loads unsupported
        Sparse meta layout stores unsupported
        """,
        "jax-metadata-layout",
    ),
    topic(
        "sparse-mma-form",
        "JAX has not built this form of sparse MMA",
        "jax",
        """The PTX manual has sparse MMA for tf32, for M=64, for N in steps of 8 on one CTA, and with block scales and
        A in TMEM; an N above 256 takes several instructions. For M=64 the place of the metadata is inferred, and
        CUTLASS is stricter than the manual about some N, so layoutalg plans those with a warning.""",
        mma(
            a=operand(128, 32, "tf32"),
            b=operand(128, 64, "tf32") + ".T",
            metadata=_metadata("tmem", k=64, dtype="tf32"),
        ),
        """
        Sparse MMA unsupported for f32
        Sparse MMA not supported for M=64
        N must be a multiple of 16 for sparse MMA
        A sparse metadata address calculation for multiple tiles
        A in TMEM unsupported for block-scaled
        """,
        "mma-metadata-unconfirmed mma-shape-unconfirmed",
    ),
    topic(
        "sparse-b-swizzle",
        "a sparse MMA's K-major B has the 32-byte swizzle",
        "unconfirmed",
        """A sparse instruction reads 64 bytes along K from each row of B, which would run past a swizzled row of 32
        bytes. The manual does not say what happens then. Use a swizzle of 64 or 128 bytes, or make B N-major.""",
        _SPARSE_MMA,
        """
        B tiling too small. Increase swizzle or transpose the input
        K dimension tiling is smaller than the width of a single MMA instruction
        """,
        "smem-descriptor-layout",
    ),
    topic(
        "scales-form",
        "these types, scales and block size are not a block-scaled MMA",
        "hardware",
        """Block scaling takes scales for both A and B, of one type, with 8-, 6- or 4-bit float operands and an f32
        accumulator. ue8m0 scales cover 32 elements of K. Only e2m1 can also have blocks of 16, with ue8m0 or ue4m3
        scales. Sparse forms cover twice as much logical K. One CTA needs M=128.""",
        _SCALED_MMA,
        """
        Either none or both scales should be provided
        a_scale and b_scale must both be present or absent
        MMA with element type {} does not support block scaling
        Unsupported element type for block scaling
        MMA with block scaling is not supported for 1CTA M=64
        A scale dtype mismatch
        B scale dtype mismatch
        Scale element type mismatch
        Scale block size mismatch
        Unsupported scale type
        Unsupported dtype: {}, only f8e8m0fnu
        M must be 128 or 256, got
        """,
        "mma-scales scales-dtype",
    ),
    topic(
        "scales-layout",
        "the scales have the wrong shape or TMEM layout",
        "hardware",
        """Scales are (M, K/block) for A and (N, K/block) for B. The tensor core reads row x from lane x % 32,
        repeated in all four quarters, with four scales to a cell and rows padded to a multiple of 128. With 64 rows
        in each CTA of a pair, B's scales are folded instead: each half of N goes to two quarters (folded=True in
        layoutalg).""",
        _SCALED_MMA,
        """
        is not divisible by A scale second dimension
        A scale shape mismatch
        B scale shape mismatch
        B scale shape[0] must be a multiple of 128
        A scale layout {} is not supported
        Expected B scales to have a M=64 collective layout
        Expected B scales to have a M=128 layout
        """,
        "mma-scale-layout scales-shape scales-fold",
    ),
    topic(
        "scaled-mma-form",
        "JAX has not built this form of 4-bit or block-scaled MMA",
        "jax",
        """Block-scaled N goes in steps of 8 on one CTA and 16 on two, and an N above 256 takes several instructions.
        e2m1 also works with no scales, under kind f8f6f4, if each 16 values are padded to 16 bytes.""",
        mma(
            a='SmemTile((128, 128), "e2m1", tiling=(8, 128), swizzle=128, padded=True)',
            b='SmemTile((128, 128), "e2m1", tiling=(8, 128), swizzle=128, padded=True).T',
        ),
        """
        MMA with element type {} only supports block scaling
        4-bit type {} not supported via f8f6f4
        N must be a multiple of 32 for block-scaled MMA
        MMA with block scaling requires N to be divisible by 32
        B scale address calculation for multiple N tiles
        A scale address calculation for multiple M tiles
        """,
        "mma-operand-packing",
    ),
    topic(
        "newer-target",
        "the feature belongs to a newer GPU than the one compiled for",
        "hardware",
        """K=96 needs sm_103a or later. ue5m3 scales, A scales over 128 lanes and the read-only commit need sm_107,
        which layoutalg does not plan for. On sm_100, use ue8m0 or ue4m3 scales in the usual layout.""",
        _SCALED_MMA,
        """
        scales layout supported only for sm107f
        K=96 is only supported for dense 4-bit MMA
        E5M3FNU scale factors are only supported on sm_107f
        128-lane A scale layout is only supported on sm_107f
        128-lane A scale layout is not supported for collective
        SMEM-read-only commit for operand A requires sm_107f
        MMA slices crossing K swizzle tiles require sm_103a
        """,
        "mma-not-on-target mma-k96 target-not-built",
    ),
)
