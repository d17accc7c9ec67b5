"""The one type behind every fragment, buffer and instruction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

Digit = tuple[int, int]  # (extent, stride)
Digits = tuple[Digit, ...]  # fastest first


class Layout:
    """A map from named input axes to named output axes.

    Each input is split into digits, fastest first. The digits are multiplied by their strides and summed with
    `offset`. `xor` then scrambles the sum: bit `i` of it becomes `xor[i]`, and bits past `len(xor)` stay. Last, the
    result is split over the outputs as a row-major index; the first output has no bound.
    """

    __slots__ = ("digits", "inputs", "offset", "outputs", "radices", "xor")

    inputs: tuple[str, ...]
    digits: tuple[Digits, ...]  # one entry for each input
    outputs: tuple[str, ...]
    radices: tuple[int, ...]  # the extents of all outputs but the first
    offset: int
    xor: tuple[int, ...]

    def __init__(
        self,
        inputs: Mapping[str, Sequence[Digit]],
        outputs: Sequence[str] = ("offset",),
        radices: Sequence[int] = (),
        offset: int = 0,
        xor: Sequence[int] = (),
    ) -> None:
        self.inputs = tuple(inputs)
        self.digits = tuple(tuple(digits) for digits in inputs.values())
        self.outputs, self.radices, self.offset, self.xor = tuple(outputs), tuple(radices), offset, tuple(xor)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each input."""
        return tuple(prod(extent for extent, _ in digits) for digits in self.digits)

    @property
    def size(self) -> int:
        return prod(self.shape)


def trusted(
    inputs: tuple[str, ...],
    digits: tuple[Digits, ...],
    outputs: tuple[str, ...] = ("offset",),
    radices: tuple[int, ...] = (),
    offset: int = 0,
    xor: tuple[int, ...] = (),
) -> Layout:
    """A layout from parts that are known to be well formed, without the constructor's checks."""
    layout: Any = object.__new__(Layout)
    layout.inputs, layout.digits, layout.outputs = inputs, digits, outputs
    layout.radices, layout.offset, layout.xor = radices, offset, xor
    return layout  # type: ignore[no-any-return]
