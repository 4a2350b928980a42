"""A release that lacks a name loses the checks that need it, aloud, and keeps the others."""

import re
from pathlib import Path

import pytest
from integrations.transformers import faults
from integrations.transformers.rig import PROMPTS, Setup, decoding, generate, switched_on, tiny_model

from kvcanary.integrations.transformers import attach, needs, release
from kvcanary.serving import probing


@pytest.fixture
def without(monkeypatch):
    def hide(member):
        monkeypatch.setattr(probing, "is_present", lambda name: f".{member}" not in name)
        needs.checks_that_are_off.cache_clear()

    yield hide
    needs.checks_that_are_off.cache_clear()


def use_both_ways():
    with faults.flipped_bit():
        generate(Setup(), prompts=PROMPTS[:1])
    model = tiny_model("full")
    model.generate(model.dummy_inputs["input_ids"][:1, :3].cpu(), decoding(2))


def test_the_installed_release_has_every_name():
    assert needs.checks_that_are_off() == {}


def test_every_private_name_that_is_read_is_probed():
    source, probed = Path(release.__file__).read_text(), str(needs.RELEASE.needs)
    read = set(re.findall(r"(?<!self)\.(_[a-z]\w+)", source)) | set(re.findall(r'"(_[a-z]\w+)"', source))
    of_peft, of_latent_attention = {"_active_adapter", "_disable_adapters"}, {"_latent_token_views"}
    # A release without the last is refused when such a model starts, since its layers then have no views at all.
    assert {name for name in read if name not in probed} == of_peft | of_latent_attention


@pytest.mark.parametrize(
    ("member", "off", "recomputed"),
    [
        ("_true_initial_tokens", [needs.OLD_WEIGHTS], 2),
        ("_get_running_beams_for_next_iteration", [needs.GENERATE], 1),
        ("_supports_default_dynamic_cache", [needs.RECOMPUTATION, needs.GENERATE], 0),
    ],
)
def test_the_other_checks_run_on(without, member, off, recomputed):
    without(member)
    with attach("log") as canary:
        use_both_ways()
    report = canary.report()
    gaps = [note for note in report.notes if note.startswith("does not check")]
    assert [check in gap and member in gap for check, gap in zip(off, gaps, strict=True)] == [True] * len(off)
    assert (report.violations[0].reason.name, report.requests_recomputed) == ("KV_CHANGED", recomputed)


def test_generate_is_checked_where_continuous_batching_cannot_be(without):
    without("_offload_to_cpu")
    with switched_on() as switch:
        use_both_ways()
        batching, plain = switch.statuses()
    assert "lacks" in batching.failure
    assert (plain.failure, plain.stats["requests_recomputed"]) == (None, 1)
