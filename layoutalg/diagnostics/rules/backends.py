"""Finding a backend, compiling with it, and embedding a plan in someone's kernel."""

from layoutalg.diagnostics.problems import Rule

_COPY = 'la.Copy(la.GmemTile((128, 4), "f32", name="a"), la.GmemTile((128, 4), "f32", name="b"))'

COMPILER_MISSING = Rule(
    "compiler-missing",
    "layoutalg",
    "the Mosaic GPU compiler and NVIDIA's tools are large, so they are an optional extra",
    failing='la.backend.nvidia_tool("no-such-tool")',
    passing=f'la.get_backend("cuda").source({_COPY})',
)
COMPILER_FAILED = Rule(
    "compiler-failed",
    "layoutalg",
    "the compiler has the last word on the code that it is given",
    failing='la.backend.assemble(".version 9.0 .target sm_100a nonsense")',
    passing='la.backend.assemble(".version 9.0 .target sm_100a .address_size 64 .entry k() { ret; }")',
)
COLLECTIVE_MISMATCH = Rule(
    "collective-mismatch",
    "hardware",
    "the threads of a warp must all reach the same collective instruction, so a compiler may neither copy nor drop one",
    failing='la.backend.check_collectives(la.ir.Program((la.ir.Barrier(),)), "@p bar.sync 1; @!p bar.sync 1;")',
    passing='la.backend.check_collectives(la.ir.Program((la.ir.Barrier(),)), "bar.sync 1;")',
)
BACKEND_UNKNOWN = Rule(
    "backend-unknown",
    "layoutalg",
    "a backend is a package that registers its name under the entry-point group layoutalg.backends",
    failing='la.get_backend("mosiac")',
    passing='la.get_backend("mosaic")',
)
BACKEND_CLASH = Rule(
    "backend-clash",
    "layoutalg",
    "which of two packages would win depends on the order of the import path",
    failing="""from importlib import metadata
from unittest import mock
entries = [metadata.EntryPoint("cuda", f"{package}:Backend", "layoutalg.backends") for package in ("one", "two")]
mock.patch.object(metadata, "entry_points", lambda group: entries)(la.get_backend)("cuda")""",
    passing='la.get_backend("layoutalg_cuda:CudaBackend")',
)
BACKEND_BROKEN = Rule(
    "backend-broken",
    "layoutalg",
    "a backend must import, and have a name, capabilities, source and compile",
    failing='la.get_backend("layoutalg:Splat")',
    passing='la.get_backend("layoutalg_cuda:CudaBackend")',
)
BACKEND_UNSUPPORTED = Rule(
    "backend-unsupported",
    "layoutalg",
    "a backend declares the targets and instructions that it can translate",
    failing=f"""backend = la.get_backend("cuda")
backend.capabilities = la.backend.Capabilities(targets=["sm_90a"])
backend.source({_COPY})""",
    passing=f'la.get_backend("cuda").source({_COPY})',
)
OPERAND_MISMATCH = Rule(
    "operand-mismatch",
    "layoutalg",
    "a plan is right only for the memory, size, alignment and layout that it was made for",
    failing=f'import layoutalg_mosaic as lam\nlam.jax_function({_COPY})({{"a": np.zeros((4, 128), np.float32)}})',
    passing=f"""import jax, layoutalg_mosaic as lam
jax.eval_shape(lam.jax_function({_COPY}), {{"a": np.zeros((128, 4), np.float32)}})""",
)
