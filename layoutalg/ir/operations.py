"""What a user asks for. An operation is only well formed when built; whether it is legal is `check`'s question."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs

from layoutalg._pickles import migrated, pickled_from
from layoutalg.diagnostics.arguments import choose, flag, integer, shown
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.ir.index import CTA, THREAD, Variable
from layoutalg.ir.naming import fresh_name, with_names
from layoutalg.ir.row_bounds import RowBounds
from layoutalg.tiles import GmemTile, Tile
from layoutalg.tiles.tile import is_whole, view_source
from layoutalg.tiles.views import buffer_name

REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
KINDS = ("f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4")
OPERATIONS: dict[str, type[Operation]] = {}  # by the class's name, which is its "type" in JSON
_ROUTES = ("registers", "tma")
_ROUTE_OF_FLAG = {"multicast": "tma", "leader": "tma"}  # the options that only one route has


def _one_of(
    names: tuple[str, ...], what: str, aliases: Mapping[str, str] | None = None
) -> dict[str, Any]:
    choices = {name: name for name in names}
    return {
        "converter": lambda name: None if name is None else choose(name, choices, what, aliases)
    }


def _flag(what: str) -> dict[str, Any]:
    return {
        "converter": lambda value: value if value is True or value is False else flag(value, what)
    }


def _accumulate(value: Any) -> bool | Variable:
    if not isinstance(value, Variable):
        return flag(value, "accumulate")
    if value in (THREAD, CTA) or buffer_name(value.name) is None:
        raise BAD_ARGUMENT.error(f"accumulate needs a name other than {value.name!r}")
    return value


def _extremum(name: str) -> str:
    return choose(name, {"min": "min", "max": "max"}, "row reduction")


def _cta_group(value: Any) -> int:
    group = integer(value, "cta_group")
    if group not in (1, 2):
        raise BAD_ARGUMENT.error(f"cta_group is 1 or 2, not {group}")
    return group


def _unnamed_buffers(ops: Iterable[Operation]) -> list[int]:
    """A number for each unnamed operand, in order. Views of one tile are one buffer, and have one number."""
    numbers: dict[int, int] = {}
    unnamed = (tile for op in ops for tile in op.tiles.values() if tile.name is None)
    return [numbers.setdefault(id(tile.storage), len(numbers)) for tile in unnamed]


class _Printer:
    """Writes operations as Python. An unnamed tile that is used again is bound with `:=`, and so stays one buffer."""

    def __init__(self, ops: Iterable[Operation]) -> None:
        self._uses = Counter(
            id(tile.storage) for op in ops for tile in op.tiles.values() if tile.name is None
        )
        self._variables: dict[int, str] = {}

    def operation(self, op: Any) -> str:
        arguments = [
            self._argument(value)
            if field.default is attrs.NOTHING
            else f"{field.name}={self._argument(value)}"
            for field in attrs.fields(type(op))
            if (value := getattr(op, field.name)) != field.default
        ]
        return f"{type(op).__name__}({', '.join(arguments)})"

    def _argument(self, value: object) -> str:
        if not isinstance(value, Tile) or self._uses[buffer := id(value.storage)] < 2:
            return repr(value)
        view = view_source(value)
        if buffer in self._variables:
            return self._variables[buffer] + view
        variable = self._variables[buffer] = f"tile_{len(self._variables)}"
        return f"({variable} := {value.parent!r}){view}"


@pickled_from("layoutalg")
class Operation:
    """A `Copy`, an `Mma`, a `Reduction` or a `ReduceLoad`.

    Views of one unnamed tile are one buffer, and two unnamed tiles are two, however alike. `==` and `repr` keep that.

    >>> from layoutalg import SmemTile
    >>> tile = SmemTile((8, 8), "f32")
    >>> Copy(tile.T, tile)
    Copy((tile_0 := SmemTile((8, 8), 'f32')).T, tile_0)
    >>> Copy(tile.T, tile) == Copy(tile.T, SmemTile((8, 8), "f32"))
    False
    """

    __slots__ = ()

    ROLES: ClassVar[tuple[str, ...]]
    OPTIONAL: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        OPERATIONS[cls.__name__] = cls

    def __attrs_post_init__(self) -> None:
        for role in self.ROLES:
            tile = getattr(self, role)
            if not (role in self.OPTIONAL if tile is None else isinstance(tile, Tile)):
                given = f"an array of shape {tile.shape}" if hasattr(tile, "shape") else shown(tile)
                raise BAD_ARGUMENT.error(
                    f"{type(self).__name__}'s {role} must be a tile, not {given}"
                )

    @property
    def tiles(self) -> dict[str, Tile]:
        """The operands that were given, by the names of their arguments."""
        return {role: tile for role in self.ROLES if (tile := getattr(self, role)) is not None}

    @property
    def reads(self) -> tuple[Tile, ...]:
        return tuple(
            tile
            for role, tile in self.tiles.items()
            if role not in self._written() or self._accumulates()
        )

    @property
    def writes(self) -> tuple[Tile, ...]:
        return tuple(getattr(self, role) for role in self._written())

    @property
    def flags(self) -> tuple[str, ...]:
        """The names of its choices that are left to run time."""
        return ()

    def _own_variables(self) -> dict[str, range]:
        """What each of its run-time values can be, apart from the starts of its views."""
        return dict.fromkeys(self.flags, range(2))

    def _written(self) -> tuple[str, ...]:
        return ("dst",)

    def _accumulates(self) -> bool:
        """Whether it also reads what it writes."""
        return False

    def _row_bounds(self) -> RowBounds | None:
        return None

    def _is_for_pair(self) -> bool:
        """Whether its own options ask for two CTAs, whatever its tiles do."""
        return False

    def replace(self, **changes: Any) -> Self:
        """This operation with some arguments changed."""
        this: Any = self
        if unknown := changes.keys() - attrs.fields_dict(this.__class__).keys():
            raise BAD_ARGUMENT.error(f"{type(self).__name__} has no argument {min(unknown)!r}")
        changed: Self = attrs.evolve(this, **changes)
        return changed

    def map_tiles(self, change: Callable[[Tile], Tile]) -> Self:
        return self.replace(**{role: change(tile) for role, tile in self.tiles.items()})

    def _key(self) -> tuple[Any, ...]:
        this: Any = self
        return type(self), *attrs.astuple(this, recurse=False), *_unnamed_buffers([self])

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Operation) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return _Printer([self]).operation(self)


@migrated
@attrs.frozen(repr=False, eq=False)
class Copy(Operation):
    """`dst[i] = src[i]`, or `dst[i] = reduce(dst[i], src[i])`, once for each logical element.

    Shared memory to TMEM means `tcgen05.cp`, unless `via="registers"`. Every other copy goes through registers,
    unless `via="tma"`, which joins global and shared memory. Two kinds of TMA load are for a pair of CTAs. With
    `multicast` each CTA loads half of the tile, and both get all of it. With `leader` both CTAs' bytes are counted at
    the even one's mbarrier, so that it alone waits.

    With `rows`, only the rows between two run-time bounds are copied, through registers, and the others of `dst` keep
    their values. A store to TMEM may have to load the cells around what it writes, and store them back. `exclusive`
    vouches that no other warpgroup uses those meanwhile.
    """

    ROLES = ("src", "dst")

    src: Tile
    dst: Tile
    reduce: str | None = attrs.field(
        default=None, **_one_of(REDUCTIONS, "reduction", {"sum": "add"})
    )
    via: str | None = attrs.field(default=None, **_one_of(_ROUTES, "route"))
    multicast: bool = attrs.field(default=False, kw_only=True, **_flag("multicast"))
    leader: bool = attrs.field(default=False, kw_only=True, **_flag("leader"))
    rows: RowBounds | None = attrs.field(default=None, kw_only=True)
    exclusive: bool = attrs.field(default=False, kw_only=True, **_flag("exclusive"))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.rows is not None:
            self._check_rows(self.rows)
        for flag_name, route in _ROUTE_OF_FLAG.items():
            if getattr(self, flag_name) and self.via != route:
                raise BAD_ARGUMENT.error(f'{flag_name}=True needs via="{route}"')

    def _check_rows(self, rows: RowBounds) -> None:
        if not isinstance(rows, RowBounds):
            raise BAD_ARGUMENT.error(
                f'rows must be a RowBounds, such as RowBounds("lo", "hi"), not {shown(rows)}'
            )
        if self.via not in (None, "registers"):
            raise BAD_ARGUMENT.error(
                f'a copy with row bounds goes through registers, so it takes no via="{self.via}"'
            )
        if self.dst.shape[0] % rows.multiple_of:
            raise BAD_ARGUMENT.error(
                f"bounds in steps of {rows.multiple_of} cannot reach row {self.dst.shape[0]}"
            )

    @property
    def tiles(self) -> dict[str, Tile]:
        return {"src": self.src, "dst": self.dst}

    def _own_variables(self) -> dict[str, range]:
        return self.rows.values(self.dst.shape[0]) if self.rows else {}

    def _accumulates(self) -> bool:
        return self.reduce is not None

    def _row_bounds(self) -> RowBounds | None:
        return self.rows

    def _is_for_pair(self) -> bool:
        return self.multicast or self.leader


@attrs.frozen(repr=False, eq=False)
class ReduceLoad(Operation):
    """`tcgen05.ld.red`: copies a TMEM matrix to the fragment `dst`, and each row's extreme to the fragment `rows`.

    For f32, `absolute` takes the extreme of the magnitudes. A NaN loses to a number, unless `propagate_nan`.
    """

    ROLES = ("src", "dst", "rows")

    src: Tile
    dst: Tile
    rows: Tile
    reduce: str = attrs.field(default="max", converter=_extremum)
    absolute: bool = attrs.field(default=False, kw_only=True, **_flag("absolute"))
    propagate_nan: bool = attrs.field(default=False, kw_only=True, **_flag("propagate_nan"))

    def _written(self) -> tuple[str, ...]:
        return ("dst", "rows")


@attrs.frozen(repr=False, eq=False)
class Mma(Operation):
    """`d (M, N) += a (M, K) @ b (K, N)`, or `=` without `accumulate`.

    With `metadata`, `a` is sparse and stored as (M, K/2). A K-major `b` is the `.T` of an (N, K) tile. The scales are
    (M, K/block) and (N, K/block). With `cta_group=2`, shapes are the pair's. `kind` is inferred from the types.
    `accumulate=Variable(name)` leaves that choice to run time: `name` is then an input, and is 0 or 1.
    """

    ROLES = ("d", "a", "b", "metadata", "a_scale", "b_scale")
    OPTIONAL = ("metadata", "a_scale", "b_scale")

    d: Tile
    a: Tile
    b: Tile
    accumulate: bool | Variable = attrs.field(default=True, converter=_accumulate)
    metadata: Tile | None = None
    a_scale: Tile | None = None
    b_scale: Tile | None = None
    cta_group: int = attrs.field(default=1, converter=_cta_group)
    kind: str | None = attrs.field(
        default=None, **_one_of(KINDS, "kind", {f"kind::{k}": k for k in KINDS})
    )
    negate_a: bool = attrs.field(default=False, kw_only=True, **_flag("negate_a"))
    negate_b: bool = attrs.field(default=False, kw_only=True, **_flag("negate_b"))
    saturate: bool = attrs.field(default=False, kw_only=True, **_flag("saturate"))

    @property
    def tiles(self) -> dict[str, Tile]:
        is_plain = self.metadata is None and self.a_scale is None and self.b_scale is None
        return {"d": self.d, "a": self.a, "b": self.b} if is_plain else super().tiles

    @property
    def flags(self) -> tuple[str, ...]:
        return (self.accumulate.name,) if isinstance(self.accumulate, Variable) else ()

    def _written(self) -> tuple[str, ...]:
        return ("d",)

    def _accumulates(self) -> bool:
        return self.accumulate is not False

    def _is_for_pair(self) -> bool:
        return self.cta_group == 2


def flags_of(ops: Iterable[Operation]) -> list[str]:
    return list(dict.fromkeys(name for op in ops for name in op.flags))


def row_bounds_of(op: Operation) -> RowBounds | None:
    return op._row_bounds()


def own_variables(op: Operation) -> dict[str, range]:
    """What each of an operation's flags and row bounds can be."""
    return op._own_variables()


