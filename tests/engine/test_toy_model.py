"""The toy model's tokens depend on all that a request reads, and the harness holds an engine to them."""

from dataclasses import replace

import pytest
import torch
from engine.planted import Scheduler

from kvcanary import Batch, CanaryViolation
from kvcanary.engine import (
    Cancel,
    Launch,
    Request,
    Sizing,
    Step,
    Submit,
    ToyModel,
    Workload,
    continuation,
    run_workload,
)

SIZING = Sizing(page_size=2, num_pages=8)
REQUEST = Request(7, (1, 2, 3, 4, 5), max_new_tokens=4)
WORKLOAD = Workload(SIZING, (Submit(REQUEST),))


def batch(pages, start, tokens, **options):
    end = start + len(tokens)
    return Batch.from_block_table(
        block_table=torch.tensor([pages]),
        page_size=2,
        query_start_loc=torch.tensor([0, len(tokens)]),
        seq_lens=torch.tensor([end]),
        slot_mapping=torch.tensor([pages[at // 2] * 2 + at % 2 for at in range(start, end)]),
        input_ids=torch.tensor(tokens),
        **options,
    )


def test_its_tokens_never_change():
    """Saved workloads hold prompts that were made from them."""
    assert [continuation(REQUEST, sample, 32) for sample in (0, 1)] == [(14, 7, 26, 28), (6, 31, 27, 9)]
    assert continuation(replace(REQUEST, stop_after=2), 0, 32) == (continuation(REQUEST, 0, 32)[0], 32)


def test_chunks_and_pages_make_no_difference_and_every_slot_does():
    whole = ToyModel(SIZING).forward(batch([0, 1, 2], 0, REQUEST.prompt))
    model = ToyModel(SIZING)
    assert model.forward(batch([5, 3], 0, (1, 2, 3))) + model.forward(batch([5, 3, 7], 3, (4, 5))) == whole
    assert model.sample(whole[-1], REQUEST) == continuation(REQUEST, 0, 32)[0]
    for slot in (10, 11, 6, 7):
        for layer in (0, 1):
            model.kv[slot, layer] += 1
            assert model.forward(batch([5, 3, 7], 4, (5,))) != whole[-1:]
            model.kv[slot, layer] -= 1
    model.kv[0:2] = model.kv[10:12]
    assert model.forward(batch([0, 3, 7], 4, (5,))) == whole[-1:]


def test_a_page_computed_after_other_tokens_gives_another_state():
    model = ToyModel(SIZING)
    right = model.forward(batch([0, 1, 2], 0, REQUEST.prompt))
    model.forward(batch([3, 4], 0, (9, 9, 3, 4)))
    assert model.forward(batch([0, 4, 2], 4, (5,))) != right[-1:]


def test_a_flat_list_is_read_as_a_table_is():
    paged = batch([2, 0], 0, (1, 2, 3))
    shared = {name: getattr(paged, name) for name in ("page_size", "query_start_loc", "seq_lens", "input_ids")}
    lists = {"kv_indices": torch.tensor([7, 2, 0]), "kv_indptr": torch.tensor([1, 3])}
    flat = Batch.from_kv_indices(slot_mapping=paged.out_cache_loc, **lists, **shared)
    assert ToyModel(SIZING).forward(flat) == ToyModel(SIZING).forward(paged)


def delivering(deliver):
    def on_finish(self, seq):
        deliver(self.model, seq.request, seq.tokens[len(seq.request.prompt) :])

    return type("Engine", (Scheduler,), {"on_finish": on_finish})


@pytest.mark.parametrize(
    ("deliver", "message"),
    [
        (lambda model, r, new: None, "request 7 never ended"),
        (lambda model, r, new: [model.deliver(r, new) for _ in "12"], "request 7 ended twice"),
        (lambda model, r, new: model.deliver(r, new[:-1]), "request 7 ended too soon"),
        (lambda model, r, new: model.deliver(r, [*new, 0]), "request 7 went on past its end"),
        (lambda model, r, new: model.deliver(r, [new[0], new[1] ^ 1], aborted=True), "wrong token at position 6"),
    ],
)
def test_a_wrong_ending_is_named(deliver, message):
    with pytest.raises(CanaryViolation, match=message):
        run_workload(delivering(deliver), WORKLOAD)


def test_a_request_that_was_aborted_or_cancelled_may_be_short():
    assert run_workload(delivering(lambda model, r, new: model.deliver(r, new[:1], aborted=True)), WORKLOAD).steps
    late = Workload(SIZING, (*WORKLOAD.events, Step(9), Cancel(7)))
    assert run_workload(delivering(lambda model, r, new: model.deliver(r, new[:1])), late).steps


def test_one_of_two_equal_requests_cannot_be_dropped():
    engine = type("Engine", (Scheduler,), {"submit": lambda self, r: r.id == 8 or Scheduler.submit(self, r)})
    with pytest.raises(CanaryViolation, match="request 8 never ended"):
        run_workload(engine, Workload(SIZING, (Submit(REQUEST), Submit(replace(REQUEST, id=8)))))


def test_a_launch_needs_the_method_and_is_not_repeated():
    workload = Workload(SIZING, (*WORKLOAD.events, Launch(), Launch(), Step(), Launch()))
    assert run_workload(Scheduler, workload).steps == 4
    with pytest.raises(ValueError, match="has no 'launch'"):
        run_workload(type("Engine", (Scheduler,), {"launch": None}), workload)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ToyModel(16), "sizing must be a Sizing"),
        (lambda: ToyModel(SIZING, 0), "num_slots must be"),
        (lambda: ToyModel(SIZING).forward(batch([0], 0, (1,), sliding_window=2)), "cannot take a window"),
        (lambda: ToyModel(SIZING).forward(batch([0], 0, (1,), parents=torch.tensor([-1]))), "cannot take parents"),
        (lambda: ToyModel(SIZING).deliver(7, [1]), "request must be a Request"),
        (lambda: ToyModel(SIZING).deliver(REQUEST, [1], 1), "sample must be"),
        (lambda: Request(0, (1,), 2, stop_after=3), "stop_after must be from 1 to 2"),
        (lambda: run_workload(Scheduler, WORKLOAD, coverage={}), "coverage must be a Coverage"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=f"^kv-canary: .*{message}"):
        call()
