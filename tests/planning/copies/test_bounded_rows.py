"""`Copy(rows=...)`: what it touches, what it costs, and what verification sees."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import layoutalg as la

ROWS = la.RowBounds("lo", "hi")
X = la.Fragment((128, 16), "f32", "TCGEN05")
TMEM, SHARED = la.TmemTile((128, 16), "f32"), la.SmemTile((128, 16), "f32")


def test_a_store_to_shared_memory_reads_nothing():
    assert set(la.plan(la.Copy(X, SHARED, rows=ROWS)).counts()) <= {"st.shared", "selp"}


def test_only_a_store_whose_bounds_can_cut_its_lanes_rewrites_tmem():
    anywhere, by_quarters = (
        la.plan(la.Copy(X, TMEM, rows=la.RowBounds("lo", "hi", step))) for step in (1, 32)
    )
    assert anywhere.needs_sole_warpgroup
    assert not la.plan(anywhere.op.replace(exclusive=True)).needs_sole_warpgroup
    assert not by_quarters.needs_sole_warpgroup
    assert set(by_quarters.counts()) == {"tcgen05.st"}


@pytest.mark.parametrize(("lo", "hi"), [(0, 24), (0, 5), (14, 23)])
def test_a_tmem_load_that_is_widened_past_its_view(lo, hi):
    source = la.TmemTile((32, 12), "u8", packing=4, name="a")[1:25, 8:]
    everywhere = la.Tiled(
        ((4,),), warp_dims=(la.Replicated(4),), lane_dims=(la.Replicated(32),), vector_dim=-1
    )
    target = la.Fragment((24, 4), "u8", everywhere, name="b")
    a, b = np.arange(32 * 12).astype(np.uint8).reshape(32, 12), np.zeros((24, 4), np.uint8)
    op = la.Copy(source, target, rows=la.RowBounds("lo", "hi"))
    found = la.simulate(op, {"a": a, "b": b, "lo": lo, "hi": hi})["b"]
    b[lo:hi] = a[1:25, 8:][lo:hi]
    assert_array_equal(found, b)


def test_fixed_rows_that_cut_their_lanes_rewrite_tmem_too():
    assert la.plan(la.Copy(X[:40], TMEM[:40])).needs_sole_warpgroup
    assert not la.plan(la.Copy(X[:64], TMEM[:64])).needs_sole_warpgroup


@pytest.mark.parametrize("split", [0, 1])
def test_each_cta_of_a_pair_counts_the_pairs_rows(split):
    shape = (256, 16) if split == 0 else (128, 32)
    source, result = (la.GmemTile(shape, "f32", name=name) for name in ("source", "result"))
    shared, tmem = (
        kind(shape, "f32", cta_split=split, name=kind.__name__)
        for kind in (la.SmemTile, la.TmemTile)
    )
    kernel = la.Kernel(
        [la.Copy(*pair, rows=ROWS) for pair in ((source, shared), (shared, tmem), (tmem, result))]
    )
    numbers = np.arange(1, 1 + source.size, dtype=np.float32).reshape(shape)
    expected = np.zeros_like(numbers)
    expected[37:-9] = numbers[37:-9]
    assert_array_equal(
        la.simulate(kernel, {"source": numbers, "lo": 37, "hi": shape[0] - 9})["result"], expected
    )


def test_rows_that_only_a_bounded_copy_wrote_cannot_all_be_read():
    outside, shared = la.GmemTile(X.shape, "f32", name="outside"), SHARED.replace(name="shared")
    kernel = la.Kernel([la.Copy(outside, shared, rows=ROWS), la.Copy(shared, outside)])
    assert la.check(kernel).codes == ("read-before-write",)


def test_a_bound_cannot_part_a_pair_that_one_instruction_reduces():
    halves, total = la.Fragment((128, 16), "f16", "TCGEN05"), la.GmemTile((16, 128), "f16").T
    assert la.check(la.Copy(halves, total, "max", rows=ROWS)).codes == ("reduce-vector",)
    assert la.plan(la.Copy(halves, total, "max", rows=la.RowBounds("lo", "hi", 2))).report.ok


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: la.RowBounds("n", "n"), "different names"),
        (lambda: la.RowBounds("thread", "hi"), "a name other than"),
        (lambda: la.Copy(X, SHARED, rows=("lo", "hi")), "must be a RowBounds"),
        (lambda: la.Copy(X, SHARED, rows=la.RowBounds("lo", "hi", 48)), "cannot reach row 128"),
        (
            lambda: la.Copy(SHARED, la.GmemTile(X.shape, "f32"), via="tma", rows=ROWS),
            "goes through registers",
        ),
        (
            lambda: la.plan(la.Copy(X.replace(name="lo"), SHARED, rows=ROWS)),
            "both a row bound and a tile",
        ),
    ],
)
def test_bad_bounds_are_named(make, words):
    with pytest.raises(la.LayoutError, match=words):
        make()


def row_tests(value):
    """Each `(lo < a) & (b < hi)` in a stored plan."""
    if (
        isinstance(value, list)
        and value[:1] == ["&"]
        and isinstance(value[1], list)
        and value[1][1] == "lo"
    ):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from row_tests(part)


EDITS = {
    "no test": lambda test: test.__setitem__(slice(None), ["+", 1, 0]),
    "lo off by one": lambda test: test[1].__setitem__(2, ["+", test[1][2], 1]),
    "hi off by one": lambda test: test[2].__setitem__(1, ["+", test[2][1], 1]),
    "no lower bound": lambda test: test.__setitem__(1, 1),
    "another row": lambda test: test.__setitem__(
        slice(1, None),
        [["<", "lo", ["+", ["^", test[2][1], 32], 1]], ["<", ["^", test[2][1], 32], "hi"]],
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    "pair", [(X, SHARED), (SHARED, X), (X, X.replace(layout="WGMMA"))], ids=["st", "ld", "selp"]
)
def test_a_stored_plan_with_a_wrong_test_is_refused(pair, edit):
    plan = la.plan(la.Copy(*pair, rows=ROWS))
    stored = json.loads(plan.to_json())
    assert la.Plan.from_json(json.dumps(stored)) == plan
    EDITS[edit](next(row_tests(stored["instructions"])))
    with pytest.raises(la.LayoutError, match="plan-wrong"):
        la.Plan.from_json(json.dumps(stored))


def test_a_tmem_store_that_skips_its_last_lane_is_refused():
    stored = json.loads(la.plan(la.Copy(X, TMEM, rows=ROWS)).to_json())
    test = next(row_tests([each for each in stored["instructions"] if each["type"] == "TmemStore"]))
    test[1][2] = ["+", test[1][2], -1]
    with pytest.raises(la.LayoutError, match="plan-wrong"):
        la.Plan.from_json(json.dumps(stored))
