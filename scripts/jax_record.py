"""Turns results of jax_suite.py into the record behind docs/trust.md: counts, causes and instruction forms.

    python scripts/jax_record.py RESULTS.jsonl...
    python scripts/trust_page.py

Each failure and hazard must have its cause in `CAUSES`, as read from the test's source and the PTX manual. Those that
have none are printed, and are counted as not classed. The distributed tests have a record of their own.
"""

import argparse
import json
import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RECORDS = ROOT / "tests/support/calibration/records"
OURS, JAX, VERSIONS = "ours", "JAX's", "versions"


class Cause(NamedTuple):
    """`finding` matches a hazard's code and message, or a failure's outcome and message.

    `tests` are patterns with spaces between them, for the methods' names without `test_`.
    """

    whose: str
    finding: str
    tests: str
    text: str


ANY = r"\w+"
CAUSES = (
    Cause(
        OURS,
        "timed out",
        ANY,
        "Compiling and simulating it took longer than the run's limit for a case.",
    ),
    Cause(
        OURS,
        "failed",
        "lowering serialize_uses_bytecode_format export_succeeds",
        "The test reads or exports the lowered program, in which `simulated` has put a callback for the kernel.",
    ),
    Cause(
        OURS,
        "failed AssertionError: Arrays are not equal",
        "realistic_matmul",
        "The test wants the very bits of XLA's product. The CPU and the simulator round their sums differently.",
    ),
    Cause(
        OURS,
        "failed AssertionError: np.int64",
        "dynamic_work_scheduling",
        "The test expects `try_cancel` never to fail while blocks wait. On a long queue, ours fails after 8 tiles.",
    ),
    Cause(
        VERSIONS,
        "failed (TypeError: .*unexpected keyword argument|AttributeError: module 'jax|.*captures non-scalar array)",
        ANY,
        "The test uses a name, an argument or a message that the wheel does not have.",
    ),
    Cause(
        JAX,
        "failed AssertionError: Not equal to tolerance rtol=1e-07, atol=5e-06",
        "mma_collective mma_collective_lhs_tmem wgmma_basic_float wgmma_transposes",
        "The reference is a float32 product on the host, whose own error is larger than the test's tolerance.",
    ),
    Cause(
        JAX,
        "failed AssertionError: Arrays are not equal",
        "e8m0_reciprocal",
        "The reference is computed by XLA, which on a CPU takes the subnormal 2⁻¹²⁷ for zero.",
    ),
    Cause(
        JAX,
        "(failed .*)?access-out-of-bounds.*unpack::16b",
        "tmem_load_store(_packed)?",
        "TMEM is allocated for packed values, and then given an unpacked layout, which has twice the columns.",
    ),
    Cause(
        JAX,
        "(failed .*)?access-out-of-bounds",
        "out_of_bounds_tma_reads program_id_in_block_spec",
        "A bulk copy with no tensor map, which nothing clips, goes past the end of an array.",
    ),
    Cause(
        JAX,
        r"race \S+gpu_test.py:174,",
        ANY,
        "In the tests' `copy` helper, one thread reads shared memory that others wrote, with no barrier between.",
    ),
    Cause(
        JAX,
        "race .*no barrier",
        "cluster_red_async",
        "`ClusterBarrier.arrive` has one thread arrive for a warpgroup, with no barrier first to cover the others.",
    ),
    Cause(
        JAX,
        "race .*too narrow",
        "cluster_ref_read async_store_smem_to_tmem_collective",
        "`ClusterBarrier.arrive` releases at the scope of a CTA, which does not show ordinary stores to another.",
    ),
    Cause(
        JAX,
        "race",
        "dynamic_work_scheduling",
        "The next `try_cancel` can overwrite a response that another CTA is still reading.",
    ),
    Cause(
        JAX,
        "race",
        "carry_accumulate replicated_layout",
        "Several warps store the same values to one place, while another reads it.",
    ),
    Cause(
        JAX,
        "peer-not-running",
        "cluster_ref_read tma_load_multicast",
        "A CTA can exit while another still uses its shared memory: the kernel does not end with a cluster barrier.",
    ),
    Cause(
        JAX,
        "async-not-awaited|peer-not-running",
        "mma_block_scaled_collective collective_scaled_matmul",
        "Scales are multicast to both CTAs, and only the first waits for its copy before the pair reads both.",
    ),
    Cause(
        JAX,
        "async-not-awaited|read-of-unwritten-memory",
        "tmem_alloc_within_warp_map async_copy_sparse_metadata_smem_to_tmem_warp_semantics",
        "The test is only of lowering, and never waits for its `tcgen05.cp`.",
    ),
    Cause(
        JAX,
        "mbarrier-missed-phase",
        "tma_squeeze_indexing",
        "One thread reuses an mbarrier with no barrier first, so a slower warp can miss a phase and hang.",
    ),
    Cause(
        JAX,
        "missing-proxy-fence|race .*asynchronous read",
        """no_output async_store_smem_to_tmem(_collective)? async_copy_sparse_metadata_smem_to_tmem_warp_semantics
        get_swap_with_(swizzle_transform|transforms) pointwise_kernel_with_tma tma_small_tile_store tma_with_1d_tiling
        warp_specialized_(smem_slice|tmem_slice|transpose) wgmma_kernel_with_tma""",
        "TMA or `tcgen05.cp` reads what ordinary stores wrote, with no `commit_smem` between.",
    ),
    Cause(
        JAX,
        "missing-proxy-fence .*after the read",
        "carry_accumulate",
        "A pipeline refills a buffer that threads have read, with no proxy fence between.",
    ),
    Cause(
        JAX,
        "missing-proxy-fence",
        "copy_gmem_to_smem_predicate copy_smem_to_gmem_predicate",
        "TMA overwrites what ordinary stores wrote, with no proxy fence for that memory between.",
    ),
    Cause(
        JAX,
        "missing-proxy-fence .*asynchronous read",
        "copy_tma multimem_store_tma remote_dma_dynamic_other_device_id",
        "TMA sends to a peer what ordinary stores wrote, with no `commit_smem` between.",
    ),
    Cause(
        JAX,
        "missing-proxy-fence .*for global memory",
        "remote_async_copy_add",
        "A peer's TMA reduces into what ordinary stores wrote, with a signal but no proxy fence between.",
    ),
    Cause(
        JAX,
        "peer-not-running .*may end its kernel",
        "multimem_(basic|load_reduce|red|store_registers)",
        "`SemaphoreRef.signal` has one thread signal for a warpgroup, with no barrier first to cover the others.",
    ),
    Cause(
        JAX,
        "peer-not-running .*may end its kernel",
        "remote_dma_dynamic_other_device_id",
        "The kernel writes to its peer, and neither device signals.",
    ),
    Cause(
        JAX,
        "missing-wgmma-fence",
        "wgmma_kernel_with_tma",
        "The dialect leaves the fence to a test that has none.",
    ),
    Cause(
        JAX,
        "read-of-unwritten-memory.*division by zero",
        "binary_op",
        "An integer is divided by zero, for which the manual promises no value.",
    ),
    Cause(
        JAX,
        "read-of-unwritten-memory",
        r"(with_)?profiler\w*",
        "The profiler copies out its whole buffer, of which it has filled a part.",
    ),
    Cause(
        JAX,
        "read-of-unwritten-memory",
        r"print debug_print async_prefetch copy_gmem_to_smem copy_gmem_to_smem_with_multiple_gmem_indexers\w*",
        "Memory that nothing wrote is copied to a result, or to a part of one, that the test does not look at.",
    ),
)
NOT_CLASSED = Cause("not classed", "", ANY, "Its cause has not been looked for.")


