"""The one seam through which a value reaches code in a layer above its own.

Some features have to be methods, although they are built on the class that has them: a notebook asks a layout for its
picture, and `viz` draws layouts. Such a method calls a function here, which imports the upper layer when it is
called. No other module imports upwards, and this one imports nothing until then, so any module may import it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layoutalg.ir.plan import Plan


def svg(value: object) -> str:
    """The picture that a notebook shows for `value`."""
    from layoutalg.viz import drawing

    return drawing.svg(value)


def foreign_layout(layout: object) -> object:
    """Our form of another tool's layout."""
    from layoutalg.interop import mosaic

    return mosaic.from_jax(layout)


def restore_plan(text: str | bytes) -> Plan:
    """A stored plan, checked and verified again."""
    from layoutalg.planning import planner

    return planner.restore(text)
