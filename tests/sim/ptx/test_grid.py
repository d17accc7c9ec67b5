"""Blocks that wait for each other."""

import numpy as np
import pytest

import layoutalg as la
from ptx_kernels import kernel

# Each block stores its number, passes a barrier for the whole grid, and copies its right neighbour's number.
ARRIVE = "red.release.gpu.global.add.u32 [g0], 1;"
EXCHANGE = f"""mov.u32 r0, %ctaid.x; mov.u32 r1, %nctaid.x; setp.ne.u32 p0, t, 0;
  mad.wide.u32 w0, r0, 4, g1; @!p0 st.global.b32 [w0], r0; @p0 bra passed;
  {ARRIVE}
  spin: ld.acquire.gpu.global.u32 r2, [g0]; nanosleep.u32 20; setp.lt.u32 p1, r2, r1; @p1 bra spin;
  passed: bar.sync 0; add.u32 r3, r0, 1; rem.u32 r3, r3, r1; mad.wide.u32 w1, r3, 4, g1; ld.global.b32 r4, [w1];
  mad.wide.u32 w2, r0, 4, g2; st.global.b32 [w2], r4;"""


def exchange(body=EXCHANGE, blocks=4, **options):
    arrays = [np.zeros(size, np.int32) for size in (1, blocks, blocks)]
    return la.sim.run_ptx(kernel(body, 3), arrays, threads=64, grid=blocks, **options)[2].tolist()


def problems(*arguments, **options):
    with pytest.raises(la.LayoutError) as caught:
        exchange(*arguments, **options)
    return {problem.code: problem.message for problem in caught.value.report.problems}


@pytest.mark.parametrize("options", [{}, {"schedule": 1}, {"cluster": 2}])
def test_resident_blocks_wait_for_each_other(options):
    assert exchange(max_steps=200, **options) == [1, 2, 3, 0]


def test_a_spin_that_counts_its_tries_lets_others_run():
    body = "mov.u32 r9, 0;" + EXCHANGE.replace("nanosleep.u32 20;", "add.u32 r9, r9, 1;")
    assert exchange(body, max_steps=200) == [1, 2, 3, 0]


@pytest.mark.parametrize("schedule", [None, 1])
def test_a_wait_for_a_block_that_cannot_be_resident_is_a_deadlock(schedule):
    message = problems(blocks=5, core_count=2, schedule=schedule)["deadlock"]
    assert "core_count=2 lets 2 blocks be resident, and the 3 more cannot start" in message


def test_a_wait_that_nothing_ends_is_a_deadlock():
    assert "core_count" not in problems(EXCHANGE.replace(ARRIVE, ""))["deadlock"]


def test_races_between_resident_blocks_are_seen():
    assert set(problems(EXCHANGE.replace("red.release", "red.relaxed"))) == {"race"}
    assert set(problems(EXCHANGE + "bar.sync 0; st.global.b32 [w0], 7;")) == {"race"}


def test_a_finished_block_makes_room():
    """Block 0 waits for the last of six, and all between them end."""
    body = f"""{ARRIVE} mov.u32 r0, %ctaid.x; setp.ne.u32 p0, r0, 0; @p0 ret;
      spin: ld.acquire.gpu.global.u32 r2, [g0]; setp.lt.u32 p1, r2, 6 * 64; @p1 bra spin; st.global.b32 [g2], r2;"""
    assert exchange(body, blocks=6, core_count=2)[0] == 6 * 64


def test_a_spin_is_no_deadlock_while_a_try_wait_can_still_fail():
    body = """setp.eq.u32 p0, t, 0; @p0 mbarrier.init.shared.b64 [smem], 1; bar.sync 0;
      @p0 mbarrier.try_wait.parity.shared.b64 p2, [smem], 0; @p0 red.release.gpu.global.add.u32 [g0], 1;
      spin: ld.acquire.gpu.global.u32 r2, [g0]; setp.eq.u32 p1, r2, 0; @p1 bra spin; st.global.b32 [g2], r2;"""
    assert exchange(body, blocks=1) == [1]
