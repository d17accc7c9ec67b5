"""Turns results of jax_suite.py into the record behind docs/trust.md: counts, causes and instruction forms.

    python scripts/jax_record.py RESULTS.jsonl...
    python scripts/trust_page.py

Each failure and hazard must have its cause in `CAUSES`, as read from the test's source and the PTX manual. Those that
have none are printed, and are counted as not classed.
"""

import argparse
import json
import re
import runpy
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RECORD = ROOT / "tests/support/calibration/records/jax-tests.json"
OURS, JAX, VERSIONS = "ours", "JAX's", "versions"


class Cause(NamedTuple):
    """`finding` matches a hazard's code and message, or a failure's outcome and message. `tests` lack their `test_`."""

    whose: str
    finding: str
    tests: str
    text: str


ANY = r"\w+"
CAUSES = (
    Cause(OURS, "timed out", ANY, "Compiling and simulating it took longer than the run's limit for a case."),
    Cause(
        VERSIONS,
        "failed TypeError: .*unexpected keyword argument|failed AttributeError: module 'jax",
        ANY,
        "The test uses a name or an argument that the wheel does not have.",
    ),
    Cause(
        JAX,
        "(failed .*)?access-out-of-bounds.*unpack::16b",
        "tmem_load_store",
        "TMEM is allocated for packed values, and then given an unpacked layout, which has twice the columns.",
    ),
    Cause(
        JAX,
        r"race \S+gpu_test.py:174,",
        ANY,
        "In the tests' `copy` helper, one thread reads shared memory that others wrote, with no barrier between.",
    ),
    Cause(
        JAX,
        "race|peer-not-running",
        "cluster_red_async",
        "`ClusterBarrier.arrive` has one thread arrive for a warpgroup, with no barrier first to cover the others.",
    ),
    Cause(
        JAX,
        "peer-not-running",
        "cluster_ref_read|tma_load_multicast",
        "A CTA can exit while another still uses its shared memory: the kernel does not end with a cluster barrier.",
    ),
    Cause(
        JAX,
        "async-not-awaited|peer-not-running",
        "mma_block_scaled_collective",
        "Scales are multicast to both CTAs, and only the first waits for its copy before the pair reads both.",
    ),
    Cause(
        JAX,
        "mbarrier-missed-phase",
        "tma_squeeze_indexing",
        "One thread reuses an mbarrier with no barrier first, so a slower warp can miss a phase and hang.",
    ),
    Cause(
        JAX,
        "missing-proxy-fence",
        "no_output",
        "TMA reads what ordinary stores wrote, with no `commit_smem` or other proxy fence between.",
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
        "profiler_warp_scope",
        "The profiler copies out its whole buffer, of which it has filled a part.",
    ),
    Cause(
        JAX,
        "read-of-unwritten-memory",
        "print|debug_print|copy_gmem_to_smem_with_multiple_gmem_indexers",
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
        if re.match(cause.finding, f"{label} {message}") and re.fullmatch(f"test_({cause.tests})", test_of(result)):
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
            outcomes["tests and wheel differ" if found[0][1].whose == VERSIONS else result["outcome"]] += 1
        for label, cause in found:
            for part, item in (("cases", result["case"]), ("found", label), ("tests", test_of(result))):
                by_cause[cause][part].add(item)
    causes = [
        {"whose": cause.whose, "cause": cause.text, "cases": len(seen["cases"])}
        | {part: sorted(seen[part]) for part in ("found", "tests")}
        for cause in (*CAUSES, NOT_CLASSED)
        if (seen := by_cause.get(cause))
    ]
    return {
        **{key: next(result[key] for result in results if key in result) for key in ("jax", "suite")},
        "methods tried": len({result["method"] for result in results}),
        "methods run": len({result["method"] for result in ran}),
        "skipped": len(results) - len(ran),
        "outcomes": dict(outcomes.most_common()),
        "causes": causes,
        "forms": dict(sorted(forms.items())),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path, help="a file for each target")
    read = runpy.run_path(str(ROOT / "scripts/jax_suite.py"))["Results"]
    runs = [list(read(path).records.values()) for path in parser.parse_args().results]
    RECORD.write_text(json.dumps({results[0]["target"]: record_of(results) for results in runs}, indent=1) + "\n")
