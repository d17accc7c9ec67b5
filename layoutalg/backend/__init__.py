"""What a backend is, how one is found, and the parts that every backend needs."""

from layoutalg.backend.discovery import backend_names, get_backend
from layoutalg.backend.protocol import Backend, Capabilities, Compiled, program_for
from layoutalg.backend.ptx import InlinePtx, Operand, Pointer, inline_ptx, pointer_to, results_of
from layoutalg.backend.toolkit import HOW_TO_GET_THE_COMPILER, Assembled, assemble, nvidia_tool, run_compiler

__all__ = [
    "HOW_TO_GET_THE_COMPILER",
    "Assembled",
    "Backend",
    "Capabilities",
    "Compiled",
    "InlinePtx",
    "Operand",
    "Pointer",
    "assemble",
    "backend_names",
    "get_backend",
    "inline_ptx",
    "nvidia_tool",
    "pointer_to",
    "program_for",
    "results_of",
    "run_compiler",
]
