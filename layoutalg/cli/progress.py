"""Showing that long work is alive."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

from layoutalg.cli import output


@contextmanager
def with_progress(total: int, label: str) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. A terminal gets a bar, and a log a line for each tenth."""
    if total > 1 and sys.stderr.isatty():
        from rich.console import Console  # noqa: PLC0415 - start-up time
        from rich.progress import MofNCompleteColumn, Progress  # noqa: PLC0415 - start-up time

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            yield partial(progress.advance, progress.add_task(f"{label:<13}", total=total))
        return
    steps = count(1)

    def advance() -> None:
        done = next(steps)
        if total > 1 and (tenths := 10 * done // total) > 10 * (done - 1) // total:
            output.say(f"{label:<13} [{'#' * 2 * tenths:.<20}] {done}/{total}", err=True)

    yield advance
