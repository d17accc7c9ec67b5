"""What a backend is, how one is found, and the parts that every backend needs, errors among them."""

from layoutalg.backend.collectives import check_collectives
from layoutalg.backend.discovery import backend_names, get_backend
from layoutalg.backend.protocol import Backend, Capabilities, Compiled, program_for
from layoutalg.backend.ptx import InlinePtx, Operand, Pointer, inline_ptx, pointer_to
from layoutalg.backend.toolkit import HOW_TO_GET_THE_COMPILER, Assembled, assemble, nvidia_tool, run_compiler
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
    "HOW_TO_GET_THE_COMPILER",
    "OPERAND_MISMATCH",
    "Assembled",
    "Backend",
    "Capabilities",
    "Compiled",
    "InlinePtx",
    "Operand",
    "Pointer",
    "assemble",
    "backend_names",
    "check_collectives",
    "flag",
    "get_backend",
    "inline_ptx",
    "integer",
    "nvidia_tool",
    "pointer_to",
    "program_for",
    "results_of",
    "run_compiler",
]
