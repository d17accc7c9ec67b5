"""Conversions, loads, stores, copies and MMAs inside a Pallas kernel, under either lowering
semantics.

A layout is Pallas's, Mosaic GPU's or ours. Pallas infers layouts only after tracing, so an array's
own is given as `source`. A ref's tiling and swizzle come from its transforms. `scratch` is any
contiguous ref in shared memory. `copy`, `mma` and `commit` may be called in `warp_map`, where each
warp that calls issues its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import layoutalg as la
from layoutalg.backend import BAD_ARGUMENT
from layoutalg_mosaic import arrays, embedding, probes
from layoutalg_mosaic._jax import jax, mgpu, tcgen05
from layoutalg_mosaic._jax.pallas import (
    Barrier,
    FixedLayout,
    Ref,
    Scope,
    call,
    is_barrier,
    is_collective,
    is_ref,
    pl,
    plgpu,
)
from layoutalg_mosaic.auto import auto_layout
from layoutalg_mosaic.callers import WARP, WARPGROUP, calling_in_groups_of
from layoutalg_mosaic.origins import blaming, current_call
from layoutalg_mosaic.pallas_barriers import for_commit, order_accesses, require_barrier
from layoutalg_mosaic.pallas_indices import entries_of, traced_ends, with_ends
from layoutalg_mosaic.pallas_refs import Described, scratch_of, view_of
from layoutalg_mosaic.pallas_routes import Route
from layoutalg_mosaic.pallas_tma import TmaRoute
from layoutalg_mosaic.row_bounds import loaded_shape
from layoutalg_mosaic.views import View

__all__ = [
    "auto_layout",
    "commit",
    "concatenate",
    "copy",
    "layout_of",
    "load",
    "mma",
    "probe",
    "rearrange",
    "reduce",
    "store",
    "to_layout",
    "view",
]
_COPY_ROUTES = (TmaRoute(), Route())  # the first that takes a copy has it


@blaming()
def layout_of(layout: Any, shape: tuple[int, ...]) -> FixedLayout:
    """Any register layout as one that `plgpu.layout_cast` and `plgpu.load` take, for an array of
    `shape`.
    """
    return FixedLayout(embedding.jax_layout(layout, la.Fragment(shape, "u32", layout)))


@blaming()
def view(ref: Any, tile: la.Tile) -> Described:
    """The bytes of `ref`, laid out as `tile` says, for `load`, `store`, `copy` and `mma`.

    `ref` may have any shape, and any integer type. Choose a block with `.at[...]` first. The tile
    must lie in the same memory, and fit.
    """
    if not is_ref(ref):
        raise BAD_ARGUMENT.error(f"expected a Pallas ref, not {ref!r}")
    if not isinstance(tile, la.Tile) or isinstance(tile, la.Fragment):
        raise BAD_ARGUMENT.error(f"expected a GmemTile, an SmemTile or a TmemTile, not {tile!r}")
    if any(span.dynamic for span in tile.spans):
        raise BAD_ARGUMENT.error(f"{tile!r} has a start with no value; give pl.ds as an index")
    return Described(ref, tile)


@blaming()
def to_layout(x: Any, layout: Any, scratch: Any = None, *, source: Any) -> jax.Array:
    """`x`, which has the layout `source`, in `layout`."""
    return _new_array("to_layout", embedding.to_layout, [x], source, _shape_of(x), layout, scratch)


@blaming()
def reduce(
    x: Any,
    axes: Any,
    layout: Any,
    scratch: Any = None,
    *,
    source: Any,
    reduce: str = "add",
    keepdims: bool = False,
) -> jax.Array:
    """The `Reduction` over `axes` of `x`, which has the layout `source`, in `layout`."""
    shape = arrays.reduced_shape(_shape_of(x), axes, keepdims)
    emit = partial(arrays.reduce, axes=axes, reduce=reduce, keepdims=keepdims)
    return _new_array("reduce", emit, [x], source, shape, layout, scratch)


@blaming()
def rearrange(
    x: Any, take: Callable[[Any], Any], layout: Any, scratch: Any = None, *, source: Any
) -> jax.Array:
    """`take(x)` in `layout`, where `take` reshapes, broadcasts, transposes, slices or indexes."""
    shape = arrays.taken(la.Fragment(_shape_of(x), "u32", source), take).shape
    emit = partial(arrays.rearrange, take=take)
    return _new_array("rearrange", emit, [x], source, shape, layout, scratch)


@blaming()
def concatenate(
    xs: Sequence[Any], axis: int, layout: Any, scratch: Any = None, *, source: Any
) -> jax.Array:
    """The arrays `xs`, which all have the layout `source`, joined along `axis`, in `layout`."""
    shape = arrays.joined_shape([_shape_of(x) for x in xs], axis)

    def emit(*parts: Any, layout: Any, scratch: Any) -> Any:
        return arrays.concatenate(parts, axis, layout, scratch)

    return _new_array("concatenate", emit, xs, source, shape, layout, scratch)


def _new_array(
    name: str,
    emit: Callable[..., Any],
    xs: Sequence[Any],
    source: Any,
    shape: tuple[int, ...],
    layout: Any,
    scratch: Any,
) -> Any:
    """What `emit` makes of some arrays in the layout `source`: one of `shape`, in `layout`."""
    own, target = layout_of(source, xs[0].shape), layout_of(layout, shape)
    if any(layout_of(source, x.shape) != own for x in xs):
        raise BAD_ARGUMENT.error(f"{source!r} is another layout for each of these shapes")
    _require_refs(scratch=scratch)

    def body(scope: Scope, scratch: Ref | None, *lowered: Any) -> Any:
        _require_warpgroup(scope, name)
        order_accesses(scope, scratch is not None)
        return emit(*lowered, layout=target.layout, scratch=scratch_of(scratch))

    result = plgpu.ShapeDtypeStruct(shape, xs[0].dtype, target)
    operands = [scratch, *(_held_in(x, own) for x in xs)]
    return _call(body, operands, written=[scratch], layout=own, result=result)


@blaming()
def load(ref: Any, layout: Any, index: Any = None, scratch: Any = None) -> jax.Array:
    """`ref[index]` in `layout`, from any memory. Call `plgpu.wait_load_tmem` before overwriting
    TMEM that it read.

    `index` holds slices, `pl.ds` or `layoutalg_mosaic.dynamic_slice`. Where the rows are
    `slice(lo, hi)` with a bound that is known only at run time, or do not fill `layout`, the
    result has all the ref's rows, and the others are zero.
    """
    _require_refs("ref", ref=ref, scratch=scratch)
    entries = entries_of(index)
    shape = loaded_shape(tuple(ref.shape), entries, layout)
    target = layout_of(layout, shape)

    def body(scope: Scope, ref: Ref, scratch: Ref | None, *scalars: Any) -> Any:
        _require_warpgroup(scope, "load")
        order_accesses(scope, scratch is not None)
        return embedding.load(
            view_of(ref), target.layout, with_ends(entries, scalars), scratch_of(scratch)
        )

    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, target)
    return _call(body, [ref, scratch, *traced_ends(entries)], written=[scratch], result=result)


@blaming()
def store(
    x: Any,
    ref: Any,
    index: Any = None,
    scratch: Any = None,
    *,
    source: Any,
    reduce: str | None = None,
    exclusive: bool = False,
) -> None:
    """`ref[index] = x`, or the reduction of the two, for `x` in the layout `source` and a ref in
    any memory.

    If `x` has all the ref's rows it is `ref[index] = x[index]`, and the bounds of the rows may be
    known only at run time. For multimem, give a `plgpu.multicast_ref`. Call `plgpu.commit_tmem` or
    `plgpu.commit_smem` before an MMA. `exclusive` is as for `layoutalg_mosaic.store`.
    """
    own, entries = layout_of(source, _shape_of(x)), entries_of(index)
    _require_refs("ref", ref=ref, scratch=scratch)

    def body(scope: Scope, x: Any, ref: Ref, scratch: Ref | None, *scalars: Any) -> None:
        _require_warpgroup(scope, "store")
        is_linear = not isinstance(ref.source, tcgen05.TMEMRef)
        order_accesses(scope, is_linear or scratch is not None)
        embedding.store(
            x,
            view_of(ref),
            with_ends(entries, scalars),
            reduce,
            scratch_of(scratch),
            exclusive=exclusive,
        )
        order_accesses(scope, is_linear)

    _call(
        body,
        [_held_in(x, own), ref, scratch, *traced_ends(entries)],
        written=[ref, scratch],
        layout=own,
    )


@blaming()
def copy(
    src: Any,
    dst: Any,
    barrier: Any = None,
    via: str | None = None,
    reduce: str | None = None,
    *,
    scratch: Any = None,
    exclusive: bool = False,
) -> None:
    """`Copy` between two refs. JAX's refs of sparse metadata and of scales are taken as they are.

    Shared memory to TMEM is `tcgen05.cp`, which arrives at `barrier` once it has finished. With
    `via="tma"`, a load counts as one of the barrier's `num_arrivals`, and
    `plgpu.wait_smem_to_gmem` waits for a store.
    """
    _require_refs("src", "dst", src=src, dst=dst, scratch=scratch)
    require_barrier(barrier)
    cta_group = _cta_group_of(dst)

    def body(
        scope: Scope,
        src: Ref,
        dst: Ref,
        scratch: Ref | None,
        barrier: Barrier | None,
    ) -> None:
        route = next(each for each in _COPY_ROUTES if each.takes(src, dst, via))
        order_accesses(scope)
        embedding.copy(
            *route.views(src, dst, reduce),
            via=via,
            reduce=reduce,
            scratch=scratch_of(scratch),
            barrier=route.barrier(scope, barrier),
            cta_group=cta_group,
            exclusive=exclusive,
        )
        order_accesses(scope, route.needs_ordering(dst))

    _call(body, [src, dst, scratch, barrier], written=[dst, scratch, barrier])


@blaming()
def mma(
    d: Any,
    a: Any,
    b: Any,
    accumulate: Any = True,
    metadata: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    barrier: Any = None,
    **options: Any,
) -> None:
    """`d = a @ b`, plus `d` if `accumulate`, which may be traced. It arrives at `barrier` when
    done.

    float32 operands are read as tf32. If `d` is collective, each ref is this block's part of a
    pair's. `options` are those of `layoutalg_mosaic.mma`.
    """
    refs = {"d": d, "a": a, "b": b, "metadata": metadata, "a_scale": a_scale, "b_scale": b_scale}
    _require_refs("d", "a", "b", **refs)
    require_barrier(barrier)
    options.setdefault("cta_group", _cta_group_of(d))
    is_traced = isinstance(accumulate, jax.Array)
    if is_traced and (accumulate.shape or accumulate.dtype != bool):
        raise BAD_ARGUMENT.error(
            f"accumulate must be one boolean, such as step > 0, not {jax.typeof(accumulate)}"
        )

    def body(scope: Scope, flag: Any, barrier: Barrier | None, *lowered: Ref | None) -> None:
        by_role = zip(refs, lowered, strict=True)
        views = {role: _mma_view(role, ref) for role, ref in by_role if ref is not None}
        order_accesses(scope)
        if not is_traced:
            flag = accumulate
        embedding.mma(**views, accumulate=flag, barrier=for_commit(barrier), **options)

    traced_flag = accumulate if is_traced else None
    _call(body, [traced_flag, barrier, *refs.values()], written=[d, barrier])


@blaming()
def commit(barrier: Any, *, cta_group: int = 1) -> None:
    """Arrives at `barrier` once the MMAs and `tcgen05.cp`s that the same threads called for have
    finished.
    """
    require_barrier(barrier, is_optional=False)

    def body(scope: Scope, barrier: Barrier) -> None:
        embedding.commit(for_commit(barrier), cta_group=cta_group)

    _call(body, [barrier], written=[barrier])


def _mma_view(role: str, ref: Ref) -> View:
    if role in ("a", "b") and ref.dtype == "float32":
        return view_of(ref, dtype="tf32")
    return view_of(ref)


@blaming()
def probe(name: str, value: Any) -> None:
    """Under `simulated`, records an array, or a ref in shared memory or TMEM, as it is at this line.

    `run.probes[name]` then has a logical NumPy array for each block, warpgroup and visit. A probe
    waits for nothing and orders nothing. Outside `simulated` it emits nothing.
    """
    if not isinstance(name, str):
        raise BAD_ARGUMENT.error(f"a probe's name comes first, and is a string, not {name!r}")
    if not probes.is_probing():
        return
    if isinstance(value, Described) or is_ref(value):
        _call(lambda _, ref: probes.emit_view(name, view_of(ref)), [value], written=[])
        return
    if is_barrier(value) or not isinstance(value, jax.Array | int | float):
        raise BAD_ARGUMENT.error(f"a probe takes an array or a ref, not {value!r}")
    array = jax.numpy.asarray(value)
    is_scalar = not array.shape  # one thread would print it, so it travels as a splat
    text = probes.print_format(name, array.dtype, is_scalar)
    pl.debug_print(text, jax.numpy.broadcast_to(array, (WARPGROUP,)) if is_scalar else array)


def _call(
    body: Callable[..., Any],
    operands: Sequence[Any],
    written: Sequence[Any],
    layout: Any = None,
    result: Any = None,
) -> Any:
    """Has Pallas run `body` when it lowers the kernel, with problems blamed on the present caller."""
    origin = current_call()
    tiles = [each.tile if isinstance(each, Described) else None for each in operands]

    def lowered(scope: Scope, *values: Any) -> Any:
        with blaming(origin), calling_in_groups_of(WARP if scope.is_warp else WARPGROUP):
            return body(scope, *map(_described, values, tiles))

    return call(lowered, [*map(_plain, operands)], [*map(_plain, written)], layout, result)


def _plain(operand: Any) -> Any:
    return operand.ref if isinstance(operand, Described) else operand


def _described(lowered: Any, tile: la.Tile | None) -> Any:
    return lowered if tile is None else Described(lowered, tile)


def _cta_group_of(ref: Any) -> int:
    return 2 if is_collective(_plain(ref)) else 1


def _shape_of(x: Any) -> tuple[int, ...]:
    if not isinstance(x, jax.Array):
        raise BAD_ARGUMENT.error(f"expected an array inside a Pallas kernel, not {x!r}")
    return tuple(x.shape)


def _held_in(x: Any, layout: FixedLayout) -> Any:
    """Mosaic has no cast to a splat. An array that is not one is refused when the call is lowered."""
    if isinstance(layout.layout, mgpu.WGSplatFragLayout):
        return x
    return plgpu.layout_cast(x, layout)


def _require_refs(*needed: str, **refs: Any) -> None:
    """Raises unless each of `refs` is a ref. Those that are not `needed` may also be None."""
    for role, ref in refs.items():
        is_described = isinstance(ref, Described) and role != "scratch"
        if is_described or is_ref(ref) or (ref is None and role not in needed):
            continue
        message = f"expected a Pallas ref as {role}, not {ref!r}"
        if isinstance(ref, jax.Array):
            message += "; lap.load and lap.store move arrays"
        raise BAD_ARGUMENT.error(message)


def _require_warpgroup(scope: Scope, name: str) -> None:
    if scope.is_warp:
        raise BAD_ARGUMENT.error(
            f"an array is spread over a whole warpgroup, so call lap.{name} outside warp_map; "
            "one warp can call lap.copy, lap.mma and lap.commit"
        )
