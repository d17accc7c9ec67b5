"""One explanation, and the pieces that the examples are written from."""

from __future__ import annotations

import textwrap
from typing import Literal, NamedTuple

Limit = Literal["hardware", "jax", "both", "usage", "layoutalg", "unconfirmed"]
_VERDICTS = {
    "hardware": "the hardware's",
    "jax": "only JAX's; the hardware can do this",
    "both": "partly the hardware's, and partly only JAX's",
    "usage": "neither the hardware's nor JAX's; the arguments are malformed or do not fit together",
    "layoutalg": "layoutalg's, not the hardware's",
    "unconfirmed": "unconfirmed; the sources disagree or are silent, and it has not been tried on a device",
}
_WIDTH = 100


class Explanation(NamedTuple):
    """`name` is a rule's code, or a topic that starts with "jax-". `example` is a whole program that works.

    `messages` are those of JAX's that the topic covers, with `{}` for a part that varies. `rules` are the codes under
    which layoutalg reports the part of the limit that is real. `failing` breaks the rule, if this is one.
    """

    name: str
    title: str
    limit: Limit
    cause: str
    example: str
    messages: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    failing: str = ""

    @property
    def verdict(self) -> str:
        """`limit` in words."""
        return _VERDICTS[self.limit]

    def __str__(self) -> str:
        parts = [f"{self.name}: {self.title}", _wrapped("cause: " + self.cause), _wrapped("limit: " + self.verdict)]
        for heading, source in (("this breaks the rule", self.failing), ("this works", self.example)):
            if source:
                parts.append(f"\n{heading}:\n{textwrap.indent(source, '    ')}")
        if self.rules:
            parts.append("\n" + _wrapped("see also: " + ", ".join(self.rules)))
        return "\n".join(parts)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def program(source: str) -> str:
    """`source` under the imports that it needs."""
    imports = "import numpy as np\n" * ("np." in source) + "import layoutalg as la\n"
    return f"{imports}\n{textwrap.dedent(source).strip()}"


def topic(name: str, title: str, limit: Limit, cause: str, example: str, messages: str, rules: str = "") -> Explanation:
    """An explanation of JAX's `messages`, which are given one to a line."""
    lines = tuple(line.strip() for line in messages.strip().splitlines())
    return Explanation(
        f"jax-{name}", title, limit, " ".join(cause.split()), program(example), lines, tuple(rules.split())
    )


def copy(src: str, dst: str, options: str = "") -> str:
    """Source that plans a copy."""
    return f"src = la.{src}\ndst = la.{dst}\nplan = la.plan(la.Copy(src, dst{options and ', '}{options}))"


def tma(src: str, dst: str, options: str = "") -> str:
    """Source that plans a TMA copy, and the call that makes it in a kernel."""
    options = 'via="tma"' + (options and f", {options}")
    barrier = ", barrier=barrier" if src.startswith("GmemTile") else ""
    return f"{copy(src, dst, options)}\n# In a Mosaic GPU kernel: layoutalg_mosaic.copy(src, dst, {options}{barrier})"


def to_layout(src: str, dst: str) -> str:
    """Source that plans a conversion, and the call that makes it in a kernel."""
    return f"{copy(src, dst)}\n# In a Mosaic GPU kernel: layoutalg_mosaic.to_layout(x, dst.layout, scratch)"


def fragment(layout: str = "WGMMA", dtype: str = "bf16", shape: str = "(64, 64)") -> str:
    """Source for an array in registers, in a named layout."""
    return f'Fragment({shape}, "{dtype}", la.named("{layout}"))'


def operand(rows: int, k: int, dtype: str = "bf16", swizzle: int = 128, options: str = "") -> str:
    """Source for a K-major operand in shared memory, whose rows are `swizzle` bytes or a multiple of that."""
    bits = {"tf32": 32, "bf16": 16, "f16": 16, "e2m1": 4}.get(dtype, 8)
    return f'SmemTile(({rows}, {k}), "{dtype}", tiling=(8, {8 * swizzle // bits}), swizzle={swizzle}{options})'


def mma(
    d: str = 'TmemTile((128, 128), "f32")',
    a: str = operand(128, 64),
    b: str = operand(128, 64) + ".T",
    options: str = "",
    **more: str,
) -> str:
    """Source that plans an MMA. `more` are its other tiles."""
    tiles = "".join(f"{name} = la.{source}\n" for name, source in {"d": d, "a": a, "b": b, **more}.items())
    arguments = ["d", "a", "b", *(f"{name}={name}" for name in more), *filter(None, [options])]
    return f"{tiles}plan = la.plan(la.Mma({', '.join(arguments)}))"
