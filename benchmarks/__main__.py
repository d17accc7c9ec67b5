"""Runs the benchmarks, and prints the machine and one Markdown table of layoutalg beside its peers."""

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

from benchmarks.measure import Row, report, rows_of

PACKAGES = ("numpy", "jax", "triton", "nvidia-cutlass", "tensor-layouts")


def benchmark_names() -> list[str]:
    """The modules here that define `rows()`. They are not imported, since each loads its own peers."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in paths if "\ndef rows(" in path.read_text(encoding="utf-8")]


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
    known = benchmark_names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default, all")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]!r}; the choices are {', '.join(known)}")
    rows: list[Row] = []
    failed = False
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        # In a process of its own, no benchmark meets another's heap, threads or warm caches.
        with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
            try:
                rows += pool.submit(rows_of, name).result()
            except Exception as error:  # the other benchmarks' rows are still worth having
                print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
                failed = True
    print(machine(), report(rows), sep="\n\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
