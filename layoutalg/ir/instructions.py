"""The machine-level instructions of a plan. Each becomes one PTX instruction, or a short fixed sequence.

Registers are numbered, hold 32 bits and are written once. Narrow elements fill them from the low end.

An instruction declares all that the rest of the library knows of it. Its annotations say which fields are registers
that it reads or writes, and which values a stored plan may give the others. `effects` says what it does to memory.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, get_args, get_type_hints

import attrs

from layoutalg._pickles import GAINED, gained_fields
from layoutalg.hardware.memory import TMEM_COLUMN_ALIGNMENT, TMEM_COLUMNS, VECTOR_BYTES, WORD_BITS
from layoutalg.hardware.tensor_map import MAX_TRANSACTION_BYTES
from layoutalg.ir.effects import (
    Completion,
    ControlWord,
    Effect,
    MatrixRows,
    Mode,
    OperandView,
    Proxy,
    ThreadBytes,
    TmemCells,
)
from layoutalg.ir.index import Index, Variable
from layoutalg.ir.operations import KINDS


class Role(Enum):
    """What a field means, where its type does not say."""

    SOURCE = auto()
    RESULT = auto()
    CTA_GROUP = auto()


Register = int
Source = Annotated[Register, Role.SOURCE]
Sources = Annotated[tuple[Register, ...], Role.SOURCE]
Result = Annotated[Register, Role.RESULT]
Results = Annotated[tuple[Register, ...], Role.RESULT]
CtaGroup = Annotated[int, Role.CTA_GROUP]

Space = Literal["shared", "global", "multimem", "tmem"]
MatrixForm = Literal["m8n8.b16", "m8n8.trans.b16", "m16n16.trans.b8", "m16n8.trans.b8"]
TmemShape = Literal["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"]
Reduction = Literal["add", "min", "max", "and", "or", "xor"]
BulkSize = Annotated[int, range(VECTOR_BYTES, MAX_TRANSACTION_BYTES, VECTOR_BYTES)]
Word = Annotated[int, range(1 << WORD_BITS)]
Size = Annotated[int, (1, 2, 4, 8, 16)]
Num = Annotated[int, (1, 2, 4, 8, 16, 32, 64, 128)]
Column = Annotated[int, range(TMEM_COLUMNS)]
Columns = Annotated[int, (32, 64, 128, 256, 512)]

MOST_PENDING_GROUPS = 63
_ROWS_A_REGISTER = 8  # of ldmatrix and stmatrix
_SHAPE_FIELDS = 0x1F7E0000  # M and N, in an instruction descriptor
_TENSOR_CORE = Proxy.ASYNC, Completion.COMMIT
_MBARRIER, _SLOT = ControlWord(8), ControlWord(4)


@attrs.frozen
class Address:
    """A place in a buffer. `offset` is in bytes, or `(lane << 16) | column` in TMEM, and is added to the base."""

    space: Space
    buffer: str
    offset: Index


@attrs.frozen
class Jump:
    """`count * stride` bytes, multiplied in 64 bits. Neither is negative, and `count` is the same in every thread."""

    count: Index
    stride: Annotated[int, range((1 << 40) + 1)]


@attrs.frozen
class FarAddress(Address):
    """A place in a global or multimem buffer of more than 2 GiB: the base, plus every jump, plus `offset`."""

    jumps: tuple[Jump, ...]


@attrs.frozen
class SharedMatrix:
    """A shared-memory descriptor. Its value is `fields | ((address & 0x3FFFF) >> 4)`."""

    address: Address
    fields: Annotated[int, range(1 << 64)]


@attrs.frozen
class TensorBox:
    """A box of `Program.tensor_maps[map]`, which is a map of `buffer`. Coordinates are s32, dimension 0 first."""

    buffer: str
    map: int
    coordinates: tuple[Index, ...]


@attrs.frozen
class Instruction:
    """Threads for which `when` is 0 skip the instruction, and find its `results` undefined."""

    NAME: ClassVar[str]
    when: Index = attrs.field(default=1, kw_only=True)

    @property
    def opcode(self) -> str:
        """The name under which `Plan.counts` lists it."""
        return self.NAME

    @property
    def effects(self) -> tuple[Effect, ...]:
        """What it does to memory."""
        return ()


@attrs.frozen
class Constant(Instruction):
    """The same 32 bits in every thread."""

    NAME = "mov"
    result: Result
    value: Word


@attrs.frozen
class Permute(Instruction):
    """Byte `i` of the result is byte `(selector >> 4 * i) & 7` of the pair; `low` has bytes 0 to 3."""

    NAME = "prmt"
    result: Result
    low: Source
    high: Source
    selector: Index


@attrs.frozen
class Select(Instruction):
    """`if_true` in the threads where `condition` is not 0, and `if_false` in the others."""

    NAME = "selp"
    result: Result
    condition: Index
    if_true: Source
    if_false: Source


@attrs.frozen
class Insert(Instruction):
    """`base`, with the `width` bits at `to_bit` replaced by those of `source` at `from_bit`: a shift and a `bfi`."""

    NAME = "bfi"
    result: Result
    base: Source
    source: Source
    from_bit: Index
    to_bit: Index
    width: Annotated[int, range(1, WORD_BITS + 1)]


@attrs.frozen
class Extremum(Instruction):
    """The smaller or larger of two values. A NaN loses to a number, unless `propagate_nan`."""

    NAME = "minmax"
    result: Result
    left: Source
    right: Source
    reduce: Literal["min", "max"]
    dtype: Literal["f32", "s32", "u32"]
    propagate_nan: bool = False


@attrs.frozen
class Shuffle(Instruction):
    """`shfl.sync.idx`: `source`, as lane `lane` of the same warp holds it."""

    NAME = "shfl"
    result: Result
    source: Source
    lane: Index


@attrs.frozen
class MoveMatrix(Instruction):
    """`movmatrix`: transposes the 8x8 matrix of 16-bit elements that a warp holds in one register."""

    NAME = "movmatrix"
    result: Result
    source: Source


@attrs.frozen
class Load(Instruction):
    """Reads `size` (1, 2, 4, 8 or 16) aligned bytes. Fewer than 4 are extended with zeros."""

    NAME = "ld"
    results: Results
    address: Address
    size: Size

    @property
    def opcode(self) -> str:
        return f"ld.{self.address.space}"

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, ThreadBytes(self.size), Mode.READ),)


@attrs.frozen
class Store(Instruction):
    """Writes the low `size` bytes of `sources`. To a multimem buffer it is `multimem.st`, of at least 4 bytes."""

    NAME = "st"
    sources: Sources
    address: Address
    size: Size

    @property
    def opcode(self) -> str:
        return "multimem.st" if self.address.space == "multimem" else f"st.{self.address.space}"

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, ThreadBytes(self.size), Mode.WRITE),)


@attrs.frozen
class Reduce(Instruction):
    """`red` or `multimem.red` of the low `size` bytes of `sources`, taken as a vector of PTX's `dtype`."""

    NAME = "red"
    sources: Sources
    address: Address
    size: Size
    reduce: Reduction
    dtype: Annotated[str, ("b32", "b64", "u32", "s32", "u64", "s64", "f32", "f64", "f16", "bf16", "f16x2", "bf16x2")]

    @property
    def opcode(self) -> str:
        return "multimem.red" if self.address.space == "multimem" else f"red.{self.address.space}"

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, ThreadBytes(self.size), Mode.WRITE),)


