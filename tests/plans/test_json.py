"""Stored plans. The samples in each folder were written by that version of the format, and must never be changed."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import layoutalg as la
from layoutalg.ir import instructions

FOLDER = Path(__file__).parent
SAMPLES = sorted(FOLDER.glob("v*/*.json"))


def sample(name):
    return (FOLDER / "v1" / f"{name}.json").read_text("utf-8")


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_plan_opens_whole(path):
    stored, again = json.loads(path.read_bytes()), json.loads(la.Plan.from_json(path.read_bytes()).to_json())

    def assert_kept(old, new):
        if isinstance(old, dict):
            for key in old.keys() - {"version"}:
                assert_kept(old[key], new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_kept(*pair)
        else:
            assert old == new

    assert_kept(stored, again)


def test_the_samples_hold_every_instruction():
    used = {step["type"] for path in SAMPLES for step in json.loads(path.read_bytes())["instructions"]}
    assert used == {kind.__name__ for kind in vars(instructions).values() if hasattr(kind, "NAME")}


def test_a_stored_plan_runs_and_is_emitted():
    plan, source = la.Plan.from_json(sample("moving_window")), np.arange(4 * 64).reshape(4, 64)
    assert_array_equal(la.simulate(plan, {"src": source, "j": 32})["dst"], source[:, 32:48])
    assert "ld.global" in la.get_backend("cuda").source(plan)


def changed(change):
    document = json.loads(sample("sparse_kernel"))
    change(document)
    return json.dumps(document)


def first(document, kind):
    return next(step for step in document["instructions"] if step["type"] == kind)


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("", "plan-format", "not JSON"),
        ("[" * 100_000, "plan-format", "not JSON"),
        ("[]", "plan-format", "not a plan"),
        (lambda d: d.update(version=2), "plan-format", "version 2"),
        (lambda d: d.pop("buffers"), "plan-format", "buffers"),
        (lambda d: first(d, "Load").update(type="Lode"), "plan-format", "Lode"),
        (lambda d: first(d, "Load").update(size="16"), "plan-format", r"instructions\[\d+\].size"),
        (lambda d: first(d, "Load").update(when=["**", 1, 2]), "plan-format", "index expression"),
        (
            lambda d: first(d, "TmemMma").update(descriptor=first(d, "TmemMma")["descriptor"] ^ 1 << 13),
            "plan-wrong",
            "holds",
        ),
        (lambda d: first(d, "ProxyFence").update(when=0), "plan-wrong", "missing-proxy-fence"),
        (lambda d: d.update(target="sm_90a"), "target-lacks-tmem", "sm_100a"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_damaged_plan_is_refused(text, code, words):
    with pytest.raises(la.LayoutError, match=words) as caught:
        la.Plan.from_json(text if isinstance(text, str) else changed(text))
    assert code in caught.value.report.codes
