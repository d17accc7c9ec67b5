"""`compose` and `coalesce`, with the common case of composition: digits that divide each other and never carry."""

from __future__ import annotations

from layoutalg.algebra.digits import Digits, merge
from layoutalg.algebra.layout import OFFSET, Layout, Tiler, require_layout, trusted
from layoutalg.diagnostics.arguments import flag


def compose(a: Layout, b: Tiler, *, extend: bool = False) -> Layout:
    """The layout `r` with `r(i) == a(b(i))`. It has b's inputs and a's outputs.

    b's outputs feed a's inputs by name; a lone `offset` feeds a's flat index, as in CuTe. Every value of `b` must be a
    point of `a`, unless `extend` is set, which continues a's slowest digit as CuTe does. The result is swizzled only
    if an operand is. An integer `n` stands for `n:1`. A sequence composes input by input, and keeps a's inputs; None
    leaves one alone.

    >>> compose(Layout.from_cute("(6,2):(8,2)"), Layout.from_cute("(4,3):(3,1)")).to_cute()
    '((2,2),3):((24,2),8)'
    """
    if type(a) is not Layout:
        require_layout(a, "a")
    if extend is not False:
        extend = flag(extend, "extend")
    if not isinstance(b, Layout):
        from layoutalg.algebra.products import compose_with_tiler

        return compose_with_tiler(a, b, extend)
    if not b.xor:
        outer = digits_of_packed(a, b)
        if outer is not None and (result := substitute(a, outer, b)) is not None:
            return result
    from layoutalg.algebra.composition_general import compose_general

    return compose_general(a, b, extend)


def coalesce(a: Layout, *, by_mode: bool = False) -> Layout:
    """The layout with the same value at each flat index, one input `d0` and the fewest digits.

    With `by_mode`, each input is kept and has its own digits merged, so the result equals `a`.

    >>> coalesce(Layout.from_cute("(2,(1,6)):(1,(6,2))")).to_cute()
    '12:1'
    """
    require_layout(a)
    if by_mode is not False and flag(by_mode, "by_mode"):
        return trusted(a.inputs, tuple(map(merge, a.digits)), a.outputs, a.radices, a.offset, a.xor)
    return trusted(("d0",), (merge(sum(a.digits, ())),), a.outputs, a.radices, a.offset, a.xor)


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
    return trusted(b.inputs, tuple(result), a.outputs, a.radices, offset, a.xor)
