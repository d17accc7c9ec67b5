"""Layouts as matrices over F2: every digit is a bit, and nothing carries. That family is closed under everything."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from layoutalg.algebra.digits import Digits, bounds, merge
from layoutalg.algebra.f2 import Subspace
from layoutalg.algebra.layout import Layout, flat_digits, trusted
from layoutalg.algebra.xor import is_power_of_two, scramble, trim


class Matrix(NamedTuple):
    """The packed value at a flat index is `origin`, XOR `bases[k]` for each bit `k` that is set in the index."""

    origin: int
    bases: list[int]

    @property
    def support(self) -> int:
        """The bits that any value can have."""
        return reduce(or_, self.bases, self.origin)

    @property
    def distinct_values(self) -> int:
        return 1 << len(Subspace(self.bases))


def bit_strides(digits: Digits, offset: int) -> list[int] | None:
    """What each bit of each digit toggles in the sum, if no two of them, nor the least sum, share a bit."""
    taken = bounds(digits, offset)[0]
    if taken < 0:
        return None
    strides = []
    for extent, stride in digits:
        if stride < 0 and not is_power_of_two(extent):
            return None
        toggled = abs(stride)
        for _ in range((extent - 1).bit_length()):
            if taken & toggled:
                return None
            taken |= toggled
            strides.append(toggled)
            toggled <<= 1
    return strides


def matrix(layout: Layout) -> Matrix | None:
    """The layout's matrix, if its digits show that it has one."""
    strides = bit_strides(flat_digits(layout), layout.offset) if is_power_of_two(layout.size) else None
    if strides is None:
        return None
    xor = layout.xor
    return Matrix(scramble(xor, layout.offset), [scramble(xor, stride) for stride in strides] if xor else strides)


def from_matrix(
    found: Matrix, inputs: tuple[str, ...], shape: Sequence[int], outputs: tuple[str, ...], radices: tuple[int, ...]
) -> Layout:
    """The layout with this matrix: plain strides if possible, and otherwise the smallest swizzle that comes to hand."""
    plain = _as_strides(found)
    offset, strides, xor = (*plain, ()) if plain else _as_swizzle(found)
    digits, at = [], 0
    for extent in shape:
        bits = extent.bit_length() - 1
        digits.append(merge([(2, stride) for stride in strides[at : at + bits]]))
        at += bits
    return trusted(inputs, tuple(digits), outputs, radices, offset, xor)


def tidy(layout: Layout) -> Layout:
    """An equal layout, without the swizzle if it does nothing or only moves bits."""
    found = matrix(layout) if layout.xor else None
    if found is not None and _as_strides(found):
        return from_matrix(found, layout.inputs, layout.shape, layout.outputs, layout.radices)
    return trusted(layout.inputs, layout.digits, layout.outputs, layout.radices, layout.offset, trim(layout.xor))


def _as_strides(found: Matrix) -> tuple[int, list[int]] | None:
    taken, strides = 0, []
    for basis in found.bases:
        shared = basis & found.origin
        if taken & basis or shared not in (0, basis):
            return None
        taken |= basis
        strides.append(-basis if shared else basis)
    return found.origin, strides


def _as_swizzle(found: Matrix) -> tuple[int, list[int], tuple[int, ...]]:
    """Gives each vector a bit of the sum. It takes its pivot where it has one, so that most bits map to themselves."""
    vectors = [*found.bases, found.origin]
    xor = [1 << bit for bit in range(found.support.bit_length())]
    strides = [0] * len(vectors)
    space = Subspace()
    for at in sorted(range(len(vectors)), key=lambda at: (at == len(found.bases), vectors[at].bit_count())):
        if not vectors[at]:
            continue
        if left := space.reduce(vectors[at])[0]:
            space.add(left)
            bit = left.bit_length() - 1
            xor[bit] = vectors[at]
        else:
            bit = len(xor)
            xor.append(vectors[at])
        strides[at] = 1 << bit
    return strides[-1], strides[:-1], trim(xor)
