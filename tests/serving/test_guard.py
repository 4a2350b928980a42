"""One worker's guard, around a toy engine."""

import logging
import uuid
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from toy_worker import Worker

from kvcanary import CanaryViolation, Reason, Violation
from kvcanary.serving import status_files
from kvcanary.serving.metrics import Collector
from kvcanary.serving.patches import Patches, ReportingPatches


@pytest.fixture
def worker(backend, kvcanary_device, tmp_path, monkeypatch):
    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    built = []

    def build(mode="log", **options):
        built.append(Worker(kvcanary_device, backend, tmp_path, mode, **options))
        built[-1].forward((1, 0, 5), (2, 0, 3))
        return built[-1]

    yield build
    for each in built:
        each.guard.close()


def test_a_violation_is_laid_at_the_request_that_has_its_id_now(worker):
    toy = worker(sweep_bytes=0)
    earlier, named = toy.guard.new_standing("r1"), toy.guard.new_standing("r1")
    toy.kv[1][9] += 1
    toy.forward((1, 5, 1))
    toy.guard.idle()
    later = toy.guard.new_standing("r1")
    toy.guard.found(Violation(Reason.RECOMPUTE_MISMATCH, 2, request_id="r1"))  # that of the earlier one
    assert [each.is_reported for each in (earlier, named, later)] == [False, True, False]


def test_the_last_steps_violation_is_delivered_at_the_end_and_counted(worker, tmp_path):
    toy = worker(sweep_bytes=0)
    toy.kv[1][9] += 1
    toy.forward((2, 3, 1), (1, 5, 1))
    toy.guard.close()
    assert toy.named() == [("KV_CHANGED", "r1")]
    assert {each["version"] for kind in ("attached", "violation", "stats") for each in toy.events(kind)} == {1}
    assert toy.events("attached")[0]["not_covered"] == [
        "the weather",
        "the KV bytes of prefixes that no request reads, since sweep_bytes is 0",
    ]
    assert (toy.events("stats")[-1]["steps"], toy.events("stats")[-1]["violations_found"]) == (2, 1)

    samples = Counter()
    for family in Collector(tmp_path).collect():
        for each in family.samples:
            samples[each.name] += each.value
    assert [samples[f"kvcanary_{name}"] for name in ("guarded", "steps_total", "violations_total")] == [0, 2, 1]


def test_each_series_of_the_metrics_is_there_from_the_start_and_only_once(worker, tmp_path):
    worker().guard.close()
    worker()
    samples = [each for family in Collector(tmp_path).collect() for each in family.samples]
    assert len({(each.name, *each.labels.values()) for each in samples}) == len(samples)
    reasons = [(each.labels["reason"], each.value) for each in samples if each.name == "kvcanary_violations_total"]
    assert reasons == [(name, 0) for name in Reason.__members__] * 2


def test_what_the_host_finds_is_counted_and_kept_whatever_the_requests_id(worker):
    toy, name = worker("abort"), uuid.uuid4()
    victims = status_files.Victims("toy")
    toy.guard.found(violation := Violation(Reason.STALE_WEIGHTS, 1, request_id=name), pages=[2])
    toy.guard.close()
    assert (toy.named(), victims.take()) == ([("STALE_WEIGHTS", str(name))], ({str(name)}, {2}))
    assert (toy.guard.report().violations, toy.events("stats")[-1]["violations_found"]) == ((violation,), 1)


def test_damage_that_a_sweep_finds_does_not_cost_a_sound_request_its_pages(worker):
    victims, toy = status_files.Victims("toy"), worker("abort")
    toy.kv[0][17] += 1
    toy.guard.audit_exits({toy.canary: {"r1": [toy.ints(2, 3)]}})
    toy.guard.idle()
    assert victims.take() == (set(), {4})


def test_raise_raises_once_and_tells_the_scheduler(worker):
    scheduler, toy = status_files.Victims("toy"), worker("raise", sweep_bytes=0)
    toy.forward((1, 6, 1))
    with pytest.raises(CanaryViolation, match="'r1'"):
        toy.guard.idle()
    toy.guard.idle()
    with pytest.raises(CanaryViolation, match="'r1'"):
        scheduler.take()


@pytest.mark.parametrize("mode", ["raise", "abort"])
def test_a_canary_that_breaks_tells_the_scheduler(worker, mode):
    scheduler, toy = status_files.Victims("toy"), worker(mode)
    with pytest.raises(ZeroDivisionError):
        toy.guard.patches.run(lambda: 1 / 0)
    with pytest.raises(CanaryViolation, match="ZeroDivisionError"):
        scheduler.take()


def test_abort_sends_the_victim_and_the_page_even_after_temporary_files_are_cleaned(worker, tmp_path):
    victims, toy = status_files.Victims("toy"), worker("abort", sweep_bytes=0)
    (tmp_path / "toy.victims").unlink()
    toy.kv[0][12] += 1
    toy.forward((1, 5, 1), (2, 3, 1))
    toy.guard.idle()
    assert (victims.take(), victims.take()) == (({"r1"}, {3}), (set(), set()))


@pytest.mark.parametrize("exit_audit", [True, False])
def test_the_exit_audit_ignores_the_budget_and_names_the_request(worker, exit_audit):
    toy = worker(canary={"kv_audit_bytes": 0}, sweep_bytes=0, exit_audit=exit_audit)
    toy.kv[0][17] += 1
    toy.guard.audit_exits({toy.canary: {"r1": [toy.ints(2, 3)], "r2": [toy.ints(4)]}})
    toy.forward((0, 0, 1))
    toy.guard.idle()
    assert toy.named() == [("KV_CHANGED", "r2")] * exit_audit
    assert ("exit_audit is off" in str(toy.events("attached"))) != exit_audit
    assert "kv_audit_bytes is 0" in str(toy.events("attached"))


