"""What an `Mma`'s operands say of the whole: its kind, its extents and its data path."""

from __future__ import annotations

from layoutalg.algebra.digits import restrict
from layoutalg.hardware.kinds import KINDS, DataPath, Kind, data_paths
from layoutalg.ir.operations import Mma
from layoutalg.planning.tensor_core.windows import axis_of, without_xor

# For each operand: the memories that it can be in, and the axis that a pair of CTAs divides.
ROLES: dict[str, tuple[tuple[str, ...], int | None]] = {
    "d": (("tmem",), 0),
    "a": (("shared", "tmem"), 0),
    "b": (("shared",), 1),
    "metadata": (("tmem",), 0),
    "a_scale": (("tmem",), 0),
    "b_scale": (("tmem",), None),
}
_UNSCALED = {dtype: kind for kind in KINDS.values() if not kind.scales for dtype in kind.operands}


def extents_of(op: Mma) -> tuple[int, int, int]:
    """M and N as `d` has them, and the logical K as `a` has it."""
    m, n = op.d.shape
    return m, n, op.a.shape[1] << (op.metadata is not None)


def kind_of(op: Mma) -> Kind | None:
    """The kind that was asked for, or else the one that the types point to. It need not suit them all."""
    if op.kind is not None:
        return KINDS[op.kind]
    a, b = op.a.storage, op.b.storage
    kind = _UNSCALED.get(a.element.name) or _UNSCALED.get(b.element.name)
    scale = op.a_scale or op.b_scale
    if scale is None or kind is None or kind.name != "f8f6f4":
        return kind
    if a.element.name != "e2m1" or b.element.name != "e2m1" or b.padded:
        return KINDS["mxf8f6f4"]
    plain = scale.dtype == "ue8m0" and 32 * scale.shape[-1] == op.a.shape[-1]
    return KINDS["mxf4" if plain else "mxf4nvf4"]


def path_of(op: Mma, kind: Kind) -> DataPath:
    """The tallest path that divides M, unless D's first rows lie as a shorter one wants them."""
    paths = data_paths(op.cta_group, op.metadata is not None, bool(kind.scales))
    d, short = op.d, paths[-1]
    if d.shape[0] % (paths[0].height * op.cta_group):
        return short
    if short is not paths[0] and d.storage.memory == "tmem" and (layout := without_xor(d.storage.layout)):
        digits, start, count = axis_of(d, layout, 0)
        if digits != paths[0].rows and count >= paths[0].height:
            tall, low = restrict(digits, start, paths[0].height), restrict(digits, start, short.height)
            if low and low[1] == short.rows and not (tall and tall[1] == paths[0].rows):
                return short
    return paths[0]
