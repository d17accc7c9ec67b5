"""A user's code, for mypy alone. Each `type: ignore` is a mistake that must be found; an unused one is an error.

The `types` session checks it with --strict and none of the project's settings, as a user would.
"""

from typing import assert_type

import jax.experimental.mosaic.gpu as mgpu

import layoutalg as la
import layoutalg_mosaic as lam

a = la.Layout.from_cute("(4,8):(8,1)")
x = la.Fragment((128, 64), "f32", "WGMMA")
copy = la.Copy(x, la.SmemTile((128, 64), "f32"))
fix = la.check(copy).problems[0].fixes[0]


def wrong_names() -> None:
    print(la.Layuot)  # type: ignore[attr-defined]
    print(la.sparse.prun)  # type: ignore[attr-defined]
    print(lam.lod)  # type: ignore[attr-defined]
    print(la.plan(copy).count)  # type: ignore[attr-defined]
    print(a(1).real_part)  # type: ignore[union-attr]
    print(fix.op.source)  # type: ignore[union-attr]
    print(la.from_jax(mgpu.WGMMA_LAYOUT).warp_dim)  # type: ignore[union-attr]
    print(la.to_jax("WGMMA").warp_dim)  # type: ignore[union-attr]
    print(la.scales.scale_tile("smem", 128, 128).columns)  # type: ignore[attr-defined]


def wrong_keywords() -> None:
    la.plan(copy, targte="sm_100a")  # type: ignore[call-arg]
    la.SmemTile((8, 8), "f32", swizle=32)  # type: ignore[call-arg]
    la.sparse.metadata_tile("tmem", 128, 256, "bf16", ordre="jax")  # type: ignore[call-overload]
    la.get_backend("cuda").source(copy, scratch=0)  # type: ignore[call-arg]


def wrong_results() -> list[bytes]:
    return [
        a(1),  # type: ignore[list-item]
        fix.op,  # type: ignore[list-item]
        la.from_jax(mgpu.WGMMA_LAYOUT),  # type: ignore[list-item]
        la.to_jax("WGMMA"),  # type: ignore[list-item]
        la.simulate(copy),  # type: ignore[list-item]
        la.get_backend("cuda").source(copy),  # type: ignore[list-item]
    ]


def results_that_depend_on_a_value_need_no_narrowing() -> None:
    total = a(0)
    total += a(1, 2) * 2
    row, column = x.layout(5)
    print(range(total), row + column, x.layout(5)[0])
    la.check(la.Kernel([fix.op]))
    print(fix.op.src, fix.op.accumulate, fix.op.shape)
    tiled: la.Tiled = la.from_jax(mgpu.WGMMA_LAYOUT)
    theirs: mgpu.TiledLayout = la.to_jax(tiled)
    print(theirs, la.from_jax(mgpu.WGMMA_LAYOUT).bind((64, 8)), la.to_jax("WGMMA").base_tile_shape)
    assert_type(la.sparse.metadata_tile("tmem", m=128, k=256, a_dtype="bf16"), la.TmemTile)
    assert_type(la.scales.scale_tile(memory="gmem", rows=128, k=128), la.GmemTile)
