"""After drafts are rejected, the recurrent state that is kept must be the one for the accepted tokens."""

import pytest
from integrations.sglang.rig import ON_GPU, one_draft, running, very_slow

pytestmark = pytest.mark.slow

CONVOLUTIONS = {"max_mamba_cache_size": 24, "disable_overlap_schedule": True, "attention_backend": "torch_native"}
VARIABLES = {"RIG_PLAIN_DRAFTS": "1"} | ({} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float32"})


def assert_each_bad_commit_is_found(engine):
    for bug, reason in [
        ("state_of_a_rejected_draft", "MISPLACED"),
        ("state_copied_from_a_neighbour", "KV_CHANGED"),
        ("states_not_kept", "MISPLACED"),
    ]:
        engine.forget()
        reasons, others = engine.strike(bug, length=4, new_tokens=4)
        assert reason in reasons, bug
        assert bool(others) == (bug == "states_not_kept")


def test_the_state_that_is_kept_when_drafts_are_rejected():
    with running("lfm2", **one_draft("STANDALONE") | CONVOLUTIONS | {"variables": VARIABLES}) as engine:
        assert "recurrent state" in engine.coverage()
        engine.serve_a_mix(2, stems=(10,), most_new=6)
        assert_each_bad_commit_is_found(engine)
        engine.forget()
        assert engine.strike("stray_write_to_the_drafts", 6, 3) == ({"KV_CHANGED"}, set())


@very_slow
def test_the_state_that_is_kept_when_drafts_are_accepted():
    options = {
        "speculative_algorithm": "NGRAM",
        "speculative_num_draft_tokens": 3,
        "speculative_ngram_max_bfs_breadth": 1,
    }
    with running("lfm2", variables=VARIABLES | {"RIG_NGRAMS": "1"}, **options, **CONVOLUTIONS) as engine:
        prompt = engine.text(10)
        first, again = (engine.generate({name: prompt}, 9)[name] for name in ("first", "again"))
        assert again["meta_info"]["spec_verify_ct"] < first["meta_info"]["spec_verify_ct"]  # it drafts the first output
        assert (engine.findings(), engine.stats()["identity_unchecked"], engine.recomputed()) == ([], 0, 2)
        assert_each_bad_commit_is_found(engine)


@very_slow
def test_a_gated_delta_net_with_a_tree_of_drafts_and_checkpoints():
    options = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 3, "attention_backend": "triton"}
    options |= {"speculative_ngram_max_bfs_breadth": 2, "max_mamba_cache_size": 40}
    options |= {"mamba_radix_cache_strategy": "extra_buffer", "mamba_track_interval": 64}
    options |= {} if ON_GPU else {"dtype": "float16"}  # Triton's interpreter gets bfloat16 wrong
    variables = {"RIG_NGRAMS": "1"} | ({} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float16"})
    with running("qwen3_5_text", variables=variables, **options) as engine:
        assert "recurrent state" in engine.coverage()
        prompt = engine.text(61)
        first = engine.generate({"first": prompt}, 6)["first"]
        again = engine.generate({"again": prompt}, 6)["again"]  # it drafts the first one's output
        assert again["meta_info"]["spec_verify_ct"] < first["meta_info"]["spec_verify_ct"]
        later = engine.generate({"later": prompt + first["output_ids"]}, 2)["later"]
        assert later["meta_info"]["cached_tokens"] == 64  # from a checkpoint that a verify step left
        assert (engine.findings(), engine.stats()["identity_unchecked"], engine.recomputed()) == ([], 0, 3)
