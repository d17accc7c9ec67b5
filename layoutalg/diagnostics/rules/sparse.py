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
SPARSE_PATTERN = Rule(
    "sparse-pattern",
    "hardware",
    "only half of each group is stored, so the other half must be zero; compressing never drops a value",
    failing='la.sparse.compress(np.array([[1, 2, 3, 0]]), "bf16")',
    passing='la.sparse.compress(la.sparse.prune(np.array([[1, 2, 3, 0]]), "bf16"), "bf16")',
)
SPARSE_CODE = Rule(
    "sparse-code",
    "hardware",
    "a code names two different positions of its group, and what an MMA does with any other is undefined",
    failing='la.sparse.validate_metadata(np.array([[[1, 1]]]), "bf16")',
    passing='la.sparse.validate_metadata(np.array([[[1, 2]]]), "bf16")',
)
SPARSE_NAN = Rule(
    "sparse-nan",
    "layoutalg",
    "pruning keeps the largest magnitudes, and NaN has none",
    failing='la.sparse.prune(np.array([[1, 2, np.nan, 4]]), "bf16")',
    passing='la.sparse.prune(np.array([[1, 2, 3.0, 4]]), "bf16")',
)
