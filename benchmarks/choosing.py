"""The solver beside Triton: the time to choose layouts, and what the kernel then spends.

Our layouts go through Gluon, so that both sides have Triton's back end, with its own conversions and
reductions. Each pair of kernels runs on the simulator, and must give the same results.
"""

from __future__ import annotations

import functools
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import layoutalg as la
from benchmarks import triton_sources
from benchmarks.measure import Row, report
from benchmarks.tile_programs import ordinary_programs, random_program
from layoutalg.backend import assemble
from layoutalg.backend.toolkit import nvidia_tool

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # else Triton warns
_FOLDER = tempfile.TemporaryDirectory()
os.environ["TRITON_CACHE_DIR"] = _FOLDER.name

import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402

UNSEEN_SEEDS = range(3000, 3030)  # the solver was tuned on seeds below 2000
_SHARED_ACCESS = re.compile(r"\b(?:ld|st|ldmatrix|stmatrix)\.\S*shared\S*")


class Figures(NamedTuple):
    """Passes are one warp's: its shuffles, its shared accesses by their words, and its conflicts."""

    passes: int
    barriers: int
    sectors: int
    instructions: int
    spills: int


def compiled(source: str, graph: la.Graph, capability: int = 100) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".py", dir=_FOLDER.name, delete=False) as file:
        file.write(source)  # Triton reads a kernel's source from its file
    kernel = runpy.run_path(file.name)["kernel"]
    tiles = triton_sources.parameters(graph)
    signature = {tile.name: f"*{triton_sources.TYPES[tile.dtype]}" for tile in tiles}
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(tiles))}
    front_end = GluonASTSource if kernel.is_gluon() else ASTSource
    return triton.compile(
        front_end(kernel, signature, {}, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": graph.warps},
    )


def _passes(ptx: str) -> int:
    passes = len(re.findall(r"\b(?:shfl\.sync|redux\.sync|movmatrix)", ptx))
    for opcode in _SHARED_ACCESS.findall(ptx):
        count = re.search(r"\.[vx](\d)\b", opcode)
        bits = 32 if "matrix" in opcode else int(re.findall(r"\d+$", opcode)[0])
        passes += -(-int(count[1] if count else 1) * bits // 32)
    return passes


def _sass_length(cubin: bytes) -> int:
    path = Path(_FOLDER.name, "kernel.cubin")
    path.write_bytes(cubin)
    command = [nvidia_tool("nvdisasm"), "-c", path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S", listing))


@functools.cache
def measured(source: str, graph: la.Graph) -> tuple[Figures, list[Any]]:
    """What a kernel spends, and its results on seeded inputs."""
    kernel, rng = compiled(source, graph), np.random.default_rng(0)
    ptx, tiles = kernel.asm["ptx"], triton_sources.parameters(graph)
    gpu = la.sim.Gpu()
    arrays = (rng.integers(1, 9, tile.shape) / (1 if tile.dtype == "u8" else 8) for tile in tiles)
    addresses = [gpu.allocate(tile.pack(array)) for tile, array in zip(tiles, arrays, strict=True)]
    arguments = addresses + [0] * (ptx.count(".param .") - len(tiles))  # Triton's scratch
    gpu.launch(ptx, arguments, 32 * graph.warps, shared_bytes=kernel.metadata.shared)
    results = [tile.unpack(gpu.read(at)) for tile, at in zip(tiles, addresses, strict=True)]
    built = assemble(ptx)
    figures = Figures(
        _passes(ptx) + sum(line.bank_conflicts for line in gpu.accesses) // graph.warps,
        len(re.findall(r"\b(?:bar|barrier)(?:\.cta)?\.sync", ptx)),
        sum(line.sectors for line in gpu.accesses),
        _sass_length(built.cubin),
        built.spill_bytes,
    )
    return figures, results


def compared(graph: la.Graph, costs: la.CostModel | None = None) -> tuple[Figures, Figures]:
    """Ours and Triton's."""
    solution = la.solve(graph, costs=costs, emitter="gluon")
    ours, found = measured(triton_sources.gluon_kernel(solution), graph)
    theirs, expected = measured(triton_sources.triton_kernel(graph), graph)
    for one, other in zip(found, expected, strict=True):  # sums are taken in other orders
        tolerance = 0.13 if one.itemsize == 1 else 0.01
        np.testing.assert_allclose(one.astype(float), other.astype(float), tolerance, 1e-3)
    return ours, theirs


def _row(name: str, ours: Figures, theirs: Figures) -> str:
    return f"| {name} | {' | '.join(f'{a} / {b}' for a, b in zip(ours, theirs, strict=True))} |"


def _total(title: str, pairs: Mapping[str, tuple[Figures, Figures]]) -> str:
    sides = zip(*pairs.values(), strict=True)
    totals = (Figures(*map(sum, zip(*side, strict=True))) for side in sides)
    return _row(f"**{title}**", *totals)


def layouts_report() -> Iterator[str]:
    """By the default costs, and by costs that never trade a sector for shared memory."""
    ordinary = ordinary_programs()
    unseen = {f"random {seed}": random_program(seed) for seed in UNSEEN_SEEDS}
    yield "| Ours / Triton's | Passes | Barriers | Global sectors | SASS | Spilled bytes |"
    yield "|---|---|---|---|---|---|"
    for suffix, costs in (("", None), (", sector=128", la.CostModel(sector=128))):
        for title, graphs in (("The 11", ordinary), ("30 random graphs", unseen)):
            pairs = {name: compared(graph, costs) for name, graph in graphs.items()}
            for name, (ours, theirs) in pairs.items():
                is_worse = ours.passes > theirs.passes or ours.sectors > theirs.sectors
                if is_worse or ours.spills:
                    yield _row(f"{name}{suffix}: falls short", ours, theirs)
                elif name not in unseen and not costs:
                    yield _row(name, ours, theirs)
            yield _total(title + suffix, pairs)


def _seconds() -> float:
    return sum(os.times()[2:4]) + time.process_time()  # with the assembler's


def _time_to_solve(graph: la.Graph) -> float:
    """With nothing cached."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("layoutalg.") else ():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    start = _seconds()
    la.solve(graph)
    return _seconds() - start


def _time_to_compile(graph: la.Graph) -> float:
    source, start = triton_sources.triton_kernel(graph), _seconds()
    compiled(source, graph)
    return _seconds() - start


def rows(seeds: range = range(2000, 2003)) -> list[Row]:
    def mean(measure: Any, operations: int) -> float:
        return sum(measure(random_program(seed, operations)) for seed in seeds) / len(seeds)

    mean(_time_to_solve, 5), mean(_time_to_compile, 5)  # imports
    ours = {operations: mean(_time_to_solve, operations) for operations in (20, 50, 200)}
    found = [
        Row(
            f"solve {count} operations",
            "Triton's compile",
            ours[count],
            mean(_time_to_compile, count),
            1,
        )
        for count in (50, 200)
    ]
    return [*found, Row("solve 200 operations", "15 solves of 20", ours[200], 15 * ours[20], 1)]


if __name__ == "__main__":
    for line in layouts_report() if "--layouts" in sys.argv else [report(rows())]:
        print(line, flush=True)
