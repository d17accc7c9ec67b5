"""What JAX's `async_copy` accepts is accepted, in no more instructions, but for the rule that docs/tma.md names."""

from collections import Counter

from benchmarks import jax_tma
from effort import effort


def test_what_jax_accepts_is_accepted_in_no_more_instructions():
    with jax_tma.tracer() as trace:
        sample = jax_tma.configurations(effort(60, jax_tma.CONFIGURATIONS))
        tally = Counter(jax_tma.outcome(config, trace(config)) for config in sample)
    excused = {"only JAX accepts: tma-alignment"}
    assert tally.keys() - excused == {"both accept", "both refuse", "only layoutalg accepts"}
