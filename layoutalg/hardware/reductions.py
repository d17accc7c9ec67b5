"""Which `red` and `multimem.red` instructions exist."""

from __future__ import annotations

from layoutalg.hardware.dtypes import DType


def reduction_forms(space: str, reduce: str, element: DType) -> dict[int, str]:
    """The sizes in bytes that one instruction can reduce, each with its PTX type. Empty if there is none."""
    name, size = element.name, element.bits // 8
    if name in ("u32", "s32", "u64", "s64"):
        if reduce in ("and", "or", "xor"):
            return {size: f"b{element.bits}"}
        return {size: "u64" if (name, reduce) == ("s64", "add") else name}
    vectors = () if space == "shared" else (8, 16)
    if name in ("f16", "bf16"):
        wide = dict.fromkeys(vectors, f"{name}x2")
        if reduce == "add":
            return ({} if space == "multimem" else {2: name}) | {4: f"{name}x2"} | wide
        return {4: name} | wide if reduce in ("min", "max") and vectors else {}
    if reduce == "add" and name in ("f32", "f64"):
        return dict.fromkeys((size, *vectors) if name == "f32" else (size,), name)
    return {}
