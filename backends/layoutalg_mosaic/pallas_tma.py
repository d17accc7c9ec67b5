"""A TMA copy between Pallas's refs."""

from __future__ import annotations

from typing import Any

import layoutalg as la
from layoutalg_mosaic._jax import utils
from layoutalg_mosaic._jax.pallas import Barrier, Ref, Scope
from layoutalg_mosaic.binding import current_target
from layoutalg_mosaic.clipping import Clipped, clipped, starting_inside
from layoutalg_mosaic.memrefs import is_memref
from layoutalg_mosaic.pallas_barriers import for_one_arrival
from layoutalg_mosaic.pallas_refs import Described, Window, is_global, view_of, window_of
from layoutalg_mosaic.pallas_routes import Route
from layoutalg_mosaic.views import View, view


class TmaRoute(Route):
    def takes(self, src: Ref, dst: Ref, via: str | None) -> bool:
        """Between any other memories, the planner has the better message."""
        if is_global(src) == is_global(dst) or not (
            is_memref(src.source) and is_memref(dst.source)
        ):
            return False
        tile = la.SmemTile((1,), "u8")  # any will do: a `Copy` knows every spelling of `via`
        return la.Copy(tile, tile, via=via).via == "tma"

    def views(self, src: Ref, dst: Ref, reduce: str | None) -> tuple[View, View]:
        return _sides(src, dst, reduce)

    def barrier(self, scope: Scope, barrier: Barrier | None) -> Any:
        return for_one_arrival(scope, barrier)

    def needs_ordering(self, dst: Ref) -> bool:
        return False


def _sides(src: Ref | Described, dst: Ref | Described, reduce: str | None) -> tuple[View, View]:
    """The two sides of a TMA copy. As in JAX's own, the global window may lie anywhere, and is
    clipped.

    Each axis that is clipped takes one of a map's five dimensions, and must meet the rules of an
    edge. Where that cannot be, the plan is for the windows that start inside the array, and any
    other traps.
    """
    if isinstance(src, Described) or isinstance(dst, Described):
        return view_of(src), view_of(dst)
    is_load = is_global(src)
    outside, inside = (src, dst) if is_load else (dst, src)
    window = window_of(outside)
    shared = view_of(inside, unit_axes=len(window.dropped))
    axes = list(zip(window.starts, window.sizes, outside.shape, strict=True))

    def sides(parts: list[Clipped]) -> tuple[View, View]:
        mapped = _mapped_view(outside, window, parts)
        return (mapped, shared) if is_load else (shared, mapped)

    anywhere = [clipped(*axis, is_load) for axis in axes]
    source, target = sides(anywhere)
    if all(part.extent == extent for part, extent in zip(anywhere, outside.shape, strict=True)):
        return source, target
    copy = la.Copy(
        source.named("src", "src_").tile, target.named("dst", "dst_").tile, reduce, "tma"
    )
    if la.check(copy, target=current_target()).ok:
        return source, target
    return sides([starting_inside(*axis) for axis in axes])


def _mapped_view(ref: Ref, window: Window, parts: list[Clipped]) -> View:
    """The host maps all of a global ref, so dropped axes stay, in front."""
    before, shape, index = zip(*parts, strict=True)
    whole = view(ref.source, is_signed=utils.is_signed(ref.dtype))
    part = whole.extended(shape, before=before)[index]
    return View(part.tile.transpose(*window.dropped, *window.order), ref.source, part.starts)
