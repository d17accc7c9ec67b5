"""Running a plan on tagged elements, to see that each one arrives."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from layoutalg.hardware.bits import from_raw, numpy_dtype, raw_dtype, to_raw
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Operation
from layoutalg.ir.plan import Plan
from layoutalg.sim.machine.pages import distinct
from layoutalg.sim.plan.run import PagedRun
from layoutalg.tiles import GmemTile, SmemTile, Tile
from layoutalg.tiles.tile import is_whole, may_overlap, pinned
from layoutalg.verify import reference
from layoutalg.verify.interface import Mismatch, check_interface, wholes_of
from layoutalg.verify.probes import DEVICES, Array, Places, Probes, cut, select
from layoutalg.verify.starts import Starts, starts_to_try
from layoutalg.verify.tags import Tags


def verify(plan: Plan) -> None:
    """Raises `Mismatch`, or a hazard's `LayoutError`, unless the plan is right at every run-time start.

    Every element gets its own tag, over several runs if its type is too narrow to hold one. Before an operation, the
    elements that it replaces are made undefined, so a result that depends on them shows. After it, its results and
    the rest of the tiles that it wrote must be as the reference says, in every copy. Operations that compute run on
    numbers for which they are exact.
    """
    check_interface(plan)
    for starts in starts_to_try(plan):
        trial = _Trial(plan, starts)
        try:
            for number in range(trial.runs):
                trial.run(number)
        except Mismatch as error:
            where = " and ".join(f"{name} is {start}" for name, start in starts.items())
            raise Mismatch(f"where {where}, {error}" if starts else str(error)) from None


class _Record:
    """What one buffer should hold, and which of that is known, for the `views` that are watched."""

    def __init__(self, views: list[Tile], places: Places) -> None:
        self.views, self._places = views, places
        self._addresses: Array | None = None  # elements go by address where there is no array of the whole tile
        self._slots: dict[Tile, Array] = {}
        if len(views) > 1 or not is_whole(views[0]):
            self._addresses = distinct(places.of(view) for view in views)
        shape = views[0].storage.shape if self._addresses is None else self._addresses.shape
        self._values, self._known = np.zeros(shape, raw_dtype(views[0].storage.element)), np.zeros(shape, bool)

    def _slots_of(self, view: Tile) -> Array:
        assert self._addresses is not None
        if view not in self._slots:
            self._slots[view] = np.searchsorted(self._addresses, self._places.of(view)[0])
        return self._slots[view]

    def forget(self) -> None:
        self._known[...] = False

    def get(self, view: Tile) -> tuple[Array, Array]:
        if self._addresses is None:
            return cut(self._values, view), cut(self._known, view)
        return self._values[self._slots_of(view)], self._known[self._slots_of(view)]

    def put(self, view: Tile, raw: Array) -> None:
        if self._addresses is None:
            cut(self._values, view)[...], cut(self._known, view)[...] = raw, True
        else:
            self._values[self._slots_of(view)], self._known[self._slots_of(view)] = raw, True


class _Trial:
    """The plan beside the reference, at one choice of run-time starts."""

    def __init__(self, plan: Plan, starts: Starts) -> None:
        self.plan, self.starts = plan, starts
        self.ops = (
            [op.map_tiles(lambda tile: pinned(tile, starts)) for op in plan.operations] if starts else plan.operations
        )
        computing = [op for op in self.ops if reference.is_arithmetic(op)]
        self.computing = bool(computing)
        self.wholes = wholes_of(plan)
        self.places = Places(tile for op in self.ops for tile in op.tiles.values())
        watched: dict[str, dict[Tile, None]] = {name: {} for name in self.wholes}
        for tile in (tile for op in self.ops for tile in op.tiles.values()):
            watched[name_of(tile)][self._watched(tile)] = None
        self.records = {name: _Record(list(views), self.places) for name, views in watched.items()}
        self.filled = [view for views in watched.values() for view in views if self._is_filled(view)]
        retagged = [tile for op in computing for tile in op.writes if tile.memory != "registers"]
        self.tags = Tags(plan, [*self.filled, *retagged])
        self.runs = max([self.tags.runs, *map(reference.runs_for, computing)])

    def _watched(self, tile: Tile) -> Tile:
        """A tile on the chip is watched whole. A global one, which may be huge, is watched where it is used."""
        return tile if isinstance(tile, GmemTile) else self.wholes[name_of(tile)]

    def _is_filled(self, tile: Tile) -> bool:
        """Whether the tile has a value before the plan starts."""
        if isinstance(tile, GmemTile) or tile.storage.value is not None:
            return True
        program = self.plan.program
        return not program.standalone and (
            tile.memory != "registers" or any(b.name == tile.name for b in program.inputs)
        )

    def run(self, number: int) -> None:
        self.number, self.random = number, np.random.default_rng(number)
        run = PagedRun(self.places.pages, self.plan.program, self.starts, devices=DEVICES)
        self.probes = Probes(run, DEVICES, self.places)
        for record in self.records.values():
            record.forget()
        for view in self.filled:
            self._set(view, self.tags.of(view, number))
        linear = [name for name, tile in self.wholes.items() if hasattr(tile, "nbytes") and self._is_filled(tile)]
        before = self._defined_bytes(linear)
        for op, step in zip(self.ops, self.plan.steps, strict=True):
            saved = self._load_numbers(op) if reference.is_arithmetic(op) else []
            outcome = self._outcome(op)
            with ExitStack() as guards:
                for tile in op.writes:
                    if tile.memory != "registers" and self.probes.has_address(tile):
                        if all(read.name != tile.name for read in op.reads):
                            self.probes.undefine(tile)
                        guards.enter_context(self._guarded(tile))
                run.execute(step.stop)
            self.probes.registers |= {binding.name: binding.registers for binding in step.outputs}
            for role, raw in outcome.items():
                self._expect(getattr(op, role), raw)
            for tile in op.writes:
                self._compare(self._watched(tile))
            if reference.is_arithmetic(op):
                self._load_tags(op, saved)
        run.finish()
        for view in self.filled:
            if view.memory != "registers":
                self._compare(view)
        if (after := self._defined_bytes(linear)) != before:
            raise Mismatch(f'it writes outside the elements of "{next(n for n in after if after[n] != before[n])}"')

    @contextmanager
    def _guarded(self, tile: Tile) -> Iterator[None]:
        """Sees that writing a view leaves the bits around it alone, even those that hold nothing at this start."""
        if is_whole(tile):
            yield
            return
        around = ~self.probes.mask(tile)
        if not isinstance(tile, GmemTile | SmemTile):  # the gaps of a TMEM tile are its writer's to spoil
            around &= self.probes.mask(tile.parent)
        at = np.flatnonzero(around)
        around = around[at]
        noise = np.random.default_rng(self.number - self.tags.is_flipped(self.number)).integers(0, 256, len(at), "u1")
        noise = ~noise if self.tags.is_flipped(self.number) else noise
        states = []
        for _, _, data, defined in self.probes.memories(tile):
            blank = around & ~defined[at]
            data[at] = old = data[at] & ~blank | noise & blank
            defined[at] |= blank
            states.append((data, defined, old, blank))
        yield
        for data, defined, old, blank in states:
            if (((data[at] ^ old) | ~defined[at]) & around).any():
                raise Mismatch(f'it writes outside the elements of "{tile.name}" that it is asked to write')
            defined[at] &= ~blank

    def _defined_bytes(self, names: list[str]) -> dict[str, int]:
        return {
            name: sum(int(np.count_nonzero(defined)) for *_, defined in self.probes.memories(self.wholes[name]))
            for name in names
        }

    def _expected(self, tile: Tile) -> Array:
        return self.records[name_of(tile)].get(tile)[0].copy()

    def _expect(self, tile: Tile, raw: Array) -> None:
        self.records[name_of(tile)].put(tile, raw)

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
        if tile.memory != "registers" and may_overlap(tile):
            record = self.records[name_of(tile)]
            for view in record.views:
                expected, known = record.get(view)
                for index, values, defined, _ in self.probes.read(view):
                    np.copyto(expected[index], values, where=defined)
                if known.all():
                    record.put(view, expected)

    def _load_numbers(self, op: Operation) -> list[tuple[Tile, Array]]:
        """Swaps the operands' tags for numbers, once they are seen to have arrived, and returns the tags."""
        operands = {role: tile for role, tile in op.tiles.items() if any(tile is read for read in op.reads)}
        saved = [(tile, self._expected(tile)) for tile in operands.values()]
        for tile in operands.values():
            self._compare(tile)
        for role, tile in operands.items():
            numbers = reference.numbers_for(op, role, self.random, self.number)
            self._set(tile, to_raw(numbers.astype(numpy_dtype(tile.storage.element)), tile.storage.element))
        return saved

    def _load_tags(self, op: Operation, saved: list[tuple[Tile, Array]]) -> None:
        for tile, raw in saved:
            self._set(tile, raw)
        for tile in op.writes:
            # A fragment's registers may also be another fragment's, so it keeps its numbers.
            if tile.memory != "registers":
                self._set(tile, self.tags.of(tile, self.number))

    def _outcome(self, op: Operation) -> dict[str, Array]:
        raw = {role: self._expected(tile) for role, tile in op.tiles.items()}
        if not reference.is_arithmetic(op):
            return reference.results(op, raw)
        elements = {role: tile.storage.element for role, tile in op.tiles.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            results = reference.results(op, {role: from_raw(raw[role], elements[role]) for role in raw})
        return {
            role: to_raw(array.astype(numpy_dtype(elements[role])), elements[role]) for role, array in results.items()
        }

    def _compare(self, tile: Tile) -> None:
        name, element = name_of(tile), tile.storage.element
        if tile.storage.value is not None:
            return
        expected, known = self.records[name].get(tile)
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
