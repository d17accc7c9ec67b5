"""The first step: which earlier accesses each instruction must follow.

Two accesses conflict if they touch one place and one of them writes, unless the hardware keeps their order. It does so
where they have one owner: a thread, for ordinary accesses, or a chain of MMAs. Comparing all pairs would take quadratic
time. But a wait for an access also covers the earlier ones of its kind, so only the latest conflict of each kind
counts, and a history that holds two times for each place can tell it.

If thread 0 reads a byte at time 1 and thread 5 at time 2, its history is (latest 2, owner 5, by another 1).
A store by thread 5 then depends on time 1, and a store by any other thread on time 2.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layoutalg.ir.effects import Completion, ControlWord, Effect, Mode, OperandView, Proxy
from layoutalg.ir.instructions import Instruction
from layoutalg.ir.operations import Operation
from layoutalg.ir.program import Program
from layoutalg.planning.synchronisation.places import Footprint, Places

_NO_OWNER = -1


class Kind(NamedTuple):
    """Accesses of one kind are waited for in one way."""

    mode: Mode
    proxy: Proxy
    completion: Completion


class Dependence(NamedTuple):
    """The effect `later` must follow the access at `time`, which ends by `completion`. Instructions count from 1."""

    time: int
    completion: Completion
    later: Effect


class Node(NamedTuple):
    instruction: Instruction
    effects: tuple[Effect, ...]
    dependences: list[Dependence]


def _conflict(earlier: Kind, later: Kind) -> bool:
    if later.mode is not Mode.READ:
        return True
    # The tensor core finishes a tcgen05.cp before an MMA reads what it wrote.
    pipelined = earlier.mode is Mode.WRITE and earlier.completion is later.completion is Completion.COMMIT
    return earlier.mode is not Mode.READ and not pipelined


class _History:
    """For each place of a memory: its latest access of one kind, that one's owner, and the latest by another."""

    def __init__(self) -> None:
        self._latest, self._owner, self._by_another = (np.zeros(1, np.int32) for _ in range(3))

    def _reserve(self, size: int) -> None:
        """The last entry is never a place, so it holds what was done to the whole memory. New places inherit that."""
        if size >= len(self._latest):
            columns = self._latest, self._owner, self._by_another
            self._latest, self._owner, self._by_another = (
                np.concatenate([column, np.full(size + 1, column[-1])]) for column in columns
            )

    def latest_conflict(self, footprint: Footprint) -> int:
        self._reserve(footprint.size)
        places, owners = footprint.places, footprint.owners
        times = self._latest[places]
        if owners is not None and (own := self._owner[places] == owners).any():
            times = np.where(own, self._by_another[places], times)
        return int(times.max(initial=0))

    def record(self, footprint: Footprint, time: int) -> None:
        self._reserve(footprint.size)
        places, owners = footprint.places, footprint.owners
        if owners is None or isinstance(places, slice):
            self._latest[places], self._owner[places] = time, _NO_OWNER
            return
        changing_hands = places[self._owner[places] != owners]
        self._by_another[changing_hands] = self._latest[changing_hands]
        self._latest[places], self._owner[places] = time, owners
        overwritten = self._owner[places] != owners  # where several threads touch one place, none owns it
        self._owner[places[overwritten]] = _NO_OWNER


def find_dependences(
    program: Program, ops: Sequence[Operation], bodies: Sequence[Sequence[Instruction]]
) -> Iterator[list[Node]]:
    """The instructions of each operation, with what they depend on."""
    places, time = Places(program), 0
    histories: dict[str, dict[Kind, _History]] = defaultdict(lambda: defaultdict(_History))
    chains: dict[frozenset[Hashable], int] = {}
    operations = [[Node(instruction, instruction.effects, []) for instruction in body] for body in bodies]
    written = {e.address.buffer for nodes in operations for node in nodes for e in node.effects if e.writes}
    for op, nodes in zip(ops, operations, strict=True):
        moving = {tile.name for tile in op.tiles.values() if any(span.dynamic for span in tile.spans)}
        chain = frozenset(effect.chain for node in nodes for effect in node.effects if effect.chain is not None)
        end, views_seen = time + len(nodes), set()
        # A lowering keeps its own writes in order, so they enter the history only when the operation ends.
        deferred: list[tuple[_History, Footprint, int]] = []
        for node in nodes:
            time += 1
            for effect in node.effects:
                if effect.address.space != "tmem" and effect.address.buffer not in written:
                    continue  # reads alone never conflict
                if isinstance(effect.region, ControlWord):
                    continue  # the waiters look after mbarriers
                # A view stands for all the operation's instructions: it is met at the first, and lasts to the last.
                if is_view := isinstance(effect.region, OperandView):
                    if effect.region in views_seen:
                        continue
                    views_seen.add(effect.region)
                kind, is_moving = Kind(effect.mode, effect.proxy, effect.completion), effect.address.buffer in moving
                footprint = places.of(effect, node.instruction.when, op, is_moving)
                if effect.chain is not None and not is_moving:
                    footprint = footprint._replace(owners=chains.setdefault(chain, len(chains)))
                for earlier, history in histories[footprint.memory].items():
                    if _conflict(earlier, kind) and (latest := history.latest_conflict(footprint)):
                        node.dependences.append(Dependence(latest, earlier.completion, effect))
                history = histories[footprint.memory][kind]
                if effect.writes or is_view:
                    deferred.append((history, footprint, end if is_view else time))
                else:
                    history.record(footprint, time)
        for history, footprint, at in deferred:
            history.record(footprint, at)
        yield nodes
