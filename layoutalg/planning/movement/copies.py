"""A `Copy` through registers, between any two of registers, TMEM, and shared or global memory.

The destination decides which thread should have which atoms, and the source *fetches* them there. That keeps the
sixteen pairs down to one piece of code for each side.

| Side      | As the destination, it wants atoms                 | As the source, it fetches by          |
|-----------|----------------------------------------------------|---------------------------------------|
| Registers | where the fragment's layout has them               | an exchange                           |
| TMEM      | where a cover of `tcgen05.st` takes them from      | `tcgen05.ld`, and then an exchange    |
| Memory    | wherever they are, or else by vectors, round-robin | loads, straight into the right thread |

Where there is a choice, each alternative is a route, and the cheapest is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from layoutalg.algebra.tables import scramble_all
from layoutalg.hardware import costs
from layoutalg.hardware.memory import LANES, TMEM_LANES, VECTOR_BYTES, WORD_BITS
from layoutalg.hardware.reductions import reduction_forms
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy
from layoutalg.planning.copy_rules import needs_pairs
from layoutalg.planning.movement import access, tmem, views
from layoutalg.planning.movement.access import AddressTable, Reduction
from layoutalg.planning.movement.arrange import arrange, arranging_cost
from layoutalg.planning.movement.code import NOTHING, Bools, Code, Held, Ints, Route, first_holders, only
from layoutalg.planning.movement.division import by_vectors
from layoutalg.planning.movement.exchange import exchange
from layoutalg.planning.movement.tmem import QUARTERS, Cells, Cover
from layoutalg.tiles import Tile
from layoutalg.tiles.tile import local_spans

T = TypeVar("T")
Registers = dict[str, tuple[int, ...]]  # of each fragment, by its name
Fetch = Callable[[Code, Ints], Ints]  # brings atoms to their threads, and returns their `where`


def expand_copy(code: Code, op: Copy, registers: Registers, cta_group: int) -> None:
    """Adds the instructions to `code`, and rebinds a destination fragment in `registers`."""
    _RegisterCopy(code, op, registers, cta_group).run()


def write_fragment(code: Code, dst: Tile, registers: Registers, fetch: Fetch) -> None:
    """Binds `dst` to new registers. The positions outside the view keep what they held."""
    atoms = views.fragment_atoms(code, dst)
    distinct, original = _distinct_positions(atoms)
    fetched = fetch(code, atoms[:, distinct])[:, original]
    if atoms.min() < 0:
        kept = code.places(registers[name_of(dst)])[: atoms.shape[1]] if name_of(dst) in registers else NOTHING
        fetched = np.where(np.tile(atoms >= 0, (len(fetched) // code.threads, 1)), fetched, kept)
    registers[name_of(dst)] = tuple(arrange(code, fetched))


def _distinct_positions(atoms: Ints) -> tuple[Ints | slice, Ints | slice]:
    """The positions that do not repeat an earlier one in every thread; and for each position, which of those it is."""
    in_one_thread = atoms[0][atoms[0] >= 0].tolist()
    if len(set(in_one_thread)) == len(in_one_thread):
        return slice(None), slice(None)
    first: dict[bytes | int, int] = {}
    # An empty position stays, since it keeps the others in their places within words.
    keys = [column.tobytes() if column.max() >= 0 else at for at, column in enumerate(atoms.T)]
    repeated = [first.setdefault(key, at) for at, key in enumerate(keys)]
    distinct, original = np.unique(repeated, return_inverse=True)
    return distinct, original


class _RegisterCopy:
    def __init__(self, code: Code, op: Copy, registers: Registers, cta_group: int) -> None:
        self.code, self.op, self.registers = code, op, registers
        src, dst = op.src, op.dst
        self.split = src.cta_split if src.cta_split is not None else dst.cta_split
        self.lone_writer = cta_group == 2 and self.split is None  # both CTAs would store the same
        on_chip = src if src.cta_split is not None else dst
        self.shape = (*(span.size for span in local_spans(on_chip)), views.parts_of(code, src))
        self.in_place = src.name == dst.name  # then everything is read before anything is written
        self.source: Held | AddressTable | Cells | None = None  # None for a splat
        if src.memory == "tmem":
            self.source = views.cells_of(code, src)
        elif src.memory != "registers":
            self.source = views.memory_of(code, src, self.split)
        elif not src.storage.splat:
            atoms = views.fragment_atoms(code, src)
            places = code.places(registers[name_of(src)])[: atoms.shape[1]]
            self.source = Held(atoms, np.broadcast_to(places, atoms.shape))

    def run(self) -> None:
        dst = self.op.dst
        if dst.memory == "registers":
            write_fragment(self.code, dst, self.registers, self._fetch)
        elif dst.memory == "tmem":
            self._write_tmem(views.cells_of(self.code, dst))
        else:
            self._write_memory(views.memory_of(self.code, dst, self.split, self.lone_writer))

    def _fetch(self, code: Code, atoms: Ints) -> Ints:
        source = self.source
        if isinstance(source, Held):
            return exchange(code, self.shape, source, atoms)
        if isinstance(source, AddressTable):
            return access.load(code, source, atoms)
        if isinstance(source, Cells):
            return self._fetch_tmem(code, source, atoms)
        return self._fetch_splat(code, atoms)

    def _fetch_splat(self, code: Code, atoms: Ints) -> Ints:
        storage, part = self.op.src.storage, atoms % self.shape[-1]
        room = storage.element.register_bits
        if storage.value is None:
            places = code.places(self.registers[name_of(self.op.src)])
        else:
            repeated = sum(storage.value << at for at in range(0, WORD_BITS, room))
            places = code.places(code.constant(repeated >> at & 0xFFFFFFFF) for at in range(0, room, WORD_BITS))
            # The constant fills its word, so an atom can come from the place that it goes to.
            place = np.arange(atoms.shape[1]) % len(places)
            part = np.where(place % (room // code.atom_bits) == part, place, part)
        return np.where(atoms >= 0, places[part], NOTHING)

    def _fetch_tmem(self, code: Code, cells: Cells, atoms: Ints) -> Ints:
        def route(cover: Cover, trial: Code) -> Ints:
            return exchange(trial, self.shape, tmem.load(trial, cells, cover), atoms)

        options = tmem.covers(cells, _cells_to_read(cells, atoms), atoms, loading=True)
        direct = [cover for cover in options if _stays_in_thread(tmem.atoms_of(cells, cover), atoms)]
        return code.cheapest(_named("tcgen05.ld", direct or options, route), arranging_cost)

    def _write_tmem(self, cells: Cells) -> None:
        held = self.source.atoms if isinstance(self.source, Held) else None

        def route(cover: Cover, trial: Code) -> None:
            for part in [cover] if held is not None or self.in_place else _within_register_budget(cover):
                atoms = np.maximum(tmem.atoms_of(cells, part), NOTHING)
                tmem.store(trial, cells, part, self._fetch(trial, atoms))

        options = tmem.covers(cells, (cells.atoms >= 0).any(axis=2), held)
        if held is not None:
            options = [cover for cover in options if _stays_in_thread(held, tmem.atoms_of(cells, cover))] or options
        elif not isinstance(self.source, AddressTable):
            options = [min(options, key=len)]
        self.code.cheapest(_named("tcgen05.st", options, route))

    def _write_memory(self, memory: AddressTable) -> None:
        source, op = self.source, self.op
        forms = reduction_forms(memory.space, op.reduce, op.dst.storage.element) if op.reduce else {}
        store = partial(access.store, memory=memory, reduction=Reduction(op.reduce, forms) if forms else None)
        round_robin = "threads take the destination's vectors in turn", partial(self._store_round_robin, store, memory)
        routes: list[Route[None]] = [round_robin]
        if isinstance(source, Held):
            once = Held(first_holders(source.atoms), source.where)
            routes = [("each thread stores what it holds", lambda code: store(code, held=once))]
            # What a thread holds may be narrower than any store. Plain stores have atomics to fall back on.
            bits, narrowest = self.code.atom_bits, min(forms, default=4 if memory.space == "multimem" else 1)
            too_narrow = 8 * narrowest > bits and by_vectors(memory.table(once.atoms), bits, [narrowest]).leftover
            if too_narrow and forms:
                routes = [round_robin]
            elif too_narrow and self.code.scratch_budget >= costs.MIN_SCRATCH:
                routes.append(round_robin)
        elif isinstance(source, Cells) and not needs_pairs(op):
            needed = _cells_to_read(source, np.arange(np.prod(self.shape))[None])
            options = tmem.covers(source, needed, loading=True)
            routes = _named("tcgen05.ld", options, partial(self._store_from_tmem, store, source))
        elif isinstance(source, AddressTable) and not forms and not _same_vectors(source, memory, self.code):
            by_source = partial(self._store_round_robin, store, source)
            routes.append(("threads take the source's vectors in turn", by_source))
        self.code.cheapest(routes)

    def _store_round_robin(self, store: Callable[..., None], order: AddressTable, code: Code) -> None:
        """Threads take the vectors of `order` in turn, a register budget's worth at a time where that is safe."""
        atoms = _round_robin(order, code)
        at_once = self.in_place or isinstance(self.source, Held) or code.atom_bits < 8
        step = atoms.shape[1] if at_once else costs.BATCH_REGISTERS // 2 * code.per_word
        for at in range(0, atoms.shape[1], step):
            part = atoms[:, at : at + step]
            store(code, held=Held(part, self._fetch(code, part)))

    def _store_from_tmem(self, store: Callable[..., None], cells: Cells, cover: Cover, code: Code) -> None:
        """Each thread stores what `cover` happens to give it, less what is stored already."""
        stored = np.zeros(np.prod(self.shape) + 1, bool)
        # Atoms under a byte go in one store, which alone can keep atomics and plain stores to different words.
        for part in _within_register_budget(cover) if code.atom_bits >= 8 else [cover]:
            atoms, where = tmem.load(code, cells, part)
            atoms = first_holders(np.where(stored[atoms], NOTHING, atoms))
            stored[atoms] = True
            store(code, held=Held(atoms, where))


