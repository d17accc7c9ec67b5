"""TMA: bulk copies between global and shared memory, with a tensor map or without one.

A copy records its accesses when it is issued, and moves its data when it completes. A load completes at an mbarrier,
which counts its bytes. A store or a reduction completes in its thread's bulk group, in two stages: its source has been
read, and then its target has been written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from layoutalg.diagnostics.rules import hazards
from layoutalg.diagnostics.rules.bulk_copies import ILLEGAL_TENSOR_MAP, STORE_OVERRUN
from layoutalg.sim.machine import boxes, reductions
from layoutalg.sim.machine.arrangements import of_box
from layoutalg.sim.machine.boxes import Extent, Tensor
from layoutalg.sim.machine.cluster import Cluster
from layoutalg.sim.machine.memory import write
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.tensor_maps import UNIT, Descriptor, first_fault
from layoutalg.sim.machine.values import Array, Bits, origins_of, tracked

_TF32_NAN = np.uint32(0x7FFFE000)
_NAN_FILL = 0x7FF7  # repeated, it is a NaN of every float type
_TO_GLOBAL = {
    "add": ("u32", "s32", "u64", "f32", "f64", "f16", "bf16"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(reductions.BITWISE, ("b32", "b64")),
}
_TO_SHARED = {
    "add": ("u32", "s32", "u64"),
    **dict.fromkeys(("min", "max"), ("u32", "s32")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(reductions.BITWISE, ("b32",)),
}
OPERATIONS = tuple(_TO_GLOBAL)


class Signal(NamedTuple):
    """The mbarrier that counts a load. With `ranks`, a mask of CTAs, the load goes to the same offset in each."""

    address: int
    ranks: int | None = None
    cta_group: int = 1


class Reduction(NamedTuple):
    operation: str
    dtype: str
    flushes: bool = False


def load_bytes(
    cluster: Cluster,
    thread: int,
    source: Extent,
    destination: int,
    signal: Signal,
    reduction: Reduction | None = None,
) -> None:
    """From global memory, or from the thread's own shared memory to another CTA's, where it may also reduce."""
    machine, space = cluster.machine, source.memory.space
    if space == "shared" and destination // cluster.shared.stride == thread // machine.cta_threads:
        message = "a bulk copy from shared memory must go to another CTA's, and not to its own"
        raise machine.error(hazards.ILLEGAL_INSTRUCTION, thread, message)
    if reduction:
        _check_reduction(
            machine, thread, "cp.reduce.async.bulk to shared::cluster", reduction, _TO_SHARED
        )
    else:
        machine.forms.add(f"cp.async.bulk from {space} to shared")
    target = contiguous(cluster, thread, destination, source.size)
    _load(
        cluster,
        thread,
        source,
        target,
        destination,
        signal,
        lambda: source.read(machine, thread),
        reduction,
    )


def store_bytes(
    cluster: Cluster, thread: int, target: Extent, source: int, reduction: Reduction | None = None
) -> None:
    machine, origin = cluster.machine, contiguous(cluster, thread, source, target.size)
    if reduction:
        _check_reduction(machine, thread, "cp.reduce.async.bulk", reduction, _TO_GLOBAL)
    else:
        machine.forms.add("cp.async.bulk from shared to global")
    _store(cluster, thread, origin, target, lambda: origin.read(machine, thread), reduction)


def contiguous(cluster: Cluster, thread: int, address: int, size: int) -> Extent:
    """`size` bytes from `address` in the cluster's shared memory."""
    shared, offset = cluster.shared, address % cluster.shared.stride
    return Extent.of(cluster.machine, thread, shared, shared.whole, offset, size).shifted(
        address - offset
    )


