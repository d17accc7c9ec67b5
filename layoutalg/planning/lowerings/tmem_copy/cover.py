"""Covers a copy from shared memory to TMEM with `tcgen05.cp` instructions, or says why none can.

The two layouts are cut into boxes of joint digits (`algebra.tiling`), which are read in TMEM's order. They fall into
three groups. Those that step over lanes must be a shape's own, and give the stride of the source's rows. Those that
fill adjacent cells give the source's elements along a row. All others repeat the instruction.

Take a (256, 24) f16 tile. Its digits are 24 adjacent elements, 128 lanes, and 2 for the second half of the rows. A
`128x256b` copy takes 16 of the 24 elements and a `128x128b` the other 8, and each is issued twice.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from layoutalg.algebra import tiling
from layoutalg.algebra.digits import Digits, bounds, evaluate, extent_of, interleaving, merge, split, sums
from layoutalg.algebra.layout import Layout
from layoutalg.algebra.tiling import AxisSlice, Box, JointDigit
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules import descriptors, mma, tmem_copy as rules
from layoutalg.hardware.matrices import COPY_SHAPES, CopyShape, MatrixForm, matrix_form
from layoutalg.hardware.memory import TMEM_LANE_STRIDE as LANE, WORD_BITS
from layoutalg.ir.operations import Copy
from layoutalg.planning.lowerings.matrices import Blocks, Fault, address_faults, block_shape, depth_stride, describe
from layoutalg.planning.lowerings.matrix_fixes import bytes_hint
from layoutalg.planning.lowerings.tmem_copy import fixes
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import label, local_spans

_LEAST_BITS = 4 * WORD_BITS  # the least that a copy writes to a lane, and its alignment
_MAX_ELEMENTS = 1 << 21  # twice the 2-bit elements that TMEM holds


class Part(NamedTuple):
    """Instructions of one shape. Each of the windows in `rows` goes to one of `targets`, which are bits of TMEM."""

    shape: CopyShape
    form: MatrixForm
    rows: Blocks
    depth: Blocks
    targets: list[int]


def cover_copy(op: Copy, problems: list[Problem]) -> list[Part]:
    """Adds the first problem under each rule to `problems`. The parts are the whole copy only if none is an error."""
    source, layout = op.src.storage, tiling.without_xor(op.dst.storage.layout)
    faults = _storage_faults(op, layout)
    parts: list[Part] = []
    if not faults and source.swizzle and layout:
        form = matrix_form(source.swizzle, False, 8 if source.padded else source.element.bits)
        # Moving padding can fill a shape, so move as little as will do. If nothing does, report the faults with all.
        for padded in _padding_choices(op):
            faults = []
            parts = [part for box in _boxes(op, layout, padded) for part in _cover_box(op, layout, form, box, faults)]
            if _only_warnings(faults):
                break
        faults += _overlap_faults(op.src)
    if source.padded and op.dst.storage.padded:
        faults.append(Fault(mma.NARROW_IN_TMEM, f"the copy gives each {op.src.dtype} element a byte of TMEM"))
    if any(part.rows.size == 4 for part in parts):
        faults.append(Fault(rules.COPY_UNCONFIRMED, f"{label(op.dst, 'the destination')} has one row in each quarter"))
    first = {fault.rule.code: fault for fault in reversed(faults)}
    problems += [rule.problem(message, partial(fixes.candidates, op)) for rule, message in reversed(first.values())]
    return parts


def _only_warnings(faults: list[Fault]) -> bool:
    return all(fault.rule.severity == "warning" for fault in faults)


def _storage_faults(op: Copy, layout: Layout | None) -> list[Fault]:
    source, faults = op.src.storage, []
    src, dst = label(op.src, "the source"), label(op.dst, "the destination")
    unreadable, unwritable = partial(Fault, descriptors.SMEM_LAYOUT), partial(Fault, rules.COPY_COLUMNS)
    if source.swizzle is None:
        faults.append(unreadable(f"the XOR map of {src} is none of the hardware's swizzles{bytes_hint(op.src)}"))
    elif source.swizzle.atom == 32:
        faults.append(unreadable(f"{src} has 32-byte swizzle atoms, and a copy reads it as K-major"))
    if layout is None:
        faults.append(unwritable(f"{dst} has an XOR map, and a copy writes TMEM without one"))
    elif op.dst.size > _MAX_ELEMENTS:
        faults.append(unwritable(f"{dst} has {op.dst.size} elements, which is more than TMEM has room for"))
    elif source.padded != op.dst.storage.padded:
        padded, packed = (src, dst) if source.padded else (dst, src)
        faults.append(unwritable(f"{padded} is padded to a byte for each element, and {packed} is not"))
    return faults


def _padding_choices(op: Copy) -> list[tuple[bool, ...]]:
    """Each choice of the axes along which to copy padding too, from none to all that have some in both tiles."""
    in_both = map(all, zip(_padding_follows(op.src), _padding_follows(op.dst), strict=True))
    return list(product(*((False, True) if follows else (False,) for follows in in_both)))


def _padding_follows(tile: Tile) -> list[bool]:
    """For each axis of the view, whether it reaches the end of the tile, and the layout goes on."""
    ends, extents = {span.axis: span.size for span in local_spans(tile.parent)}, tile.storage.layout.shape
    return [span.start + span.size == ends[span.axis] < extents[span.axis] for span in local_spans(tile)]


def _axes(tile: Tile, layout: Layout) -> list[AxisSlice]:
    return [AxisSlice(layout.digits[span.axis], span.start, span.size) for span in local_spans(tile)]


def _boxes(op: Copy, layout: Layout, padded: tuple[bool, ...]) -> list[Box]:
    """One CTA's part of the copy, in TMEM's order. Targets include their layout's offset, and sources do not."""
    sources, targets = _axes(op.src, op.src.storage.layout), _axes(op.dst, layout)
    for at in (at for at, pad in enumerate(padded) if pad):
        size = min(extent_of(axis.digits) - axis.start for axis in (sources[at], targets[at]))
        sources[at], targets[at] = sources[at].part(0, size), targets[at].part(0, size)
    # A tile that is held several times has a further axis, along which the source stands still.
    copies = [JointDigit(extent, 0, step) for axis in layout.digits[len(targets) :] for extent, step in merge(axis)]
    return [
        tiling.in_target_order(Box(box.source, box.target + layout.offset, (*copies, *box.digits)))
        for box in tiling.common_boxes(sources, targets)
    ]


