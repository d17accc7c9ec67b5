"""Looking up an error."""

from layoutalg.diagnostics.problems import Rule

EXPLAIN_UNKNOWN = Rule(
    "explain-unknown",
    "layoutalg",
    "explain knows layoutalg's codes, and Mosaic GPU's messages about layouts, TMA, TMEM, MMA, sparsity and scales",
    failing='from layoutalg.explain import explain\nexplain("ZeroDivisionError: division by zero")',
    passing='from layoutalg.explain import explain\nexplain("TMEM cannot be sliced along rows")',
)
