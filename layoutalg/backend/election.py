"""Which instructions an elected thread issues.

A plan gives an MMA, a TMA copy or a commit to thread 0. Under `thread == 0` alone, ptxas cannot see that one thread is
left, and puts each such instruction in a loop over the active threads. Under `elect.sync` it can. The same lanes always
elect the same thread, so that thread takes all of thread 0's part, and is also the one that the caller's code elects.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from layoutalg.ir import instructions as ops
from layoutalg.ir.index import CTA, THREAD, Binary, Index, issuer, translate

_SINGLE_THREAD = (
    *(ops.TmemMma, ops.TmemCopy, ops.Commit, ops.MbarrierInit, ops.MbarrierExpect, ops.MbarrierWait),
    *(ops.ProxyFence, ops.TmemFence),
    *(ops.TensorLoad, ops.TensorStore, ops.BulkLoad, ops.BulkStore, ops.BulkCommit, ops.BulkWait),
)


class Run(NamedTuple):
    """Neighbouring instructions with one condition. If `elected`, it is one thread of warp 0, where `when` holds."""

    when: Index
    elected: bool
    instructions: list[ops.Instruction]


def runs_of(instructions: Iterable[ops.Instruction], *, elect: bool = True) -> Iterator[Run]:
    """The instructions in order, as runs that each take one branch. With `elect`, thread 0's own are `elected`.

    >>> [(run.when, run.elected) for run in runs_of([ops.Barrier(), ops.BulkCommit(when=issuer(1))])]
    [(1, False), (1, True)]
    """

    def guard(instruction: ops.Instruction) -> tuple[Index, bool]:
        if elect and isinstance(instruction, _SINGLE_THREAD) and not any(map(_uses_thread, _indices(instruction))):
            rest = _beside_thread_zero(instruction.when)
            if rest is not None:
                return rest, True
        return instruction.when, False

    for (when, elected), run in itertools.groupby(instructions, guard):
        yield Run(when, elected, list(run))


def _beside_thread_zero(when: Index) -> Index | None:
    """`rest`, if `when` says "this is thread 0, and `rest` is not 0"."""
    if when == issuer(1):
        return 1
    if when == issuer(2):
        return Binary("==", CTA, 0)
    if isinstance(when, Binary) and when.op == "&":
        for first, rest in ((when.left, when.right), (when.right, when.left)):
            if first == issuer(1) and not _uses_thread(rest):
                return rest if isinstance(rest, Binary) and rest.op in ("==", "<") else Binary("&", rest, 1)
    return None


def _indices(instruction: ops.Instruction) -> list[Index]:
    """The offsets and coordinates that it is given."""
    found: list[Index] = []
    ops.with_offsets(instruction, found.append)
    match instruction:
        case ops.TensorLoad(source=box) | ops.TensorStore(destination=box):
            found += box.coordinates
    return found


def _uses_thread(index: Index) -> bool:
    return translate(
        index,
        constant=lambda _: False,
        variable=lambda name: name == THREAD.name,
        combine=lambda _, left, right: left or right,
        lookup=lambda _, position: position,
        done={},
    )
