"""Element types, by the names that PTX gives them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from layoutalg.diagnostics.arguments import choose, shown
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT


class DType(NamedTuple):
    name: str
    bits: int
    category: Literal["float", "signed", "unsigned"]
    numpy_name: str

    @property
    def register_bits(self) -> int:
        """The room an element takes in a register: 6-bit values take the low bits of a byte."""
        return 8 if self.bits == 6 else self.bits


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f64", 64, "float", "float64"),
        DType("f32", 32, "float", "float32"),
        DType("tf32", 32, "float", "float32"),
        DType("f16", 16, "float", "float16"),
        DType("bf16", 16, "float", "bfloat16"),
        DType("e4m3", 8, "float", "float8_e4m3fn"),
        DType("e5m2", 8, "float", "float8_e5m2"),
        DType("ue8m0", 8, "float", "float8_e8m0fnu"),
        DType("ue4m3", 8, "float", "float8_e4m3fn"),
        DType("e2m3", 6, "float", "float6_e2m3fn"),
        DType("e3m2", 6, "float", "float6_e3m2fn"),
        DType("e2m1", 4, "float", "float4_e2m1fn"),
        *(DType(f"s{bits}", bits, "signed", f"int{bits}") for bits in (64, 32, 16, 8, 4, 2)),
        *(DType(f"u{bits}", bits, "unsigned", f"uint{bits}") for bits in (64, 32, 16, 8, 4, 2)),
    )
}

# Reversed, so that float32 means f32 and not tf32.
_ALIASES = {dtype.numpy_name: dtype.name for dtype in reversed(DTYPES.values())} | {
    **{f"i{bits}": f"s{bits}" for bits in (64, 32, 16, 8, 4, 2)},
    **{f"fp{bits}": f"f{bits}" for bits in (64, 32, 16)},
    **{f"{prefix}_{name}": name for prefix in ("fp8", "f8") for name in ("e4m3", "e5m2")},
    "half": "f16",
    "double": "f64",
    "tfloat32": "tf32",
    "e4m3fn": "e4m3",
    "f8e4m3fn": "e4m3",
    "e8m0": "ue8m0",
    "f8e8m0fnu": "ue8m0",
    "fp4": "e2m1",
    "f4e2m1fn": "e2m1",
}


def dtype_of(spelling: Any) -> DType:
    """The type that a name, or a NumPy, JAX or PyTorch dtype, stands for.

    >>> dtype_of("BFloat16").name
    'bf16'
    """
    if type(spelling) is str and spelling in DTYPES:
        return DTYPES[spelling]
    if isinstance(spelling, DType):
        return spelling
    if type(spelling).__module__ == "torch" and type(spelling).__name__ == "dtype":
        spelling = str(spelling).removeprefix("torch.").removesuffix("_x2")
    if not isinstance(spelling, str):
        is_scalar_type = isinstance(spelling, type) and spelling.__module__ != "builtins"
        name = spelling.__name__ if is_scalar_type else getattr(spelling, "name", None)
        if not isinstance(name, str):
            raise BAD_ARGUMENT.error(
                f"a dtype is a name such as 'bf16', or a NumPy or JAX dtype, not {shown(spelling)}"
            )
        spelling = name
    return choose(spelling, DTYPES, "dtype", _ALIASES)
