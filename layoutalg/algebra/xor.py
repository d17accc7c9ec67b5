"""Linear maps over F2, as a layout's `xor` holds them: entry `i` is the image of bit `i`, and later bits stay."""

from __future__ import annotations

from collections.abc import Sequence

from layoutalg.diagnostics.arguments import integer
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT

Xor = tuple[int, ...]

MAX_SWIZZLE_BITS = 128


def swizzle_xor(bits: int, base: int, shift: int) -> Xor:
    """The `xor` of CuTe's `Sw<bits,base,shift>`, in the unit of the layout's own values.

    The `bits` bits from `base + shift` up are XORed into those from `base` up. A negative `shift` swaps the roles.

    >>> swizzle_xor(2, 0, 2)
    (1, 2, 5, 10)
    """
    bits, base = integer(bits, "a swizzle's bits", 0), integer(base, "a swizzle's base", 0)
    shift = integer(shift, "a swizzle's shift")
    if bits and not shift:
        raise BAD_ARGUMENT.error(f"Sw<{bits},{base},0> would XOR bits with themselves; the shift cannot be 0")
    if bits + base + abs(shift) > MAX_SWIZZLE_BITS:
        raise BAD_ARGUMENT.error(f"Sw<{bits},{base},{shift}> reaches past bit {MAX_SWIZZLE_BITS}")
    source = base + max(shift, 0)
    moved = [1 << bit | 1 << (bit - shift) for bit in range(source, source + bits)]
    return (*(1 << bit for bit in range(source)), *moved) if bits else ()


def scramble(xor: Sequence[int], value: int) -> int:
    """The image of `value`."""
    result = value >> len(xor) << len(xor)
    for image in xor:
        if value & 1:
            result ^= image
        value >>= 1
    return result


def trim(xor: Sequence[int]) -> Xor:
    """The same map without the trailing bits that stay."""
    count = len(xor)
    while count and xor[count - 1] == 1 << (count - 1):
        count -= 1
    return tuple(xor[:count])


def width(xor: Sequence[int]) -> int:
    """The number of low bits that the map reads or writes. Adding a multiple of `2**width` commutes with it."""
    return max(len(xor), max(xor, default=0).bit_length())
