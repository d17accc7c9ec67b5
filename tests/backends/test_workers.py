"""The compiler's process stays alive, is replaced when it fails, and is not asked for a kernel twice."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jax.experimental.mosaic.gpu as mgpu
import numpy as np
import pytest
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

import layoutalg as la
import layoutalg_mosaic as lam
from layoutalg_mosaic import workers

pytestmark = pytest.mark.compiler


def compiled(assembly):
    def body(context, out, scratch):
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], assembly, "", has_side_effects=True)
        mgpu.warpgroup_barrier()

    return lam.compile_ptx(body, (), np.zeros(4, np.float32))


def worker():
    return workers._workers[os.getpid(), (10, 0)]


def test_one_process_compiles_each_kernel_once(monkeypatch):
    monkeypatch.setattr(workers, "KERNELS_PER_PROCESS", -1)
    processes, served = set(), []
    for number in (1, 2, 1, 2):
        assert f"nanosleep.u32 {number};" in compiled(f"nanosleep.u32 {number};")
        processes.add(worker()._process.pid)
        served.append(worker()._served)
    assert len(processes) == 1
    assert [count - served[0] for count in served] == [0, 1, 1, 1]


def test_a_kernel_that_has_left_the_cache_compiles_again():
    texts = []
    for _ in range(2):
        workers._cached_dump.cache_clear()
        texts.append(compiled("nanosleep.u32 3;"))
    assert texts[0] == texts[1]


def test_a_failure_gives_its_reason_and_the_next_kernel_compiles():
    with pytest.raises(la.LayoutError, match="no_such_instruction") as caught:
        compiled("no_such_instruction;")
    assert caught.value.code == "compiler-failed"
    assert "nanosleep.u32 4;" in compiled("nanosleep.u32 4;")
    worker()._process.send_signal(signal.SIGKILL)
    worker()._process.wait()
    assert "nanosleep.u32 5;" in compiled("nanosleep.u32 5;")


def test_threads_get_their_own_kernels():
    lines = [f"nanosleep.u32 {number};" for number in range(10, 14)]
    with ThreadPoolExecutor(4) as pool:
        assert all(line in ptx for line, ptx in zip(lines, pool.map(compiled, lines), strict=True))
