"""Targets that layoutalg knows of and does not plan for."""

from layoutalg.diagnostics.problems import Rule

TARGET_NOT_BUILT = Rule(
    "target-not-built",
    "layoutalg",
    "sm_107 has a wider tensor memory and gives new meanings to descriptor bits, and none of that is modelled",
    failing='la.hardware.target_of("sm_107a")',
    passing='la.hardware.target_of("sm_103a")',
)
