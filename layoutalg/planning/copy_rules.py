"""Whether a `Copy` or a `ReduceLoad` is legal."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from layoutalg import algebra
from layoutalg.algebra.digits import restrict
from layoutalg.diagnostics import Fix, LayoutError, Problem
from layoutalg.diagnostics.rules import copies as rules
from layoutalg.hardware import costs
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.hardware.memory import TMEM_LANE_STRIDE, WORD_BITS
from layoutalg.hardware.reductions import reduction_forms
from layoutalg.hardware.targets import Target, targets_with
from layoutalg.ir.operations import Copy, ReduceLoad
from layoutalg.planning import dynamic, points, tmem_alignment
from layoutalg.planning.moves import moves_of
from layoutalg.tiles import Fragment, GmemTile, SmemTile, Tile
from layoutalg.tiles.tile import is_whole, label, may_overlap

MAX_ELEMENTS = 1 << 20
MAX_GLOBAL = 1 << 40  # bytes, and elements
MAX_SPAN = 1 << 31  # bytes from a view's first address to its last; also a run-time start's bound


def is_tensor_core_copy(op: Copy) -> bool:
    return op.src.memory == "shared" and op.dst.memory == "tmem" and op.via is None


def pairing_problems(op: Copy | ReduceLoad) -> Iterator[Problem]:
    """What must hold before a copy can be looked at any further."""
    src, dst = op.src, op.dst
    if src.shape != dst.shape:
        yield rules.COPY_SHAPE.problem(
            f"the source is {src.shape}, and the destination {dst.shape}", lambda: _reshaped(op)
        )
    if src.dtype != dst.dtype:
        yield rules.COPY_DTYPE.problem(
            f"the source is {src.dtype}, and the destination {dst.dtype}", lambda: _retyped(op)
        )
    if src.cta_split != dst.cta_split and not isinstance(src, GmemTile) and not isinstance(dst, GmemTile):
        yield rules.COPY_CTA_SPLIT.problem(
            f"the source has cta_split={src.cta_split}, and the destination cta_split={dst.cta_split}",
            lambda: [Fix(f"give the destination cta_split={src.cta_split}", _split_like_source(op))],
        )
    for role, tile in op.tiles.items():
        if excess := _excess(tile):
            yield rules.COPY_TOO_LARGE.problem(f"{label(tile, role)} {excess}")


def _reshaped(op: Copy | ReduceLoad) -> Iterator[Fix]:
    if op.src.shape == op.dst.shape[::-1]:
        yield Fix("copy to the destination's .T, which transposes the data", op.replace(dst=op.dst.T))
    elif len(op.src.shape) == len(op.dst.shape):
        common = tuple(map(min, op.src.shape, op.dst.shape))
        box = tuple(map(slice, common))
        yield Fix(f"copy only the first {common} elements of each", op.replace(src=op.src[box], dst=op.dst[box]))


def _retyped(op: Copy | ReduceLoad) -> Iterator[Fix]:
    yield Fix(f"make the destination {op.src.dtype}", op.replace(dst=op.dst.replace(dtype=op.src.dtype)))


def _split_like_source(op: Copy | ReduceLoad) -> Copy | ReduceLoad:
    axis = op.src.cta_split
    split = None if axis is None or axis >= len(op.dst.spans) else op.dst.spans[axis].axis
    return op.replace(dst=op.dst.replace(cta_split=split))


def _excess(tile: Tile) -> str:
    if tile.size > MAX_ELEMENTS:
        return f"has {tile.size} elements, and one copy moves at most {MAX_ELEMENTS}: copy it in slices"
    if isinstance(tile, GmemTile):
        return _global_excess(tile)
    whole = prod(tile.storage.shape) if tile.storage.splat else tile.storage.layout.size
    return f"has {whole} places on the chip, and the limit is {2 * MAX_ELEMENTS}" * (whole > 2 * MAX_ELEMENTS)


def _global_excess(tile: GmemTile) -> str:
    nbytes = tile.nbytes
    if (whole := max(nbytes, prod(tile.storage.shape))) > MAX_GLOBAL:
        return f"spans {whole} bytes or elements, and the limit is {MAX_GLOBAL}"
    for moving in (span.dynamic for span in tile.spans if span.dynamic):
        if moving.max_start >= MAX_SPAN:
            return f"has starts of {moving.name!r} up to {moving.max_start}, and the limit is {MAX_SPAN - 1}"
    if nbytes > MAX_SPAN and (apart := points.spread(tile) * tile.storage.element.bits // 8) >= MAX_SPAN:
        return f"has elements {apart} bytes apart, and the limit for one copy is {MAX_SPAN - 1}: copy it in slices"
    return ""


def operand_problems(op: Copy | ReduceLoad) -> Iterator[Problem]:
    """What can be said of each side alone."""
    src, dst = op.src, op.dst
    if src.memory == "multimem":
        yield rules.MULTIMEM_SOURCE.problem(
            f"{label(src, 'the source')} is a multimem tile",
            lambda: [Fix("read this device's own buffer", op.replace(src=src.replace(multimem=False)))],
        )
    if dst.memory != "registers" and not _excess(dst) and _overlaps_itself(dst):
        yield rules.DESTINATION_OVERLAPS.problem(
            f"the layout of {label(dst, 'the destination')} puts two elements in one place", lambda: _spread_out(op)
        )
    if dst.storage.splat and not _excess(src) and (reason := _not_one_value(src, dst)):
        yield rules.SPLAT_DESTINATION.problem(f"{label(dst, 'the destination')} is a splat, and {reason}")
    if isinstance(op, Copy) and op.reduce:
        yield from _reduction_problems(op, op.reduce)


def _overlaps_itself(tile: Tile) -> bool:
    return may_overlap(tile) and not algebra.is_injective(tile.storage.layout)


def _spread_out(op: Copy | ReduceLoad) -> Iterator[Fix]:
    for argument in ("k_tile_stride", "strides", "layout"):
        if op.dst.recipe.arguments.get(argument) is not None:
            yield Fix(f"leave out the destination's {argument}", op.replace(dst=op.dst.replace(**{argument: None})))


def _not_one_value(src: Tile, dst: Tile) -> str:
    if dst.storage.value is not None:
        return "its value is a constant"
    if not is_whole(dst):
        return "only a slice of it is written"
    broadcast = isinstance(src, SmemTile | GmemTile) and len(set(next(points.places(src)))) == 1
    return "" if src.storage.splat or src.size == 1 or broadcast else "the source can hold several values"


def _reduction_problems(op: Copy, reduce: str) -> Iterator[Problem]:
    dst, element = op.dst, op.dst.storage.element
    if dst.memory in ("registers", "tmem"):
        yield rules.REDUCE_DESTINATION.problem(
            f"reduce={reduce!r} was asked for, and {label(dst, 'the destination')} is in {dst.memory}",
            lambda: [Fix("overwrite the destination, with no reduction", op.replace(reduce=None))],
        )
    elif not reduction_forms(dst.memory, reduce, element):
        types = ", ".join(name for name, other in DTYPES.items() if reduction_forms(dst.memory, reduce, other))
        yield rules.REDUCE_TYPE.problem(
            f"there is no {reduce} of {element.name} in {dst.memory} memory, only of {types}"
        )
    elif dst.memory == "multimem" and element.category == "float" and reduce != "add":
        yield rules.MULTIMEM_FLOAT_EXTREMUM.problem(f"this uses multimem.red.{reduce} on {element.name}")


def needs_pairs(op: Copy) -> bool:
    """Whether the narrowest instruction for this reduction takes two elements."""
    if op.reduce is None or not isinstance(op.dst, GmemTile):
        return False
    element = op.dst.storage.element
    return 8 * min(reduction_forms(op.dst.memory, op.reduce, element), default=0) > element.bits


def register_route_problems(op: Copy, scratch: int) -> Iterator[Problem]:
    """For a copy through registers whose tiles pair up."""
    yield from _start_problems(op)
    for role, tile in op.tiles.items():
        if tile.memory == "tmem" and tile.storage.padded:
            bits = "2 to 5" if tile.dtype == "e2m1" else "0 to 5"
            yield rules.TMEM_PADDED_BITS.problem(f"{label(tile, role)} is taken to keep {tile.dtype} in bits {bits}")
    if needs_pairs(op):
        yield from _pair_problems(op, scratch)
    elif scratch < costs.MIN_SCRATCH:
        yield from _crossing_problems(op.src, op.dst, scratch)


def _start_problems(op: Copy | ReduceLoad) -> list[Problem]:
    return list(dynamic.movement_problems(op)) or list(tmem_alignment.view_problems(op))


def _pair_problems(op: Copy, scratch: int) -> Iterator[Problem]:
    src, dst, split = op.src, op.dst, op.src.cta_split
    assert isinstance(dst, GmemTile)
    halves = [dst]
    if split is not None:
        middle, before = dst.shape[split] // 2, (slice(None),) * split
        halves = [dst[(*before, slice(middle))], dst[(*before, slice(middle, None))]]
    offsets = [next(points.places(half)) for half in halves]
    odd_moves = any(span.dynamic and (moves := moves_of(dst, span)) and moves.divisor & 1 for span in dst.spans)
    same_parity = all((one ^ other) & 1 == 0 for one, other in zip(offsets[0], offsets[-1], strict=True))
    paired = all(set(half) == {offset ^ 1 for offset in half} for half in offsets) and same_parity
    if dst.alignment < 4 or odd_moves or not paired:
        yield rules.REDUCE_VECTOR.problem(f"{label(dst, 'the destination')} is not made of pairs aligned to 4 bytes")
    elif scratch < costs.MIN_SCRATCH and not _reaches_pairs(src, offsets):
        yield _too_little(f"reduce={op.reduce!r} takes pairs of elements that no one thread holds", scratch)


def _reaches_pairs(src: Tile, offsets: list[list[int]]) -> bool:
    if src.memory == "registers" and not src.storage.splat:
        return all(points.holds_pairs(src, half) for half in offsets)
    return src.memory != "tmem"


def _crossing_problems(src: Tile, dst: Tile, scratch: int) -> Iterator[Problem]:
    if {src.memory, dst.memory} <= {"registers", "tmem"}:
        yield from _missing(points.elements_by_warp(src), dst, scratch)


def _missing(reached: list[set[int]], dst: Tile, scratch: int) -> Iterator[Problem]:
    for warp, (has, needs) in enumerate(zip(reached, points.elements_by_warp(dst), strict=True)):
        if missing := needs - has:
            element = points.coordinates(dst, min(missing))
            yield _too_little(f"warp {warp} needs element {element}, which only other warps can reach", scratch)
            return


def _too_little(cause: str, scratch: int) -> Problem:
    return rules.SCRATCH_TOO_SMALL.problem(
        f"{cause}: that needs {costs.MIN_SCRATCH} bytes of scratch (more saves rounds), and there are {scratch}"
    )


def row_reduction_problems(op: ReduceLoad, target: Target, scratch: int, paired: bool) -> Iterator[Problem]:
    if target.tcgen05 and not target.load_reduce:
        yield rules.LOAD_REDUCE_TARGET.problem(f"{target} has no tcgen05.ld.red; {targets_with('load_reduce')} do")
    if reason := _bad_row_reduction(op):
        yield rules.LOAD_REDUCE_OPERANDS.problem(reason)
    elif paired:
        yield from _start_problems(op)
        if scratch < costs.MIN_SCRATCH:
            width = op.src.shape[1]
            rows = [{element // width for element in reached} for reached in points.elements_by_warp(op.src)]
            yield from [*_crossing_problems(op.src, op.dst, scratch), *_missing(rows, op.rows, scratch)][:1]


def _bad_row_reduction(op: ReduceLoad) -> str:
    src, rows = op.src, op.rows
    if src.memory != "tmem" or len(src.shape) != 2 or src.dtype not in ("f32", "s32", "u32") or src.shape[1] < 4:
        return f"the source must be a TMEM matrix of f32, s32 or u32 with at least 4 columns, not {src!r}"
    if (op.absolute or op.propagate_nan) and src.dtype != "f32":
        return f"absolute and propagate_nan are for f32, not {src.dtype}"
    if not all(isinstance(tile, Fragment) and not tile.storage.splat for tile in (op.dst, rows)):
        return "dst and rows must be fragments, and not splats"
    if (rows.shape, rows.dtype, rows.cta_split) != (src.shape[:1], src.dtype, src.cta_split):
        return f"rows must be {src.shape[:1]} {src.dtype} and split like the source, not {rows.shape} {rows.dtype}"
    layout, (_, along) = src.storage.layout, src.spans
    try:
        columns = restrict(layout.digits[along.axis], along.start, along.size)
        starts = next(points.places(src[:, :1]))
    except LayoutError:
        return "the columns must not be split between CTAs"
    one_block = len({start % TMEM_LANE_STRIDE for start in starts}) == 1 and len(set(starts)) == len(starts)
    if layout.xor or not one_block or columns is None or columns[1] != ((along.size, WORD_BITS),):
        return "each row must lie in consecutive columns of its own lane, and all rows in the same columns"
    return ""