@attrs.frozen
class LoadMatrix(Instruction):
    """`ldmatrix`. Lane `p` gives the address of row `p`; the number of results sets `.x1`, `.x2` or `.x4`."""

    NAME = "ldmatrix"
    results: Results
    address: Address
    form: MatrixForm

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, MatrixRows(_ROWS_A_REGISTER * len(self.results)), Mode.READ),)


@attrs.frozen
class StoreMatrix(Instruction):
    """`stmatrix`, with operands as for `LoadMatrix`."""

    NAME = "stmatrix"
    sources: Sources
    address: Address
    form: MatrixForm

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, MatrixRows(_ROWS_A_REGISTER * len(self.sources)), Mode.WRITE),)


@attrs.frozen
class TmemLoad(Instruction):
    """`tcgen05.ld.SHAPE.xNUM`, with `.pack::16b` if `packed`. `half_offset` is the immediate of 16x32bx2."""

    NAME = "tcgen05.ld"
    results: Results
    address: Address
    shape: TmemShape
    num: Num
    packed: bool = False
    half_offset: Column | None = None

    @property
    def effects(self) -> tuple[Effect, ...]:
        cells = TmemCells(self.shape, self.num, self.packed, self.half_offset)
        return (Effect(self.address, cells, Mode.READ, completion=Completion.TMEM_LOAD),)


