"""What instructions declare, against what their PTX uses."""

import json

import attrs
import pytest

import layoutalg as la
from layoutalg import ir
from layoutalg.backend import Pointer, inline_ptx
from layoutalg.ir.instructions import sources_of
from mutation_plans import plan_of

KERNELS = ["kernel: conversion", "kernel: row slice", "kernel: A through cp", "kernel: sparse", "kernel: MXFP8"]


@pytest.mark.parametrize("name", KERNELS)
def test_declared_buffers_and_sources_are_the_operands_of_the_ptx(name):
    program = plan_of(name).program
    buffers = {buffer.name: buffer for buffer in program.buffers}
    for instruction in program.instructions:
        operands = inline_ptx(instruction, buffers).operands
        named = [each.buffer for each in operands if isinstance(each, Pointer)]
        named += [each.address.buffer for each in operands if isinstance(each, ir.SharedMatrix)]
        assert sorted(effect.address.buffer for effect in instruction.effects) == sorted(named)
        assert sorted(sources_of(instruction)) == sorted(each for each in operands if isinstance(each, int))


def test_a_gained_field_is_stored_only_when_it_is_not_the_default():
    plan = plan_of("kernel: row slice")
    assert "warps" not in json.loads(plan.to_json())
    wider = attrs.evolve(plan, program=attrs.evolve(plan.program, warps=8)).to_json()
    assert json.loads(wider)["warps"] == 8
    with pytest.raises(la.LayoutError, match="warps is 8"):
        la.Plan.from_json(wider)


def test_cuda_takes_the_number_of_threads_from_the_program():
    source = la.get_backend("cuda").source(ir.Program((ir.Barrier(),), standalone=True, warps=8))
    assert "__launch_bounds__(256)" in source
    assert "bar.sync %0, 256;" in source
