"""The operations of the conformance suite. Each case is one kernel, which does its operations one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from layoutalg.algebra.layout import Digit, Layout
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.ir.index import Variable
from layoutalg.ir.operations import Copy, Mma, Operation, ReduceLoad
from layoutalg.ir.reduction import Reduction
from layoutalg.ir.row_bounds import RowBounds
from layoutalg.scales import scale_tile
from layoutalg.sparse import metadata_tile
from layoutalg.tiles import DynamicSlice, Fragment, GmemTile, SmemTile, Splat, Strided, TmemTile

Parts = Iterator[tuple[str, Operation]]


class Case(NamedTuple):
    """`parts` gives the operations, each with a name.

    With `disguised`, the plan's indices are rewritten. With `tests_source`, the backend's other calls are tried too.
    `needs` is the field of `Capabilities` with which a backend asks for the case.
    """

    parts: Callable[[], Parts]
    scratch_bytes: int | None = None
    disguised: bool = False
    tests_source: bool = False
    needs: str | None = None


def _held(width: int, slots: list[Digit], lanes: list[Digit], warp: int) -> Layout:
    """A matrix in registers, by strides in its row-major index."""
    return Layout(
        {"slot": slots, "lane": lanes, "warp": [(4, warp)]}, outputs=("d0", "d1"), radices=(width,)
    )


def _vectors() -> Parts:
    for size in (1, 2, 4, 8, 16):
        held = Fragment((128 * size,), "u8", Strided(size))
        yield f"bytes{size}", Copy(held, GmemTile(held.shape, "u8"))


def _predicates() -> Parts:
    yield "box", Copy(GmemTile((9, 11), "u32")[1:8, 2:9], GmemTile((12, 7), "u32")[3:10])
    yield "rows", Copy(Fragment((64, 8), "f32", "WGMMA")[10:37], GmemTile((27, 8), "f32"))
    yield "merge", Copy(GmemTile((27, 5), "u16"), Fragment((64, 8), "u16", "WGMMA")[10:37, 2:7])


def _constants() -> Parts:
    yield (
        "constant",
        Copy(Fragment((4, 128), "f32", Splat(), value=-2.5), GmemTile((4, 128), "f32")),
    )
    yield "broadcast", Copy(Fragment((64, 8), "u16", Splat()), Fragment((64, 8), "u16", "WGMMA"))


def _lookup_tables() -> Parts:
    """Both sides are scrambled, since the threads could follow one side by a formula."""
    source, target = (
        GmemTile((7, 5, 11), "u32", layout=Layout.from_cute(text))
        for text in ("Sw<2,2,3> o (7,5,11):(5,1,35)", "Sw<2,1,4> o (7,5,11):(1,77,7)")
    )
    yield "irregular", Copy(source, target)


def _shared_memory() -> Parts:
    for size in (1, 2, 4, 8, 16):
        spaced = SmemTile((128, size), "u8", strides=(3 * size, 1))
        yield f"bytes{size}", Copy(GmemTile(spaced.shape, "u8"), spaced)
    yield "pinned", Copy(GmemTile((24, 20), "f32").T, SmemTile((20, 24), "f32", byte_offset=20004))


def _shuffles() -> Parts:
    yield "bytes", _conversion((64, 16), "u8", "WGMMA", "WGMMA_8BIT")
    yield "halves", _conversion((64, 16), "f16", "WGMMA", "WGMMA_8BIT")
    yield "words", _conversion((64, 8), "f32", "WGMMA", "WGMMA_TRANSPOSED")
    yield "transposed", _conversion((64, 8), "f16", "WGMMA", "WGMMA_TRANSPOSED")
    yield (
        "blocks",
        _conversion((64, 8), "f16", "WGMMA", _held(8, [(2, 8), (2, 64)], [(4, 16), (8, 1)], 128)),
    )


def _conversion(shape: tuple[int, int], dtype: str, source: Any, target: Any) -> Copy:
    return Copy(Fragment(shape, dtype, source), Fragment(shape, dtype, target))


def _scratch() -> Parts:
    yield "rows", _conversion((128, 16), "f32", "WGMMA", "TMEM_NATIVE")
    yield "again", _conversion((128, 16), "bf16", Strided(4), "TCGEN05")


def _sub_byte_types() -> Parts:
    yield "nibbles", _conversion((64, 32), "u4", "WGMMA_UPCAST_4X", "WGMMA")
    yield "crumbs", Copy(GmemTile((16, 12), "u2").T, GmemTile((12, 16), "u2"))
    yield "shared_bytes", Copy(Fragment((128,), "s4", Strided(1)), SmemTile((128,), "s4"))
    yield "six_bits", Copy(GmemTile((8, 32), "e3m2"), SmemTile((8, 32), "e3m2"))


def _index_arithmetic() -> Parts:
    yield "nibbles", _conversion((64, 16), "u4", "WGMMA_8BIT", "WGMMA")
    yield "words", _conversion((64, 8), "f32", "WGMMA", "WGMMA_TRANSPOSED")
    yield "shared", Copy(GmemTile((9, 11), "u32")[1:8], SmemTile((7, 11), "u32"))


def _dynamic_slices() -> Parts:
    rows, columns = DynamicSlice("row", 16, 8, 48), DynamicSlice("column", 16, 4, 12)
    yield "memory", Copy(GmemTile((64, 16), "f32")[rows], SmemTile((16, 32), "f32")[:, columns])


def _row_bounds() -> Parts:
    rows, held = RowBounds("lo", "hi"), Fragment((64, 8), "f16", "WGMMA")
    yield "load", Copy(GmemTile(held.shape, "f16"), held, rows=rows)
    yield "store", Copy(held, SmemTile(held.shape, "f16"), rows=rows)


def _matrices() -> Parts:
    for count in (3, 4):  # three matrices a warp are an .x2 and an .x1
        slots = [(2, 1), (count, 8)]
        held = Fragment(
            (32, 8 * count), "f16", _held(8 * count, slots, [(4, 2), (8, 8 * count)], 64 * count)
        )
        plain, transposed = (
            SmemTile(held.shape, "f16", (8, 8)),
            SmemTile(held.shape[::-1], "f16", (8, 8)).T,
        )
        for name, shared in (("plain", plain), ("transposed", transposed)):
            yield f"store_{name}{count}", Copy(held, shared)
            yield f"load_{name}{count}", Copy(shared, held)


def _byte_matrices() -> Parts:
    for columns in (8, 16, 32):
        yield (
            f"store{columns}",
            Copy(Fragment((64, columns), "u8", "WGMMA"), SmemTile((columns, 64), "u8").T),
        )
    for columns in (16, 32):
        yield (
            f"load{columns}",
            Copy(SmemTile((columns, 64), "u8").T, Fragment((64, columns), "u8", "WGMMA_8BIT")),
        )


def _reductions_into(make: Callable[..., Any], forms: str) -> Parts:
    for reduce, dtype, vector in map(str.split, forms.split(",")):
        held = Fragment((128 * int(vector),), dtype, Strided(int(vector)))
        yield f"{reduce}_{dtype}x{vector}", Copy(held, make(held.shape, dtype), reduce=reduce)


_SCALAR_REDUCTIONS = "add u32 1, min s32 1, max u32 1, and u32 1, or s32 1, xor u64 1, add s64 1, max s64 1, add f64 1"
_VECTOR_REDUCTIONS = (
    "add f32 1, add f32 2, add f32 4, add f16 2, add bf16 4, add f16 8, min f16 2, max bf16 8"
)


def _global_reductions() -> Parts:
    yield from _reductions_into(
        GmemTile, f"{_SCALAR_REDUCTIONS}, {_VECTOR_REDUCTIONS}, add f16 1, add bf16 1"
    )


def _shared_reductions() -> Parts:
    yield from _reductions_into(SmemTile, f"{_SCALAR_REDUCTIONS}, add f32 1, add f16 1, add bf16 2")


def _multimem() -> Parts:
    def everywhere(shape: tuple[int, ...], dtype: str) -> GmemTile:
        return GmemTile(shape, dtype, multimem=True)

    for words in (1, 2, 4):
        held = Fragment((128 * words,), "u32", Strided(words))
        yield f"words{words}", Copy(held, everywhere(held.shape, "u32"))
    yield (
        "splat",
        Copy(
            Fragment((5, 24), "bf16", Splat(), value=3), everywhere((5, 24), "bf16"), reduce="add"
        ),
    )
    yield from _reductions_into(everywhere, f"{_SCALAR_REDUCTIONS}, {_VECTOR_REDUCTIONS}")


def _tmem(dtype: str) -> Parts:
    """Each shape's own registers. A register takes two cells of 16-bit elements, with `.pack::16b`."""
    cells = 32 // DTYPES[dtype].bits
    row = 16 * cells
    shapes = {
        "16x64b": ([(8, 2 * cells)], [(2, 8 * row), (2, cells), (8, row)]),
        "16x128b": ([(2, 8 * row), (4, 4 * cells)], [(4, cells), (8, row)]),
        "16x256b": ([(2, cells), (2, 8 * row), (2, 8 * cells)], [(4, 2 * cells), (8, row)]),
        "16x32bx2": ([(8, cells)], [(16, row), (2, 8 * cells)]),
    }
    pairs = {"32x32b": (TmemTile((128, 8), dtype), Fragment((128, 8), dtype, "TMEM_NATIVE"))}
    for number, (name, (slots, lanes)) in enumerate(shapes.items()):
        held = Fragment((64, row), dtype, _held(row, [(cells, 1), *slots], lanes, 16 * row))
        pairs[name] = TmemTile(held.shape, dtype, lane_offset=16 * (number % 2)), held
    for name, (tile, held) in pairs.items():
        yield f"load_{name}", Copy(tile, held)
        yield f"store_{name}", Copy(held, tile)


