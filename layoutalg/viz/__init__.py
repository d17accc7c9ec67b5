"""Pictures of layouts, tiles and plans: in a terminal, as SVG, and in notebooks."""

from layoutalg.viz.drawing import difference, picture, show, svg
from layoutalg.viz.model import Picture

__all__ = ["Picture", "difference", "picture", "show", "svg"]
