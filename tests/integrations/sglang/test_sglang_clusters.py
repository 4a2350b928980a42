"""Engines of several stages, replicas and hosts."""

import pytest
from integrations.sglang.rig import EngineDiedError, needs_two, on_two_hosts, running, two_cores

pytestmark = [pytest.mark.slow, needs_two]


def ranks(engine):
    return sorted((status.rank, status.ranks) for status in engine.statuses())


def test_each_stage_of_a_pipeline_is_checked():
    with running("llama", variables=two_cores(), pp_size=2, pp_max_micro_batch_size=2) as engine:
        assert ranks(engine) == [(0, 2), (1, 2)]
        assert "tokens give, with pipeline parallelism" in engine.coverage("not_covered")
        assert engine.serve_a_mix(6)["cached_tokens"]
        assert engine.strike("stray_write_in_the_last_stage") == ({"KV_CHANGED"}, set())
        assert all("of stage 1" in event["worker"] for event in engine.events("violation"))


def test_each_replica_checks_and_recomputes_its_own_requests():
    with running("llama", variables=two_cores(), dp_size=2) as engine:
        assert ranks(engine) == [(0, 2), (1, 2)]
        engine.serve_a_mix(6)
        assert all(status.stats["requests_recomputed"] for status in engine.statuses())


def test_another_hosts_findings_totals_and_victims_reach_the_first(tmp_path):
    with on_two_hosts(tmp_path, "abort") as engine:
        engine.serve_a_mix(2)
        assert ranks(engine) == [(0, 2), (1, 2)]
        assert len({status.stats["tokens_written"] for status in engine.statuses()}) == 1

        name = "victim:stray_write_on_the_last_rank"
        outputs = engine.generate({"neighbour": engine.text(8), name: engine.text(8)}, 200)
        assert [each["meta_info"]["finish_reason"]["type"] for each in outputs.values()] == ["length", "abort"]
        assert ("KV_CHANGED", name) in engine.findings()

        assert engine.strike("wrong_scale_on_the_last_rank", new_tokens=8) == ({"RECOMPUTE_MISMATCH"}, set())


def test_a_host_without_the_switch_holds_nothing_up(tmp_path):
    with on_two_hosts(tmp_path, "log", other_mode="off") as engine:
        assert "since the hosts' KVCANARY variables differ" in engine.coverage("not_covered")
        engine.serve_a_mix(2)
        assert ranks(engine) == [(0, 2)]


def test_abort_needs_the_switch_on_every_host(tmp_path):
    with pytest.raises(EngineDiedError, match="cannot check ranks that are not all in abort mode"):
        on_two_hosts(tmp_path, "abort", other_mode="off").__enter__()
