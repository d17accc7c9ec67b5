"""Each wait, fence, barrier and `expect_tx` of JAX's Blackwell matmul is deleted in turn."""

import contextlib
import functools
import linecache
import re
from collections import Counter
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as matmul

import layoutalg as la
import layoutalg_mosaic as lam
from effort import LONG
from layoutalg.sim.ptx.syntax import parse

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(
        jax.__version_info__ < (0, 12),
        reason="earlier versions synchronise this kernel differently",
    ),
]
# What is put in each one's place. A wait becomes one that has passed, and an arrival announces no bytes.
DELETIONS = {
    r"\b(bar|barrier)(\.warp)?\.sync[^;]*;": "",
    r"\bbarrier\.cluster\.arrive[^;]*;[^;]*barrier\.cluster\.wait[^;]*;": "",
    r"\bmbarrier\.try_wait\S*\s+([%\w]+),[^;]*;": r"mov.pred \1, 1;",
    r"\bmbarrier\.arrive\.expect_tx([^;]*\]),[^;]*;": r"mbarrier.arrive\1;",
    r"\bcp\.async\.bulk\.wait_group[^;]*;": "",
    r"\btcgen05\.(wait|fence)::[^;]*;": "",
    r"(?<![.\w])fence\.[^;]*;": "",
}


@functools.cache
def recorded(ctas):
    """The PTX, and a function that gives the hazards of a variant. One cluster takes four tiles, and reuses all."""
    config = matmul.TuningConfig(
        tile_m=128,
        tile_n=64,
        tile_k=64,
        max_concurrent_steps=2,
        collective=ctas == 2,
        epilogue_tile_n=16,
    )
    chance = np.random.default_rng(0)
    a, b = (
        chance.integers(-2, 3, shape).astype(np.float16)
        for shape in ((128 * ctas, 128), (128, 256 * ctas))
    )
    with (
        mock.patch.object(
            la.sim.Gpu, "allocate", autospec=True, side_effect=la.sim.Gpu.allocate
        ) as allocate,
        mock.patch.object(
            la.sim.Gpu, "launch", autospec=True, side_effect=la.sim.Gpu.launch
        ) as launch,
        lam.simulated(core_count=ctas, on_hazard="collect"),
    ):
        np.testing.assert_array_equal(matmul.matmul_kernel(a, b, config), a @ b)
    (_, ptx, *arguments), geometry = launch.call_args

    @functools.cache
    def hazards(text, strict=False):
        gpu = la.sim.Gpu(core_count=ctas, max_steps=20_000, profile=False, strict=strict)
        for (_, *buffer), named in allocate.call_args_list:
            gpu.allocate(*buffer, **named)
        with contextlib.suppress(la.LayoutError):  # the report has it too
            gpu.launch(text, *arguments, **geometry)
        return {
            (each.code, *re.findall(r"line (\d+) \(", each.message)[:2])
            for each in gpu.report.problems
        }

    return ptx, hazards


class Deletion(NamedTuple):
    opcode: str
    call: str  # on the kernel's source line; "" in the code that Mosaic GPU and the scheduling loop put around it
    found: re.Match
    replacement: str


def deletions(ptx):
    statements = parse(ptx)[0].statements
    sources = {each.line: each.source for each in statements}
    start = next(each.line for each in statements if "try_cancel" in each.opcode)
    stop = next(each.line for each in statements if "query_cancel" in each.opcode)
    for pattern, replacement in DELETIONS.items():
        for found in re.finditer(pattern, ptx):
            line = ptx.count("\n", 0, found.start()) + 1
            file, _, number = ((start < line < stop and sources[line]) or ":0").rpartition(":")
            call = re.search(r"\w+\((\w+_barrier)?", linecache.getline(file, int(number)))
            opcode = re.match(
                r"[\w.:]+?(?=\.parity|\.release\.cta|\.sync_|\.shared|\.relaxed|[\s;])", found[0]
            )[0]
            yield Deletion(opcode, call[0].rstrip("(") if call else "", found, replacement)


def without(ptx, chosen):
    """Every other instruction keeps its line."""
    for _, _, found, replacement in sorted(chosen, key=lambda each: -each.found.start()):
        ptx = (
            ptx[: found.start()]
            + found.expand(replacement)
            + "\n" * found[0].count("\n")
            + ptx[found.end() :]
        )
    return ptx


def verdict(ctas, *chosen):
    ptx, hazards = recorded(ctas)
    text = without(ptx, chosen)
    if hazards(text) - hazards(ptx):
        return "reported"
    return "strict" if hazards(text, strict=True) - hazards(ptx, strict=True) else "redundant"


