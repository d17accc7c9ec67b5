"""Layouts that are malformed, and operations of the algebra that have no exact result."""

from layoutalg.diagnostics.problems import Rule

MALFORMED = Rule(
    "layout-malformed",
    "layoutalg",
    "a layout has distinct axis names, (extent, stride) digits, and an extent for each output but the first",
    failing='la.Layout({"i": [(4, 1)]}, outputs=("row", "column"))',
    passing='la.Layout({"i": [(4, 1)]}, outputs=("row", "column"), radices=(2,))',
)
COORDINATE = Rule(
    "layout-coordinate",
    "layoutalg",
    "a layout has values only inside its shape, at one flat index or one coordinate for each input",
    failing='la.Layout({"i": [(4, 1)]})(4)',
    passing='la.Layout({"i": [(4, 1)]})(3)',
)
TOO_LARGE = Rule(
    "layout-too-large",
    "layoutalg",
    "work that visits every point is bounded, so that it ends quickly and fits in memory",
    failing='la.Layout({"i": [(2**40, 1)]}).table()',
    passing='la.Layout({"i": [(2**10, 1)]}).table()',
)
UNDECIDED = Rule(
    "layout-undecided",
    "layoutalg",
    "where digits overlap or carry, only visiting every point gives an exact answer, and that work is bounded",
    failing='la.is_injective(la.Layout({"i": [(10**6, 3)]}, xor=(0,)))',
    passing='la.is_injective(la.Layout({"i": [(10**3, 3)]}, xor=(0,)))',
)
AXES = Rule(
    "layout-axes",
    "layoutalg",
    "an operation names each axis at most once, and the axes of its operands must match",
    failing='la.transpose(la.Layout.from_cute("(4,8):(8,1)"), (0, 0))',
    passing='la.transpose(la.Layout.from_cute("(4,8):(8,1)"), (1, 0))',
)
OUT_OF_DOMAIN = Rule(
    "layout-out-of-domain",
    "layoutalg",
    "a(b(i)) has a value only where b(i) is a point of a",
    failing='la.compose(la.Layout.from_cute("4:2"), la.Layout.from_cute("8:1"))',
    passing='la.compose(la.Layout.from_cute("4:2"), la.Layout.from_cute("8:1"), extend=True)',
)
NO_LAYOUT = Rule(
    "layout-not-representable",
    "layoutalg",
    "a layout is a sum of digits times strides, then a swizzle, and not every function has that form",
    failing='la.compose(la.Layout.from_cute("(4,6,8):(2,3,5)"), la.Layout.from_cute("6:3"))',
    passing='la.compose(la.Layout.from_cute("(4,6,8):(2,3,5)"), la.Layout.from_cute("6:4"))',
)
NOT_INJECTIVE = Rule(
    "layout-not-injective",
    "layoutalg",
    "a value that two points share cannot be mapped back to both",
    failing='la.left_inverse(la.Layout.from_cute("(4,2):(1,0)"))',
    passing='la.left_inverse(la.Layout.from_cute("(4,2):(1,8)"))',
)
NO_INVERSE = Rule(
    "layout-no-inverse",
    "layoutalg",
    "an inverse is a layout too: its points start at 0, and it reads each coordinate as digits",
    failing='la.right_inverse(la.Layout({"i": [(4, 1)]}, offset=1))',
    passing='la.left_inverse(la.Layout({"i": [(4, 1)]}, offset=1))',
)
NO_COMPLEMENT = Rule(
    "layout-no-complement",
    "layoutalg",
    "shifted copies of a layout fill a range only if each stride is a multiple of what the smaller strides span",
    failing='la.complement(la.Layout.from_cute("(2,2):(1,3)"), 12)',
    passing='la.complement(la.Layout.from_cute("(2,2):(1,4)"), 16)',
)
RECAST = Rule(
    "layout-recast",
    "layoutalg",
    "a wide element is made of narrow ones that are adjacent, in order and aligned",
    failing='la.recast(la.Layout.from_cute("(4,8):(9,1)"), 16, 32)',
    passing='la.recast(la.Layout.from_cute("(4,8):(10,1)"), 16, 32)',
)
CUTE_TEXT = Rule(
    "cute-text",
    "layoutalg",
    "CuTe text is shape:stride, nested alike, after an optional swizzle, offset or pointer, joined by ' o '",
    failing='la.Layout.from_cute("(4,8):(1,4,32)")',
    passing='la.Layout.from_cute("Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)")',
)
NOT_CUTE = Rule(
    "not-expressible-in-cute",
    "layoutalg",
    "CuTe text has one offset under one swizzle that XORs a field of bits into another, or unnamed coordinates",
    failing='la.Layout({"i": [(8, 1)]}, xor=(1, 3, 7)).to_cute()',
    passing='la.Layout({"i": [(8, 1)]}, xor=(1, 2, 5)).to_cute()',
)
INSTRUCTION_FORM = Rule(
    "instruction-form",
    "layoutalg",
    "thread-value layouts are described for PTX's forms of mma.sync and wgmma, and for m8n8 ldmatrix and stmatrix",
    failing='la.thread_value_layout("mma.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32", "a")',
    passing='la.thread_value_layout("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "a")',
)
NOT_TRITON = Rule(
    "not-expressible-in-triton",
    "layoutalg",
    "a Triton layout has extents that are powers of two, and each value is the XOR of one basis for each set bit",
    failing='la.to_triton(la.Layout.from_cute("(8,24):(24,1)"))',
    passing='la.to_triton(la.Layout.from_cute("(8,32):(32,1)"))',
)
