"""Instructions that change no result."""

import pytest

import layoutalg as la
from ptx_kernels import per_thread


def test_hints_leave_results_alone():
    body = """setmaxnreg.dec.sync.aligned.u32 40; nanosleep.u32 t; griddepcontrol.wait; prefetch.global.L2 [g1];
      createpolicy.fractional.L2::evict_last.b64 w0, 1.0; ld.global.L1::evict_last.L2::cache_hint.b32 r0, [g1], w0;"""
    assert per_thread(body) == list(range(32))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("setmaxnreg.inc.sync.aligned.u32 100;", "not a multiple of 8"),
        ("nanosleep.soon.u32 1;", "modifier .soon"),
    ],
)
def test_a_hint_is_still_checked(body, words):
    with pytest.raises(la.LayoutError, match=words):
        per_thread(body)
