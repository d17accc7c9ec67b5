"""Facts about the hardware, as data."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.hardware.instr_descriptor import InstrDescriptor
    from layoutalg.hardware.smem_descriptor import SmemDescriptor
    from layoutalg.hardware.targets import TARGETS, Target, target_of

__all__ = ["TARGETS", "InstrDescriptor", "SmemDescriptor", "Target", "target_of"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "layoutalg.hardware.instr_descriptor": "InstrDescriptor",
        "layoutalg.hardware.smem_descriptor": "SmemDescriptor",
        "layoutalg.hardware.targets": "TARGETS Target target_of",
    },
)
