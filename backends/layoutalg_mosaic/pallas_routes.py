"""What `copy` does with Pallas's refs and barriers, which depends on the route."""

from __future__ import annotations

from typing import Any

from layoutalg_mosaic._jax import tcgen05
from layoutalg_mosaic._jax.pallas import Barrier, Ref, Scope
from layoutalg_mosaic.pallas_barriers import for_commit
from layoutalg_mosaic.pallas_refs import view_of
from layoutalg_mosaic.views import View


class Route:
    """A copy that the threads or the tensor core make. Another route overrides what differs."""

    def takes(self, src: Ref, dst: Ref, via: str | None) -> bool:
        return True

    def views(self, src: Ref, dst: Ref, reduce: str | None) -> tuple[View, View]:
        return view_of(src), view_of(dst)

    def barrier(self, scope: Scope, barrier: Barrier | None) -> Any:
        """The mbarrier, ready for the copy to arrive once."""
        return for_commit(barrier)

    def needs_ordering(self, dst: Ref) -> bool:
        """Whether Pallas would take the copy for finished when the call returns."""
        return not isinstance(dst.source, tcgen05.TMEMRef)
