"""Bringing atoms from the threads that hold them to those that want them, by the cheapest route.

If every thread has its own already, there is nothing to do. If they stay within their warps,
shuffles will do, and `movmatrix` may. Shared memory always works, given some scratch: store, wait
at a barrier, and load.

Scratch may be smaller than the array. We then lay the array out as if it fitted, cut that layout
into equal *windows*, and move one window in each *round*. With 12 KiB of scratch, 32 KiB go in
three rounds of up to 11 KiB, if the layout may be cut at every 1 KiB.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from layoutalg.algebra.digits import ceil_div
from layoutalg.algebra.xor import floor_log2
from layoutalg.hardware import costs
from layoutalg.hardware.memory import BANK_BYTES, BANKS, LANES, VECTOR_BYTES, round_up
from layoutalg.ir.instructions import Barrier
from layoutalg.ir.program import SCRATCH
from layoutalg.planning.movement import access, irregular_layouts
from layoutalg.planning.movement.access import AddressTable
from layoutalg.planning.movement.arrange import arranging_cost
from layoutalg.planning.movement.code import (
    MAX_WORK,
    NOTHING,
    Bools,
    Code,
    Held,
    Ints,
    OverBudget,
    Route,
    first_holders,
    only,
)
from layoutalg.planning.movement.scratch_layouts import ScratchLayout, design
from layoutalg.planning.movement.shuffles import by_movmatrix, by_shuffles, find_holders

_MOST_REGISTERS = 512  # twice what a thread has, and all that a lane of TMEM holds
_SAMPLE_ROUNDS = 32  # after which the cost of all rounds is foreseen
_SMALL_PART = 8  # an exchange this many times smaller than its array is planned on a box around it


def exchange(code: Code, shape: tuple[int, ...], held: Held, atoms: Ints) -> Ints:
    """Brings `atoms` to their threads, and returns their `where`.

    `shape` is the array's, with a last axis for the atoms of an element.
    """
    holders = find_holders(held, atoms)
    wanted = atoms >= 0
    travelling = wanted & (holders.thread != np.arange(code.threads)[:, None])
    if not travelling.any():
        note = "each thread already holds its elements, so registers are renamed or repacked"
        code.notes.append(note)
        return holders.where
    need = _example(shape, atoms, travelling)
    ruled_out = [f"not renaming or prmt alone: {need}, which it does not hold"]

    routes: list[Route[Ints]] = []
    if (in_other_warps := wanted & (holders.thread < 0)).any():
        need = _example(shape, atoms, in_other_warps)
        ruled_out.append(f"not movmatrix or shuffles: {need}, which only other warps hold")
    else:
        routes.append(("shuffles", partial(by_shuffles, holders=holders, atoms=atoms)))
        trial = code.trial()
        if (where := by_movmatrix(trial, held, atoms)) is None:
            reason = "the layouts do not differ by transposed 8x8 blocks of 16 bits"
            ruled_out.append(f"not movmatrix: {reason}")
        else:
            routes.append(("movmatrix", partial(Code.adopt, trial=trial, result=where)))
    if code.scratch_budget >= costs.MIN_SCRATCH:
        # Costly shuffles take long to plan, so this comes first, and sets a cost to give up at.
        by_scratch = partial(through_scratch, shape=shape, held=held, atoms=atoms)
        routes.insert(0, ("through shared memory", by_scratch))
    else:
        reason = f"it needs {costs.MIN_SCRATCH} bytes, and has {code.scratch_budget}"
        ruled_out.append(f"not shared memory: {reason}")
    where = code.cheapest(routes, arranging_cost, last_wins_ties=True)
    code.notes += ruled_out
    return where


def _example(shape: tuple[int, ...], atoms: Ints, among: Bools) -> str:
    """The first [thread, position] `among` these, in words, for a plan's notes."""
    thread, position = divmod(int(among.argmax()), atoms.shape[1])
    element = tuple(int(at) for at in np.unravel_index(atoms[thread, position], shape)[:-1])
    return f"thread {thread} needs element {element}"


def through_scratch(code: Code, shape: tuple[int, ...], held: Held, atoms: Ints) -> Ints:
    """Tries scratch layouts until one has no bank conflict and reads no table, and keeps the cheapest."""
    if _SMALL_PART * atoms.size <= prod(shape):
        shape, held, atoms = _cropped(shape, held, atoms)
    writer = Held(first_holders(only(held.atoms, atoms)), held.where)
    writers = [writer, *_with_repeating_lanes(code, held, writer)]
    if code.scratch_bytes:  # an earlier exchange may still be reading it
        code.add(Barrier())
    # Spills cost far more than bank conflicts, so a long search for a layout is not worth it.
    spills = atoms.shape[1] > _MOST_REGISTERS * code.per_word
    attempts = []
    for memory, block in layouts(code, shape, writer.atoms, atoms):
        scratch = memory._replace(buffer=SCRATCH)
        move = partial(_in_rounds, memory=scratch, block=block, reader=atoms)
        routes = [("", partial(move, writer=one)) for one in writers]
        trial = code.trial()
        attempts.append((trial, trial.cheapest(routes, arranging_cost)))
        if spills or not (trial.bank_conflicts or trial.spent.lookups):
            break
    # A table is the last resort: it needs global memory, which a caller may not expect.
    by_formula = [attempt for attempt in attempts if not attempt[0].spent.lookups]
    return code.adopt(*min(by_formula or attempts, key=lambda attempt: attempt[0].cost))


