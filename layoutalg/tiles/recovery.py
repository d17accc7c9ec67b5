"""From a plain Layout back to a tiled register layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod

from layoutalg.algebra.digits import Digits, bounds, merge
from layoutalg.algebra.layout import Layout, flat_digits
from layoutalg.diagnostics.rules.registers import NOT_TILED
from layoutalg.tiles.tiling import COPIES, Piece, Shape, Tiling, merged, row_major_strides

_USUAL_VECTOR = 8  # the longest in a named layout, and 16 bytes of a 16-bit type


def shape_of(layout: Layout) -> Shape:
    """The smallest shape that holds every value of a layout with no swizzle."""
    last = bounds(flat_digits(layout), layout.offset)[1]
    return (last // prod(layout.radices) + 1, *layout.radices)[: len(layout.outputs)]


def tiling_of(layout: Layout, vec_size: int | None) -> tuple[Tiling, list[Piece], list[Piece], Piece]:
    """A tiling, and the pieces of it that warps, lanes and the vector take, which together hold what `layout` does.

    `layout` has the inputs slot, lane and warp, and no swizzle or offset.
    The base tile is as small as it can be. The vector is as near to `vec_size` as the slots allow.
    """
    shape = shape_of(layout)
    if (held := prod(extent for digits in layout.digits for extent, stride in digits if stride)) < prod(shape):
        raise NOT_TILED.error(
            f"the layout leaves gaps: it holds at most {held} of the {prod(shape)} elements of {shape}"
        )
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
    return _tiling(tile, _nesting(registers, others)), warps, lanes, vector


def _pieces(digits: Digits, shape: Shape, name: str) -> list[Piece]:
    """The digits of one input, slowest first, cut wherever they pass from one axis of the array to the next."""
    strides, pieces = row_major_strides(shape), []
    for extent, stride in merge(digits):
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
    if not _is_nested(slots):  # only the vector may be out of order, so it has to be the whole run
        return registers, run
    length = gcd(run.extent, vec_size or (_USUAL_VECTOR if run.step == 1 else 1))
    if length == 1:
        return slots, Piece(-1, 1, 1)
    rest = Piece(run.axis, run.extent // length, run.step * length)
    return list(merged([*registers, rest])), Piece(run.axis, length, run.step)


def _is_nested(registers: Sequence[Piece]) -> bool:
    by_axis = sorted(registers, key=lambda piece: piece.axis)
    return all(slow.axis != fast.axis or slow.step > fast.step for slow, fast in pairwise(by_axis))


def _nesting(registers: list[Piece], others: list[Piece]) -> list[Piece]:
    """All the pieces in one order that keeps the registers' own, and has large steps before small along each axis."""
    if not _is_nested(registers):
        raise NOT_TILED.error("slots count large steps along an axis faster than small ones, and not as a vector")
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
