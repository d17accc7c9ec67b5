"""TMA through random tensor maps, with boxes that cross the tensor's edges, and each of its reductions."""

import functools
from itertools import product

import numpy as np

from hopper.launches import TARGET, Launch, noise
from hopper.scalars import bits_of, operand
from layoutalg.hardware import TensorMap
from layoutalg.hardware.tensor_map import bulk_reduction_type

THREADS, SHARED_BYTES = 512, 8192
_TYPES = ("u8", "f16", "bf16", "f32", "tf32", "u32", "f64", "u64")
_FLOATS = ("f16", "bf16", "f32", "tf32", "f64")
# Shared memory starts as `image`, and ends there too.
_KERNEL = """.version 8.0
.target {target}
.address_size 64
.visible .entry test({parameters}) {{
  .reg .pred p, q; .reg .b32 t, box, at, r<4>; .reg .b64 map, g, own;
  .shared .align 1024 .b8 smem[8192]; .shared .align 8 .b64 bar;
  mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.u32 box, smem; mad.lo.u32 at, t, 16, box;
  ld.param.u64 g, [tensor]; ld.param.u64 own, [image]; mad.wide.u32 own, t, 16, own;
  ld.global.v4.b32 {{r0, r1, r2, r3}}, [own]; st.shared.v4.b32 [at], {{r0, r1, r2, r3}};
  @p mbarrier.init.shared.b64 [bar], 1; fence.proxy.async; bar.sync 0;
  {body}
  bar.sync 0; ld.shared.v4.b32 {{r0, r1, r2, r3}}, [at]; st.global.v4.b32 [own], {{r0, r1, r2, r3}};
}}"""
_FINISH = "@p cp.async.bulk.commit_group; @p cp.async.bulk.wait_group 0;"


def _launch(body, tensor, image, tensor_map=None, is_load=False):
    arrays = {"image": image, "tensor": tensor} if is_load else {"tensor": tensor, "image": image}
    parameters = [f".param .u64 {name}" for name in arrays]
    if tensor_map:
        parameters.insert(0, ".param .align 64 .b8 given[128]")
        body = f"mov.b64 map, given; cvta.param.u64 map, map; {body}"
    ptx = _KERNEL.format(target=TARGET, parameters=", ".join(parameters), body=body)
    return Launch(ptx, list(arrays.values()), THREADS, 1, tensor_map, mapped=int(is_load))


def chooser(seed):
    """Picks one of its arguments at random."""
    stream = iter(noise(seed, 16, 200).tolist())
    return lambda *choices: choices[next(stream) % len(choices)]


