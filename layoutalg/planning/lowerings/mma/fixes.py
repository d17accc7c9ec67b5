"""Candidate fixes for an `Mma`, best first. `check` keeps those that remove their problem and add none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from layoutalg import scales, sparse
from layoutalg.algebra.digits import ceil_div, evaluate
from layoutalg.algebra.layout import Layout
from layoutalg.diagnostics import Fix, LayoutError
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.hardware.kinds import KINDS, MAX_N, DataPath, Kind
from layoutalg.hardware.memory import TMEM_AXES, TMEM_LANE_STRIDE, TMEM_RADICES, VECTOR_BYTES, WORD_BITS
from layoutalg.ir.operations import Mma
from layoutalg.planning.lowerings.matrix_fixes import (
    Change,
    attempt,
    block_options,
    blocked,
    realigned,
    rebuilt,
    swizzled_on_bytes,
)
from layoutalg.planning.lowerings.mma.roles import ROLES, extents_of, kind_of, path_of
from layoutalg.tiles import SmemTile, Tile, TmemTile
from layoutalg.tiles.tile import is_whole, label

_Extents = tuple[int, int, int]
_IN_LANES = ("d", "a", "metadata")  # those that must start in one lane


def _applied(op: Mma, role: str, changes: Iterable[Change]) -> Iterator[Fix]:
    return (Fix(description, op.replace(**{role: tile})) for description, tile in changes)


def _buildable_kind(op: Mma) -> Kind | None:
    """The kind, if the operation is well enough formed for new tiles to be built for it."""
    return kind_of(op) if len(op.d.shape) == len(op.a.shape) == len(op.b.shape) == 2 else None


def other_layouts(op: Mma, role: str) -> Iterator[Fix]:
    """The operand in a layout that the hardware reads: the same view of a changed tile, or else a tile of its own."""
    kind, tile = _buildable_kind(op), getattr(op, role)
    if kind is None:
        return
    changes = _in_shared(tile, role, kind) if tile.memory == "shared" else _in_tmem(op, tile, role, kind)
    yield from _applied(op, role, changes)
    if kind.name.startswith("mx") and tile.dtype == "e2m1" and op.kind:
        yield Fix("leave out kind, so that it follows from the tiles", op.replace(kind=None))
    yield from new_tiles(op, role)


def _in_shared(tile: Tile, role: str, kind: Kind) -> Iterator[Change]:
    yield from swizzled_on_bytes(tile, role)
    yield from realigned(tile, role)
    depth_axis, padded = int(role == "a"), kind.slot_bits == 8
    strides = [tile.storage.layout.digits[span.axis][:1] for span in tile.spans]
    if [stride for _, stride in strides[1 - depth_axis]] == [1] and tile.storage.element.bits >= 8:
        yield from blocked(tile, role, 1 - depth_axis, padded, 32 if kind.name == "tf32" else 16)
    yield from blocked(tile, role, depth_axis, padded)


def _in_tmem(op: Mma, tile: Tile, role: str, kind: Kind) -> Iterator[Change]:
    path = path_of(op, kind)
    if role in ("d", "a"):
        packing = None if role == "d" else WORD_BITS // kind.slot_bits
        yield from rebuilt(tile, role, packing=packing)
        repacked = {} if tile.recipe.arguments.get("packing") == packing else {"packing": packing}
        yield from rebuilt(tile, role, layout=_layout_name(path, role), **repacked)
    elif role == "metadata":
        yield from rebuilt(tile, role, a_dtype=op.a.dtype, kind=kind.name)
        yield from rebuilt(tile, role, atom_rows=path.height)
    else:
        yield from rebuilt(tile, role, folded=path.folded and role == "b_scale")
    for lane in path.lanes:
        yield from rebuilt(tile, role, lane_offset=lane)


def _layout_name(path: DataPath, role: str) -> str:
    return f"{path.name}_OPERAND" if path.folded and role == "a" else path.name


def new_tiles(op: Mma, *roles: str) -> Iterator[Fix]:
    """Each of these operands, on its own, in a new tile."""
    kind = _buildable_kind(op)
    if kind is None:
        return
    for role in roles:
        tile = getattr(op, role)
        with suppress(LayoutError):
            new = _standard(op, role, kind)
            how = "copy {} to {!r}" if tile.memory != new.memory else "make {} a tile of its own, {!r}"
            how = "build {} as {!r}" if tile.memory == new.memory and is_whole(tile) else how
            yield Fix(how.format(label(tile, role), new), op.replace(**{role: new}))


def _standard(op: Mma, role: str, kind: Kind, **changes: Any) -> Tile:
    """A whole tile for this role, in the usual layout. `changes` may give `extents`, `path`, `dtype` or `block`."""
    (m, n, k), tile, is_sparse = changes.get("extents") or extents_of(op), getattr(op, role), op.metadata is not None
    dtype, path = changes.get("dtype") or tile.dtype, changes.get("path") or path_of(op, kind)
    options: dict[str, Any] = {"name": tile and tile.name}
    if op.cta_group == 2 and role != "b_scale":
        options["cta_split"] = 0
    if role in _IN_LANES and (role != "a" or tile.memory == "tmem"):
        options["lane_offset"] = _shared_lane(op, role, path)
    new: Tile
    if role == "d":
        return TmemTile((m, n), dtype, layout=_accumulator_layout(op, m, n, path), **options)
    if role == "metadata":
        options |= {"atom_rows": 64} if path.height == 64 != m // op.cta_group else {}
        options["kind"] = kind.name if op.a.dtype == "e2m1" else None  # any other type has one format
        new = sparse.metadata_tile("tmem", m, k, op.a.dtype, **options)
    elif role.endswith("scale"):
        block = changes.get("block") or extents_of(op)[2] // tile.shape[-1]
        folded = path.folded and role == "b_scale"
        new = scales.scale_tile("tmem", m if role == "a_scale" else n, k, block, dtype, folded=folded, **options)
    elif role == "a" and tile.memory == "tmem":
        packing = WORD_BITS // kind.slot_bits
        new = TmemTile((m, k >> is_sparse), dtype, packing, layout=_layout_name(path, role), **options)
    else:
        shape = (m, k >> is_sparse) if role == "a" else (n, k)
        width = next((size for size in (128, 64, 32) if shape[1] * kind.slot_bits % (8 * size) == 0), VECTOR_BYTES)
        options |= block_options(DTYPES[dtype].register_bits, width, padded=kind.slot_bits == 8)
        new = SmemTile(shape, dtype, **options)
    return new.T if role == "b" else new


def _shared_lane(op: Mma, role: str, path: DataPath) -> int:
    """The lane in which the operands other than `role` start, if the path can start there."""
    for name in _IN_LANES:
        tile = getattr(op, name)
        if name != role and tile is not None and tile.memory == "tmem":
            layout = tile.storage.layout
            first = layout.offset + sum(evaluate(layout.digits[span.axis], span.start) for span in tile.spans)
            lane = first // TMEM_LANE_STRIDE
            return lane if lane in path.lanes else 0
    return 0


def _accumulator_layout(op: Mma, m: int, n: int, path: DataPath) -> str | Layout:
    """Past one instruction's N, a pair leaves each CTA's columns of B in turns."""
    if op.cta_group == 1 or path.folded or n <= MAX_N:
        return path.name
    width = max(size for size in range(1, MAX_N // 2 + 1) if n // 2 % size == 0)
    rows = [*path.rows, (ceil_div(m, 2 * path.height), n * WORD_BITS)]
    columns = [(width, WORD_BITS), (n // 2 // width, 2 * width * WORD_BITS), (2, width * WORD_BITS)]
    return Layout({"d0": rows, "d1": columns}, TMEM_AXES, TMEM_RADICES)


def other_splits(op: Mma, role: str) -> Iterator[Fix]:
    def split(role: str, tile: Tile) -> int | None:
        axis = ROLES[role].cta_split
        return None if axis is None or op.cta_group == 1 or axis >= len(tile.spans) else tile.spans[axis].axis

    tile, other = getattr(op, role), 2 if op.cta_group == 1 else 1
    yield from _applied(op, role, rebuilt(tile, role, cta_split=split(role, tile)))
    yield Fix(f"use cta_group={other}", op.replace(cta_group=other))
    with suppress(LayoutError):
        every = {name: tile.replace(cta_split=split(name, tile)) for name, tile in op.tiles.items()}
        yield Fix(f"give every operand the cta_split that cta_group={op.cta_group} needs", op.replace(**every))
    yield from new_tiles(op, role)


def other_types(op: Mma) -> Iterator[Fix]:
    a, b = op.a.dtype, op.b.dtype
    if op.kind:
        yield Fix("leave out kind, so that it follows from the types", op.replace(kind=None))
    if "f32" in (a, b):
        with suppress(LayoutError):
            both = op.replace(a=op.a.replace(dtype="tf32"), b=op.b.replace(dtype="tf32"))
            yield Fix('make a and b "tf32", which drops the low 13 bits of each fraction', both)
    for role, dtype in (("b", a), ("a", b)):
        tile = getattr(op, role)
        description = f"convert {label(tile, role)} to {dtype}"
        yield from _applied(op, role, attempt(description, tile.replace, dtype=dtype))
        kind = next((kind for kind in KINDS.values() if dtype in kind.operands), None)
        if kind and _buildable_kind(op):
            changes = attempt(f"{description}, in a new tile", _standard, op, role, kind, dtype=dtype)
            yield from _applied(op, role, changes)


def other_result_types(op: Mma, results: tuple[str, ...]) -> Iterator[Fix]:
    for dtype in results:
        description = f"make {label(op.d, 'd')} {dtype}"
        yield from _applied(op, "d", attempt(description, op.d.replace, dtype=dtype, packing=None))


def without(op: Mma, option: str) -> Iterator[Fix]:
    effect = "which floats do not need" if option == "saturate" else "and negate the operand beforehand"
    yield Fix(f"leave out {option}, {effect}", op.replace(**{option: False}))


def matching_shapes(op: Mma) -> Iterator[Fix]:
    for role in ("b", "a", "d"):
        tile = getattr(op, role)
        yield Fix(f"pass the .T of {label(tile, role)}", op.replace(**{role: tile.T}))
    (m, n, k), stored = extents_of(op), op.a.shape[1]
    if op.metadata is not None and op.b.shape[0] == stored:
        with suppress(LayoutError):
            yield Fix(f"pass a compressed, as {(m, stored // 2)}", op.replace(a=op.a[:, : stored // 2]))
    yield from with_shape(op, "d", (op.a.shape[0], op.b.shape[1]), (op.a.shape[0], op.b.shape[1], k))
    yield from with_shape(op, "b", (k, n))


def with_shape(op: Mma, role: str, shape: tuple[int, ...], extents: _Extents | None = None) -> Iterator[Fix]:
    """The operand with the shape that the others ask for."""
    tile, kind = getattr(op, role), _buildable_kind(op)
    if kind and role == "metadata":
        yield from _applied(op, role, rebuilt(tile, role, a_dtype=op.a.dtype, kind=kind.name))
    corner = ", ".join(f":{extent}" for extent in shape)
    box = tuple(slice(extent) for extent in shape)
    yield from _applied(op, role, attempt(f"use only [{corner}] of {label(tile, role)}", tile.__getitem__, box))
    if kind:
        description = f"make {label(tile, role)} a new tile of shape {shape}"
        yield from _applied(op, role, attempt(description, _standard, op, role, kind, extents=extents))


def resized(op: Mma, side: str, step: int) -> Iterator[Fix]:
    """Every operand padded, or cut short, so that M, N or K is a multiple of `step`."""
    kind, extents = _buildable_kind(op), dict(zip("MNK", extents_of(op), strict=True))
    if kind is None:
        return
    given = extents[side]
    if side == "N":
        yield from new_tiles(op, "b")
    for size, how in ((given + -given % step, "pad"), (given - given % step, "shorten")):
        m, n, k = (extents | {side: size}).values()
        with suppress(LayoutError):
            path = path_of(op.replace(d=TmemTile((m, n), "f32")) if side == "M" else op, kind)
            tiles = {role: _standard(op, role, kind, extents=(m, n, k), path=path) for role in op.tiles}
            effect = " with zeros" if how == "pad" else ", which leaves out the rest"
            yield Fix(f"{how} {side} from {given} to {size}{effect}, in new tiles", op.replace(**tiles))


def other_scales(op: Mma) -> Iterator[Fix]:
    kind = _buildable_kind(op)
    if op.kind:
        yield Fix("leave out kind, so that it follows from the tiles", op.replace(kind=None))
    if kind is None:
        return
    given = ["ue4m3" if tile.dtype == "e4m3" else tile.dtype for tile in (op.a_scale, op.b_scale) if tile]
    for dtype, block in sorted(kind.scales, key=lambda scale: scale[0] not in given):
        with suppress(LayoutError):
            size = block if op.metadata is None else 2 * block
            tiles = {role: _standard(op, role, kind, dtype=dtype, block=size) for role in ("a_scale", "b_scale")}
            yield Fix(f"give a and b {dtype} scales in blocks of {size}", op.replace(**tiles))
    unscaled = op.replace(a_scale=None, b_scale=None, kind=None)
    yield Fix("leave out the scales, which multiplies unscaled values", unscaled)
