"""Sparse matrices and their metadata, on the host."""

from layoutalg.diagnostics.problems import Rule

SPARSE_DTYPE = Rule(
    "sparse-dtype",
    "hardware",
    "the pattern and the metadata's permutation depend on operand A's type, and only some types have a sparse MMA",
    failing='la.sparse.metadata_tile("tmem", m=128, k=64, a_dtype="f32")',
    passing='la.sparse.metadata_tile("tmem", m=128, k=64, a_dtype="tf32")',
)
SPARSE_SHAPE = Rule(
    "sparse-shape",
    "hardware",
    "a code describes a whole group along K, and codes are stored in blocks of 128 rows and 32 groups",
    failing='la.sparse.metadata_tile("smem", m=128, k=130, a_dtype="bf16")',
    passing='la.sparse.metadata_tile("smem", m=128, k=128, a_dtype="bf16")',
)
