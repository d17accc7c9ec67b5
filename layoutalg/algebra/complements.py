"""`complement`: the shifts that make copies of a layout fill a range."""

from __future__ import annotations

from layoutalg.algebra.digits import merge
from layoutalg.algebra.layout import Layout, as_modes, mode_names, require_layout, trusted
from layoutalg.diagnostics.arguments import flag, integer
from layoutalg.diagnostics.rules.algebra import NO_COMPLEMENT


def complement(a: Layout, size: int = 1, *, gaps: bool = False) -> Layout:
    """The increasing layout `r` such that each of `0 .. total - 1` is one distinct value of `a` plus one value of `r`.

    `total` is `size`, rounded up to a multiple of what `a` spans. Several outputs count as their packed value. With
    `gaps`, a stride that is no multiple of what the smaller ones span is accepted, as in CuTe: the sums are still
    distinct, but some values are left out.

    >>> complement(Layout.from_cute("4:2"), 24).to_cute()
    '(2,3):(1,8)'
    """
    require_layout(a)
    size = integer(size, "size", 1)
    gaps = gaps is not False and flag(gaps, "gaps")
    least, digits = a.offset, sum(a.digits, ())
    if a.xor:
        from layoutalg.algebra.listing import listing  # noqa: PLC0415 - start-up time

        least, digits = listing(a)
    steps = []
    for extent, stride in digits:
        if stride < 0:
            least, stride = least + (extent - 1) * stride, -stride
        if stride and extent > 1:
            steps.append((stride, extent))
    steps.sort()
    holes = []
    span = 1
    for stride, extent in steps:
        if stride != span:
            if stride < span or (stride % span and not gaps):
                fault = "overlaps" if stride < span else "is not a multiple of"
                raise NO_COMPLEMENT.error(f"stride {stride} {fault} the {span} values that the smaller strides span")
            holes.append((stride // span, span))
        span = stride * extent
    holes.append((-(-size // span), span))
    modes = as_modes(merge(holes))
    return trusted(mode_names(len(modes)), modes, a.outputs, a.radices, -least)
