"""Copies with run-time row bounds, against NumPy."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings, strategies as st

import layoutalg as la
from copy_oracle import REDUCTIONS, assert_same_bits, compiled, random_array, viewed
from effort import effort
from layoutalg import testing
from layoutalg.ir.naming import with_names


@st.composite
def bounded_copies(draw):
    op = with_names(draw(testing.copies(effort((64, 8), None))))
    rows = op.dst.shape[0]
    step = draw(st.sampled_from([step for step in (1, 1, 1, 2, 8, 32) if rows % step == 0]))
    op = op.replace(rows=la.RowBounds("lo", "hi", step))
    assume(la.check(op).codes != ("reduce-vector",))  # a bound could part a pair
    bounds = st.sampled_from(range(0, rows + 1, step))
    return op, draw(st.lists(st.tuples(bounds, bounds).map(sorted), min_size=2, max_size=2))


def assert_copies_only_those_rows(op, bounds, run):
    rng, kernel = np.random.default_rng(0), la.Kernel.around(op)
    wholes = {
        tile.name: random_array(tile.parent, rng, op.reduce is not None)
        for tile in (op.src, op.dst)
    }
    if op.src.storage.splat:
        wholes[op.src.name][...] = (
            wholes[op.src.name].flat[0] if op.src.storage.value is None else 1
        )
    inputs = {
        span.dynamic.name: span.dynamic.max_start
        for span in (*op.src.spans, *op.dst.spans)
        if span.dynamic
    }
    for name, whole in wholes.items():
        if f"{name}_in" in kernel.tiles:
            inputs[f"{name}_in"] = whole
        elif isinstance(kernel.tiles[name], la.GmemTile):
            inputs[name] = whole
    for lo, hi in [*bounds, bounds[0][::-1]]:
        expected = wholes[op.dst.name].copy()
        new, old = (
            viewed(op.src, wholes[op.src.name], inputs)[lo:hi],
            viewed(op.dst, expected, inputs)[lo:hi],
        )
        old[...] = REDUCTIONS[op.reduce](old, new) if op.reduce else new
        outputs = run(kernel, inputs | {"lo": lo, "hi": hi})
        found = outputs.get(f"{op.dst.name}_out", outputs.get(op.dst.name))
        assert_same_bits(found, np.broadcast_to(expected, found.shape))


@settings(max_examples=effort(20, 100))  # at full size, an example takes seconds
@given(bounded_copies())
def test_only_the_rows_between_the_bounds_are_copied(case):
    plan = la.plan(la.Kernel.around(case[0]))
    assert_copies_only_those_rows(*case, lambda _, inputs: la.simulate(plan, inputs))


@pytest.mark.compiler
@pytest.mark.parametrize("backend", ["mosaic", "cuda"])
@settings(max_examples=effort(2, 20), phases=[Phase.generate])
@given(case=bounded_copies())
def test_compiled_copies_keep_to_their_rows(backend, case):
    assert_copies_only_those_rows(*case, lambda kernel, inputs: compiled(kernel, inputs, backend))
