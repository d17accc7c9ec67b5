"""Covers a copy from shared memory to TMEM with `tcgen05.cp`.

The two layouts are cut to common digits, which are then read in TMEM's order. Those that step over lanes must be a
shape's own, and give the stride of the source's rows. Those that fill adjacent cells give the source's bytes along a
row. All others repeat the instruction.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import NamedTuple

from layoutalg.algebra.digits import Digits, bounds, extent_of, merge, restrict, split, sums
from layoutalg.algebra.layout import Layout
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules import descriptors, mma
from layoutalg.diagnostics.rules import tmem_copy as rules
from layoutalg.hardware.matrices import COPY_SHAPES, CopyShape, MatrixForm, matrix_form
from layoutalg.hardware.memory import TMEM_LANE_STRIDE as LANE
from layoutalg.hardware.memory import WORD_BITS
from layoutalg.hardware.targets import Target
from layoutalg.ir.operations import Copy
from layoutalg.planning.tensor_core import copy_fixes
from layoutalg.planning.tensor_core.joint import Box, Joint, boxes, padding_follows
from layoutalg.planning.tensor_core.shared import Blocks, Fault, address_faults, block_shape, spelt
from layoutalg.planning.tensor_core.windows import block_stride, window, without_xor
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import label, local_spans

_LINE = 4 * WORD_BITS  # the least that a copy writes to a lane
_MAX_ELEMENTS = 1 << 21  # twice the 2-bit elements that TMEM holds


class Part(NamedTuple):
    """Instructions of one shape. `rows` has their repeats in the source, and `target_repeats` those in TMEM."""

    shape: CopyShape
    form: MatrixForm
    rows: Blocks
    depth: Blocks
    target: int
    target_repeats: Digits


def check_tmem_copy(op: Copy, target: Target) -> list[Problem]:
    """Every independent problem of a copy between tiles of one shape and type. Targets with TMEM do not differ."""
    problems: list[Problem] = []
    cover(op, problems)
    return problems


def cover(op: Copy, problems: list[Problem]) -> list[Part]:
    """Adds to `problems`. The parts are all of the copy only if none of them is an error."""
    source, layout = op.src.storage, without_xor(op.dst.storage.layout)
    faults = _storage_faults(op, layout)
    parts: list[Part] = []
    if not faults and source.swizzle and layout:
        form = matrix_form(source.swizzle, False, 8 if source.padded else source.element.bits)
        parts, faults = _cover_view_or_padding(op, layout, form)
        faults += _overlap(op.src)
    if source.padded and op.dst.storage.padded:
        faults.append((mma.NARROW_IN_TMEM, f"the copy gives each {op.src.dtype} element a byte of TMEM"))
    if any(part.rows[1] == 4 for part in parts):
        faults.append((rules.COPY_UNCONFIRMED, f"{label(op.dst, 'the destination')} has one row in each quarter"))
    first = {rule.code: (rule, message) for rule, message in reversed(faults)}
    problems += [rule.problem(message, partial(copy_fixes.mended, op)) for rule, message in reversed(first.values())]
    return parts


def _storage_faults(op: Copy, layout: Layout | None) -> list[Fault]:
    source, faults = op.src.storage, []
    src, dst = label(op.src, "the source"), label(op.dst, "the destination")
    if source.swizzle is None:
        faults.append((descriptors.SMEM_LAYOUT, f"the XOR map of {src} is none of the hardware's swizzles"))
    elif source.swizzle.atom == 32:
        faults.append((descriptors.SMEM_LAYOUT, f"{src} has 32-byte swizzle atoms, and a copy reads it as K-major"))
    if layout is None:
        faults.append((rules.COPY_COLUMNS, f"{dst} has an XOR map, and a copy writes TMEM without one"))
    elif op.dst.size > _MAX_ELEMENTS:
        faults.append((rules.COPY_COLUMNS, f"{dst} has {op.dst.size} elements, which is more than TMEM has room for"))
    elif source.padded != op.dst.storage.padded:
        padded, packed = (src, dst) if source.padded else (dst, src)
        faults.append((rules.COPY_COLUMNS, f"{padded} is padded to a byte for each element, and {packed} is not"))
    return faults


def _cover_view_or_padding(op: Copy, layout: Layout, form: MatrixForm) -> tuple[list[Part], list[Fault]]:
    """Moves as little padding as it can. Where nothing works, the faults are those that remain with all of it."""
    follows = zip(padding_follows(op.src), padding_follows(op.dst), strict=True)
    parts: list[Part] = []
    faults: list[Fault] = []
    for padded in product(*((False, True) if ours and theirs else (False,) for ours, theirs in follows)):
        parts, faults = [], []
        for box in boxes(op.src, op.dst, layout, padded):
            parts += _cover_box(op, layout, form, box, faults)
        if all(rule.severity == "warning" for rule, _ in faults):
            break
    return parts, faults


def _cover_box(op: Copy, layout: Layout, form: MatrixForm, box: Box, faults: list[Fault]) -> list[Part]:
    box = _forwards(box)
    dst = label(op.dst, "the destination")
    lanes = [joint for joint in box.digits if joint.target >= LANE]
    along, repeats = _adjacent([joint for joint in box.digits if joint.target < LANE], form.bits)
    along = _with_holes(along, layout, form, box)
    shapes = [(shape, rows) for shape in COPY_SHAPES if (rows := _source_rows(shape, lanes)) is not None]
    count, before = extent_of(along), len(faults)
    if not shapes or box.target >= LANE:
        faults.append((rules.COPY_LANES, _lanes_message(dst, lanes, box.target // LANE)))
    if count * form.bits % (min(shape.bits for shape, _ in shapes) if shapes else _LINE):
        filled = f"{count * form.bits} adjacent bits of a lane, with {count} element{'s' * (count > 1)}"
        faults.append((rules.COPY_COLUMNS, f"{dst} fills {filled}, and a copy fills 128 or 256"))
    elif stray := [start % LANE for start in (box.target, *(box.target + j.target for j in repeats)) if start % _LINE]:
        where = f"column {stray[0] // WORD_BITS}" + f", bit {stray[0] % WORD_BITS}" * bool(stray[0] % WORD_BITS)
        faults.append((mma.COLUMN_ALIGNMENT, f"a copy to {dst} starts at {where}, not at a multiple of 4 columns"))
    if len(faults) > before:
        faults += [fault for fault in _source_faults(op, form, box) if fault[0] is descriptors.SWIZZLE_ALIGNMENT]
        return []
    parts, at = [], 0
    while at < count:
        part, fault = _next_part(op, form, box, shapes, along, at, repeats)
        faults += fault
        if part is None:
            return []
        parts.append(part)
        at += part.depth[1]
    return parts


def _source_faults(op: Copy, form: MatrixForm, box: Box) -> list[Fault]:
    return address_faults(op.src, "the source", form, [(box.source, 1, 0, ())], [(0, 1, 0, ())])


def _forwards(box: Box) -> Box:
    """The same box with every digit running forwards in TMEM, and in TMEM's order."""
    source, target, digits = box.source, box.target, []
    for joint in box.digits:
        if joint.target < 0:
            source, target = source + (joint.extent - 1) * joint.source, target + (joint.extent - 1) * joint.target
            joint = Joint(-joint.target, -joint.source, joint.extent)
        digits.append(joint)
    return Box(source, target, tuple(sorted(digits)))


