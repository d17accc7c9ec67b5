"""Makes problems point at the line of the user's kernel that caused them."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterator

import layoutalg as la

_LINE: contextvars.ContextVar[str | None] = contextvars.ContextVar("line", default=None)


def callers_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("layoutalg_mosaic", "contextlib"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "<unknown>"


@contextlib.contextmanager
def blaming(line: str | None = None) -> Iterator[None]:
    """Starts the message of each problem raised inside with `line`, or the caller's. The outermost use counts."""
    if _LINE.get() is not None:
        yield
        return
    line = line or callers_line()
    token = _LINE.set(line)
    try:
        yield
    except la.LayoutError as error:
        report = la.Report(_at(line, problem) for problem in error.report.problems)
        raise la.LayoutError(report) from None
    finally:
        _LINE.reset(token)


def _at(line: str, problem: la.Problem) -> la.Problem:
    return problem.rule.problem(f"{line}: {problem.message}", lambda: problem.fixes)
