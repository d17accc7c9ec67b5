"""The cost model beside a Hopper GPU: its weights, its totals, and what it chooses beside the peers.

python -m benchmarks.hopper_times kernels.json.gz

`hopper_kernels` writes that file. This side needs only the GPU's driver.
"""

from __future__ import annotations

import gzip
import json
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import layoutalg as la
from layoutalg.hardware.costs import BARRIER, ISSUE, SHUFFLE
from tests.support.cuda_driver import Device

TARGET = "sm_90a"
_TURNS, _RUNS = 200, 5
_FULL = 48  # blocks for each SM: several times as many as it holds
_GRAPH_BLOCKS, _TILES_IN_L2 = 32768, 64
_FOUR_PASSES = la.Spending(instructions=1, passes=4)
_ADD = "add.f32 sum{0}, sum{0}, x;"  # or the assembler would drop what gives `x`
_ADD_THE_REST = "lop3.b32 y0, y0, y1, y2, 0x96; add.f32 sum{0}, sum{0}, y0;"
_FOUR = "{{sum{0}, sum{1}, sum{2}, sum{3}}}"
_LOAD = f"ld.relaxed.gpu.global.v4.b32 {{{{x, y0, y1, y2}}}}, [PLACE]; {_ADD} {_ADD_THE_REST}"
_STORE = f"st.relaxed.gpu.global.v4.b32 [PLACE], {_FOUR};"


def _global(sectors: int, lines: int) -> la.Spending:
    return la.Spending(instructions=1, sectors=sectors, lines=lines)


# `{0}` to `{3}` stand for the numbers of four neighbouring registers.
_INSTRUCTIONS = {
    "`add.f32`": ("add.f32 sum{0}, sum{0}, selector;", ISSUE),
    "`prmt`": ("prmt.b32 sum{0}, sum{0}, word, selector;", ISSUE),
    "`shfl`": (f"shfl.sync.bfly.b32 x, sum{{0}}, 1, 31, -1; {_ADD}", SHUFFLE),
    "`redux`": (f"redux.sync.add.u32 x, sum{{0}}, -1; {_ADD}", SHUFFLE),
    "`movmatrix`": (f"movmatrix.sync.aligned.m8n8.trans.b16 x, sum{{0}}; {_ADD}", SHUFFLE),
    "`ld.shared.b32`": (f"ld.volatile.shared.b32 x, [word]; {_ADD}", SHUFFLE),
    "The same, four lanes to a bank": (f"ld.volatile.shared.b32 x, [row]; {_ADD}", _FOUR_PASSES),
    "`st.shared.v4.b32`": (
        f"st.volatile.shared.v4.b32 [row], {_FOUR};",
        _FOUR_PASSES,
    ),
    "`bar.sync`": ("bar.sync 0;", BARRIER),
    "A global load of 4 whole lines": (_LOAD.replace("PLACE", "dense"), _global(16, 4)),
    "The same 16 sectors, each in another line": (
        _LOAD.replace("PLACE", "spread"),
        _global(16, 16),
    ),
    "A global store of 4 whole lines": (_STORE.replace("PLACE", "dense"), _global(16, 4)),
    "The same, each sector in another line": (_STORE.replace("PLACE", "spread"), _global(16, 16)),
    "A global store of 2 sectors": ("st.relaxed.gpu.global.b16 [narrow], sum{0};", _global(2, 1)),
}
_COPIES_IN_A_TURN = 64
_REGIONS, _REGION_BYTES = 1024, 8192  # of global memory, which stay in the L2 cache


class Timed(NamedTuple):
    """`sizes` has the bytes of the tile behind each pointer, and `cost` the model's for one turn."""

    group: str
    name: str
    side: str
    ptx: str
    threads: int = 128
    shared_bytes: int = 0
    sizes: Sequence[int] = ()
    cost: int = 0


