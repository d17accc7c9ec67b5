"""Layouts that are malformed, and operations of the algebra that have no exact result."""

from layoutalg.diagnostics.problems import Rule

MALFORMED = Rule(
    "layout-malformed",
    "layoutalg",
    "a layout has distinct axis names, (extent, stride) digits, and an extent for each output but the first",
    failing='la.Layout({"i": [(4, 1)]}, outputs=("row", "column"))',
    passing='la.Layout({"i": [(4, 1)]}, outputs=("row", "column"), radices=(2,))',
)
COORDINATE = Rule(
    "layout-coordinate",
    "layoutalg",
    "a layout has values only inside its shape, at one flat index or one coordinate for each input",
    failing='la.Layout({"i": [(4, 1)]})(4)',
    passing='la.Layout({"i": [(4, 1)]})(3)',
)
TOO_LARGE = Rule(
    "layout-too-large",
    "layoutalg",
    "work that visits every point is bounded, so that it ends quickly and fits in memory",
    failing='la.Layout({"i": [(2**40, 1)]}).table()',
    passing='la.Layout({"i": [(2**10, 1)]}).table()',
)
