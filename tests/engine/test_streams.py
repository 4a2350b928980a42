"""Work on a `ToyStream` lands as late as it may, which shows the races of a loop that is ahead of its GPU."""

import re
import runpy

import pytest
from engine.planted import EXAMPLE_PATH, drawn

from kvcanary import CanaryViolation
from kvcanary.engine import EngineCrash, Request, Sizing, Submit, ToyStream, Workload, run_workload

EXAMPLE = runpy.run_path(str(EXAMPLE_PATH.with_name("overlapped_scheduler.py")))
Scheduler, RacingScheduler = EXAMPLE["Scheduler"], EXAMPLE["RacingScheduler"]
# The first request stops early, so that one more forward has been launched for it when the second takes its row.
ROW_REUSED = Workload(Sizing(max_running=1), (Submit(Request(0, (1,), 4, stop_after=1)), Submit(Request(1, (2, 3, 4)))))


def test_work_runs_in_order_and_only_as_far_as_it_is_waited_for():
    stream, other, ran = ToyStream(), ToyStream(), []
    first, second, _ = (stream.launch(lambda n: ran.append(n) or n, n) for n in range(3))
    waiting = other.launch(second.wait)
    assert ran == []
    assert (waiting.wait(), first.wait(), ran) == (1, 0, [0, 1])
    stream.synchronize()
    assert ran == [0, 1, 2]


def test_mistakes_are_named():
    stream = ToyStream()
    with pytest.raises(ValueError, match="launch takes a function"):
        stream.launch(None)
    failing = stream.launch(stream.synchronize)
    stream.launch(int)
    for _ in range(2):
        with pytest.raises(ValueError, match="waits for that stream"):
            failing.wait()


def test_an_engine_that_orders_its_writes_is_clean():
    for workload in [ROW_REUSED, *drawn(30, in_flight=False, **Scheduler.kvcanary_bounds)]:
        assert not run_workload(Scheduler, workload).violations


def test_a_race_is_found_with_the_lines_that_launched_it_and_only_because_work_is_late():
    with pytest.raises(CanaryViolation) as failure:
        run_workload(RacingScheduler, ROW_REUSED)
    assert re.search(r"in forward: .*\n.* in launch_forward: .*\n.* in step: before, self.in", str(failure.value))

    class Punctual(RacingScheduler):
        def launch_forward(self):
            launched = super().launch_forward()
            self.stream.synchronize()
            return launched

    assert run_workload(Punctual, ROW_REUSED).steps == 3


def test_work_that_nobody_waited_for_still_runs():
    class Forgetful(Scheduler):
        def release(self, seq):
            super().release(seq)
            self.stream.launch(lambda: 1 / 0)

    with pytest.raises(EngineCrash, match="left on a stream: ZeroDivisionError"):
        run_workload(Forgetful, Workload(Sizing(), ROW_REUSED.events[1:]))