def repeating(body: str) -> str:
    """A loop around `body`, which may use `sum0` to `sum15`.

    A store that never runs keeps them alive. They differ between lanes, or the assembler would drop
    their shuffles.
    """
    sums = [f"sum{at}" for at in range(16)]
    return f"""{{ .reg .b32 turn, sum<16>; .reg .pred more; .reg .b64 nowhere;
      mov.u32 turn, %tid.x;
      {" ".join(f"mov.u32 {each}, %clock; add.u32 {each}, {each}, turn;" for each in sums)}
      mov.u32 turn, 0;
      again: .pragma "nounroll";
      {body}
      add.u32 turn, turn, 1; setp.lt.u32 more, turn, {_TURNS}; @more bra again;
      mov.u32 turn, %ctaid.z; setp.ne.u32 more, turn, 0; cvt.u64.u32 nowhere, turn;
      {" ".join(f"@more st.volatile.global.b32 [nowhere], {each};" for each in sums)} }}"""


def _instructions() -> Iterator[Timed]:
    for name, (text, spent) in _INSTRUCTIONS.items():
        step = 4 if "{3}" in text else 1
        firsts = (step * at % 16 for at in range(_COPIES_IN_A_TURN))
        copies = [text.format(*range(first, first + 4)) for first in firsts]
        ptx = f""".version 8.0
          .target {TARGET}
          .address_size 64
          .entry one(.param .u64 memory) {{
          .reg .b32 x, y<3>, selector, word, row; .reg .b64 dense, spread, narrow; .shared .align 16 .b8 room[2048];
          mov.u32 selector, %tid.x; mov.u32 row, room;
          mad.lo.u32 word, selector, 4, row; mad.lo.u32 row, selector, 16, row;
          ld.param.u64 dense, [memory]; mov.u32 x, %ctaid.x; and.b32 x, x, {_REGIONS - 1};
          mad.wide.u32 dense, x, {_REGION_BYTES}, dense; mad.wide.u32 narrow, selector, 2, dense;
          shr.u32 x, selector, 1; mad.wide.u32 spread, x, 96, dense;
          mad.wide.u32 spread, selector, 16, spread; mad.wide.u32 dense, selector, 16, dense;
          {repeating(" ".join(copies))} }}"""
        yield Timed("instructions", name, "ours", ptx, cost=la.CostModel().of(spent))


def _tile_for_each_block(kernel: Timed, tiles: int) -> str:
    """The PTX, in which block `b` works on tile `b % tiles` behind each pointer."""

    def moved(found: re.Match[str]) -> str:
        if int(found[2]) >= len(kernel.sizes):  # Triton's scratch
            return found[0]
        return f"""{found[0]} {{ .reg .b32 tile; mov.u32 tile, %ctaid.x; and.b32 tile, tile, {tiles - 1};
          mad.wide.u32 {found[1]}, tile, {kernel.sizes[int(found[2])]}, {found[1]}; }}"""

    ptx, count = re.subn(r"ld\.param\S*\s+(%\w+), \[\w+_(\d+)\];", moved, kernel.ptx)
    assert count, kernel.name
    return ptx


def _loaded(gpu: Device, texts: Sequence[str]) -> list[Any]:
    """A driver refuses any version of PTX that is later than its own, whatever the text uses."""
    with ThreadPoolExecutor() as pool:
        return list(
            pool.map(gpu.load, (re.sub(r"\.version 9\.\d", ".version 9.0", t) for t in texts))
        )


def _seconds(
    gpu: Device, kernel: Timed, function: Any, blocks: int, buffers: Sequence[int]
) -> float:
    arguments = [*buffers, *[0] * (kernel.ptx.count(".param .") - len(buffers))]
    launch = {"grid": blocks, "shared_bytes": kernel.shared_bytes}
    times = [gpu.seconds(function, arguments, kernel.threads, **launch) for _ in range(1 + _RUNS)]
    return statistics.median(times[1:])


def clocks(gpu: Device, kernels: Sequence[Timed], each_sm: int, *buffers: int) -> list[float]:
    """Of an SM, for one turn of one block. For a block of four warps, that is what a cost predicts.

    Each SM is given `each_sm` blocks.
    """
    blocks = gpu.facts["cores"] * each_sm
    per_second = 1000 * gpu.facts["kilohertz"] / (_TURNS * each_sm)
    functions = _loaded(gpu, [kernel.ptx for kernel in kernels])
    return [
        per_second * _seconds(gpu, kernel, function, blocks, buffers)
        for kernel, function in zip(kernels, functions, strict=True)
    ]


