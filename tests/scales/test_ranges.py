"""Quantisation at both ends of each format's range."""

import numpy as np
import pytest

import ml_dtypes

import layoutalg as la
from layoutalg.scales import dequantize, quantize

pytestmark = pytest.mark.filterwarnings("error")
MX_ERRORS = {"mxfp8": 2**-4, "mxfp8_e5m2": 2**-3, "mxfp6_e2m3": 2**-4, "mxfp6_e3m2": 2**-3, "mxfp4": 2**-2}


def gaussian(sigma):
    return np.random.default_rng(0).normal(0, sigma, (64, 128))


@pytest.mark.parametrize(
    ("format", "sigma", "reach"), [("nvfp4", 1e-4, 2688), ("nvfp4", 1e-3, 2688), ("mxfp4", 1e-42, 6)]
)
def test_tiny_values_get_a_warning_whose_advice_works(format, sigma, reach):
    x = gaussian(sigma)
    with pytest.warns(UserWarning, match=rf"scales-underflow.*tensor scale.*/ {reach},") as caught:
        quantize(x, format)
    assert [warning.filename for warning in caught] == [__file__]
    scale = float(abs(x).max()) / reach
    restored = dequantize(*quantize(x / scale, format)).astype(np.float64) * scale
    assert np.linalg.norm(restored - x) < 0.15 * np.linalg.norm(x)


def test_ordinary_weights_with_zeros_and_a_dead_row_get_none():
    x = gaussian(0.02)
    x[:32], x[32] = 0, 1e-9
    assert np.linalg.norm(dequantize(*quantize(x, "nvfp4")) - x) < 0.15 * np.linalg.norm(x)


@pytest.mark.parametrize("held", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_usual_tensor_scale_is_always_accepted(held):
    peaks = np.append(np.linspace(1, 4, 385), 2.90625).astype(held)[:, None]
    quotients = np.tile(peaks, 16) / (peaks / held(2688))
    assert quotients.astype(np.float64).max() > 2688
    np.testing.assert_array_equal(dequantize(*quantize(quotients, "nvfp4")), 2688)


def test_more_than_a_rounding_too_large_is_refused_with_both_numbers():
    with pytest.raises(la.LayoutError, match=r"2688\.01, and nvfp4 reaches 2688; .*tensor scale"):
        quantize(np.full((1, 16), 2688.01), "nvfp4")


@pytest.mark.parametrize("held", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("format", "error"), MX_ERRORS.items())
def test_the_largest_values_come_back_finite(held, format, error):
    largest = float(ml_dtypes.finfo(held).max)
    x = (np.array([[1, -1] * 16, [0.5, -0.25] * 16]) * largest).astype(held)
    np.testing.assert_allclose(dequantize(*quantize(x, format)), x.astype(np.float64), rtol=error)


def test_a_product_beyond_float32_is_refused():
    with pytest.raises(la.LayoutError, match="largest float32"):
        dequantize(*quantize(np.full((1, 32), 1e39), "mxfp8"))