@attrs.frozen
class TmemLoadReduce(Instruction):
    """`tcgen05.ld.red`: a load, whose `result` is also the minimum or maximum of the thread's `results`."""

    NAME = "tcgen05.ld.red"
    results: Results
    result: Result
    address: Address
    shape: TmemShape
    num: Num
    reduce: Literal["min", "max"]
    dtype: Literal["f32", "s32", "u32"]
    half_offset: Column | None = None
    absolute: bool = False
    propagate_nan: bool = False

    @property
    def effects(self) -> tuple[Effect, ...]:
        cells = TmemCells(self.shape, self.num, False, self.half_offset)
        return (Effect(self.address, cells, Mode.READ, completion=Completion.TMEM_LOAD),)


@attrs.frozen
class TmemStore(Instruction):
    """`tcgen05.st`, with operands as for `TmemLoad`."""

    NAME = "tcgen05.st"
    sources: Sources
    address: Address
    shape: TmemShape
    num: Num
    packed: bool = False
    half_offset: Column | None = None

    @property
    def effects(self) -> tuple[Effect, ...]:
        cells = TmemCells(self.shape, self.num, self.packed, self.half_offset)
        return (Effect(self.address, cells, Mode.WRITE, completion=Completion.TMEM_STORE),)


@attrs.frozen
class TmemCopy(Instruction):
    """`tcgen05.cp`. `shape`, `multicast` and `decompress` are PTX's: "32x128b", "warpx4", "b8x16.b4x16_p64"."""

    NAME = "tcgen05.cp"
    address: Address
    source: SharedMatrix
    shape: Annotated[str, ("128x256b", "128x128b", "64x128b", "32x128b", "4x256b")]
    multicast: Annotated[str, ("warpx2::02_13", "warpx2::01_23", "warpx4")] | None = None
    decompress: Annotated[str, ("b8x16.b4x16_p64", "b8x16.b6x16_p32")] | None = None
    cta_group: CtaGroup = 1

    @property
    def effects(self) -> tuple[Effect, ...]:
        written = OperandView("dst", TMEM_COLUMN_ALIGNMENT)
        return _tensor_core_read(self.source, "src"), Effect(self.address, written, Mode.WRITE, *_TENSOR_CORE)


@attrs.frozen
class TmemMma(Instruction):
    """`tcgen05.mma`; `.sp` if it has `metadata`; `.block_scale.block16` or `.block32` if it has a `scale_block`."""

    NAME = "tcgen05.mma"
    kind: Annotated[str, KINDS]
    d: Address
    a: Address | SharedMatrix
    b: SharedMatrix
    descriptor: Word
    accumulate: bool | Variable
    metadata: Address | None = None
    a_scale: Address | None = None
    b_scale: Address | None = None
    scale_block: Annotated[int, (16, 32)] | None = None
    cta_group: CtaGroup = 1

    @property
    def effects(self) -> tuple[Effect, ...]:
        inputs = {"a": self.a, "b": self.b, "metadata": self.metadata, "a_scale": self.a_scale, "b_scale": self.b_scale}
        reads = (_tensor_core_read(operand, role) for role, operand in inputs.items() if operand is not None)
        chain = self.d, self.kind, self.descriptor & _SHAPE_FIELDS  # MMAs of one shape on one accumulator keep order
        return *reads, Effect(self.d, OperandView("d"), Mode.ACCUMULATE, *_TENSOR_CORE, chain)


@attrs.frozen
class TmemAllocate(Instruction):
    """`tcgen05.alloc`, which writes the allocation's address to `slot`."""

    NAME = "tcgen05.alloc"
    slot: Address
    columns: Columns
    cta_group: CtaGroup = 1

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.slot, _SLOT, Mode.WRITE),)


@attrs.frozen
class TmemRelinquish(Instruction):
    """Gives up the right to allocate, so that other CTAs can."""

    NAME = "tcgen05.relinquish_alloc_permit"
    cta_group: CtaGroup = 1


