"""A stored plan with one random edit is refused with a LayoutError, or still gives NumPy's answer."""

import itertools
import json
import random
import signal
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import layoutalg as la
import mma_oracle
from copy_oracle import REDUCTIONS, assert_same_bits, random_array, viewed
from effort import effort
from layoutalg.hardware.bits import from_raw, numpy_dtype, raw_dtype
from layoutalg.ir.instructions import FarAddress, Load
from plan_edits import FAR, OPERATIONS, edited, plan_of

EDITS_OF_EACH_PLAN = effort(20, -(-20_000 // len(OPERATIONS)))
HANG_SECONDS = 60


@contextmanager
def no_hang():
    """Counts CPU time, so that a busy machine does not trip it."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("it hangs"))
    signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def tiles_of(plan):
    return {tile.name: tile.parent for op in plan.operations for tile in op.tiles.values()}


def computes(plan):
    return any(not isinstance(op, la.Copy) or op.reduce for op in plan.operations)


def small_numbers(tile, rng):
    return rng.integers(-50, 50, tile.shape).astype(numpy_dtype(tile.storage.element))


def contents(plan, rng, all_ones):
    """What each tile holds beforehand: any bits, or where the plan computes, numbers for which it is exact."""
    tiles = tiles_of(plan)
    arrays = {
        name: (small_numbers if computes(plan) else random_array)(tile, rng)
        for name, tile in tiles.items()
    }
    for op in plan.operations:
        if isinstance(op, la.ReduceLoad):
            arrays[op.src.name][rng.random(op.src.parent.shape) < 0.05] = np.nan
        for role, tile in op.tiles.items() if isinstance(op, la.Mma) else ():
            for name in {tile.name, f"{tile.name}_in"} & tiles.keys():
                arrays[name] = mma_oracle.random_operand(op, role, rng).astype(
                    numpy_dtype(tile.storage.element)
                )
    read = {tile.name for op in plan.operations for tile in op.reads}
    for name, tile in tiles.items():
        element = tile.storage.element
        if tile.storage.splat:
            arrays[name] = from_raw(
                np.full(tile.shape, tile.storage.value or 0, raw_dtype(element)), element
            )
        elif all_ones and name not in read:
            arrays[name] = from_raw(
                np.full(tile.shape, (1 << element.bits) - 1, raw_dtype(element)), element
            )
    return arrays


def numpy_answer(plan, before, starts):
    arrays = {name: array.copy() for name, array in before.items()}
    for op in plan.operations:
        seen = {role: viewed(tile, arrays[tile.name], starts) for role, tile in op.tiles.items()}
        if isinstance(op, la.Mma):
            wholes = {
                role: arrays[t.name].astype(int if role == "metadata" else float)
                for role, t in op.tiles.items()
            }
            arrays[op.d.name][...] = mma_oracle.expected(op, wholes)
        elif isinstance(op, la.ReduceLoad):
            seen["dst"][...] = seen["src"]
            extreme = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[op.reduce][
                op.propagate_nan
            ]
            seen["rows"][...] = extreme.reduce(
                np.abs(seen["src"]) if op.absolute else seen["src"], axis=1
            )
        else:  # an edit can move a window of TMA's past its tile, where it is clipped
            lacking = np.subtract(op.src.shape, seen["src"].shape)
            source = np.pad(seen["src"], [(0, count) for count in lacking])
            source = source[tuple(map(slice, seen["dst"].shape))]
            seen["dst"][...] = REDUCTIONS[op.reduce](seen["dst"], source) if op.reduce else source
    return arrays


def every_start(plan):
    spans = [span for op in plan.operations for tile in op.tiles.values() for span in tile.spans]
    ranges = {span.dynamic.name: span.dynamic.starts for span in spans if span.dynamic}
    return [
        dict(zip(ranges, starts, strict=True)) for starts in itertools.product(*ranges.values())
    ]


def assert_right(plan, run, rng):
    tiles = tiles_of(plan)
    given = [
        name
        for name, tile in tiles.items()
        if tile.storage.value is None
        and (isinstance(tile, la.GmemTile) or not plan.program.standalone)
    ]
    for starts, all_ones in itertools.product(every_start(plan), (False, True)):
        before = contents(plan, rng, all_ones)
        found, wanted = (
            run({name: before[name] for name in given} | starts),
            numpy_answer(plan, before, starts),
        )
        for name in given:
            expected = np.broadcast_to(wanted[name], found[name].shape)
            if computes(plan):  # a sum may end at either zero
                assert_array_equal(found[name].astype(np.float64), expected.astype(np.float64))
            else:
                assert_same_bits(found[name], expected)


def compiled(plan):
    """Runs a kernel as `simulate` does, but through the PTX that the CUDA compiler makes of it."""
    built, tiles = la.get_backend("cuda").compile(plan), tiles_of(plan)

    def run(inputs):
        arguments = [
            tiles[n].pack(inputs[n]) if n in tiles else np.int32([inputs[n]]) for n in built.params
        ]
        for at, name in enumerate(built.params):
            if name in tiles and tiles[name].multimem:
                arguments[at] = la.sim.Multimem([arguments[at]])
        results = zip(built.params, la.sim.run_ptx(built.ptx, arguments, strict=True), strict=True)
        return {
            n: tiles[n].unpack(data[0] if tiles[n].multimem else data)
            for n, data in results
            if n in tiles
        }

    return run


def signature(program):
    """What a caller of the generated function relies on."""
    buffers = [
        (buffer.name, buffer.space, buffer.alignment)
        for buffer in program.buffers
        if buffer.name[0] != "$"
    ]
    fragments = [
        (binding.name, len(binding.registers)) for binding in (*program.inputs, *program.outputs)
    ]
    return buffers, fragments, program.variables, program.cta_group


def outcome_of(text, original, rng):
    try:
        plan = la.Plan.from_json(text)
    except la.LayoutError as error:
        return "refused by verification" if "plan-wrong" in error.report.codes else "refused"
    assert signature(plan.program) == signature(original.program)
    assert_right(plan, lambda inputs: la.simulate(plan, inputs), rng)
    if plan.program == original.program:
        return "accepted, with the same program"
    la.get_backend("cuda").source(plan)
    if not plan.program.standalone:
        return "accepted, and simulated"
    assert_right(plan, compiled(plan), rng)
    return "accepted, and compiled"


@pytest.mark.compiler
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_edited_plan_is_refused_or_still_right(name):
    original, outcomes, failures = plan_of(name), Counter(), []
    assert (
        outcome_of(original.to_json(), original, np.random.default_rng(0))
        == "accepted, with the same program"
    )
    for seed in range(EDITS_OF_EACH_PLAN):
        text, edit = edited(name, random.Random(f"{name} {seed}"))
        try:
            with no_hang():
                outcomes[outcome_of(text, original, np.random.default_rng(seed))] += 1
        except (Exception, pytest.fail.Exception) as error:
            failures.append(
                f"seed {seed}, {edit}\n    {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            )
    print(f"{name}: {dict(outcomes)}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("name", ["two starts", "TMA multicast of bytes"])
def test_a_map_that_nothing_uses_leaves_its_buffer_a_pointer(name):
    document = json.loads(plan_of(name).to_json())
    unused = {"dtype": "u8", "dims": [16], "strides": [], "box": [16]}
    document["tensor_maps"] = [{"buffer": "src", "map": unused}]
    plan = la.Plan.from_json(json.dumps(document))
    assert "const void* src_gmem" in la.get_backend("cuda").source(plan)


def test_an_edited_plan_with_far_addresses_is_refused_or_still_right():
    original, outcomes = plan_of("far"), Counter()
    assert all(
        isinstance(each.address, FarAddress)
        for each in original.instructions
        if isinstance(each, Load)
    )
    # Only the pages that are written take memory.
    matrix = np.zeros(FAR.src.parent.shape, np.uint16)
    windows = {
        start: matrix[start : start + 2, -8:] for [start] in map(dict.values, every_start(original))
    }
    for number, window in enumerate(windows.values()):
        window[...] = np.arange(1, 17).reshape(2, 8) + 100 * number
    for seed in range(effort(300, 5000)):
        text, edit = edited("far", random.Random(seed))
        with no_hang():
            try:
                plan = la.Plan.from_json(text)
            except la.LayoutError as error:
                outcomes["jumps" in edit, "plan-wrong" in error.report.codes] += 1
                continue
            assert signature(plan.program) == signature(original.program), edit
            if plan.op == original.op:
                for start, window in windows.items():
                    assert_array_equal(
                        la.simulate(plan, {"src": matrix, "i": start})["dst"], window, edit
                    )
    assert outcomes[True, True], "no edit of a jump was left to verification"
