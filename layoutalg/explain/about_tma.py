"""Mosaic GPU's messages about asynchronous copies between global and shared memory: strides, boxes and clusters."""

from layoutalg.explain.model import copy, operand, tma, topic

_MATRIX = 'GmemTile((128, 64), "bf16")'
_TILE = operand(128, 64)

TOPICS = (
    topic(
        "tma-stride",
        "a stride of the global array is not a multiple of 16 bytes",
        "hardware",
        """A tensor map stores each stride in units of 16 bytes, however small the slice that is copied. Either
        (1) a row of the whole array is not a multiple of 16 bytes, which is 8 elements of 16 bits: pad its last axis;
        (2) a row of a tile is not: widen the tiling; or (3) a transpose or an integer index has taken the contiguous
        axis from last place (jax-tma-transpose). A copy through registers takes any stride.""",
        tma('GmemTile((128, 255), "bf16", strides=(256, 1))[:, :64]', _TILE)
        + '\nunpadded = la.plan(la.Copy(la.GmemTile((128, 255), "bf16")[:, :64], dst, via="registers"))',
        "all GMEM strides except the last one to be a multiple of",
        "tma-stride",
    ),
    topic(
        "tma-strided-reference",
        "a reference of an asynchronous copy is not contiguous",
        "jax",
        """The reference was probably sliced or transposed before the copy. In JAX, pass the whole global array with
        gmem_slice, and slice the shared buffer only along its first axis. A tensor map has strides of its own, and a
        shared view with gaps takes one box for each dense part, so layoutalg copies both if their rows are
        contiguous.""",
        tma('GmemTile((128, 256), "bf16")[:, 64:128]', operand(128, 128) + "[:, :64]"),
        """
        Async copies assume the GMEM reference is contiguous
        async_copy assumes the GMEM reference is contiguous
        needs the SMEM reference to be contiguous
        """,
        "tma-stride tma-box-row",
    ),
    topic(
        "tma-transpose",
        "the innermost axis of the copy is not the contiguous one",
        "hardware",
        """TMA moves rows that are contiguous on both sides. It can reorder the outer axes, but not the last. Either a
        transpose moved the last axis, or an integer index removed it. Copy the array as it is stored and use a
        transposed view of the shared tile, which an MMA takes for most types, or go through registers.""",
        tma(_MATRIX, _TILE) + "\ntransposed = dst.T",
        "TMA requires the stride of the last dimension",
        "tma-box-row",
    ),
    topic(
        "tma-row",
        "a row of the box is not a multiple of 16 bytes",
        "hardware",
        """TMA moves each row of a box in pieces of 16 bytes. The row is the last axis of the slice, or of the tile if
        there is a tiling. Widen it, or copy through registers.""",
        tma(_MATRIX + "[:, :16]", 'SmemTile((128, 16), "bf16")')
        + '\nnarrow = la.plan(la.Copy(src[:, :12], dst[:, :12], via="registers"))',
        "number of bits copied along the last dimension to be divisible",
        "tma-box-row",
    ),
    topic(
        "tma-swizzle",
        "a row of the box is not as wide as the swizzle",
        "both",
        """A swizzled box cannot have rows wider than its swizzle, and the manual does not say how narrower ones are
        laid out. Tile a wider slice, with TileTransform((8, swizzle in elements)), or in Pallas TilingTransform. For
        a narrower one, take a narrower swizzle. layoutalg derives the boxes from the shared tile.""",
        tma('GmemTile((128, 256), "bf16")', operand(128, 256)),
        "require the last dimension of the slice to be exactly",
        "tma-box-row",
    ),
    topic(
        "tma-box",
        "the box has more than 256 elements along an axis, or more than five axes",
        "both",
        """One TMA instruction has at most five dimensions, of at most 256 elements each, and every tiled axis counts
        twice. JAX refuses what does not fit: add a tiling to shorten a long axis, or make several copies. layoutalg
        factors long axes, merges contiguous ones, and issues several boxes for the rest.""",
        tma('GmemTile((512, 64), "bf16")', 'SmemTile((512, 64), "bf16", swizzle=128)'),
        """
        Async copies only support copying <=256 elements along each dimension
        Async copies only support striding up to 5 dimensions
        """,
    ),
    topic(
        "tma-tiling",
        "the global array, or its slice, is not a whole number of tiles",
        "both",
        """JAX makes each tiled axis two dimensions of the map, and TMA clips each dimension on its own, so it cannot
        stop in the middle of a tile. Round the slice up to whole tiles, even past the array's edge. If the array
        itself ends inside a tile, pad it or use a smaller tile. layoutalg's extended() takes any edge: a load fills
        what lies outside with zeros, and a store drops it.""",
        tma('GmemTile((100, 64), "bf16").extended((128, 64))', _TILE),
        """
        When no rounding mode is specified, dimension
        Expected GMEM slice shape {} suffix to be a multiple of tiling
        """,
        "tma-edge",
    ),
    topic(
        "tma-mismatch",
        "the two sides of an asynchronous copy differ in shape or type",
        "usage",
        """The copy moves bits, and neither converts nor broadcasts. In JAX the shared reference has the slice's shape
        after its transforms, without the axes that were indexed by integers: (M, N) in tiles of (m, n) is
        (M/m, N/n, m, n). A partitioned load halves one axis. A layoutalg tile has the logical shape.""",
        tma(_MATRIX, _TILE),
        """
        Expected the SMEM reference to have the same shape as the transformed slice
        Expected same element type, got
        """,
    ),
    topic(
        "tma-transform",
        "a transform of the global reference is malformed",
        "usage",
        """A TransposeTransform names each axis once. A transform that drops or merges leading axes needs them to have
        extent 1 in the slice, and merging needs a static offset. Rounding is None, UP or DOWN, and MemRefTransform is
        only a base class. layoutalg needs no transforms: it derives the map from the two layouts.""",
        tma('GmemTile((4, 128, 64), "bf16")', 'SmemTile((4, 128, 64), "bf16", swizzle=128)'),
        """
        All elements of `permutation` must be unique
        Expected leading indices to be squeezed
        Expected dimension {} to have size 1 in shape
        Unknown rounding mode:
        """,
    ),
    topic(
        "tma-sub-byte",
        "a copy of 2- or 4-bit elements does not fall on whole bytes",
        "both",
        """Packed elements are moved as bytes, so the last axis must be contiguous, and its start, its length and
        every other stride must be whole bytes. TMA then wants multiples of 16 bytes. JAX has to see this of a start
        that is known only at run time: compute it as a product, or in Pallas mark it with pl.multiple_of.""",
        'start = la.DynamicSlice("k", 256, multiple_of=256, max_start=768)\n'
        + tma('GmemTile((128, 1024), "e2m1")[:, start]', operand(128, 256, "e2m1")),
        """
        Sub-byte async copies
        unexpected for SubBytePackingTransform
        `bitwidth` must be 2 or 4, got
        """,
        "tma-alignment tma-stride",
    ),
    topic(
        "tma-dtype",
        "JAX has no tensor map for this element type",
        "jax",
        """A plain copy only moves bits, so an unsigned type of the same width serves for any element, such as f64.
        In JAX, bitcast the array to such integers first; layoutalg does so by itself. 6-bit elements can only be
        loaded, into padded rows.""",
        tma('GmemTile((128, 16), "f64")', 'SmemTile((128, 16), "f64", swizzle=128)'),
        """
        unsupported TMA dtype
        Unsupported integer bitwidth:
        """,
    ),
    topic(
        "tma-reduction",
        "TMA has no reduction for this operation and type",
        "both",
        """With a tensor map, TMA adds f16, bf16, f32 and integers of 32 and 64 bits. It has min and max for those
        but f32, bitwise operations for those integers, and inc and dec for 32-bit ones. Mosaic GPU spells the integer
        min and max with their sign: smin, umin, smax, umax. cp.async reduces nothing.""",
        tma('SmemTile((128, 32), "s32", swizzle=128)', 'GmemTile((128, 32), "s32")', 'reduce="max"'),
        """
        Reduction op {} not supported by the TMA implementation
        Only the TMA implementation supports reductions
        """,
    ),
    topic(
        "tma-direction",
        "the copy's memories, or its way of waiting, do not go together",
        "both",
        """async_copy goes from global to shared memory or back. A TMA load completes on an mbarrier, so it needs
        barrier=. A store has none: it joins a group, which a warp or a warpgroup waits for with await_async_copy.
        Between two global or two shared buffers, go through registers. A layoutalg Kernel plans the waits.""",
        f"""
        x, y = (la.GmemTile((128, 64), "bf16", name=name) for name in "xy")
        tile = la.{operand(128, 64, options=', name="tile"')}
        plan = la.plan(la.Kernel([la.Copy(x, tile, via="tma"), la.Copy(tile, y, via="tma")]))
        """,
        """
        Barriers are required for TMA
        Barriers are unsupported for SMEM -> GMEM copies
        Only SMEM <-> GMEM copies supported
        Unsupported scope: {}ThreadSubset
        """,
    ),
    topic(
        "tma-collective",
        "the copy cannot be shared among the CTAs of the cluster",
        "both",
        """Only TMA loads can be multicast, and only a pair of CTAs can count its bytes at the leader's barrier. JAX
        needs the collective axis for that, of size 2. It also gives each CTA an equal part to load, so the
        partitioned axis, or else the leading ones, must divide by the number of CTAs. For a pair, layoutalg lets one
        CTA load a tile that cannot be halved.""",
        tma('GmemTile((7, 64), "bf16")', 'SmemTile((7, 64), "bf16")', "multicast=True"),
        """
        Only the TMA implementation supports collective copies
        Only GMEM -> SMEM copies can be collective
        Only collective loads can be
        Leader-tracked loads only supported along
        Partitioned loads only supported for clusters of size
        must divide the slice shape along the partitioned dimension
        None of the leading dimensions in the transformed slice shape
        """,
    ),
    topic(
        "tma-kernel-argument",
        "the global reference cannot be traced to an argument of the kernel",
        "jax",
        """Tensor maps and the addresses of peers are made on the host before the launch, so JAX must know which
        argument a reference is. It cannot if the reference was computed in the kernel, chosen at run time, or is not
        a memref. Pass the argument itself, and put run-time offsets in the slice.""",
        'rows = la.DynamicSlice("row", 128, multiple_of=128, max_start=896)\n'
        + tma('GmemTile((1024, 64), "bf16")[rows]', _TILE),
        """
        to be a GMEM kernel argument
        to have a memref type
        Can't find the kernel argument
        """,
    ),
    topic(
        "tma-peer",
        "JAX cannot make a tensor map for this peer device",
        "jax",
        """A map holds the peer's address, and is made on the host. So the peer's id must be an i32 that the host can
        compute too: a constant, or short arithmetic on the device's own id, and not a loaded value or a loop's
        variable. For other ids, JAX 0.12 makes a map for each peer, if it knows that there are at most 8. Otherwise,
        take ctx.to_remote(ref, peer) and copy through registers, which needs no map.""",
        copy(_TILE, _MATRIX, 'via="registers"'),
        """
        gmem_peer_id computation is too complicated
        Can't recompute a value that's a block argument
        Unrecognized op can't be recomputed on the host
        Failed to recompute the async_copy peer id
        Peer ids that can't be recomputed on the host
        Dynamic peer async_copy currently supports at most
        Expected peer id to be an i32
        peer index must be an i32
        """,
    ),
    topic(
        "remote-reference",
        "this value has no address on other devices",
        "usage",
        """to_remote takes a memref or a pointer in global memory, and to_remote_multicast only a memref. The barrier
        semaphore exists only if the kernel asks for it and runs on a mesh of several devices without NVSHMEM. It has
        no multicast address: signal each peer on its own.""",
        copy('Fragment((64, 64), "f32", la.named("WGMMA"))', 'GmemTile((64, 64), "f32", multimem=True)'),
        """
        Unsupported type for to_remote
        Multicast is not supported on barrier semaphores
        Barrier semaphores require collective metadata
        Barrier semaphores are not enabled
        """,
    ),
    topic(
        "tma-gather-indices",
        "the indices of a gather or scatter are not what JAX takes",
        "both",
        """One gather4 or scatter4 takes four row numbers of a matrix, as 32-bit registers of one thread. So JAX wants
        the indices first of two axes, as a one-dimensional array of unsigned integers of at most 32 bits, in
        TMA_INDICES_LAYOUT, or TMA_INDICES_4_LAYOUT where it has that. Cast them, and load them in that layout or
        convert them with layoutalg_mosaic.to_layout.""",
        """
        layout = la.Tiled(((16,), (4,)), warp_dims=(-2,), lane_dims=(la.Replicated(32),), vector_dim=-1)
        plan = la.plan(la.Copy(la.Fragment((128,), "u32", la.Strided(1)), la.Fragment((128,), "u32", layout)))
        """,
        """
        Gathers/scatters only supported along the first dimension
        Gather/scatter indices must be
        Unsupported gather indices layout
        """,
    ),
    topic(
        "tma-gather",
        "a gather or scatter has rows of the wrong width, or an option that it cannot take",
        "both",
        """One instruction moves four rows of at most 256 elements, and starts on a multiple of 128 bytes of shared
        memory. So a row is a multiple of 32 bytes, and a longer one needs a tiling. The manual has no reducing
        scatter. JAX has not built gathers with multicast, predicates, integer indices or prefetch. layoutalg plans no
        gathers, but a copy can start at a row that is known only at run time.""",
        'row = la.DynamicSlice("row", 1, multiple_of=1, max_start=1023)\n'
        + tma('GmemTile((1024, 64), "bf16")[row]', 'SmemTile((1, 64), "bf16")'),
        """
        Collective copies with gather/scatter unsupported
        Gather/scatter unsupported when using integer indexing
        Gather/scatter TMA can't
        Gather/scatter TMA would require breaking it up
        Gather/scatter prefetch not implemented
        Non-gather dims don't fit into the columns
        """,
    ),
    topic(
        "tma-im2col-range",
        "an im2col copy is outside what its tensor map can encode",
        "both",
        """The array has 1 to 3 spatial axes, between batch and channels. They share 16 bits for each corner, so for
        ranks 3, 4 and 5 the bounds are signed numbers of 16, 8 and 5 bits, and the filter's offsets unsigned ones.
        The bounds must leave a position for the window. Strides are 1 to 8, and a copy has at most 1024 pixels of 256
        channels. JAX takes no elements under a byte. layoutalg plans no im2col: with stride 1, each tap of the filter
        is an ordinary copy of a shifted window.""",
        tma('GmemTile((18, 18, 64), "bf16")[1:17, 2:18]', 'SmemTile((16, 16, 64), "bf16", swizzle=128)'),
        """
        im2col TMA does not support sub-byte types
        im2col TMA requires GMEM rank
        window_start_bounds along spatial dim
        window_strides along spatial dim
        dst_ref must have between 1 and
        filter_offsets must be in
        """,
    ),
    topic(
        "tma-im2col-arguments",
        "the arguments of an im2col copy do not fit the array",
        "usage",
        """It loads from global memory into a shared (pixels, channels) buffer. start_indices has an entry for every
        axis of the array. window_start_bounds, window_strides and filter_offsets have one for each spatial axis, which
        is two fewer. Starts and offsets are Python integers, or MLIR values of index type. layoutalg plans no im2col,
        only copies of shifted windows.""",
        tma('GmemTile((18, 18, 64), "bf16")[1:17, 2:18]', 'SmemTile((16, 16, 64), "bf16", swizzle=128)'),
        """
        async_copy_im2col requires
        (lo, hi) pairs in window_start_bounds
        Expected 2 window_strides, got
        Expected 4 start_indices, got
        Expected 2 filter_offsets, got
        Dynamic start_indices must have index type
        Dynamic filter_offsets must have index type
        Unsupported start index type
        Unsupported filter offset type
        """,
    ),
    topic(
        "cp-async",
        "the cp.async implementation cannot make this copy",
        "both",
        """With cp.async each thread loads 4, 8 or 16 bytes into shared memory. It cannot store, and has no map to
        clip, swizzle or gather for it. JAX deals the slice out evenly to all 128 threads, with no predicate, and wants
        it promised to be in bounds, and either contiguous and unswizzled, or a tiled matrix. JAX 0.10 also refuses a
        barrier and integer indices. Use TMA on sm_90 and later, or else registers.""",
        tma('GmemTile((24, 64), "bf16")', operand(24, 64))
        + '\nwithout_tma = la.plan(la.Copy(src, dst, via="registers"))',
        """
        CP_ASYNC implementation does not support
        CP_ASYNC implementation only supports
        CP_ASYNC needs to be performed by the whole warpgroup
        CP_ASYNC requires
        Gather/scatter unsupported for the CP_ASYNC
        Untiled CP_ASYNC copy expects
        Swizzle is not supported for untiled CP_ASYNC
        Barriers are unsupported for CP_ASYNC
        gmem_slice not supported for CP_ASYNC
        Only 2D copies implemented
        """,
    ),
)
