"""`layoutalg explain`."""

from __future__ import annotations

import click

from layoutalg import explain as explanations
from layoutalg.cli import files, output


@click.command(context_settings={"ignore_unknown_options": True})  # pasted text may hold words that look like options
@click.argument("text", nargs=-1)
@click.option("--list", "listing", is_flag=True, help="List every code and message that can be explained.")
@output.json_option
def explain(text: tuple[str, ...], listing: bool, as_json: bool) -> None:
    """Give the cause of an error, say whether the limit is the hardware's, and show code that works.

    TEXT is one of layoutalg's codes, a message from JAX's Mosaic GPU, a whole traceback, or a file that holds one.
    Without it, standard input is read.

    \b
    Examples:
      layoutalg explain smem-descriptor-alignment
      layoutalg explain "ValueError: TMEM cannot be sliced along rows"
      layoutalg explain traceback.log
    """
    if listing:
        found = tuple(explanations.topics().values())
    else:
        found = explanations.explain(files.text_from(" ".join(text) or None, "a code or an error message"))
    if as_json:
        output.say_json({"ok": True, "explanations": [explanation._asdict() for explanation in found]})
    elif listing:
        output.say("\n".join(explanations.topics()))
    else:
        output.say("\n\n".join(map(str, found)))
