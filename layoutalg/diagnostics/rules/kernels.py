"""Buffers, run-time offsets, whole kernels and stored plans."""

from layoutalg.diagnostics.problems import Rule

_X = 'la.Fragment((128, 64), "f32", "TCGEN05", name="x")'
_G = 'la.GmemTile((128, 64), "f32", name="g")'
_T = 'la.TmemTile((128, 64), "f32", name="t")'
_LOAD = f"la.Copy({_G}, {_X})"
_SAVED = f"la.plan({_LOAD}).to_json()"
_MMA = """
def mma(n, **pair):
    halves = {"cta_split": 0} if pair else {}
    d = la.TmemTile((128 * (1 + len(pair)), 64), "f32", name=f"d{n}", **halves)
    a = la.SmemTile((d.shape[0], 64), "f16", (8, 64), 128, name=f"a{n}", **halves)
    b = la.SmemTile((64, 64), "f16", (8, 64), 128, name=f"b{n}", **halves)
    loads = [la.Copy(la.GmemTile(s.shape, "f16", name=f"{s.name}_in"), s) for s in (a, b)]
    return [*loads, la.Mma(d, a, b.T, accumulate=False, **pair)]
""".lstrip()

TARGET_LACKS_TMEM = Rule(
    "target-lacks-tmem",
    "hardware",
    "tensor memory and the tcgen05 instructions exist only on the data-centre Blackwell targets",
    failing=f'la.check(la.Copy({_T}, {_X}), target="sm_90a")',
    passing=f'la.check(la.Copy({_T}, {_X}), target="sm_100a")',
)
TMEM_CAPACITY = Rule(
    "tmem-capacity",
    "hardware",
    "a CTA has 512 columns of tensor memory",
    failing='la.planning.allocate({"scores": 384, "output": 256})',
    passing='la.planning.allocate({"scores": 384, "output": 256}, lifetimes={"scores": (0, 1), "output": (2, 3)})',
)
SMEM_CAPACITY = Rule(
    "smem-capacity",
    "hardware",
    "a CTA's shared memory is limited",
    failing='la.Copy(la.GmemTile((256, 256), "f32"), la.SmemTile((256, 256), "f32"))',
    passing='la.Copy(la.GmemTile((256, 256), "f16"), la.SmemTile((256, 256), "f16"))',
)
SMEM_PINS_OVERLAP = Rule(
    "smem-pins-overlap",
    "layoutalg",
    "two tiles are two buffers, so their pinned places must not meet",
    failing='la.Copy(la.SmemTile((8, 8), "f32", byte_offset=0), la.SmemTile((8, 8), "f32", byte_offset=128))',
    passing='la.Copy(la.SmemTile((8, 8), "f32", byte_offset=0), la.SmemTile((8, 8), "f32", byte_offset=256))',
)
NAME_CLASH = Rule(
    "name-clash",
    "layoutalg",
    "a name stands for one buffer, with one shape, dtype and layout, or for one run-time value",
    failing=f'la.Copy({_X}, la.Fragment((128, 64), "f32", "WGMMA", name="x"))',
    passing=f'la.Copy({_X}, la.Fragment((128, 64), "f32", "WGMMA", name="y"))',
)
OPERANDS_ALIAS = Rule(
    "operands-alias",
    "hardware",
    "an MMA reads and writes asynchronously, so its accumulator cannot also be one of its inputs",
    failing='t = la.TmemTile((128, 64), "f16", name="t")\nla.Mma(t, t, la.SmemTile((64, 64), "f16", (8, 64), 128).T)',
    passing='a = la.TmemTile((128, 64), "f16", packing=2)\n'
    'la.Mma(la.TmemTile((128, 64), "f16"), a, la.SmemTile((64, 64), "f16", (8, 64), 128).T)',
)
DYNAMIC_SLICE_STEP = Rule(
    "dynamic-slice-step",
    "layoutalg",
    "one plan serves every start of a dynamic slice, so a new start may only add to its addresses",
    failing='t = la.TmemTile((128, 128), "f16", packing=2)\n'
    'la.Copy(t[:, la.DynamicSlice("j", 64, multiple_of=1, max_start=64)], la.Fragment((128, 64), "f16", "TCGEN05"))',
    passing='t = la.TmemTile((128, 128), "f16", packing=2)\n'
    'la.Copy(t[:, la.DynamicSlice("j", 64, multiple_of=8, max_start=64)], la.Fragment((128, 64), "f16", "TCGEN05"))',
)
UNNAMED_TILE = Rule(
    "unnamed-tile",
    "layoutalg",
    "a Kernel tells its buffers and parameters apart by their names",
    failing=f'la.Kernel([la.Copy(la.GmemTile((128, 64), "f32"), {_X})])',
    passing=f"la.Kernel([{_LOAD}])",
)
READ_BEFORE_WRITE = Rule(
    "read-before-write",
    "hardware",
    "registers, shared memory and tensor memory start with arbitrary contents",
    failing=f"la.Kernel([la.Copy({_X}, {_G})])",
    passing=f"la.Kernel([{_LOAD}, la.Copy({_X}, {_G})])",
)
CTA_GROUPS_MIXED = Rule(
    "cta-groups-mixed",
    "hardware",
    "all tcgen05 instructions of a kernel must have the same cta_group",
    failing=f"{_MMA}la.Kernel(mma(0) + mma(1, cta_group=2))",
    passing=f"{_MMA}la.Kernel(mma(0, cta_group=2) + mma(1, cta_group=2))",
)
PLAN_FORMAT = Rule(
    "plan-format",
    "layoutalg",
    "a stored plan is JSON in one of the versions that this release knows",
    failing=f"la.Plan.from_json({_SAVED}[:-1])",
    passing=f"la.Plan.from_json({_SAVED})",
)
PLAN_WRONG = Rule(
    "plan-wrong",
    "layoutalg",
    "a plan that is read back must still do what its operation says",
    failing=f"""la.Plan.from_json({_SAVED}.replace('"size": 8', '"size": 4'))""",
    passing=f"la.Plan.from_json({_SAVED})",
)
NO_CONFLICT_FREE_LAYOUT = Rule(
    "no-conflict-free-layout",
    "layoutalg",
    "none of the layouts that were asked for serves both fragments without bank conflicts",
    failing='x = la.Fragment((128, 5), "f32", la.Strided(1))\nla.planning.conflict_free_tile(x, x, mma_operand=True)',
    passing='x = la.Fragment((128, 8), "f32", la.Strided(1))\nla.planning.conflict_free_tile(x, x, mma_operand=True)',
)
