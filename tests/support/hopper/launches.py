"""A launch that the simulator and a device can both run, and data that no library's version changes."""

import hashlib
from typing import NamedTuple

import numpy as np

import ml_dtypes

import layoutalg as la
from layoutalg.hardware.bits import numpy_dtype
from layoutalg.hardware.dtypes import DTYPES

TARGET = "sm_90a"
SPREADS = ("narrow", "wide", "tiny", "any")


class Launch(NamedTuple):
    """The kernel leaves its result in the first array. A tensor map is of the array `mapped`.

    If `any_nan` names the result's type, all its NaNs count as one. That is for f64, and for `abs`
    and `neg`, where a NaN's other bits depend on the code that the assembler chooses.
    """

    ptx: str
    arrays: list
    threads: int
    grid: int = 1
    tensor_map: object = None
    mapped: int = 0
    any_nan: str = ""

    def on(self, gpu, encode_tensor_map):
        addresses = [gpu.allocate(array) for array in self.arrays]
        maps = []
        if self.tensor_map:
            maps.append(encode_tensor_map(self.tensor_map, addresses[self.mapped]))
        report = gpu.launch(self.ptx, [*maps, *addresses], self.threads, grid=self.grid)
        assert report.ok, str(report)
        return self.comparable(gpu.read(addresses[0]))

    def comparable(self, result):
        if not self.any_nan:
            return result
        numbers = result.view(numpy_dtype(DTYPES[self.any_nan]))
        with np.errstate(invalid="ignore"):
            numbers[np.isnan(numbers)] = np.nan
        return result

    def simulated(self):
        return self.on(la.sim.Gpu(arithmetic="device", profile=False), la.sim.encode_tensor_map)


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def noise(seed, bits, count):
    stream = hashlib.shake_128(seed.encode()).digest(count * bits // 8)
    return np.frombuffer(stream, f"u{bits // 8}").copy()


def float_fields(dtype):
    """The bits of a float's exponent, and of its fraction."""
    limits = ml_dtypes.finfo(numpy_dtype(DTYPES[dtype]))
    return limits.nexp, limits.nmant


def floats(seed, dtype, count, spread):
    """Raw bits. Exponents lie within 2 or 12 of 0, or are the three lowest, or are any."""
    raw = noise(seed, DTYPES[dtype].bits, count)
    if spread == "any":
        return raw
    exponent_bits, fraction_bits = float_fields(dtype)
    bias = (1 << exponent_bits - 1) - 1
    reach = {"narrow": 2, "wide": min(12, bias - 1), "tiny": 1}[spread]
    lowest = 0 if spread == "tiny" else bias - reach
    exponents = lowest + noise(f"{seed} exponents", 8, count).astype(raw.dtype) % (2 * reach + 1)
    field = raw.dtype.type((1 << exponent_bits) - 1 << fraction_bits)
    return raw & ~field | exponents << fraction_bits