def load_tensor(
    cluster: Cluster,
    thread: int,
    tensor: Tensor,
    coordinates: Sequence[int],
    destination: int,
    signal: Signal,
    four_rows: bool = False,
) -> None:
    """With `four_rows` it is a gather, and the coordinates are a column and four rows."""
    machine, map_ = cluster.machine, tensor.descriptor
    source, target = _box(cluster, thread, tensor, coordinates, destination, four_rows)
    if map_.element.padded and map_.atom == "64B":
        raise machine.error(
            ILLEGAL_TENSOR_MAP, thread, f"{map_.element.name} has 64-byte atoms only in stores"
        )
    machine.forms.add(f"cp.async.bulk.tensor {'gather4' if four_rows else 'load'}")
    if source.inside is not None and not source.inside.all():
        machine.forms.add(f"cp.async.bulk.tensor {'NaN' if map_.nan_fill else 'zero'} fill")

    def read() -> Bits:
        convert = _to_tf32 if map_.element.name.startswith("tf32") else None
        dense = source.read(machine, thread, _NAN_FILL * map_.nan_fill, convert)
        return _padded(machine, dense, map_.element.bits) if map_.element.padded else dense

    if arrangements := cluster.shared.arrangements:
        arrangements.declared[machine.site] = of_box(map_)
    agent = _load(cluster, thread, source, target, destination, signal, read)
    if tensor.stored_at:
        cluster.bulk_groups.issue(thread)
        cluster.map_fences.use(thread, *tensor.stored_at, agent)


def store_tensor(
    cluster: Cluster,
    thread: int,
    tensor: Tensor,
    coordinates: Sequence[int],
    source: int,
    reduction: str | None = None,
    four_rows: bool = False,
) -> None:
    """A `reduction` takes its type from the map. With `four_rows` it is a scatter."""
    machine, map_, element = cluster.machine, tensor.descriptor, tensor.descriptor.element
    target, origin = _box(cluster, thread, tensor, coordinates, source, four_rows)
    if element.name == "b4x16_p64" or map_.atom.endswith("flip"):
        what = element.name if element.padded else "the 8-byte flip"
        raise machine.error(
            ILLEGAL_TENSOR_MAP, thread, f"its tensor map has {what}, which is only for loads"
        )
    if min(coordinates) < 0:
        message = f"a store's coordinates cannot be negative, and these are {tuple(coordinates)}"
        raise machine.error(hazards.OUT_OF_BOUNDS, thread, message)
    if reduction and four_rows:
        raise machine.error(hazards.UNSUPPORTED, thread, "the manual has no reducing scatter4")
    typed = None
    if reduction:
        is_bitwise = reduction in reductions.BITWISE and element.reduces_as and not element.is_float
        dtype = f"b{element.bits}" if is_bitwise else element.reduces_as or element.name
        typed = Reduction(reduction, dtype, element.name.endswith("ftz"))
        legal = {} if dtype == "f64" else _TO_GLOBAL
        _check_reduction(machine, thread, "cp.reduce.async.bulk.tensor", typed, legal)
    else:
        machine.forms.add(f"cp.async.bulk.tensor {'scatter4' if four_rows else 'store'}")
    if target.inside is not None and not target.inside.all():
        machine.forms.add("cp.async.bulk.tensor clipping")
        if target.inside.any():
            _check_row_end(machine, thread, map_, coordinates[0])
    if arrangements := cluster.shared.arrangements:
        arrangements.check_read(
            machine, thread, "its source", origin.blocks, of_box(map_), is_copy=True
        )

    def read() -> Bits:
        dense = origin.read(machine, thread)
        return dense.moved(_packed_sixes) if element.padded else dense

    _store(cluster, thread, origin, target, read, typed)
    if tensor.stored_at:
        cluster.map_fences.use(thread, *tensor.stored_at)


