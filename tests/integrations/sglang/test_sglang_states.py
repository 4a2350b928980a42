"""After drafts are rejected, the recurrent state that is kept must be the one for the accepted tokens."""

import pytest
from integrations.sglang.rig import ON_GPU, one_draft, running, very_slow
from tiny_models import tiny_tokenizer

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
def test_a_state_that_has_seen_drafts_past_the_end_of_a_grammar_is_not_compared():
    options = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 3}
    options |= {"speculative_ngram_max_bfs_breadth": 1, "grammar_backend": "xgrammar"}
    options |= {"skip_tokenizer_init": False, "tokenizer_path": tiny_tokenizer()}
    with running("lfm2", variables=VARIABLES | {"RIG_NGRAMS": "1"}, **options, **CONVOLUTIONS) as engine:
        answer = [30, 31, 32, 33, 2]  # with the token that ends it
        prompt = [*engine.text(3), *answer, 50, 51]  # so that all of it is drafted, and more
        for name in ("first", "again"):
            output = engine.generate({name: prompt}, 20, ignore_eos=False, regex="w30w31w32w33")[name]
        assert (output["output_ids"], output["meta_info"]["spec_verify_ct"] < 4) == (answer, True)
        assert (engine.findings(), engine.recomputed()) == ([], 2)


@very_slow
def test_sglangs_own_bug_of_a_state_that_is_cached_a_token_early_after_a_mixed_step():
    """The request itself is answered rightly, and so must not be reported."""
    drafts = one_draft("EAGLE")
    drafts["variables"] = VARIABLES | {"RIG_MODEL": "lfm2", "RIG_EAGLE_FOR_LFM2": "1"}
    with running("lfm2", enable_mixed_chunk=True, chunked_prefill_size=16, **drafts, **CONVOLUTIONS) as engine:
        prompt = engine.text(8)  # it ends while the other is still being prefilled
        answer = engine.generate({"short": prompt, "long": engine.text(100)}, 3)["short"]["output_ids"]
        assert (engine.findings(), engine.recomputed()) == ([], 2)
        longer = prompt + answer + engine.text(2)
        heir = engine.generate({"heir": longer}, 4)["heir"]
        assert ("MISPLACED", "heir") in engine.findings()
        assert heir["output_ids"] != engine.generate({"alone": longer}, 4, salt="other")["alone"]["output_ids"]


@very_slow
def test_sglangs_own_bug_of_a_streaming_session_that_speculates():
    with running("llama", enable_streaming_session=True, **one_draft("STANDALONE")) as engine:
        session, first, second = engine.ask("open_streaming_session"), engine.text(8), engine.text(4)
        (answer,) = engine.ask("each_alone", [engine.request("first", first, 4) | session])
        (wrong,) = engine.ask("each_alone", [engine.request("second", second, 5) | session])
        assert ("UNWRITTEN", "second") in engine.findings()
        right = engine.generate({"alone": first + answer["output_ids"] + second}, 5, salt="other")["alone"]
        assert wrong["output_ids"] != right["output_ids"]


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
