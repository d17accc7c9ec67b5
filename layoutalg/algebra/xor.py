"""Linear maps over F2, as a layout's `xor` holds them: entry `i` is the image of bit `i`, and later bits stay."""

from __future__ import annotations

import functools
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
    if abs(shift) < bits:
        raise BAD_ARGUMENT.error(f"the fields of Sw<{bits},{base},{shift}> overlap: it must shift by at least {bits}")
    if bits + base + abs(shift) > MAX_SWIZZLE_BITS:
        raise BAD_ARGUMENT.error(f"Sw<{bits},{base},{shift}> reaches past bit {MAX_SWIZZLE_BITS}")
    source = base + max(shift, 0)
    moved = [1 << bit | 1 << (bit - shift) for bit in range(source, source + bits)]
    return (*(1 << bit for bit in range(source)), *moved) if bits else ()


def scramble(xor: Sequence[int], value: int) -> int:
    """The image of `value`."""
    low = value & ((1 << len(xor)) - 1)
    value ^= low
    while low:
        bit = low.bit_length() - 1
        value ^= xor[bit]
        low ^= 1 << bit
    return value


def trim(xor: Sequence[int]) -> Xor:
    """The same map without the trailing bits that stay."""
    count = len(xor)
    while count and xor[count - 1] == 1 << (count - 1):
        count -= 1
    return tuple(xor[:count])


def width(xor: Sequence[int]) -> int:
    """The number of low bits that the map reads or writes. Adding a multiple of `2**width` commutes with it."""
    return max(len(xor), max(xor, default=0).bit_length())


def written(xor: Sequence[int]) -> int:
    """The mask of the bits that the map can change."""
    mask = 0
    for bit, image in enumerate(xor):
        mask |= image ^ (1 << bit)
    return mask


def square(xor: Sequence[int], bits: int = 0) -> Xor:
    """The same map with an entry for each bit of its width, and for at least `bits` bits."""
    return (*xor, *(1 << bit for bit in range(len(xor), max(width(xor), bits))))


def after(outer: Sequence[int], inner: Sequence[int]) -> Xor:
    """The map `outer(inner(value))`."""
    return trim([scramble(outer, image) for image in square(inner, len(outer))])


@functools.lru_cache(maxsize=64)
def inverse(xor: Xor) -> Xor | None:
    """The map that undoes `xor`, or None if it loses information."""
    images = square(xor)
    span = Span()
    if any(span.add(image, 1 << bit) is not None for bit, image in enumerate(images)):
        return None
    return trim([span.reduce(1 << bit)[1] for bit in range(len(images))])


def moves(xor: Sequence[int]) -> dict[int, int]:
    """For each distance, the mask of the bits that are XORed into the bit that far below. A swizzle has one."""
    masks: dict[int, int] = {}
    for source, image in enumerate(xor):
        for target in set_bits(image ^ (1 << source)):
            masks[source - target] = masks.get(source - target, 0) | 1 << source
    return masks


def set_bits(value: int) -> list[int]:
    """The positions of the ones of a non-negative value, from the highest down."""
    found = []
    while value:
        found.append(value.bit_length() - 1)
        value ^= 1 << found[-1]
    return found


def is_power_of_two(value: int) -> bool:
    return value > 0 and not value & (value - 1)


def next_power_of_two(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


class Span:
    """Gaussian elimination. Each vector carries a tag, and tags are XORed whenever their vectors are."""

    __slots__ = ("rows",)

    def __init__(self) -> None:
        self.rows: dict[int, tuple[int, int]] = {}  # (vector, tag), by the vector's bit length

    def reduce(self, vector: int, tag: int = 0) -> tuple[int, int]:
        """What is left of `vector`, which is 0 if it is in the span, and the XOR of the tags that went into it."""
        while row := self.rows.get(vector.bit_length()):
            vector, tag = vector ^ row[0], tag ^ row[1]
        return vector, tag

    def add(self, vector: int, tag: int = 0) -> int | None:
        """Grows the span and gives None. If `vector` is in it already, gives the tags of a sum that is zero."""
        vector, tag = self.reduce(vector, tag)
        if not vector:
            return tag
        self.rows[vector.bit_length()] = vector, tag
        return None
