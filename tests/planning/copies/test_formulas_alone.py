"""No copy between strided tiles reads a table, whatever its extents."""

import random

import numpy as np
import pytest

import layoutalg as la
from copy_oracle import assert_copies, compiled
from effort import effort
from layoutalg.ir.index import THREAD, Lookup, evaluate
from layoutalg.planning.movement.formulas import formula, predicate

DTYPES = ("u8", "f16", "f32", "f64", "e2m1", "bf16", "u8", "f32")


def strided(rng, shape, dtype):
    """A slice of a tile with its axes in any order, and gaps between its rows."""
    starts = [rng.choice([0, 0, 8, rng.randrange(9)]) for _ in shape]
    whole = [
        start + size + rng.choice([0, 0, rng.randrange(9)])
        for start, size in zip(starts, shape, strict=True)
    ]
    order = list(range(len(shape)))[::-1]
    if rng.random() < 0.3:
        rng.shuffle(order)
    digits, stride = {}, rng.choice([1, 1, 1, 1, 1, 2, 3])
    for axis in order:
        digits[axis] = [(whole[axis], stride)]
        stride = stride * whole[axis] + rng.choice([0, 0, 0, rng.randrange(40)])
    layout = la.Layout({f"d{axis}": digits[axis] for axis in range(len(shape))})
    kind = rng.choice([la.GmemTile, la.SmemTile]) if stride < 8000 else la.GmemTile
    tile = kind(tuple(whole), dtype, layout=layout)
    return tile[
        tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))
    ]


def random_copy(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 3, 4])
    shape = [rng.randint(1, {1: 3000, 2: 70, 3: 16, 4: 8}[rank]) for _ in range(rank)]
    dtype = rng.choice(DTYPES)
    return la.Copy(strided(rng, shape, dtype), strided(rng, shape, dtype))


def fragment(rng, shape, dtype, warps):
    """Lanes and warps take random binary digits of the shape, and slots take the rest."""
    rows, columns = shape
    digits = []
    for extent, stride in ((columns, 1), (rows, columns)):
        twos = (extent & -extent).bit_length() - 1
        factors = [2] * twos + [extent >> twos]
        if rng.random() < 0.3:
            rng.shuffle(factors)
        for factor in factors:
            digits.append((factor, stride))
            stride *= factor
    bits = [digit for digit in digits if digit[0] == 2]
    vector = rng.randrange(3)
    chosen = sorted(rng.sample(bits[vector:], 4 + warps.bit_length()), key=lambda bit: bit[1])
    slots = [digit for digit in digits if digit not in chosen]
    layout = la.Layout(
        {"slot": slots, "lane": chosen[:5], "warp": chosen[5:] or [(1, 0)]},
        outputs=("d0", "d1"),
        radices=(columns,),
    )
    return la.Fragment(shape, dtype, layout)


def random_fragment_copy(seed):
    rng = random.Random(seed)
    warps, dtype = rng.choice([1, 2, 4, 4, 8]), rng.choice(["u8", "f16", "f32"])
    shape = rng.choice([(128, 24), (32, 192), (192, 16), (96, 32), (64, 48), (128, 40)])
    held = fragment(rng, shape, dtype, warps)
    if warps == 4 and rng.random() < 0.5:
        held = la.Fragment(shape, dtype, la.Strided(rng.choice([1, 2, 4, 8])))
    if rng.random() < 0.3:
        return la.Copy(held, fragment(rng, shape, dtype, warps))
    if rng.random() < 0.5:
        held = held[tuple(slice(rng.choice([0, 3]), rng.randint(5, size)) for size in shape)]
    sides = [held, strided(rng, held.shape, dtype)]
    rng.shuffle(sides)
    return la.Copy(*sides)


def reads_table(plan):
    return "Lookup" in repr(plan.instructions)


@pytest.mark.parametrize("seed", range(effort(21, 600)))
@pytest.mark.parametrize("make", [random_copy, random_fragment_copy])
def test_no_copy_reads_a_table(make, seed):
    scratch = [16384, None, 4000][seed % 3]
    assert not reads_table(la.plan(make(seed), scratch_bytes=scratch))


@pytest.mark.parametrize("op", [random_copy(332), random_fragment_copy(68)])
def test_nor_does_one_whose_rounds_cut_its_rows(op):
    assert not reads_table(la.plan(op, scratch_bytes=4000))


@pytest.mark.compiler
@pytest.mark.parametrize("backend", ["mosaic", "cuda"])
def test_the_formulas_compile_and_give_numpys_answer(backend):
    def run(kernel, inputs):
        return compiled(kernel, inputs, backend)

    odd_nibbles = la.GmemTile((9, 35), "e2m1")[1:, 2:], la.GmemTile((33, 9), "e2m1").T[:8]
    copies = [
        la.Copy(la.GmemTile((1000, 1000), "f16")[:77, :50], la.SmemTile((77, 50), "f16")),
        la.Copy(*odd_nibbles),
        *map(random_copy, (27, 33, 225)),
    ]
    assert_copies(*copies, run=run)


def test_a_ragged_row_keeps_its_whole_vectors():
    window = la.GmemTile((1000, 1000), "f16")[:128, :50]
    plan = la.plan(la.Copy(window, la.SmemTile((128, 64), "f16")[:, :50]))
    loads = [each.size for each in plan.instructions if isinstance(each, la.ir.Load)]
    assert loads == [16] * 6 + [4]


@pytest.mark.parametrize("seed", range(30))
def test_a_formula_equals_its_table_in_every_active_thread(seed):
    rng, threads = np.random.default_rng(seed), np.arange(128)
    period, phase = rng.integers(2, 40, 2)
    tables = [
        (threads + phase) // period * 1000 + threads,
        rng.integers(0, 2 + seed, 128),
        rng.integers(0, 5, period)[threads % period],
    ]
    for active in (threads >= 0, (threads + phase) % period > 0, rng.random(128) < 0.7):
        active = active & (threads < 128 - seed)
        for values in tables:
            found = evaluate(formula(values, THREAD, active), {"thread": threads})
            assert (found == values)[active].all()
        assert (evaluate(predicate(active, THREAD), {"thread": threads}) == active).all()


def test_a_table_is_still_the_last_resort():
    shuffled = np.random.default_rng(0).permutation(128)
    assert isinstance(formula(shuffled, THREAD), Lookup)


@pytest.mark.parametrize("dtype", ["u8", "f16"])
def test_a_multimem_store_of_parts_of_words_finds_the_words(dtype):
    source = la.GmemTile((40, 45), dtype).T
    window = la.GmemTile((80, 67), dtype, multimem=True)[3:48, 2:42]
    assert not reads_table(la.plan(la.Copy(source, window)))
