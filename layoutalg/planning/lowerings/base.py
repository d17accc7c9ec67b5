"""What the planner asks of a lowering.

A lowering works in two steps. `check` searches: it applies the route's rules and decides how the
operation is done, without NumPy and without listing instructions. `expand` takes that decision and
lists the instructions. It leaves out the waits, fences and barriers between operations, which
follow from the instructions' effects.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from layoutalg import ir
from layoutalg.diagnostics import Problem
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.costs import DEFAULT_COSTS, CostModel, Spending
from layoutalg.hardware.targets import Target
from layoutalg.ir.naming import OperationT
from layoutalg.ir.operations import Operation
from layoutalg.tiles import GmemTile, SmemTile

DecisionT = TypeVar("DecisionT")
LoweringT = TypeVar("LoweringT", bound="Lowering[Any, Any]")
LOWERINGS: dict[type[Operation], list[Lowering[Any, Any]]] = {}


class Setting(NamedTuple):
    """What all operations of a program share.

    `scratch` is the bytes of shared memory that each may overwrite.

    `scratch_offered` is false for a bare operation that was given no budget. Scratch is a
    parameter of its generated function, so it takes none merely to coalesce its accesses.
    """

    target: Target
    cta_group: int
    warps: int
    scratch: int
    scratch_offered: bool = False
    costs: CostModel = DEFAULT_COSTS


class Choice(NamedTuple, Generic[DecisionT]):
    """What `check` found.

    `decision` is the lowering's own record, and is whole only if no problem is an error.
    """

    problems: list[Problem]
    decision: DecisionT | None = None


class RegisterFile:
    """The registers that hold each fragment so far, by name, and the first unused register."""

    def __init__(self) -> None:
        self.fragments: dict[str, tuple[int, ...]] = {}
        self.next_register = 0


class Expansion(NamedTuple):
    """One operation's instructions, their lines in `Plan.explain`, and the scratch they use.

    Their boxes are of `tensor_maps`, which are numbered from 0 in each expansion.
    """

    instructions: list[ir.Instruction]
    notes: Sequence[str] = ()
    scratch_bytes: int = 0
    tensor_maps: Sequence[ir.MapBinding] = ()


class Boxes(NamedTuple):
    """The operands that a route takes only as slices and transposes, and its name in messages."""

    route: str
    roles: Collection[str]


class Lowering(ABC, Generic[OperationT, DecisionT]):
    """One route from an operation to instructions. It holds no state."""

    # By memory, the bytes or columns that a buffer is rounded up to, where instructions reach past
    # a tile's end.
    PADDING: ClassVar[Mapping[str, int]] = {}
    # Whether the allocator must give all of an operation's TMEM tiles the same lane offset.
    SAME_LANE: ClassVar[bool] = False
    # Whether `check` or `expand` looks at `Setting.scratch`.
    USES_SCRATCH: ClassVar[bool] = False

    def takes(self, op: OperationT, target: Target) -> bool:
        """Whether this is the route of `op`. Of an operation's lowerings, at most one says so."""
        return True

    def boxes(self, op: OperationT) -> Boxes | None:
        """None if the route takes any view, such as a reshape or a broadcast."""
        return None

    @abstractmethod
    def check(self, op: OperationT, setting: Setting) -> Choice[DecisionT]:
        """Takes `op` as the user wrote it, perhaps unnamed, since messages speak of that."""

    @abstractmethod
    def expand(
        self,
        op: OperationT,
        decision: DecisionT,
        setting: Setting,
        registers: RegisterFile,
    ) -> Expansion:
        """Takes `op` with every tile named. Buffers' names come from it, not `decision`."""

    def spending(self, op: OperationT, decision: DecisionT, setting: Setting) -> Spending | None:
        """What the plan of the bare `op` would spend, if that is known without instructions.

        It includes the barrier that ends a plan which uses scratch. `op` is as `check` got it.
        With None, `price` expands the operation, and counts.
        """
        return None

    def alignment(self, op: OperationT, tile: GmemTile | SmemTile) -> int:
        """The alignment in bytes that the route needs of a buffer, whatever the tile asks."""
        return 1

    def needs_control(self, op: OperationT) -> bool:
        """Whether a kernel with `op` needs an mbarrier and a slot for its TMEM's address."""
        return any(tile.memory == "tmem" for tile in op.tiles.values())

    def needs_mbarrier(self, op: OperationT) -> bool:
        """Whether `op` can complete only at an mbarrier.

        A kernel gives it one of its own, through `signalling`.
        """
        return False

    def signalling(
        self,
        body: list[ir.Instruction],
        barrier: ir.Address,
        setting: Setting,
    ) -> list[ir.Instruction]:
        """An operation's instructions, changed to arrive at `barrier` when they finish."""
        raise BAD_ARGUMENT.error(
            "barrier= is for an MMA or a tcgen05.cp, or a TMA load; this operation has finished when it returns"
        )


def lowers(operation: type[Operation]) -> Callable[[type[LoweringT]], type[LoweringT]]:
    """Registers the lowering that it decorates."""

    def register(lowering: type[LoweringT]) -> type[LoweringT]:
        LOWERINGS.setdefault(operation, []).append(lowering())
        return lowering

    return register