# The deletions that a default run does not report, with one CTA and with a pair.
UNREPORTED = {
    # Pallas puts one on each side of many operations, so another barrier or wait lies between the
    # same accesses. Those of the prologue and of the two warps' branch guard no access.
    ("redundant", "bar.sync"): (25, 41),
    # The last one. The wait before it has heard from every warpgroup of both CTAs.
    ("redundant", "barrier.cluster.arrive"): (0, 1),
    # A tile's first wait covers the previous tile's last two stores. So do that tile's last wait
    # and the wait after this tile's first store, which otherwise has nothing left to cover.
    ("redundant", "cp.async.bulk.wait_group.read"): (2, 2),
    # For a free accumulator: there are two, and the scheduling loop keeps all warpgroups within
    # two tiles. After the last tile: the final barrier follows. In one CTA, for a `try_cancel`
    # slot to be read: both warpgroups also arrive at its mbarrier for each tile.
    ("redundant", "mbarrier.try_wait"): (3, 2),
    # They are in the warp that issues TMA loads, which runs no tcgen05 instruction that needs them.
    ("redundant", "tcgen05.fence::after_thread_sync"): (2, 2),
    # The simulator lets either order the read of a `try_cancel` response before the next, but in
    # a pair only the releasing one. The manual's pattern has both.
    ("redundant", "fence.proxy.async::generic.acquire"): (1, 1),
    ("redundant", "fence.proxy.async::generic.release"): (1, 0),
    # With one CTA, `bar.sync` publishes the mbarriers.
    ("redundant", "fence.mbarrier_init.release.cluster"): (1, 0),
    # A tile's last wait, without which a store is still reading at the exit. Then the fence before
    # the accumulator is loaded, and the two around its handing back.
    ("strict", "cp.async.bulk.wait_group.read"): (1, 1),
    ("strict", "tcgen05.fence::after_thread_sync"): (2, 2),
    ("strict", "tcgen05.fence::before_thread_sync"): (1, 1),
}


@pytest.mark.skipif(not LONG, reason="it runs the kernel about 100 times")
@pytest.mark.parametrize(("ctas", "total"), [(1, 58), (2, 85)])
def test_every_deletion_is_reported_or_known_to_be_redundant(ctas, total):
    verdicts = Counter((verdict(ctas, each), each.opcode) for each in deletions(recorded(ctas)[0]))
    unreported = Counter({key: count for key, count in verdicts.items() if key[0] != "reported"})
    assert unreported == Counter({key: counts[ctas - 1] for key, counts in UNREPORTED.items()})
    assert verdicts.total() == total


@pytest.mark.parametrize(
    ("opcode", "call", "expected"),
    [
        ("mbarrier.try_wait", "barrier_wait(consumed_barrier", "reported"),
        ("mbarrier.try_wait", "barrier_wait(ab_tma_barrier", "reported"),
        ("mbarrier.arrive.expect_tx", "copy_gmem_to_smem", "reported"),
        ("tcgen05.wait::ld", "wait_load_tmem", "reported"),
        ("fence.proxy.async", "commit_smem", "reported"),
        # Those that stand in for each other.
        ("bar.sync", ("async_load_tmem", "commit_smem"), "reported"),
        ("cp.async.bulk.wait_group", "wait_smem_to_gmem", "reported"),
        ("fence.proxy.async::generic", "", "reported"),
    ],
)
def test_deleting_all_of_one_sort_is_reported(opcode, call, expected):
    ptx, hazards = recorded(1)
    assert not hazards(ptx)
    chosen = [
        each
        for each in deletions(ptx)
        if each.opcode.startswith(opcode) and each.call.startswith(call)
    ]
    assert verdict(1, *chosen) == expected


@pytest.mark.skipif(not LONG, reason="it compiles a second kernel")
@pytest.mark.parametrize("opcode", ["fence.mbarrier_init", "barrier.cluster"])
def test_a_pair_needs_its_first_barrier_and_the_fence_before_it(opcode):
    assert (
        verdict(
            2, next(each for each in deletions(recorded(2)[0]) if each.opcode.startswith(opcode))
        )
        == "reported"
    )


@pytest.mark.skipif(not LONG, reason="it compiles a second kernel")
def test_a_pair_needs_its_last_wait_or_its_last_cluster_barrier():
    found = list(deletions(recorded(2)[0]))
    wait, barrier = (
        [each for each in found if each.opcode == opcode][-1]
        for opcode in ("mbarrier.try_wait", "barrier.cluster.arrive")
    )
    assert (verdict(2, wait), verdict(2, barrier), verdict(2, wait, barrier)) == (
        "redundant",
        "redundant",
        "reported",
    )
