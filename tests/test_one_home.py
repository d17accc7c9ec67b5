"""TMA is known in its own modules. Everything else reads what its instructions and routes declare."""

import ast
import re

from layoutalg.ir.features import TMA
from layoutalg.ir.instructions.base import INSTRUCTIONS
from pages import ROOT

NAMES = {name for name, kind in INSTRUCTIONS.items() if kind.TRAITS.feature is TMA}
NAMES |= {"TmaLoad", "TmaStore"}
HOMES = re.compile(
    r"""(.*[/_])?tma[/_.].*  # its own modules
    | layoutalg/verify/bulk_copies\.py
    | layoutalg/sim/.*
    | backends/layoutalg_mosaic/tensor_maps\.py | backends/layoutalg_cuda/host\.py""",
    re.VERBOSE,
)


def knows_tma(node):
    """Whether it uses one of TMA's instructions, or compares something with the route's name."""
    if isinstance(node, ast.Compare):
        return any(getattr(part, "value", None) == "tma" for part in ast.walk(node))
    return getattr(node, "attr", getattr(node, "id", None)) in NAMES


def test_only_its_own_modules_name_its_instructions_or_ask_for_its_route():
    knowing = {
        path.relative_to(ROOT).as_posix()
        for folder in ("layoutalg", "backends")
        for path in (ROOT / folder).rglob("*.py")
        if any(map(knows_tma, ast.walk(ast.parse(path.read_text("utf-8")))))
    }
    assert "layoutalg/planning/lowerings/tma/lowering.py" in knowing
    assert [name for name in sorted(knowing) if not HOMES.fullmatch(name)] == []
