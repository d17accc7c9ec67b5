"""Pallas kernels that reach other devices. test_several_devices.py runs these in a process that has eight."""

import dataclasses
import functools
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import xla_bridge
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import (
    all_gather_mgpu,
    collective_matmul_mgpu,
    reduce_scatter_mgpu,
)
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from numpy.testing import assert_array_equal

import layoutalg as la
import layoutalg_mosaic as lam
from layoutalg_mosaic import pallas as lap
from pallas_kernels import SEMANTICS, Pallas

ROW = np.zeros(128, np.float32)
ROWS = np.arange(256, dtype=np.float32)  # one for each of two devices
SEMAPHORE = plgpu.SemaphoreType.REGULAR
PARAMETERS = {field.name for field in dataclasses.fields(plgpu.CompilerParams)}


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def sharded(function, devices=2, in_specs=None, out_specs=None):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("x",))
    specs = {"in_specs": in_specs or jax.P("x"), "out_specs": out_specs or jax.P("x")}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))


def other():
    return 1 - jax.lax.axis_index("x")


def meet(semaphore):
    plgpu.semaphore_signal_multicast(semaphore, collective_axes="x")
    pl.semaphore_wait(semaphore, jax.lax.axis_size("x"), decrement=False)


def exchange(semaphore):
    pl.semaphore_signal(semaphore, device_id=other())
    pl.semaphore_wait(semaphore)


@plgpu.inline_mgpu()
def alias_fence(_):
    llvm.inline_asm(
        ir.Type.parse("!llvm.void"), [], "fence.proxy.alias;", "", has_side_effects=True
    )


def kernel_of(body, scratch=(SEMAPHORE,), out_type=ROW, **parameters):
    options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **parameters)
    return plgpu.kernel(body, out_type=out_type, scratch_types=scratch, compiler_params=options)


def hazards_of(kernel):
    with lam.simulated(on_hazard="collect") as run:
        sharded(kernel)(ROWS)
    return "\n".join(f"{problem.code}: {problem.message}" for problem in run.report.problems)


def swap(x, out, semaphore):
    plgpu.remote_ref(out, other())[...] = x[...]
    exchange(semaphore)


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize("semantics", SEMANTICS)
def test_our_stores_go_to_a_multicast_ref(semantics, devices):
    def body(x, splats, tiles, total, filled, stored):
        lap.store(jnp.full((64, 32), 10.0, jnp.float32), total, source=la.Splat())
        alias_fence()
        meet(filled)
        device = jax.lax.axis_index("x")
        splat, tile = jnp.full((64, 32), device + 0.5, jnp.float32), lap.load(x, "WGMMA")
        lap.store(splat, plgpu.multicast_ref(splats, "x").at[device], source=la.Splat())
        lap.store(tile, plgpu.multicast_ref(tiles, "x").at[device], source="WGMMA")
        lap.store(tile, plgpu.multicast_ref(total, "x"), source="WGMMA", reduce="add")
        lap.store(splat, plgpu.multicast_ref(total, "x"), source=la.Splat(), reduce="add")
        meet(stored)

    def program(x):
        each = np.zeros((devices, 64, 32), np.float32)
        kernel = Pallas(semantics).kernel(body, [each, each, each[0]], [SEMAPHORE, SEMAPHORE])
        return [result[None] for result in kernel(x[0])]

    x, halves = integers(devices, 64, 32), np.arange(devices)[:, None, None] + 0.5
    expected = halves, x, 10 + (x + halves).sum(axis=0)
    for found, wanted in zip(sharded(program, devices)(x), expected, strict=True):
        assert_array_equal(found, np.broadcast_to(wanted, found.shape))


def test_jaxs_own_store_of_a_tiled_array_to_all_devices():
    def body(_, out, semaphore):
        @pl.when(jax.lax.axis_index("x") == 0)
        def _():
            rows = plgpu.broadcasted_iota(np.int32, out.shape, 0, layout=plgpu.Layout.WGMMA)
            plgpu.multimem_store(rows, out, "x")

        exchange(semaphore)

    with lam.simulated():
        found = sharded(kernel_of(body, out_type=np.zeros((64, 8), np.int32)))(ROWS)
    assert np.asarray(found)[:, 0].tolist() == 2 * list(range(64))


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_jaxs_all_gather_and_reduce_scatter(devices):
    x = integers(devices * 32, 128)
    gather = functools.partial(all_gather_mgpu.all_gather, axis_name="x", tile_size=512)
    assert_array_equal(sharded(gather, devices)(x), np.tile(x, (devices, 1)))
    scatter = functools.partial(reduce_scatter_mgpu.reduce_scatter, axis_name="x")
    assert_array_equal(sharded(scatter, devices)(x), x.reshape(devices, 32, 128).sum(axis=0))


