"""`workloads` and `engine_machine`: valid values, every edge, bounds kept, and small counterexamples."""

import re
import runpy
from contextlib import suppress
from itertools import combinations, pairwise
from pathlib import Path
from random import Random

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import run_state_machine_as_test

from kvcanary import CanaryViolation
from kvcanary.engine import Cancel, Coverage, EngineCrash, Launch, Step, Submit, run_workload
from kvcanary.simulator import SimulatedEngine, SimulatorConfig
from kvcanary.strategies import engine_machine, workloads
from kvcanary.strategies._engines.sources import Seeded
from kvcanary.strategies._engines.traffic import PACES, Clients, PromptScale, TrafficBounds

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "own_scheduler.py"))
Scheduler, SaltlessScheduler = EXAMPLE["Scheduler"], EXAMPLE["SaltlessScheduler"]


class LocklessScheduler(Scheduler):
    def lock(self, pages):
        pass


class LeakyScheduler(Scheduler):
    def cancel(self, request_id):
        self.running = [seq for seq in self.running if seq.request.id != request_id]
        super().cancel(request_id)


def situations_in(workload):
    """Name the situations, known to find bugs, that a workload holds."""
    sizing, requests = workload.sizing, workload.requests
    page, chunk = sizing.page_size, sizing.chunk_size
    lengths = [len(request.prompt) for request in requests]
    pages = [request.pages_needed(page) for request in requests]
    pairs = list(combinations(requests, 2))
    neighbours = list(zip(workload.events, workload.events[1:], strict=False))
    reached = {
        "one-token prompt": 1 in lengths,
        "prompt ends at a page edge": page > 1 and any(n % page == 0 for n in lengths),
        "prompt ends just past a page edge": page > 1 and any(n > page and n % page == 1 for n in lengths),
        "prompt ends at a chunk edge": chunk > 1 and any(n % chunk == 0 for n in lengths),
        "prompt ends just past a chunk edge": chunk > 1 and any(n > chunk and n % chunk == 1 for n in lengths),
        "no spare page": sizing.num_pages in pages,
        "requests outgrow the pool": sum(pages) > sizing.num_pages,
        "fork": any(request.samples > 1 for request in requests),
        "cancel": any(isinstance(event, Cancel) for event in workload.events),
        "cancel after a step": any(isinstance(a, Step) and isinstance(b, Cancel) for a, b in neighbours),
        "shared page, then different tokens": any(
            a.salt == b.salt
            and a.prompt[:page] == b.prompt[:page]
            and any(x != y for x, y in zip(a.prompt, b.prompt, strict=False))
            for a, b in pairs
        ),
        "same prompt, another salt": any(a.prompt == b.prompt and a.salt != b.salt for a, b in pairs),
        "identical prompts arrive together": any(
            isinstance(a, Submit) and isinstance(b, Submit) and a.request.prompt == b.request.prompt
            for a, b in neighbours
        ),
        "a prompt returns after another": any(
            a.prompt == c.prompt != b.prompt for a, b, c in zip(requests, requests[1:], requests[2:], strict=False)
        ),
    }
    return {name for name, holds in reached.items() if holds}


def test_200_examples_are_valid_and_reach_every_edge():
    reached = set()

    @settings(max_examples=200)
    @given(workloads())
    def explore(workload):
        sizing = workload.sizing
        for request in workload.requests:
            assert request.samples * (len(request.prompt) + request.max_new_tokens) <= sizing.num_slots
            assert request.samples <= sizing.max_running
            assert all(0 <= token < sizing.vocab_size for token in request.prompt)
        reached.update(situations_in(workload))

    explore()
    assert reached == {
        "one-token prompt",
        "prompt ends at a page edge",
        "prompt ends just past a page edge",
        "prompt ends at a chunk edge",
        "prompt ends just past a chunk edge",
        "no spare page",
        "requests outgrow the pool",
        "fork",
        "cancel",
        "cancel after a step",
        "shared page, then different tokens",
        "same prompt, another salt",
        "identical prompts arrive together",
        "a prompt returns after another",
    }


@given(
    workloads(
        min_requests=2,
        max_requests=3,
        max_prompt_len=5,
        max_new_tokens=2,
        max_samples=1,
        min_page_size=3,
        max_page_size=7,
        min_chunk_size=2,
        max_chunk_size=3,
        min_spare_pages=1,
        max_spare_pages=1,
        vocab_size=2,
        salts=["x"],
        cancels=False,
    )
)
def test_bounds_are_kept(workload):
    requests, sizing = workload.requests, workload.sizing
    assert 2 <= len(requests) <= 3
    assert (sizing.page_size, sizing.vocab_size, sizing.chunk_size in (2, 3)) == (4, 2, True)
    assert sizing.num_pages == 1 + max(request.pages_needed(4) for request in requests)
    assert all(len(r.prompt) <= 5 and r.max_new_tokens <= 2 and (r.samples, r.salt) == (1, "x") for r in requests)
    assert not any(isinstance(event, Cancel) for event in workload.events)


@given(workloads())
def test_by_default_an_engine_needs_no_large_page_no_launch_and_no_early_stop(workload):
    assert workload.sizing.page_size <= 8
    assert (workload.sizing.max_seq_len, workload.sizing.chunk_size <= 32) == (32, True)
    assert Launch() not in workload.events
    assert all(request.stop_after is None for request in workload.requests)