def _cropped(shape: tuple[int, ...], held: Held, atoms: Ints) -> tuple[tuple[int, ...], Held, Ints]:
    """The same exchange within a box around `atoms`, so that a batch takes time for its size."""
    wanted = np.array(np.unravel_index(atoms[atoms >= 0], shape))
    corner, extents = [], []
    for low, high in zip(wanted.min(axis=1).tolist(), wanted.max(axis=1).tolist(), strict=True):
        alignment = 1 << (high - low).bit_length()  # clearing only low bits keeps a layout linear
        corner.append(low - low % alignment)
        extents.append(high - corner[-1] + 1)
    box = tuple(extents)

    def renumbered(table: Ints) -> Ints:
        coordinates = np.unravel_index(np.maximum(table, 0), shape)
        within = [at - start for at, start in zip(coordinates, corner, strict=True)]
        return np.where(table >= 0, np.ravel_multi_index(within, box, mode="clip"), NOTHING)

    return box, Held(renumbered(only(held.atoms, atoms)), held.where), renumbered(atoms)


def _with_repeating_lanes(code: Code, held: Held, writer: Held) -> Iterator[Held]:
    """`writer`, with the lanes that repeat others of their warp storing too, if there are any.

    That lets it use `stmatrix`, which takes whole warps.
    """
    if code.atom_bits < 8 or writer.atoms.min() >= 0:
        return
    by_warp = code.warps, LANES, -1
    own, first = held.atoms.reshape(by_warp), writer.atoms.reshape(by_warp)
    warp_stores_it = np.zeros(own.shape, bool)
    for lane in range(LANES):
        warp_stores_it |= own == first[:, lane, None]
    if (warp_stores_it & (own != first)).any():
        yield Held(np.where(warp_stores_it, own, NOTHING).reshape(held.atoms.shape), held.where)


def layouts(
    code: Code,
    shape: tuple[int, ...],
    writer: Ints,
    reader: Ints,
) -> Iterator[ScratchLayout]:
    """Layouts to try, best first."""
    line = BANKS * BANK_BYTES * 8 // code.atom_bits
    if designed := design(code, shape, writer, reader, code.scratch_budget * 8 // code.atom_bits):
        yield designed
    for memory in irregular_layouts.swizzled_orders(code, shape, writer, reader):
        yield ScratchLayout(memory, line)
    yield ScratchLayout(irregular_layouts.coloured(code, prod(shape), writer, reader), line)


def _window(size: int, budget: int, block: int) -> int:
    """How many of `size` atoms a round moves: whole blocks, and as few as the rounds allow."""
    if size <= budget:
        return size
    if block > budget:
        return 1 << floor_log2(budget)
    room = budget // block * block
    rounds = ceil_div(size, room)
    return round_up(ceil_div(size, rounds), block)


def _in_rounds(code: Code, memory: AddressTable, block: int, writer: Held, reader: Ints) -> Ints:
    size = int(memory.table(reader).max()) + 1
    usable_bytes = code.scratch_budget // VECTOR_BYTES * VECTOR_BYTES
    window = _window(size, usable_bytes * 8 // code.atom_bits, block)
    window_bytes = round_up(ceil_div(window * code.atom_bits, 8), VECTOR_BYTES)
    code.scratch_bytes = max(code.scratch_bytes, window_bytes)
    if window == size:
        return _round(code, memory, writer, reader)

    rounds, addresses = np.divmod(memory.addresses, window)
    memory = memory._replace(addresses=addresses)
    if window.bit_count() != 1:  # such a cut is not along a bit, so the swizzle no longer shows
        memory = memory._replace(xor=())
    # The round in which each [thread, position] is written, and read.
    written = np.where(writer.atoms >= 0, rounds[0, writer.atoms], NOTHING)
    read = np.where(reader >= 0, rounds[0, reader], NOTHING)
    where = np.full(reader.shape, NOTHING)
    sent_in, received_in = _positions_by_round(written), _positions_by_round(read)
    numbers = sorted(received_in)
    for done, number in enumerate(numbers):
        if done >= _SAMPLE_ROUNDS and code.work * len(numbers) > MAX_WORK * done:
            raise OverBudget
        if done:  # the round before may still be reading
            code.add(Barrier())
        sent, received = sent_in[number], received_in[number]
        stored = np.where(written[:, sent] == number, writer.atoms[:, sent], NOTHING)
        loaded = np.where(read[:, received] == number, reader[:, received], NOTHING)
        arrived = _round(code, memory, Held(stored, writer.where[:, sent]), loaded)
        where[:, received] = np.maximum(where[:, received], arrived)
    whole = f"{size * code.atom_bits // 8} bytes of scratch"
    code.notes.append(f"in {len(numbers)} rounds; one round would need {whole}")
    return where


def _positions_by_round(rounds: Ints) -> dict[int, list[int]]:
    """From the round of each [thread, position], the positions that take part in each round."""
    positions: dict[int, list[int]] = {}
    for position, column in enumerate(rounds.T.tolist()):
        for number in set(column) - {NOTHING}:
            positions.setdefault(number, []).append(position)
    return positions


def _round(code: Code, memory: AddressTable, writer: Held, reader: Ints) -> Ints:
    access.store(code, memory, writer)
    code.add(Barrier())
    return access.load(code, memory, reader)
