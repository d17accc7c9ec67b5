"""The machine-level instructions of a plan. Each is one PTX instruction, run by a warpgroup of 128 threads.

Registers are numbered, hold 32 bits and are written once. Narrow elements fill them from the low end.
"""

from __future__ import annotations

from typing import ClassVar, Literal

import attrs

from layoutalg.ir.index import Index

Register = int
Space = Literal["shared", "global", "multimem", "tmem"]
MatrixForm = Literal["m8n8.b16", "m8n8.trans.b16", "m16n16.trans.b8", "m16n8.trans.b8"]
TmemShape = Literal["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"]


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
    stride: int


@attrs.frozen
class FarAddress(Address):
    """A place in a global or multimem buffer of more than 2 GiB: the base, plus every jump, plus `offset`."""

    jumps: tuple[Jump, ...]


@attrs.frozen
class SharedMatrix:
    """A shared-memory descriptor. Its value is `fields | ((address & 0x3FFFF) >> 4)`."""

    address: Address
    fields: int


@attrs.frozen
class Instruction:
    """Threads for which `when` is 0 skip the instruction, and find its `results` undefined."""

    NAME: ClassVar[str]
    when: Index = attrs.field(default=1, kw_only=True)

    @property
    def opcode(self) -> str:
        """The name under which `Plan.counts` lists it."""
        return self.NAME


@attrs.frozen
class Constant(Instruction):
    """The same 32 bits in every thread."""

    NAME = "mov"
    result: Register
    value: int


@attrs.frozen
class Permute(Instruction):
    """Byte `i` of the result is byte `(selector >> 4 * i) & 7` of the pair; `low` has bytes 0 to 3."""

    NAME = "prmt"
    result: Register
    low: Register
    high: Register
    selector: Index


@attrs.frozen
class Select(Instruction):
    """`if_true` in the threads where `condition` is not 0, and `if_false` in the others."""

    NAME = "selp"
    result: Register
    condition: Index
    if_true: Register
    if_false: Register


@attrs.frozen
class Insert(Instruction):
    """`base`, with the `width` bits at `to_bit` replaced by those of `source` at `from_bit`: a shift and a `bfi`."""

    NAME = "bfi"
    result: Register
    base: Register
    source: Register
    from_bit: Index
    to_bit: Index
    width: int


@attrs.frozen
class Extremum(Instruction):
    """The smaller or larger of two values. A NaN loses to a number, unless `propagate_nan`."""

    NAME = "minmax"
    result: Register
    left: Register
    right: Register
    reduce: Literal["min", "max"]
    dtype: Literal["f32", "s32", "u32"]
    propagate_nan: bool = False


@attrs.frozen
class Shuffle(Instruction):
    """`shfl.sync.idx`: `source`, as lane `lane` of the same warp holds it."""

    NAME = "shfl"
    result: Register
    source: Register
    lane: Index


@attrs.frozen
class MoveMatrix(Instruction):
    """`movmatrix`: transposes the 8x8 matrix of 16-bit elements that a warp holds in one register."""

    NAME = "movmatrix"
    result: Register
    source: Register


@attrs.frozen
class Load(Instruction):
    """Reads `size` (1, 2, 4, 8 or 16) aligned bytes. Fewer than 4 are extended with zeros."""

    NAME = "ld"
    results: tuple[Register, ...]
    address: Address
    size: int

    @property
    def opcode(self) -> str:
        return f"ld.{self.address.space}"


@attrs.frozen
class Store(Instruction):
    """Writes the low `size` bytes of `sources`. To a multimem buffer it is `multimem.st`, of at least 4 bytes."""

    NAME = "st"
    sources: tuple[Register, ...]
    address: Address
    size: int

    @property
    def opcode(self) -> str:
        return "multimem.st" if self.address.space == "multimem" else f"st.{self.address.space}"


@attrs.frozen
class Reduce(Instruction):
    """`red` or `multimem.red` of the low `size` bytes of `sources`, taken as a vector of `dtype`.

    `dtype` is PTX's: b32, b64, u32, s32, u64, s64, f32, f64, f16, bf16, f16x2 or bf16x2.
    """

    NAME = "red"
    sources: tuple[Register, ...]
    address: Address
    size: int
    reduce: Literal["add", "min", "max", "and", "or", "xor"]
    dtype: str

    @property
    def opcode(self) -> str:
        return "multimem.red" if self.address.space == "multimem" else f"red.{self.address.space}"


@attrs.frozen
class LoadMatrix(Instruction):
    """`ldmatrix`. Lane `p` gives the address of row `p`; the number of results sets `.x1`, `.x2` or `.x4`."""

    NAME = "ldmatrix"
    results: tuple[Register, ...]
    address: Address
    form: MatrixForm