def _tmem_slices() -> Parts:
    tile, held = TmemTile((128, 16), "f32"), Fragment((128, 16), "f32", "TMEM_NATIVE")
    yield "warps", Copy(tile[64:], held[64:])
    yield "ragged", Copy(held[10:75, 3:8], tile[10:75, 3:8])
    yield "moving", Copy(tile[:, DynamicSlice("column", 8, 4, 8)], held[:, :8])


def _row_reductions() -> Parts:
    for reduce, dtype, shape in (
        ("max", "f32", (128, 6)),
        ("min", "s32", (64, 8)),
        ("max", "u32", (64, 12)),
    ):
        layout, rows = (
            ("TMEM_NATIVE", "TCGEN05_ROW") if shape[0] == 128 else (Strided(2), "WGMMA_ROW")
        )
        tiles = (
            TmemTile(shape, dtype),
            Fragment(shape, dtype, layout),
            Fragment(shape[:1], dtype, rows),
        )
        yield f"{reduce}_{dtype}", ReduceLoad(*tiles, reduce)
        if dtype == "f32":
            yield "absmax_f32", ReduceLoad(*tiles, reduce, absolute=True, propagate_nan=True)


def _reductions() -> Parts:
    """Rows are reduced by shuffles, columns through scratch too, and everything by `redux`."""
    for reduce, dtype in (
        ("add", "f32"),
        ("max", "f64"),
        ("add", "bf16"),
        ("min", "f16"),
        ("add", "s64"),
        ("add", "u8"),
        ("max", "s16"),
        ("xor", "u32"),
    ):
        rows = Fragment((64,), dtype, "WGMMA_ROW")
        yield f"{reduce}_{dtype}", Reduction(Fragment((64, 8), dtype, "WGMMA"), rows, 1, reduce)
    columns = Fragment((24,), "f32", "WGMMA_COL")
    yield "columns", Reduction(Fragment((64, 24), "f32", "WGMMA"), columns, 0, "min")
    for reduce, dtype in (("add", "s32"), ("max", "f32"), ("or", "u32")):
        held = Fragment((128,), dtype, Strided(1))[5:]
        yield f"all_{dtype}", Reduction(held, Fragment((1,), dtype, Splat()), 0, reduce)