def random_map(choose, is_load):
    dtype, rank, swizzle = choose(*_TYPES), choose(1, 2, 2, 3, 4, 5), choose(None, 32, 64, 128)
    size = bits_of(dtype) // 8
    box = [(swizzle or choose(16, 48, 96)) // size]
    box += [choose(*[(1, 3, 8, 12), (1, 2), (1, 2), (1,)][at]) for at in range(rank - 1)]
    ragged = choose(0, 0, 1, 3) if is_load else 0  # a store is clipped only by 16 bytes
    dims = [choose(2, 5, 12) * 16 // size - ragged, *(each + choose(0, 1, 4) for each in box[1:])]
    strides = [-(-dims[0] * size // 16) * 16 + choose(0, 16)]
    for extent in dims[1:]:
        strides.append(strides[-1] * extent + choose(0, 32))
    tensor_map = TensorMap(
        dtype,
        dims,
        strides[:-1],
        box,
        swizzle,
        steps=[1, *(choose(1, 1, 1, 2, 3) for _ in box[1:])],
        fill=choose("zero", "nan") if dtype in _FLOATS else "zero",
        flush_to_zero=dtype in ("f32", "tf32") and choose(False, True),
    )
    return tensor_map, strides[-1]


def _filled(dtype, place, size):
    """`size` bytes, which repeat the edge values and the random ones of `dtype`."""
    values = operand("f32" if dtype == "tf32" else dtype, place)
    return np.resize(np.roll(values, 500), size // values.itemsize)


def _box(seed, is_load):
    choose = chooser(f"box {seed} {is_load}")
    tensor_map, size = random_map(choose, is_load)
    before = (-1,) * is_load  # a store that starts before its tensor traps
    corner = [choose(0, 1, 1, *before) * 128 // bits_of(tensor_map.dtype)]
    corner += [choose(0, 0, 1, extent - 1, *before) for extent in tensor_map.dims[1:]]
    place = f"[map, {{{', '.join(map(str, corner))}}}]"
    shared, opcode = f"[box+{choose(0, 0, 128, 384)}]", f"cp.async.bulk.tensor.{len(corner)}d"
    body = f"@p {opcode}.global.shared::cta.bulk_group {place}, {shared}; {_FINISH}"
    if is_load:
        body = f"""@p mbarrier.arrive.expect_tx.shared.b64 _, [bar], {tensor_map.transaction_bytes};
          @p {opcode}.shared::cluster.global.mbarrier::complete_tx::bytes {shared}, {place}, [bar];
          spin: mbarrier.try_wait.parity.shared.b64 q, [bar], 0; @!q bra spin;"""
    tensor, image = _filled(tensor_map.dtype, 0, size), _filled(tensor_map.dtype, 1, SHARED_BYTES)
    return _launch(body, tensor, image, tensor_map, is_load)


def _whole_map(dtype, **options):
    """One box that fills shared memory."""
    shape = (1024 // bits_of(dtype), SHARED_BYTES // 128)
    return TensorMap(dtype, shape, (128,), shape, **options)


def _rounding_load(dtype, flush):
    body = f"""@p mbarrier.arrive.expect_tx.shared.b64 _, [bar], {SHARED_BYTES};
      @p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [box], [map, {{0, 0}}], [bar];
      spin: mbarrier.try_wait.parity.shared.b64 q, [bar], 0; @!q bra spin;"""
    tensor, image = (_filled(dtype, place, SHARED_BYTES) for place in range(2))
    tensor[1024:] = tensor[1024:] & 0xFFFFE000 | 0x1000  # halfway between two of tf32
    return _launch(body, tensor, image, _whole_map(dtype, flush_to_zero=flush), is_load=True)


def _reduction(reduce, dtype, with_map, flush=False):
    tensor, image = (_filled(dtype, place, SHARED_BYTES) for place in range(2))
    if with_map:
        body = f"""@p cp.reduce.async.bulk.tensor.2d.global.shared::cta.{reduce}.bulk_group
          [map, {{0, 0}}], [box]; {_FINISH}"""
        return _launch(body, tensor, image, _whole_map(dtype, flush_to_zero=flush))
    spelled = bulk_reduction_type(reduce, dtype, with_map)
    if reduce == "add" and bits_of(dtype) == 16:
        spelled = f"noftz.{spelled}"
    body = f"""@p cp.reduce.async.bulk.global.shared::cta.bulk_group.{reduce}.{spelled}
      [g], [box], {SHARED_BYTES}; {_FINISH}"""
    return _launch(body, tensor, image)._replace(any_nan=dtype if dtype == "f64" else "")


def _reductions():
    types = ("f16", "bf16", "f32", "f64", "u32", "s32", "u64")
    for reduce, dtype, with_map in product(("add", "min", "max", "xor"), types, (False, True)):
        if bulk_reduction_type(reduce, dtype, with_map):
            name = f"cp.reduce.async.bulk{'.tensor' * with_map}.{reduce}.{dtype}"
            yield name, functools.partial(_reduction, reduce, dtype, with_map)
    flushing = functools.partial(_reduction, "add", "f32", True, flush=True)
    yield "cp.reduce.async.bulk.tensor.add.f32, flushing", flushing


GROUPS = {
    "TMA loads": {f"TMA load {seed}": functools.partial(_box, seed, True) for seed in range(120)}
    | {
        f"TMA load of {dtype}{', flushing' * flush}": functools.partial(
            _rounding_load, dtype, flush
        )
        for dtype, flush in product(("f32", "tf32"), (False, True))
    },
    "TMA stores": {f"TMA store {seed}": functools.partial(_box, seed, False) for seed in range(80)},
    "TMA reductions": dict(_reductions()),
}
