"""Puts a kernel's parameters in the order of its buffers.

Mosaic drops the unused ones, and orders the rest as its passes happen to meet them. Only the host code that it
generates says which is which.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from layoutalg.backend import COMPILER_FAILED

_SIGNATURE = re.compile(r"\.entry (\w+)\((.*?)\)", re.S)
_LAUNCHER = re.compile(r"^define \w+ @\w+\([^)]*ptr (%\d+)\) \{\n(.*?)^\}", re.M | re.S)
_UNUSED = ".param .u64 {}_unused_{}"


def _buffers_of_parameters(host: str) -> dict[int, int]:
    """The launcher loads each buffer's address from its last argument, and stores it in a field of a struct."""
    for buffers, code in _LAUNCHER.findall(host):
        slots = {buffers: "0", **dict(re.findall(rf"(%\d+) = getelementptr ptr, ptr {buffers}, i32 (\d+)", code))}
        loaded = {name: slots[at] for name, at in re.findall(r"(%\d+) = load ptr, ptr (%\d+)", code) if at in slots}
        fields = dict(re.findall(r"(%\d+) = getelementptr \{.*\}, ptr %\d+, i32 0, i32 (\d+)", code))
        stores = re.findall(r"store ptr (%\d+), ptr (%\d+)", code)
        if found := {int(fields[to]): int(loaded[what]) for what, to in stores if to in fields and what in loaded}:
            return found
    return {}


def in_order(ptx: str, host: str, buffers: Sequence[int] | None) -> str:
    """`ptx` with a parameter for each of `buffers`, by default those it uses. Others, such as TMA's, come last."""
    signature = _SIGNATURE.search(ptx)
    if signature is None:
        return ptx
    declared = [text.strip() for text in signature[2].split(",") if text.strip()]
    buffer_of = _buffers_of_parameters(host)
    others = [text for number, text in enumerate(declared) if number not in buffer_of]
    if any(".u64" in text for text in others) or max(buffer_of, default=-1) >= len(declared):
        raise COMPILER_FAILED.error("this version of JAX does not show which buffer each parameter of the kernel is")
    used = {buffer: declared[number] for number, buffer in buffer_of.items()}
    wanted = sorted(used) if buffers is None else buffers
    ordered = [*(used.get(buffer, _UNUSED.format(signature[1], buffer)) for buffer in wanted), *others]
    listed = ",".join(f"\n\t{text}" for text in ordered)
    return f"{ptx[: signature.start(2)]}{listed}\n{ptx[signature.end(2) :]}"