@attrs.frozen
class TmemLocate(Instruction):
    """Reads the allocation's address from `slot`. From here on, a TMEM buffer's base is that plus its `offset`."""

    NAME = "ld.shared"
    slot: Address

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.slot, _SLOT, Mode.READ),)


@attrs.frozen
class TmemFree(Instruction):
    """`tcgen05.dealloc` of the allocation that `TmemLocate` read."""

    NAME = "tcgen05.dealloc"
    columns: Columns
    cta_group: CtaGroup = 1


@attrs.frozen
class TmemWait(Instruction):
    """Waits for all the warp's earlier TMEM loads, or stores."""

    NAME = "tcgen05.wait"
    access: Literal["ld", "st"]


@attrs.frozen
class TmemFence(Instruction):
    """Ties the thread's `tcgen05` instructions to the synchronisation that follows it, or precedes it."""

    NAME = "tcgen05.fence"
    side: Literal["before_thread_sync", "after_thread_sync"]


@gained_fields
@attrs.frozen
class ProxyFence(Instruction):
    """Orders the thread's earlier accesses to shared memory before those of the tensor core and TMA.

    With `all_spaces` it has no `.shared::cta`, and covers global memory too.
    """

    NAME = "fence.proxy.async"
    all_spaces: bool = attrs.field(default=False, kw_only=True, metadata=GAINED)


@attrs.frozen
class Barrier(Instruction):
    """A named barrier of the program's warps alone, or `barrier.cluster` arrive (release) and wait (acquire)."""

    NAME = "bar"
    scope: Literal["warpgroup", "cluster"] = "warpgroup"


@attrs.frozen
class MbarrierInit(Instruction):
    """Sets up the 8 bytes at `address` as an mbarrier, each of whose phases takes `arrivals`."""

    NAME = "mbarrier.init"
    address: Address
    arrivals: Annotated[int, range(1, 1 << 20)] = 1

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, _MBARRIER, Mode.WRITE),)


@attrs.frozen
class Commit(Instruction):
    """`tcgen05.commit`. With `cta_group` 2 it arrives at `address` in both CTAs."""

    NAME = "tcgen05.commit"
    address: Address
    cta_group: CtaGroup = 1

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, _MBARRIER, Mode.WRITE),)


@attrs.frozen
class MbarrierWait(Instruction):
    """Spins on `mbarrier.try_wait.parity` until the phase of this parity is complete."""

    NAME = "mbarrier.try_wait"
    address: Address
    parity: Annotated[int, (0, 1)]

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, _MBARRIER, Mode.READ),)


@attrs.frozen
class MbarrierExpect(Instruction):
    """`mbarrier.arrive.expect_tx`: arrives once, and makes the phase wait for `size` more bytes."""

    NAME = "mbarrier.arrive.expect_tx"
    address: Address
    size: Annotated[int, range(1, MAX_TRANSACTION_BYTES + 1)]

    @property
    def effects(self) -> tuple[Effect, ...]:
        return (Effect(self.address, _MBARRIER, Mode.WRITE),)


@attrs.frozen
class TensorLoad(Instruction):
    """`cp.async.bulk.tensor` from global to shared memory, which counts its bytes at the mbarrier `barrier`.

    With `multicast` it writes `address`, and counts at `barrier`, in both CTAs of the pair (mask 3). With `leader` it
    is `.cta_group::2`: it writes its own CTA, and counts at `barrier` in the even one. It never has both.
    """

    NAME = "cp.async.bulk.tensor"
    address: Address
    source: TensorBox
    barrier: Address
    multicast: bool = False
    leader: bool = False

    @property
    def effects(self) -> tuple[Effect, ...]:
        return _bulk_effects(Address("global", self.source.buffer, 0), self.address, Completion.TRANSACTION)


@attrs.frozen
class TensorStore(Instruction):
    """`cp.async.bulk.tensor` from shared to global memory, or `cp.reduce.async.bulk.tensor` in the map's type."""

    NAME = "cp.async.bulk.tensor"
    destination: TensorBox
    address: Address
    reduce: Reduction | None = None

    @property
    def opcode(self) -> str:
        return "cp.reduce.async.bulk.tensor" if self.reduce else self.NAME

    @property
    def effects(self) -> tuple[Effect, ...]:
        return _bulk_effects(self.address, Address("global", self.destination.buffer, 0), Completion.BULK_GROUP)


