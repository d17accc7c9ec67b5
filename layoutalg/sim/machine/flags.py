"""Flags in memory: a strong write leaves a clock at its address, and a strong read picks it up.

What a reader may take depends on how far away it is. So an address has a clock for each *audience*: the whole GPU,
and each cluster and each CTA that has written it.
"""

from __future__ import annotations

import numpy as np

from layoutalg.sim.machine.clocks import DISTANCES
from layoutalg.sim.machine.memory import ByteMemory
from layoutalg.sim.machine.scopes import Semantics
from layoutalg.sim.machine.state import Machine, grouped
from layoutalg.sim.machine.values import Array


def _audiences(machine: Machine, cta: int) -> list[tuple[int, int]]:
    """Those that a CTA belongs to, each as a distance and its first thread in the grid."""
    base = machine.clocks.base
    return list(zip(DISTANCES, (base + cta * machine.cta_threads, base, 0), strict=True))


def publish(machine: Machine, memory: ByteMemory, threads: Array, starts: Array, semantics: Semantics) -> None:
    clocks, scopes = machine.clocks, machine.scopes
    distances = [distance for distance in DISTANCES if scopes.carries(threads, semantics, distance)]
    for (start, cta), rows in grouped(starts, threads // machine.cta_threads) if distances else ():
        published, audiences = memory.published.setdefault(start, {}), _audiences(machine, cta)
        whole = clocks.release(threads[rows]) if semantics.releases else None
        for distance in distances:
            known = scopes.release(threads[rows], semantics, distance) if whole is None else whole
            if audiences[distance] in published:
                known = np.maximum(known, clocks.translated(*published[audiences[distance]]))
            published[audiences[distance]] = clocks.base, known
        # Or a counter would keep two clocks for each cluster of the grid.
        memory.published[start] = {
            audience: (base, known)
            for audience, (base, known) in published.items()
            if base == clocks.base or audience == audiences[-1]
        }


def observe(machine: Machine, memory: ByteMemory, threads: Array, starts: Array, semantics: Semantics) -> None:
    for start in memory.published.keys() & set(starts.tolist()):
        readers, published = threads[starts == start], memory.published[start]
        for (cta,), rows in grouped(readers // machine.cta_threads):
            for distance, first in _audiences(machine, cta)[: semantics.scope + 1]:
                if (distance, first) in published:
                    known = machine.clocks.translated(*published[distance, first])
                    machine.scopes.acquire(readers[rows], known, semantics, distance)