def test_idle_prefixes_are_swept_within_the_budget(worker):
    toy = worker(sweep_bytes=8 * 64)  # a quarter of the pool
    toy.kv[0][16] += 1
    for found in ([], [], [("KV_CHANGED", None)]):
        toy.guard.idle()
        assert toy.named() == found


def test_checks_that_stop_running_raise_an_alarm(worker, tmp_path):
    toy = worker(sweep_bytes=0)
    for _ in range(320):
        toy.guard.patches.run(toy.guard.saw_forward)
    assert "the checks have stopped running" in status_files.statuses(tmp_path)[0].failure


@pytest.mark.parametrize("end", ["idle", "reset", "close"])
def test_a_few_unchecked_forwards_show_when_the_engine_rests(worker, tmp_path, end):
    toy = worker(sweep_bytes=0)
    for _ in range(3):
        toy.guard.saw_forward()
    getattr(toy.guard, end)()
    assert status_files.statuses(tmp_path)[0].failure == "3 forwards went unchecked"


def test_a_trigger_that_cannot_be_deleted_does_no_harm(worker, tmp_path):
    toy = worker("raise", plant_on_file=str(tmp_path), sweep_bytes=0)
    for _ in range(63):
        toy.guard.saw_forward()
    assert not toy.guard.wants_a_fault()


def test_a_file_asks_for_one_fault(worker, tmp_path):
    toy = worker(plant_on_file=str(tmp_path / "now"), sweep_bytes=0)
    (tmp_path / "now").touch()
    assert not toy.guard.wants_a_fault()
    for _ in range(63):
        toy.guard.saw_forward()
    assert toy.guard.wants_a_fault()
    toy.guard.plant(toy.canary, 8)
    toy.forward((1, 5, 1))
    toy.guard.idle()
    assert (toy.named(), toy.guard.wants_a_fault(), (tmp_path / "now").exists()) == (
        [("KV_CHANGED", "r1")],
        False,
        False,
    )


def test_totals_outlive_a_reset_and_an_events_file_that_cannot_be_written(worker, tmp_path, caplog):
    toy = worker()
    (tmp_path / "events").unlink()
    (tmp_path / "events").mkdir()
    toy.guard.reset()
    toy.forward((1, 0, 1))
    logging.getLogger("kvcanary.serving").addHandler(caplog.handler)
    toy.guard.close()
    logging.getLogger("kvcanary.serving").removeHandler(caplog.handler)
    assert status_files.statuses(tmp_path)[0].stats["tokens_written"] == 9
    assert "cannot write" in caplog.text


def test_undoing_a_wrapper_leaves_a_later_one_in_place():
    module, first, second = torch.nn.Identity(), Patches(), Patches()
    first.wrap(module, "forward", lambda original, value: original(value) + 1)
    second.wrap(module, "forward", lambda original, value: original(value) * 10)
    first.undo()
    assert module.forward(2) == 20


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("harmless", [True, False])
def test_a_hook_that_fails_is_reported_and_the_engines_call_runs_at_most_once(side, harmless):
    engine, failures = mock.Mock(), []
    call, patches = engine.call, ReportingPatches(failures.append, harmless)
    patches.follow(engine, "call", **{side: lambda *arguments: 1 / 0})
    with nullcontext() if harmless else pytest.raises(ZeroDivisionError):
        assert [engine.call(), engine.call()] == [call.return_value] * 2
    assert (len(failures), call.call_count) == (1, 2 if harmless else int(side == "after"))


def test_a_widened_predicate_asks_the_hook_only_when_it_is_false_and_outlives_its_failure():
    engine, failures, answers = mock.Mock(), [], [True, False]
    engine.has_work.side_effect = [True, False, False, False, False]
    ReportingPatches(failures.append, harmless=True).widen(engine, "has_work", lambda: answers.pop(0))
    assert [engine.has_work() for _ in range(5)] == [True, True, False, False, False]
    assert list(map(type, failures)) == [IndexError]


def test_a_hook_must_fit_the_engines_call():
    for hooks in ({"before": lambda: None}, {"after": lambda result: None}):
        with pytest.raises(TypeError, match="takes 1 arguments, not 0"):
            ReportingPatches(print, harmless=True).follow(torch.nn.Identity(), "forward", **hooks)


def test_an_idle_engine_is_not_taken_for_a_detached_one(worker, caplog):
    toy = worker(sweep_bytes=0)
    for _ in range(1100):
        toy.guard.idle()
    assert "still attached" not in caplog.text


def test_poison_spares_equal_kv_that_is_checked_late_after_a_reset(backend, kvcanary_device, tmp_path, monkeypatch):
    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    toy = Worker(kvcanary_device, backend, tmp_path, "log", canary={"track_allocations": True, "poison": True})
    for _ in range(2):
        batch = toy.batch((1, 0, 5))
        toy.canary.allocate(batch.out_cache_loc)
        for layer in toy.kv:
            layer[batch.out_cache_loc] = 1
        with toy.canary.step(batch):
            pass
        assert all(bool((layer[batch.out_cache_loc] == 1).all()) for layer in toy.kv)
        toy.guard.reset()
    toy.guard.close()
    assert toy.named() == []
