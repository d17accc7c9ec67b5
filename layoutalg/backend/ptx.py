"""Each instruction of a plan as inline PTX, for any language that can embed it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.hardware.memory import THREADS
from layoutalg.ir import instructions as ops
from layoutalg.ir.index import Binary, Index, Lookup, Variable, binary
from layoutalg.ir.program import Buffer

_IMMEDIATE_LIMIT = 1 << 31
_DESCRIPTOR_UNIT = 16  # bytes
_EVEN_RANK = "mov.u32 t, %cluster_ctarank; and.b32 t, t, 14;"
_PAIR_MASK = f".reg .b32 t; .reg .b16 pair; {_EVEN_RANK} shl.b32 t, 3, t; cvt.u16.u32 pair, t;"


class Pointer(NamedTuple):
    """A buffer's base plus `offset`: 64 bits for global and multimem buffers, and otherwise 32.

    To widen `offset`, extend its sign if `signed`, and otherwise with zeros. It is negative where a larger constant has
    been taken out of it, to be the instruction's immediate.
    """

    space: ops.Space
    buffer: str
    offset: Index
    signed: bool = True

    @property
    def wide(self) -> bool:
        return self.space in ("global", "multimem")


Operand: TypeAlias = ops.Register | Variable | Binary | Lookup | Pointer | ops.SharedMatrix | ops.TensorBox


class InlinePtx(NamedTuple):
    """In `text`, `$0`, `$1`, ... stand for the `results` and then the `operands`.

    An integer operand is a register; constants are in the text. A `SharedMatrix` is a 64-bit descriptor, and a
    `TensorBox` is the 64-bit generic address of its map. A `pure` instruction depends only on its operands, so it may
    be moved or dropped.
    """

    text: str
    results: tuple[ops.Register, ...]
    operands: tuple[Operand, ...]
    pure: bool


def pointer_to(address: ops.Address, buffers: Mapping[str, Buffer]) -> tuple[Pointer, int]:
    """`address` as a pointer, which neighbouring accesses share, and an immediate in bytes. TMEM has no immediates.

    The jumps of a `FarAddress` are in neither, and have yet to be added.
    """
    space, name, offset = address.space, address.buffer, address.offset
    if buffers[name].size >= _IMMEDIATE_LIMIT:
        return Pointer(space, name, offset, signed=False), 0
    if space != "tmem":
        match offset:
            case int():
                return Pointer(space, name, 0), offset
            case Binary("+", rest, int(immediate)) if immediate < _IMMEDIATE_LIMIT:
                return Pointer(space, name, rest), immediate
    return Pointer(space, name, offset), 0


def descriptor_of(matrix: ops.SharedMatrix, buffers: Mapping[str, Buffer]) -> tuple[Pointer, int, int]:
    """A descriptor as a pointer that its neighbours share, and constants for its low and high words.

    The low word is `((base & 0x3FFFF) + pointer.offset >> 4) + low`, with a shift that keeps the sign. No carry leaves
    the address field, since shared memory is smaller than it can count.
    """
    pointer, immediate = pointer_to(matrix.address, buffers)
    units, rest = divmod(immediate, _DESCRIPTOR_UNIT)
    high, low = divmod(matrix.fields, 1 << 32)
    return pointer._replace(offset=binary("+", pointer.offset, rest)), low + units, high


def inline_ptx(instruction: ops.Instruction, buffers: Mapping[str, Buffer], *, threads: int = THREADS) -> InlinePtx:
    """The PTX of `instruction`, without its `when`. `buffers` are the program's, by name, and so is `threads`.

    `Barrier`, `TmemLocate` and `TmemFree` use state that the backend keeps, as two more variables: `$barrier`, the
    warpgroup's barrier number, and `$tmem`, which `TmemLocate` sets through `$0`.

    >>> inline_ptx(ops.Shuffle(7, 3, Variable("thread")), {})
    InlinePtx(text='shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;', results=(7,), \
operands=(3, Variable(name='thread')), pure=False)
    """
    results = ops.results_of(instruction)
    writer = _Writer(buffers, 1 if isinstance(instruction, ops.TmemLocate) else len(results))
    pure = writer.arithmetic(instruction)
    text = pure or writer.access(instruction) or writer.tensor(instruction)
    text = text or writer.bulk(instruction) or writer.control(instruction, threads)
    if text is None:
        raise BAD_ARGUMENT.error(f"{instruction!r} is not an instruction of a plan")
    if writer.setup:
        text = _block(*writer.setup, text)
    return InlinePtx(text, results, tuple(writer.operands), pure is not None)


def _vector(names: Iterable[str]) -> str:
    return "{" + ", ".join(names) + "}"


def _block(*statements: str) -> str:
    return "{ " + " ".join(statements) + " }"


def _group(cta_group: int) -> str:
    return f"cta_group::{cta_group}"


class _Writer:
    """Spells one instruction, numbering its operands as they appear."""

    def __init__(self, buffers: Mapping[str, Buffer], results: int) -> None:
        self.buffers = buffers
        self.results = [f"${number}" for number in range(results)]
        self.operands: list[Operand] = []
        self.setup: list[str] = []  # statements that must come before the instruction

    def operand(self, operand: Operand) -> str:
        self.operands.append(operand)
        return f"${len(self.results) + len(self.operands) - 1}"

    def index(self, index: Index) -> str:
        if isinstance(index, int):
            return hex(index) if index > 0xFF else str(index)
        return self.operand(index)

    def at(self, address: ops.Address) -> str:
        pointer, immediate = pointer_to(address, self.buffers)
        start = self.operand(pointer)
        if isinstance(address, ops.FarAddress):
            start = self.after_jumps(start, address.jumps)
        return f"[{start}+{immediate}]" if immediate else f"[{start}]"

    def after_jumps(self, pointer: str, jumps: Iterable[ops.Jump]) -> str:
        """The jumps are summed before the pointer is added, so that ptxas can share that sum between accesses."""
        self.setup += [".reg .b64 far, count;", "mov.b64 far, 0;"]
        for jump in jumps:
            widen = "mov.b64" if isinstance(jump.count, int) else "cvt.u64.u32"
            self.setup += [
                f"{widen} count, {self.index(jump.count)};",
                f"mad.lo.u64 far, count, {jump.stride}, far;",
            ]
        self.setup.append(f"add.u64 far, far, {pointer};")
        return "far"

    def vector(self, registers: Iterable[ops.Register]) -> str:
        return _vector(map(self.operand, registers))

    def arithmetic(self, instruction: ops.Instruction) -> str | None:
        use, index = self.operand, self.index
        match instruction:
            case ops.Constant(_, value):
                return f"mov.b32 $0, {index(value & 0xFFFFFFFF)};"
            case ops.Permute(_, low, high, selector):
                return f"prmt.b32 $0, {use(low)}, {use(high)}, {index(selector)};"
            case ops.Select(_, condition, if_true, if_false):
                test = f"setp.ne.b32 p, {index(condition)}, 0;"
                return _block(".reg .pred p;", test, f"selp.b32 $0, {use(if_true)}, {use(if_false)}, p;")
            case ops.Insert(_, base, source, 0, to_bit, width):
                return f"bfi.b32 $0, {use(source)}, {use(base)}, {index(to_bit)}, {width};"
            case ops.Insert(_, base, source, from_bit, to_bit, width):
                shift = f"shr.u32 t, {use(source)}, {index(from_bit)};"
                return _block(".reg .b32 t;", shift, f"bfi.b32 $0, t, {use(base)}, {index(to_bit)}, {width};")
            case ops.Extremum(_, left, right, reduce, dtype, propagate_nan):
                return f"{reduce}{'.NaN' * propagate_nan}.{dtype} $0, {use(left)}, {use(right)};"
        return None

    def access(self, instruction: ops.Instruction) -> str | None:
        match instruction:
            case ops.Shuffle(_, source, lane):
                return f"shfl.sync.idx.b32 $0, {self.operand(source)}, {self.index(lane)}, 31, 0xffffffff;"
            case ops.MoveMatrix(_, source):
                return f"movmatrix.sync.aligned.m8n8.trans.b16 $0, {self.operand(source)};"
            case ops.Load(_, address, size):
                results = _vector(self.results) if size > 4 else "$0"
                return f"ld.{address.space}.{_data_type(size)} {results}, {self.at(address)};"
            case ops.Store(sources, address, size):
                opcode = f"st.{address.space}.{_data_type(size)}"
                if address.space == "multimem":  # only floats have vector forms, and a store keeps their bits
                    opcode = f"multimem.st.relaxed.sys.global.{_data_type(size, 'f32')}"
                at = self.at(address)
                return f"{opcode} {at}, {self.vector(sources) if size > 4 else self.operand(sources[0])};"
            case ops.Reduce():
                return self.reduction(instruction)
            case ops.LoadMatrix(results, address, form):
                count = len(results) // 2 if form.startswith("m16n16") else len(results)
                return f"ldmatrix.{_matrix_form(form, count)} {_vector(self.results)}, {self.at(address)};"
            case ops.StoreMatrix(sources, address, form):
                return f"stmatrix.{_matrix_form(form, len(sources))} {self.at(address)}, {self.vector(sources)};"
        return None

    def reduction(self, instruction: ops.Reduce) -> str:
        dtype, space = instruction.dtype, instruction.address.space
        at, words = self.at(instruction.address), [self.operand(source) for source in instruction.sources]
        values, setup = words, []
        if dtype.endswith("64"):
            values, setup = ["t"], [".reg .b64 t;", f"mov.b64 t, {_vector(words)};"]
        elif dtype.endswith("16"):
            halves = [f"h{number}" for number in range(2 * len(words))]
            values, setup = halves[: instruction.size // 2], [f".reg .b16 {', '.join(halves)};"]
            setup += [f"mov.b32 {_vector(halves[2 * n : 2 * n + 2])}, {word};" for n, word in enumerate(words)]
        if space == "multimem":
            opcode = f"multimem.red.relaxed.sys.global.{instruction.reduce}"
        else:
            opcode = f"red.{space}.{instruction.reduce}{'.noftz' if '16' in dtype else ''}"
        data = f"{dtype} {at}, {values[0]}" if len(values) == 1 else f"v{len(values)}.{dtype} {at}, {_vector(values)}"
        return _block(*setup, f"{opcode}.{data};") if setup else f"{opcode}.{data};"

    def tensor(self, instruction: ops.Instruction) -> str | None:
        match instruction:
            case ops.TmemLoad(_, address, shape, num, packed, half_offset):
                opcode = f"tcgen05.ld.sync.aligned.{shape}.x{num}{'.pack::16b' * packed}.b32"
                return f"{opcode} {_vector(self.results)}, {self.at(address)}{_half(half_offset)};"
            case ops.TmemLoadReduce(_, _, address, shape, num, reduce, dtype, half_offset, absolute, propagate_nan):
                how = f"{reduce}{'.abs' * absolute}{'.NaN' * propagate_nan}"
                opcode = f"tcgen05.ld.red.sync.aligned.{shape}.x{num}.{how}.{dtype}"
                *loaded, reduced = self.results
                return f"{opcode} {_vector(loaded)}, {reduced}, {self.at(address)}{_half(half_offset)};"
            case ops.TmemStore(sources, address, shape, num, packed, half_offset):
                opcode = f"tcgen05.st.sync.aligned.{shape}.x{num}{'.unpack::16b' * packed}.b32"
                return f"{opcode} {self.at(address)}{_half(half_offset)}, {self.vector(sources)};"
            case ops.TmemCopy(address, source, shape, multicast, decompress, cta_group):
                opcode = ".".join(filter(None, ("tcgen05.cp", _group(cta_group), shape, multicast, decompress)))
                return f"{opcode} {self.at(address)}, {self.operand(source)};"
            case ops.TmemMma():
                return self.mma(instruction)
        return None

    def mma(self, mma: ops.TmemMma) -> str:
        opcode = f"tcgen05.mma{'.sp' if mma.metadata else ''}.{_group(mma.cta_group)}.kind::{mma.kind}"
        if mma.scale_block:
            opcode += f".block_scale.block{mma.scale_block}"
        operands = [self.at(mma.d), self.at(mma.a) if isinstance(mma.a, ops.Address) else self.operand(mma.a)]
        operands.append(self.operand(mma.b))
        if mma.metadata:
            operands.append(self.at(mma.metadata))
        operands.append(f"{mma.descriptor:#010x}")
        operands += [self.at(scale) for scale in (mma.a_scale, mma.b_scale) if scale]
        if isinstance(mma.accumulate, Variable):
            self.setup += [".reg .pred adds;", f"setp.ne.b32 adds, {self.operand(mma.accumulate)}, 0;"]
            return f"{opcode} {', '.join(operands)}, adds;"
        return f"{opcode} {', '.join(operands)}, {int(mma.accumulate)};"

    def bulk(self, instruction: ops.Instruction) -> str | None:
        match instruction:
            case ops.TensorLoad() | ops.BulkLoad():
                return self.bulk_load(instruction)
            case ops.TensorStore(box, address, reduce):
                how = f"{len(box.coordinates)}d.global.shared::cta{f'.{reduce}' if reduce else ''}.tile.bulk_group"
                return f"{instruction.opcode}.{how} {self.box(box)}, {self.at(address)};"
            case ops.BulkStore(destination, address, size, reduce, dtype):
                opcode = f"{instruction.opcode}.global.shared::cta.bulk_group"
                if reduce:
                    opcode += f".{reduce}{'.noftz' * (reduce == 'add' and dtype in ('f16', 'bf16'))}.{dtype}"
                return f"{opcode} {self.at(destination)}, {self.at(address)}, {size};"
            case ops.MbarrierExpect(address, size):
                return f"mbarrier.arrive.expect_tx.shared.b64 _, {self.at(address)}, {size};"
            case ops.BulkCommit():
                return "cp.async.bulk.commit_group;"
            case ops.BulkWait(pending, read):
                return f"cp.async.bulk.wait_group{'.read' * read} {pending};"
        return None

    def box(self, box: ops.TensorBox) -> str:
        return f"[{self.operand(box)}, {_vector(map(self.index, box.coordinates))}]"

    def bulk_load(self, load: ops.TensorLoad | ops.BulkLoad) -> str:
        leader = isinstance(load, ops.TensorLoad) and load.leader
        spaces = f"shared::{'cluster' if load.multicast or leader else 'cta'}.global"
        operands = [self.at(load.address)]
        if isinstance(load, ops.TensorLoad):
            opcode = f"cp.async.bulk.tensor.{len(load.source.coordinates)}d.{spaces}.tile"
            operands.append(self.box(load.source))
        else:
            opcode = f"cp.async.bulk.{spaces}"
            operands += [self.at(load.source), str(load.size)]
        opcode += ".mbarrier::complete_tx::bytes"
        if leader:
            own = self.operand(Pointer("shared", load.barrier.buffer, load.barrier.offset))
            self.setup += [".reg .b32 t;", _EVEN_RANK, f"mapa.shared::cluster.u32 t, {own}, t;"]
            return f"{opcode}.cta_group::2 {', '.join(operands)}, [t];"
        operands.append(self.at(load.barrier))
        if load.multicast:
            self.setup.append(_PAIR_MASK)
            return f"{opcode}.multicast::cluster {', '.join(operands)}, pair;"
        return f"{opcode} {', '.join(operands)};"

    def control(self, instruction: ops.Instruction, threads: int) -> str | None:
        match instruction:
            case ops.TmemAllocate(slot, columns, cta_group):
                return f"tcgen05.alloc.{_group(cta_group)}.sync.aligned.shared::cta.b32 {self.at(slot)}, {columns};"
            case ops.TmemRelinquish(cta_group):
                return f"tcgen05.relinquish_alloc_permit.{_group(cta_group)}.sync.aligned;"
            case ops.TmemLocate(slot):
                return f"ld.shared.b32 $0, {self.at(slot)};"
            case ops.TmemFree(columns, cta_group):
                allocation = self.operand(Variable("$tmem"))
                return f"tcgen05.dealloc.{_group(cta_group)}.sync.aligned.b32 {allocation}, {columns};"
            case ops.TmemWait(access):
                return f"tcgen05.wait::{access}.sync.aligned;"
            case ops.TmemFence(side):
                return f"tcgen05.fence::{side};"
            case ops.ProxyFence(all_spaces=all_spaces):
                return "fence.proxy.async;" if all_spaces else "fence.proxy.async.shared::cta;"
            case ops.Barrier("warpgroup"):
                return f"bar.sync {self.operand(Variable('$barrier'))}, {threads};"
            case ops.Barrier("cluster"):
                return "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
            case ops.MbarrierInit(address, arrivals):
                return f"mbarrier.init.shared.b64 {self.at(address)}, {arrivals};"
            case ops.Commit(address, 1):
                return f"tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 {self.at(address)};"
            case ops.Commit(address, 2):
                opcode = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
                return _block(_PAIR_MASK, f"{opcode} {self.at(address)}, pair;")
            case ops.MbarrierWait(address, parity):
                attempt = f"mbarrier.try_wait.parity.shared.b64 done, {self.at(address)}, {parity};"
                return _block(".reg .pred done;", "WAIT:", attempt, "@!done bra WAIT;")
        return None


def _data_type(size: int, vector_element: str = "b32") -> str:
    return {1: "u8", 2: "u16", 4: "b32"}.get(size) or f"v{size // 4}.{vector_element}"


def _matrix_form(form: str, count: int) -> str:
    shape, *transposed, element = form.split(".")
    return ".".join(("sync.aligned", shape, f"x{count}", *transposed, "shared", element))


def _half(half_offset: int | None) -> str:
    return "" if half_offset is None else f", {half_offset}"
