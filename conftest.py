"""Settings shared by tests/, property_tests/ and the doctests."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import layoutalg.tiles  # noqa: F401  (else collecting its doctests imports each module a second time)

os.environ.setdefault("JAX_PLATFORMS", "cpu")

LONG = os.environ.get("LAYOUTALG_LONG") == "1"

settings.register_profile(
    "layoutalg",
    max_examples=1000 if LONG else 40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("layoutalg")


@pytest.fixture(scope="session")
def reference():
    """Reads one of the tables evaluated from CUTLASS, by its name without `.json`."""
    folder = os.environ.get("LAYOUTALG_REFERENCE")
    if not folder:
        pytest.skip("LAYOUTALG_REFERENCE does not name the folder of reference tables")
    return lambda name: json.loads((Path(folder) / f"{name}.json").read_text())