def run_time_values(ops: Sequence[Operation]) -> dict[str, range]:
    """What each of a program's variables can be, in their order: the starts of slices, and then the others."""
    spans = (span for op in ops for tile in op.tiles.values() for span in tile.spans)
    starts = {span.dynamic.name: span.dynamic.starts for span in spans if span.dynamic}
    return starts | {name: values for op in ops for name, values in own_variables(op).items()}


def _operations(given: Iterable[Operation]) -> tuple[Operation, ...]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise BAD_ARGUMENT.error(f"a Kernel takes a list of operations, not {shown(given)}")
    operations = tuple(given)
    for at, operation in enumerate(operations):
        if not isinstance(operation, Operation):
            raise BAD_ARGUMENT.error(
                f"entry {at} of a Kernel must be an operation, not {shown(operation)}"
            )
    if not operations:
        raise BAD_ARGUMENT.error("a Kernel needs at least one operation")
    return operations


@pickled_from("layoutalg")
@attrs.frozen(repr=False, eq=False)
class Kernel:
    """Operations in order, on one warpgroup a CTA. Tiles of one name are one buffer.

    Memory is allocated, and waits, fences and barriers are placed, by the planner.
    """

    ops: tuple[Operation, ...] = attrs.field(converter=_operations)

    @classmethod
    def around(cls, op: Operation | Kernel) -> Kernel:
        """A whole kernel for one operation, which is how it is compiled and tested.

        Unnamed tiles take their argument's name. An operand `x` that is not in global memory is filled from a
        row-major global tile `x_in` where its old value matters, and is saved whole to `x_out` if it is written.
        """
        if not isinstance(op, Operation | Kernel):
            raise BAD_ARGUMENT.error(f"expected an operation or a Kernel, not {shown(op)}")
        return op if isinstance(op, Kernel) else cls(_harness(op))

    @property
    def tiles(self) -> dict[str, Tile]:
        """The whole tile behind each name, in order of first use."""
        found: dict[str, Tile] = {}
        for op in self.ops:
            for tile in op.tiles.values():
                if tile.name is not None and tile.name not in found:
                    found[tile.name] = tile.parent
        return found

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        return self.ops == other.ops and _unnamed_buffers(self.ops) == _unnamed_buffers(other.ops)

    def __hash__(self) -> int:
        return hash(self.ops)

    def __repr__(self) -> str:
        return f"Kernel([{', '.join(map(_Printer(self.ops).operation, self.ops))}])"


