"""A matrix in shared memory, as descriptors name it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from layoutalg.algebra.digits import Digits, evaluate, merge, sums
from layoutalg.diagnostics import Rule
from layoutalg.diagnostics.rules import descriptors as rules
from layoutalg.hardware.matrices import DESCRIPTOR_REACH, MatrixForm
from layoutalg.hardware.memory import VECTOR_BYTES
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import label, local_spans

Blocks = tuple[int, int, int, Digits]  # like windows: the first's place, their size, their blocks' stride, the repeats
Fault = tuple[Rule, str]


def address_faults(tile: Tile, role: str, form: MatrixForm, rows: list[Blocks], depth: list[Blocks]) -> list[Fault]:
    """What keeps descriptors from naming each window of `rows` at each window of `depth`."""
    storage, faults = tile.storage, []
    origin, pin = storage.layout.offset, storage.byte_offset or 0
    first = origin + rows[0][0] + depth[0][0]
    swizzled = form.width > form.unit
    if swizzled and pin % form.swizzle.period:
        needs = f"its {form.swizzle.width}-byte swizzle needs a multiple of {form.swizzle.period}"
        faults.append((rules.SWIZZLE_ALIGNMENT, f"{label(tile, role)} is at shared offset {pin}, and {needs}"))
    shift = 0 if swizzled else 8 * pin // form.bits
    steps = strides = 0  # only their low bits matter, so they are collected with `or`
    for axis in (rows, depth):
        for base, _, stride, repeats in axis:
            strides |= stride
            steps |= base - axis[0][0]
            for _, step in repeats:
                steps |= step
    if not 0 <= strides * form.bits < 8 * DESCRIPTOR_REACH:
        stride = max((blocks[2] for blocks in rows + depth), key=lambda stride: (stride < 0, stride))
        reach = f"a descriptor's strides go from 0 to {DESCRIPTOR_REACH - VECTOR_BYTES}"
        faults.append(
            (rules.SMEM_LAYOUT, f"{label(tile, role)} has blocks {_bytes(stride, form)} bytes apart; {reach}")
        )
    elif (first + shift | steps | strides) % form.unit:
        faults.append((rules.SMEM_ALIGNMENT, _misaligned(tile, role, form, shift)))
    elif swizzled:
        faults += _swizzle_faults(tile, role, form, rows, depth, strides)
    return faults


def _swizzle_faults(
    tile: Tile, role: str, form: MatrixForm, rows: list[Blocks], depth: list[Blocks], strides: int
) -> list[Fault]:
    width, period, origin = form.width, form.period, tile.storage.layout.offset
    if row := (origin + rows[0][0] + depth[0][0]) % period // width:
        block = f"a block of {period // width} rows of {form.swizzle.width} bytes"
        return [(rules.SMEM_START, f"{label(tile, role)} starts at row {row} of {block}")]
    along, across = (rows, depth) if form.mn_major else (depth, rows)
    others = [origin + phase for base, _, _, repeats in across for phase in _phases(base, repeats, period)]
    latest = 0
    for base, size, _, repeats in along:
        room = width - size if size < width else 0
        for phase in _phases(base, repeats, period):
            for other in others:
                latest |= (start := phase + other)
                if start % width > room or strides % width:
                    place = _bytes(start % width if start % width > room else strides & -strides, form)
                    where = f"from byte {place} of a {form.swizzle.width}-byte swizzled row"
                    message = (
                        f"an instruction would read {_bytes(width - room, form)} bytes of {label(tile, role)} {where}"
                    )
                    return [(rules.SMEM_START, message)]
    if (latest | strides) % period >= width:
        apart = f"not a multiple of {form.swizzle.period} bytes apart"
        return [(rules.SWIZZLE_PHASE, f"the swizzled blocks of {label(tile, role)} are {apart}")]
    return []


@lru_cache(maxsize=256)
def _phases(base: int, repeats: Digits, period: int) -> tuple[int, ...]:
    """The starts of some windows, which between them have every remainder by `period` that any has."""
    phases: tuple[int, ...] = (base,)
    for extent, stride in repeats:
        if stride % period:
            phases = tuple({(phase + at * stride) % period for phase in phases for at in range(min(extent, period))})
    return phases


def _bytes(elements: int, form: MatrixForm) -> str:
    bits = elements * form.bits
    return str(bits / 8 if bits % 8 else bits // 8)


def _misaligned(tile: Tile, role: str, form: MatrixForm, shift: int) -> str:
    """Names the first block of the view that is off a 16-byte boundary."""
    layout, name = tile.storage.layout, label(tile, role)
    for corner in _corners(tile, form.unit):
        place = layout.offset + shift + sum(map(evaluate, layout.digits, corner))
        if place % form.unit:
            block = _block_name(tile, corner)
            return f"{block}{name} starts at byte {_bytes(place, form)}, which is not a multiple of {VECTOR_BYTES}"
    return f"an instruction would read {name} from a byte that is not a multiple of {VECTOR_BYTES}"


def _corners(tile: Tile, unit: int) -> Iterator[list[int]]:
    """The view's first element, then the first to which each stride of over 16 bytes leads; the last axis first."""
    spans = sorted(local_spans(tile))
    first = [span.start for span in spans]
    yield first
    for span in reversed(spans):
        place = 1
        for extent, stride in merge(tile.storage.layout.digits[span.axis]):
            at = span.start + place - span.start % place
            if abs(stride) > unit and at < span.start + span.size:
                yield [*first[: span.axis], at, *first[span.axis + 1 :]]
            place *= extent


def _block_name(tile: Tile, corner: list[int]) -> str:
    if not any(corner):
        return ""
    if "k_tile_stride" in tile.recipe.arguments and not corner[0]:
        *inner, _ = merge(tile.storage.layout.digits[1])
        if inner and corner[1] % (groups := len(sums(inner))) == 0:
            return f"K tile {corner[1] // groups} of "
    return f"the block at {tuple(corner)} of "


def block_shape(form: MatrixForm) -> str:
    """The block that a descriptor reads, for a message."""
    swizzle = f"the {form.swizzle.width}-byte swizzle" if form.width > form.unit else "no swizzle"
    count = (form.depth if form.mn_major else form.rows)[0]
    return f"with {swizzle}, a block is {count} adjacent runs of {form.width} elements ({form.swizzle.width} bytes)"


def spelt(digits: Digits | None) -> str:
    """A window's digits, for a message."""
    if digits is None:
        return "do not step regularly"
    extents, strides = (",".join(str(digit[part]) for digit in digits) for part in (0, 1))
    return f"have the layout {extents}:{strides}" if len(digits) == 1 else f"have the layout ({extents}):({strides})"
