"""Run by themselves, the GPU tests first say what this machine lacks. Among the others, they are skipped."""

import importlib
import re
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COME_WITH_JAX = {"jax", "jaxlib", "ml_dtypes", "numpy"}


def lacking_device():
    try:
        import jax
    except ImportError:
        return 'JAX is not installed: run `pip install "jax[cuda13]"`'
    device = jax.local_devices()[0]
    capability = getattr(device, "compute_capability", "")
    if capability[:1].isdigit() and float(capability) >= 9:
        return None
    return f"no Hopper or Blackwell GPU was found: JAX's device is {device.device_kind!r}"


def lacking_package():
    try:
        importlib.import_module("layoutalg_mosaic")
    except ModuleNotFoundError as error:
        needs = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"][
            "dependencies"
        ]
        names = " ".join(
            f'"{need}"' for need in needs if re.match(r"[\w-]+", need)[0] not in COME_WITH_JAX
        )
        return (
            f"the module {error.name!r} is missing. In this clone, on any machine with a network, run "
            f"`pip install --target .gpu-packages {names}`, and bring that folder along"
        )
    return None


def pytest_sessionstart(session):
    if session.config.rootpath == HERE and (
        lacks := list(filter(None, [lacking_device(), lacking_package()]))
    ):
        raise pytest.UsageError(
            "the GPU tests cannot run here:" + "".join(f"\n- {lack}" for lack in lacks)
        )


@pytest.fixture(autouse=True)
def device():
    if lack := lacking_device():
        pytest.skip(lack)


@pytest.fixture
def hopper(device):
    """The GPU, through CUDA's driver."""
    gpu = importlib.import_module("cuda_driver").Device()
    if gpu.facts["major"] != 9:
        pytest.skip("this code is for sm_90a, which runs only on Hopper")
    return gpu
