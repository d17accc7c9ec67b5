"""What the backends emit, on a real GPU: the conformance suite, reductions, and Pallas kernels."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from numpy.testing import assert_array_equal

import cuda_driver
import layoutalg as la
import layoutalg_cuda
import layoutalg_mosaic as lam
import random_reductions
from layoutalg.testing.conformance_cases import CASES
from layoutalg_mosaic import pallas as lap
from pallas_kernels import SEMANTICS, Pallas, swizzled
from tile_programs import USUAL, integers, random_program

pytestmark = pytest.mark.gpu
BACKENDS = (lam.MosaicBackend, layoutalg_cuda.CudaBackend)
NEED_BLACKWELL = (
    "tmem",
    "mma",
    "row-reductions",
    "cta-pair",
    "accumulate",
    "padded",
    "byte-matrices",
)
NEED_SEVERAL_GPUS = ("multimem",)


@pytest.fixture
def ptx_on_device(hopper, monkeypatch):
    """A compiled kernel runs on the GPU, where it would have run on the simulator."""
    monkeypatch.setattr(la.sim, "Gpu", lambda **_: hopper)
    monkeypatch.setattr(la.sim, "encode_tensor_map", cuda_driver.encode_tensor_map)
    with mock.patch.object(hopper, "launch", wraps=hopper.launch) as launch:
        yield
    launch.assert_called_once()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [name for name in CASES if not any(map(name.__contains__, NEED_BLACKWELL + NEED_SEVERAL_GPUS))],
)
def test_conformance(backend, case, ptx_on_device):
    assert la.testing.check_backend(backend, cases=[case], target="sm_90a").passed == (case,)


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_random_reduction(backend, seed, ptx_on_device):
    rng, chosen = random.Random(seed), backend()
    op = random_reductions.reduction(rng)
    while op.src.warps not in chosen.capabilities.warps:
        op = random_reductions.reduction(rng)
    numbers = random_reductions.numbers_for(op)
    expected = random_reductions.expected(op, numbers)
    result = chosen.compile(op, target="sm_90a").run({"x": numbers})["y"]
    assert_array_equal(result.astype(expected.dtype), expected)


@pytest.fixture
def unsimulated(monkeypatch):
    monkeypatch.setattr(lam, "simulated", contextlib.nullcontext)


@pytest.mark.parametrize("semantics", SEMANTICS)
@pytest.mark.parametrize("name", [name for name in USUAL if not name.startswith(("gemm", "atten"))])
def test_usual_programs_with_no_layouts(name, semantics, unsimulated):
    USUAL[name].check(semantics)


@pytest.mark.parametrize("seed", range(200))
def test_random_programs_with_no_layouts(seed, unsimulated):
    random_program(seed).check(SEMANTICS[seed % 2])


@pytest.mark.parametrize("semantics", SEMANTICS)
@pytest.mark.parametrize("start", [0, 24, 72])
def test_tma_in_pallas_clips_a_window(start, semantics, unsimulated):
    x = integers(np.float16, 100, 64)

    def body(x_ref, start_ref, out_ref, shared, barrier):
        lap.copy(x_ref.at[pl.ds(start_ref[0], 64)], shared, barrier, via="tma")
        plgpu.barrier_wait(barrier)
        lap.store(lap.load(shared.T, "WGMMA"), out_ref, source="WGMMA")

    wanted = np.pad(x, [(0, 64), (0, 0)])[start : start + 64].T
    scratch = [plgpu.SMEM((64, 64), x.dtype, transforms=swizzled(x.dtype)), plgpu.Barrier()]
    [found] = Pallas(semantics).run(body, [x, np.array([start], np.int32)], [wanted], scratch)
    assert_array_equal(found, wanted)
