"""Questions about banks and about direct routes, for people who choose their own layouts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutalg import _late
from layoutalg.algebra.layout import Layout, mode_names, trusted
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.arguments import flag, integer, shown
from layoutalg.diagnostics.rules.kernels import NO_CONFLICT_FREE_LAYOUT
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware import banks
from layoutalg.hardware.memory import BANK_BYTES, BANKS, LANES, SWIZZLES, TMEM_COLUMNS, VECTOR_BYTES, WARPS
from layoutalg.hardware.targets import target_of
from layoutalg.ir.accesses import shared_accesses
from layoutalg.ir.operations import Copy, Kernel, Operation
from layoutalg.ir.plan import Plan
from layoutalg.planning.checking import check, settle
from layoutalg.planning.movement import tmem, views
from layoutalg.planning.movement.code import Code, Ints, first_holders
from layoutalg.planning.movement.exchange import layouts
from layoutalg.planning.planner import expand, plan
from layoutalg.tiles import Fragment, RegisterLayout, SmemTile, TmemTile, layout_names, named
from layoutalg.tiles.tile import local_shape, renamed


class BankConflict(NamedTuple):
    """`threads`, served in one phase of access `access`, want `passes` different words of `bank`."""

    access: int
    bank: int
    threads: tuple[int, ...]
    addresses: tuple[int, ...]
    passes: int


class BankAccess(NamedTuple):
    """Each thread's byte address, or -1, for `size` bytes. `index` is the instruction's place in its plan."""

    index: int  # type: ignore[assignment]
    opcode: str
    size: int
    addresses: tuple[int, ...]

    @property
    def phase_threads(self) -> int:
        """How many consecutive threads are served together."""
        return banks.phase_threads(self.size)


class BankReport(NamedTuple):
    """`extra_passes` is what the conflicts cost the unluckiest warp of each access, summed."""

    accesses: tuple[BankAccess, ...]
    conflicts: tuple[BankConflict, ...]
    extra_passes: int

    def __str__(self) -> str:
        lines = [f"{len(self.accesses)} accesses, {self.extra_passes} extra passes"]
        lines += [
            f"  access {c.access}: threads {list(c.threads)} want {c.passes} words of bank {c.bank}"
            for c in self.conflicts[:8]
        ]
        return "\n".join(lines + [f"  and {len(self.conflicts) - 8} more"] * (len(self.conflicts) > 8))

    def _repr_svg_(self) -> str:
        return _late.svg(self)


def bank_conflicts(subject: Any, size: int | None = None, *, target: str = "sm_100a") -> BankReport:
    """The colliding threads of a plan or an operation; or of byte addresses, [thread] or [access, thread], of `size`.

    Accesses of 8 and 16 bytes are served in phases of 16 and 8 consecutive threads, and only a phase can collide.

    >>> bank_conflicts([64 * thread for thread in range(32)], size=16).conflicts[0]
    BankConflict(access=0, bank=0, threads=(0, 2, 4, 6), addresses=(0, 128, 256, 384), passes=4)
    """
    if isinstance(subject, Operation | Kernel):
        subject = plan(subject, target=target)
    if isinstance(subject, Plan):
        accesses = [
            BankAccess(at, subject.instructions[at].opcode, width, tuple(addresses.tolist()))
            for at, addresses, width in shared_accesses(subject.program)
        ]
    else:
        accesses = list(_given_accesses(subject, size))
    extra = sum(banks.conflicts(np.array([access.addresses]), access.size) for access in accesses)
    return BankReport(tuple(accesses), tuple(found for access in accesses for found in _collisions(access)), extra)


def _given_accesses(addresses: Any, size: int | None) -> Iterator[BankAccess]:
    width = integer(size, "size, the bytes that each thread accesses,")
    if width not in (1, 2, 4, 8, 16):
        raise BAD_ARGUMENT.error(f"a thread accesses 1, 2, 4, 8 or 16 bytes, not {width}")
    table = np.atleast_2d(np.asarray(addresses, object))
    if table.ndim != 2 or not table.size or table.shape[1] % LANES:
        raise BAD_ARGUMENT.error(f"give an address for each thread of whole warps, not an array of shape {table.shape}")
    for at, row in enumerate(table):
        checked = tuple(integer(address, "an address", -1) for address in row)
        if misaligned := [address for address in checked if address > 0 and address % width]:
            raise BAD_ARGUMENT.error(f"address {misaligned[0]} is not a multiple of the size, {width}")
        yield BankAccess(at, "access", width, checked)


def _collisions(access: BankAccess) -> Iterator[BankConflict]:
    width = access.phase_threads
    for phase in np.flatnonzero(banks.extra_passes(np.array([access.addresses]), access.size)).tolist():
        by_bank: dict[int, dict[int, int]] = {}
        for thread in range(phase * width, (phase + 1) * width):
            if (address := access.addresses[thread]) >= 0:
                by_bank.setdefault(address // BANK_BYTES % BANKS, {})[thread] = address
        for bank, wanted in sorted(by_bank.items()):
            if (passes := len({address // BANK_BYTES for address in wanted.values()})) > 1:
                yield BankConflict(access.index, bank, tuple(wanted), tuple(wanted.values()), passes)


def conflict_free_tile(
    writer: Fragment, reader: Fragment | None = None, *, mma_operand: bool = False, target: str = "sm_100a"
) -> SmemTile:
    """The cheapest shared tile that `writer` stores and `reader` loads with no bank conflict.

    With `mma_operand`, only layouts that a descriptor can describe are tried, with either axis contiguous.

    >>> conflict_free_tile(Fragment((64, 64), "f16", "WGMMA"), mma_operand=True)
    SmemTile((64, 64), 'f16', tiling=(8, 64), swizzle=128)
    """
    reader = writer if reader is None else reader
    if not isinstance(writer, Fragment) or not isinstance(reader, Fragment):
        raise BAD_ARGUMENT.error(f"the writer and reader must be fragments, not {shown(writer)} and {shown(reader)}")
    if not (report := check(Copy(renamed(writer, "writer"), renamed(reader, "reader")), target=target)).ok:
        raise LayoutError(report)
    needed = prod(local_shape(writer)) * writer.storage.element.bits // 8
    if needed > (room := target_of(target).shared_bytes):
        raise NO_CONFLICT_FREE_LAYOUT.error(f"{writer.shape} {writer.dtype} takes {needed} bytes, and there are {room}")
    tried = list(_operand_tiles(writer))
    if not flag(mma_operand, "mma_operand"):
        tried += _free_tiles(writer, reader, target)
    costs = {}
    for tile in tried:
        copies = Copy(writer, tile), Copy(tile, reader)
        with suppress(LayoutError):  # illegal, or too costly to plan
            plans = [expand(settle(copy, target, scratch_bytes=0)) for copy in copies]
            if not any(made.bank_conflicts for made in plans):
                costs[tile] = sum(made.cost for made in plans)
    if not costs:
        raise NO_CONFLICT_FREE_LAYOUT.error(f"{len(tried)} layouts of {writer.shape} {writer.dtype} were tried")
    return min(costs, key=costs.__getitem__)


def _operand_tiles(like: Fragment) -> Iterator[SmemTile]:
    """A tile for each swizzle and major that a descriptor has."""
    bits = like.storage.element.register_bits
    for transposed, swizzle in product((False, True), reversed(SWIZZLES)):
        atom = 32 if transposed and bits == 32 else 16  # MN-major 32-bit operands need, and alone have, 32-byte atoms
        only_k_major = bits < 8
        if len(like.shape) == 2 and swizzle.atom == atom and not (transposed and only_k_major):
            with suppress(LayoutError):
                split = like.cta_split if like.cta_split is None or not transposed else 1 - like.cta_split
                tile = SmemTile(
                    like.shape[:: -1 if transposed else 1],
                    like.dtype,
                    (128 // swizzle.atom, swizzle.width * 8 // bits),
                    swizzle.width,
                    swizzle_atom=swizzle.atom,
                    cta_split=split,
                )
                yield tile.T if transposed else tile


def _free_tiles(writer: Fragment, reader: Fragment, target: str) -> Iterator[SmemTile]:
    """Row-major with each padding, and the planner's own scratch layouts where they are `Layout`s."""
    shape, bits = local_shape(writer), writer.storage.element.register_bits
    for padding in sorted({size * 8 // bits for size in (0, 4, 8, VECTOR_BYTES, 32, 64)}):
        padded = (*shape[:-1], shape[-1] + padding)
        strides = tuple(prod(padded[axis + 1 :]) for axis in range(len(shape)))
        yield SmemTile(writer.shape, writer.dtype, strides=strides if padding else None, cta_split=writer.cta_split)
    if writer.storage.splat or reader.storage.splat:
        return
    code = Code(target_of(target), views.atom_bits([writer]), 1 << 30, 0, writer.warps)
    parts = views.parts_of(code, writer)
    sides = first_holders(views.fragment_atoms(code, writer)), views.fragment_atoms(code, reader)
    for _, (memory, _) in zip(range(2), layouts(code, (*shape, parts), *sides), strict=False):
        with suppress(LayoutError):
            layout = Layout.from_table((memory.addresses[0, ::parts] // parts).reshape(shape))
            yield SmemTile(writer.shape, writer.dtype, layout=layout, cta_split=writer.cta_split)


def direct_layouts(tile: TmemTile) -> dict[str, RegisterLayout | Layout]:
    """The register layouts that `tile` loads into with no exchange between threads.

    The keys are the names of those that `named` knows, and each `tcgen05.ld` shape whose own result is a layout.
    There are none for a tile with more columns than TMEM has.

    >>> found = direct_layouts(TmemTile((64, 8), "f32"))
    >>> "WGMMA" in found, "WGMMA_TRANSPOSED" in found, "16x64b" in found, "32x32b" in found
    (True, False, True, False)
    """
    if not isinstance(tile, TmemTile):
        raise BAD_ARGUMENT.error(f"direct_layouts takes a TmemTile, not {shown(tile)}")
    if tile.columns > TMEM_COLUMNS:
        return {}
    shape = local_shape(tile)
    found: dict[str, RegisterLayout | Layout] = {}
    for name, layout in chain(_named_layouts(tile, shape), _loaded_layouts(tile, shape)):
        with suppress(LayoutError):
            copy = Copy(tile, Fragment(tile.shape, tile.dtype, layout, cta_split=tile.cta_split))
            if name not in found:
                counts = expand(settle(copy, "sm_100a", scratch_bytes=0)).counts()
                if not {"shfl", "movmatrix"} & counts.keys():
                    found[name] = layout
    return found


def _named_layouts(tile: TmemTile, shape: tuple[int, ...]) -> Iterator[tuple[str, RegisterLayout | Layout]]:
    choices: list[dict[str, Any]] = [{}, {"columns": shape[-1]}, {"dtype": tile.dtype}]
    for name, parameters in product(layout_names(), choices):
        with suppress(LayoutError):
            if not Fragment(shape, tile.dtype, layout := named(name, **parameters)).storage.splat:
                yield name, layout


def _loaded_layouts(tile: TmemTile, shape: tuple[int, ...]) -> Iterator[tuple[str, RegisterLayout | Layout]]:
    """What each shape of `tcgen05.ld` leaves in a warpgroup's registers, where that is a layout."""
    code = Code(target_of("sm_100a"), views.atom_bits([tile]), 0, 0, WARPS)
    cells, parts = views.cells_of(code, renamed(tile, "tile")), views.parts_of(code, tile)
    for cover in tmem.covers(cells, (cells.atoms >= 0).any(axis=2)):
        atoms: Ints = tmem.atoms_of(cells, cover)
        elements = atoms[:, (atoms >= 0).any(axis=0)][:, ::parts] // parts
        if elements.min() >= 0:
            with suppress(LayoutError):
                flat = Layout.from_table(elements.reshape(code.warps, LANES, -1).T)
                inputs, outputs = ("slot", "lane", "warp"), mode_names(len(shape))
                yield cover[0].shape, trusted(inputs, flat.digits, outputs, shape[1:], flat.offset, flat.xor)
