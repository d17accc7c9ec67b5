"""Plans as versioned JSON. docs/plan-json.md defines the format."""

from __future__ import annotations

import json
from typing import Any

import attrs

from layoutalg.diagnostics.rules.kernels import PLAN_FORMAT
from layoutalg.ir import instructions
from layoutalg.ir.index import Binary, Lookup, Variable
from layoutalg.ir.naming import name_of
from layoutalg.ir.operations import Kernel, Operation
from layoutalg.ir.plan import Plan, Step
from layoutalg.ir.program import Program
from layoutalg.ir.stored_operations import read_operations
from layoutalg.ir.typed_json import parsed, typed
from layoutalg.ir.validation import validate
from layoutalg.tiles import GmemTile, SmemTile, Tile

FORMAT, VERSION = "layoutalg.plan", 1
_PROGRAM_KEYS = ("instructions", "buffers", "inputs", "outputs", "variables", "target", "cta_group", "standalone")


def write(plan: Plan) -> str:
    tiles = {name_of(tile): tile for op in plan.operations for tile in op.tiles.values()}
    program = {key: value for key, value in _plain(plan.program).items() if key != "warps"}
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
    """A plan whose every field is valid, which has yet to be checked and verified."""
    document = parsed(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PLAN_FORMAT.error(f'the JSON is not a plan: it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION or type(version) is not int:
        raise PLAN_FORMAT.error(f"the plan has version {version!r}, and this release reads version {VERSION}")
    for key in (*_PROGRAM_KEYS, "tiles", "operations", "steps"):
        if key not in document:
            raise PLAN_FORMAT.error(f'the plan lacks "{key}"')
    program = typed(Program, {key: document[key] for key in attrs.fields_dict(Program) if key in document}, "")
    steps = typed(tuple[Step, ...], document["steps"], "steps")
    ops = read_operations(document["tiles"], document["operations"])
    if not ops or len(steps) != len(ops):
        raise PLAN_FORMAT.error(f"the plan has {len(ops)} operations and {len(steps)} steps")
    if len(ops) > 1 and not program.standalone:
        raise PLAN_FORMAT.error(f"standalone is false, which allows one operation, and the plan has {len(ops)}")
    plan = Plan(Kernel(ops) if program.standalone else ops[0], program, steps)
    validate(plan)
    return plan
