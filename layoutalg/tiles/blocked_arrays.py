"""Arrays to and from grids of an `Atom`, as reshapes and one transposition that are read off its digits."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.hardware.atoms import Atom


class _Axes(NamedTuple):
    """A grid of blocks, split into one axis for each digit."""

    stored: tuple[int, ...]  # in memory order, with the gaps that follow each digit
    used: tuple[int, ...]  # the same, without the gaps
    order: tuple[int, ...]  # those axes in logical order


def _axes(atom: Atom, batch: tuple[int, ...], grid: tuple[int, ...]) -> _Axes:
    """`batch` and `grid` are the leading axes of the blocks. A row's fields count as its fastest columns."""
    halves, rows, columns = atom.halves, atom.rows, atom.fields + atom.columns
    digits = sorted(halves + rows + columns, key=lambda digit: -digit[1])
    strides = [atom.size * atom.element_bits, *(stride for _, stride in digits)]
    lead = len(batch)
    first, second, third = ([lead + 2 + digits.index(d) for d in reversed(part)] for part in (halves, rows, columns))
    return _Axes(
        (*batch, *grid, *(outer // inner for outer, inner in pairwise(strides))),
        (*batch, *grid, *(extent for extent, _ in digits)),
        (*range(lead), *first, lead, *second, lead + 1, *third),
    )


def logical_view(blocks: Any, atom: Atom) -> Any:
    """(..., row blocks, K blocks, lines, line) with one axis for each digit, slowest first. NumPy copies nothing."""
    axes = _axes(atom, blocks.shape[:-4], blocks.shape[-4:-2])
    return blocks.reshape(axes.stored)[tuple(map(slice, axes.used))].transpose(axes.order)


def traced_blocks(matrix: Any, atom: Atom) -> Any:
    """The blocks of a JAX matrix (..., rows, elements of a row) that is a whole number of them."""
    import jax.numpy as jnp  # noqa: PLC0415 - loads JAX

    *batch, rows, columns = matrix.shape
    grid = rows // atom.height, columns // atom.row_elements
    axes = _axes(atom, tuple(batch), grid)
    blocks = matrix.reshape([axes.used[axis] for axis in axes.order]).transpose(np.argsort(axes.order).tolist())
    if axes.used != axes.stored:
        blocks = jnp.pad(blocks, [(0, room - used) for room, used in zip(axes.stored, axes.used, strict=True)])
    return blocks.reshape(*batch, *grid, atom.lines, atom.size // atom.lines)


def fill_blocks(blocks: NDArray[np.uint8], matrix: NDArray[Any], atom: Atom, padding: tuple[int, ...]) -> None:
    """Writes (..., rows, columns[, fields]) to `blocks`. What it lacks of a whole block becomes `padding`."""
    for part, block_part, whole in _regions(matrix, blocks, atom):
        if part.shape != whole:
            padded = np.empty(whole, np.uint8)
            padded[...] = padding
            padded[tuple(map(slice, part.shape))] = part
            part = padded
        view = logical_view(block_part, atom)
        _copy(view, part.reshape(view.shape))


def read_blocks(matrix: NDArray[np.uint8], blocks: NDArray[Any], atom: Atom) -> None:
    """The inverse of `fill_blocks`, into a C-order `matrix`."""
    for part, block_part, whole in _regions(matrix, blocks, atom):
        view = logical_view(block_part, atom)
        if part.shape == whole:
            _copy(part.reshape(view.shape), view)
        else:
            part[...] = view.reshape(whole)[tuple(map(slice, part.shape))]


def _regions(
    matrix: NDArray[Any], blocks: NDArray[Any], atom: Atom
) -> Iterator[tuple[NDArray[Any], NDArray[Any], tuple[int, ...]]]:
    """The whole blocks and the ragged edges, so that only edges are padded: each part, its blocks and padded shape."""
    lead = blocks.ndim - 4
    batch = (slice(None),) * lead
    for cuts in product(_cuts(matrix.shape[lead], atom.height), _cuts(matrix.shape[lead + 1], atom.width)):
        (top, bottom), (left, right) = cuts
        rows, columns = slice(top * atom.height, bottom * atom.height), slice(left * atom.width, right * atom.width)
        whole = (*matrix.shape[:lead], rows.stop - rows.start, columns.stop - columns.start, *matrix.shape[lead + 2 :])
        yield matrix[*batch, rows, columns], blocks[*batch, top:bottom, left:right], whole


def _cuts(extent: int, block: int) -> list[tuple[int, int]]:
    return [(start, stop) for start, stop in pairwise((0, extent // block, -(-extent // block))) if start < stop]


def _copy(destination: NDArray[np.uint8], source: NDArray[Any]) -> None:
    """NumPy is slow on short innermost axes, so a run of bytes that stays together moves as one wide element."""
    run, outer = 1, source.ndim
    while source.dtype == np.uint8 and outer > 1 and source.strides[outer - 1] == destination.strides[outer - 1] == run:
        outer -= 1
        run *= source.shape[outer]
    if run > 1:
        shape, wide = (*source.shape[:outer], run), np.dtype(f"u{run}" if run in (2, 4, 8) else f"V{run}")
        destination, source = destination.reshape(shape).view(wide), source.reshape(shape).view(wide)
    np.copyto(destination, source, casting="unsafe")
