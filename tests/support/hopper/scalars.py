"""One instruction in each of 1,024 threads: on every pair of 20 edge values, and on random ones."""

import functools
from itertools import product

import numpy as np

from hopper.launches import SPREADS, TARGET, Launch, float_fields, floats, noise
from layoutalg.hardware.dtypes import DTYPES
from ptx_kernels import elementwise

THREADS, EDGES = 1024, 20
MODES = ("rn", "rz", "rm", "rp")
INTEGERS = ("u16", "s16", "u32", "s32", "u64", "s64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
_REGISTER = {8: "c", 16: "h", 32: "r", 64: "w"}


def bits_of(dtype):
    if dtype.endswith("x2"):
        return 2 * bits_of(dtype[:-2])
    return DTYPES[dtype].bits if dtype in DTYPES else int(dtype[1:])


def _float_edges(dtype):
    exponent_bits, fraction_bits = float_fields(dtype)
    unit, sign = 1 << fraction_bits, 1 << exponent_bits + fraction_bits
    one, infinity = unit * ((1 << exponent_bits - 1) - 1), sign - unit
    both_signs = [0, 1, unit - 1, unit, one, one + unit + unit // 4, infinity - 1, infinity]
    others = [one - unit, one - 1, infinity + 1, sign + infinity + unit // 2]
    return [*both_signs, *(sign + each for each in both_signs), *others]


def _integer_edges(bits):
    top = 1 << bits - 1
    edges = [0, 1, 2, 7, 15, 16, 31, 32, 33, 63, 64, 127, 255, 256, top - 1, top, top + 1, -1, -2]
    return [each % (1 << bits) for each in [*edges, -128]]


def operand(dtype, place):
    """The bits of the operand at this place of an instruction."""
    if dtype.endswith("x2"):
        low = operand(dtype[:-2], place)
        return np.stack([low, low[::-1]], 1).view(f"u{2 * low.itemsize}").ravel()
    bits, seed, each = bits_of(dtype), f"{dtype} {place}", (THREADS - EDGES**2) // len(SPREADS)
    if dtype[0] in "usb" and dtype != "bf16":
        edges, parts = _integer_edges(bits), noise(seed, bits, 4 * each).reshape(4, -1)
        parts[place % 2] %= 70
        parts[2] >>= noise(f"{seed} shifts", 8, each) % bits
    else:
        edges, parts = (
            _float_edges(dtype),
            [floats(seed + one, dtype, each, one) for one in SPREADS],
        )
    first, second = np.divmod(np.arange(EDGES**2), EDGES)
    chosen = (first, second, first + 3 * second, 7 * first + second)[place] % EDGES
    return np.concatenate([np.array(edges, f"u{bits // 8}")[chosen], *parts])


def _launch(text, result, operands, module=""):
    """`text` has `{0}` for the result's register, and `{1}` and so on for the operands'.

    An operand is a type, or an array of bits.
    """
    arrays = [
        operand(each, place) if isinstance(each, str) else each
        for place, each in enumerate(operands)
    ]
    if text.startswith(("div.u", "div.s", "rem")):  # the manual promises nothing for 0
        arrays[1][arrays[1] == 0] = 3
    if text.startswith(("bfe.u64", "bfe.s64", "bfi.b64")):  # nor for a position or length past 255
        arrays[-2:] = [each & 0xFF for each in arrays[-2:]]
    arrays.insert(0, np.zeros(THREADS, f"u{bits_of(result) // 8}"))
    names = [f"{_REGISTER[8 * array.itemsize]}{at}" for at, array in enumerate(arrays)]
    sizes = [array.itemsize for array in arrays]
    ptx = elementwise(text.format(*names), sizes, TARGET, module)
    is_float, keeps_payload = "f" in result, "f64" in text or text.startswith(("abs", "neg"))
    any_nan = result.removesuffix("x2") if is_float and keeps_payload else ""
    return Launch(ptx, arrays, THREADS, any_nan=any_nan)


def case(text, result, *operands, **options):
    return functools.partial(_launch, text, result, operands, **options)


def forms(*choices):
    """Each opcode with one of each of the choices, where "" leaves a modifier out."""
    lists = [[each] if isinstance(each, str) else each for each in choices]
    return [".".join(filter(None, parts)) for parts in product(*lists)]


def maybe(*modifiers):
    return ("", *modifiers)


def _spelled(opcode, count):
    return f"{opcode} {', '.join(f'{{{at}}}' for at in range(count + 1))};"


def plain(opcodes, count=None, result=None, operands=None):
    """By default all registers have the opcode's last type."""
    for opcode in opcodes:
        dtype = opcode.rpartition(".")[2]
        types = [each or dtype for each in operands or [None] * count]
        yield opcode, case(_spelled(opcode, len(types)), result or dtype, *types)


def _arithmetic():
    ftz, sat, sums = maybe("ftz"), maybe("sat"), ("add", "sub", "mul")
    for names, count in ((sums, 2), ("fma", 3)):
        yield from plain(forms(names, MODES, ftz, sat, "f32"), count)
        yield from plain(forms(names, "rn", ftz, sat, HALVES[:2]), count)
        yield from plain(forms(names, "rn", ("bf16", "bf16x2", "f64")), count)
    yield from plain(forms("fma.rn.relu", HALVES), 3)
    for names, count in (("div", 2), (("rcp", "sqrt"), 1)):
        yield from plain(forms(names, MODES, ftz, "f32") + forms(names, "rn.f64"), count)
    extrema, how = ("min", "max"), (maybe("NaN"), maybe("xorsign.abs"))
    yield from plain(forms(extrema, ftz, *how, ("f32", *HALVES[:2])), 2)
    yield from plain(forms(extrema, *how, HALVES[2:]) + forms(extrema, "f64"), 2)
    yield from plain(forms(("abs", "neg"), ("f32", "ftz.f32", "f64", "ftz.f16", *HALVES)), 1)
    yield from plain(forms("copysign", ("f32", "f64")), 2)


def _flushing():
    """Results just under the least normal number, which show whether `ftz` looks before rounding or after."""
    up, down = np.divmod(np.arange(THREADS, dtype=np.uint32), 32)
    signs = (up & 1 ^ up >> 1 & 1) << 31
    least, one = signs + (1 << 23) + up, np.uint32(0x3F800000)
    doubles = (np.ldexp(1 - (32 * up + down) / 2**30, -126) * (1 - (signs >> 30) * 1.0)).view("u8")
    halves = [each.astype(np.uint16) for each in ((signs >> 16) + (1 << 10) + up, 0x3C00 - down)]
    every = {
        "mul.{}.ftz.f32": (least, one - down),
        "fma.{}.ftz.f32": (least, one - down, 0 * up),
        "div.{}.ftz.f32": (least, one + down),
        "cvt.{}.ftz.f32.f64": (doubles,),
    }
    chosen = [(form.format(mode), "f32", every[form]) for form, mode in product(every, MODES)]
    for opcode, result, arrays in (*chosen, ("mul.rn.ftz.f16", "f16", halves)):
        yield f"{opcode}, near the least", case(_spelled(opcode, len(arrays)), result, *arrays)


def _comparisons():
    orders = ("eq", "ne", "lt", "le", "gt", "ge")
    of_floats = (*orders, *(f"{each}u" for each in orders), "num", "nan")
    for opcode in forms("setp", of_floats, ("f32", "ftz.f32", "f64", "f16", "bf16")) + forms(
        "setp", orders, ("s16", "u32", "s64")
    ):
        dtype = opcode.rpartition(".")[2]
        text = f"{opcode} p0, {{1}}, {{2}}; selp.b32 {{0}}, 1, 0, p0;"
        yield opcode, case(text, "u32", dtype, dtype)
    classes = ("finite", "infinite", "number", "notanumber", "normal", "subnormal")
    for opcode in forms("testp", classes, ("f32", "f64")):
        yield opcode, case(f"{opcode} p0, {{1}}; selp.b32 {{0}}, 1, 0, p0;", "u32", opcode[-3:])


def _conversions():
    integers, whole = ("u8", "s8", *INTEGERS), [f"{mode}i" for mode in MODES]
    wide = ("f16", "bf16", "f32", "f64")
    narrowing = ("f16.f32", "bf16.f32", "f32.f64", "f16.f64", "bf16.f64")
    opcodes = [
        *forms(integers, integers),
        *forms("sat", ("u8", "s8", "u16", "s16", "u32"), ("s32", "s64", "u64")),
        *forms(whole, INTEGERS, wide),
        *forms(whole, ("u8", "s8", "ftz.s32"), "f32"),
        *forms(MODES, wide[:3], INTEGERS),
        *forms("rn.f64", INTEGERS),
        *forms(whole, ("f16.f16", "bf16.bf16", "f32.f32", "ftz.f32.f32", "f64.f64")),
        *forms(MODES, (*narrowing, "ftz.f32.f64", "ftz.f16.f32", "ftz.bf16.f32", "sat.f16.f32")),
        *forms(
            (
                "f32.f16",
                "f32.bf16",
                "f64.f16",
                "f64.bf16",
                "f64.f32",
                "ftz.f64.f32",
                "ftz.f32.f16",
                "ftz.f32.bf16",
            )
        ),
        *forms(("sat.f32.f32", "ftz.f32.f32", "rn.f16.bf16", "rn.bf16.f16")),
        *forms(MODES[:2], ("relu", "satfinite", "relu.satfinite"), narrowing[:2]),
        *forms(MODES[:2], maybe("relu"), maybe("satfinite"), ("f16x2", "bf16x2"), "f32"),
        *forms(("rna", "rna.satfinite", "rn", "rz", "rn.relu", "rz.relu"), "tf32.f32"),
        *forms("rn.satfinite", maybe("relu"), ("e4m3x2", "e5m2x2"), ("f32", "f16x2")),
        *forms("rn", maybe("relu"), "f16x2", ("e4m3x2", "e5m2x2")),
    ]
    for opcode in opcodes:
        result, source = opcode.split(".")[-2:]
        count = 2 if result.endswith("x2") and source == "f32" else 1
        yield from plain([f"cvt.{opcode}"], count, result)


def _integers():
    yield from plain(forms(("add", "sub", "mul.lo", "mul.hi", "div", "rem"), INTEGERS), 2)
    yield from plain(forms(("min", "max"), (*INTEGERS, "u16x2", "s16x2", "relu.s32")), 2)
    yield from plain(["add.sat.s32", "sub.sat.s32", "add.u16x2"], 2)
    yield from plain([*forms(("mad.lo", "mad.hi"), INTEGERS), "prmt.b32"], 3)
    yield from plain(forms("mul.wide", ("u32", "s32")), 2, "u64")
    yield from plain(forms(("abs", "neg"), INTEGERS[1::2]) + forms("brev", ("b32", "b64")), 1)
    yield from plain(forms(("popc", "clz"), ("b32", "b64")), 1, "u32")
    yield from plain(forms("bfind", maybe("shiftamt"), INTEGERS[2:]), 1, "u32")
    shifts = forms("shl", ("b16", "b32", "b64")) + forms("shr", INTEGERS)
    yield from plain(shifts, operands=[None, "u32"])
    yield from plain(forms("shf", ("l", "r"), ("clamp", "wrap"), "b32"), 3)
    yield from plain(forms("bfe", INTEGERS[2:]), operands=[None, "u32", "u32"])
    yield from plain(forms("bfi", ("b32", "b64")), operands=[None, None, "u32", "u32"])
    yield from plain(forms("bmsk", ("clamp", "wrap"), "b32"), 2)
    yield from plain(forms("szext", ("clamp", "wrap"), ("u32", "s32")), 2)
    yield "lop3.b32", case("lop3.b32 {0}, {1}, {2}, {3}, 0x6A;", *["b32"] * 4)
    for first, second, third in product(("add", "sub"), repeat=3):
        chain = f"""{first}.cc.u32 {{0}}, {{1}}, {{2}}; {second}c.cc.u32 {{0}}, {{0}}, {{3}};
          {third}c.u32 {{0}}, {{0}}, {{2}};"""
        yield f"{first}.cc, {second}c.cc, {third}c", case(chain, *["u32"] * 4)
    chain = "mad.lo.cc.u32 {0}, {1}, {2}, {3}; madc.hi.u32 {0}, {1}, {2}, {0};"
    mixed = "add.cc.u32 {0}, {1}, {2}; madc.hi.cc.u32 {0}, {0}, {3}, {1}; subc.u32 {0}, {0}, {2};"
    yield "add.cc, madc, subc", case(mixed, *["u32"] * 4)
    yield "mad.cc, madc", case(chain, *["u32"] * 4)


def _atomics():
    operations = [
        *forms("add", ("u32", "u64", "f32", "f64"), ""),
        *forms("add.noftz", HALVES),
        *forms(("min", "max"), INTEGERS[2:]),
        *forms(("inc", "dec"), "u32"),
        *forms(("and", "or", "xor"), ("b32", "b64")),
    ]
    start = {"global": "mov.u64 g7, g0;", "shared": "mov.u64 g7, all; mad.wide.u32 g7, t, 8, g7;"}
    for space, operation in product(start, operations):
        dtype = operation.rpartition(".")[2]
        place = f"{space}.b{bits_of(dtype)}"
        text = f"""{start[space]} st.{place} [g7], {{1}};
          red.{space}.{operation} [g7], {{2}}; ld.{place} {{0}}, [g7];"""
        module = ".shared .align 8 .b8 all[8192];"
        yield f"red.{space}.{operation}", case(text, dtype, dtype, dtype, module=module)


def _warps():
    for mode, (name, clamp) in product(
        ("up", "down", "bfly", "idx"), {"32": 31, "8": 0x181F, "0": 0, "any": "{3}"}.items()
    ):
        text = f"""shfl.sync.{mode}.b32 {{0}}|p0, {{1}}, {{2}}, {clamp}, -1;
          @!p0 not.b32 {{0}}, {{0}};"""
        yield f"shfl.{mode}, bounds {name}", case(text, *["b32"] * 4)
    sums = forms(("add", "min", "max"), ("u32", "s32")) + forms(("and", "or", "xor"), "b32")
    for operation in sums:
        yield f"redux.{operation}", case(f"redux.sync.{operation} {{0}}, {{1}}, -1;", "b32", "b32")
    small = "setp.lt.u32 p0, {1}, 70;"
    yield "vote.ballot", case(small + "vote.sync.ballot.b32 {0}, p0, -1;", "b32", "b32")
    for mode in ("all", "any", "uni"):
        text = f"{small} vote.sync.{mode}.pred p1, p0, -1; selp.b32 {{0}}, 1, 0, p1;"
        yield f"vote.{mode}", case(text, "b32", "b32")
    yield "elect", case("elect.sync {0}|p0, -1; @p0 not.b32 {0}, {0};", "b32")
    yield "movmatrix", case("movmatrix.sync.aligned.m8n8.trans.b16 {0}, {1};", "b32", "b32")


GROUPS = {
    "Floating-point arithmetic": dict([*_arithmetic(), *_flushing()]),
    "Comparisons": dict(_comparisons()),
    "Conversions": dict(_conversions()),
    "Integers and bits": dict(_integers()),
    "Atomics": dict(_atomics()),
    "Shuffles, votes and `redux`": dict(_warps()),
}
