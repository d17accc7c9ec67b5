"""Whether a copy goes straight to or from global memory, or is staged to use whole sectors.

A thread that holds a row of a row-major tile stores 16 bytes at a time, and its neighbours store to
other rows. So each access uses half of every sector that it moves. *Staged*, the threads take the
tile's vectors in turn, and an exchange lies between them and the layout.

The direct route is planned first. If it wastes nothing, or no more than the tiles' own gaps do,
that is the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from layoutalg.hardware import costs
from layoutalg.hardware.sectors import wasted_sectors
from layoutalg.planning.movement.access import AddressTable
from layoutalg.planning.movement.code import Code, OverBudget
from layoutalg.planning.movement.dealing import round_robin
from layoutalg.planning.movement.division import by_vectors

T = TypeVar("T")


def coalesced(
    code: Code,
    memories: Iterable[AddressTable],
    direct: Callable[[Code], T],
    staged: Callable[[Code], T],
) -> T:
    """Adds one of the two routes to `code`. `memories` are the copy's global sides."""
    straight = code.trial()
    result = direct(straight)
    waste = straight.wasted_sectors
    if not waste or waste <= sum(_least_waste(code, memory) for memory in memories):
        return code.adopt(straight, result)
    if not code.may_stage:
        reason = f"that needs a budget of scratch, of {costs.MIN_SCRATCH} bytes or more"
        straight.notes.append(f"not staged: {reason}")
        return code.adopt(straight, result)

    bound = code.cost_of(straight)
    trial = code.trial(bound)
    reason = f"with {code.scratch_budget} bytes of scratch, that would cost more"
    with suppress(OverBudget):
        staged_result = staged(trial)
        if trial.spent.lookups and not straight.spent.lookups:  # a table is the last resort
            reason = f"with {code.scratch_budget} bytes of scratch, that would read a table"
        elif (price := code.cost_of(trial)) < bound:
            instead = f"direct accesses would cost {round(bound)}"
            trial.notes.insert(0, f"staged, at a cost of {round(price)}; {instead}")
            return code.adopt(trial, staged_result)
    straight.notes.append(f"not staged: {reason}")
    return code.adopt(straight, result)


def _least_waste(code: Code, memory: AddressTable) -> int:
    """The sectors that are wasted even when the threads take the memory's vectors in turn."""
    sizes = memory.sizes()
    table = memory.table(round_robin(code, memory, max(sizes)))
    batches, _ = by_vectors(table, code.atom_bits, sizes)
    return sum(wasted_sectors(batch.addresses, batch.size) for batch in batches)