def _adjacent(joints: list[Joint], step: int) -> tuple[Digits, list[Joint]]:
    """The source's digits over the longest run of places that are `step` apart in TMEM, and the other digits."""
    run, rest = [], []
    for joint in joints:
        if joint.target == step:
            run.append((joint.extent, joint.source))
            step *= joint.extent
        else:
            rest.append(joint)
    return merge(run), rest


def _with_holes(along: Digits, layout: Layout, form: MatrixForm, box: Box) -> Digits:
    """Lengthens a run of whole cells to four, if the tile keeps nothing in the rest of any four."""
    bits = extent_of(along) * form.bits
    if bits >= _LINE or bits % WORD_BITS or len(along) != 1:
        return along
    within = [(extent, stride % _LINE) for axis in layout.digits for extent, stride in axis]
    alone = bounds(within, layout.offset % _LINE)[1] < bits
    return ((form.unit, along[0][1]),) if alone and layout.offset % _LINE == 0 else along


def _source_rows(shape: CopyShape, lanes: list[Joint]) -> Digits | None:
    """The source's digits over the shape's rows, if the shape writes these lanes and repeats the right ones."""
    source, rest = _adjacent(lanes, shape.lanes[0][1] * LANE)
    rows: Digits = ()
    for extent, _, copied in shape.lanes:
        halves = split(source, extent)
        if halves is None or (copied and any(stride for _, stride in halves[0])):
            return None
        rows, source = rows + (() if copied else halves[0]), halves[1]
    return None if source or rest else merge(rows)