@attrs.frozen
class StoreMatrix(Instruction):
    """`stmatrix`, with operands as for `LoadMatrix`."""

    NAME = "stmatrix"
    sources: tuple[Register, ...]
    address: Address
    form: MatrixForm


@attrs.frozen
class TmemLoad(Instruction):
    """`tcgen05.ld.SHAPE.xNUM`, with `.pack::16b` if `packed`. `half_offset` is the immediate of 16x32bx2."""

    NAME = "tcgen05.ld"
    results: tuple[Register, ...]
    address: Address
    shape: TmemShape
    num: int
    packed: bool = False
    half_offset: int | None = None


@attrs.frozen
class TmemLoadReduce(Instruction):
    """`tcgen05.ld.red`: a load, whose `result` is also the minimum or maximum of the thread's `results`."""

    NAME = "tcgen05.ld.red"
    results: tuple[Register, ...]
    result: Register
    address: Address
    shape: TmemShape
    num: int
    reduce: Literal["min", "max"]
    dtype: Literal["f32", "s32", "u32"]
    half_offset: int | None = None
    absolute: bool = False
    propagate_nan: bool = False


@attrs.frozen
class TmemStore(Instruction):
    """`tcgen05.st`, with operands as for `TmemLoad`."""

    NAME = "tcgen05.st"
    sources: tuple[Register, ...]
    address: Address
    shape: TmemShape
    num: int
    packed: bool = False
    half_offset: int | None = None


@attrs.frozen
class TmemCopy(Instruction):
    """`tcgen05.cp`. `shape`, `multicast` and `decompress` are PTX's: "32x128b", "warpx4", "b8x16.b4x16_p64"."""

    NAME = "tcgen05.cp"
    address: Address
    source: SharedMatrix
    shape: str
    multicast: str | None = None
    decompress: str | None = None
    cta_group: int = 1


@attrs.frozen
class TmemMma(Instruction):
    """`tcgen05.mma`; `.sp` if it has `metadata`; `.block_scale.block16` or `.block32` if it has a `scale_block`."""

    NAME = "tcgen05.mma"
    kind: str
    d: Address
    a: Address | SharedMatrix
    b: SharedMatrix
    descriptor: int
    accumulate: bool
    metadata: Address | None = None
    a_scale: Address | None = None
    b_scale: Address | None = None
    scale_block: int | None = None
    cta_group: int = 1


@attrs.frozen
class TmemAllocate(Instruction):
    """`tcgen05.alloc`, which writes the allocation's address to `slot`."""

    NAME = "tcgen05.alloc"
    slot: Address
    columns: int
    cta_group: int = 1


@attrs.frozen
class TmemRelinquish(Instruction):
    """Gives up the right to allocate, so that other CTAs can."""

    NAME = "tcgen05.relinquish_alloc_permit"
    cta_group: int = 1


@attrs.frozen
class TmemLocate(Instruction):
    """Reads the allocation's address from `slot`. From here on, a TMEM buffer's base is that plus its `offset`."""

    NAME = "ld.shared"
    slot: Address


@attrs.frozen
class TmemFree(Instruction):
    """`tcgen05.dealloc` of the allocation that `TmemLocate` read."""

    NAME = "tcgen05.dealloc"
    columns: int
    cta_group: int = 1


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


@attrs.frozen
class ProxyFence(Instruction):
    """Makes the thread's earlier writes to shared memory visible to `tcgen05.mma` and `tcgen05.cp`."""

    NAME = "fence.proxy.async"


@attrs.frozen
class Barrier(Instruction):
    """A named barrier of this warpgroup alone, or `barrier.cluster` arrive (release) and wait (acquire)."""

    NAME = "bar"
    scope: Literal["warpgroup", "cluster"] = "warpgroup"


@attrs.frozen
class MbarrierInit(Instruction):
    """Sets up the 8 bytes at `address` as an mbarrier, each of whose phases takes `arrivals`."""

    NAME = "mbarrier.init"
    address: Address
    arrivals: int = 1


@attrs.frozen
class Commit(Instruction):
    """`tcgen05.commit`. With `cta_group` 2 it arrives at `address` in both CTAs."""

    NAME = "tcgen05.commit"
    address: Address
    cta_group: int = 1


@attrs.frozen
class MbarrierWait(Instruction):
    """Spins on `mbarrier.try_wait.parity` until the phase of this parity is complete."""

    NAME = "mbarrier.try_wait"
    address: Address
    parity: int


def results_of(instruction: Instruction) -> tuple[Register, ...]:
    """The registers that `instruction` writes."""
    result = getattr(instruction, "result", None)
    return (*getattr(instruction, "results", ()), *(() if result is None else (result,)))
