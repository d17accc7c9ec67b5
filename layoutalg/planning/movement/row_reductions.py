"""`ReduceLoad`: `tcgen05.ld.red`, and the few instructions that finish each row's reduction."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from layoutalg.hardware import costs
from layoutalg.hardware.memory import LANES, THREADS, TMEM_HALF_QUARTER, WARPS
from layoutalg.ir.index import THREAD, binary
from layoutalg.ir.instructions import Extremum, Shuffle, TmemLoadReduce
from layoutalg.ir.operations import ReduceLoad
from layoutalg.planning.movement import tmem, views
from layoutalg.planning.movement.code import NOTHING, Code, Held
from layoutalg.planning.movement.copies import Registers, write_fragment
from layoutalg.planning.movement.exchange import exchange
from layoutalg.planning.movement.tmem import Cells, Transfer
from layoutalg.tiles.tile import local_spans


def expand_reduce_load(code: Code, op: ReduceLoad, registers: Registers) -> None:
    cells = views.cells_of(code, op.src)
    height, width = (span.size for span in local_spans(op.src))
    how: tuple[Any, Any] = op.reduce, op.src.dtype
    cover = list(_cover(cells, width))
    loaded: list[int] = []
    partial_results = []
    for transfer in cover:
        results, result = code.registers(transfer.num), code.register()
        address = transfer.address(cells)
        form = transfer.shape, transfer.num, *how, transfer.half_offset, op.absolute, op.propagate_nan
        code.add(TmemLoadReduce(results, result, address, *form, when=transfer.when))
        loaded += results
        partial_results.append(result)

    def better(left: int, right: int) -> int:
        code.add(Extremum(result := code.register(), left, right, *how, op.propagate_nan))
        return result

    extreme = functools.reduce(better, partial_results)
    if cover[0].half_offset is not None:
        code.add(
            Shuffle(other := code.register(), extreme, binary("^", binary("&", THREAD, LANES - 1), TMEM_HALF_QUARTER))
        )
        extreme = better(extreme, other)

    atoms = np.maximum(tmem.atoms_of(cells, cover), NOTHING)
    values = Held(atoms, np.broadcast_to(np.array(loaded), atoms.shape))
    rows = Held(atoms[:, :1] // width, np.full((THREADS, 1), extreme))
    write_fragment(code, op.dst, registers, lambda trial, wanted: exchange(trial, (height, width, 1), values, wanted))
    write_fragment(code, op.rows, registers, lambda trial, wanted: exchange(trial, (height, 1), rows, wanted))


def _cover(cells: Cells, width: int) -> Iterator[Transfer]:
    """Only the view's own columns may be read. Reading one twice does no harm, and `.x1` does not exist."""
    needed = cells.atoms[:, :, 0] >= 0
    first, warps = int(needed.any(axis=0).argmax()), needed.reshape(WARPS, -1).any(axis=1)
    half_offset = width // 2 if len(cells.halves) == 1 else None
    shape, lane = ("32x32b", 0) if half_offset is None else ("16x32bx2", min(cells.halves))
    count, done = width - (half_offset or 0), 0
    while done < count:
        num = 1 << min(max(count - done, 2), costs.BATCH_REGISTERS).bit_length() - 1
        yield Transfer(shape, num, False, half_offset, lane, first + min(done, count - num), warps)
        done += num
