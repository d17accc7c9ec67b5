"""What holds for every lowering: one choice for each plan, and the caller's mbarrier inside the verified plan."""

import json

import pytest

import layoutalg as la
from layoutalg import ir
from layoutalg.planning import placement
from layoutalg.planning.lowerings.dispatch import lowering_of

A = la.SmemTile((128, 64), "f16", (8, 64), 128)
B = la.SmemTile((64, 64), "f16", (8, 64), 128)
D = la.TmemTile((128, 64), "f32")
X = la.Fragment((128, 64), "f32", "TCGEN05")
MMA = la.Mma(D, A, B.T)
TMEM_COPY = la.Copy(A, la.TmemTile((128, 64), "f16", 2))
PAIR = la.Mma(
    la.TmemTile((256, 64), "f32", cta_split=0),
    la.SmemTile((256, 64), "f16", (8, 64), 128, cta_split=0),
    la.SmemTile((64, 64), "f16", (8, 64), 128, cta_split=0).T,
    cta_group=2,
)
SYNCHRONOUS = [
    la.Copy(D, X),
    TMEM_COPY.replace(via="registers"),
    la.ReduceLoad(D, X, la.Fragment((128,), "f32", "TCGEN05_ROW")),
]


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize("op", [MMA, TMEM_COPY, *SYNCHRONOUS])
def test_a_plan_chooses_and_places_once(op, monkeypatch):
    checks = calls_of(monkeypatch, type(lowering_of(op)), "check")
    allocations = calls_of(monkeypatch, placement, "allocate")
    la.plan(op, target="sm_103a")
    assert len(checks) == len(allocations) == 1


@pytest.mark.parametrize("op", [MMA, TMEM_COPY, PAIR])
def test_a_barrier_adds_one_commit_by_the_issuer(op):
    plain, signalling = la.plan(op), la.plan(op, barrier=True)
    last = plain.instructions[-1]
    commit = ir.Commit(ir.Address("shared", ir.MBARRIER, 0), last.cta_group, when=last.when)
    assert signalling.instructions == (*plain.instructions, commit)
    assert signalling.program.buffers[:-1] == plain.program.buffers
    assert la.Plan.from_json(signalling.to_json()) == signalling


@pytest.mark.parametrize("when", [0, 1])
def test_a_commit_by_no_thread_or_by_all_fails_verification(when):
    stored = json.loads(la.plan(MMA, barrier=True).to_json())
    stored["instructions"][-1]["when"] = when
    with pytest.raises(la.LayoutError, match="plan-wrong"):
        la.Plan.from_json(json.dumps(stored))


@pytest.mark.parametrize("op", [*SYNCHRONOUS, la.Kernel.around(MMA)])
def test_a_barrier_is_refused_where_nothing_is_left_running(op):
    with pytest.raises(la.LayoutError, match="barrier= is for"):
        la.plan(op, target="sm_103a", barrier=True)