def test_of(result):
    return result["method"].rpartition(".")[2]


def findings(result):
    """Its failure and its hazards, each as a label and a message."""
    if result["outcome"] != "passed":
        yield result["outcome"], result.get("message", "")
    yield from ((hazard["code"], hazard["message"]) for hazard in result.get("hazards", ()))


def cause_of(result, label, message):
    for cause in CAUSES:
        is_of_test = any(
            re.fullmatch(f"test_{name}", test_of(result)) for name in cause.tests.split()
        )
        if is_of_test and re.match(cause.finding, " ".join([label, *message.split()])):
            return cause
    print(f"not classed: {result['case']}: {label} {message}")
    return NOT_CLASSED


def record_of(results):
    ran = [result for result in results if result["outcome"] != "skipped"]
    outcomes, forms, by_cause = Counter(), Counter(), defaultdict(lambda: defaultdict(set))
    for result in ran:
        found = [(label, cause_of(result, label, message)) for label, message in findings(result)]
        if not found:
            outcomes["passed"] += 1
            forms.update(result["forms"])
        elif result["outcome"] == "passed":
            outcomes["passed with a hazard"] += 1
        else:
            outcomes[
                "tests and wheel differ" if found[0][1].whose == VERSIONS else result["outcome"]
            ] += 1
        for label, cause in found:
            for part, item in (
                ("cases", result["case"]),
                ("found", label),
                ("tests", test_of(result)),
            ):
                by_cause[cause][part].add(item)
    causes = [
        {"whose": cause.whose, "cause": cause.text, "cases": len(seen["cases"])}
        | {part: sorted(seen[part]) for part in ("found", "tests")}
        for cause in (*CAUSES, NOT_CLASSED)
        if (seen := by_cause.get(cause))
    ]
    return {
        **{
            key: next(result[key] for result in results if key in result)
            for key in ("jax", "suite")
        },
        "methods tried": len({result["method"] for result in results}),
        "methods run": len({result["method"] for result in ran}),
        "skipped": len(results) - len(ran),
        "outcomes": dict(outcomes.most_common()),
        "causes": causes,
        "forms": dict(sorted(forms.items())),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path, help="a file for each target")
    read = runpy.run_path(str(ROOT / "scripts/jax_suite.py"))["Results"]
    runs = [list(read(path).records.values()) for path in parser.parse_args().results]
    name = "jax-distributed-tests" if runs[0][0].get("devices") else "jax-tests"
    (RECORDS / f"{name}.json").write_text(
        json.dumps({results[0]["target"]: record_of(results) for results in runs}, indent=1) + "\n"
    )
