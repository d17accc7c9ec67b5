"""Writes CuTe text."""

from __future__ import annotations

from collections.abc import Iterator

from layoutalg.algebra.digits import Digits
from layoutalg.algebra.layout import Layout, trusted
from layoutalg.algebra.linear import Matrix, from_matrix, matrix, tidy
from layoutalg.algebra.xor import MAX_SWIZZLE_BITS, Xor, after, moves, swizzle_xor, trim
from layoutalg.diagnostics.rules.algebra import NOT_CUTE

Swizzle = tuple[int, int, int]


def write(layout: Layout) -> str:
    if layout.radices:
        raise NOT_CUTE.error(
            f"this layout has the outputs {layout.outputs}; compose a buffer's layout with it to get one offset"
        )
    swizzle, plain = _peel_swizzle(layout) if trim(layout.xor) else (None, layout)
    text = f"{_tree(plain.digits, 0)}:{_tree(plain.digits, 1)}"
    if plain.offset:
        # CuTe has offsets only inside a composed layout, and the swizzle of no bits is the identity.
        swizzle, text = swizzle or (0, 0, 0), f"{plain.offset} o {text}"
    return "Sw<{},{},{}> o {}".format(*swizzle, text) if swizzle else text


def _tree(modes: tuple[Digits, ...], part: int) -> str:
    leaves = [[str(digit[part]) for digit in digits or ((1, 0),)] for digits in modes]
    if len(leaves) == 1 and len(leaves[0]) == 1:
        return leaves[0][0]
    return "({})".format(",".join(mode[0] if len(mode) == 1 else f"({','.join(mode)})" for mode in leaves))


def _peel_swizzle(layout: Layout) -> tuple[Swizzle | None, Layout]:
    """A swizzle, and the unswizzled layout that it turns into `layout`."""
    for swizzle in _candidates(layout):
        undone = after(swizzle_xor(*swizzle), layout.xor) if swizzle else layout.xor
        plain = tidy(trusted(layout.inputs, layout.digits, offset=layout.offset, xor=undone))
        if not plain.xor:
            return swizzle, plain
    flips = ", ".join(f"bit {bit} becomes {image:#b}" for bit, image in enumerate(layout.xor) if image != 1 << bit)
    raise NOT_CUTE.error(f"no single Sw<B,M,S> was found that does what this layout's xor does: {flips}")


def _candidates(layout: Layout) -> Iterator[Swizzle | None]:
    yield from _fields(layout.xor)
    yield None
    if found := matrix(layout):
        yield from _fields(from_matrix(Matrix(0, found.bases), layout.inputs, layout.shape, layout.outputs, ()).xor)


def _fields(xor: Xor) -> Iterator[Swizzle]:
    """For each distance that bits move, the swizzle that covers them."""
    for shift, sources in moves(xor).items():
        first = (sources & -sources).bit_length() - 1
        bits, base = sources.bit_length() - first, first - max(shift, 0)
        if bits <= abs(shift) and bits + base + abs(shift) <= MAX_SWIZZLE_BITS:
            yield bits, base, shift
