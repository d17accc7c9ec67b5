"""Mosaic GPU's messages about the shapes, types and operands of an MMA."""

from layoutalg.explain.model import mma, operand, topic

_PLAIN = mma()

TOPICS = (
    topic(
        "mma-no-swizzle",
        "an MMA operand is not swizzled",
        "jax",
        """A descriptor has an unswizzled mode, which reads blocks of 8 rows by 16 bytes. JAX does not emit it. The
        operand must be tiled into those blocks: a plain row-major matrix is not.""",
        mma(a='SmemTile((128, 64), "bf16", tiling=(8, 8))', b='SmemTile((128, 64), "bf16", tiling=(8, 8)).T'),
        "No swizzle is not supported",
        "smem-descriptor-layout",
    ),
    topic(
        "mma-shape-mismatch",
        "the shapes of the MMA's operands do not agree",
        "usage",
        """D is (M, N), A is (M, K) and B is (K, N). A sparse A is stored as (M, K/2). In JAX's collective MMA each
        CTA passes its own half of B, so the accumulator is twice as wide as that; in layoutalg the shapes are the
        pair's.""",
        _PLAIN,
        """
        MMA requires A and B to have the same contraction dimension
        Accumulator shape mismatch
        Accumulator and LHS have incompatible shapes
        Accumulator and RHS have incompatible shapes
        LHS and RHS have incompatible shapes
        """,
        "mma-shape-mismatch",
    ),
    topic(
        "mma-memory",
        "an MMA operand is in the wrong memory",
        "hardware",
        """The tensor core reads B from shared memory, and A from shared memory or TMEM. The accumulator, scales and
        metadata are in TMEM. Nothing comes from registers or global memory: copy it first.""",
        _PLAIN,
        """
        A must be a memref, got
        B must be a memref, got
        Accumulator must be a TMEM Ref
        LHS must be a TMEM/SMEM Ref
        RHS must be an SMEM Ref
        a_scale must be a TMEM Ref
        b_scale must be a TMEM Ref
        """,
        "mma-operand-memory",
    ),
    topic(
        "mma-m",
        "JAX does not take this M",
        "both",
        """One instruction has 64 or 128 rows in each CTA, or 32 in its weight-stationary form. A can be in TMEM with
        64 rows too, and more rows take several instructions; JAX has built neither. Pad any other M.""",
        mma('TmemTile((64, 128), "f32")', 'TmemTile((64, 64), "bf16", packing=2)'),
        """
        Only M=128 and M=64 are supported for MMA
        Only M=128 is supported for MMA with A in TMEM
        M must be a multiple of 16 and <= 256
        M must be a multiple of 64, got
        A address calculation for multiple M tiles
        D address calculation for multiple M tiles
        """,
        "mma-shape",
    ),
    topic(
        "mma-wide-n",
        "N is more than one instruction covers",
        "both",
        """One instruction covers at most N=256, and a wider accumulator takes several. JAX splits only N=512, and
        only on one CTA; N=384 works as well. The hardware's limit is TMEM itself, which has 512 columns.""",
        mma('TmemTile((128, 384), "f32")', b=operand(384, 64) + ".T"),
        """
        The only supported N > 256, is 512
        Only N <= 128 are supported for collective MMA
        Only N <= 512 are supported for MMA
        """,
        "mma-too-large tmem-capacity",
    ),
    topic(
        "mma-n-multiple",
        "N is not a multiple of what JAX wants",
        "both",
        """The hardware wants N in steps of 8 on one CTA and 16 on two. For integers it has 8, 16, 24, 32 and then
        steps of 16, or steps of 32 on two CTAs. JAX asks for more: at M=64 it issues two MMAs of N/2, to fill both
        halves of each quarter, so each half must be legal and at least a swizzle wide. Data-path layout F needs no
        such split.""",
        mma('TmemTile((64, 24), "f32")', operand(64, 64), operand(24, 64) + ".T"),
        """
        MMA, N must be a multiple of 8, got N=
        N must be a multiple of 256, got
        Swizzle=128 is too big for MMA with M=64
        The M or N MMA instruction size was chosen to be
        """,
        "mma-shape",
    ),
    topic(
        "mma-k-multiple",
        "K is not a multiple of what JAX wants",
        "both",
        """One instruction takes 32 bytes of each row of A: K=16 for 16-bit types, and twice that if sparse. Any
        multiple of that works. JAX wants whole rows of the wider swizzle, and four scales at a time. Use a narrower
        swizzle, or a slice.""",
        mma(a=operand(128, 64) + "[:, :48]", b=operand(128, 64) + "[:, :48].T"),
        """
        K must be a multiple of 64, got
        The K MMA instruction size was chosen to be
        k_group_size=16 must be larger than k_tiling=
        """,
        "mma-shape",
    ),
    topic(
        "mma-operand-types",
        "JAX does not take these operand types",
        "both",
        """The tensor core multiplies f16, bf16 or tf32 by the same type; any mix of e4m3, e5m2, e2m3, e3m2 and e2m1;
        and any mix of s8 and u8. JAX lacks most of the mixes and the 6-bit types, and treats u8 as signed. There is
        no f64, 16-bit integer or 4-bit integer MMA, and no mix across those groups: convert first.""",
        mma('TmemTile((128, 128), "s32")', operand(128, 128, "u8"), operand(128, 128, "s8") + ".T"),
        """
        MMA requires A and B to have the same element type
        Unsupported element type:
        Unsupported input dtype:
        Unsupported input element type:
        Mixed 4-bit types not supported
        """,
        "mma-dtype mma-mixed-types-unconfirmed",
    ),
    topic(
        "mma-accumulator-type",
        "the accumulator's type does not go with the operands'",
        "hardware",
        """bf16, tf32 and all block-scaled forms accumulate in f32. f16 and the unscaled narrow floats accumulate in
        f32 or f16, and integers in s32. Convert the result after loading it.""",
        _PLAIN,
        """
        MMA with element type {} only supports accumulators of type
        Block-scaled MMA with element type {} only supports f32 accumulators
        MMA with element type s8 only supports s32 accumulators
        Unsupported accumulator dtype
        """,
        "mma-accumulator-dtype",
    ),
    topic(
        "mma-tmem-layout",
        "the accumulator, or A, is not laid out in TMEM as the MMA needs",
        "hardware",
        """The shape of the MMA fixes which lane holds each row. The accumulator is never packed, so even f16 takes a
        cell for each element. A in TMEM is always fully packed along K. A 64-row tile is laid out differently on one
        CTA and in a pair.""",
        mma(
            'TmemTile((128, 128), "f16", packing=1)',
            'TmemTile((128, 64), "f16", packing=2)',
            operand(128, 64, "f16") + ".T",
        ),
        """
        Accumulator layout mismatch
        A layout mismatch: expected
        """,
        "mma-accumulator-layout mma-tmem-operand-layout",
    ),
    topic(
        "mma-tiling",
        "a shared-memory operand is not tiled as a descriptor reads it",
        "both",
        """A descriptor reads blocks of 8 rows, each row as long as the swizzle, with one stride between blocks.
        Inside a block the layout is fixed, so the tiling must be (8, swizzle in elements), or a stack of such blocks.
        JAX also wants a four-dimensional reference with one of two tilings; layoutalg takes any strides that a
        descriptor can express.""",
        mma(a=operand(128, 64, swizzle=64), b='SmemTile((128, 64), "bf16", swizzle=128).T'),
        """
        Expected a 4D memref
        Tiling should be (8, swizzle_elems)
        MMA tiles must be contiguous
        MMA layout with large tiles that is K-fastest
        MMA layout with large tiles that is MN-fastest
        Tiling does not fit swizzle
        Swizzle 128 requires the trailing dimension to be of size
        Unsupported transforms for LHS
        Unsupported transforms for RHS
        """,
        "smem-descriptor-layout",
    ),
    topic(
        "mma-two-swizzles",
        "A and B have different swizzles",
        "jax",
        """Each operand has a descriptor of its own, with its own swizzle. Pallas wants them equal; Mosaic GPU's own
        tcgen05.mma takes a_swizzle and b_swizzle separately.""",
        mma(a=operand(128, 64, swizzle=64)),
        "MMA rhs swizzle must match lhs swizzle",
    ),
    topic(
        "mma-barrier",
        "the barrier does not order the tensor core's work",
        "hardware",
        """An MMA is asynchronous, and waiting on an mbarrier is not enough to see its result: the waiting thread also
        needs tcgen05.fence::after_thread_sync. Pallas emits the fences only for plgpu.Barrier(orders_tensor_core=True),
        so pass that. A layoutalg Kernel commits, waits and fences by itself.""",
        f"""
        a, b = (la.{operand(128, 64, options=", name=name")} for name in "ab")
        x, y = (la.GmemTile((128, 64), "bf16", name=name) for name in "xy")
        d, out = la.TmemTile((128, 128), "f32", name="d"), la.GmemTile((128, 128), "f32", name="out")
        kernel = la.Kernel([la.Copy(x, a), la.Copy(y, b), la.Mma(d, a, b.T, accumulate=False), la.Copy(d, out)])
        assert la.check(kernel).ok
        """,
        "MMA barrier must have orders_tensor_core set to True",
    ),
    topic(
        "mma-descriptor-address",
        "an operand starts, or steps, where a descriptor cannot point",
        "hardware",
        """A descriptor stores its start address and both strides in units of 16 bytes, below 256 KiB. A slice of an
        operand must lie inside it, and start on a whole block of 8 rows.""",
        mma(a=operand(256, 64) + "[8:136]"),
        """
        Cannot encode value in an MMA descriptor
        MN offset 4 must be a multiple of tile size
        K offset 4 must be a multiple of 8 when MN is fastest
        bits) must be byte-aligned
        MMA slice cannot span more than 2 K swizzle tiles
        MN offset 4 out of bounds for
        K offset 4 out of bounds for
        """,
        "smem-descriptor-alignment smem-descriptor-start",
    ),
    topic(
        "mma-4-bit-major",
        "a 4-bit operand is not K-major",
        "hardware",
        """The packed 4-bit kinds cannot transpose. Store A as (M, K) and B as (N, K), with K contiguous, and pass the
        transposed view of B.""",
        mma(
            a=operand(128, 256, "e2m1"),
            b=operand(128, 256, "e2m1") + ".T",
            a_scale='scales.scale_tile("tmem", rows=128, k=256)',
            b_scale='scales.scale_tile("tmem", rows=128, k=256)',
        ),
        "4-bit block scaled MMA only supports K-fastest operands",
        "mma-major",
    ),
    topic(
        "mma-pair",
        "the kernel is not set up for a pair of CTAs",
        "hardware",
        """A collective MMA runs on two CTAs whose ranks in the cluster differ in the lowest bit, and they allocate
        and free TMEM together. A kernel may use only one cta_group throughout. JAX also wants the pair to be one axis
        of the cluster, and in Pallas each TMEM buffer to be declared with collective=True.""",
        mma(
            'TmemTile((256, 128), "f32", cta_split=0)',
            operand(256, 64, options=", cta_split=0"),
            operand(128, 64, options=", cta_split=0") + ".T",
            "cta_group=2",
        ),
        """
        Collective arrivals require the minormost cluster dimension to have size 2
        Collective arrivals only support (2, 1, 1)-shaped clusters
        Ref must be collective if collective_axis is set
        Can't mix collective and non-collective TMEM allocations
        Collective TMEM allocations are only supported for clusters with an even number of blocks
        """,
        "mma-cta-split",
    ),
)