def _operand(rows: int, k: int, dtype: str, width: int = 16, **options: Any) -> SmemTile:
    """A K-major matrix whose blocks are `width` bytes long."""
    bits = 8 if options.get("padded") else DTYPES[dtype].register_bits
    return SmemTile((rows, k), dtype, (8, width * 8 // bits), width, **options)


def _tmem_copies() -> Parts:
    yield "128x256b", Copy(_operand(128, 16, "f16", 32), TmemTile((128, 16), "f16", 2))
    yield (
        "128x128b",
        Copy(metadata_tile("smem", 128, 128, "bf16"), metadata_tile("tmem", 128, 128, "bf16")),
    )
    yield "twice", Copy(_operand(64, 4, "f32"), TmemTile((64, 4), "f32", layout="B_OPERAND"))
    yield (
        "folded",
        Copy(scale_tile("smem", 256, 128, folded=True), scale_tile("tmem", 256, 128, folded=True)),
    )
    yield "scales", Copy(scale_tile("smem", 128, 128), scale_tile("tmem", 128, 128))
    yield "four_bits", Copy(_operand(128, 16, "e2m1", padded=True), TmemTile((128, 16), "e2m1", 4))
    yield "six_bits", Copy(_operand(128, 16, "e2m3"), TmemTile((128, 16), "e2m3", 4))
    quarters = Layout({"d0": [(4, 32 << 16)], "d1": [(8, 1)]})
    yield (
        "4x256b",
        Copy(SmemTile((8, 8), "f32", (8, 4))[:4], TmemTile((4, 8), "f32", layout=quarters)),
    )


def _dense_mmas() -> Parts:
    d = TmemTile((128, 16), "f32")
    yield (
        "f16",
        Mma(d, _operand(128, 32, "bf16", 64), _operand(16, 32, "bf16", 64).T, accumulate=False),
    )
    yield "tf32", Mma(d, TmemTile((128, 8), "tf32"), _operand(16, 8, "tf32", 32).T, negate_a=True)
    yield (
        "f8f6f4",
        Mma(TmemTile((64, 8), "f32"), _operand(64, 32, "e4m3"), _operand(8, 32, "e5m2").T),
    )
    yield (
        "n_major",
        Mma(TmemTile((64, 64), "f16"), _operand(64, 16, "f16"), _operand(16, 64, "f16", 128)),
    )
    yield (
        "i8",
        Mma(
            TmemTile((64, 8), "s32"), _operand(64, 32, "u8"), _operand(8, 32, "s8").T, saturate=True
        ),
    )


def _sparse_mmas() -> Parts:
    d = TmemTile((128, 16), "f32")
    yield (
        "f16",
        Mma(
            d,
            _operand(128, 32, "f16"),
            _operand(16, 64, "f16").T,
            metadata=_metadata(128, 64, "f16"),
        ),
    )
    a, b = TmemTile((128, 32), "e4m3", 4), _operand(16, 64, "e4m3")
    yield "f8f6f4", Mma(d, a, b.T, metadata=_metadata(128, 64, "e4m3"))


def _metadata(m: int, k: int, dtype: str, **options: Any) -> Any:
    return metadata_tile("tmem", m, k, dtype, **options)


def _scaled(
    dtype: str, k: int, block: int, scale: str, sparse: bool = False, pair: bool = False
) -> Mma:
    m, split = (256, 0) if pair else (128, None)
    return Mma(
        TmemTile((m, 16), "f32", cta_split=split),
        _operand(m, k // 2 if sparse else k, dtype, cta_split=split),
        _operand(16, k, dtype, cta_split=split).T,
        accumulate=False,
        metadata=_metadata(m, k, dtype, cta_split=split) if sparse else None,
        a_scale=scale_tile("tmem", m, k, block, scale, cta_split=split),
        b_scale=scale_tile("tmem", 16, k, block, scale),
        cta_group=2 if pair else 1,
    )


def _scaled_mmas() -> Parts:
    yield "mxfp8", _scaled("e4m3", 64, 32, "ue8m0")
    yield "mxfp4", _scaled("e2m1", 64, 32, "ue8m0")
    yield "nvfp4", _scaled("e2m1", 64, 16, "ue4m3")
    yield "sparse_nvfp4", _scaled("e2m1", 128, 32, "ue4m3", sparse=True)


def _cta_pair() -> Parts:
    a, b = _operand(256, 16, "bf16", 32, cta_split=0), _operand(32, 16, "bf16", 32, cta_split=0)
    yield (
        "dense",
        Mma(TmemTile((256, 32), "f32", cta_split=0), a, b.T, accumulate=False, cta_group=2),
    )
    yield "copy", Copy(a, TmemTile(a.shape, "bf16", 2, cta_split=0))
    yield "sparse_nvfp4", _scaled("e2m1", 128, 32, "ue4m3", sparse=True, pair=True)


def _run_time_accumulate() -> Parts:
    for name in ("replaces", "adds"):
        a, b = _operand(128, 32, "bf16", 64), _operand(16, 32, "bf16", 64)
        yield name, Mma(TmemTile((128, 16), "f32"), a, b.T, accumulate=Variable(name))


def _both_ways(name: str, window: GmemTile, shared: SmemTile) -> Parts:
    yield f"{name}_load", Copy(window, shared, via="tma")
    yield f"{name}_store", Copy(shared, window, via="tma")


def _tma() -> Parts:
    for dtype, swizzle in (("u8", 32), ("bf16", 64), ("f32", 128)):
        shared = _operand(16, 64, dtype, swizzle)
        yield from _both_ways(f"swizzle{swizzle}", GmemTile((24, 128), dtype)[8:, 64:], shared)
    yield from _both_ways("bulk", GmemTile((96,), "u32")[16:80], SmemTile((64,), "u32"))
    moving = GmemTile((40, 64), "f16")[
        DynamicSlice("row", 8, 1, 27), DynamicSlice("column", 32, 8, 24)
    ]
    yield from _both_ways("moving", moving, SmemTile((8, 32), "f16"))
    yield from _both_ways(
        "ragged", GmemTile((13, 24), "u32").extended((16, 32))[8:], SmemTile((8, 32), "u32")
    )
    yield from _both_ways(
        "rank5",
        GmemTile((3, 3, 3, 3, 8), "u32")[1:, 1:, 1:, 1:, 4:],
        SmemTile((2, 2, 2, 2, 4), "u32"),
    )


def _tma_reductions() -> Parts:
    for reduce, dtype in (
        ("add", "f32"),
        ("add", "bf16"),
        ("max", "f16"),
        ("min", "s32"),
        ("xor", "u32"),
    ):
        shared = SmemTile((4, 16), dtype)
        yield f"{reduce}_{dtype}", Copy(shared, GmemTile((4, 32), dtype)[:, 16:], reduce, "tma")
        yield f"{reduce}_{dtype}_bulk", Copy(shared, GmemTile(shared.shape, dtype), reduce, "tma")


def _tma_pair() -> Parts:
    window, halves = GmemTile((32, 128), "f16")[:, 64:], _operand(32, 64, "f16", 128, cta_split=0)
    yield "multicast", Copy(window, _operand(32, 64, "f16", 128), via="tma", multicast=True)
    yield (
        "multicast_bulk",
        Copy(GmemTile((128,), "u32"), SmemTile((128,), "u32"), via="tma", multicast=True),
    )
    yield from _both_ways("split", window, halves)
    yield "leader", Copy(window, halves, via="tma", leader=True)


def _tma_padded() -> Parts:
    for dtype in ("e2m1", "e3m2"):
        shared = SmemTile((8, 128), dtype, (8, 128), 128, padded=True)
        yield dtype, Copy(GmemTile((8, 256), dtype, alignment=32)[:, 128:], shared, via="tma")


# From the plainest instructions to the tensor core, which is the order in which to build a backend.
CASES = {
    "vectors": Case(_vectors, tests_source=True),
    "constants": Case(_constants),
    "predicates": Case(_predicates),
    "lookup-tables": Case(_lookup_tables),
    "shared-memory": Case(_shared_memory),
    "dynamic-slices": Case(_dynamic_slices),
    "row-bounds": Case(_row_bounds),
    "shuffles": Case(_shuffles, scratch_bytes=0),
    "matrices": Case(_matrices),
    "byte-matrices": Case(_byte_matrices),
    "scratch": Case(_scratch),
    "sub-byte-types": Case(_sub_byte_types),
    "index-arithmetic": Case(_index_arithmetic, scratch_bytes=0, disguised=True),
    "global-reductions": Case(_global_reductions),
    "shared-reductions": Case(_shared_reductions),
    "multimem": Case(_multimem),
    "tmem": Case(lambda: _tmem("f32")),
    "tmem-packed": Case(lambda: _tmem("f16")),
    "tmem-slices": Case(_tmem_slices),
    "row-reductions": Case(_row_reductions),
    "tmem-copies": Case(_tmem_copies),
    "dense-mmas": Case(_dense_mmas),
    "sparse-mmas": Case(_sparse_mmas),
    "scaled-mmas": Case(_scaled_mmas),
    "cta-pair": Case(_cta_pair),
    "run-time-accumulate": Case(_run_time_accumulate, needs="run_time_accumulate"),
    "reductions": Case(_reductions, needs="reductions"),
    "tma": Case(_tma, tests_source=True, needs="tma"),
    "tma-reductions": Case(_tma_reductions, needs="tma"),
    "tma-pair": Case(_tma_pair, needs="tma"),
    "tma-padded": Case(_tma_padded, needs="all_tensor_maps"),
}
