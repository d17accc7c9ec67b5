"""Facts about the hardware, as data."""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.hardware.targets import TARGETS, Target, target_of

__all__ = ["TARGETS", "Target", "target_of"]

__getattr__, __dir__ = lazy_exports(__name__, {"layoutalg.hardware.targets": "TARGETS Target target_of"})