def _named(opcode: str, covers: Sequence[Cover], route: Callable[[Cover, Code], T]) -> list[Route[T]]:
    """A route for each cover, with its name for the plan's notes."""
    names = [f"{len(cover)} {opcode}.{cover[0].shape}{' packed' if cover[0].packed else ''}" for cover in covers]
    return [(name, partial(route, cover)) for name, cover in zip(names, covers, strict=True)]


def _within_register_budget(cover: Cover) -> Iterator[Cover]:
    """Runs of `cover` that fit the register budget."""
    batch: Cover = []
    filled = 0
    for instruction in cover:
        if filled + instruction.registers > costs.BATCH_REGISTERS:
            yield batch
            batch, filled = [], 0
        batch.append(instruction)
        filled += instruction.registers
    yield batch


def _stays_in_thread(held: Ints, wanted: Ints) -> bool:
    """Judged by one thread for each bit of the lane, which only ranks routes: `exchange` copes either way."""
    lanes = (0, 1, 2, 4, 8, 16, 31)
    threads = (warp + lane for warp in range(0, len(held), LANES) for lane in lanes)
    return all(set(wanted[thread][wanted[thread] >= 0].tolist()) <= set(held[thread].tolist()) for thread in threads)


def _cells_to_read(cells: Cells, atoms: Ints) -> Bools:
    """Each warp reads what it wants from its own quarter if a copy is there, and else the first copy is read."""
    quarters = np.maximum(cells.atoms, NOTHING).reshape(QUARTERS, -1)
    wanted = np.full_like(quarters, NOTHING)
    elsewhere = atoms.reshape(-1)
    if len(atoms) == TMEM_LANES:  # or else it does not matter which thread gets them
        warps = list(zip(quarters, atoms.reshape(QUARTERS, -1), strict=True))
        wanted = np.stack([only(quarter, own) for quarter, own in warps])
        elsewhere = np.concatenate([own[only(own, quarter) < 0] for quarter, own in warps])
    if len(elsewhere):
        wanted = np.maximum(wanted, first_holders(only(quarters, elsewhere)))
    return np.asarray((wanted >= 0).reshape(cells.atoms.shape).any(axis=2))


