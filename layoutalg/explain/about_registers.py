"""Mosaic GPU's messages about register layouts, and about conversions, loads and stores."""

from layoutalg.explain.model import copy, fragment, operand, to_layout, topic

TOPICS = (
    topic(
        "splat-multimem",
        "a splat was stored to a multimem reference, or with a reduction",
        "jax",
        """Every thread holds the same value, and JAX has no rule for which of them writes which element. The hardware
        needs none of its own: deal the elements out to the threads, and use the widest multimem.st, or multimem.red
        for a reduction. Each element is then written once, so a sum is not applied once for every thread.""",
        """
        value = la.Fragment((128, 64), "f32", la.Splat())
        everywhere = la.GmemTile((128, 64), "f32", multimem=True)
        store = la.plan(la.Copy(value, everywhere))
        add = la.plan(la.Copy(value, everywhere, reduce="add"))
        """,
        """
        Splat layout does not support multimem
        Atomic stores not supported for splat layout
        """,
    ),
    topic(
        "splat-size",
        "a splat's size does not divide among the threads",
        "jax",
        """JAX stores a splat by turning it into a strided array, which needs a multiple of 128 elements. Any size
        works if the threads that have nothing to write skip the store.""",
        copy('Fragment((5, 7), "f32", la.Splat())', 'GmemTile((5, 7), "f32")'),
        """
        Arrays with the splat layout can only be stored when they have a single element
        Storing splat arrays with 128-bit elements is not supported
        """,
    ),
    topic(
        "convert",
        "JAX has no conversion between these register layouts",
        "jax",
        """JAX converts only a few pairs of layouts, each for some widths and shapes, and in Pallas a missing pair can
        surface as a failure to infer layouts. Any layout can become any other: by byte permutations within a thread,
        shuffles within a warp, and shared memory between warps. Inside a Mosaic GPU kernel,
        layoutalg_mosaic.to_layout(x, layout, scratch) does it.""",
        to_layout(fragment(), fragment("WGMMA_8BIT")),
        """
        Cannot convert from {}Layout{} to
        NotImplementedError: Cannot convert from
        This relayout implementation requires
        Failed to infer a possible set of layouts: cannot relayout
        """,
    ),
    topic(
        "tiled-malformed",
        "a tiled layout is malformed",
        "usage",
        """Each tile cuts the one before it, so ranks cannot grow. Dimensions are counted from the end of the tiled
        shape, and each is used once. Those given to warps must multiply to 4, and those given to lanes to 32;
        Replicated(n) fills what is missing.""",
        """
        tiling = la.Tiling(((64,), (16,), (1,)))
        assert tiling.tile_shape((64,)) == (1, 4, 16, 1)  # so -3 has extent 4, and -2 has 16
        layout = la.Tiled(tiling, warp_dims=(-3,), lane_dims=(-2, la.Replicated(2)), vector_dim=-1)
        """,
        """
        Tiles must have a decreasing rank
        Tiles must not be empty
        Tile shape must only have positive sizes
        Tiling must have at least one tile
        Duplicate partitioning dimensions
        All dimensions must be negative
        ValueError: Dimension out of range
        The product of warp dims does not equal the number of warps
        The product of lane dims does not equal the warp size
        """,
        "tiling-malformed tiled-dims thread-count",
    ),
    topic(
        "not-canonical",
        "a valid tiled layout is not spelt as JAX wants",
        "jax",
        """JAX compares layouts by spelling, so it refuses tiles that start with 1 or cut nothing, and dimensions of
        extent 1. The layout means the same without them. layoutalg takes either spelling, and gives JAX the canonical
        one.""",
        """
        layout = la.Tiled(((64, 8), (16, 8), (8, 8), (1, 2)), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1)
        assert layout == la.named("WGMMA")
        accepted = layout.canonical()  # la.to_jax(layout) does this too
        """,
        """
        TiledLayout({}) is not canonical
        TMEMLayout({}) is not canonical
        """,
    ),
    topic(
        "tiling-shape",
        "the array is not a whole number of the layout's tiles",
        "usage",
        """Every thread holds the same number of registers, so a layout covers whole tiles: 64 x 8 for WGMMA, 128 x 8
        for TCGEN05, and 128 vectors for a strided layout. Take the next shape that fits and use a slice of it, or a
        layout that replicates.""",
        copy('GmemTile((40, 12), "f32")', fragment(dtype="f32", shape="(64, 16)") + "[:40, :12]"),
        """
        Tiling {} does not apply to shape
        is not a valid result of applying tiling
        is not a multiple of 64x8
        must have a number of elements that is a multiple of 128
        ValueError: (WGStridedFragLayout(shape=
        Invalid register array shape
        Register array shape does not match the tiled layout
        """,
        "tiling-shape strided-size",
    ),
    topic(
        "unreduced",
        "an array is still only partly reduced",
        "usage",
        """After a reduction with local_only=True, several threads each hold a part of every result. Storing or
        converting one of them would drop the others. Finish the reduction first.""",
        """
        partial = la.named("WGMMA").reduce(1, shape=(64, 8), partial="add")
        finished = partial.reduce((), shape=(64,))
        plan = la.plan(la.Copy(la.Fragment((64,), "f32", finished), la.GmemTile((64,), "f32")))
        """,
        """
        to_layout not supported on partially reduced FragmentedArray
        Cannot store unreduced FragmentedArray
        Cannot load into a layout with unreduced dims
        Cannot splat a non-neutral value into a layout with unreduced dims
        TMEMLayout does not support unreduced layouts
        unreduced_operation is set but layout has no unreduced dimensions
        layout has unreduced dimensions but unreduced_operation is None
        """,
        "unreduced-layout",
    ),
    topic(
        "fragment-slice",
        "a slice of an array in registers cuts through the layout's tiles",
        "both",
        """JAX slices by picking whole registers, so it needs a tiled layout and whole tiles. Any static slice can be
        copied, by the threads that hold it. Registers cannot be addressed at run time, so a dynamic slice must go
        through memory.""",
        copy(fragment(dtype="f32") + "[10:50, 3:9]", 'GmemTile((40, 6), "f32")'),
        """
        Only arrays with tiled layouts can be sliced
        Only slicing with static indices allowed
        Integer indexing not implemented
        Only tile aligned slicing supported
        Base indices of array slices must be aligned to the beginning of a tile
        The slice shape must be a multiple of the tile shape
        """,
        "bad-slice tile-indexed",
    ),
    topic(
        "vector-access",
        "the layout's vectors are not contiguous, aligned bytes in this memory",
        "jax",
        """JAX moves each vector of the layout with one access, so it must be whole bytes, contiguous and aligned in
        memory, and inside one unit of the swizzle. The width of an access need not be the layout's: layoutalg picks
        the widest that is legal, or a transposing ldmatrix or stmatrix.""",
        copy(fragment(), operand(64, 64) + ".T"),
        """
        Vector length should be a multiple of byte size
        Vector length (1) must be a multiple of bytes
        The contiguous dimension of the reference must be a multiple of the layout's vector size
        Non-contiguous dimension of the reference must have strides that are multiples
        The reference must have a contiguous dimension when vec_size > 1
        Tiled strides must be a multiple of the vector length
        Vectorized dimension should not require further tiling
        Swizzled transfers require transfer_bytes
        Failed to prove that vector transfers don't cross swizzle tile boundaries
        transfer_bytes=32 > 16 not implemented
        Only TiledLayouts support swizzling
        Only swizzled transfers supported
        Tiling too complicated
        Failed to infer a possible set of layouts: no SMEM <-> registers transfer
        Multiple vector dimensions not supported
        element_bits=256 > 128 not implemented
        """,
    ),
    topic(
        "bank-conflicts",
        "JAX found no way to make this transfer without bank conflicts or wasted sectors",
        "jax",
        """With optimized=True, the default, JAX refuses a transfer that it cannot make efficient. Such a transfer is
        slower, not wrong: pass optimized=False, or change the tiling or the swizzle. layoutalg plans it either way,
        and counts the conflicts.""",
        copy(fragment(), 'SmemTile((64, 64), "bf16")')
        + f"\nswizzled = la.plan(la.Copy(src, la.{operand(64, 64)}))"
        + "\nassert swizzled.bank_conflicts == 0",
        """
        Failed to synthesize a transfer pattern that avoids bank conflicts
        Only optimized transfers to SMEM supported
        Failed to infer a possible set of layouts: no optimized SMEM <-> registers transfer
        GMEM transfer with {} is inefficient
        GMEM transfer width (2 bytes/thread) is smaller than 4 bytes
        GMEM transfer does not access a whole number of complete
        GMEM transfer stride is not aligned to 32B sector size
        """,
    ),
    topic(
        "tiled-reference",
        "the reference's shape is not the tiled shape of the array",
        "usage",
        """A memref does not know its tiling, so JAX reads it from the shape: an (M, N) array in tiles of (m, n) is a
        reference of shape (M/m, N/n, m, n). Give tiling_rank when only some axes are tiled. A layoutalg tile has the
        logical shape, and its tiling.""",
        copy(operand(64, 64), fragment()),
        """
        Tiled reference must have even rank
        Tiled reference must have an even rank
        Tiled reference must have at least two dimensions
        Tiling rank for reference of shape
        The reference has untiled shape of {} while the register array has shape
        SMEM reference must have a rank larger by 2
        Expected SMEM reference to have shape
        Source and destination must have the same number of elements
        Source and destination must have the same element type
        """,
        "tile-layout",
    ),
    topic(
        "tiled-copy",
        "JAX's copy between global and shared memory does not take this tiling",
        "jax",
        """copy_tiled gives each of the four warps whole tiles of 8 rows by the swizzle's width. A copy through
        registers needs neither that tiling nor a multiple of four tiles.""",
        copy('GmemTile((24, 64), "bf16")', operand(24, 64)),
        """
        Number of tiles is not a multiple of 4
        For swizzle=128, expected SMEM tiling to be
        Element types with bitwidth so large aren't supported
        Unsupported copy: {}memref
        """,
    ),
    topic(
        "atomic-replicated",
        "an atomic store has a layout that repeats elements, or has 16-bit vectors of odd length",
        "jax",
        """If several threads hold an element, each would apply it, and a sum would be too large; one of them has to
        be chosen. JAX also emits 16-bit atomics only in pairs. layoutalg applies each logical element once, and
        regroups elements where pairs are needed.""",
        copy(fragment("WGMMA_ROW", shape="(64,)"), 'GmemTile((64,), "bf16")', 'reduce="add"'),
        """
        Atomic stores not supported for layouts with replicated dims
        f16/bf16 atomic stores require even vector length
        Only 32-, 64- and 128-bit stores are supported
        """,
    ),
    topic(
        "atomic-type",
        "there is no atomic store for this type and operation",
        "both",
        """The hardware has only add for f32 and f64. f16 and bf16 also have min and max, in global memory. Integers
        of 32 and 64 bits have add, min, max, and, or and xor. Nothing narrower has any. JAX lacks the 64-bit
        types.""",
        copy(fragment(dtype="u64", shape="(64, 8)"), 'GmemTile((64, 8), "u64")', 'reduce="max"'),
        """
        f32 only supports add atomics
        f16/bf16 only supports add, min, max atomics
        f16/bf16 SMEM/multimem atomics only support add
        Unsupported element type for atomic stores
        """,
    ),
    topic(
        "shared-capacity",
        "the kernel needs more shared memory than a CTA has",
        "hardware",
        """A CTA on a B200 has 232,448 bytes of shared memory for all its buffers and barriers. Use smaller tiles or
        fewer stages. If scratch for a conversion is what overflows, give the conversion a budget, and it takes
        several rounds.""",
        f"src = la.{fragment(shape='(128, 64)')}\ndst = la.{fragment('TMEM_NATIVE', shape='(128, 64)')}\n"
        "plan = la.plan(la.Copy(src, dst), scratch_bytes=4096)",
        "Mosaic GPU kernel exceeds available shared memory",
    ),
)
