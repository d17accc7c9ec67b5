"""Cluster launch control."""

import numpy as np
import pytest

import layoutalg as la
from ptx_kernels import kernel

WAIT = "spin: mbarrier.try_wait.parity.shared.b64 p1, [smem+16], r5; @!p1 bra spin;"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
# Each block adds 1, plus its own x, to the cell of each block that it stands in for. The grid is 6 wide.
STEAL = f""".reg .b128 response; mov.u32 r9, %cluster_ctarank; setp.eq.u32 p0, r9, 0; mov.u32 r5, 0;
  mbarrier.init.shared.b64 [smem+16], 1; fence.proxy.async;
  mov.u32 r8, %ctaid.x; sub.u32 r0, r8, r9; mov.u32 r1, %ctaid.y; add.u32 r8, r8, 1;
  again: mad.lo.u32 r3, r1, 6, r0; add.u32 r3, r3, r9; mad.wide.u32 w0, r3, 4, g0; red.global.add.u32 [w0], r8;
  {SYNC} mbarrier.arrive.expect_tx.shared.b64 _, [smem+16], 16;
  @p0 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.multicast::cluster::all.b128
    [smem], [smem+16];
  {WAIT} xor.b32 r5, r5, 1; ld.shared.b128 response, [smem];
  clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p2, response;
  clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{r0, _, _, _}}, response;
  clusterlaunchcontrol.query_cancel.get_first_ctaid::y.b32.b128 r1, response;
  @p2 bra again; {SYNC}"""


def steal(body=STEAL, target="sm_100a", **options):
    arrays = [np.zeros((2, 6), np.int32)]
    return la.sim.run_ptx(kernel(body, target=target), arrays, threads=1, grid=(6, 2), **options)[
        0
    ].tolist()


@pytest.mark.parametrize("schedule", [None, 0])
def test_only_clusters_beyond_the_resident_ones_are_cancelled(schedule):
    assert steal(core_count=3, schedule=schedule) == [[1, 2, 3, 1, 1, 1], [1] * 6]
    assert steal(core_count=4, cluster=2, schedule=schedule) == [[1, 2, 3, 4, 1, 2], [1, 2] * 3]
    assert steal(core_count=12, schedule=schedule) == [[1, 2, 3, 4, 5, 6]] * 2


def test_blocks_may_wait_for_one_to_take_a_long_queue():
    """Block 0 sets a flag once it has cancelled all the others. The second resident block waits for that."""
    start, _, loop = STEAL.partition("again:")
    loop = loop.replace("red.global.add.u32 [w0], r8;", "st.global.b32 [w0+4], r8;")
    body = f"""{start} setp.eq.u32 p3, r0, 0; @p3 bra again;
      poll: ld.acquire.gpu.global.b32 r2, [g0]; setp.eq.u32 p3, r2, 0; @p3 bra poll; ret;
      again: {loop} mov.u32 r2, %nctaid.x; mad.wide.u32 w0, r2, 4, g0; ld.global.b32 r2, [w0];
      st.release.gpu.global.b32 [g0], r2;"""
    [cells] = la.sim.run_ptx(kernel(body), [np.zeros(41, np.int32)], 1, grid=40, core_count=2)
    assert cells.tolist() == [1, 1, 0, *[1] * 38]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (WAIT, "", "async-not-awaited"),
        (f"{SYNC} mbarrier.arrive", "mbarrier.arrive", "its asynchronous write"),
        ("@p2 bra again;", "@p2 bra again; st.global.b32 [g0], r0;", "a try_cancel that failed"),
        (
            "@p2 bra again;",
            "@p2 bra again; setp.eq.u32 p3, r8, 1; mov.u32 r8, 0; @p3 bra again;",
            "already seen",
        ),
        (
            "ld.shared.b128 response, [smem];",
            "mov.b128 response, {g0, g0};",
            "no try_cancel's response",
        ),
    ],
)
def test_misuse_is_reported(old, new, words):
    with pytest.raises(la.LayoutError, match=words):
        steal(STEAL.replace(old, new), cluster=1 if "seen" in words else 2)


def test_hopper_lacks_it():
    with pytest.raises(la.LayoutError, match="sm_90a lacks"):
        steal(target="sm_90a")