def test_jaxs_collective_matmul(monkeypatch):
    """The benchmark `devices` also checks it on 2 and 8."""
    a, b = integers(4 * 128, 128, dtype=np.float16), integers(128, 4 * 128, dtype=np.float16)
    config = collective_matmul_mgpu.TuningConfig(64, 64, 64, max_concurrent_steps=2)
    matmul = functools.partial(
        collective_matmul_mgpu.all_gather_lhs_matmul, axis_name="x", config=config
    )
    with lam.simulated("sm_90a", core_count=2), monkeypatch.context() as patch:
        for name in ("device_count", "local_device_count"):  # it insists on having them all
            patch.setattr(jax, name, lambda: 4)
        columns = jax.P(None, "x")
        found = sharded(matmul, 4, (jax.P("x"), columns), columns)(a, b)
    assert_array_equal(found, a.astype(np.float32) @ b.astype(np.float32))


def test_tma_to_and_from_peers_on_a_mesh_of_two_axes():
    def body(x, out, shared, barrier, semaphore):
        row, column = jax.lax.axis_index("x"), jax.lax.axis_index("y")
        below, beside = {"x": 1 - row}, {"y": jax.lax.rem(column + 1, 3)}
        plgpu.copy_gmem_to_smem(plgpu.remote_ref(x, below), shared, barrier)
        plgpu.barrier_wait(barrier)
        plgpu.copy_smem_to_gmem(shared, plgpu.remote_ref(out, beside))
        plgpu.wait_smem_to_gmem(0)
        for peer in (below, beside):
            pl.semaphore_signal(semaphore, device_id=peer)
        pl.semaphore_wait(semaphore, 2)

    x = integers(2, 3, 8, 64)
    scratch = [plgpu.SMEM((8, 32), x.dtype), plgpu.Barrier(), SEMAPHORE]
    kernel = kernel_of(
        lambda x, *refs: body(x.at[:, :32], *refs), scratch, out_type=x[0, 0, :, :32]
    )
    mesh, spec = (
        jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("x", "y")),
        jax.P("x", "y"),
    )
    program = jax.shard_map(
        lambda x: kernel(x[0, 0])[None, None],
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    assert_array_equal(jax.jit(program)(x), np.roll(x[::-1, :, :, :32], 1, axis=1))


def test_operands_keep_their_bits_in_a_loop_of_kernels():
    bits = np.arange(0x7F00, 0x8100, dtype=np.uint16)  # with NaNs and subnormals
    kernel = kernel_of(swap, out_type=np.zeros(256, jnp.bfloat16))

    def thrice(bits):
        def step(_, bits):
            return kernel(bits.view(jnp.bfloat16)).view(np.uint16)

        return jax.lax.fori_loop(0, 3, step, bits)

    assert_array_equal(sharded(thrice)(bits), np.roll(bits, 256))


def test_a_device_that_ends_too_soon():
    def body(x, out, semaphore):
        exchange(semaphore)
        plgpu.remote_ref(out, other())[...] = x[...]

    found = hazards_of(kernel_of(body))
    assert re.search(r"device (\d) may end its kernel before this write of .* on device \1", found)
    assert Path(__file__).name in found
    assert not hazards_of(kernel_of(swap))


@pytest.mark.parametrize("is_fenced", [False, True])
def test_reading_what_was_multicast(is_fenced):
    def body(x, rows, out, semaphore):
        own = plgpu.multicast_ref(rows, "x").at[jax.lax.axis_index("x")]
        lap.store(lap.load(x, "WG_STRIDED"), own, source="WG_STRIDED")
        meet(semaphore)
        if is_fenced:
            alias_fence()
        out[...] = rows[other()]

    found = hazards_of(kernel_of(body, out_type=[ROWS.reshape(2, 128), ROW]))
    assert not found if is_fenced else "no fence.proxy.alias" in found


@pytest.mark.skipif(
    "skip_device_barrier" not in PARAMETERS, reason="this JAX always has the barrier"
)
def test_skipping_the_barrier_with_no_handshake():
    assert "device 1 may not have started" in hazards_of(kernel_of(swap, skip_device_barrier=True))


@pytest.mark.skipif("collective_id" not in PARAMETERS, reason="this JAX has no barrier semaphores")
def test_skipping_the_barrier_with_a_handshake():
    def body(*refs):
        exchange(plgpu.get_barrier_semaphore().at[0])
        swap(*refs)

    assert not hazards_of(kernel_of(body, skip_device_barrier=True, collective_id=0))


@pytest.mark.skipif("collective_id" not in PARAMETERS, reason="this JAX has no barrier semaphores")
def test_barrier_semaphores_last_from_kernel_to_kernel():
    def signal(x, out):
        pl.semaphore_signal(plgpu.get_barrier_semaphore().at[3], device_id=other())
        out[...] = x[...]

    def wait(x, out):
        pl.semaphore_wait(plgpu.get_barrier_semaphore().at[3])
        out[...] = x[...]

    def program(second_id):
        first = kernel_of(signal, (), collective_id=0)
        second = kernel_of(wait, (), collective_id=second_id)
        return sharded(lambda x: second(first(x)))(ROWS)

    assert_array_equal(program(0), ROWS)
    with pytest.raises(la.LayoutError, match="the barrier semaphores"):
        program(1)


def forever(step):
    """A loop that the zeros of skipped kernels would never end."""
    return lambda x: jax.lax.while_loop(lambda x: x[0] < 1e9, step, x)


def test_a_deadlock_stops_a_loop():
    def body(x, out, semaphore):
        pl.semaphore_wait(semaphore)
        swap(x, out, semaphore)

    with pytest.raises(la.LayoutError, match=r"on device 0 waits for .* on device 1 waits for"):
        sharded(forever(kernel_of(body)))(ROWS)
    assert_array_equal(sharded(kernel_of(swap))(ROWS), np.roll(ROWS, 128))


def failing_on_device_1(x):
    @plgpu.kernel(out_type=ROW)
    def pick(x, at, out):
        out[...] = x[at[0]] + 1e8

    return pick(x[None], jax.lax.axis_index("x")[None] * 9)


def on_one_branch(_, x):
    x = jax.lax.cond(jax.lax.axis_index("x") == 1, failing_on_device_1, lambda x: x, x)
    return jax.lax.pmin(x, "x")


@pytest.mark.parametrize(
    "program",
    [
        forever(failing_on_device_1),
        forever(lambda x: jax.lax.pmin(failing_on_device_1(x), "x")),
        lambda x: forever(lambda x: 2 * x)(failing_on_device_1(x)),
        lambda x: jax.lax.fori_loop(0, 1100, on_one_branch, x),
    ],
    ids=["a loop", "with a collective", "with no kernel", "that must be left to end"],
)
def test_a_failure_on_one_device_reaches_the_caller(program):
    with pytest.raises(la.LayoutError) as caught:
        sharded(program)(ROWS)
    assert caught.value.code == "access-out-of-bounds"


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its kernels cannot take a jax.Ref")
def test_the_example(capsys, monkeypatch):
    example = Path(__file__).parents[2] / "examples/pallas_all_reduce_matmul.py"
    monkeypatch.setattr(sys, "argv", [example.name, "Warpgroup", "8"])
    runpy.run_path(str(example), run_name="__main__")
    assert "equals NumPy's, with no hazard" in capsys.readouterr().out


def test_several_processes_are_refused(monkeypatch):
    traced = sharded(kernel_of(swap)).trace(ROWS)
    monkeypatch.setattr(xla_bridge, "process_count", lambda *_: 2)
    with pytest.raises(la.LayoutError, match="a program of several processes"):
        traced.lower()


def test_nvshmem_is_refused():
    def body(context, out, _):
        context.device_id()

    with pytest.raises(la.LayoutError, match="uses NVSHMEM"):
        lam.compile_ptx(body, (), ROW)
