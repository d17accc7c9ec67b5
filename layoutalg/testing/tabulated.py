"""A table of values that stands where a layout would, so that assertions also judge tables that have no layout."""

from __future__ import annotations

from typing import Any

from layoutalg.algebra.layout import OFFSET, Point, mode_names
from layoutalg.algebra.recovery import integer_array
from layoutalg.diagnostics.rules.algebra import COORDINATE


class Tabulated:
    """`table[i, j, ...]` is the value at `(i, j, ...)`, as in `Layout.grid()`. There is one output."""

    outputs: tuple[str, ...] = OFFSET
    radices: tuple[int, ...] = ()

    def __init__(self, table: Any) -> None:
        self._grid = integer_array(table)
        self._flat = self._grid.ravel(order="F")
        self.shape: tuple[int, ...] = self._grid.shape
        self.size: int = self._grid.size
        self.inputs = mode_names(len(self.shape))

    def __call__(self, point: Point) -> Any:
        values, index = (self._grid, point) if isinstance(point, tuple) else (self._flat, (point,))
        if not all(0 <= at < extent for at, extent in zip(index, values.shape, strict=True)):
            raise COORDINATE.error(f"{point} is outside a table of shape {self.shape}")
        return values.item(index)

    def __repr__(self) -> str:
        return f"a table of shape {self.shape}"
