"""Matrix instructions on random registers and memory. The bits of a result show its layout and its rounding."""

import functools
import re
from itertools import product

import numpy as np

from hopper.launches import SPREADS, TARGET, Launch, floats, noise
from hopper.scalars import forms, maybe
from layoutalg.hardware.dtypes import DTYPES
from product_kernels import packed, with_registers

BLOCKS, THREADS = len(SPREADS), 128
_ASCENDING, _DESCENDING = (0x4, 0x8, 0x9, 0xC, 0xD, 0xE), (0x1, 0x2, 0x3, 0x6, 0x7, 0xB)
_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
_SHARED_WORDS = 32  # for each thread, and for each of A and B
_OPERAND_BYTES = 4 * _SHARED_WORDS * THREADS


def _bits(dtype):
    return 1 if dtype == "b1" else DTYPES[dtype].bits


def words(seed, dtype, count, spreads=SPREADS):
    """`count` registers for each thread. Each block has another spread of exponents."""
    if dtype[0] in "su" or dtype == "b1":
        return noise(seed, 32, BLOCKS * THREADS * count).reshape(-1, count)
    elements = THREADS * count * 32 // _bits(dtype)
    blocks = [floats(f"{seed} {at}", dtype, elements, one) for at, one in enumerate(spreads)]
    return np.concatenate(blocks).view(np.uint32).reshape(-1, count)


def _b_words(seed, dtype, count):
    """Never tiny, so that its products with a tiny A do not vanish."""
    return words(f"{seed} B", dtype, count, ("narrow", "wide", "narrow", "any"))


def _metadata(seed, dtype, is_ordered):
    codes = (0x4, 0xE) if dtype == "tf32" else _ASCENDING + _DESCENDING * (not is_ordered)
    chosen = np.array(codes)[noise(f"{seed} metadata", 8, 8 * BLOCKS * THREADS) % len(codes)]
    return packed(chosen.reshape(-1, 8), 4).view(np.uint32)


