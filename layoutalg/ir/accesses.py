"""The bytes that a plan's loads and stores touch, thread by thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.hardware.memory import LANES, THREADS, VECTOR_BYTES
from layoutalg.ir.index import Index, evaluate
from layoutalg.ir.instructions import Load, LoadMatrix, Reduce, Store, StoreMatrix
from layoutalg.ir.program import Program

Access = Load | Store | Reduce | LoadMatrix | StoreMatrix
_ROWS_A_REGISTER = 8


class Threads:
    """Evaluates index expressions for every thread of `ctas` CTAs, with run-time starts at 0."""

    def __init__(self, ctas: int, variables: tuple[str, ...]) -> None:
        self.numbers = np.arange(THREADS * ctas)
        cta, thread = np.divmod(self.numbers, THREADS)
        self._variables = {**dict.fromkeys(variables, 0), "thread": thread, "cta": cta}
        self._done: dict[Index, Any] = {}

    def values(self, index: Index) -> NDArray[np.int64]:
        return np.broadcast_to(evaluate(index, self._variables, self._done), self.numbers.shape)

    def offsets(self, access: Access) -> tuple[NDArray[np.int64], int]:
        """Each thread's offset, or -1 if it gives none, and the bytes at each."""
        gives = self.values(access.when) != 0
        if isinstance(access, LoadMatrix | StoreMatrix):
            registers = access.results if isinstance(access, LoadMatrix) else access.sources
            gives, size = gives & (self.numbers % LANES < _ROWS_A_REGISTER * len(registers)), VECTOR_BYTES
        else:
            size = access.size
        return np.where(gives, self.values(access.address.offset), -1), size


def shared_accesses(program: Program) -> Iterator[tuple[int, NDArray[np.int64], int]]:
    """For each access to shared memory: its index, each thread's address (negative for none), and the size."""
    threads = Threads(1, program.variables)
    bases = {buffer.name: buffer.offset for buffer in program.buffers}
    for at, instruction in enumerate(program.instructions):
        if isinstance(instruction, Access) and instruction.address.space == "shared":
            offsets, size = threads.offsets(instruction)
            yield at, np.where(offsets >= 0, offsets + bases[instruction.address.buffer], -1), size
