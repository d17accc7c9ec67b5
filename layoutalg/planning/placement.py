"""Where the buffers of an operation or a kernel lie."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules.kernels import SMEM_CAPACITY, SMEM_PINS_OVERLAP
from layoutalg.hardware.memory import BANK_BYTES, BANKS, round_up
from layoutalg.hardware.targets import Target
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Mma, Operation
from layoutalg.planning.allocation import Allocation, allocate
from layoutalg.tiles import SmemTile, Tile, TmemTile

CONTROL_BYTES = 16  # an mbarrier, and the slot that tcgen05.alloc writes
_LINE = BANKS * BANK_BYTES


class SharedPlaces(NamedTuple):
    offsets: dict[str, int]
    control: int
    free: range  # the longest stretch that is left for scratch


def place_shared(tiles: dict[str, Tile], control: bool, target: Target, problems: list[Problem]) -> SharedPlaces:
    """Pinned tiles first, then the others by falling alignment, each in the first gap that takes it."""
    shared = {name: tile for name, tile in tiles.items() if isinstance(tile, SmemTile)}
    taken = sorted(
        (t.byte_offset, t.byte_offset + t.nbytes, name) for name, t in shared.items() if t.byte_offset is not None
    )
    for (start, stop, name), (next_start, _, next_name) in pairwise(taken):
        if next_start < stop:
            message = f'"{name}" takes bytes {start}:{stop}, and "{next_name}" is pinned at byte {next_start}'
            problems.append(SMEM_PINS_OVERLAP.problem(message))
    gaps, end = [], 0
    for start, stop, _ in taken:
        gaps.append(range(end, start))
        end = max(end, stop)
    gaps.append(range(end, 1 << 62))

    def claim(size: int, alignment: int) -> int:
        at, gap = next(
            (at, gap)
            for at, gap in enumerate(gaps)
            if round_up(gap.start, alignment) + size <= gap.stop or at == len(gaps) - 1
        )
        start = round_up(gap.start, alignment)
        gaps[at] = range(start + size, gap.stop)
        return start

    offsets = {name: start for start, _, name in taken}
    for name, tile in sorted(shared.items(), key=lambda item: -item[1].alignment):
        if name not in offsets:
            offsets[name] = claim(tile.nbytes, tile.alignment)
    control_offset = claim(CONTROL_BYTES, CONTROL_BYTES) if control else 0
    if (end := gaps[-1].start) > target.shared_bytes:
        holders = ", ".join(f'"{name}" takes {tile.nbytes}' for name, tile in shared.items())
        problems.append(
            SMEM_CAPACITY.problem(f"{end} bytes are needed, and {target} has {target.shared_bytes}: {holders}")
        )
    free = (range(round_up(gap.start, _LINE), min(gap.stop, target.shared_bytes)) for gap in gaps)
    return SharedPlaces(offsets, control_offset, max(free, key=len))


def place_tmem(ops: Sequence[Operation], reuse: bool) -> Allocation:
    """With `reuse`, a tile lives from its first operation to its last. Raises if the tiles do not fit."""
    tiles: dict[str, TmemTile] = {}
    lifetimes: dict[str, tuple[int, int]] = {}
    same_lane = []
    for step, op in enumerate(ops):
        used = {name_of(tile): tile for tile in op.tiles.values() if isinstance(tile, TmemTile)}
        tiles |= used
        lifetimes |= {name: (lifetimes.get(name, (step,))[0], step) for name in used}
        if isinstance(op, Mma):
            same_lane.append(list(used))
    return allocate(tiles, lifetimes if reuse else None, same_lane)
