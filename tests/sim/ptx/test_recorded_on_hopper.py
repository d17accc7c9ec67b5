"""The simulator gives the bits that a Hopper GPU gave. tests/gpu/test_simulator.py records their digests."""

import pytest

from calibration import evidence
from hopper.launches import digest
from hopper.suite import CASES, GROUPS

RECORDED = evidence.read("hopper")


@pytest.mark.parametrize("group", GROUPS)
def test_the_same_bits(group):
    wanted = {name: RECORDED[name] for name in GROUPS[group] if name in RECORDED}
    assert wanted
    with evidence.executed_forms() as forms:
        assert {name: digest(CASES[name]().simulated()) for name in wanted} == wanted
    evidence.assert_recorded("hopper-forms", group, {"launches": len(wanted), "forms": forms})


def test_each_record_is_of_a_launch():
    assert RECORDED.keys() <= CASES.keys()
