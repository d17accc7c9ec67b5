"""Two layouts of one shape, as digits that each have a stride in both."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from layoutalg.algebra.digits import Digits, extent_of, merge, restrict
from layoutalg.algebra.layout import Layout
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import local_spans


class Joint(NamedTuple):
    """One digit. Digits sort by their stride in the target."""

    target: int
    source: int
    extent: int


class Box(NamedTuple):
    """A part of a copy that is regular in both tiles. `source` does not include its layout's offset."""

    source: int
    target: int
    digits: tuple[Joint, ...]


def boxes(src: Tile, dst: Tile, target: Layout, padded: tuple[bool, ...]) -> list[Box]:
    """Boxes that cover one CTA's part of the copy, with `dst` laid out as `target`, and its copies as digits.

    Along the axes that are `padded`, they also cover all the padding that follows the view in both tiles.
    """
    axes = []
    for ours, theirs, pad in zip(local_spans(src), local_spans(dst), padded, strict=True):
        left, right = merge(src.storage.layout.digits[ours.axis]), merge(target.digits[theirs.axis])
        count = min(extent_of(left) - ours.start, extent_of(right) - theirs.start) if pad else ours.size
        axes.append(_pieces(left, right, ours.start, theirs.start, count))
    copies = tuple(Joint(stride, 0, extent) for axis in target.digits[len(axes) :] for extent, stride in merge(axis))
    return [
        Box(
            sum(piece.source for piece in pieces),
            sum(piece.target for piece in pieces) + target.offset,
            sum((piece.digits for piece in pieces), copies),
        )
        for pieces in product(*axes)
    ]


def padding_follows(tile: Tile) -> list[bool]:
    """For each axis of the view, whether it reaches the end of the tile, and the layout goes on."""
    storage = tile.storage
    ends = {span.axis: span.size for span in local_spans(tile.parent)}
    return [span.start + span.size == ends[span.axis] < storage.layout.shape[span.axis] for span in local_spans(tile)]


def _pieces(left: Digits, right: Digits, left_start: int, right_start: int, count: int) -> list[Box]:
    """Cuts one axis, at the furthest-reaching carries first, until each piece has common digits."""
    pieces, pending = [], [(0, count)]
    while pending:
        at, size = pending.pop()
        source, target = restrict(left, left_start + at, size), restrict(right, right_start + at, size)
        if source and target and (digits := _common(source[1], target[1])) is not None:
            pieces.append(Box(source[0], target[0], digits))
        else:
            _, head = max(_carry(left, left_start + at, size), _carry(right, right_start + at, size))
            pending += [(at + head, size - head), (at, head)]
    return pieces


def _carry(digits: Digits, start: int, count: int) -> tuple[int, int]:
    """The highest place that changes within a window, and the length of the window's first part when cut there."""
    best, place = (0, 0), 1
    for extent, _ in digits:
        head = -start % place or (count - 1) // place * place
        if 0 < head < count:
            best = place, head
        place *= extent
    return best


def _common(left: Digits, right: Digits) -> tuple[Joint, ...] | None:
    joints, sides = [], (list(left), list(right))
    while sides[0]:
        extent = min(sides[0][0][0], sides[1][0][0])
        joints.append(Joint(sides[1][0][1], sides[0][0][1], extent))
        for side in sides:
            whole, stride = side.pop(0)
            if whole % extent:
                return None
            if whole > extent:
                side.insert(0, (whole // extent, stride * extent))
    return tuple(joints)
