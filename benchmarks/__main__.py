"""Runs the benchmarks, and prints in Markdown the machine, one table of ratios to the peers, and the other tables."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from benchmarks.catalogue import entries, run
from benchmarks.measure import Row, report

PACKAGES = ("numpy", "jax", "triton", "nvidia-cutlass", "tensor-layouts")
SLOW = (
    "checkpoint",
    "devices",
    "growth",
    "kernels",
    "large_simulation",
    "layouts",
    "memory",
    "quality",
    "reductions",
    "warps",
)  # run only when named


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "an unknown processor"


def versions() -> Iterator[str]:
    yield f"{platform.python_implementation()} {platform.python_version()}"
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{package} {metadata.version(package)}"


def machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{processor()}, {cores} cores, {platform.machine()} {platform.system()}; {', '.join(versions())}"


def main() -> int:
    known = entries()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(known)}; all but {', '.join(SLOW)} by default",
    )
    names = parser.parse_args().names or [name for name in known if name not in SLOW]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]!r}; the choices are {', '.join(known)}")
    # An idle BLAS thread spins, and CPU time would count that as work.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rows: list[Row] = []
    tables: list[str] = []
    failed = False
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        # In a process of its own, no benchmark meets another's heap, threads or warm caches.
        with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
            try:
                result = pool.submit(run, known[name]).result()
            except Exception as error:  # the other benchmarks are still worth having
                print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
                failed = True
                continue
        if isinstance(result, str):
            tables.append(result)
        else:
            rows += result
    print(machine(), *([report(rows)] if rows else []), *tables, sep="\n\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
