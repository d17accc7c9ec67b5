"""Triton's kernels with tensor descriptors, made on the host and on the device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import layoutalg as la

pytestmark = pytest.mark.peers
triton = pytest.importorskip("triton")
tl = triton.language


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # else Triton warns

    def compile_(kernel, *types):
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), {})
        return triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 100, 32))

    return compile_


@triton.jit
def matmul(a, b, out, k):
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 64
    total = tl.zeros((128, 64), tl.float32)
    for at in range(0, k, 64):
        total = tl.dot(a.load([row, at]), b.load([at, column]), total)
    out.store([row, column], total)


def descriptor(array, meta):
    """The parameters that Triton's launcher makes of one descriptor: the map, the shape and the strides."""
    swizzle = (None, 32, 64, 128)[meta["swizzle"]]
    name, box = f"f{8 * array.itemsize}", meta["block_size"][::-1]
    tensor_map = la.hardware.TensorMap(name, array.shape[::-1], array.strides[:1], box, swizzle)
    return [la.sim.TensorMapArgument(tensor_map, array), *array.shape, array.shape[1], 1]


def test_a_pipelined_matmul_with_ragged_edges(compiled):
    kernel = compiled(matmul, "tensordesc<fp16[128,64]>", "tensordesc<fp16[64,64]>", "tensordesc<fp32[128,64]>", "i32")
    a, b = (np.random.default_rng(0).integers(-4, 5, shape) for shape in ((150, 296), (296, 72)))
    arrays = a.astype(np.float16), b.astype(np.float16), np.zeros((150, 72), np.float32)
    parameters = [descriptor(*each) for each in zip(arrays, kernel.metadata.tensordesc_meta, strict=True)]
    arguments = [*parameters[0], *parameters[1], *parameters[2], 296, 0, 0]
    for schedule in (None, 0):
        # Triton leaves out the fence that the manual asks for between an mbarrier and a load of TMEM.
        results = la.sim.run_ptx(kernel.asm["ptx"], arguments, grid=(2, 2), schedule=schedule, ignore=["missing-tmem-fence"])
        assert_array_equal(results[10], a @ b)


@triton.jit
def add_one(x, y, rows, columns):
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [32, 64])
    target = tl.make_tensor_descriptor(y, [rows, columns], [columns, 1], [32, 64])
    target.store([tl.program_id(0) * 32, 0], source.load([tl.program_id(0) * 32, 0]) + 1)


def test_descriptors_that_the_kernel_makes(compiled):
    kernel = compiled(add_one, "*fp16", "*fp16", "i32", "i32")
    x, scratch = np.arange(40 * 48, dtype=np.float16).reshape(40, 48), np.zeros(2 * kernel.metadata.global_scratch_size, np.uint8)
    assert_array_equal(la.sim.run_ptx(kernel.asm["ptx"], [x, 0 * x, 40, 48, scratch, 0], grid=2)[1], x + 1)
