"""Writes CuTe text."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from layoutalg.algebra.bases import vectors_of
from layoutalg.algebra.layout import Layout, mode_names, modes_of, nesting_of, trusted, unpack, with_nesting
from layoutalg.algebra.linear import Matrix, from_matrix, matrix, tidy
from layoutalg.algebra.nesting import Mode
from layoutalg.algebra.xor import MAX_SWIZZLE_BITS, Xor, after, moves, swizzle_xor, trim
from layoutalg.diagnostics.rules.algebra import NOT_CUTE

Swizzle = tuple[int, int, int]


def write(layout: Layout) -> str:
    if layout.radices:
        return _with_basis_strides(layout)
    swizzle, plain = _peel_swizzle(layout) if trim(layout.xor) else (None, layout)
    text = _shape_and_stride(with_nesting(plain, nesting_of(layout)), str)
    if plain.offset:
        # CuTe has offsets only inside a composed layout, and the swizzle of no bits is the identity.
        swizzle, text = swizzle or (0, 0, 0), f"{plain.offset} o {text}"
    return "Sw<{},{},{}> o {}".format(*swizzle, text) if swizzle else text


def _with_basis_strides(layout: Layout) -> str:
    """Text has no names, so it would lose the meaning of any axes but `d0`, `d1`, ...."""
    is_unnamed = (layout.inputs, layout.outputs) == (mode_names(len(layout.inputs)), mode_names(len(layout.outputs)))
    vectors = vectors_of(layout) if is_unnamed else None
    strides = [stride for digits in vectors.digits for _, stride in digits] if vectors else []
    if vectors is None or any(sum(map(bool, stride)) > 1 for stride in strides):
        raise NOT_CUTE.error(
            f"this layout has the outputs {layout.outputs}; compose a buffer's layout with it to get one offset"
        )

    def basis(stride: int) -> str:
        return next((f"{step}@{at}" for at, step in enumerate(unpack(stride, layout.radices)) if step), "0")

    text = _shape_and_stride(layout, basis)
    if any(vectors.origin) or f"@{len(layout.radices)}" not in text:  # the origin also tells how many outputs there are
        return f"ArithTuple({','.join(map(str, vectors.origin))}) o {text}"
    return text


def _shape_and_stride(layout: Layout, spell_stride: Callable[[int], str]) -> str:
    def spelt(mode: Mode, is_stride: bool) -> str:
        if isinstance(mode, list):
            return f"({','.join(spelt(member, is_stride) for member in mode)})"
        return spell_stride(mode[1]) if is_stride else str(mode[0])

    modes = modes_of(layout)
    # One input of several digits needs brackets, or it would read back as several inputs.
    whole = modes[0] if isinstance(nesting_of(layout), int) and not isinstance(modes[0], list) else modes
    return f"{spelt(whole, False)}:{spelt(whole, True)}"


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
