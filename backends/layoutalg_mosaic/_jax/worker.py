"""Compiles a StableHLO module for a GPU that is not there, and prints the PTX of its Mosaic kernels.

This is a script, run in a process of its own. The compiler binds itself to the first architecture that a process asks
for, takes its settings from the environment and can abort, and none of that may happen to the user's process. It loads
only jaxlib, which takes a tenth of a second.
"""

import sys
from pathlib import Path

from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import sdy, stablehlo

# XLA wants a whole description, but only the compute capability reaches a Mosaic kernel. The rest is a B200's.
DEVICE = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048  core_count: 148  fpus_per_core: 128
  shared_memory_per_block: 49152  shared_memory_per_core: 233472  shared_memory_per_block_optin: 232448
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 8000000000000  l2_cache_size: 132644864  clock_rate_ghz: 1.9  device_memory_size: 190000000000
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability { major: %s minor: %s feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"  device_description_str: "NVIDIA B200"
"""


def main(plugin: str, major: str, minor: str, path: str) -> None:
    api = xla_client.load_pjrt_plugin_dynamically("cuda", plugin)
    topology = xla_client.make_c_api_device_topology(api, "", target_config=DEVICE % (major, minor), topology="1x1x1")
    device = topology._make_compile_only_devices()[0]

    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    stablehlo.register_dialect(context)
    sdy.register_dialect(context)
    module = ir.Module.parse(Path(path).read_bytes(), context)
    device.client.compile(module, xla_client.DeviceList((device,)), xla_client.CompileOptions())


if __name__ == "__main__":
    main(*sys.argv[1:])
