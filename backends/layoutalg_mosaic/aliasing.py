"""A plan takes buffers of different names to be different memory. This refuses refs that the IR shows are not."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

import layoutalg as la
from layoutalg.backend import OPERAND_MISMATCH
from layoutalg_mosaic._jax import Value
from layoutalg_mosaic.analysis import allocation_of, place_of
from layoutalg_mosaic.views import is_memref

_LARGEST = 1 << 22  # bytes; a larger buffer takes too long to mark


class _Use(NamedTuple):
    role: str
    tile: Any
    written: bool
    allocation: Value
    start: int


def refuse_aliases(plan: la.Plan, operands: Mapping[str, Any], scratch: Any) -> None:
    """Raises if the plan writes memory that it also reaches through another ref. Run-time offsets are not followed."""
    (op,) = plan.operations
    given = [(role, tile, tile in op.writes, operands.get(tile.name or role)) for role, tile in op.tiles.items()]
    if plan.scratch_bytes:
        given.append(("scratch", la.SmemTile((plan.scratch_bytes,), "u8"), True, scratch))
    uses = [
        _Use(role, tile, written, allocation_of(ref), place.offset)
        for role, tile, written, ref in given
        if is_memref(ref) and (place := place_of(ref)) is not None and not place.step
    ]
    for first, second in combinations(uses, 2):
        if (first.written or second.written) and first.tile.name != second.tile.name and _overlap(first, second):
            advice = "give it memory of its own" if second.role == "scratch" else "slice and transpose one `view` of it"
            raise OPERAND_MISMATCH.error(
                f"{second.role} shares memory with {first.role}, so threads would race; {advice}"
            )


def _overlap(first: _Use, second: _Use) -> bool:
    start, stop = max(first.start, second.start), min(use.start + use.tile.nbytes for use in (first, second))
    if first.allocation != second.allocation or start >= stop:
        return False
    if any(use.tile.nbytes > _LARGEST or any(span.dynamic for span in use.tile.spans) for use in (first, second)):
        return False
    one, other = (_marks(use)[start - use.start : stop - use.start] for use in (first, second))
    return bool((one & other).any())


def _marks(use: _Use) -> Any:
    """The buffer's bytes, with some bit set in each element that is used."""
    if use.role == "scratch":
        return np.full(use.tile.nbytes, 0xFF, np.uint8)
    return use.tile.pack(np.ones(use.tile.shape, np.uint8))
