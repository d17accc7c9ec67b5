"""Pallas's conventions for barriers, which our calls must keep."""

from __future__ import annotations

from typing import Any

from layoutalg.backend import BAD_ARGUMENT
from layoutalg_mosaic._jax import mgpu, utils
from layoutalg_mosaic._jax.pallas import Barrier, Scope, is_barrier
from layoutalg_mosaic.callers import WARPGROUP


def require_barrier(barrier: Any, is_optional: bool = True) -> None:
    if barrier is None and is_optional:
        return
    if not is_barrier(barrier):
        raise BAD_ARGUMENT.error(f"barrier must be a ref to a plgpu.Barrier, not {barrier!r}")
    if barrier.size != 1:
        raise BAD_ARGUMENT.error(
            f"barrier is an array of {barrier.size} barriers; choose one with .at[index]"
        )


def order_accesses(scope: Scope, is_needed: bool = True) -> None:
    """Pallas runs a warpgroup as one thread, so its own accesses to memory are ordered by barriers
    too.
    """
    if is_needed and scope.auto_barriers and not scope.is_warp:
        mgpu.warpgroup_barrier()


def for_commit(barrier: Barrier | None) -> Any:
    if barrier is None:
        return None
    if not barrier.orders_tensor_core:
        raise BAD_ARGUMENT.error(
            "the tensor core arrives only at a plgpu.Barrier(orders_tensor_core=True)"
        )
    return barrier.ref


def for_one_arrival(scope: Scope, barrier: Barrier | None) -> Any:
    """Unless it orders the tensor core, a barrier counts 128 for each of Pallas's arrivals. This
    makes 127 of them.
    """
    if barrier is None:
        return None
    # A collective barrier wraps one of the dialect's or a plain one, and the dialect's a plain one.
    plain = getattr(barrier.ref, "barrier", barrier.ref)
    plain = getattr(plain, "barrier_ref", plain)
    if not barrier.orders_tensor_core:
        callers = utils.ThreadSubset.WARP if scope.is_warp else utils.ThreadSubset.WARPGROUP
        with mgpu.single_thread(callers):
            plain.arrive(WARPGROUP - 1, can_complete=False)
    return plain