@attrs.frozen
class BulkLoad(Instruction):
    """`cp.async.bulk` of `size` contiguous bytes from global memory. The other fields are as for `TensorLoad`."""

    NAME = "cp.async.bulk"
    address: Address
    source: Address
    size: BulkSize
    barrier: Address
    multicast: bool = False

    @property
    def effects(self) -> tuple[Effect, ...]:
        return _bulk_effects(self.source, self.address, Completion.TRANSACTION)


@attrs.frozen
class BulkStore(Instruction):
    """`cp.async.bulk` of `size` contiguous bytes to global memory, or `cp.reduce.async.bulk` in PTX's `dtype`."""

    NAME = "cp.async.bulk"
    destination: Address
    address: Address
    size: BulkSize
    reduce: Reduction | None = None
    dtype: Annotated[str, ("b32", "b64", "u32", "s32", "u64", "s64", "f32", "f64", "f16", "bf16")] | None = None

    @property
    def opcode(self) -> str:
        return "cp.reduce.async.bulk" if self.reduce else self.NAME

    @property
    def effects(self) -> tuple[Effect, ...]:
        return _bulk_effects(self.address, self.destination, Completion.BULK_GROUP)


@attrs.frozen
class BulkCommit(Instruction):
    """Makes a group of the thread's TMA stores since the last one."""

    NAME = "cp.async.bulk.commit_group"


@attrs.frozen
class BulkWait(Instruction):
    """Waits for all the thread's groups but the newest `pending`. With `read`, only until their sources are read."""

    NAME = "cp.async.bulk.wait_group"
    pending: Annotated[int, range(MOST_PENDING_GROUPS + 1)] = 0
    read: bool = False


TmaLoad = TensorLoad | BulkLoad
TmaStore = TensorStore | BulkStore


def uses_tma(instruction: Instruction) -> bool:
    """Whether it is one of TMA's, which a backend gets only if it declares `Capabilities.tma`."""
    if isinstance(instruction, ProxyFence):
        return instruction.all_spaces
    return isinstance(instruction, TmaLoad | TmaStore | MbarrierExpect | BulkCommit | BulkWait)


def _bulk_effects(source: Address, destination: Address, completion: Completion) -> tuple[Effect, ...]:
    return (
        Effect(source, OperandView("src"), Mode.READ, Proxy.ASYNC, completion),
        Effect(destination, OperandView("dst"), Mode.WRITE, Proxy.ASYNC, completion),
    )


def _tensor_core_read(operand: Address | SharedMatrix, role: str) -> Effect:
    address = operand.address if isinstance(operand, SharedMatrix) else operand
    return Effect(address, OperandView(role), Mode.READ, *_TENSOR_CORE)


def roles_of(instruction: Instruction) -> dict[str, Role]:
    """The fields that have a role."""
    kind: type = type(instruction)
    return _declared_roles(kind)


@lru_cache(maxsize=256)
def _declared_roles(kind: type) -> dict[str, Role]:
    hints = get_type_hints(kind, include_extras=True)
    return {name: note for name, hint in hints.items() for note in get_args(hint) if isinstance(note, Role)}


def _registers(instruction: Instruction, wanted: Role) -> tuple[Register, ...]:
    registers: tuple[Register, ...] = ()
    for name, role in roles_of(instruction).items():
        if role is wanted:
            held = getattr(instruction, name)
            registers += tuple(held) if isinstance(held, tuple | list) else (held,)
    return registers


def results_of(instruction: Instruction) -> tuple[Register, ...]:
    """The registers that `instruction` writes."""
    return _registers(instruction, Role.RESULT)


def sources_of(instruction: Instruction) -> tuple[Register, ...]:
    """The registers that `instruction` reads."""
    return _registers(instruction, Role.SOURCE)


def with_offsets(record: Any, change: Callable[[Index], Any]) -> Any:
    """An instruction, or a part of one, with `change` applied to the offset of each of its addresses, in order."""
    if isinstance(record, Address):
        return attrs.evolve(record, offset=change(record.offset))
    fields = attrs.asdict(record, recurse=False).items()
    moved = {name: with_offsets(part, change) for name, part in fields if isinstance(part, Address | SharedMatrix)}
    return attrs.evolve(record, **moved)
