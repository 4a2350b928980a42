"""What the harness works out from the forwards is true of the engine, and it says what it could not vouch for."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from engine.planted import Scheduler, drawn, without_ids

from kvcanary import CanaryViolation
from kvcanary.engine import (
    Cancel,
    Coverage,
    EngineDriver,
    Launch,
    Request,
    Sizing,
    Step,
    Submit,
    Workload,
    continuation,
    run_workload,
)
from kvcanary.engine._runs import RequestRuns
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


@pytest.mark.parametrize("engine", [Honest, without_ids(Honest)], ids=["with ids", "without"])
def test_nothing_is_claimed_that_did_not_happen_and_much_of_what_did_is(engine):
    claimed, happened = Counter(), Counter()
    for workload in drawn(150, max_prompt_len=10):
        with closing(EngineDriver(engine, workload.sizing, coverage := Coverage())) as driver:
            driver.play(workload.events)
        situations = {name for name in coverage.reached if not name.endswith("check")}
        assert situations <= driver.engine.happened, workload
        claimed.update(situations)
        happened.update(driver.engine.happened)
        runs = RequestRuns(driver.trace, driver.trace.recorders[0])
        for requests, truth in zip(runs.requests_of.values(), driver.engine.rows, strict=True):
            assert requests == [truth] if engine is Honest else truth in requests, workload
    assert len(happened) == 7
    assert all(claimed[name] >= count / 4 for name, count in happened.items()), (claimed, happened)


@pytest.mark.parametrize("names_its_rows", [True, False])
@pytest.mark.parametrize("steps_late", [0, 4, 5])
def test_a_cancel_may_take_a_few_steps_and_no_more(steps_late, names_its_rows):
    class Slow(Scheduler):
        countdown = None

        def cancel(self, request_id):
            self.countdown = steps_late

        def step(self):
            if self.countdown == 0:
                super().cancel(1)
            self.countdown = self.countdown and self.countdown - 1
            return super().step()

    engine = Slow if names_its_rows else without_ids(Slow)
    workload = Workload(Sizing(), (*ONE.events, Submit(Request(1, (4, 5), 8)), Step(), Cancel(1)))
    if steps_late <= 4:
        assert run_workload(engine, workload).steps
    else:
        with pytest.raises(CanaryViolation, match="a cancel was ignored: request 1 got new tokens in 5 steps after it"):
            run_workload(engine, workload)


def test_with_ids_a_dropped_request_is_found_though_another_had_its_prompt():
    class Drops(Scheduler):
        def submit(self, request):
            if request.id == 0:
                super().submit(request)
            else:
                self.model.deliver(request, continuation(request, 0, self.sizing.vocab_size))

    with pytest.raises(CanaryViolation, match="no forward computed the prompt of request 1"):
        run_workload(Drops, Workload(Sizing(), (*ONE.events, Submit(Request(1, (1, 2, 3))))))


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
    driver = EngineDriver(Scheduler, ONE.sizing)
    driver.engine.submit(ONE.requests[0])
    driver.engine.step()
    assert driver.engine.canary.report().steps == 1
    assert driver.trace.recorders[0].entries == []
