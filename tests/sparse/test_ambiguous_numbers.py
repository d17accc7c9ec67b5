"""Integers that may be bits, numbers that float64 rounds, and signs that a type lacks."""

import numpy as np
import pytest

import ml_dtypes

import layoutalg as la
from layoutalg import sparse

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("dtype", "held", "bits"),
    [
        ("bf16", ml_dtypes.bfloat16, np.uint16),
        ("bf16", ml_dtypes.bfloat16, np.int16),
        ("f16", np.float16, np.uint16),
        ("tf32", np.float32, np.int32),
        ("e4m3", ml_dtypes.float8_e4m3fn, np.uint8),
        ("e2m1", ml_dtypes.float4_e2m1fn, np.uint8),
        ("s8", np.int8, np.uint8),
    ],
)
def test_pruning_what_may_be_bits_warns_at_the_callers_line(dtype, held, bits):
    weights = np.array([[4, 3, -1, -2] * 2]).astype(np.float32).astype(held)
    with pytest.warns(UserWarning, match=rf"bits-or-numbers.*bits of {np.dtype(held).name}.*\.view") as caught:
        sparse.prune(weights.view(bits), dtype)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(sparse.prune(weights, dtype), sparse.prune(weights.astype(np.float64), dtype))


def test_other_functions_say_when_they_take_bits_as_numbers():
    bits = np.full((1, 32), 2, np.uint8)
    for call in (
        lambda: sparse.pack(bits, "e2m1"),
        lambda: la.scales.quantize(bits.astype(np.uint16), "mxfp8"),
        lambda: la.scales.dequantize(bits, [[1.0]]),
    ):
        with pytest.warns(UserWarning, match="bits-or-numbers"):
            call()
    with pytest.raises(la.LayoutError, match=r"\.view\(bfloat16\)"):
        sparse.pack(np.array([0xBDCD], np.uint16), "bf16")


@pytest.mark.parametrize(
    ("held", "base"),
    [(np.int64, 2**53), (np.int64, 2**52), (np.int64, -(2**63)), (np.uint64, 2**64 - 4), (">i8", 2**60)],
)
@pytest.mark.parametrize(("dtype", "group", "unit"), [("bf16", 4, 1), ("tf32", 2, 1), ("e2m1", 8, 2)])
def test_large_integers_are_ranked_exactly(held, base, dtype, group, unit):
    rows = [[base + step for step in row] for row in np.random.default_rng(0).integers(0, 4, (50, group)).tolist()]
    for row, pruned in zip(rows, sparse.prune(np.array(rows, held), dtype).tolist(), strict=True):
        order = sorted(range(group // unit), key=lambda at: -sum(map(abs, row[at * unit : (at + 1) * unit])))
        assert pruned == [value * (at // unit in order[: len(order) // 2]) for at, value in enumerate(row)]


@pytest.mark.parametrize("size", [5e-324, 1.7e308])
def test_pairs_at_the_ends_of_float64_are_ranked(size):
    row = [0, 0, size, 0, size, size, size, size] if size > 1 else [0, 0, 0, 0, size, 0, 0, size]
    assert sparse.prune([row], "e2m1").tolist() == [[0] * 4 + row[4:]]


@pytest.mark.parametrize("held", [np.float32, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("negative", [-2.0, -0.0])
def test_a_negative_scale_is_refused_everywhere(held, negative):
    scales = np.ones((128, 4), held)
    scales[5, 1] = negative
    for call in (
        lambda: sparse.pack(scales, "ue4m3"),
        lambda: la.scales.scale_tile("gmem", 128, 64, 16, "ue4m3").pack(scales),
        lambda: la.scales.format_scales(scales, "ue4m3"),
        lambda: la.scales.dequantize(np.ones((128, 64)), scales.astype(ml_dtypes.float8_e4m3fn)),
    ):
        with pytest.raises(la.LayoutError, match=r"element \(5, 1\) .* sign bit"):
            call()
    assert sparse.pack(scales, "e4m3")[5, 1] >= 0x80
