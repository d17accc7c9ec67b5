"""Operations, which say what to do, and plans, which say how. Backends translate `Plan.program`."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.ir.index import Binary, Index, Lookup, Variable, evaluate, translate
    from layoutalg.ir.instructions import (
        Address,
        Barrier,
        Commit,
        Constant,
        Extremum,
        Insert,
        Instruction,
        Load,
        LoadMatrix,
        MbarrierInit,
        MbarrierWait,
        MoveMatrix,
        Permute,
        ProxyFence,
        Reduce,
        Select,
        SharedMatrix,
        Shuffle,
        Store,
        StoreMatrix,
        TmemAllocate,
        TmemCopy,
        TmemFence,
        TmemFree,
        TmemLoad,
        TmemLoadReduce,
        TmemLocate,
        TmemMma,
        TmemRelinquish,
        TmemStore,
        TmemWait,
    )
    from layoutalg.ir.operations import Copy, Kernel, Mma, Operation, ReduceLoad
    from layoutalg.ir.plan import Plan
    from layoutalg.ir.program import SCRATCH, Binding, Buffer, Program

__all__ = [
    "SCRATCH",
    "Address",
    "Barrier",
    "Binary",
    "Binding",
    "Buffer",
    "Commit",
    "Constant",
    "Copy",
    "Extremum",
    "Index",
    "Insert",
    "Instruction",
    "Kernel",
    "Load",
    "LoadMatrix",
    "Lookup",
    "MbarrierInit",
    "MbarrierWait",
    "Mma",
    "MoveMatrix",
    "Operation",
    "Permute",
    "Plan",
    "Program",
    "ProxyFence",
    "Reduce",
    "ReduceLoad",
    "Select",
    "SharedMatrix",
    "Shuffle",
    "Store",
    "StoreMatrix",
    "TmemAllocate",
    "TmemCopy",
    "TmemFence",
    "TmemFree",
    "TmemLoad",
    "TmemLoadReduce",
    "TmemLocate",
    "TmemMma",
    "TmemRelinquish",
    "TmemStore",
    "TmemWait",
    "Variable",
    "evaluate",
    "translate",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.ir.index": "Binary Index Lookup Variable evaluate translate",
        "layoutalg.ir.instructions": "Address Barrier Commit Constant Extremum Insert Instruction Load LoadMatrix "
        "MbarrierInit MbarrierWait MoveMatrix Permute ProxyFence Reduce Select "
        "SharedMatrix Shuffle Store StoreMatrix TmemAllocate TmemCopy TmemFence "
        "TmemFree TmemLoad TmemLoadReduce TmemLocate TmemMma TmemRelinquish "
        "TmemStore TmemWait",
        "layoutalg.ir.operations": "Copy Kernel Mma Operation ReduceLoad",
        "layoutalg.ir.plan": "Plan",
        "layoutalg.ir.program": "SCRATCH Binding Buffer Program",
    },
)