def _vectors(memory: AddressTable, code: Code) -> tuple[Ints, Ints]:
    """For each atom, the number of its 16-byte vector before any swizzle, and its place in that."""
    vector, place = np.divmod(memory.addresses[0], VECTOR_BYTES * 8 // code.atom_bits)
    return scramble_all(vector * VECTOR_BYTES, memory.xor) // VECTOR_BYTES, place


def _same_vectors(one: AddressTable, other: AddressTable, code: Code) -> bool:
    """Whether going by `one`'s vectors could not help, because they are also `other`'s, or it is a broadcast."""
    (first, first_place), (second, second_place) = _vectors(one, code), _vectors(other, code)
    alike = (first_place == second_place).all() and len(np.unique(first << 31 | second)) == len(np.unique(second))
    return bool(alike) or len(np.unique(one.addresses[0])) < len(first)


def _round_robin(memory: AddressTable, code: Code) -> Ints:
    """The atom at each [thread, position] when the memory's 16-byte vectors go to the threads in turn."""
    vector, place = _vectors(memory, code)
    turn, thread = np.divmod(np.unique(vector, return_inverse=True)[1], code.threads)
    width = VECTOR_BYTES * 8 // code.atom_bits
    atoms = np.full((code.threads, (turn.max() + 1) * width), NOTHING)
    atoms[thread, turn * width + place] = np.arange(len(vector))
    return atoms
