"""Which bytes a bulk copy moves, in global and in shared memory.

A copy passes through a *dense box*: its bytes in order, dimension 0 fastest. An `Extent` says where the pieces of the
dense box lie in a memory. For 2 rows of 32 bytes, at row 3 of a tensor of 4 rows with a stride of 64 bytes:

    global memory    16-byte pieces at 192 and 208; the other two are outside, to be filled or dropped
    shared memory    pieces at 0, 16, 32 and 48 past the buffer, each then moved by the swizzle

A kernel moves boxes of a few shapes many times, so the pattern of each is worked out once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from layoutalg.diagnostics.rules import hazards
from layoutalg.sim.machine.batch import Unbatchable
from layoutalg.sim.machine.conflicts import Kind
from layoutalg.sim.machine.indices import extremes
from layoutalg.sim.machine.memory import ByteMemory, Region, record
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.tensor_maps import PADDED_BOX, UNIT, Descriptor
from layoutalg.sim.machine.values import Array, Bits

LINE = 128  # bytes of shared memory, within which a swizzle permutes


class Tensor(NamedTuple):
    """A map, and the buffer that it describes. The map's address counts from the start of `region`."""

    descriptor: Descriptor
    memory: ByteMemory
    region: Region
    # Where the map itself lies, if a kernel could write it.
    stored_at: tuple[ByteMemory, int] | None = None
    shifts: Array | None = None  # in a batch, from the leader's box to each cluster's: see `alike`


