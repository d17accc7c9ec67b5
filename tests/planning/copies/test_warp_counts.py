"""The table engine on other numbers of warps than a warpgroup's four, run on the simulator."""

import random

import numpy as np
import pytest

from layoutalg.hardware.targets import target_of
from layoutalg.ir.program import SCRATCH, Buffer, Program
from layoutalg.planning.movement.arrange import arrange
from layoutalg.planning.movement.code import Code, Held
from layoutalg.planning.movement.exchange import exchange
from layoutalg.sim import ProgramRun

POSITIONS = 8


def bits_permuted(atoms, count, chance):
    """Another layout, in which the low `count` bits of each atom's number have changed places."""
    order = chance.sample(range(count), count)
    return atoms >> count << count | sum((atoms >> bit & 1) << to for bit, to in enumerate(order))


@pytest.mark.parametrize("warps", [1, 2, 8, 16])
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
@pytest.mark.parametrize("route", ["shuffles", "one round", "many rounds", "irregular"])
def test_an_exchange_brings_each_thread_its_atoms(warps, dtype, route):
    chance, size = random.Random(warps), warps * 32 * POSITIONS
    held = np.arange(size).reshape(-1, POSITIONS)
    if route == "irregular":
        wanted = (held * 3 + 1) % size
    else:
        moving = 32 * POSITIONS if route == "shuffles" else size
        wanted = bits_permuted(held, moving.bit_length() - 1, chance)
    words = held.astype(dtype).view(np.uint32)
    budget = {"shuffles": 0, "many rounds": size // 2}.get(route, 1 << 16)

    code = Code(target_of("sm_100a"), 8 * dtype().itemsize, budget, words.shape[1], warps)
    source = Held(held, np.broadcast_to(np.arange(POSITIONS), held.shape))
    results = arrange(code, exchange(code, (size, 1), source, wanted))

    buffers = (Buffer(SCRATCH, "shared", code.scratch_bytes, 16),) if code.scratch_bytes else ()
    run = ProgramRun(Program(tuple(code.instructions), buffers, warps=warps))
    for register, column in enumerate(words.T):
        run.set_register(register, column)
    run.finish()
    got = np.stack([run.register(result)[0] for result in results], axis=1)
    assert (got.astype(np.uint32).view(dtype) == wanted).all()
    assert code.scratch_bytes <= budget
