"""From a plain Layout back to a tiled register layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod

from layoutalg.algebra.layout import Digits, Layout
from layoutalg.diagnostics.rules.registers import NOT_TILED
from layoutalg.tiles.registers import COPIES, Tiled, assemble
from layoutalg.tiles.tiling import Piece, Shape, Tiling, merged, row_major_strides


def shape_of(layout: Layout) -> Shape:
    """The smallest shape that holds every value of a layout with no swizzle."""
    last = layout.offset + sum((extent - 1) * max(stride, 0) for digits in layout.digits for extent, stride in digits)
    return (last // prod(layout.radices) + 1, *layout.radices)[: len(layout.outputs)]


def as_tiled(layout: Layout, vec_size: int | None = None) -> Tiled:
    """A tiled layout that binds to `layout`, whose inputs are slot, lane and warp and which has no swizzle or offset.

    The base tile is as small as it can be. The vector is as long as it can be, unless `vec_size` is given.
    """
    shape = shape_of(layout)
    slots, lanes, warps = (
        _pieces(digits, shape, name) for name, digits in zip(layout.inputs, layout.digits, strict=True)
    )
    if any(piece.axis == COPIES for piece in slots):
        raise NOT_TILED.error("a thread holds one element in several slots; a tiling can replicate only over threads")
    _require_partition([*slots, *lanes, *warps], shape)
    registers, vector = _split_vector(slots, vec_size)
    tile = list(shape)
    for axis in range(-len(shape), 0):  # the slowest registers may count whole tiles, in row-major order
        if registers and registers[0].axis == axis and registers[0].extent * registers[0].step == tile[axis]:
            tile[axis] = registers.pop(0).step
    while len(tile) > 1 and tile[0] == 1:
        del tile[0]
    others = [piece for piece in (*warps, *lanes, vector) if piece.axis < 0 and piece.extent > 1]
    return assemble(_tiling(tile, _nesting(registers, others)), warps, lanes, vector)


def _pieces(digits: Digits, shape: Shape, name: str) -> list[Piece]:
    """The digits of one input, slowest first, cut wherever they pass from one axis of the array to the next."""
    strides, pieces = row_major_strides(shape), []
    for extent, stride in _runs(digits):
        if stride <= 0:
            if stride < 0:
                raise NOT_TILED.error(f"{name} runs backwards, with stride {stride}")
            pieces.append(Piece(COPIES, extent, 0))
        while stride and extent > 1:
            axis = next(axis for axis in range(-len(shape), 0) if strides[axis] <= stride)
            step, misaligned = divmod(stride, strides[axis])
            count = min(extent, shape[axis] // step)
            if misaligned or shape[axis] % step or extent % count:
                raise NOT_TILED.error(
                    f"{name} takes {extent} steps of {stride} elements, which wrap unevenly around the axes of {shape}"
                )
            pieces.append(Piece(axis, count, step))
            extent, stride = extent // count, stride * count
    return list(merged(reversed(pieces)))


def _runs(digits: Digits) -> list[tuple[int, int]]:
    runs = merged(Piece(-1, extent, stride) for extent, stride in reversed(digits))
    return [(run.extent, run.step) for run in reversed(runs)]


def _require_partition(pieces: Sequence[Piece], shape: Shape) -> None:
    for axis in range(-len(shape), 0):
        reached = 1
        for piece in [
            *sorted((p for p in pieces if p.axis == axis), key=lambda p: p.step),
            Piece(axis, 1, shape[axis]),
        ]:
            if piece.step != reached:
                fault = f"no thread holds index {reached}" if piece.step > reached else f"steps of {piece.step} overlap"
                raise NOT_TILED.error(f"{fault} along axis {axis + len(shape)} of {shape}")
            reached *= piece.extent


def _split_vector(slots: list[Piece], vec_size: int | None) -> tuple[list[Piece], Piece]:
    *registers, run = slots or [Piece(-1, 1, 1)]
    if vec_size is None:
        vec_size = run.extent if run.step == 1 else 1
        if vec_size == 1 and not _is_nested(slots):
            vec_size = run.extent
    if vec_size == 1 or gcd(vec_size, run.extent) == 1:
        return slots, Piece(-1, 1, 1)
    vec_size = gcd(vec_size, run.extent)
    rest = Piece(run.axis, run.extent // vec_size, run.step * vec_size)
    return list(merged([*registers, rest])), Piece(run.axis, vec_size, run.step)


def _is_nested(registers: Sequence[Piece]) -> bool:
    by_axis = sorted(registers, key=lambda piece: piece.axis)
    return all(slow.axis != fast.axis or slow.step > fast.step for slow, fast in pairwise(by_axis))


def _nesting(registers: list[Piece], others: list[Piece]) -> list[Piece]:
    """All the pieces in one order that keeps the registers' own, and has large steps before small along each axis."""
    if not _is_nested(registers):
        raise NOT_TILED.error(
            "slots take a large step along an axis before they finish the small ones; a tiling orders them large to small"
        )
    waiting, order = sorted(others, key=lambda piece: (-piece.step, piece.axis)), []
    for register in registers:
        order += [piece for piece in waiting if piece.axis == register.axis and piece.step > register.step]
        waiting = [piece for piece in waiting if piece not in order]
        order.append(register)
    return order + waiting


def _tiling(tile: Sequence[int], order: Sequence[Piece]) -> Tiling:
    """One level of tiling cuts each axis at most once, in the order of the axes."""
    tiles, left, previous = [tuple(tile)], list(tile), None
    for piece in order:
        if previous is not None and piece.axis <= previous:
            tiles.append(tuple(left))
        left[piece.axis], previous = piece.step, piece.axis
    return Tiling(tiles).canonical()