def _next_part(
    op: Copy,
    form: MatrixForm,
    box: Box,
    shapes: list[tuple[CopyShape, Digits]],
    along: Digits,
    at: int,
    repeats: list[Joint],
) -> tuple[Part | None, list[Fault]]:
    """The widest shape that copies the run from element `at`. Where none does, the faults of the narrowest."""
    src, faults = label(op.src, "the source"), []
    for shape, rows in shapes:
        size = shape.bits // form.bits
        # Metadata keeps to 128 bits, the one shape in which CUTLASS and Mosaic GPU are known to copy it.
        if at + size > extent_of(along) or (form.bits == 2 and shape.name == "128x256b"):
            continue
        base, digits = window(along, at, size)
        row_stride, depth_stride = block_stride(rows, form.rows), block_stride(digits, form.depth)
        if depth_stride is None or (not form.steps_along_k and digits != ((size, 1),)):
            message = f"the {size} elements that fill {shape.bits // WORD_BITS} adjacent cells {spelt(digits)} in {src}"
            faults = [(rules.COPY_COLUMNS, message)]
        elif row_stride is None:
            faults = [
                (descriptors.SMEM_LAYOUT, f"the rows that the lanes take from {src} {spelt(rows)}; {block_shape(form)}")
            ]
        else:
            steps = tuple((joint.extent, joint.source) for joint in repeats)
            across, depth = (box.source, extent_of(rows), row_stride, steps), (base, size, depth_stride, ())
            faults = address_faults(op.src, "the source", form, [across], [depth])
            if all(rule.severity == "warning" for rule, _ in faults):
                targets = tuple((joint.extent, joint.target) for joint in repeats)
                return Part(shape, form, across, depth, box.target + at * form.bits, targets), faults
    return None, faults


def _lanes_message(dst: str, lanes: list[Joint], first: int) -> str:
    used = sorted({place // LANE for place in sums([(joint.extent, joint.target) for joint in lanes], first * LANE)})
    if len(used) == 128:
        return f"the lanes of {dst} do not each take a row that starts in the same column"
    ends = [lane for lane in used if lane + 1 not in used]
    runs = [f"{low}-{high}" for low, high in zip((lane for lane in used if lane - 1 not in used), ends, strict=True)]
    listed = ", ".join(runs[:4]) + ", ..." * (len(runs) > 4)
    return f"{dst} is in lanes {listed}, so a copy would overwrite the other {128 - len(used)}"


def _overlap(tile: Tile) -> list[Fault]:
    axes = [(tile.storage.layout.digits[span.axis], span.start, span.size) for span in local_spans(tile)]
    regular = [restrict(*axis) for axis in axes]
    digits = [digit for found, axis in zip(regular, axes, strict=True) for digit in (found[1] if found else axis[0])]
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for extent, stride in merge(digits)):
        if stride <= reach:
            break
        reach += (extent - 1) * stride
    else:
        return []
    places, count = {0}, 1
    for digits_of_axis, start, size in axes:
        steps = [window(digits_of_axis, at, 1)[0] for at in range(start, start + size)]
        places, count = {place + step for place in places for step in steps}, count * size
    if len(places) == count:
        return []
    blocks = f"blocks that reach over {reach + 1} elements are {stride} apart"
    return [(rules.COPY_OVERLAP, f"{label(tile, 'the source')} overlaps itself: {blocks}")]
