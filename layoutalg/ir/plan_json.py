"""Plans as versioned JSON. docs/plan-json.md defines the format."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs

from layoutalg.algebra.layout import Layout
from layoutalg.diagnostics import LayoutError
from layoutalg.diagnostics.rules.kernels import PLAN_FORMAT
from layoutalg.hardware.bits import from_raw
from layoutalg.hardware.dtypes import dtype_of
from layoutalg.ir import instructions
from layoutalg.ir.index import OPERATORS, WORD_MASK, Binary, Index, Lookup, Variable
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Copy, Kernel, Mma, Operation, ReduceLoad
from layoutalg.ir.plan import Plan, Step
from layoutalg.ir.program import Program
from layoutalg.tiles import DynamicSlice, Fragment, GmemTile, SmemTile, Splat, Tile, TmemTile

FORMAT, VERSION = "layoutalg.plan", 1
_OPERATIONS: dict[str, Any] = {kind.__name__: kind for kind in (Copy, Mma, ReduceLoad)}
_INSTRUCTIONS = {kind.__name__: kind for kind in vars(instructions).values() if hasattr(kind, "NAME")}


def write(plan: Plan) -> str:
    tiles = {name_of(tile): tile for op in plan.operations for tile in op.tiles.values()}
    program = _plain(plan.program)
    listed = program.pop("instructions")
    document = {
        "format": FORMAT,
        "version": VERSION,
        **program,
        "tiles": [_whole_tile(tile) for tile in tiles.values()],
        "operations": [_plain(op) for op in plan.operations],
        "steps": _plain(plan.steps),
        "instructions": listed,
    }

    def lines(value: Any) -> str:
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in value) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in document.items()) + "\n}"


def _plain(value: Any) -> Any:
    if isinstance(value, Variable):
        return value.name
    if isinstance(value, Binary):
        return [value.op, _plain(value.left), _plain(value.right)]
    if isinstance(value, Lookup):
        return ["lookup", list(value.table), _plain(value.index)]
    if isinstance(value, Tile):
        spans = [span._asdict() | {"dynamic": span.dynamic and span.dynamic._asdict()} for span in value.spans]
        return {"tile": value.name, "spans": spans}
    if isinstance(value, tuple):
        return [_plain(entry) for entry in value]
    if not attrs.has(type(value)):
        return value
    tag = {"type": type(value).__name__} if isinstance(value, instructions.Instruction | Operation) else {}
    return tag | {field.name: _plain(getattr(value, field.name)) for field in attrs.fields(type(value))}


def _whole_tile(tile: Tile) -> dict[str, Any]:
    storage, layout = tile.storage, tile.storage.layout
    return {
        "name": storage.name,
        "memory": storage.memory,
        "shape": storage.shape,
        "dtype": tile.dtype,
        "layout": {
            "inputs": list(zip(layout.inputs, layout.digits, strict=True)),
            **{part: getattr(layout, part) for part in ("outputs", "radices", "offset", "xor")},
        },
        "cta_split": storage.cta_split,
        "padded": storage.padded,
        "byte_offset": tile.byte_offset if isinstance(tile, SmemTile) else None,
        "alignment": tile.alignment if isinstance(tile, GmemTile) else None,
        "splat": storage.splat,
        "value_bits": storage.value,
    }


def read(text: str | bytes) -> Plan:
    """A well-formed plan, which has yet to be checked and verified."""
    try:
        document = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
    except (ValueError, TypeError, RecursionError) as error:
        raise PLAN_FORMAT.error(f"the text is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PLAN_FORMAT.error(f'the JSON is not a plan: it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise PLAN_FORMAT.error(f"the plan has version {version!r}, and this release reads version {VERSION}")
    try:
        tiles = {entry["name"]: _read_tile(entry) for entry in document["tiles"]}
        ops = [_read_operation(entry, tiles) for entry in document["operations"]]
        program = _typed(Program, {field.name: document[field.name] for field in attrs.fields(Program)}, "plan")
        steps = _typed(tuple[Step, ...], document["steps"], "steps")
    except LayoutError:
        raise
    except KeyError as error:
        raise PLAN_FORMAT.error(f"the plan lacks {error}, or does not know it") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise PLAN_FORMAT.error(f"the plan is malformed: {error}") from None
    if not ops or len(steps) != len(ops) or (len(ops) > 1 and not program.standalone):
        raise PLAN_FORMAT.error(f"the plan has {len(ops)} operations and {len(steps)} steps")
    return Plan(Kernel(ops) if program.standalone else ops[0], program, steps)


def _read_tile(entry: dict[str, Any]) -> Tile:
    import numpy as np

    parts = entry["layout"]
    layout = Layout(dict(parts["inputs"]), parts["outputs"], parts["radices"], parts["offset"], parts["xor"])
    memory, shape, dtype = entry["memory"], entry["shape"], entry["dtype"]
    name, split = _typed(str, entry["name"], "a tile's name"), entry["cta_split"]
    if memory == "registers":
        bits = entry["value_bits"]
        value = None if bits is None else from_raw(np.array(bits, np.uint64), dtype_of(dtype))
        return Fragment(shape, dtype, Splat() if entry["splat"] else layout, value=value, cta_split=split, name=name)
    if memory == "shared":
        pin = entry["byte_offset"]
        return SmemTile(
            shape, dtype, layout=layout, padded=entry["padded"], byte_offset=pin, cta_split=split, name=name
        )
    if memory == "tmem":
        return TmemTile(shape, dtype, layout=layout, cta_split=split, name=name)
    multimem = {"global": False, "multimem": True}[memory]
    return GmemTile(shape, dtype, layout=layout, multimem=multimem, alignment=entry["alignment"], name=name)


def _read_operation(entry: dict[str, Any], tiles: dict[str, Tile]) -> Operation:
    def view(operand: dict[str, Any]) -> Tile:
        spans = operand["spans"]
        tile = tiles[operand["tile"]].transpose(*(span["axis"] for span in spans))
        for axis, span in enumerate(spans):
            before, moving = (slice(None),) * axis, span["dynamic"]
            if moving is None:
                tile = tile[(*before, slice(span["start"], span["start"] + span["size"]))]
            else:
                tile = tile[(*before, slice(span["start"], None))][
                    (*before, DynamicSlice(**moving | {"size": span["size"]}))
                ]
        return tile

    arguments = {
        key: view(value) if isinstance(value, dict) else value for key, value in entry.items() if key != "type"
    }
    op: Operation = _OPERATIONS[entry["type"]](**arguments)
    return op


@lru_cache(maxsize=64)
def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in attrs.fields(kind)}


def _typed(kind: Any, value: Any, where: str) -> Any:
    """`value` as an instance of the annotation `kind`."""
    origin, options = get_origin(kind), get_args(kind)
    if kind == Index:
        return _read_index(value, where)
    if origin in (Union, UnionType):
        return _typed(_alternative(options, value), value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(options[0], entry, f"{where}[{at}]") for at, entry in enumerate(value))
    if origin is Literal and value in options:
        return value
    if origin is None and attrs.has(kind) and isinstance(value, dict):
        fields = dict(value)
        kind = _INSTRUCTIONS[fields.pop("type")] if kind is instructions.Instruction else kind
        return kind(**{name: _typed(_hints(kind)[name], entry, f"{where}.{name}") for name, entry in fields.items()})
    if type(value) is kind and not (kind is int and not 0 <= value < 1 << 64):
        return value
    raise PLAN_FORMAT.error(f"{where} cannot be {json.dumps(value)[:60]}")


def _alternative(options: Iterable[Any], value: Any) -> Any:
    kinds = [kind for kind in options if (kind is NoneType) == (value is None)] or list(options)
    matching = (
        kind for kind in kinds if attrs.has(kind) and isinstance(value, dict) and value.keys() == _hints(kind).keys()
    )
    return next(matching, kinds[0])


def _read_index(value: Any, where: str) -> Index:
    match value:
        case int() if type(value) is int and 0 <= value <= WORD_MASK:
            return value
        case str():
            return Variable(value)
        case ["lookup", table, index]:
            return Lookup(_typed(tuple[int, ...], table, where), _read_index(index, where))
        case [str(op), left, right] if op in OPERATORS:
            return Binary(op, _read_index(left, where), _read_index(right, where))
    raise PLAN_FORMAT.error(f"{where} is not an index expression: {json.dumps(value)[:60]}")