def cta_group_of(ops: Iterable[Operation]) -> int:
    """A program is for a pair of CTAs if any of its operations is, or if any tile is split between two."""
    for op in ops:
        if op._is_for_pair():
            return 2
        for tile in op.tiles.values():
            if tile.storage.cta_split is not None:
                return 2
    return 1


def inputs_of(op: Operation) -> list[Tile]:
    """The operands whose old value matters: those that are read, and those that are written only in part."""
    return [*op.reads, *(tile for tile in op.writes if row_bounds_of(op) or not is_whole(tile))]


def _harness(op: Operation) -> list[Operation]:
    """`op`, between the copies that feed it from global memory and drain it there."""
    op = with_names(op)
    taken = {tile.name for tile in op.tiles.values()}

    def on_chip(tiles: list[Tile]) -> list[Tile]:
        return list(
            {tile.name: tile.parent for tile in tiles if not isinstance(tile, GmemTile)}.values()
        )

    def mirror(tile: Tile, suffix: str, broadcast: bool = False) -> GmemTile:
        strides = (0,) * len(tile.shape) if broadcast else None
        return GmemTile(
            tile.shape, tile.dtype, strides=strides, name=fresh_name(f"{tile.name}_{suffix}", taken)
        )

    filled = on_chip(inputs_of(op))
    return [
        *(
            Copy(mirror(tile, "in", tile.storage.splat), tile)
            for tile in filled
            if tile.storage.value is None
        ),
        op,
        *(Copy(tile, mirror(tile, "out")) for tile in on_chip(list(op.writes))),
    ]
