"""Mosaic GPU's messages about tensor memory: slices, shapes, allocation, loads, stores and copies."""

from layoutalg.explain.model import copy, operand, topic

TOPICS = (
    topic(
        "tmem-row-slice",
        "a TMEM reference was sliced along its rows",
        "both",
        """Rows are TMEM lanes, and each warp reaches only its own quarter of them. That does not forbid row slices:
        loads and stores of tile[64:128] or tile[10:] work, done by the warps that own the rows, and leave the other
        rows as they were. JAX has just not built them. The hardware's limit is that 64 rows of a 128-row tile are not
        an M=64 accumulator, since M=64 takes 16 lanes of each quarter; give that MMA a 64-row tile of its own.""",
        """
        tile = la.TmemTile((128, 64), "f32")
        x = la.Fragment((128, 64), "f32", la.named("TCGEN05"))
        load = la.plan(la.Copy(tile[64:128, :], x[64:128, :]))
        store = la.plan(la.Copy(x[10:, :], tile[10:, :]))
        accumulator = la.TmemTile((64, 64), "f32")  # for M=64, instead of tile[64:128]
        """,
        "TMEM cannot be sliced along rows",
        "mma-accumulator-layout",
    ),
    topic(
        "tmem-indexed",
        "a TMEM reference was indexed with an integer",
        "jax",
        """An integer index drops an axis, and a TMEM reference is always a matrix. The row or column itself can be
        reached: keep the axis, with tile[3:4] in place of tile[3]. layoutalg has the same rule, and offers that fix.
        JAX will still refuse tile[3:4], because it slices no rows.""",
        copy('TmemTile((128, 64), "f32")[3:4]', 'GmemTile((1, 64), "f32")'),
        "TMEM can only be sliced, not indexed",
        "tile-indexed",
    ),
    topic(
        "tmem-column-slice",
        "a slice of TMEM columns does not start on a tile of the layout",
        "jax",
        """JAX moves the base address and keeps the layout, which works only for whole tiles of a layout that is one
        tile high. Its 64-row layouts have a single tile as wide as the buffer, so no part of them qualifies. Loads
        and stores can start at any column. A start known only at run time needs a known multiple and a bound.""",
        """
        tile = la.TmemTile((64, 128), "f32")
        x = la.Fragment((64, 64), "f32", la.named("WGMMA"))
        plan = la.plan(la.Copy(tile[:, 64:128], x))
        moving = la.plan(la.Copy(tile[:, la.DynamicSlice("j", 64, multiple_of=32, max_start=64)], x))
        """,
        """
        Cannot slice TMEM with multiple tiles along rows
        Slicing along columns is not supported when the column index is not known to be a multiple
        Column index ({}) must be divisible by tile shape column dimension
        """,
        "dynamic-slice-range",
    ),
    topic(
        "tmem-shape",
        "JAX has no TMEM layout for this shape",
        "jax",
        """TMEM has 128 lanes, and any array can be spread over lanes and columns. JAX infers a layout only for
        matrices of 64 or 128 rows, and wants whole tiles of it. layoutalg pads fewer rows, and puts further blocks of
        rows in further columns. Only an MMA's operands need particular shapes. In Pallas, the shape may also be that
        of a row slice, which JAX has not built.""",
        copy('TmemTile((256, 24), "f32")', 'Fragment((256, 24), "f32", la.named("TCGEN05"))'),
        """
        TMEM can only represent 2D shapes
        TMEM allocations must be 2D
        is not divisible into tiles of shape
        TMEM references must have either 128 or 64 rows
        TMEM refs must have at least 32 rows
        Columns must be a multiple of 16, got
        Minor dimension of shape must be divisible by packing
        Loading multiple row tiles
        Cannot assign TMEM layout
        Cannot cast to TMEM layout
        """,
        "tmem-geometry",
    ),
    topic(
        "tmem-packing",
        "the number of elements in a TMEM cell does not suit the type",
        "both",
        """A cell has 32 bits, so packing times the element's width cannot be more. An A operand must be fully packed,
        and an accumulator never is. tcgen05.ld and tcgen05.st pack and unpack only 16-bit halves, so other partly
        filled cells need byte permutations in registers, which JAX does not emit and layoutalg does.""",
        copy('Fragment((128, 32), "s8", la.named("TMEM_NATIVE", vec_size=4))', 'TmemTile((128, 32), "s8", packing=2)'),
        """
        For 16-bit types, the vector length must be 1 or 2
        Packing must be <= 8 and a power of 2
        Packing must be a power of 2
        Unsupported packing:
        Only 4 packing supported for bitwidth 8, but got TMEM packing of
        supported for element type {}, but got TMEM packing of
        dtypes narrower than 32-bit require either the packed argument or an explicit TMEM layout
        """,
        "tmem-geometry mma-operand-packing",
    ),
    topic(
        "tmem-transfer",
        "JAX has no load or store between this TMEM layout and this register layout",
        "jax",
        """JAX knows five pairs of layouts, compared by spelling. The hardware has five shapes of tcgen05.ld and
        tcgen05.st, and shuffles or shared memory can bridge the rest. The one real limit is that a warp reaches only
        its own 32 lanes, so elements that another warp must hold pass through shared memory. Inside a Mosaic GPU
        kernel, layoutalg_mosaic.load and store do this on JAX's own objects. If the error came from copying sparse
        metadata, the TMEM buffer just lacks sparse_meta_layout().""",
        copy('TmemTile((128, 32), "bf16", packing=2)', 'Fragment((128, 32), "bf16", la.named("WGMMA"))'),
        """
        Loads from TMEM layout {} to register layout {} are not supported
        Storing from register layout {} to TMEM layout {} is not supported
        but TMEM stores expect a TiledLayout
        TMEM layout {} is not supported
        TMEM transpose not allowed
        TMEM reshape not allowed
        Unimplemented transforms for TMEM refs
        transforms are not supported for TMEM
        Unsupported transforms for ACC
        """,
    ),
    topic(
        "tmem-mismatch",
        "the two sides of a TMEM store or copy differ in shape or type",
        "usage",
        """Stores and copies move bits: they neither convert nor broadcast. Convert the value first, and slice the
        larger side to the smaller one's shape.""",
        copy('Fragment((128, 32), "f32", la.named("TCGEN05"))', 'TmemTile((128, 64), "f32")[:, :32]'),
        """
        Stored array has shape {}, but TMEM has shape
        Stored array has dtype {}, but TMEM has dtype
        TMEM stores expect a FragmentedArray
        Incompatible dtypes: SMEM has {}, TMEM has
        Expected SMEM element type ({}) to equal the TMEM element type
        Expected SMEM reference shape {} to equal the TMEM reference shape
        """,
    ),
    topic(
        "tmem-instruction",
        "no single tcgen05.ld or tcgen05.st has this shape and count",
        "hardware",
        """One instruction has one of five shapes, repeats it a power of two times, and moves at most 128 registers of
        each thread. Any other width takes several instructions.""",
        copy('TmemTile((128, 200), "f32")', 'Fragment((128, 200), "f32", la.named("TMEM_NATIVE"))'),
        """
        num must be a power of 2 and <= 128
        TMEM translation too big
        shape='16x16b' is unsupported
        """,
    ),
    topic(
        "tmem-load-reduce",
        "a TMEM load cannot reduce these values",
        "both",
        """tcgen05.ld.red gives the minimum or maximum of each thread's columns, for f32, u32 and s32, and sm_100 does
        not have it at all. It needs a layout in which a row stays in one thread, or in two. JAX takes only
        TMEM_NATIVE_LAYOUT. For another type or operation, load first and reduce in registers.""",
        """
        tile = la.TmemTile((128, 64), "f32")
        layout = la.named("TMEM_NATIVE")
        x = la.Fragment((128, 64), "f32", layout)
        rows = la.Fragment((128,), "f32", layout.reduce(1, shape=(128, 64)))
        plan = la.plan(la.ReduceLoad(tile, x, rows, reduce="max"), target="sm_103a")
        """,
        """
        Unsupported reduction for i32. Only min and max are supported
        Unsupported reduction for f32. Only min, max, absmin, and absmax are supported
        Unsupported dtype for reduction
        Unsupported load reduce operation
        Fused load-reduce is not supported for this layout
        """,
    ),
    topic(
        "tmem-capacity",
        "the TMEM allocation is not a legal number of columns",
        "both",
        """A CTA has 512 columns, and an allocation is 32, 64, 128, 256 or 512 of them. JAX rounds each buffer up on
        its own, so buffers of 384, 4, 4 and 4 columns ask for 608. Packed into one allocation they take 512. Buffers
        that are not live together can also share columns.""",
        """
        from layoutalg.planning import allocate

        allocation = allocate({"accumulator": 384, "a_scale": 4, "b_scale": 4, "metadata": 4})
        assert allocation.columns == 512
        """,
        """
        ncols must be a power of 2 and within
        After rounding up, got 1024 columns, exceeding the limit of
        Total TMEM allocation exceeds memory limit
        Trying to allocate 576 TMEM columns
        """,
        "tmem-capacity",
    ),
    topic(
        "tmem-address",
        "the address of a TMEM allocation, or a barrier, is not what the instruction takes",
        "usage",
        """tcgen05.alloc writes one 32-bit address to shared memory, so it needs a single i32 there, and
        tcgen05.commit arrives on an mbarrier there. JAX also has to be told whether a 64-row buffer belongs to a pair
        of CTAs, as the layouts differ. A layoutalg Kernel allocates, commits, waits and frees by itself.""",
        """
        tile = la.TmemTile((128, 32), "f32", name="tile")
        x, y = (la.GmemTile((128, 32), "f32", name=name) for name in "xy")
        plan = la.plan(la.Kernel([la.Copy(x, tile), la.Copy(tile, y)]))
        """,
        """
        tmem_addr must be
        tmem_addr must contain a single element
        tmem_addr_ref must be
        tmem_addr_ref must contain a single element
        collective argument must be provided when TMEM layout is inferred
        barrier must be a Mosaic barrier or a SMEM pointer
        ctx must be provided for collective barriers
        """,
    ),
    topic(
        "tmem-asynchronous",
        "TMEM was read or written like ordinary memory",
        "hardware",
        """TMEM has no ordinary loads and stores. tcgen05.ld and tcgen05.st are asynchronous, and need a wait and
        fences before anything else uses the same cells. In Pallas, use plgpu.async_load_tmem and
        plgpu.async_store_tmem. A layoutalg Kernel places the waits and fences itself.""",
        """
        tile = la.TmemTile((128, 32), "f32", name="tile")
        x, y = (la.GmemTile((128, 32), "f32", name=name) for name in "xy")
        plan = la.plan(la.Kernel([la.Copy(x, tile), la.Copy(tile, y)]))
        """,
        """
        Loads from TMEM are asynchronous operations
        Stores to TMEM are asynchronous operations
        mosaic_gpu.vector_load{}#mosaic_gpu.tmem
        mosaic_gpu.vector_store{}#mosaic_gpu.tmem
        """,
    ),
    topic(
        "tmem-memory",
        "a TMEM load, store or copy was given a reference in another memory",
        "usage",
        """tcgen05.ld and tcgen05.st move data between TMEM and registers, and tcgen05.cp from shared memory to TMEM.
        Nothing goes straight from global memory to TMEM, or from TMEM to either memory. Check the order of the
        arguments, or pass through registers, as a layoutalg Copy does by itself.""",
        copy('GmemTile((128, 32), "f32")', 'TmemTile((128, 32), "f32")'),
        """
        to_tmem source must be an SMEM ref
        to_tmem target must be a TMEM ref
        Async load only supports TMEM refs
        Async store only supports TMEM refs
        """,
    ),
    topic(
        "tmem-copy",
        "tcgen05.cp cannot make this copy from shared memory, as JAX uses it",
        "both",
        """tcgen05.cp reads rows of 16 or 32 bytes through a descriptor, and writes them unchanged to all 128 lanes.
        So it cannot spread 16-bit elements over cells, transpose or fill only some rows, and the source must be rows
        that a descriptor can describe. JAX further wants one tiling and one TMEM layout. Whatever the instruction
        cannot do can go through registers.""",
        copy(operand(128, 64), 'TmemTile((128, 64), "bf16", packing=2)')
        + '\nunpacked = la.plan(la.Copy(src[:64], la.TmemTile((64, 64), "bf16"), via="registers"))',
        """
        tcgen05.cp only supports fully packed TMEM references
        TMEM reference must have 128 rows, but got
        Only standard TMEM layout is supported
        SMEM has shape {}, but expected {} for TMEM shape {} with swizzle=
        The SMEM tiles must be contiguous
        Unsupported swizzle, expected 16, 32, 64 or 128
        Unsupported transforms for SMEM ref
        Unimplemented transforms for SMEM ref
        """,
        "tmem-copy-lanes tmem-copy-columns smem-descriptor-layout",
    ),
)
