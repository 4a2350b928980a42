"""The planned cases reach every situation and variant, pass on sound kernels, and fail small on others."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from random import Random

import pytest
import torch

from kvcanary import cli
from kvcanary.strategies import KVLayout, LayerCase, load_case
from kvcanary.strategies._forward.built_step import BuiltStep
from kvcanary.strategies._forward.damage.registry import DAMAGE
from kvcanary.strategies._forward.origin import Origin
from kvcanary.strategies._forward.step_case import StepCase
from kvcanary.strategies._selftest import properties
from kvcanary.strategies._selftest.oracles.differential import CPU, BackendPair, Discrepancy
from kvcanary.strategies._selftest.oracles.step_checks import check_step, must_show
from kvcanary.strategies._selftest.plan.case_maker import group
from kvcanary.strategies._selftest.properties import PROPERTIES
from kvcanary.strategies._selftest.situations import SITUATIONS

backend = pytest.importorskip("kvcanary.kernels.triton_backend", reason="Triton is not available on this platform")

from kvcanary.kernels.tuning import Tuning, tuned  # noqa: E402

SHARDS = 4


def plan(seed, device):
    return [(each, case) for each in PROPERTIES.values() for case in each.planned(Random(seed), device)]


@pytest.mark.parametrize(
    ("device", "tuning"),
    [
        ("cpu", Tuning()),
        pytest.param("cuda", Tuning(), marks=pytest.mark.slow),
        pytest.param("cpu", Tuning(verify_tile=1024, slow_tile=64, plan_blocks=((512, 8),)), marks=pytest.mark.slow),
    ],
)
def test_the_plan_aims_at_every_situation_and_variant_of_any_tuning(device, tuning):
    reached, variants = set(), defaultdict(set)
    with tuned(tuning):
        for tested, case in plan(f"{device} {tuning}", torch.device(device)):
            reached.update(tested.situations(case))
            if isinstance(case, StepCase) and not case.int32:
                for damage in (target.damage for target in case.expanded.targets if must_show(case, target.damage)):
                    variants[damage.kind].add(damage.variant % DAMAGE[damage.kind].variants)
    assert [name for name in SITUATIONS if name not in reached | set(variants)] == []
    assert [kind for kind, damage in DAMAGE.items() if len(variants[kind]) < damage.variants] == []


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_kernels_pass_the_plan(shard, kvcanary_device):
    too_large = 0
    for tested, case in plan(0, kvcanary_device)[shard::SHARDS]:
        try:
            tested.run(case, kvcanary_device)
        except torch.OutOfMemoryError:
            if kvcanary_device.type == "cpu":
                raise
            too_large += 1
    if too_large:
        pytest.skip(f"other processes left the GPU too little memory for {too_large} cases. The rest passed")


def test_a_far_pool_lies_past_four_gibibytes():
    kv = KVLayout((LayerCase("float16", 2, 32),))
    built = BuiltStep(StepCase((group(3, 1),), kv, origin=Origin(page=2**25, row=2**20, row_stride=2**11)), CPU)
    assert built.batch.out_cache_loc * built.pool.views[0].byte_strides[0] >= 2**32
    assert built.batch.req_pool_indices * built.batch.req_to_token.stride(0) >= 2**31


def test_each_victim_is_judged_even_where_both_backends_agree(monkeypatch, kvcanary_device):
    case = StepCase((group(5, 1, "freed_slot", 2), group(5, 1, "spliced_prefix", 3), group(5, 1)))
    assert check_step(case, kvcanary_device)["planted faults"] == 2
    compare = BackendPair.compare

    def both_report(change):
        def changed(*arguments):
            return replace(report := compare(*arguments), violations=change(report.violations))

        monkeypatch.setattr(BackendPair, "compare", changed)

    both_report(lambda found: found[:1])
    with pytest.raises(Discrepancy, match="is not reported"):
        check_step(case, kvcanary_device)
    both_report(lambda found: (*found, *(replace(found[0], row=row) for row in range(3))))
    with pytest.raises(Discrepancy, match="healthy"):
        check_step(case, kvcanary_device)


def test_reading_past_a_batchs_tensor_is_a_finding(monkeypatch):
    if backend.launch.obstacle(CPU):
        pytest.skip("only on a CPU are reads watched")
    sound = backend.token_args
    monkeypatch.setattr(backend, "token_args", lambda batch: (args := sound(batch))._replace(ids=args.ids + 8))
    with pytest.raises(AssertionError, match="outside its buffers"):
        check_step(StepCase((group(1, 2),)), CPU)


@pytest.mark.slow
@pytest.mark.parametrize("planned", [True, False])
def test_a_wide_failure_shrinks_to_one_request_and_replays(planned, monkeypatch, tmp_path, capsys):
    sound, tested = backend.token_args, PROPERTIES["wide batches"]
    healthy = group(2, 1, count=9)
    case = StepCase((healthy, group(9, 4, "freed_slot"), group(7, 5, "wrong_position", 3), healthy), page_size=4)
    cases = {"planned": lambda *_: [case] if planned else [], "cases": replace(tested.cases, draw=lambda random: case)}
    tested = replace(tested, **cases)
    monkeypatch.setattr(properties, "PROPERTIES", {tested.name: tested})
    monkeypatch.setattr(properties, "_wide_batches", lambda requests: tested)  # which a GPU takes in its place
    with monkeypatch.context() as patch:
        patch.setattr(backend, "token_args", lambda batch: sound(batch)._replace(positions=0))
        assert cli.main(["fuzz", "-n", "0", "--output", str(tmp_path)]) == 1
        (path,) = tmp_path.iterdir()
        assert load_case(path) == StepCase((group(kind="wrong_position"),))
        assert re.search(r"│.*>\d<.*│", capsys.readouterr().out)
        assert cli.main(["replay", str(path)]) == 1
    assert json.loads(path.read_text())["property"] == tested.name
    assert cli.main(["replay", str(path)]) == 0


def test_a_run_that_is_too_short_for_its_plan_says_so(capsys):
    assert cli.main(["fuzz", "-n", "0", "--seconds", "0.01", "--seed", "1"]) == 0
    assert re.search(r"Not reached: .*past 2\^32.*, \d+ planned cases that the run did not", capsys.readouterr().out)
