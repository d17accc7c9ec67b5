"""Register conversions beside Gluon's and JAX's: the time to plan, and the compiled code.

Every contestant converts the same opaque 32-bit words, which volatile loads make and volatile stores consume, so
that the PTX holds nothing but the conversion. The tests check that conversions are right.
"""

from __future__ import annotations

import functools
import itertools
import os
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import layoutalg as la
from benchmarks.measure import Row, race, report
from layoutalg.backend import assemble

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # else Triton warns
_CACHE = tempfile.TemporaryDirectory()
os.environ["TRITON_CACHE_DIR"] = _CACHE.name

import jax  # noqa: E402
import triton  # noqa: E402
from jax.experimental.mosaic import gpu as mgpu  # noqa: E402
from jaxlib.mlir import ir  # noqa: E402
from jaxlib.mlir.dialects import llvm  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402

import layoutalg_mosaic as lam  # noqa: E402
from layoutalg_mosaic.packing import from_words, to_words  # noqa: E402
from tests.support import triton_layouts  # noqa: E402

SHAPE = (128, 128)
_NAMES = (
    "WGMMA WGMMA_TRANSPOSED WGMMA_ACC_32BIT WGMMA_8BIT WGMMA_UPCAST_2X WGMMA_UPCAST_4X TCGEN05 TCGEN05_TRANSPOSED "
    "TMEM_NATIVE"
)
LAYOUTS = {name: la.named(name) for name in _NAMES.split()} | {
    "FA_M64_COLLECTIVE": la.named("FA_M64_COLLECTIVE", columns=128),
    "Strided(4)": la.Strided(4),
}
_MAKE = "{ .reg .b64 p; mov.b64 p, 256; ld.volatile.global.b32 $0, [p]; }"
_USE = "{ .reg .b64 p; mov.b64 p, 512; st.volatile.global.b32 [p], $1; mov.b32 $0, 0; }"
_MOVES = r"shfl|movmatrix|ldmatrix|stmatrix|(?:ld|st)(?:\.volatile)?\.shared"


class Case(NamedTuple):
    source: str
    destination: str
    bits: int

    def copy(self) -> la.Copy:
        return la.Copy(*(la.Fragment(SHAPE, f"u{self.bits}", LAYOUTS[name]) for name in self[:2]))


CASES = [Case(*pair, bits) for bits in (8, 16, 32) for pair in itertools.permutations(LAYOUTS, 2)]


class Quality(NamedTuple):
    moves: int
    permutes: int  # prmt, selp, and moves that pack two halves
    barriers: int
    scratch: int
    conflicts: int
    registers: int
    spills: int


def bank_conflicts(ptx: str) -> int:
    """Of all four warps, when the PTX runs on the simulator with its opaque loads and stores taken out."""
    ptx = re.sub(r"ld\.volatile\.global\.b32 (\S+), \[p\];", r"mov.b32 \1, 0;", ptx)
    ptx = re.sub(r"st\.volatile\.global\.b32 \[p\], \S+;", "", ptx)
    gpu = la.sim.Gpu()
    if not (report := gpu.launch(ptx, [0] * ptx.count(".param ."))):
        raise la.LayoutError(report)
    return sum(line.bank_conflicts for line in gpu.accesses)


def _count(ptx: str, opcodes: str) -> int:
    return len(re.findall(rf"(?m)^\s*(?:@!?%\w+\s+)?(?:{opcodes})\b", ptx))


def _permutes(ptx: str) -> int:
    packs = len(re.findall(r"mov\.b32\s+%\w+,\s*\{", ptx))  # ptxas makes a prmt of each
    return _count(ptx, "prmt|selp") + packs


def quality(ptx: str, scratch: int) -> Quality:
    built = assemble(ptx)
    counts = _count(ptx, _MOVES), _permutes(ptx), _count(ptx, "bar|barrier")
    return Quality(*counts, scratch, bank_conflicts(ptx), built.registers, built.spill_bytes)


@gluon.jit
def _gluon_kernel(
    source: gl.constexpr,
    destination: gl.constexpr,
    shape: gl.constexpr,
    dtype: gl.constexpr,
    make: gl.constexpr,
    use: gl.constexpr,
):
    pack: gl.constexpr = 32 // dtype.primitive_bitwidth
    zeros = gl.zeros(shape, dtype, source)
    x = gl.inline_asm_elementwise(make, "=r,r", [zeros], zeros.dtype, False, pack)
    gl.inline_asm_elementwise(
        use, "=r,r", [gl.convert_layout(x, destination)], zeros.dtype, False, pack
    )


def gluon_compile(case: Case, capability: int = 100) -> Any:
    def linear(name: str) -> Any:
        bases = dict(la.to_triton(LAYOUTS[name].bind(SHAPE)).bases)
        return gl.DistributedLinearLayout(
            bases["register"], bases["lane"], bases["warp"], [], list(SHAPE)
        )

    layouts = linear(case.source), linear(case.destination)
    return _gluon_conversion(*layouts, SHAPE, case.bits, 4, capability)


