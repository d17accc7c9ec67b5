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
