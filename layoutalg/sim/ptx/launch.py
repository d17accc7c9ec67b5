"""`run_ptx`: a kernel's arguments, and its clusters one after another."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ml_dtypes

from layoutalg.diagnostics.arguments import flag, integer
from layoutalg.diagnostics.rules.hazards import PTX_SYNTAX
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.sim.machine.scheduler import Scheduler
from layoutalg.sim.machine.state import Machine, Options
from layoutalg.sim.machine.values import Array
from layoutalg.sim.ptx.geometry import Geometry
from layoutalg.sim.ptx.instructions import PtxFrontEnd, decode
from layoutalg.sim.ptx.spaces import AddressMap, Spaces, filled
from layoutalg.sim.ptx.state import Run
from layoutalg.sim.ptx.syntax import Entry, Variable, parse

MAX_STEPS = 500_000


class Multimem:
    """An argument of `run_ptx`: a multimem address, as each device's buffer. It comes back with an axis of devices."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self.buffers = [np.asarray(buffer) for buffer in buffers] if isinstance(buffers, Iterable) else []
        if len({(buffer.shape, buffer.dtype) for buffer in self.buffers}) != 1:
            raise BAD_ARGUMENT.error("a Multimem takes one or more arrays of one shape and dtype")


def run_ptx(
    ptx: str,
    arrays: Sequence[Any],
    threads: int | Sequence[int] = 128,
    *,
    grid: int | Sequence[int] | None = None,
    cluster: int | Sequence[int] | None = None,
    kernel: str | None = None,
    shared_bytes: int | None = None,
    strict: bool = False,
    schedule: int | None = None,
    max_steps: int = MAX_STEPS,
) -> list[NDArray[Any] | Any]:
    """Runs a kernel, and returns `arrays` as it left them. Those given are not changed. A hazard raises `LayoutError`.

    An array is a pointer to its own copy, in C order; a number is passed by value. `grid` counts blocks, and defaults
    to one cluster. `kernel` chooses among several entries. `shared_bytes` bounds dynamic shared memory. `strict` also
    reports where JAX's code departs from the manual. `schedule` seeds a random order of warps, with asynchronous work
    as late as it may be. `max_steps` limits the instructions of each cluster.

    >>> ptx = '''.target sm_100a
    ... .entry count(.param .u64 out) {
    ...   .reg .b32 t; .reg .b64 p;
    ...   ld.param.u64 p, [out]; mov.u32 t, %tid.x; mad.wide.u32 p, t, 4, p; st.global.b32 [p], t;
    ... }'''
    >>> run_ptx(ptx, [np.zeros(4, np.int32)], threads=4)
    [array([0, 1, 2, 3], dtype=int32)]
    """
    entry = _entry(ptx, kernel)
    instructions = [decode(statement) for statement in entry.statements]
    geometry = Geometry.of(entry, threads, grid, cluster)
    address_map = AddressMap(entry, None if shared_bytes is None else integer(shared_bytes, "shared_bytes", 0))
    results = _bind(entry, arrays, address_map)
    chance = None if schedule is None else random.Random(integer(schedule, "schedule"))
    options = Options(entry.target, flag(strict, "strict"), hazards=True, late=chance is not None)
    limit, now = integer(max_steps, "max_steps", 1), 0
    for number, specials in enumerate(geometry.clusters(address_map.dynamic_bytes)):
        base = number * geometry.ctas * geometry.cta_threads
        machine = Machine(options, geometry.ctas, geometry.cta_threads, lambda at: str(entry.statements[at]), base, now)
        run = Run(Spaces(machine, address_map), specials)
        with np.errstate(all="ignore"):
            front = PtxFrontEnd(instructions, run)
            Scheduler(machine, front, range(len(instructions)), chance, limit).run(geometry.threads())
            run.cluster.finish()
        now = machine.clocks.now
    return [np.stack(result) if isinstance(result, list) else result for result in results]


def _entry(ptx: str, name: str | None) -> Entry:
    if not isinstance(ptx, str):
        raise BAD_ARGUMENT.error(f"ptx must be text, such as the .ptx of a compiled kernel, not {type(ptx).__name__}")
    entries = parse(ptx)
    if not entries:
        raise PTX_SYNTAX.error("the text has no .entry, so there is no kernel to run")
    chosen = [entry for entry in entries if name in (None, entry.name)]
    if len(chosen) != 1:
        raise BAD_ARGUMENT.error(f"kernel= must name one of {[entry.name for entry in entries]}, not {name!r}")
    return chosen[0]


def _bind(entry: Entry, arguments: Sequence[Any], address_map: AddressMap) -> list[Any]:
    """Fills in the parameters. Returns a live view of each array, or for a Multimem a list of them."""
    if not isinstance(arguments, list | tuple) or len(arguments) != len(entry.params):
        given = len(arguments) if isinstance(arguments, list | tuple) else type(arguments).__name__
        raise BAD_ARGUMENT.error(f"{entry.name} takes a list of {len(entry.params)} arguments, not {given}")
    results: list[Any] = []
    for number, (param, argument) in enumerate(zip(entry.params, arguments, strict=True)):
        name, multimem = f"argument {number}", isinstance(argument, Multimem)
        if isinstance(argument, int | float | np.generic):
            data = _by_value(argument, param, name)
            results.append(argument)
        else:
            arrays = [_array(buffer, name) for buffer in (argument.buffers if multimem else [argument])]
            memories = [filled(name, array.reshape(-1).view(np.uint8)) for array in arrays]
            data = address_map.add(memories, multimem).to_bytes(8, "little")
            views = [memory.data[: memory.size].view(arrays[0].dtype).reshape(arrays[0].shape) for memory in memories]
            results.append(views if multimem else views[0])
        if len(data) != param.size:
            raise BAD_ARGUMENT.error(f"{name} has {len(data)} bytes, and the parameter {param.name} has {param.size}")
        address_map.params.data[address_map.addresses[param] :][: len(data)] = np.frombuffer(data, np.uint8)
    return results


def _by_value(value: int | float | np.generic, param: Variable, name: str) -> bytes:
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, float) or param.dtype in ("f32", "f64"):
        return np.array(value, np.float64 if param.size == 8 else np.float32).tobytes()
    modulus = 1 << 8 * param.size
    if not -modulus // 2 <= value < modulus:  # as a signed or an unsigned number
        raise BAD_ARGUMENT.error(f"{name}, {value}, does not fit in the {param.size} bytes of {param.name}")
    return (value % modulus).to_bytes(param.size, "little")


def _array(given: Any, name: str) -> Array:
    if not hasattr(given, "dtype") or not hasattr(given, "shape") or np.asarray(given).dtype.kind in "OUSmM":
        kind = type(given).__name__
        raise BAD_ARGUMENT.error(f"{name} must be an array of numbers, a number or a Multimem, not {kind}")
    array: Array = np.asarray(given, order="C")
    if array.dtype.type.__module__ == "ml_dtypes":
        info = ml_dtypes.iinfo if "int" in array.dtype.name else ml_dtypes.finfo
        if info(array.dtype).bits < 8:
            message = f"{name} holds {array.dtype}, which NumPy does not pack; pass GmemTile.pack's bytes"
            raise BAD_ARGUMENT.error(message)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
