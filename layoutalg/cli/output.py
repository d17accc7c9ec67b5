"""What commands print: text for people, and JSON for programs."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from layoutalg.diagnostics import LayoutError, Problem, Report

REFUSED, UNREADABLE = 1, 2
_UNREADABLE_CODES = ("cli-usage", "cli-file", "cli-expression", "cute-text", "unknown-name", "backend-unknown")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def has_colour(err: bool = False) -> bool:
    stream = sys.stderr if err else sys.stdout
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str = "", err: bool = False) -> None:
    click.echo(text, err=err, color=has_colour(err))


def say_json(data: dict[str, Any]) -> None:
    import json

    click.echo(json.dumps(data, indent=2, allow_nan=False))


def say_row(label: str, text: str) -> None:
    say(f"{click.style(f'{label:<13}', bold=True)} {text}")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def source_of(value: Any) -> str | None:
    """Text that the commands read back as `value`. An array has none."""
    return None if value is None or hasattr(value, "__array__") else repr(value)


def report_data(report: Report) -> dict[str, Any]:
    problems = [
        {
            "code": problem.code,
            "severity": problem.severity,
            "origin": problem.origin,
            "message": problem.message,
            "reason": problem.rule.reason,
            "fixes": [{"description": fix.description, "op": source_of(fix.op)} for fix in problem.fixes],
        }
        for problem in report.problems
    ]
    return {"ok": report.ok, "problems": problems}


def say_problems(report: Report, err: bool = False) -> None:
    for problem in report.problems:
        say(_headline(problem), err)
        if problem.code.startswith("cli-") or problem.code == "unknown-name":
            continue  # the message is the whole story
        say(f"  {click.style('why:', bold=True)} {problem.rule.reason} ({problem.origin})", err)
        for fix in problem.fixes:
            say(f"  {click.style('fix:', fg='cyan', bold=True)} {fix.description}", err)
            if source := source_of(fix.op):
                say(f"    {click.style(source, dim=True)}", err)


def refusal(error: LayoutError, as_json: bool) -> int:
    """Prints `error`, and gives the exit status for it."""
    if as_json:
        say_json(report_data(error.report))
    else:
        say_problems(error.report, err=True)
    return UNREADABLE if error.code in _UNREADABLE_CODES else REFUSED


def _headline(problem: Problem) -> str:
    colour = "red" if problem.severity == "error" else "yellow"
    return f"{click.style(f'{problem.severity}[{problem.code}]', fg=colour, bold=True)}: {problem.message}"
