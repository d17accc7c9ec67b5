"""The source of a user's module with one kernel, which has a hazard unless it commits its writes."""

KERNEL = """
import jax, jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

def doubled(commits, waits=True):
    x = jnp.ones((128, 8), jnp.float32)

    @plgpu.kernel(out_type=x, scratch_types=[plgpu.SMEM(x.shape, x.dtype)])
    def double(x_ref, out_ref, smem):
        smem[...] = 2 * x_ref[...]
        if commits:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out_ref)
        if waits:
            plgpu.wait_smem_to_gmem(0)

    return int(double(x).sum())
"""
