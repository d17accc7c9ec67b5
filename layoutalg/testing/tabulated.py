"""A table of values that stands where a layout would, so that assertions also judge tables that have no layout."""

from __future__ import annotations

from typing import Any

from layoutalg.algebra.layout import OFFSET, Layout, Point, mode_names
from layoutalg.algebra.recovery import integer_array
from layoutalg.diagnostics.rules.algebra import COORDINATE


class Tabulated:
    """`table[i, j, ...]` is the value at `(i, j, ...)`, as in `Layout.grid()`. There is one output.

    Beside a layout, it may also be flat, as `Layout.table()` gives it, and hold several outputs along its last axis.
    """

    outputs: tuple[str, ...] = OFFSET
    radices: tuple[int, ...] = ()

    def __init__(self, table: Any, like: Layout | None = None) -> None:
        grid = integer_array(table)
        per_point: tuple[int, ...] = ()
        if like is not None:
            outputs = (len(like.outputs),) if like.radices else ()
            if grid.shape in ((like.size, *outputs), (*like.shape, *outputs)):
                grid, per_point = grid.reshape((*like.shape, *outputs), order="F"), outputs
                self.outputs = like.outputs
        self._grid, self._flat = grid, grid.reshape((-1, *per_point), order="F")
        self.shape: tuple[int, ...] = grid.shape[: grid.ndim - len(per_point)]
        self.size = len(self._flat)
        self.inputs = mode_names(len(self.shape))

    def __call__(self, point: Point) -> Any:
        values, index = (self._grid, point) if isinstance(point, tuple) else (self._flat, (point,))
        if not all(0 <= at < extent for at, extent in zip(index, values.shape, strict=False)):
            raise COORDINATE.error(f"{point} is outside a table of shape {self.shape}")
        return tuple(values[index].tolist()) if len(self.outputs) > 1 else values.item(index)

    def __repr__(self) -> str:
        return f"a table of shape {self.shape}"
