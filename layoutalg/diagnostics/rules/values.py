"""Arguments that are malformed, whatever they are for."""

from layoutalg.diagnostics.problems import Rule

BAD_ARGUMENT = Rule(
    "bad-argument",
    "layoutalg",
    "an argument of the wrong type or out of range has no meaning",
    failing="la.Strided(vec_size=0)",
    passing="la.Strided(vec_size=4)",
)
UNKNOWN_NAME = Rule(
    "unknown-name",
    "layoutalg",
    "dtypes, layouts, targets and kinds are chosen from fixed lists",
    failing='la.GmemTile((8, 8), "bfloat61")',
    passing='la.GmemTile((8, 8), "bfloat16")',
)
