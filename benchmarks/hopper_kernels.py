"""Compiles the kernels that `hopper_times` times. It needs the peers, and no GPU.

python -m benchmarks.hopper_kernels kernels.json.gz
"""

from __future__ import annotations

import gzip
import itertools
import json
import re
import sys
from collections.abc import Iterator

import layoutalg as la
from benchmarks import choosing, conversions, triton_sources
from benchmarks.hopper_times import TARGET, Timed, repeating
from benchmarks.tile_programs import ordinary_programs, random_program

_CAPABILITY = 90
_MOSAICS_OWN_BYTES = 128
_MAKE = re.compile(r"\{ \.reg \.b64 p; mov\.b64 p, 256; ld\.volatile\.global\.b32 (\S+), \[p\]; \}")
_USE = re.compile(
    r"\{ \.reg \.b64 p; mov\.b64 p, 512; st\.volatile\.global\.b32 \[p\], (\S+); .*?\}"
)


def _in_a_loop(ptx: str, ending: str = "") -> str:
    """One addition makes each word, and one uses it. Several sums take turns, to hide their latency."""
    start, stop = _MAKE.search(ptx).start(), [*_USE.finditer(ptx)][-1].end()
    makers, users = itertools.cycle(range(8)), itertools.cycle(range(8, 16))

    def make(found: re.Match[str]) -> str:
        total = f"sum{next(makers)}"
        return f"add.f32 {total}, {total}, 0f3FC00000; mov.b32 {found[1]}, {total};"

    def use(found: re.Match[str]) -> str:
        total = f"sum{next(users)}"
        return f"add.f32 {total}, {total}, {found[1]};"

    body = _USE.sub(use, _MAKE.sub(make, ptx[start:stop]))
    return ptx[:start] + repeating(body + ending) + ptx[stop:]


def _conversions() -> Iterator[Timed]:
    for case in conversions.CASES:
        name, peer = "{} to {}, {} bits".format(*case), conversions.gluon_compile(case, _CAPABILITY)
        scratch = peer.metadata.shared
        # Ours end with the barrier that frees the scratch, which a loop would need of Gluon's too.
        ptx = _in_a_loop(peer.asm["ptx"], "bar.sync 0;" if scratch else "")
        yield Timed("conversions", name, "Gluon", ptx, shared_bytes=scratch)
        for side, budget in (("ours", scratch), ("ours, with any scratch", None)):
            plan = la.plan(case.copy(), target=TARGET, scratch_bytes=budget)
            ptx = _in_a_loop(conversions.our_ptx(case, plan.scratch_bytes, TARGET))
            in_loop = plan.cost.spent._replace(arithmetic=0)  # addresses are computed before it
            cost = la.CostModel().of(in_loop) + 2 * case.copy().src.registers
            room = plan.scratch_bytes + _MOSAICS_OWN_BYTES
            yield Timed("conversions", name, side, ptx, shared_bytes=room, cost=cost)


def _graphs() -> Iterator[Timed]:
    """Those with no MMA, since ours are Blackwell's."""
    unseen = {f"random {seed}": random_program(seed) for seed in choosing.UNSEEN_SEEDS}
    for name, graph in (ordinary_programs() | unseen).items():
        if any(node.kind == "mma" for node in graph.nodes):
            continue
        solution = la.solve(graph, target=TARGET, emitter="gluon")
        sources = triton_sources.gluon_kernel(solution), triton_sources.triton_kernel(graph)
        sizes = [tile.nbytes for tile in triton_sources.parameters(graph)]
        for side, source in zip(("ours", "Triton"), sources, strict=True):
            kernel = choosing.compiled(source, graph, _CAPABILITY)
            launch = 32 * graph.warps, kernel.metadata.shared, sizes
            yield Timed("graphs", name, side, kernel.asm["ptx"], *launch)


if __name__ == "__main__":
    with gzip.open(sys.argv[1], "wt") as file:
        json.dump([*_conversions(), *_graphs()], file)