def _gluon_conversion(
    source: Any,
    destination: Any,
    shape: tuple[int, ...],
    bits: int,
    warps: int,
    capability: int = 100,
) -> Any:
    dtype = {8: gl.uint8, 16: gl.uint16, 32: gl.uint32}[bits]
    constants = {
        "source": source,
        "destination": destination,
        "shape": shape,
        "dtype": dtype,
        "make": _MAKE,
        "use": _USE,
    }
    kernel = GluonASTSource(_gluon_kernel, dict.fromkeys(constants, "constexpr"), constants)
    return triton.compile(
        kernel, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps}
    )


def gluon_quality(case: Case) -> Quality:
    compiled = gluon_compile(case)
    return quality(compiled.asm["ptx"], compiled.metadata.shared)


def _mosaic_ptx(case: Case, convert: Any, scratch: int, target: str = "sm_100a") -> str:
    def body(context: Any, unused: Any, shared: Any) -> None:
        word = ir.IntegerType.get_signless(32)
        words = [
            llvm.inline_asm(word, [], _MAKE, "=r", has_side_effects=True)
            for _ in range(4 * case.bits)
        ]
        source, destination = (la.to_jax(LAYOUTS[name], SHAPE) for name in case[:2])
        x = from_words(words, SHAPE, source, ir.IntegerType.get_signless(case.bits), False)
        for value in to_words(convert(x, destination, shared)):
            llvm.inline_asm(word, [value], _USE, "=r,r", has_side_effects=True)

    shared = jax.ShapeDtypeStruct((scratch,), "uint8") if scratch else ()
    return lam.compile_ptx(body, (), jax.ShapeDtypeStruct((1,), "int32"), shared, target=target)


def our_ptx(case: Case, scratch: int, target: str = "sm_100a") -> str:
    def convert(x: Any, layout: Any, shared: Any) -> Any:
        return lam.to_layout(x, layout, shared if scratch else None)

    return _mosaic_ptx(case, convert, scratch, target)


def our_quality(case: Case, scratch: int) -> Quality:
    ptx = our_ptx(case, scratch)
    return _net(quality(ptx, la.plan(case.copy(), scratch_bytes=scratch).scratch_bytes), case)


def jax_quality(case: Case) -> Quality | None:
    """None where JAX refuses."""
    try:
        return _net(
            quality(
                _mosaic_ptx(
                    case, lambda x, layout, _: mgpu.FragmentedArray.to_layout(x, layout), 0
                ),
                0,
            ),
            case,
        )
    except (NotImplementedError, ValueError):
        return None


def _net(found: Quality, case: Case) -> Quality:
    """Without the barrier and the shuffles that Mosaic puts at the start of every kernel."""
    if case.bits not in _EMPTY:
        _EMPTY[case.bits] = quality(
            _mosaic_ptx(Case("WGMMA", "WGMMA", case.bits), lambda x, *_: x, 0), 0
        )
    empty = _EMPTY[case.bits]
    return found._replace(moves=found.moves - empty.moves, barriers=found.barriers - empty.barriers)


_EMPTY: dict[int, Quality] = {}


def no_worse(ours: Quality, theirs: Quality) -> bool:
    fewer = (
        ours.moves <= theirs.moves and ours.moves + ours.permutes <= theirs.moves + theirs.permutes
    )
    return fewer and (theirs.spills > 0 or ours.spills == 0)


def quality_report(cases: list[Case] = CASES) -> Iterator[str]:
    """Each peer's totals over the cases that it converts, beside ours when given that peer's scratch."""
    yield "| Conversions | By | Moves | prmt, selp | Barriers | Scratch | Bank conflicts | Registers | With spills |"
    yield "|---|---|---|---|---|---|---|---|---|"
    worse = []
    for peer, measure in (("Gluon", gluon_quality), ("JAX", jax_quality)):
        theirs = {case: found for case in cases if (found := measure(case))}
        ours = {case: our_quality(case, found.scratch) for case, found in theirs.items()}
        for name, results in ((peer, theirs), ("layoutalg", ours)):
            each = Quality(*zip(*results.values(), strict=True))
            totals = (
                *map(sum, each[:3]),
                max(each.scratch),
                sum(each.conflicts),
                max(each.registers),
            )
            spilling = sum(map(bool, each.spills))
            yield f"| the {len(results)} that {peer} does | {name} | {' | '.join(map(str, totals))} | {spilling} |"
        worse += [
            f"{case}: {ours[case]}; {peer}: {found}"
            for case, found in theirs.items()
            if not no_worse(ours[case], found)
        ]
    yield from (
        "",
        f"Cases with more moves, more instructions or new spills: {len(worse)}",
        *worse,
        "",
    )
    yield from warps_report()


