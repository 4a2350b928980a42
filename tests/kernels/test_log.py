"""The kernels' log is bounded, and still keeps first causes, other requests, and the latest."""

import pytest
import torch
from toy import Toy

from kvcanary import Reason
from kvcanary.backend import Counters

pytest.importorskip("triton", reason="Triton is not available on this platform")


def test_one_bad_request_crowds_out_nothing(kvcanary_device):
    toy = Toy(kvcanary_device, "triton")
    for step in range(30):
        rows = toy.ints(7, 8 if step == 15 else -1)
        toy.canary.verify(toy.batch((0, 0, 0), (0, 0, 0), req_pool_indices=rows))
    report = toy.canary.report()
    assert [v.step for v in report.violations if v.row == 7] == [*range(8), *range(14, 30)]
    assert [v.step for v in report.violations if v.row == 8] == [15]
    assert report.violations_dropped == 6

    for _ in range(26):
        toy.canary.verify(toy.batch((0, 0, 0), req_pool_indices=toy.ints(9)))
    assert [v.step for v in toy.canary.report().violations if v.row == 9] == [*range(30, 38), *range(40, 56)]


def test_a_half_written_row_waits_until_it_is_whole(kvcanary_device):
    toy = Toy(kvcanary_device, "triton")
    toy.canary.verify(toy.batch((0, 1, 0)))
    if kvcanary_device.type == "cuda":
        torch.cuda.synchronize()
    log = toy.canary._backend._log
    log._rows[0, 3] += 1
    assert not log.news().violations
    log._rows[0, 3] -= 1
    log._mailbox[0] = 1
    assert [violation.reason for violation in log.news().violations] == [Reason.UNWRITTEN]


def test_the_heartbeat_and_the_overflows_reach_the_host(kvcanary_device):
    toy = Toy(kvcanary_device, "triton", verify=1)
    backend, heard = toy.canary._backend, []
    backend.reset(Counters(steps=127))
    for _ in range(3):
        toy.canary.verify(toy.batch((0, 2, 0)))
        backend.counters()
        heard.append(backend.news()[1:])
    assert heard == [(1, 0), (2, 129), (3, 129)]
