"""Running a plan on tagged elements, to see that each one arrives."""

from __future__ import annotations

from collections import Counter
from math import prod

import numpy as np

from layoutalg.hardware.bits import from_raw, numpy_dtype, raw_dtype, to_raw
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Operation
from layoutalg.ir.plan import Plan
from layoutalg.sim import reference
from layoutalg.sim.interface import Mismatch, check_interface, variables_of, wholes_of
from layoutalg.sim.probes import DEVICES, Array, Probes, select
from layoutalg.sim.programs import ProgramRun
from layoutalg.tiles import GmemTile, Tile
from layoutalg.tiles.tile import may_overlap, pinned

_SMALL = 1 << 18  # elements: a global tile up to this size is watched whole, and a larger one where it is used
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def verify(plan: Plan) -> None:
    """Raises `Mismatch`, or a hazard's `LayoutError`, unless the plan is right.

    Every element gets its own tag, over several runs if its type is too narrow to hold one. After each operation,
    its results and the rest of the tiles that it wrote must be as the reference says, in every copy. Operations
    that compute run on small integers, for which they are exact.
    """
    check_interface(plan)
    variables = variables_of(plan)
    last = {name: moving.max_start for name, moving in variables.items()}
    second = {name: moving.starts[:2][-1] for name, moving in variables.items()}
    for starts in {tuple(found.items()): found for found in (dict.fromkeys(variables, 0), second, last)}.values():
        trial = _Trial(plan, starts)
        for number in range(trial.runs):
            trial.run(number)


def _at(array: Array, tile: Tile) -> Array:
    """The view `tile` of an array of its parent's shape."""
    return array[tuple(slice(*ends) for ends in tile.box)].transpose([span.axis for span in tile.spans])


