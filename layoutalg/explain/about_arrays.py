"""Mosaic GPU's messages about computing with arrays in registers, and about inferring their layouts."""

from layoutalg.explain.model import copy, fragment, operand, to_layout, topic

_ROWS = """
        matrix = la.named("WGMMA")
        rows = la.Fragment((64,), "f32", matrix.reduce(1, shape=(64, 64)))  # one value for each row
        plan = la.plan(la.Copy(la.Fragment((64,), "f32", la.named("WGMMA_COL")), rows))
        # In a Mosaic GPU kernel: layoutalg_mosaic.to_layout(x, rows.layout, scratch)
        """

TOPICS = (
    topic(
        "layout-inference",
        "no choice of layouts satisfies every operation of the kernel",
        "jax",
        """The message does not say which operation is at fault. The usual causes are: (1) a TMEM reference is sliced
        along its rows, which JAX has not built (jax-tmem-row-slice); (2) a value is needed in two layouts, by casts
        or by the operations that use it, and JAX cannot convert between them (jax-convert); (3) a shape is not whole
        tiles of the layout that it needs (jax-tiling-shape); (4) a slice of shared memory or TMEM cuts a tile, or has
        a run-time start that lacks pl.multiple_of; (5) a shared buffer's tiling and swizzle do not suit a load, a
        store or an MMA (jax-bank-conflicts, jax-mma-tiling). Remove casts and slices one at a time to find which.""",
        """
        tile = la.TmemTile((128, 64), "f32")
        x = la.Fragment((64, 64), "f32", la.named("WGMMA"))
        row_slice = la.plan(la.Copy(tile[64:128], x))
        conversion = la.plan(la.Copy(x, la.Fragment((64, 64), "f32", la.Strided(4))))
        """,
        "Failed to infer a possible set of layouts",
    ),
    topic(
        "index-divisibility",
        "a run-time index is not known to start on a tile",
        "usage",
        """A slice of a tiled buffer starts on a whole tile, and JAX cannot see that this index does. If it always
        does, say so with pl.multiple_of(index, tile size). layoutalg asks for the same promise.""",
        'rows = la.DynamicSlice("row", 64, multiple_of=8, max_start=64)\n'
        + copy(operand(128, 64) + "[rows]", fragment()),
        "Failed to infer a possible set of layouts. You need to prove the divisibility",
        "dynamic-slice-range",
    ),
    topic(
        "layout-mismatch",
        "arrays that are combined have different layouts or shapes",
        "usage",
        """Pointwise operations, assignments to slices and concatenation work register by register, so each thread
        must hold the same elements of every operand. Nothing is converted or broadcast for you, but for a splat whose
        shape broadcasts. Give the operands one shape, one type and one layout first.""",
        to_layout(fragment("WGMMA_8BIT"), fragment()),
        """
        Incompatible FragmentedArray
        Cannot broadcast shape {} to layout
        Slice has shape {}, but assigned array has shape
        Array has layout {}, but assigned array has layout
        Array has dtype {}, but assigned array has dtype
        All arrays must have the same layout, got
        Failed to infer a possible set of layouts: expected register layouts
        """,
    ),
    topic(
        "concatenate",
        "JAX cannot concatenate these arrays in registers",
        "both",
        """The arrays must agree in rank, type and sign, and in every axis but the one that is joined. JAX only joins
        their lists of registers, so they need one tiled layout, or strided layouts of one vector size joined along
        axis 0. Convert splats and other layouts first, or store each array to its part of one buffer.""",
        """
        part = la.Fragment((64, 32), "f32", la.Strided(4))
        joined = la.SmemTile((64, 64), "f32")
        plans = [la.plan(la.Copy(part, joined[:, start : start + 32])) for start in (0, 32)]
        """,
        """
        All arrays must have the same {} at index
        All arrays must have matching shapes along non-concatenated
        Concatenating arrays with strided layout
        Concatenating arrays with splat layout
        Expected WGStridedFragLayout, got
        All WGStridedFragLayout arrays must have the same vec_size
        """,
    ),
    topic(
        "broadcast-layout",
        "the array's layout is not the one that this broadcast needs",
        "jax",
        """JAX broadcasts without moving data, so each thread must already hold what it will repeat. The source's
        layout has to be the result's with the new axes reduced away, as WGMMA_ROW is for WGMMA, and the result's tiles
        must span all its axes. Strided layouts only gain leading axes. Convert the source first.""",
        _ROWS,
        """
        Source and destination layouts aren't compatible for a broadcast
        Unsupported broadcast for WGStridedFragLayout
        Tiling rank different than broadcast result rank
        """,
    ),
    topic(
        "broadcast-shape",
        "the axes of a broadcast do not fit its shapes",
        "usage",
        """source_dimensions gives each axis of the source its place in the result, in rising order, and the axis
        keeps its size unless that is 1. broadcast_minor turns a vector into a matrix whose width is a multiple of 8.
        An iota counts along an axis that the shape has.""",
        _ROWS,
        """
        Broadcast minor is only supported for
        The broadcast dimension must be a multiple of
        The number of source dimensions
        source_dimensions={} must be within the range
        source_dimensions={} must be strictly increasing
        in source shape and {} in shape after broadcast
        `dimension` must be smaller than the rank of the array
        """,
    ),
    topic(
        "reshape",
        "JAX cannot reshape this array in registers",
        "both",
        """Either the two shapes have different numbers of elements, or the layout is tiled and the reshape changes its
        tiles. JAX moves no data, so of the tiled axes only the first may change, and it must stay whole tiles. A
        strided layout follows row-major order and takes any reshape: convert to it first.""",
        to_layout(fragment(), 'Fragment((64, 64), "bf16", la.Strided(8))'),
        "Can't reshape (64, 64) to",
    ),
    topic(
        "reduce-scratch",
        "a reduction across warps lacks suitable scratch",
        "usage",
        """Shuffles stay inside a warp, so an axis that is spread over warps is reduced through shared memory. Pass
        scratch: a contiguous, one-dimensional buffer of the array's type, large enough. In Pallas, raise
        reduction_scratch_bytes in CompilerParams. A layout that keeps the axis in one warp needs none, as TMEM_NATIVE
        does for each row.""",
        to_layout(fragment(shape="(128, 64)"), fragment("TMEM_NATIVE", shape="(128, 64)")),
        """
        scratch must be provided when cross-warp reduction
        Expected rank 1 for scratch
        Expected element type {} for scratch, got
        Required reduction scratch size
        Expected scratch to be contiguous
        """,
    ),
    topic(
        "reduce-layout",
        "JAX has not built this reduction for this layout",
        "jax",
        """A strided array is reduced only along all its axes, and a splat only by an operation that is given by name.
        Across warps, JAX refuses vectors whose exchange would use the banks badly, such as those over 16 bytes. Only a
        tiled array takes a target_layout, and a scalar cannot stay partly reduced. Convert to a tiled layout with
        short vectors first.""",
        to_layout('Fragment((64, 64), "bf16", la.Strided(8))', fragment()),
        """
        Warpgroup strided layout only support reductions
        Splat reductions only supported when
        Unoptimized configuration for cross-warp reduction
        A target layout can only be specified when reducing
        Partial reductions to a scalar
        """,
    ),
    topic(
        "partial-reduction",
        "a step does not go with the reduction that is pending",
        "usage",
        """A partly reduced layout records its operation, so one must be named, and every later step must use the
        same. In between, only what distributes over it keeps the result right, as a product does over a sum. The
        target layout is the fully reduced one, with some warp or lane dimensions marked Unreduced.""",
        """
        partial = la.named("WGMMA").reduce(1, shape=(64, 8), partial="add")
        finished = partial.reduce((), shape=(64,))
        """,
        """
        op must be specified for local-only reductions
        Cannot partially reduce layout with op
        Pointwise operations on partially reduced
        reduce on an unreduced FragmentedArray requires
        target_layout must match
        """,
        "unreduced-layout",
    ),
    topic(
        "layout-rank",
        "a layout is used with an axis or a shape that it does not have",
        "usage",
        """A tiling covers the last axes of an array, and its methods count from 0 among those alone. Some of JAX's
        operations need it to cover every axis, and WGMMA's covers two. A strided layout is made for one shape, so make
        a new one for another.""",
        """
        rows = la.named("WGMMA").reduce(1, shape=(64, 64))
        small, large = (la.Strided(4).bind(shape) for shape in ((8, 64), (64, 64)))
        """,
        """
        Invalid dimension 2 for tiling
        Dimension 2 is out of range for {}Tiling
        Dimension 2 not found in tiling
        Tiling has different rank than array
        Shape {} is not 2D
        Shape {} is not compatible with WGStridedFragLayout
        """,
        "tiling-shape",
    ),
    topic(
        "narrow-vector",
        "after the cast, a vector of the layout would not be whole bytes",
        "jax",
        """JAX keeps each vector in a register of its own, of whole bytes. So a cast to a 4-bit type needs vectors of
        an even length. Convert to a layout with longer vectors, then cast.""",
        to_layout('Fragment((1024,), "f32", la.Strided(1))', 'Fragment((1024,), "f32", la.Strided(8))'),
        "Register bitwidth in target type must be divisible",
    ),
    topic(
        "matrix-access",
        "ldmatrix or stmatrix does not fit this layout and memory",
        "both",
        """These move 8 rows of 16 bytes in shared memory, and each row belongs to four consecutive lanes. Only 16-bit
        elements transpose, and from Blackwell on 8-bit ones; stmatrix needs Hopper. JAX normally catches this error
        and uses plain accesses, so if another error follows it, that is the one to mend.""",
        copy(operand(64, 64), fragment()),
        """
        TxMatrix not supported on pre-Hopper
        Transposed 8-bit loads and stores are not supported
        Cannot use txmatrix for this layout
        Unsupported layout for 8-bit txmatrix
        Unsupported element bits for txmatrix
        txmatrix requires a trivial transfer plan
        """,
    ),
    topic(
        "cluster-store",
        "store_tiled_async cannot send this array to another CTA",
        "both",
        """st.async writes 32-bit words or wider to the shared memory of a CTA in the cluster, and its reductions are
        for integers only. The barrier counts the bytes, so JAX refuses a layout that repeats elements. Convert to a
        tiled layout without Replicated, whose vectors are whole words. layoutalg plans that conversion, but not the
        store.""",
        "layout = la.Tiled(((128,), (32,), (1,)), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)\n"
        + to_layout(fragment("WGMMA_ROW", "f32", "(128,)"), 'Fragment((128,), "f32", layout)'),
        """
        Multimem refs are not supported in store_tiled_async
        Replicated dimensions are not supported
        Unsupported register bitwidth
        not supported for async atomics
        """,
    ),
)