def graph_seconds(gpu: Device, kernels: Sequence[Timed], tiles: int) -> list[float]:
    most = [
        max(sizes) for sizes in zip(*([*one.sizes, *[0] * 16] for one in kernels), strict=False)
    ]
    # As f32, as bf16 and as bytes, these are ordinary numbers.
    pattern = np.random.default_rng(0).integers(0x3C, 0x40, max(most), np.uint8)
    buffers = [gpu.allocate(np.tile(pattern[:size], tiles)) for size in most if size]
    functions = _loaded(gpu, [_tile_for_each_block(kernel, tiles) for kernel in kernels])
    times = [
        _seconds(gpu, kernel, function, _GRAPH_BLOCKS, buffers[: len(kernel.sizes)])
        for kernel, function in zip(kernels, functions, strict=True)
    ]
    for address in buffers:
        gpu.free(address)
    return times


def _of_side(kernels: Sequence[Timed], values: Sequence[float], side: str) -> Any:
    return np.array([value for one, value in zip(kernels, values, strict=True) if one.side == side])


def _beside(title: str, ours: Any, theirs: Any) -> str:
    gains = theirs / ours
    mean, faster, slower = (
        statistics.geometric_mean(gains),
        sum(gains > 1.05),
        sum(gains < 1 / 1.05),
    )
    span = f"{gains.min():.2f}x to {gains.max():.2f}x"
    return f"| {title} | {len(gains)} | {mean:.2f}x | {span} | {faster} | {slower} |"


def tables(gpu: Device, kernels: Sequence[Timed]) -> Iterator[str]:
    singles = list(_instructions())
    yield from (gpu.name, "", "| Instruction | Cost | Full SMs | One block |", "|---" * 4 + "|")
    memory = gpu.allocate(np.zeros(_REGIONS * _REGION_BYTES, np.uint8))
    by_load = [clocks(gpu, singles, each_sm, memory) for each_sm in (_FULL, 1)]
    for kernel, *both in zip(singles, *by_load, strict=True):
        cells = " | ".join(f"{turn / _COPIES_IN_A_TURN:.1f}" for turn in both)
        yield f"| {kernel.name} | {kernel.cost} | {cells} |"

    yield from (
        "",
        "| Ours, beside | Kernels | Speed-up | Range | Faster | Slower |",
        "|---" * 6 + "|",
    )
    conversions = [kernel for kernel in kernels if kernel.group == "conversions"]
    measured = clocks(gpu, conversions, _FULL)
    for load, times in (("full SMs", measured), ("one block an SM", clocks(gpu, conversions, 1))):
        for side in ("ours", "ours, with any scratch"):
            pair = (_of_side(conversions, times, each) for each in (side, "Gluon"))
            yield _beside(f"Gluon's conversions, on {load}; {side}", *pair)
    graphs = [kernel for kernel in kernels if kernel.group == "graphs"]
    for where, tiles in (("the L2 cache", _TILES_IN_L2), ("device memory", _GRAPH_BLOCKS)):
        times = graph_seconds(gpu, graphs, tiles)
        pair = (_of_side(graphs, times, side) for side in ("ours", "Triton"))
        yield _beside(f"Triton's layouts, with tiles in {where}", *pair)

    costs = _of_side(conversions, [kernel.cost for kernel in conversions], "ours")
    turns = _of_side(conversions, measured, "ours")
    low, middle, high = np.percentile(turns / costs, [5, 50, 95])
    yield (
        f"\nMeasured clocks over cost: {middle:.2f} in the median, and {low:.2f} to {high:.2f} for nine "
        f"in ten. The correlation is {statistics.correlation(costs.tolist(), turns.tolist()):.3f}."
    )


if __name__ == "__main__":
    with gzip.open(sys.argv[1], "rt") as file:
        given = [Timed(*fields) for fields in json.load(file)]
    for line in tables(Device(), given):
        print(line, flush=True)
