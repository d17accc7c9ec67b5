"""The simulator beside a Hopper GPU, bit for bit. With LAYOUTALG_RECORD=1, the device's results are recorded."""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cuda_driver
from calibration.evidence import assert_recorded
from hopper.bulk_copies import chooser, random_map
from hopper.launches import TARGET, digest
from hopper.suite import CASES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_the_same_bits(name, hopper):
    launch = CASES[name]()
    found = launch.on(hopper, cuda_driver.encode_tensor_map)
    assert_recorded("hopper", name, digest(found))
    assert_array_equal(launch.simulated(), found)


def mangled_map(seed):
    """A legal map, with one field at or past a limit."""
    choose = chooser(f"mangled {seed}")
    legal, _ = random_map(choose, is_load=True)
    field, values = choose(
        ("dims", (0, 1, 1 << 31)),
        ("strides", (0, 8, 16, 24, (1 << 40) - 16, 1 << 40)),
        ("box", (0, 1, 2, 4, 12, 16, 64, 256, 257)),
        ("steps", (0, 1, 8, 9)),
        ("address", (4, 8, 16, 48)),
        ("swizzle", (None, 32, 64, 128)),
        ("fill", ("nan",)),
        ("interleave", (16, 32)),
    )
    value = choose(*values)
    if isinstance(entries := getattr(legal, field), tuple):
        at = choose(*range(max(len(entries), 1)))
        value = tuple(value if place == at else old for place, old in enumerate(entries))
    return attrs.evolve(legal, **{field: value})


def test_the_driver_refuses_the_maps_that_check_does(hopper):
    address = hopper.allocate(np.zeros(256, np.uint8))

    def is_accepted(tensor_map):
        try:
            cuda_driver.encode_tensor_map(tensor_map, address)
        except cuda_driver.DriverError:
            return False
        return True

    verdicts = {each: is_accepted(each) for each in map(mangled_map, range(2000))}
    assert set(verdicts.values()) == {False, True}
    assert [(each, ok) for each, ok in verdicts.items() if each.check(TARGET).ok != ok] == []
