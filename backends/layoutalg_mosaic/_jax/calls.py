"""The custom calls by which a lowered program runs its Mosaic GPU kernels."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir


def kernels_in(module: Any) -> list[str]:
    """Each distinct kernel, as the text of its call's configuration. That is all that the compiler needs."""
    found: dict[str, None] = {}

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if "call_target_name" in attributes and attributes["call_target_name"].value == "mosaic_gpu_v2":
            found[str(attributes["mhlo.backend_config"])] = None
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return list(found)
