"""The planned cases reach every goal and variant whatever the seed, pass on sound kernels, and fail small on others."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from random import Random

import pytest
import torch

from kvcanary import cli
from kvcanary.strategies import KVLayout, LayerCase, load_case
from kvcanary.strategies._forward import wide
from kvcanary.strategies._forward.origin import Origin
from kvcanary.strategies._forward.wide import ALL_DAMAGE, Member, WideCase
from kvcanary.strategies._selftest.goals import GOALS
from kvcanary.strategies._selftest.oracles.differential import CPU, Finding, Pair
from kvcanary.strategies._selftest.oracles.wide_checks import check_wide
from kvcanary.strategies._selftest.properties import PROPERTIES
from kvcanary.strategies.campaigns import damaged_batch

backend = pytest.importorskip("kvcanary.kernels.triton_backend", reason="Triton is not available on this platform")

from kvcanary.kernels.tuning import Tuning, tuned  # noqa: E402

SHARDS = 4


def plan(seed, device):
    return [(each, case) for each in PROPERTIES.values() for case in each.planned(Random(seed), device)]


@pytest.mark.parametrize(
    ("device", "tuning"),
    [("cpu", Tuning()), ("cuda", Tuning()), ("cpu", Tuning(verify_tile=1024, slow_tile=64, plan_blocks=((512, 8),)))],
)
def test_the_plan_aims_at_every_goal_and_variant_of_any_tuning(device, tuning):
    reached, variants = set(), defaultdict(set)
    with tuned(tuning):
        for tested, case in plan(f"{device} {tuning}", torch.device(device)):
            reached.update(tested.situations(case))
            for role in case.cast.victims if isinstance(case, WideCase) and not case.int32 else ():
                if case.shows(kind := role.member.damage):
                    variants[kind].add(role.member.variant % ALL_DAMAGE[kind].variants)
    assert [goal for goal in GOALS if goal not in reached | set(variants)] == []
    assert [kind for kind, damage in ALL_DAMAGE.items() if len(variants[kind]) < damage.variants] == []


def test_each_kind_has_the_variants_that_it_declares(monkeypatch):
    choose, counts = wide._Aim.choose, []

    def counted(dice, options):
        counts[-1] *= len(options)
        return choose(dice, options)

    monkeypatch.setattr(wide._Aim, "choose", counted)
    for kind in ALL_DAMAGE:
        counts.append(1)
        damaged_batch(WideCase((Member(damage=kind),), KVLayout((LayerCase(),) * 2), convention="vllm", seed=1))
    wrong = [kind for kind, count in zip(ALL_DAMAGE, counts, strict=True) if count != ALL_DAMAGE[kind].variants]
    assert wrong == ["odd_nan", "nearly_non_finite"]  # theirs depend on the dtype


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_kernels_pass_the_plan(shard, kvcanary_device):
    for tested, case in plan(0, kvcanary_device)[shard::SHARDS]:
        if kvcanary_device.type == "cpu" or not getattr(case, "origin", None):  # other tests need the GPU's memory
            tested.run(case, kvcanary_device)


def test_a_far_pool_lies_past_four_gibibytes():
    kv = KVLayout((LayerCase("float16", 2, 32),))
    stage = WideCase((Member(3, 1),), kv, origin=Origin(page=2**25, row=2**20, row_stride=2**11)).stage(CPU)
    assert stage.batch.out_cache_loc * stage.kv[0].byte_strides[0] >= 2**32
    assert stage.batch.req_pool_indices * stage.batch.req_to_token.stride(0) >= 2**31


def test_each_victim_is_judged_even_where_both_backends_agree(monkeypatch, kvcanary_device):
    case = WideCase((Member(5, 1, "freed_slot", 2), Member(5, 1, "spliced_prefix", 3), Member(5, 1)))
    assert check_wide(case, kvcanary_device)["planted faults"] == 2
    compare = Pair.compare

    def both_report(change):
        def changed(*arguments):
            return replace(report := compare(*arguments), violations=change(report.violations))

        monkeypatch.setattr(Pair, "compare", changed)

    both_report(lambda found: found[:1])
    with pytest.raises(Finding, match="is not reported"):
        check_wide(case, kvcanary_device)
    both_report(lambda found: (*found, *(replace(found[0], row=row) for row in range(3))))
    with pytest.raises(Finding, match="healthy"):
        check_wide(case, kvcanary_device)


def test_reading_past_a_batchs_tensor_is_a_finding(monkeypatch):
    if backend.launch.obstacle(CPU):
        pytest.skip("only on a CPU are reads watched")
    sound = backend.token_args
    monkeypatch.setattr(backend, "token_args", lambda batch: (args := sound(batch))._replace(ids=args.ids + 8))
    with pytest.raises(AssertionError, match="outside its buffers"):
        check_wide(WideCase((Member(1, 2),)), CPU)


@pytest.mark.parametrize("planned", [True, False])
def test_a_wide_failure_shrinks_to_one_request_and_replays(planned, monkeypatch, tmp_path, capsys):
    sound, tested = backend.token_args, PROPERTIES["wide batches"]
    healthy = Member(2, 1, count=9)
    case = WideCase((healthy, Member(9, 4, "freed_slot"), Member(7, 5, "wrong_position", 3), healthy), page_size=4)
    cases = {"planned": lambda *_: [case] * planned, "cases": replace(tested.cases, draw=lambda random: case)}
    monkeypatch.setattr("kvcanary.strategies._selftest.properties.PROPERTIES", {tested.name: replace(tested, **cases)})
    with monkeypatch.context() as patch:
        patch.setattr(backend, "token_args", lambda batch: sound(batch)._replace(positions=0))
        assert cli.main(["fuzz", "-n", "0", "--output", str(tmp_path)]) == 1
        (path,) = tmp_path.iterdir()
        assert load_case(path) == WideCase((Member(damage="wrong_position"),))
        assert re.search(r"│.*>\d<.*│", capsys.readouterr().out)
        assert cli.main(["replay", str(path)]) == 1
    assert json.loads(path.read_text())["property"] == tested.name
    assert cli.main(["replay", str(path)]) == 0


def test_a_run_that_is_too_short_for_its_plan_says_so(capsys):
    assert cli.main(["fuzz", "-n", "0", "--seconds", "0.01", "--seed", "1"]) == 0
    assert re.search(r"Not reached: .*past 2\^32.*, \d+ planned cases that there was no time", capsys.readouterr().out)
