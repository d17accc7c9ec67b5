"""What backends need from lower layers, gathered for `layoutalg.backend` to export."""

from layoutalg.diagnostics.arguments import flag, integer
from layoutalg.diagnostics.rules.backends import (
    BACKEND_UNSUPPORTED,
    COMPILER_FAILED,
    COMPILER_MISSING,
    OPERAND_MISMATCH,
)
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.ir.instructions import results_of

__all__ = [
    "BACKEND_UNSUPPORTED",
    "BAD_ARGUMENT",
    "COMPILER_FAILED",
    "COMPILER_MISSING",
    "OPERAND_MISMATCH",
    "flag",
    "integer",
    "results_of",
]
