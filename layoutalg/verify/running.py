"""Running a plan on a user's arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from layoutalg.diagnostics.arguments import integer, suggestion
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.bits import from_raw, raw_dtype, to_raw
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Operation, ReduceLoad, flags_of, run_time_values
from layoutalg.ir.plan import Plan
from layoutalg.sim.machine.history import untouched
from layoutalg.sim.machine.values import Array
from layoutalg.sim.plan.run import PagedRun
from layoutalg.tiles import GmemTile, Tile
from layoutalg.tiles.tile import is_whole, may_overlap
from layoutalg.verify.interface import parents_of
from layoutalg.verify.places import at_starts
from layoutalg.verify.probes import DEVICES, Places, Probes, cut, select

_COPIED_ELEMENTS = 1 << 27  # a larger input that is not written comes back as a read-only view of itself


def run_plan(
    plan: Plan,
    inputs: Mapping[str, ArrayLike],
    *,
    devices: int = DEVICES,
    schedule: int | None = None,
    hazards: bool = True,
) -> dict[str, Array]:
    """`simulate`, for a plan. `schedule` and `hazards` are `ProgramRun`'s."""
    parents, standalone = parents_of(plan), plan.program.standalone
    # A kernel shows only its global tiles, and a bare operation shows all.
    visible = {name: tile for name, tile in parents.items() if isinstance(tile, GmemTile) or not standalone}
    starts = checked_variables(plan.operations, inputs, visible)
    views = [_simulated(at_starts(tile, starts)) for op in plan.operations for tile in op.tiles.values()]
    places = Places(views)
    run = PagedRun(places.pages, plan.program, starts, devices=devices, schedule=schedule, hazards=hazards)
    probes = Probes(run, devices, places)

    # Put the inputs in.
    used: dict[str, set[Tile]] = {name: set() for name in parents}
    for view in views:
        used[name_of(view)].add(view)
    given = {name: raw_input(tile, inputs.get(name), devices) for name, tile in visible.items()}
    for name, tile in visible.items():
        if tile.memory != "registers" or name in probes.registers:
            for view in used[name]:
                parts = np.stack([cut(raw, view) for raw in given[name]])
                for device, part in enumerate(parts):
                    probes.write(view, part, device)
                if name in inputs and not (_gather(probes, view, devices) == parts).all():
                    raise BAD_ARGUMENT.error(f'elements of "{name}" that share a place were given different values')
    run.finish()

    # Take the results out. What no view covers stays as it was given.
    probes.registers |= {binding.name: binding.registers for binding in plan.program.outputs}
    written = {tile.name for op in plan.operations for tile in op.writes}
    arrays = {}
    for name, tile in visible.items():
        raw = given[name]
        if any(map(is_whole, used[name])):
            raw = _gather(probes, tile, devices)
        elif name in written or tile.size <= _COPIED_ELEMENTS:
            raw = raw.copy() if name in inputs else untouched(raw.size, raw.dtype).reshape(raw.shape)
            for view in used[name]:
                for whole, part in zip(raw, _gather(probes, view, devices), strict=True):
                    cut(whole, view)[...] = part
        arrays[name] = from_raw(raw if tile.memory == "multimem" else raw[0], tile.storage.element)
    return arrays


def _simulated(tile: Tile) -> Tile:
    """Only the views of a global tile are simulated, unless they may share places with its other elements."""
    return tile if isinstance(tile, GmemTile) and not (may_overlap(tile) or is_whole(tile)) else tile.parent


def checked_variables(ops: Sequence[Operation], inputs: Any, visible: Mapping[str, Tile]) -> dict[str, int]:
    """The run-time values among `inputs`, once it is seen that `inputs` has all that `ops` read and nothing else."""
    ranges = run_time_values(ops)
    _check_names(ops, inputs, visible, ranges)
    flags = {name: int(inputs[name]) for name in flags_of(ops) if isinstance(inputs[name], bool | np.bool_)}
    values = {name: integer(flags.get(name, inputs[name]), f"the start {name!r}") for name in ranges}
    for name, value in values.items():
        if value not in ranges[name]:
            raise BAD_ARGUMENT.error(f"{name}={value} breaks the promise that it is in {ranges[name]}")
    return values


def _check_names(
    ops: Sequence[Operation], inputs: Any, visible: Mapping[str, Tile], variables: Mapping[str, range]
) -> None:
    if not isinstance(inputs, Mapping):
        raise BAD_ARGUMENT.error(f"the inputs must be a dict of arrays by tile name, not {type(inputs).__name__}")
    accepted = [*(name for name, tile in visible.items() if tile.storage.value is None), *variables]
    for name in inputs.keys() - set(accepted):
        hint = suggestion(str(name), accepted) or "."
        raise BAD_ARGUMENT.error(f"there is no input {name!r}{hint} The inputs are {', '.join(accepted)}")
    written: set[str | None] = set()
    missing = [name for name in variables if name not in inputs]
    for op in ops:
        reduced = op.writes if isinstance(op, Copy | ReduceLoad) and op.reduce else ()  # may start from zeros
        unset = [name_of(tile) for tile in op.reads if tile.name not in written and tile not in reduced]
        missing += [name for name in unset if name in accepted and name not in inputs]
        written |= {tile.name for tile in op.writes}
    if missing:
        raise BAD_ARGUMENT.error(f'"{missing[0]}" is read, but the inputs have no value for it')


def raw_input(tile: Tile, array: ArrayLike | None, devices: int) -> Array:
    """The input's raw values, with a first axis of devices. Nothing is copied if it has the tile's type."""
    element, multimem = tile.storage.element, tile.memory == "multimem"
    raw = np.zeros((), raw_dtype(element)) if array is None else to_raw(array, element, f'"{tile.name}"')
    shape = (devices if multimem else 1, *tile.shape)
    is_scalar = not raw.ndim and (array is None or tile.storage.splat)
    if not (is_scalar or raw.shape == tile.shape or (multimem and raw.shape == shape)):
        raise BAD_ARGUMENT.error(f'"{tile.name}" has shape {tile.shape}, and its array has {raw.shape}')
    return np.broadcast_to(raw, shape)


def _gather(probes: Probes, tile: Tile, devices: int) -> Array:
    """The tile's raw values, with a first axis of devices."""
    copies = devices if tile.memory == "multimem" else 1
    raw = np.full((copies, *tile.shape), tile.storage.value or 0, raw_dtype(tile.storage.element))
    for index, values, _, device in probes.read(tile) if tile.storage.value is None else ():
        if tile.storage.splat:
            raw[...] = values.flat[0]
        else:
            raw[device].reshape(-1)[select(np.arange(tile.size).reshape(tile.shape), index)] = values
    return raw