def _check_row_end(machine: Machine, thread: int, map_: Descriptor, column: int) -> None:
    """A store is clipped in units of 16 bytes, as seen on an H100. The simulator goes on with the bytes inside."""
    first, width = (count * map_.element.bits // 8 for count in (column, map_.dims[0]))
    if machine.hazards and width % UNIT and first + map_.row_bytes > width:
        message = (
            f"its box crosses the end of dimension 0, which has {width} bytes, so a device may also write the "
            f"{-width % UNIT} bytes after each row"
        )
        machine.report(STORE_OVERRUN, thread, message)


def check_map(
    machine: Machine, thread: int, map_: Descriptor, coordinates: int, four_rows: bool
) -> None:
    """That the map is legal, and suits an instruction with so many `coordinates`."""
    if fault := first_fault(map_):
        raise machine.error(ILLEGAL_TENSOR_MAP, thread, f"its tensor map is not legal: {fault}")
    if map_.needs_blackwell:
        machine.require("wide swizzle atoms and sub-byte types", thread)
    if map_.rank != (rank := 2 if four_rows else coordinates):
        raise machine.error(
            ILLEGAL_TENSOR_MAP,
            thread,
            f"it is {rank}-dimensional, but its map has rank {map_.rank}",
        )
    if four_rows and map_.box[1] != 1:
        message = f"gather4 and scatter4 need a box of 1 row, and its map's has {map_.box[1]}"
        raise machine.error(ILLEGAL_TENSOR_MAP, thread, message)


def _box(
    cluster: Cluster,
    thread: int,
    tensor: Tensor,
    coordinates: Sequence[int],
    address: int,
    four_rows: bool,
) -> tuple[Extent, Extent]:
    """Where a box lies in global memory, and in shared memory."""
    machine, map_ = cluster.machine, tensor.descriptor
    check_map(machine, thread, map_, len(coordinates), four_rows)
    if map_.interleave_number or map_.swizzle == 96:
        what = "an interleaved tensor map" if map_.interleave_number else "the 96-byte swizzle"
        raise machine.error(hazards.UNSUPPORTED, thread, f"{what} is not simulated")
    if map_.pitch < map_.swizzle:
        message = f"the manual does not say where rows of {map_.pitch} bytes lie under a swizzle of {map_.swizzle}"
        raise machine.error(hazards.UNSUPPORTED, thread, message)
    multiple = boxes.column_multiple(map_)
    if coordinates[0] % multiple:
        message = (
            f"coordinate 0 is {coordinates[0]}, "
            f"but a box of {map_.element.name} starts at a multiple of {multiple}"
        )
        raise machine.error(hazards.MISALIGNED, thread, message)
    swizzle = (
        f"{map_.swizzle}B" + (f", atom {map_.atom}" if map_.atom_number else "")
        if map_.swizzle
        else "none"
    )
    machine.forms.add(f"tensor map swizzle {swizzle}")
    if map_.element.bits < 8 or map_.element.name.startswith("tf32"):
        machine.forms.add(f"tensor map type {map_.element.name}")
    rows = 4 if four_rows else math.prod(map_.counts)
    # First, as it bounds the size.
    in_shared = boxes.in_shared(machine, thread, cluster.shared, address, map_, rows)
    in_global = boxes.in_global(machine, thread, tensor, coordinates, four_rows)
    return in_global.for_each(machine, tensor.shifts), in_shared


def _check_reduction(
    machine: Machine,
    thread: int,
    name: str,
    reduction: Reduction,
    legal: dict[str, tuple[str, ...]],
) -> None:
    form = f"{reduction.operation}.{reduction.dtype}"
    if reduction.dtype not in legal.get(reduction.operation, ()):
        raise machine.error(hazards.ILLEGAL_INSTRUCTION, thread, f"{name} has no reduction {form}")
    machine.forms.add(f"{name} {form}")


def _destinations(cluster: Cluster, thread: int, home: int, signal: Signal) -> dict[int, int]:
    """Each CTA that a load writes, with the address of the mbarrier that counts it. `home` is the CTA that it names."""
    machine, stride = cluster.machine, cluster.shared.stride
    owner, offset = divmod(signal.address, stride)
    if signal.cta_group == 2:
        machine.require("TMA with .cta_group", thread)
        machine.forms.add("cp.async.bulk.tensor.cta_group::2")
        if machine.ctas % 2:
            raise machine.error(
                hazards.ILLEGAL_INSTRUCTION,
                thread,
                f"a cluster of {machine.ctas} CTAs has no pairs",
            )
    if signal.ranks is None:
        if owner // signal.cta_group != home // signal.cta_group:
            allowed = f"CTA {home}" + (" or its peer" if signal.cta_group == 2 else "")
            message = (
                f"its mbarrier is in CTA {owner}, but must be with its destination, in {allowed}"
            )
            raise machine.error(hazards.BAD_BARRIER, thread, message)
        return {home: signal.address}
    if not 0 < signal.ranks < 1 << machine.ctas:
        message = (
            f"its mask {signal.ranks:#x} must name some of the {machine.ctas} CTAs, and no others"
        )
        raise machine.error(hazards.ILLEGAL_INSTRUCTION, thread, message)
    machine.forms.add("cp.async.bulk.multicast::cluster")
    ctas = [cta for cta in range(machine.ctas) if signal.ranks >> cta & 1]
    return {
        cta: (cta - cta % signal.cta_group + owner % signal.cta_group) * stride + offset
        for cta in ctas
    }


def _load(
    cluster: Cluster,
    thread: int,
    source: Extent,
    target: Extent,
    destination: int,
    signal: Signal,
    read: Callable[[], Bits],
    reduction: Reduction | None = None,
) -> int:
    """Returns the column of the clocks that will say that its source has been read."""
    machine, mbarriers, stride = cluster.machine, cluster.mbarriers, cluster.shared.stride
    machine.clocks.now += 1  # each copy has a time of its own, even among those of one instruction
    home, read_once = destination // stride, functools.cache(read)
    destinations = _destinations(cluster, thread, home, signal)
    nearest = min(destinations, key=lambda cta: cta != thread // machine.cta_threads)

    def land(extent: Extent) -> None:
        _write(machine, thread, extent, extent.pieces(read_once()), reduction)

    for cta, address in destinations.items():
        mbarrier, extent = (
            mbarriers.find(np.array([thread]), address),
            target.shifted((cta - home) * stride),
        )
        agent = mbarriers.agent(mbarrier, thread)
        if cta == nearest:
            source.record(machine, "load source", thread, reader := agent)
        extent.record(machine, "remote reduce" if reduction else "bulk load", thread, agent)
        mbarriers.deliver(
            mbarrier, np.array([thread]), source.size, functools.partial(land, extent)
        )
    return reader


def _store(
    cluster: Cluster,
    thread: int,
    source: Extent,
    target: Extent,
    read: Callable[[], Bits],
    reduction: Reduction | None,
) -> None:
    machine = cluster.machine
    machine.clocks.now += 1
    source.record(machine, "store source", thread, thread)
    pieces = target.pieces(read())  # two stores of the same bits do not race
    target.record(machine, "bulk reduce" if reduction else "bulk store", thread, thread, pieces)

    if machine.hazards and not reduction and _has_repeats(target.blocks):
        _check_repeats_agree(machine, thread, target, pieces)

    def read_late() -> None:
        nonlocal pieces
        if machine.late:
            pieces = target.pieces(read())

    cluster.bulk_groups.issue(
        thread, read_late, lambda: _write(machine, thread, target, pieces, reduction)
    )


def _has_repeats(blocks: Array) -> bool:
    own = blocks[0] if blocks.ndim > 1 else blocks  # in a batch, all have the leader's pattern
    return len(set(own.tolist())) < len(own)


def _check_repeats_agree(machine: Machine, thread: int, target: Extent, pieces: Bits) -> None:
    """A scatter may name one row twice, and a map's rows may overlap."""
    machine.require_alone()
    _, firsts, inverse = np.unique(target.starts, return_index=True, return_inverse=True)
    if (differs := (pieces.values != pieces.values[firsts[inverse]]).any(axis=1)).any():
        place = target.memory.name_address(target.starts[differs.argmax()])
        machine.report(
            hazards.RACE, thread, f"it writes {place} twice, in no order, and the values differ"
        )


def _write(
    machine: Machine, thread: int, target: Extent, pieces: Bits, reduction: Reduction | None
) -> None:
    memory, starts = target.memory, target.starts
    if reduction:
        reductions.update(machine, memory, np.full(len(starts), thread), starts, pieces, *reduction)
        return
    if memory.space == "global":
        machine.require_defined(
            pieces, thread, lambda at: memory.name_address(starts[at[0]] + at[1])
        )
    write(machine, memory, starts, pieces)


def _padded(machine: Machine, dense: Bits, bits: int) -> Bits:
    """Each 16 elements, still packed, at the start of 16 bytes whose rest is undefined."""

    def spread(array: Array) -> Array:
        units = np.pad(array.reshape(-1, 2 * bits), ((0, 0), (0, UNIT - 2 * bits)))
        return units.reshape(*array.shape[:-1], -1)

    gaps = Bits(
        dense.values,
        origins=((machine.site, "which leaves gaps between its groups of 16 elements"),),
    )
    return tracked(spread(dense.values), spread(dense.mask), origins_of(dense, gaps))


def _packed_sixes(dense: Array) -> Array:
    """The low 6 bits of each byte, packed."""
    bits = np.unpackbits(dense[..., None], axis=-1, count=6, bitorder="little")
    return np.packbits(bits.reshape(*dense.shape[:-1], -1), axis=-1, bitorder="little")


def _to_tf32(dense: Array) -> Array:
    """Rounds float32 to 10 bits of mantissa, with ties to even. There is only one NaN."""
    words = dense.view(np.uint32)
    rounded = (words + 0xFFF + (words >> 13 & 1)) & 0xFFFFE000
    return np.where(np.isnan(words.view(np.float32)), _TF32_NAN, rounded).view(np.uint8)