def passes(ptx: str) -> int:
    """Of one warp through shared memory: one for each word of a shuffle or an access, and conflicts."""
    total = 0
    for opcode in re.findall(rf"(?m)^\s*(?:@!?%\w+\s+)?((?:{_MOVES})\S*)", ptx):
        count = re.search(r"\.[vx](\d)\b", opcode)
        words = int(count[1]) if count else 1
        if "m16n16" in opcode:  # each matrix fills two registers
            words *= 2
        elif opcode.startswith(("ld.", "st.")):
            words = max(words * int(re.findall(r"\d+", opcode)[-1]) // 32, 1)
        total += words
    return total + bank_conflicts(ptx) // 4


def passes_report(cases: list[Case] = CASES) -> Iterator[str]:
    """Each peer's compiled code beside our plan, with that peer's scratch and with all there is."""
    yield "| Conversions | Their passes | Ours, with their scratch | More in | With any | More in |"
    yield "|---|---|---|---|---|---|"
    worse = []
    for peer, measure in (("Gluon", _gluon_passes), ("JAX", _jax_passes)):
        results = []
        for case in cases:
            if found := measure(case):
                theirs, scratch = found
                plans = la.plan(case.copy(), scratch_bytes=scratch), la.plan(case.copy())
                tight, roomy = (plan.cost.spent.passes for plan in plans)
                results.append((theirs, tight, tight > theirs, roomy, roomy > theirs))
                if max(tight, roomy) > theirs:
                    worse.append(f"{case}: {tight} and {roomy}; {peer}: {theirs}")
        totals = " | ".join(str(sum(column)) for column in zip(*results, strict=True))
        yield f"| the {len(results)} that {peer} does | {totals} |"
    yield from ("", *worse)


def _gluon_passes(case: Case) -> tuple[int, int]:
    compiled = gluon_compile(case)
    return passes(compiled.asm["ptx"]), compiled.metadata.shared


def _jax_passes(case: Case) -> tuple[int, int] | None:
    try:
        ptx = _mosaic_ptx(case, lambda x, layout, _: mgpu.FragmentedArray.to_layout(x, layout), 0)
    except (NotImplementedError, ValueError):
        return None
    return passes(ptx) - _passes_at_start(), 0


@functools.cache
def _passes_at_start() -> int:
    """Mosaic puts shuffles at the start of every kernel."""
    return passes(_mosaic_ptx(Case("WGMMA", "WGMMA", 32), lambda x, *_: x, 0))


def warps_report(count: int = 30) -> Iterator[str]:
    """Random pairs of Gluon's own layouts. Each instruction of a plan is one of PTX, so the plan is what is counted."""
    yield "| Warps | Conversions | Gluon's moves | Ours | With more moves | With more instructions |"
    yield "|---|---|---|---|---|---|"
    for warps in (1, 2, 8, 16):
        rng = random.Random(warps)
        results = [
            _beside_gluon(*triton_layouts.conversion(rng, warps), warps) for _ in range(count)
        ]
        yield f"| {warps} | {count} | {' | '.join(str(sum(column)) for column in zip(*results, strict=True))} |"


def _beside_gluon(
    source: Any, destination: Any, shape: tuple[int, ...], bits: int, warps: int
) -> tuple[int, ...]:
    compiled = _gluon_conversion(source, destination, shape, bits, warps)
    copy = la.Copy(*(la.Fragment(shape, f"u{bits}", layout) for layout in (source, destination)))
    planned = la.plan(copy, scratch_bytes=compiled.metadata.shared)
    ours = "\n".join(instruction.opcode for instruction in planned.instructions)
    texts = compiled.asm["ptx"], ours
    moves, permutes = [_count(text, _MOVES) for text in texts], [_permutes(text) for text in texts]
    return *moves, moves[1] > moves[0], moves[1] + permutes[1] > moves[0] + permutes[0]


def rows() -> list[Row]:
    cases = random.Random(0).sample(CASES, len(CASES))
    unchanged = Case("WGMMA", "WGMMA", 32)
    la.plan(unchanged.copy()), gluon_compile(unchanged)  # imports

    def same_need_for_memory(plan: la.Plan, compiled: Any) -> bool:
        """Neither result can be compared with the other's; ours is verified, and both must see the same problem."""
        return compiled.metadata.shared > 0 or la.check(plan.op, scratch_bytes=0).ok

    # The cases differ too much for a best round to mean anything, so every round counts.
    hands = ([(case, case) for case in cases[at::10]] for at in range(10))
    rounds = [
        race(lambda case: la.plan(case.copy()), gluon_compile, hand, same_need_for_memory, 1)
        for hand in hands
    ]
    seconds = map(statistics.mean, zip(*rounds, strict=True))
    return [
        Row(
            f"plan and verify a 128x128 conversion, mean of {len(cases)}",
            "Gluon's compile",
            *seconds,
            15,
        )
    ]


if __name__ == "__main__":
    print("\n".join(quality_report()) if "--quality" in sys.argv else report(rows()))
