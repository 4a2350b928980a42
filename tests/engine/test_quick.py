"""The harness's short cut does exactly what the reference would, or nothing at all."""

from collections import Counter
from dataclasses import fields, replace
from random import Random

import pytest
import torch
from engine.planted import Scheduler, drawn

from kvcanary import Batch
from kvcanary.backend import Job, Mark
from kvcanary.engine import run_workload
from kvcanary.engine._listed import ListedBatch
from kvcanary.engine._quick import QuickBackend
from kvcanary.engine._trace import Recorder
from kvcanary.reference import ReferenceBackend


def nudged(random, tensor):
    """A copy with one value changed."""
    copy = tensor.clone()
    flat = copy.view(-1)
    index, other = random.randrange(len(flat)), int(flat[random.randrange(len(flat))])
    flat[index] = random.choice([other, 0, -1, 1 << 20, int(flat[index]) ^ 1, int(flat[index]) ^ 2])
    return copy


def varied(random, batch):
    """The batch in another form, and half of the time with one wrong value."""
    batch = batch.spelled_out() if random.random() < 0.5 else batch
    options = [
        {"prefix_digests": None},
        {"positions": None},
        {"expected_tokens": batch.input_ids},
        {"sliding_window": random.randint(1, 6)},
    ]
    rare = [{"read_from": torch.ones(batch.size, dtype=torch.int64)}, {"parents": torch.full_like(batch.input_ids, -1)}]
    for changes in random.sample(options, random.randint(0, 2)) + rare[: random.choice([0] * 14 + [1, 2])][-1:]:
        batch = replace(batch, **changes)
    if random.random() < 0.5:
        name = random.choice([f.name for f in fields(Batch) if isinstance(getattr(batch, f.name), torch.Tensor)])
        batch = replace(batch, **{name: nudged(random, getattr(batch, name))})
    return batch


def twins(random, pool):
    """Both backends, on copies of a pool in which a record may be damaged."""
    hot = pool.hot.clone()
    if random.random() < 0.3:
        hot[random.randrange(len(hot)), random.randrange(2)] ^= random.choice([1, 1 << 32, 1 << 62, -(1 << 63)])
    changes = random.choice([{}] * 6 + [{"verify_budget": 3}, {"padding_row": 1}, {"track_allocations": False}])
    pools = [replace(pool, hot=hot.clone(), cold=pool.cold.clone() + 1, **changes) for _ in range(2)]
    backends = QuickBackend(pools[0]), ReferenceBackend(pools[1])
    for backend in backends:
        backend.reset(backend.counters()._replace(steps=7))
    return backends


def test_it_equals_the_reference_or_does_nothing(monkeypatch):
    random, outcomes = Random(0), Counter()

    def compare(kind, pool, quickly, slowly):
        quick, reference = twins(random, pool)
        if taken := quickly(quick):
            slowly(reference)
        outcomes[kind, taken] += 1
        assert not reference.news().violations
        assert quick.counters() == reference.counters()
        assert torch.equal(quick._pool.hot, reference._pool.hot)
        assert torch.equal(quick._pool.cold, reference._pool.cold)

    def run(self, jobs, advance, original=Recorder.run):
        for _ in range(5):
            batches = [varied(random, jobs[0].batch) for _ in range(random.choice([1] * 9 + [2]))]
            compare(
                "step",
                self._pool,
                lambda quick, given=batches: quick.try_step(
                    [ListedBatch(each, quick._pool.padding_row) for each in given]
                ),
                lambda reference, given=batches: reference.run([Job(each, True, True) for each in given], True),
            )
        original(self, jobs, advance)

    def mark(self, slots, mark, original=Recorder.mark):
        given, how = random.choice([slots, slots, nudged(random, slots)]), random.choice([mark, mark, *Mark])
        compare("mark", self._pool, lambda q: q.try_mark(given.tolist(), how), lambda r: r.mark(given, how))
        original(self, slots, mark)

    monkeypatch.setattr(Recorder, "run", run)
    monkeypatch.setattr(Recorder, "mark", mark)
    for workload in drawn(25, max_prompt_len=10):
        run_workload(Scheduler, workload)
    assert min(outcomes[kind, taken] for kind in ("step", "mark") for taken in (False, True)) > 50


def test_it_takes_nearly_all_of_a_healthy_engines_steps(monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "run", None)
    monkeypatch.setattr(ReferenceBackend, "mark", None)
    assert sum(run_workload(Scheduler, workload).steps for workload in drawn(10)) > 50


def test_the_report_is_that_of_an_engine_outside_the_harness():
    for workload in drawn(5, in_flight=False, cancels=False):
        alone, events = Scheduler(workload.sizing), [event for event in workload.events if hasattr(event, "request")]
        assert type(alone.canary._backend) is ReferenceBackend
        for event in events:
            alone.submit(event.request)
        while alone.step():
            pass
        report = run_workload(Scheduler, replace(workload, events=tuple(events)))
        assert replace(report, notes=()) == replace(alone.canary.report(), notes=())


@pytest.mark.parametrize(("first", "is_usual"), [(0, True), (5, False)])
def test_a_first_query_start_that_is_not_zero_is_left_to_the_reference(first, is_usual):
    lists = {
        "block_table": [[0]],
        "query_start_loc": [first, 1],
        "seq_lens": [1],
        "slot_mapping": [0],
        "input_ids": [7],
    }
    batch = Batch.from_block_table(page_size=4, **{name: torch.tensor(values) for name, values in lists.items()})
    assert ListedBatch(batch).usual == is_usual
