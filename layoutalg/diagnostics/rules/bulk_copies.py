"""What the simulator finds wrong with a kernel's use of TMA."""

from layoutalg.diagnostics.problems import Rule

_PREFETCH = '''ptx = """.target sm_100a
.entry example(.param .align 64 .b8 map[128]) {{
  .reg .b64 m; mov.b64 m, map; cvta.param.u64 m, m;
  cp.async.bulk.prefetch.tensor.{};
}}"""
tensor_map = la.hardware.TensorMap("f32", dims=(8, 4), strides=(32,), box=(8, 2))
la.sim.run_ptx(ptx, [la.sim.TensorMapArgument(tensor_map, np.zeros((4, 8), np.float32))])'''

ILLEGAL_TENSOR_MAP = Rule(
    "illegal-tensor-map",
    "hardware",
    "a tensor map must keep within the driver's limits, and suit the instruction that uses it",
    failing=_PREFETCH.format("1d.L2.global [m, {0}]"),
    passing=_PREFETCH.format("2d.L2.global [m, {0, 0}]"),
)