class _Trial:
    """The plan beside the reference, at one choice of run-time starts."""

    def __init__(self, plan: Plan, starts: dict[str, int]) -> None:
        self.plan, self.starts = plan, starts
        self.ops = (
            [op.map_tiles(lambda tile: pinned(tile, starts)) for op in plan.operations] if starts else plan.operations
        )
        self.computing = any(map(reference.is_arithmetic, self.ops))
        self.wholes = wholes_of(plan)
        self.watched: dict[str, dict[Tile, int]] = {name: {} for name in self.wholes}  # with each view's first tag
        tags: Counter[str] = Counter()
        for tile in (tile for op in self.ops for tile in op.tiles.values()):
            name = name_of(tile)
            view = tile if isinstance(tile, GmemTile) and prod(tile.storage.shape) > _SMALL else self.wholes[name]
            if view not in self.watched[name]:
                self.watched[name][view] = tags[tile.dtype]
                tags[tile.dtype] += view.size if self._is_filled(view) or self.computing else 0
        widths = {tile.dtype: tile.storage.element.bits for tile in self.wholes.values()}
        self.runs = max(-(-max(count - 1, 1).bit_length() // widths[dtype]) for dtype, count in tags.items())

    def _is_filled(self, tile: Tile) -> bool:
        """Whether the tile has a value before the plan starts."""
        if isinstance(tile, GmemTile) or tile.storage.value is not None:
            return True
        program = self.plan.program
        return not program.standalone and (
            tile.memory != "registers" or any(b.name == tile.name for b in program.inputs)
        )

    def _tags(self, view: Tile, first: int) -> Array:
        element = view.storage.element
        if view.storage.value is not None:
            return np.full(view.shape, view.storage.value, raw_dtype(element))
        width = min(self.runs * element.bits, 64)
        numbers = np.arange(first + 1, first + 1 + view.size, dtype=np.uint64)
        for _ in range(2):  # each step is one-to-one, and together they make every byte depend on every bit
            numbers = numbers * _SCRAMBLE & np.uint64((1 << width) - 1)
            numbers ^= numbers >> np.uint64(width // 2)
        tags = (numbers >> np.uint64(self.number * element.bits % 64)) & np.uint64((1 << element.bits) - 1)
        return tags.astype(raw_dtype(element)).reshape(view.shape)

    def run(self, number: int) -> None:
        self.number, self.random = number, np.random.default_rng(number)
        run = ProgramRun(self.plan.program, self.starts, devices=DEVICES)
        self.probes = Probes(run, DEVICES)
        self.expected = {
            name: np.zeros(tile.shape, raw_dtype(tile.storage.element)) for name, tile in self.wholes.items()
        }
        self.known = {name: np.zeros(tile.shape, bool) for name, tile in self.wholes.items()}
        for views in self.watched.values():
            for view, first in views.items():
                if self._is_filled(view):
                    self._set(view, self._tags(view, first))
        linear = [name for name, tile in self.wholes.items() if hasattr(tile, "nbytes") and self._is_filled(tile)]
        before = self._defined_bytes(linear)
        for op, step in zip(self.ops, self.plan.steps, strict=True):
            saved = self._load_numbers(op) if reference.is_arithmetic(op) else []
            outcome = self._outcome(op)
            run.execute(step.stop)
            self.probes.registers |= {binding.name: binding.registers for binding in step.outputs}
            for role, raw in outcome.items():
                self._expect(getattr(op, role), raw)
            for tile in op.writes:
                self._compare(tile if isinstance(tile, GmemTile) else self.wholes[name_of(tile)])
            if reference.is_arithmetic(op):
                self._load_tags(op, saved)
        run.finish()
        for name, views in self.watched.items():
            if self.wholes[name].memory != "registers" and self._is_filled(self.wholes[name]):
                for view in views:
                    self._compare(view)
        if (after := self._defined_bytes(linear)) != before:
            raise Mismatch(f'it writes outside the elements of "{next(n for n in after if after[n] != before[n])}"')

    def _defined_bytes(self, names: list[str]) -> dict[str, int]:
        return {name: int(np.count_nonzero(self.probes.run.memory(name)[1])) for name in names}

    def _expect(self, tile: Tile, raw: Array) -> None:
        _at(self.expected[name_of(tile)], tile)[...] = raw
        _at(self.known[name_of(tile)], tile)[...] = True

    def _set(self, tile: Tile, raw: Array) -> None:
        """Puts values in, and expects what a tile whose elements share places can keep of them."""
        if tile.storage.splat:
            tile, raw = (
                tile.parent,
                np.full(tile.storage.shape, raw.flat[0] if tile.storage.value is None else tile.storage.value),
            )
            raw = raw.astype(raw_dtype(tile.storage.element))
        if tile.storage.value is None:
            self.probes.write(tile, raw)
        self._expect(tile, raw)
        if tile.memory != "registers":
            for view in self.watched[name_of(tile)] if may_overlap(tile) else ():
                for index, values, defined, _ in self.probes.read(view):
                    np.copyto(_at(self.expected[name_of(tile)], view)[index], values, where=defined)

    def _load_numbers(self, op: Operation) -> list[tuple[Tile, Array]]:
        """Swaps the operands' tags for numbers, once they are seen to have arrived, and returns the tags."""
        operands = {role: tile for role, tile in op.tiles.items() if any(tile is read for read in op.reads)}
        saved = [(tile, _at(self.expected[name_of(tile)], tile).copy()) for tile in operands.values()]
        for tile in operands.values():
            self._compare(tile)
        for role, tile in operands.items():
            numbers = reference.numbers_for(op, role, self.random).astype(numpy_dtype(tile.storage.element))
            self._set(tile, to_raw(numbers, tile.storage.element))
        return saved

    def _load_tags(self, op: Operation, saved: list[tuple[Tile, Array]]) -> None:
        for tile, raw in saved:
            self._set(tile, raw)
        for tile in op.writes:
            # A fragment's registers may also be another fragment's, so it keeps its numbers.
            if tile.memory != "registers":
                self._set(tile, self._tags(tile, next(iter(self.watched[name_of(tile)].values()))))

    def _outcome(self, op: Operation) -> dict[str, Array]:
        raw = {role: _at(self.expected[name_of(tile)], tile).copy() for role, tile in op.tiles.items()}
        if not reference.is_arithmetic(op):
            return reference.results(op, raw)
        elements = {role: tile.storage.element for role, tile in op.tiles.items()}
        with np.errstate(invalid="ignore"):
            results = reference.results(op, {role: from_raw(raw[role], elements[role]) for role in raw})
        return {
            role: to_raw(array.astype(numpy_dtype(elements[role])), elements[role]) for role, array in results.items()
        }

    def _compare(self, tile: Tile) -> None:
        name, element = name_of(tile), tile.storage.element
        if tile.storage.value is not None:
            return
        expected, known = _at(self.expected[name], tile), _at(self.known[name], tile)
        for index, values, defined, _ in self.probes.read(tile):
            wanted = select(expected, index)
            wrong = (values != wanted) | ~defined
            if wrong.any():
                wrong &= select(known, index)
                if element.category == "float" and self.computing:  # a sum may end at either zero
                    wrong &= ~(defined & ((values | wanted) == 1 << element.bits - 1) & ((values & wanted) == 0))
            if wrong.any():
                number = select(np.arange(tile.size).reshape(tile.shape), index)[wrong][0]
                place = tuple(int(at) for at in np.unravel_index(number, tile.shape))
                found = f"{int(values[wrong][0]):#x}" if defined[wrong][0] else "undefined bits"
                raise Mismatch(f'element {place} of "{name}" holds {found}, and should hold {int(wanted[wrong][0]):#x}')
