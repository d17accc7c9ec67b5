"""The common case of composition: digits that divide each other and never carry."""

from __future__ import annotations

from layoutalg.algebra.digits import Digits, merge
from layoutalg.algebra.layout import OFFSET, Layout, lend_nesting, trusted


def digits_of_packed(a: Layout, b: Layout) -> Digits | None:
    """a's merged digits, over b's packed value. None unless b's radices are the extents of the inputs they feed."""
    if b.outputs == a.inputs:
        if b.radices != a.shape[1:]:
            return None
        return merge(sum(a.digits[::-1], ()))
    return merge(sum(a.digits, ())) if b.outputs == OFFSET else None


def substitute(a: Layout, outer: Digits, b: Layout) -> Layout | None:
    """`a` after an unswizzled `b`, if each digit of `b` falls into whole pieces of the digits of `outer`.

    Each piece then moves one outer digit. If together they cannot push any outer digit past its extent, nothing
    carries and every value is a point of `a`, so the pieces' values simply add.
    """
    room = [extent - 1 for extent, _ in outer]
    offset, start = a.offset, b.offset
    if start:
        for at, (extent, stride) in enumerate(outer):
            start, digit = divmod(start, extent)
            room[at] -= digit
            offset += digit * stride
        if start:
            return None
    result = []
    for digits in b.digits:
        pieces = []
        for count, step in digits:
            if count == 1 or not step:
                pieces.append((count, 0))
                continue
            at = -1
            for extent, stride in outer:
                at += 1
                if step % extent == 0:
                    step //= extent
                    continue
                reach = (count - 1) * step
                if 0 < reach <= room[at]:
                    room[at] -= reach
                    pieces.append((count, step * stride))
                    break
                piece = extent // step
                if step < 0 or extent % step or count % piece or room[at] < extent - step:
                    return None
                room[at] -= extent - step
                pieces.append((piece, step * stride))
                count, step = count // piece, 1
            else:
                return None
        result.append(tuple(pieces))
    return trusted(b.inputs, tuple(result), a.outputs, a.radices, offset, a.xor, lend_nesting(b))
