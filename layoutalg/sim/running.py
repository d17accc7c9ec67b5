"""Running a plan on a user's arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from layoutalg.diagnostics.arguments import integer, suggestion
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.bits import from_raw, raw_dtype, to_raw
from layoutalg.ir.naming import name_of
from layoutalg.ir.plan import Plan
from layoutalg.sim.interface import variables_of, wholes_of
from layoutalg.sim.probes import DEVICES, Array, Probes, select
from layoutalg.sim.programs import ProgramRun
from layoutalg.tiles import DynamicSlice, GmemTile, Tile


def run_plan(
    plan: Plan,
    inputs: Mapping[str, ArrayLike],
    *,
    devices: int = DEVICES,
    schedule: int | None = None,
    hazards: bool = True,
) -> dict[str, Array]:
    """`simulate`, for a plan. `schedule` and `hazards` are `ProgramRun`'s."""
    wholes, variables, standalone = wholes_of(plan), variables_of(plan), plan.program.standalone
    visible = {name: tile for name, tile in wholes.items() if isinstance(tile, GmemTile) or not standalone}
    _check_names(plan, inputs, visible, variables)
    starts = {name: integer(inputs[name], f"the start {name!r}") for name in variables}
    for name, start in starts.items():
        if start not in variables[name].starts:
            raise BAD_ARGUMENT.error(f"{name}={start} breaks the promise that it is in {variables[name].starts}")
    run = ProgramRun(plan.program, starts, devices=devices, schedule=schedule, hazards=hazards)
    probes = Probes(run, devices)
    for name, tile in visible.items():
        if tile.memory != "registers" or name in probes.registers:
            for device, raw in _given(tile, inputs.get(name), devices):
                probes.write(tile, raw, device)
                if name in inputs and not (_gather(probes, tile, devices)[device or 0] == raw).all():
                    raise BAD_ARGUMENT.error(f'elements of "{name}" that share a place were given different values')
    run.finish()
    probes.registers |= {binding.name: binding.registers for binding in plan.program.outputs}
    arrays = {name: from_raw(_gather(probes, tile, devices), tile.storage.element) for name, tile in visible.items()}
    return {name: array if visible[name].memory == "multimem" else array[0] for name, array in arrays.items()}


def _check_names(plan: Plan, inputs: Any, visible: dict[str, Tile], variables: dict[str, DynamicSlice]) -> None:
    if not isinstance(inputs, Mapping):
        raise BAD_ARGUMENT.error(f"the inputs must be a dict of arrays by tile name, not {type(inputs).__name__}")
    accepted = [*(name for name, tile in visible.items() if tile.storage.value is None), *variables]
    for name in inputs.keys() - set(accepted):
        hint = suggestion(str(name), accepted) or "."
        raise BAD_ARGUMENT.error(f"there is no input {name!r}{hint} The inputs are {', '.join(accepted)}")
    written: set[str | None] = set()
    missing = [name for name in variables if name not in inputs]
    for op in plan.operations:
        reduced = op.writes if getattr(op, "reduce", None) else ()  # a reduction may start from zeros
        missing += [
            name_of(t)
            for t in op.reads
            if t.name in accepted and t.name not in written and t.name not in inputs and t not in reduced
        ]
        written |= {tile.name for tile in op.writes}
    if missing:
        raise BAD_ARGUMENT.error(f'"{missing[0]}" is read, but the inputs have no value for it')


def _given(tile: Tile, array: ArrayLike | None, devices: int) -> Iterator[tuple[int | None, Array]]:
    element = tile.storage.element
    raw = np.zeros(tile.shape, raw_dtype(element)) if array is None else to_raw(array, element, f'"{tile.name}"')
    if tile.storage.splat and not raw.ndim:
        raw = np.broadcast_to(raw, tile.shape)
    if tile.memory == "multimem" and raw.shape == (devices, *tile.shape):
        yield from enumerate(raw)
    elif raw.shape == tile.shape:
        yield None, raw
    else:
        raise BAD_ARGUMENT.error(f'"{tile.name}" has shape {tile.shape}, and its array has {raw.shape}')


def _gather(probes: Probes, tile: Tile, devices: int) -> Array:
    """The tile's raw values, with a first axis of devices."""
    raw = np.full(
        (devices if tile.memory == "multimem" else 1, *tile.shape),
        tile.storage.value or 0,
        raw_dtype(tile.storage.element),
    )
    for index, values, _, device in probes.read(tile) if tile.storage.value is None else ():
        if tile.storage.splat:
            raw[...] = values.flat[0]
        else:
            raw[device].reshape(-1)[select(np.arange(tile.size).reshape(tile.shape), index)] = values
    return raw