class Extent(NamedTuple):
    """Pieces of `unit` bytes, at `starts`. If the box is clipped, they are those of its pieces that `inside` marks.

    The same bytes are also the aligned `grain` bytes at each of `blocks`, which cost less to check for races.
    """

    memory: ByteMemory
    starts: Array
    unit: int
    blocks: Array
    grain: int
    inside: Array | None = None

    @classmethod
    def of(
        cls,
        machine: Machine,
        thread: int,
        memory: ByteMemory,
        region: Region,
        offset: int,
        size: int,
    ) -> Extent:
        """`size` contiguous bytes, from `offset` in `region`."""
        start = region.start + offset
        if size % UNIT or start % UNIT:
            message = f"it copies {size} bytes at offset {offset} of {region.name}; both must be multiples of {UNIT}"
            raise machine.error(hazards.MISALIGNED, thread, message)
        _check_within(machine, thread, region, offset, offset + size)
        return _extent(
            memory, np.arange(start, start + size, UNIT), UNIT, math.gcd(start, size, LINE)
        )

    @property
    def size(self) -> int:
        """The bytes of the dense box."""
        return self.unit * int(self.starts.shape[-1] if self.inside is None else len(self.inside))

    def shifted(self, distance: int) -> Extent:
        return (
            self._replace(starts=self.starts + distance, blocks=self.blocks + distance)
            if distance
            else self
        )

    def for_each(self, machine: Machine, shifts: Array | None) -> Extent:
        """The leader's extent in global memory, moved for each cluster of a batch."""
        if shifts is None or not self.starts.size:
            return self
        (first, last), (least, most) = extremes(self.blocks), extremes(shifts)
        start, stop = first + least, last + most + self.grain
        _check_within(machine, 0, self.memory.whole, start, stop)
        grain = math.gcd(self.grain, int(np.bitwise_or.reduce(shifts)))
        if grain < self.unit:
            raise Unbatchable
        starts, blocks = self.starts, self.starts[:: grain // self.unit]
        return self._replace(
            starts=starts + shifts[:, None], blocks=blocks + shifts[:, None], grain=grain
        )

    def record(
        self, machine: Machine, kind: Kind, thread: int, agent: int, pieces: Bits | None = None
    ) -> None:
        if count := self.blocks.shape[-1]:
            data = None
            if pieces is not None:
                data = pieces.moved(lambda array: array.reshape(*array.shape[:-2], count, -1))
            threads = np.full(count, thread)
            record(machine, self.memory, kind, threads, self.blocks, self.grain, data, agent)
        elif log := machine.access_log:
            log.add_bytes(
                machine.site, self.memory, kind, np.array([thread]), self.blocks, self.grain, agent
            )

    def read(
        self,
        machine: Machine,
        thread: int,
        fill: int = 0,
        convert: Callable[[Array], Array] | None = None,
    ) -> Bits:
        """The dense box, as flat bytes. The 16 bits of `fill` are repeated over what lies outside.

        `convert` changes only the bytes that lie inside.
        """
        threads = np.full(self.starts.shape[-1], thread)
        pieces = self.memory.get(machine, threads, self.starts, self.unit)
        if convert:
            pieces = pieces._replace(values=convert(pieces.values))
        clusters = pieces.values.shape[:-2]
        if self.inside is None:
            return pieces.moved(lambda array: array.reshape(*clusters, -1))

        def spread(array: Array, background: int) -> Array:
            dense = np.full((*clusters, self.size // 2), background, "<u2").view(np.uint8)
            dense.reshape(*clusters, -1, self.unit)[..., self.inside, :] = array
            return dense

        defined = None if pieces.defined is None else spread(pieces.defined, 0xFFFF)
        return Bits(spread(pieces.values, fill), defined, pieces.origins)

    def pieces(self, dense: Bits) -> Bits:
        """What belongs at each of `starts`."""
        rows = dense.moved(lambda array: array.reshape(*array.shape[:-1], -1, self.unit))
        if (inside := self.inside) is None:
            return rows
        return rows.moved(lambda array: array.compress(inside, axis=-2))


def _extent(
    memory: ByteMemory, starts: Array, unit: int, grain: int, inside: Array | None = None
) -> Extent:
    """`starts` come in contiguous runs of `grain` aligned bytes."""
    if memory.pages:
        starts, grain = memory.pages.packed(starts), unit
    return Extent(memory, starts, unit, starts[:: grain // unit].copy(), grain, inside)


def _check_within(machine: Machine, thread: int, region: Region, start: int, stop: int) -> None:
    if start < 0 or stop > region.size:
        message = (
            f"it copies bytes {start} to {stop} of {region.name}, which has {region.size} bytes"
        )
        raise machine.error(hazards.OUT_OF_BOUNDS, thread, message)


def alike(machine: Machine, map_: Descriptor, corners: Array) -> Array:
    """The bytes from the leader's box to each cluster's. Those whose boxes are clipped otherwise leave the batch."""
    assert machine.batch is not None
    bits = map_.element.bits
    clipped = np.concatenate(
        [
            np.minimum(corners, 0),
            np.maximum(corners - _last_whole_corner(map_), 0),
            corners[:, :1] % column_multiple(map_),
        ],
        axis=1,
    )
    if np.count_nonzero(clipped):
        machine.agreed(clipped)
    moves = machine.batch.harmless(corners) - corners[0]
    strides = np.array(map_.strides[: map_.last_dimension], np.int64)
    if (np.abs(moves[:, 1:]) @ strides.astype(float) > 2.0**62).any():  # far out of bounds
        raise Unbatchable
    shifts: Array = moves[:, 0] * bits // 8 + moves[:, 1:] @ strides
    return shifts


@functools.lru_cache(maxsize=64)
def _last_whole_corner(map_: Descriptor) -> Array:
    steps = map_.steps[1 : map_.rank]
    spans = [
        8 * map_.row_bytes // map_.element.bits,
        *((count - 1) * step + 1 for count, step in zip(map_.counts, steps, strict=False)),
    ]
    corner: Array = np.array(map_.dims[: map_.rank]) - spans
    return corner


def column_multiple(map_: Descriptor) -> int:
    """A box's coordinate 0 must be a multiple of this."""
    return PADDED_BOX if map_.element.padded else 8 * UNIT // map_.element.bits


def in_global(
    machine: Machine, thread: int, tensor: Tensor, corner: Sequence[int], four_rows: bool
) -> Extent:
    """The box at `corner`; or with `four_rows`, at one column and in each of four rows."""
    map_, memory, region, *_ = tensor
    bits, row_bytes, strides = (
        map_.element.bits,
        map_.row_bytes,
        map_.strides[: map_.last_dimension],
    )
    first, width = corner[0] * bits // 8, map_.dims[0] * bits // 8
    steps = map_.steps[1 : map_.rank]
    lasts = [
        at + (count - 1) * step
        for at, count, step in zip(corner[1:], map_.counts, steps, strict=False)
    ]
    unit = math.gcd(UNIT, width) if first + row_bytes > width else UNIT
    aligned = math.gcd(region.start + map_.address + first, row_bytes, *strides, LINE)
    is_whole = (
        min(corner) >= 0
        and first + row_bytes <= width
        and all(map(int.__lt__, lasts, map_.dims[1:]))
    )
    if is_whole and not four_rows:
        start = map_.address + first + sum(map(int.__mul__, corner[1:], strides))
        stop = map_.address + first + sum(map(int.__mul__, lasts, strides)) + row_bytes
        _check_within(machine, thread, region, start, stop)
        return _extent(memory, _pattern(map_) + (region.start + start), UNIT, aligned)
    ranges = [
        np.arange(at, last + 1, step)
        for at, last, step in zip(corner[1:], lasts, steps, strict=False)
    ]
    axes = [
        np.arange(first, first + row_bytes, unit),
        *([np.array(corner[1:])] if four_rows else ranges),
    ]
    within = [
        (axis >= 0) & (axis < limit)
        for axis, limit in zip(axes, (width, *map_.dims[1:]), strict=False)
    ]
    kept = [axis[mask] for axis, mask in zip(axes, within, strict=True)]
    inside = functools.reduce(np.logical_and.outer, reversed(within)).ravel()
    if inside.any():  # in Python's integers, which cannot overflow
        ends = [[int(axis.min()) for axis in kept], [int(axis.max()) for axis in kept]]
        start, last = (map_.address + sum(map(int.__mul__, end, (1, *strides))) for end in ends)
        _check_within(machine, thread, region, start, last + unit)
    starts = _offsets(kept, strides) + (region.start + map_.address)
    return _extent(memory, starts, unit, aligned if within[0].all() else unit, inside)


def _offsets(axes: Sequence[Array], strides: Sequence[int]) -> Array:
    """Of every combination of indices, with axis 0, which counts bytes, fastest."""
    terms = [axis * stride for axis, stride in zip(axes, (1, *strides), strict=False)]
    return np.ravel(functools.reduce(np.add.outer, reversed(terms)))


@functools.lru_cache(maxsize=64)
def _pattern(map_: Descriptor) -> Array:
    rows = [
        np.arange(count) * step for count, step in zip(map_.counts, map_.steps[1:], strict=False)
    ]
    return _offsets([np.arange(0, map_.row_bytes, UNIT), *rows], map_.strides)


def in_shared(
    machine: Machine, thread: int, shared: ByteMemory, address: int, map_: Descriptor, rows: int
) -> Extent:
    """A box of `rows` rows, from `address` in the cluster's shared memory."""
    offset, size = address % shared.stride, rows * map_.pitch
    if offset % LINE:
        message = (
            f"its box starts at {shared.name_address(address)}, which is not a multiple of {LINE}"
        )
        raise machine.error(hazards.MISALIGNED, thread, message)
    _check_within(machine, thread, shared.whole, offset, offset + size)
    return Extent(shared, *_swizzled(address, size, map_.swizzle, map_.atom))


@functools.lru_cache(maxsize=512)
def _swizzled(address: int, size: int, swizzle: int, atom: str) -> tuple[Array, int, Array, int]:
    """The swizzle acts on the address: it XORs the number of an atom in its line with that of the line."""
    flips = atom.endswith("flip")
    unit, atom_bytes = 8 if flips else UNIT, int(atom[:2])
    dense = np.arange(address, address + size, unit)
    lines = dense // LINE
    starts = dense ^ (lines % max(swizzle // atom_bytes, 1) * atom_bytes) ^ (lines % 2 * 8 * flips)
    return (
        (starts, unit, starts, unit)
        if size % LINE
        else (starts, unit, dense[:: LINE // unit].copy(), LINE)
    )
