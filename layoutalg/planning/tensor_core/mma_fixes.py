"""Candidate fixes for an `Mma`, best first. `check` keeps those that remove their problem and add none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from layoutalg.algebra.digits import evaluate
from layoutalg.algebra.layout import Layout
from layoutalg.diagnostics import Fix, LayoutError
from layoutalg.hardware.dtypes import DTYPES
from layoutalg.hardware.kinds import KINDS, MAX_N, DataPath, Kind
from layoutalg.hardware.memory import TMEM_AXES, TMEM_LANE_STRIDE, TMEM_RADICES, VECTOR_BYTES, WORD_BITS
from layoutalg.ir.operations import Mma
from layoutalg.planning.tensor_core.relayout import Change, attempt, block_options, blocked, realigned, rebuilt
from layoutalg.planning.tensor_core.roles import ROLES, extents_of, kind_of, path_of
from layoutalg.tiles import SmemTile, Tile, TmemTile
from layoutalg.tiles.tile import is_whole, label

_Extents = tuple[int, int, int]
_IN_LANES = ("d", "a", "metadata")  # those that must start in one lane


def _applied(op: Mma, role: str, changes: Iterable[Change]) -> Iterator[Fix]:
    return (Fix(description, op.replace(**{role: tile})) for description, tile in changes)


def _known(op: Mma) -> Kind | None:
    """The kind, if the operation is well enough formed for new tiles to be built for it."""
    return kind_of(op) if len(op.d.shape) == len(op.a.shape) == len(op.b.shape) == 2 else None


def relaid(op: Mma, role: str) -> Iterator[Fix]:
    """The operand in a layout that the hardware reads: the same view of a changed tile, or else a tile of its own."""
    kind, tile = _known(op), getattr(op, role)
    if kind is None:
        return
    changes = _in_shared(tile, role, kind) if tile.memory == "shared" else _in_tmem(op, tile, role, kind)
    yield from _applied(op, role, changes)
    if kind.name.startswith("mx") and tile.dtype == "e2m1" and op.kind:
        yield Fix("leave out kind, so that it follows from the tiles", op.replace(kind=None))
    yield from moved(op, role)


def _in_shared(tile: Tile, role: str, kind: Kind) -> Iterator[Change]:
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
        layout = _layout_name(path, role)
        yield from rebuilt(
            tile,
            role,
            layout=layout,
            **({} if tile.recipe.arguments.get("packing") == packing else {"packing": packing}),
        )
    elif role == "metadata":
        yield from rebuilt(tile, role, a_dtype=op.a.dtype, kind=kind.name)
        yield from rebuilt(tile, role, atom_rows=path.height)
    else:
        yield from rebuilt(tile, role, folded=path.folded and role == "b_scale")
    for lane in path.lanes:
        yield from rebuilt(tile, role, lane_offset=lane)


def _layout_name(path: DataPath, role: str) -> str:
    return f"{path.name}_OPERAND" if path.folded and role == "a" else path.name


def moved(op: Mma, *roles: str) -> Iterator[Fix]:
    """Each of these operands, on its own, in a new tile."""
    kind = _known(op)
    if kind is None:
        return
    for role in roles:
        tile = getattr(op, role)
        with suppress(LayoutError):
            new = _standard(op, role, kind, extents_of(op), path_of(op, kind))
            how = "copy {} to {!r}" if tile.memory != new.memory else "make {} a tile of its own, {!r}"
            how = "build {} as {!r}" if tile.memory == new.memory and is_whole(tile) else how
            yield Fix(how.format(label(tile, role), new), op.replace(**{role: new}))


def _standard(op: Mma, role: str, kind: Kind, extents: _Extents, path: DataPath, **changes: Any) -> Tile:
    """A whole tile for this role, in the usual layout. `changes` may give it a `dtype`, and scales a `block`."""
    from layoutalg import scales, sparse  # only fixes need them, and a first verdict should not wait

    (m, n, k), tile, is_sparse = extents, getattr(op, role), op.metadata is not None
    dtype = changes.get("dtype") or tile.dtype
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
        new = sparse.metadata_tile(
            "tmem", m, k, op.a.dtype, kind=kind.name if op.a.dtype == "e2m1" else None, **options
        )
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
        new = SmemTile(
            shape, dtype, **block_options(DTYPES[dtype].register_bits, width, kind.slot_bits == 8), **options
        )
    return new.T if role == "b" else new


def _shared_lane(op: Mma, role: str, path: DataPath) -> int:
    """The lane in which the operands other than `role` start, if the path can start there."""
    for name in _IN_LANES:
        tile = getattr(op, name)
        if name != role and tile is not None and tile.memory == "tmem":
            layout = tile.storage.layout
            lane = (
                layout.offset + sum(evaluate(layout.digits[s.axis], s.start) for s in tile.spans)
            ) // TMEM_LANE_STRIDE
            return lane if lane in path.lanes else 0
    return 0


def _accumulator_layout(op: Mma, m: int, n: int, path: DataPath) -> str | Layout:
    """Past one instruction's N, a pair leaves each CTA's columns of B in turns."""
    if op.cta_group == 1 or path.folded or n <= MAX_N:
        return path.name
    width = max(size for size in range(1, MAX_N // 2 + 1) if n // 2 % size == 0)
    rows = [*path.rows, (-(-m // 2 // path.height), n * WORD_BITS)]
    columns = [(width, WORD_BITS), (n // 2 // width, 2 * width * WORD_BITS), (2, width * WORD_BITS)]
    return Layout({"d0": rows, "d1": columns}, TMEM_AXES, TMEM_RADICES)


def resplit(op: Mma, role: str) -> Iterator[Fix]:
    def split(role: str, tile: Tile) -> int | None:
        axis = ROLES[role][1]
        return None if axis is None or op.cta_group == 1 or axis >= len(tile.spans) else tile.spans[axis].axis

    tile, other = getattr(op, role), 3 - op.cta_group
    yield from _applied(op, role, rebuilt(tile, role, cta_split=split(role, tile)))
    yield Fix(f"use cta_group={other}", op.replace(cta_group=other))
    with suppress(LayoutError):
        every = {name: tile.replace(cta_split=split(name, tile)) for name, tile in op.tiles.items()}
        yield Fix(f"give every operand the cta_split that cta_group={op.cta_group} needs", op.replace(**every))
    yield from moved(op, role)


def retyped(op: Mma) -> Iterator[Fix]:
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
        if kind and _known(op):
            changes = attempt(
                f"{description}, in a new tile",
                _standard,
                op,
                role,
                kind,
                extents_of(op),
                path_of(op, kind),
                dtype=dtype,
            )
            yield from _applied(op, role, changes)


def result_retyped(op: Mma, results: tuple[str, ...]) -> Iterator[Fix]:
    for dtype in results:
        description = f"make {label(op.d, 'd')} {dtype}"
        yield from _applied(op, "d", attempt(description, op.d.replace, dtype=dtype, packing=None))


def without(op: Mma, option: str) -> Iterator[Fix]:
    effect = "which floats do not need" if option == "saturate" else "and negate the operand beforehand"
    yield Fix(f"leave out {option}, {effect}", op.replace(**{option: False}))


def reshaped(op: Mma) -> Iterator[Fix]:
    for role in ("b", "a", "d"):
        tile = getattr(op, role)
        yield Fix(f"pass the .T of {label(tile, role)}", op.replace(**{role: tile.T}))
    (m, n, k), stored = extents_of(op), op.a.shape[1]
    if op.metadata is not None and op.b.shape[0] == stored:
        with suppress(LayoutError):
            yield Fix(f"pass a compressed, as {(m, stored // 2)}", op.replace(a=op.a[:, : stored // 2]))
    yield from refitted(op, "d", (op.a.shape[0], op.b.shape[1]), (op.a.shape[0], op.b.shape[1], k))
    yield from refitted(op, "b", (k, n))


def refitted(op: Mma, role: str, shape: tuple[int, ...], extents: _Extents | None = None) -> Iterator[Fix]:
    """The operand with the shape that the others ask for."""
    tile, kind = getattr(op, role), _known(op)
    if kind and role == "metadata":
        yield from _applied(op, role, rebuilt(tile, role, a_dtype=op.a.dtype, kind=kind.name))
    corner = ", ".join(f":{extent}" for extent in shape)
    box = tuple(slice(extent) for extent in shape)
    yield from _applied(op, role, attempt(f"use only [{corner}] of {label(tile, role)}", tile.__getitem__, box))
    if kind:
        description = f"make {label(tile, role)} a new tile of shape {shape}"
        yield from _applied(
            op, role, attempt(description, _standard, op, role, kind, extents or extents_of(op), path_of(op, kind))
        )


def resized(op: Mma, at: int, step: int) -> Iterator[Fix]:
    """Every operand padded, or cut short, so that M, N or K is a multiple of `step`."""
    kind, extents = _known(op), list(extents_of(op))
    if kind is None:
        return
    given, side = extents[at], "MNK"[at]
    if at == 1:
        yield from moved(op, "b")
    for size, how in ((given + -given % step, "pad"), (given - given % step, "shorten")):
        extents[at] = size
        m, n, k = extents
        with suppress(LayoutError):
            path = path_of(op.replace(d=TmemTile((m, n), "f32")) if at == 0 else op, kind)
            tiles = {role: _standard(op, role, kind, (m, n, k), path) for role in op.tiles}
            effect = " with zeros" if how == "pad" else ", which leaves out the rest"
            yield Fix(f"{how} {side} from {given} to {size}{effect}, in new tiles", op.replace(**tiles))


def rescaled(op: Mma) -> Iterator[Fix]:
    kind = _known(op)
    if op.kind:
        yield Fix("leave out kind, so that it follows from the tiles", op.replace(kind=None))
    if kind is None:
        return
    given = ["ue4m3" if tile.dtype == "e4m3" else tile.dtype for tile in (op.a_scale, op.b_scale) if tile]
    path, is_sparse = path_of(op, kind), op.metadata is not None
    for dtype, block in sorted(kind.scales, key=lambda scale: scale[0] not in given):
        with suppress(LayoutError):
            size = block << is_sparse
            tiles = {
                role: _standard(op, role, kind, extents_of(op), path, dtype=dtype, block=size)
                for role in ("a_scale", "b_scale")
            }
            yield Fix(f"give a and b {dtype} scales in blocks of {size}", op.replace(**tiles))
    yield Fix(
        "leave out the scales, which multiplies unscaled values", op.replace(a_scale=None, b_scale=None, kind=None)
    )
