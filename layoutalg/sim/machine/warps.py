"""What the threads of a warp do together: matrix loads and stores, `movmatrix`, and the `prmt` between them."""

from __future__ import annotations

import functools

import numpy as np

from layoutalg.diagnostics.rules.hazards import ILLEGAL_INSTRUCTION
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.state import Machine
from layoutalg.sim.machine.values import Array, Bits, mix, viewed

ROW_BYTES = 16
_LOAD_FORMS = ("m8n8.b16", "m8n8.trans.b16", "m16n16.trans.b8", "m8n16.b8")
_STORE_FORMS = ("m8n8.b16", "m8n8.trans.b16", "m16n8.trans.b8")


@functools.lru_cache(maxsize=64)
def _matrix_bytes(form: str, registers: int) -> Array:
    """For each byte of a warp's registers, in order, its place among the bytes of the rows."""
    t, r, b = np.indices((WARP, registers, 4))
    row, byte = {
        "m8n8.b16": (8 * r + t // 4, 4 * (t % 4) + b),
        "m8n16.b8": (8 * r + t // 4, 4 * (t % 4) + b),
        "m8n8.trans.b16": (8 * r + 2 * (t % 4) + b // 2, 2 * (t // 4) + b % 2),
        "m16n16.trans.b8": (16 * (r // 2) + 4 * (t % 4) + b, t // 4 + 8 * (r % 2)),
        "m16n8.trans.b8": (8 * r + 2 * (t % 4) + b % 2, t // 4 + 8 * (b // 2)),
    }[form]
    places: Array = (ROW_BYTES * row + byte).ravel()
    return places


@functools.lru_cache(maxsize=64)
def _row_bytes(form: str, registers: int) -> Array:
    return np.argsort(_matrix_bytes(form, registers))


def address_lanes(machine: Machine, threads: Array, opcode: str, form: str, registers: int) -> Array | slice:
    """Checks an `ldmatrix` or `stmatrix`, and says which of `threads` supply the address of a row."""
    machine.whole_warps(threads)
    known = form in (_LOAD_FORMS if opcode == "ldmatrix" else _STORE_FORMS)
    if not known or registers not in ((2, 4) if form == "m16n16.trans.b8" else (1, 2, 4)):
        raise machine.error(ILLEGAL_INSTRUCTION, threads[0], f"there is no {opcode}.{form} of {registers} registers")
    if form.endswith("b8"):
        machine.require("8-bit ldmatrix and stmatrix", threads[0])
    machine.forms.add(f"{opcode}.{form}")
    return slice(None) if registers == 4 else threads % WARP < 8 * registers


def rows_to_registers(rows: Bits, form: str, registers: int) -> Bits:
    places = _matrix_bytes(form, registers)
    moved = rows.moved(lambda array: array.reshape(-1, len(places)).take(places, axis=1).reshape(-1, 4 * registers))
    return viewed(moved, np.uint32)


def registers_to_rows(words: Bits, form: str) -> Bits:
    places = _row_bytes(form, words.values.shape[1])
    return words.moved(
        lambda array: array.view(np.uint8).reshape(-1, len(places)).take(places, axis=1).reshape(-1, ROW_BYTES)
    )


def move_matrix(machine: Machine, threads: Array, source: Bits) -> Bits:
    machine.whole_warps(threads)
    machine.forms.add("movmatrix")
    return source.moved(
        lambda array: array.copy().view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel().view(np.uint32)
    )


def unpack_narrow(units: Bits, bits: int, shift: int = 0) -> Bits:
    """Spreads the 16 values of `bits` bits that start each 16-byte row over its bytes, from bit `shift` up."""
    first = np.arange(ROW_BYTES) * bits

    def spread(array: Array) -> Array:
        pairs = array[:, first // 8] | array[:, first // 8 + 1].astype(np.uint16) << 8
        return np.ascontiguousarray((pairs >> first % 8 & (1 << bits) - 1) << shift, np.uint8)

    if units.defined is None:
        return Bits(spread(units.values))
    return Bits(spread(units.values), ~spread(~units.defined), units.origins)


class BytePicker:
    """`prmt` with one selector for each thread. Bit 3 of a selector's digit spreads the chosen byte's sign."""

    def __init__(self, selectors: Array) -> None:
        digits = selectors.astype(np.int64)[:, None] >> np.arange(0, 16, 4)
        threads = np.arange(len(selectors))[:, None]
        self._places = ((digits & 3) + 4 * threads + (digits & 4) * len(selectors)).ravel()
        self._signs = (digits & 8).ravel() != 0 if (digits & 8).any() else None

    def __call__(self, low: Bits, high: Bits) -> Bits:
        return mix(self._pick, low, high)

    def _pick(self, low: Array, high: Array) -> Array:
        picked = np.concatenate((low, high)).view(np.uint8).take(self._places)
        if self._signs is not None:
            picked = np.where(self._signs, (picked >> 7) * np.uint8(0xFF), picked)
        return picked.view(np.uint32)
