"""What the harness works out from the forwards is true of the engine, and it says what it could not vouch for."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from engine.planted import Scheduler, drawn

from kvcanary import CanaryViolation
from kvcanary.engine import Cancel, Coverage, Driver, Launch, Request, Sizing, Step, Submit, Workload, run_workload
from kvcanary.engine._stints import Stints
from kvcanary.simulator import SimulatedEngine, SimulatorConfig

ONE = Workload(Sizing(), (Submit(Request(0, (1, 2, 3), 2)),))


class Honest(Scheduler):
    """Keeps its own account of who ran, and of what happened."""

    def __init__(self, sizing):
        super().__init__(sizing)
        self.rows, self.happened, self.used = [], set(), set()

    def forward(self, seqs, arguments):
        self.rows += [seq.request for seq in seqs]
        if any(n < len(seq.tokens) for n, seq in zip(arguments["seq_lens"].tolist(), seqs, strict=True)):
            self.happened.add("chunked prefill")
        return super().forward(seqs, arguments)

    def admit(self, seq):
        if admitted := super().admit(seq):
            self.happened |= {"cache hit"} if seq.computed else set()
        return admitted

    def on_allocate(self, pages):
        self.happened |= {"page reuse"} if self.used & set(pages) else set()
        self.used |= set(pages)
        super().on_allocate(pages)

    def preempt(self, seq):
        self.happened.add("preemption")
        super().preempt(seq)

    def cancel(self, request_id):
        if any(seq.request.id == request_id for seq in self.running + [seq for seq in self.waiting if seq.pages]):
            self.happened.add("cancel")
        if any(seq.request.id == request_id for seq, _, _ in self.in_flight):
            self.happened.add("cancel in flight")
        super().cancel(request_id)

    def on_finish(self, seq):
        self.happened |= {"early stop"} if len(seq.tokens) < seq.request.max_len else set()
        super().on_finish(seq)


def alike(one, other):
    return one.salt == other.salt and all(a == b for a, b in zip(one.prompt, other.prompt, strict=False))


def test_nothing_is_claimed_that_did_not_happen_and_most_of_what_did_is():
    claimed, happened, rows = Counter(), Counter(), Counter()
    for workload in drawn(150, max_prompt_len=10):
        with closing(Driver(Honest, workload.sizing, coverage := Coverage())) as driver:
            for event in workload.events:
                driver.apply(event)
            driver.finish()
        situations = {name for name in coverage.reached if not name.endswith("check")}
        assert situations <= driver.engine.happened, workload
        claimed.update(situations)
        happened.update(driver.engine.happened)
        stints = Stints(driver.trace, driver.trace.observers[0])
        for stint, truth in zip(stints.of.values(), driver.engine.rows, strict=True):
            assert any(alike(truth, each) for each in stint.requests), workload
            rows[
                "right" if stint.requests == [truth] else "among several" if truth in stint.requests else "another"
            ] += 1
    assert len(happened) == 7
    assert all(claimed[name] >= count / 4 for name, count in happened.items()), (claimed, happened)
    assert rows["right"] > rows["among several"] > 50 * rows["another"]


def test_a_quiet_run_says_what_it_left_out():
    coverage = Coverage()
    report = run_workload(Scheduler, ONE, coverage=coverage)
    assert report.notes[-2:] == (
        "never came up: cache hit, chunked prefill, page reuse, preemption, cancel, cancel in flight, early stop",
        "left off: token check (give Batch expected_tokens), KV byte check (give Canary kv)",
    )
    events = (*ONE.events, Step(2), Submit(Request(1, (1, 2, 3), 4)), Launch(), Cancel(1))
    run_workload(Scheduler, Workload(Sizing(), events), coverage=coverage)
    assert (coverage.workloads, coverage.reached["digest check"]) == (2, 2)
    assert coverage.not_reached[:4] == ["chunked prefill", "page reuse", "preemption", "early stop"]
    assert str(coverage).startswith("kv-canary: 2 clean workloads, 1 with cache hit, 1 with cancel, 1 with cancel in")


def test_checks_that_an_engine_leaves_off_are_named():
    config = SimulatorConfig(ONE.sizing, digests=False, expected_tokens=True, lifetimes="untold")
    run_workload(lambda sizing: SimulatedEngine(config), ONE, coverage=(coverage := Coverage()))
    assert [name for name in coverage.not_reached if name.endswith("check")] == [
        "digest check",
        "lifetime check",
        "leak check",
        "output check",
    ]


def test_outputs_that_were_all_given_up_are_no_check_of_outputs():
    class GivesUp(Scheduler):
        def on_finish(self, seq):
            self.model.deliver(seq.request, [], seq.sample, aborted=True)

    run_workload(GivesUp, ONE, coverage=(coverage := Coverage()))
    assert "output check" in coverage.not_reached


def simulated(submit, **options):
    return lambda sizing: type("Engine", (SimulatedEngine,), {"submit": submit})(SimulatorConfig(sizing, **options))


@pytest.mark.parametrize("digests", [True, False])
def test_a_dropped_request_is_named_however_many_tokens_the_others_took(digests):
    def submit(self, request):
        if request.id != 1:
            SimulatedEngine.submit(self, request)

    # Every token of the dropped prompt is computed at its position, though for other prompts.
    prompts = [(1, 2, 3), (1, 5, 3), (4, 5, 6)]
    workload = Workload(Sizing(), tuple(Submit(Request(i, prompt, 8)) for i, prompt in enumerate(prompts)))
    with pytest.raises(CanaryViolation, match="no forward computed the prompt of request 1"):
        run_workload(simulated(submit, digests=digests), workload)


@pytest.mark.parametrize(
    "change",
    [
        lambda request: replace(request, prompt=(31, *request.prompt), max_new_tokens=1),
        lambda request: replace(request, prompt=tuple(token % 3 for token in request.prompt)),
        lambda request: replace(request, salt=f"tenant {request.salt}", max_new_tokens=1),
    ],
    ids=["a token in front", "a smaller vocabulary", "its own salts and stops"],
)
def test_an_engine_that_rewrites_its_requests_is_not_accused(change):
    workload = Workload(Sizing(chunk_size=2), (Submit(Request(0, (1, 2, 3, 4), 3)), Submit(Request(1, (2,), 3, "a"))))
    assert run_workload(simulated(lambda self, request: SimulatedEngine.submit(self, change(request))), workload).steps


def test_a_canary_that_was_built_beforehand_still_works_and_the_report_says_what_that_costs():
    engine = Scheduler(ONE.sizing)
    assert "could not follow every forward" in run_workload(lambda sizing: engine, ONE).notes[-1]


def test_nothing_is_recorded_once_the_workload_is_over():
    driver = Driver(Scheduler, ONE.sizing)
    driver.engine.submit(ONE.requests[0])
    driver.engine.step()
    assert driver.engine.canary.report().steps == 1
    assert driver.trace.observers[0].entries == []