def _cover_box(op: Copy, layout: Layout, form: MatrixForm, box: Box, faults: list[Fault]) -> list[Part]:
    lanes = [digit for digit in box.digits if digit.target >= LANE]
    run, repeats = tiling.dense_run([digit for digit in box.digits if digit.target < LANE], form.bits)
    run = _with_holes(run, layout, form)
    shapes = {shape: rows for shape in COPY_SHAPES if (rows := _source_rows(shape, lanes)) is not None}

    dst, count, before = label(op.dst, "the destination"), extent_of(run), len(faults)
    if not shapes or box.target >= LANE:
        faults.append(Fault(rules.COPY_LANES, _lanes_message(dst, lanes, box.target // LANE)))
    starts = [box.target, *(box.target + digit.target for digit in repeats)]
    if count * form.bits % min((shape.bits for shape in shapes), default=_LEAST_BITS):
        filled = f"{count * form.bits} adjacent bits of a lane, with {count} element{'s' * (count > 1)}"
        faults.append(Fault(rules.COPY_COLUMNS, f"{dst} fills {filled}, and a copy fills 128 or 256"))
    elif misaligned := [start % LANE for start in starts if start % _LEAST_BITS]:
        column, bit = divmod(misaligned[0], WORD_BITS)
        where = f"column {column}, bit {bit}" if bit else f"column {column}"
        message = f"a copy to {dst} starts at {where}, not at a multiple of 4 columns"
        faults.append(Fault(mma.COLUMN_ALIGNMENT, message))
    if len(faults) > before:  # only the source's own alignment is independent of these
        in_source = address_faults(op.src, "the source", form, (Blocks(box.source),), (Blocks(0),))
        faults += [fault for fault in in_source if fault.rule is descriptors.SWIZZLE_ALIGNMENT]
        return []

    parts, done = [], 0
    while done < count:
        rest = AxisSlice(run, done, count - done)
        part, found = _widest_part(op.src, form, shapes, rest, Box(box.source, box.target, tuple(repeats)))
        faults += found
        if part is None:
            return []
        parts.append(part)
        done += part.depth.size
    return parts


def _with_holes(run: Digits, layout: Layout, form: MatrixForm) -> Digits:
    """Lengthens a run of whole cells to four, if the tile keeps nothing in the rest of any four."""
    bits = extent_of(run) * form.bits
    if bits >= _LEAST_BITS or bits % WORD_BITS or len(run) != 1 or layout.offset % _LEAST_BITS:
        return run
    _, last_used = bounds([(extent, stride % _LEAST_BITS) for axis in layout.digits for extent, stride in axis])
    ((_, stride),) = run
    return ((form.unit, stride),) if last_used < bits else run


def _source_rows(shape: CopyShape, lanes: list[JointDigit]) -> Digits | None:
    """The source's digits over the shape's rows, if the shape writes these lanes and repeats the right ones."""
    _, lanes_apart, _ = shape.lanes[0]
    source, left_over = tiling.dense_run(lanes, lanes_apart * LANE)
    rows: Digits = ()
    for extent, _, copied in shape.lanes:
        if (halves := split(source, extent)) is None:
            return None
        low, source = halves
        if not copied:
            rows += low
        elif any(stride for _, stride in low):
            return None
    return None if source or left_over else merge(rows)


def _widest_part(
    source: Tile, form: MatrixForm, shapes: dict[CopyShape, Digits], run: AxisSlice, repeats: Box
) -> tuple[Part | None, list[Fault]]:
    """The widest of `shapes` that copies the start of `run`. Where none does, the faults of the narrowest."""
    src, faults = label(source, "the source"), []
    for shape, row_digits in shapes.items():
        size = shape.bits // form.bits
        # Metadata keeps to 128 bits, the one shape in which CUTLASS and Mosaic GPU are known to copy it.
        if size > run.size or (form.bits == 2 and shape.name == "128x256b"):
            continue
        base, digits, _ = tiling.window(run.part(0, size))
        if (k_stride := depth_stride(form, digits, size)) is None:
            elements = f"the {size} elements that fill {shape.bits // WORD_BITS} adjacent cells"
            faults = [Fault(rules.COPY_COLUMNS, f"{elements} {describe(digits)} in {src}")]
        elif (row_stride := tiling.block_stride(row_digits, form.rows)) is None:
            message = f"the rows that the lanes take from {src} {describe(row_digits)}; {block_shape(form)}"
            faults = [Fault(descriptors.SMEM_LAYOUT, message)]
        else:
            rows = Blocks(repeats.source, extent_of(row_digits), row_stride, tiling.source_digits(repeats.digits))
            depth = Blocks(base, size, k_stride)
            faults = address_faults(source, "the source", form, (rows,), (depth,))
            if _only_warnings(faults):
                targets = sums(tiling.target_digits(repeats.digits), repeats.target + run.start * form.bits)
                return Part(shape, form, rows, depth, targets), faults
    return None, faults


def _lanes_message(dst: str, lanes: list[JointDigit], first: int) -> str:
    used = sorted({address // LANE for address in sums(tiling.target_digits(lanes), first * LANE)})
    if len(used) == 128:
        return f"the lanes of {dst} do not each take a row that starts in the same column"
    lows, highs = ([lane for lane in used if lane + step not in used] for step in (-1, 1))
    runs = [f"{low}-{high}" for low, high in zip(lows, highs, strict=True)]
    listed = ", ".join(runs[:4]) + ", ..." * (len(runs) > 4)
    return f"{dst} is in lanes {listed}, so a copy would overwrite the other {128 - len(used)}"


def _overlap_faults(tile: Tile) -> list[Fault]:
    """Elements are listed only where the strides interleave, which is rare in a legal source."""
    axes = _axes(tile, tile.storage.layout)
    windows = [(tiling.window(axis).digits, axis.digits) for axis in axes]
    clash = interleaving(merge(digit for own, whole in windows for digit in (whole if own is None else own)))
    if clash is None:
        return []
    offsets = {0}
    for digits, start, size in axes:
        steps = [evaluate(digits, index) for index in range(start, start + size)]
        offsets = {offset + step for offset in offsets for step in steps}
    if len(offsets) == prod(axis.size for axis in axes):
        return []
    reach, stride = clash
    blocks = f"blocks that reach over {reach + 1} elements are {stride} apart"
    return [Fault(rules.COPY_OVERLAP, f"{label(tile, 'the source')} overlaps itself: {blocks}")]
