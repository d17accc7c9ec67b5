"""What Pallas keeps private: its layouts' base class, and the address behind a TMEM ref."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax._src import core, state
from jax._src.pallas.mosaic_gpu import core as gpu_core, lowering
from jax._src.state import primitives as state_primitives
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import layouts
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import builtin

from layoutalg_mosaic._jax import ir, mgpu

__all__ = ["FixedLayout", "pl", "plgpu", "tmem_address", "tmem_layout_of"]


@dataclasses.dataclass(frozen=True)
class FixedLayout(gpu_core.SomeLayout):  # type: ignore[misc]
    """A Mosaic GPU layout, as Pallas takes one."""

    layout: Any

    def to_mgpu(self) -> Any:
        return self.layout


def tmem_layout_of(ref: Any) -> Any:
    """The layout of a Pallas ref in TMEM; None for anything else."""
    for transform in getattr(ref, "transforms", ()):
        if isinstance(transform, gpu_core.ExtractAliasedRef):
            return transform.layout
    aval = getattr(ref.ref if isinstance(ref, state.TransformedRef) else ref, "aval", None)
    return aval.layout if isinstance(aval, gpu_core.AbstractTMEMRef) else None


def tmem_address(ref: Any, layout: Any) -> Any:
    """The address of a TMEM ref, as an int32 scalar. `inline_mgpu` refuses such refs, and takes scalars."""
    ref, transforms = state_primitives.get_ref_and_transforms(ref, None, "tmem_address")
    leaves, tree = jax.tree.flatten(transforms)
    return _tmem_address_p.bind(ref, *leaves, tree=tree, layout=layout)


_tmem_address_p = core.Primitive("layoutalg_tmem_address")
_tmem_address_p.def_effectful_abstract_eval(
    lambda *avals, **params: (core.ShapedArray((), np.int32), {state.ReadEffect(0), state.WriteEffect(0)})
)


def _transformed(context: Any, ref: Any, leaves: Any, tree: Any) -> Any:
    aval, avals = context.avals_in[0], tree.unflatten(context.avals_in[1:])
    ref, _, left = lowering._handle_transforms(context, aval, ref, avals, tree.unflatten(leaves))
    if left:
        raise ValueError(f"Pallas cannot apply {left} to a TMEM ref")
    return ref


def _lower_for_lanes(context: Any, ref: Any, *leaves: Any, tree: Any, layout: Any) -> Any:
    return mgpu.FragmentedArray.splat(_transformed(context, ref, leaves, tree).address, (), is_signed=True)


def _lower_for_warpgroups(context: Any, ref: Any, *leaves: Any, tree: Any, layout: Any) -> Any:
    """Here the ref is a memref, which Mosaic later turns into a cast of the address; this undoes that cast."""
    attribute, word = layouts.to_layout_attr(layout), ir.IntegerType.get_signless(32)
    ref = mgpu.dialect.tmem_layout_cast(_transformed(context, ref, leaves, tree), attribute)
    wrapper = mgpu.dialect.CustomPrimitiveOp([word], [ref], in_layouts=[], in_transforms=[], out_layouts=[])
    wrapper.attributes["in_tmem_layouts"] = ir.ArrayAttr.get([attribute])  # layout inference does not fill this in
    block = wrapper.body.blocks.append(ref.type)
    with ir.InsertionPoint(block):
        mgpu.dialect.return_([builtin.unrealized_conversion_cast([word], list(block.arguments))])
    return wrapper.result


lowering.register_lowering_rule(_tmem_address_p, mgpu.LoweringSemantics.Lane)(_lower_for_lanes)
lowering.register_lowering_rule(_tmem_address_p, mgpu.LoweringSemantics.Warpgroup)(_lower_for_warpgroups)
