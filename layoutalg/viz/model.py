"""What a picture holds, whatever it is drawn on."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import attrs

from layoutalg.diagnostics.problems import printable
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType

# Paul Tol's "light" scheme: distinct under the common kinds of colour blindness, and pale enough for black text.
# Colour only ever repeats what a cell's text says.
PALETTE = ("#77aadd", "#ee8866", "#eedd88", "#44bb99", "#ffaabb", "#99ddff", "#bbcc33", "#aaaa00")
BLUE, ORANGE, YELLOW, GREEN = PALETTE[:4]
GREY, WHITE, BLACK = "#efefef", "#ffffff", "#000000"
_LONGEST_LABEL = 48


def colour(number: int, pale: bool = False) -> str:
    """The palette's colours in turn, each also in a paler shade that tells neighbours apart."""
    chosen = PALETTE[number % len(PALETTE)]
    return "#" + bytes((channel + 255) // 2 for channel in bytes.fromhex(chosen[1:])).hex() if pale else chosen


def brief(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


class Cell(NamedTuple):
    text: str
    fill: str
    marked: bool = False  # bold and outlined; black in an overview


EMPTY = Cell(".", WHITE)


class Ruler(NamedTuple):
    """The rows or the columns of a grid."""

    name: str
    extent: int
    label: Callable[[int], str] = str


@attrs.frozen
class Grid:
    """Cells that are worked out only when drawn. `window` is the rows and columns whose text is shown."""

    rows: Ruler
    columns: Ruler
    cell: Callable[[int, int], Cell]
    window: tuple[range, range]

    @property
    def is_cropped(self) -> bool:
        return (len(self.window[0]), len(self.window[1])) != (self.rows.extent, self.columns.extent)

    def lines(self) -> list[tuple[str, list[Cell]]]:
        """The label and the cells of each row in the window. Three or more equal rows are one line."""
        rows, columns = self.window
        lines = []
        for cells, run in groupby(rows, lambda row: [self.cell(row, column) for column in columns]):
            labels = [*map(self.rows.label, run)]
            lines += [(label, cells) for label in (labels if len(labels) < 3 else [f"{labels[0]}..{labels[-1]}"])]
        return lines

    def caption(self) -> str:
        parts = [
            f"{direction}: {brief(ruler.name)}"
            + ("" if len(shown) == ruler.extent else f" ({shown.start}:{shown.stop} of {ruler.extent})")
            for direction, ruler, shown in zip(("down", "across"), (self.rows, self.columns), self.window, strict=True)
            if ruler.name
        ]
        return "; ".join(parts)


def grid(
    rows: Ruler, columns: Ruler, cell: Callable[[int, int], Cell], focus: tuple[int, int] = (0, 0), wordy: bool = False
) -> Grid:
    """A grid whose window is as much as stays legible, and includes `focus`. `wordy` cells get a smaller one."""
    usual = 8 if wordy else 16
    width = columns.extent if columns.extent <= (usual if wordy else 2 * usual) else usual
    height = rows.extent if rows.extent * max(width, 8) <= 64 * usual else 32
    top, left = focus[0] // height * height, focus[1] // width * width
    window = range(top, min(top + height, rows.extent)), range(left, min(left + width, columns.extent))
    return Grid(rows, columns, cell, window)


class Bar(NamedTuple):
    label: str
    start: int
    stop: int
    fill: str
    remark: str


class Bars(NamedTuple):
    """Intervals on one scale from 0 to `extent`, one to a line."""

    caption: str
    extent: int
    bars: Sequence[Bar]


@attrs.frozen(repr=False)
class Picture:
    """A drawing. Print it, hand it to a `rich` console, save it, or leave it as the last value of a notebook cell."""

    title: str
    panels: tuple[Grid | Bars, ...]
    legend: tuple[Cell, ...] = ()
    notes: tuple[str, ...] = ()

    def svg(self) -> str:
        """A whole SVG document. A grid too large to label comes with an overview of all its cells."""
        from layoutalg.viz.vector import document

        return document(self)

    def text(self, width: int | None = None) -> str:
        """Plain text with no colour. Grids are cropped to `width` characters, and say so."""
        from layoutalg.viz.terminal import plain

        return plain(self, width)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .svg or a .txt file."""
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".svg", ".txt"):
            raise BAD_ARGUMENT.error(f"a picture is saved to a path that ends in .svg or .txt, not to {path!r}")
        Path(path).write_text(self.svg() if Path(path).suffix.lower() == ".svg" else self.text() + "\n", "utf-8")

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Picture of {printable(self.title)}>"

    def _repr_svg_(self) -> str:
        return self.svg()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        from layoutalg.viz.terminal import rich_lines

        return rich_lines(self, options.max_width)