def test_traffic_can_be_drawn_for_an_engine_of_unknown_size():
    bounds = TrafficBounds(2, 6, 4, 1, 1000, [None], cancels=True, early_stops=False, in_flight=False)
    source, scale = Seeded(Random(0)), PromptScale(page=16, chunk=64, longest=200)
    drawn = [Clients(bounds, scale, pace, source).traffic(source) for pace in PACES * 20]
    assert all(2 <= len(traffic.requests) <= 6 for traffic in drawn)
    lengths = {len(request.prompt) for traffic in drawn for request in traffic.requests}
    assert {16, 17, 64, 200} <= lengths
    assert max(lengths) == 200


def is_spliced(workload):
    """Some prompt has one request's first page, and then the second page of another."""
    size = workload.sizing.page_size
    pages = {(r.prompt[:size], r.prompt[size : 2 * size]) for r in workload.requests if len(r.prompt) > 2 * size}
    return any(a != c and b != d and (a, d) in pages for a, b in pages for c, d in pages)


@pytest.mark.parametrize(
    "wanted",
    [
        is_spliced,
        lambda workload: any(r.stop_after and r.stop_after < r.max_new_tokens for r in workload.requests),
        lambda workload: any(a == Launch() and isinstance(b, Cancel) for a, b in pairwise(workload.events)),
    ],
    ids=["spliced", "early stop", "cancel in flight"],
)
def test_the_harder_workloads_come_up(wanted):
    strategy = workloads(min_requests=4, min_page_size=4, early_stops=True, in_flight=True)
    assert find(strategy, wanted, settings=settings(max_examples=1000, phases=[Phase.generate]))


def test_prompts_and_chunks_can_grow_with_the_page():
    strategy = workloads(max_requests=1, min_page_size=256, max_page_size=256, max_prompt_len=None, max_chunk_size=None)
    large = settings(max_examples=1000, phases=[Phase.generate])
    assert find(strategy, lambda w: min(len(w.requests[0].prompt), w.sizing.chunk_size) > 512, settings=large)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"min_requests": 9}, "min_requests=9 is above max_requests=8"),
        ({"max_prompt_len": 0}, "max_prompt_len"),
        ({"max_samples": True}, "max_samples"),
        ({"min_page_size": 5, "max_page_size": 7}, "no power of two"),
        ({"in_flight": 1}, "in_flight must be"),
        ({"salts": []}, "salts must be"),
        ({"salts": "ab"}, "salts must be"),
        ({"salts": [1]}, "salt must be a str or None"),
        ({"max_prompt_len": 1 << 20}, "these bounds allow an invalid workload"),
    ],
)
def test_impossible_bounds_are_refused(bounds, message):
    with pytest.raises(InvalidArgument, match=message):
        workloads(**bounds)


@settings(max_examples=10)
@given(workloads())
def test_healthy_engines_are_clean(workload):
    assert not run_workload(Scheduler, workload).violations
    assert not run_workload(lambda sizing: SimulatedEngine(SimulatorConfig(sizing)), workload).violations


def test_the_machine_passes_a_healthy_engine():
    delivered = set()

    class Counted(Scheduler):
        def on_finish(self, seq):
            delivered.add(self)
            super().on_finish(seq)

    machine = engine_machine(Counted, coverage=(coverage := Coverage()), **Scheduler.kvcanary_bounds)
    run_state_machine_as_test(machine, settings=settings(max_examples=10, stateful_step_count=8))
    assert coverage.reached["leak check"] == coverage.workloads >= 10
    assert coverage.reached["output check"] == len(delivered) > 0


def shrinking(**more):
    return settings(max_examples=2000, phases=[Phase.generate, Phase.shrink], report_multiple_bugs=False, **more)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [SaltlessScheduler, LocklessScheduler, LeakyScheduler])
def test_a_planted_bug_shrinks_to_at_most_two_requests(engine):
    tried = []

    @shrinking()
    @given(
        workloads(min_requests=0, max_requests=5, max_prompt_len=6, max_new_tokens=2, max_samples=1, max_spare_pages=2)
    )
    def check(workload):
        tried.append(workload)
        with suppress(EngineCrash):  # a leak can also leave the engine stuck, which is reported apart
            run_workload(engine, workload)

    with pytest.raises(CanaryViolation):
        check()
    assert len(tried[-1].requests) <= 2


@pytest.mark.slow
def test_the_machine_shrinks_a_planted_bug_and_prints_its_workload():
    machine = engine_machine(SaltlessScheduler, max_prompt_len=3, max_new_tokens=1, max_samples=1, max_page_size=1)
    with pytest.raises(CanaryViolation, match="WRONG_PREFIX") as failure:
        run_state_machine_as_test(machine, settings=shrinking(stateful_step_count=4))
    (note,) = (note for note in failure.value.__notes__ if note.startswith("# For run_workload: Workload("))
    assert note.count("Submit(") == 2
    assert re.findall(r"state.submit\(request=Request\(id=(\d)", "\n".join(failure.value.__notes__)) == ["0", "1"]


def test_the_machine_keeps_its_bounds():
    runs = []

    class Recorder(Scheduler):
        def __init__(self, sizing):
            super().__init__(sizing)
            runs.append([])

        def submit(self, request):
            runs[-1].append(request)
            super().submit(request)

        def cancel(self, request_id):
            raise NotImplementedError

    machine = engine_machine(Recorder, max_requests=2, max_prompt_len=3, max_new_tokens=1, cancels=False)
    run_state_machine_as_test(machine, settings=settings(max_examples=10, stateful_step_count=12))
    assert max(map(len, runs)) == 2
    assert all(request.max_len <= 4 for run in runs for request in run)
    with pytest.raises(InvalidArgument, match="min_requests does not apply"):
        engine_machine(Scheduler, min_requests=2)
