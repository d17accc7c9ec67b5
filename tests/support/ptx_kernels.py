"""Small kernels written in PTX."""

import numpy as np

import layoutalg as la

_HEAD = """.version 9.0
.target {target}
.address_size 64
{module}
.visible .entry test({params}) {{
  .reg .pred p<8>; .reg .b8 c<8>; .reg .b16 h<8>; .reg .b32 t, r<16>; .reg .b64 g<8>, w<8>;
  .shared .align 1024 .b8 smem[4096];
  mov.u32 t, %tid.x;
"""
_REGISTER = {1: "c", 2: "h", 4: "r", 8: "w"}


def kernel(body, count=1, target="sm_100a", module=""):
    """`t` is the thread, and `g0`, `g1`, ... point to the arguments."""
    params = ", ".join(f".param .u64 a{number}" for number in range(count))
    loads = "".join(f"  ld.param.u64 g{number}, [a{number}];\n" for number in range(count))
    return f"{_HEAD.format(target=target, params=params, module=module)}{loads}  {body}\n}}\n"


def elementwise(body, sizes, target="sm_100a", module=""):
    """Argument `i` is loaded into register `i` of its width. The first is instead stored, after `body`."""
    places = [f"mad.wide.u32 g{i}, t, {size}, g{i};" for i, size in enumerate(sizes)]
    loads = [
        f"ld.global.b{8 * size} {_REGISTER[size]}{i}, [g{i}];" for i, size in enumerate(sizes) if i
    ]
    store = f"st.global.b{8 * sizes[0]} [g0], {_REGISTER[sizes[0]]}0;"
    return kernel("\n  ".join((*places, *loads, body, store)), len(sizes), target, module)


def each(body, result, *operands, **options):
    """What `body` leaves in register 0 of each thread."""
    arrays = [np.zeros(len(operands[0]), result), *operands]
    ptx = elementwise(body, [array.itemsize for array in arrays])
    return la.sim.run_ptx(ptx, arrays, threads=len(operands[0]), **options)[0]


def per_thread(body, threads=32, **options):
    """What `body` leaves in `r0` of each thread of one block."""
    return each(body, np.int32, np.arange(threads, dtype=np.int32), **options).tolist()