def _warp_product(opcode, selector):
    m, n, k = map(int, re.search(r"m(\d+)n(\d+)k(\d+)", opcode).groups())
    d, a, b, _ = (each for each in opcode.split(".") if each in DTYPES or each == "b1")
    is_sparse = ".sp" in opcode
    arrays = [
        words(f"{opcode} C", d, m * n * _bits(d) // 1024),
        words(f"{opcode} A", a, m * (k >> is_sparse) * _bits(a) // 1024),
        _b_words(opcode, b, n * k * _bits(b) // 1024),
    ]
    text = f"{opcode} {{0}}, {{1}}, {{2}}, {{0}}"
    if is_sparse:
        arrays.append(_metadata(opcode, a, "ordered" in opcode or a[0] == "e"))
        text += f", x3_0, {selector}"
    return Launch(with_registers(text + ";", arrays, TARGET), arrays, THREADS, BLOCKS)


def _warp_forms(halves, singles, bytes_, nibbles, fp8):
    """The shapes and types of `mma.sync`, from the values of K for each width."""

    def shapes(ks):
        return [f"m16n8k{k}.row.col" for k in ks]

    fp8_types, saturate = ("e4m3", "e5m2"), maybe("satfinite")
    return [
        *forms(shapes(halves), ("f32.f16.f16.f32", "f16.f16.f16.f16", "f32.bf16.bf16.f32")),
        *forms(shapes(singles), "f32.tf32.tf32.f32"),
        *forms(shapes(bytes_), saturate, "s32", ("s8.s8", "u8.s8", "u8.u8"), "s32"),
        *forms(shapes(nibbles), saturate, "s32", ("s4.s4", "s4.u4"), "s32"),
        *forms(shapes(fp8), "f32", fp8_types, fp8_types, "f32"),
    ]


def _dense_warp_products():
    every = _warp_forms((8, 16), (4, 8), (16, 32), (32, 64), (16, 32))
    every += forms(("m16n8k16", "m16n8k32"), "row.col.f16", ("e4m3.e4m3", "e5m2.e4m3"), "f16")
    every += forms("m8n8k16.row.col.s32.s8.u8.s32") + forms("m8n8k32.row.col.s32.u4.s4.s32")
    for form in every:
        yield f"mma.{form}", functools.partial(_warp_product, f"mma.sync.aligned.{form}", None)


def _sparse_warp_products():
    every = _warp_forms((16, 32), (8, 16), (32, 64), (64, 128), (64,))
    for variant, form in product(("sp", "sp::ordered_metadata"), every):
        k, dtype = int(re.search(r"k(\d+)", form)[1]), form.split(".")[-3]
        metadata_bits = 16 * k * (2 if dtype == "tf32" else 1) // (2 if _bits(dtype) == 4 else 1)
        last = 1024 // metadata_bits - 1
        for selector in {0, last}:
            opcode = f"mma.{variant}.sync.aligned.{form}"
            build = functools.partial(_warp_product, opcode, selector)
            yield f"mma.{variant}.{form}, selector {selector}", build


def _double_product(shape):
    m, n, k = map(int, re.findall(r"\d+", shape))
    counts = m * n // 32, m * k // 32, n * k // 32
    arrays = [words(f"{shape} {at}", "f64", 2 * count) for at, count in enumerate(counts)]
    names = [[f"d{at}_{i}" for i in range(count)] for at, count in enumerate(counts)]
    pairs = {
        name: f"{{x{at}_{2 * i}, x{at}_{2 * i + 1}}}"
        for at, some in enumerate(names)
        for i, name in enumerate(some)
    }
    d, a, b = (f"{{{', '.join(some)}}}" for some in names)
    text = "\n".join(
        [
            *(f".reg .b64 {name}; mov.b64 {name}, {pair};" for name, pair in pairs.items()),
            f"mma.sync.aligned.{shape}.row.col.f64.f64.f64.f64 {d}, {a}, {b}, {d};",
            *(f"mov.b64 {pairs[name]}, {name};" for name in names[0]),
        ]
    )
    text = text.replace("{", "{{").replace("}", "}}")
    return Launch(with_registers(text, arrays, TARGET), arrays, THREADS, BLOCKS, any_nan="f64")


def _descriptor(register, start, swizzle):
    """Both strides are given, and differ, so that the result shows which one is used."""
    leading, stride = (128, 512) if swizzle == 16 else (16 * swizzle, 8 * swizzle)
    fields = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32
    return f"add.u64 {register}, w0, {fields | _SWIZZLE_CODES[swizzle] << 62};"


def _warpgroup_product(types, *, sparse=False, in_registers=False, swizzle=16, start=0, flags=""):
    """`flags` may have "t" to transpose both operands, "n" to negate A, and "z" to ignore D."""
    d, a, b = types.split(".")[-3:]
    k, seed = (256 << sparse) // _bits(a), f"wgmma {types}"
    arrays = [
        words(f"{seed} C", d, 24 * _bits(d) // 64),
        words(f"{seed} A", a, _SHARED_WORDS),
        _b_words(seed, b, _SHARED_WORDS),
        _metadata(seed, a, is_ordered=True),
    ]
    stores = [
        f"st.shared.b32 [r3+{(at - 1) * _OPERAND_BYTES + 4 * THREADS * i}], x{at}_{i};"
        for at, i in product((1, 2), range(_SHARED_WORDS))
    ]
    operands = ["{0}", "{{x1_0, x1_1, x1_2, x1_3}}" if in_registers else "w1", "w2"]
    operands += ["x3_0", int(_bits(a) > 8)] * sparse + [int("z" not in flags)]
    if d != "s32":
        operands += [-1 if "n" in flags else 1, 1]
    if _bits(a) == 16:
        operands += [int("t" in flags)] * (2 - in_registers)
    opcode = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n24k{k}.{types}"
    text = f""".shared .align 1024 .b8 operands[{2 * _OPERAND_BYTES}];
      mov.u32 r2, operands; mad.lo.u32 r3, t, 4, r2; shr.u32 r2, r2, 4; cvt.u64.u32 w0, r2;
      {" ".join(stores)}
      {_descriptor("w1", start, swizzle)}
      {_descriptor("w2", start + _OPERAND_BYTES, swizzle)}
      fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;
      {opcode} {", ".join(map(str, operands))};
      wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    return Launch(with_registers(text, arrays, TARGET), arrays, THREADS, BLOCKS)


def _warpgroup_products():
    halves = ["f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16"]
    fp8 = forms(("f32", "f16"), ("e4m3", "e5m2"), ("e4m3", "e5m2"))
    integers = forms(maybe("satfinite"), "s32", ("s8.s8", "u8.s8"))
    switches = [{}, {"sparse": True}], [{}, {"in_registers": True}]
    every = [
        (types, one | other)
        for types, one, other in product([*halves, "f32.tf32.tf32", *fp8, *integers], *switches)
    ]
    every += [(types, {"flags": flags}) for types in (*halves, fp8[0]) for flags in "nz"]
    for swizzle, flags, sparse in product(_SWIZZLE_CODES, ("", "t"), (False, True)):
        if swizzle != 32 or flags or not sparse:  # a row of B must fit in the swizzle
            every.append((halves[0], {"swizzle": swizzle, "flags": flags, "sparse": sparse}))
    for swizzle, start in product((64, 128), (32, 128, 384)):
        every.append((halves[0], {"swizzle": swizzle, "start": start}))
    for types, options in every:
        details = [
            key if value is True else f"{key} {value}" for key, value in options.items() if value
        ]
        name = ", ".join([f"wgmma.{types}", *details])
        yield name, functools.partial(_warpgroup_product, types, **options)


def _matrix_access(opcode):
    """Rows are in a shuffled order. What one side reads or writes as matrices, the other does plainly."""
    count = int(re.search(r"x(\d)", opcode)[1])
    arrays = [words(opcode, "u32", 4)]
    some = ", ".join(f"x0_{i}" for i in range(count))
    access = f"[r4], {{{{{some}}}}}" if opcode.startswith("st") else f"{{{{{some}}}}}, [r4]"
    text = f"""mov.u32 r2, smem; mad.lo.u32 r3, t, 16, r2;
      mul.lo.u32 r4, t, 37; and.b32 r4, r4, 127; mad.lo.u32 r4, r4, 16, r2;
      st.shared.v4.b32 [r3], {{0}}; bar.sync 0; {opcode} {access}; bar.sync 0;"""
    if opcode.startswith("st"):
        text += "ld.shared.v4.b32 {0}, [r3];"
    return Launch(with_registers(text, arrays, TARGET), arrays, THREADS, BLOCKS)


_ACCESSES = forms(
    ("ldmatrix", "stmatrix"), "sync.aligned.m8n8", ("x1", "x2", "x4"), maybe("trans"), "shared.b16"
)
_DOUBLES = ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16")
GROUPS = {
    "`ldmatrix` and `stmatrix`": {one: functools.partial(_matrix_access, one) for one in _ACCESSES},
    "Dense `mma.sync`": dict(_dense_warp_products())
    | {f"mma.{shape}.f64": functools.partial(_double_product, shape) for shape in _DOUBLES},
    "Sparse `mma.sync`": dict(_sparse_warp_products()),
    "`wgmma`, dense and sparse": dict(_warpgroup_products()),
}
