"""Each feature of SGLang is clean when healthy, really used, and still checked."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from integrations.sglang.models import saved_adapter, saved_drafter, saved_model
from integrations.sglang.rig import ON_GPU, hicache, needs_two, running, two_cores, very_slow
from tiny_models import tiny_vision_model

pytestmark = pytest.mark.slow

KERNELS = "backend=triton"  # on a CPU too, so that they meet the padded steps that a GPU captures


def assert_still_checked(engine, bug="foreign_row", reason="WRONG_PREFIX"):
    engine.forget()
    reasons, others = engine.strike(bug, new_tokens=12)
    assert reason in reasons
    assert not others


def assert_recomputed(engine, bug="wrong_scale"):
    """The bug leaves every record right, so only a rerun can find it."""
    engine.forget()
    assert engine.strike(bug, length=8, new_tokens=10) == ({"RECOMPUTE_MISMATCH"}, set())


def second_turn(engine, length):
    """How many tokens it finds cached."""
    prompt = engine.text(length)
    output = engine.generate({"first": prompt}, 4)["first"]["output_ids"]
    second = engine.generate({"second": prompt + output + engine.text(2)}, 2)["second"]
    assert engine.findings() == []
    assert engine.stats()["identity_unchecked"] == 0
    return second["meta_info"]["cached_tokens"]


def test_pages_and_mixed_chunks_with_every_optional_check():
    """SGLang sizes this pool itself. It has room for 400 slots and 32 MiB, and the records cost it one page."""
    canary, slot_bytes = "track_allocations=1,poison=1,check_finite=1", 1024 if ON_GPU else 2048
    free = {"RIG_FREE_BYTES": str(400 * slot_bytes + (32 << 20))}
    options = {"page_size": 16, "enable_mixed_chunk": True, "max_total_tokens": None, "mem_fraction_static": 1.0}
    with running("llama", canary=canary, variables=free, **options) as engine:
        assert engine.serve_a_mix(12)["cached_tokens"]
        assert_still_checked(engine, "early_free", "FREED")
        assert engine.ask("pool_slots") == 384


def test_poison_spares_kv_that_is_written_again_after_a_flush():
    with running("llama", canary="track_allocations=1,poison=1", attention_backend="triton") as engine:
        prompts = {"only": engine.text(5)}
        before = engine.generate(prompts, 3)["only"]["output_ids"]
        engine.forget()
        assert (engine.generate(prompts, 3)["only"]["output_ids"], engine.findings()) == (before, [])


def test_prompts_that_are_embeddings_are_told_apart():
    def ask(*names):
        fields = {"rid": list(names), "sampling_params": {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}}
        engine.ask("as_the_server_would", fields | {"input_embeds": torch.randn(len(names), 24, size).tolist()})
        return engine.findings()

    size = json.loads(Path(saved_model("llama"), "config.json").read_text())["hidden_size"]
    with running("llama", disable_radix_cache=True, dtype="bfloat16") as engine:
        assert (ask("one", "another"), engine.recomputed()) == ([], 2)
        assert ("WRONG_PREFIX", "victim:foreign_row") in ask("neighbour", "victim:foreign_row")


_PLAIN_WINDOWS = {"swa_full_tokens_ratio": 1.0, "attention_backend": "torch_native"}


def serve_past_the_window(engine):
    """Slots that leave the window are freed in one pool only, so the two pools' slots then differ."""
    for turn in range(3):
        engine.generate({f"r{turn}-{number}": engine.text(50) for number in range(3)}, 4)
    return {reason for reason, _ in engine.findings()}


def test_sglangs_plain_attention_reads_a_window_by_the_other_pools_slots():
    """A real bug. It spoils the reruns too, and each in another way."""
    with running("gemma2", **_PLAIN_WINDOWS) as engine:
        assert serve_past_the_window(engine) == {"RECOMPUTE_MISMATCH"}


def test_a_sliding_window_pool():
    with running("gemma2", variables={"RIG_WINDOW_SLOTS": "1"}, **_PLAIN_WINDOWS) as engine:
        assert "sliding-window" in engine.coverage()
        assert "TorchNativeAttnBackend derives from req_to_token" in engine.coverage("not_covered")
        assert engine.serve_a_mix(12)["cached_tokens"]
        assert serve_past_the_window(engine) == set()
        assert_still_checked(engine, "window_released_early", "RESERVED_SLOT")
        assert_recomputed(engine, "wrong_scale_in_the_window")


_FLASHINFER_ON_A_CPU = dict.fromkeys(
    ["RIG_FLASHINFER", "SGLANG_FLASHINFER_USE_PAGED", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"], "1"
)


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_the_lists_that_the_decode_kernel_reads(backend):
    """Of the full pool and of the window's. Two requests run in one of SGLang's graphs, and three outside them."""
    if ON_GPU and backend == "flashinfer":
        pytest.importorskip("flashinfer")
    graphs = {"cuda_graph_bs_decode": [2]} if ON_GPU else {}
    variables = {"RIG_WHOLE_WINDOW": "1"} if backend == "triton" or ON_GPU else _FLASHINFER_ON_A_CPU
    with running(
        "gemma2",
        canary=KERNELS if backend == "triton" else "",
        variables=variables,
        swa_full_tokens_ratio=0.6,
        attention_backend=backend,
        **graphs,
    ) as engine:
        assert "the lists that the decode kernel reads" in engine.coverage()
        assert "sliding-window" not in engine.coverage("not_covered")
        engine.serve_a_mix(8 if ON_GPU else 3, stems=(18,), most_new=24 if ON_GPU else 6)
        assert second_turn(engine, 6) >= 6
        for bug, neighbours, reason in [
            ("foreign_list", 1, "WRONG_PREFIX"),
            ("stale_list", 2, "WRITE_SLOT_MISMATCH"),
            ("stale_window_list", 1, "MISPLACED"),
            ("window_released_early", 2, "RESERVED_SLOT"),
        ]:
            engine.forget()
            reasons, others = engine.strike(bug, 22 if "window" in bug else 4, 6 if ON_GPU else 2, neighbours)
            assert (reason in reasons, others) == (True, set()), bug
        if not ON_GPU:
            engine.forget()
            assert engine.strike("new_graph_buffers", 4, 3) == (set(), set())


def test_sglangs_own_slip_in_tritons_window_is_found():
    """Its decode step leaves the window's oldest token out. The test above mends that, and is clean."""
    with running("gemma2", swa_full_tokens_ratio=0.6, attention_backend="triton", dtype="float32") as engine:
        engine.generate({"short": engine.text(8), "past the window": engine.text(22)}, 6)
        assert engine.findings() == [("RECOMPUTE_MISMATCH", "past the window")]


def test_convolution_state():
    variables = {} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
    options = {"max_mamba_cache_size": 24, "disable_overlap_schedule": True, "attention_backend": "torch_native"}
    with running("lfm2", canary=KERNELS, variables=variables, **options) as engine:
        assert "recurrent state" in engine.coverage()
        engine.serve_a_mix(4, stems=(70,), most_new=6)
        assert second_turn(engine, 10) >= 10
        assert_recomputed(engine, "wrong_state")
        assert_still_checked(engine, "stale_state", "KV_CHANGED")
        assert "WRONG_PREFIX" in engine.strike("foreign_state")[0]  # which also overwrites the neighbour's


@very_slow
def test_a_gated_delta_net_with_checkpoints():
    options = {"mamba_radix_cache_strategy": "extra_buffer", "mamba_track_interval": 64, "max_mamba_cache_size": 40}
    options |= {} if ON_GPU else {"dtype": "float16"}  # Triton's interpreter gets bfloat16 wrong
    variables = {} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float16"}
    with running("qwen3_5_text", variables=variables, chunked_prefill_size=128, **options) as engine:
        # A checkpoint is taken while decoding, at a prompt's last token, and inside a prompt.
        assert [second_turn(engine, length) for length in (62, 64, 70)] == [64] * 3
        if ON_GPU:
            assert engine.serve_a_mix(8, stems=(58, 70, 130))["cached_tokens"]
        assert_still_checked(engine, "stale_state", "KV_CHANGED")


@pytest.mark.parametrize("branches", [1, pytest.param(2, marks=very_slow)])
def test_speculation(branches):
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": saved_model("llama")}
    options |= {"speculative_num_steps": 2, "speculative_eagle_topk": branches}
    options |= {"speculative_num_draft_tokens": 1 + 2 * branches, "attention_backend": "triton"}
    with running("llama", canary="plant_at_step=1", **options) as engine:
        assert "the draft model's attention" in engine.coverage()
        engine.generate({"planted": engine.text(4)}, 2)
        assert ("KV_CHANGED", "planted") in engine.findings()
        engine.forget()
        totals = engine.serve_a_mix(3, stems=(10,), most_new=12)
        assert 0 < totals["spec_verify_ct"] < totals["completion_tokens"] * 0.7  # so drafts were accepted
        assert_still_checked(engine)


@very_slow
def test_drafts_from_ngrams():
    options = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4, "attention_backend": "triton"}
    with running("llama", variables={"RIG_NGRAMS": "1"}, speculative_ngram_max_bfs_breadth=2, **options) as engine:
        assert "draft model" not in engine.coverage("not_covered")
        prompt = engine.text(6)
        first, second = (engine.generate({name: prompt}, 8)[name]["meta_info"] for name in ("first", "second"))
        assert second["spec_verify_ct"] < first["spec_verify_ct"]  # it drafts the first one's output
        assert (engine.findings(), engine.recomputed(), engine.stats()["identity_unchecked"]) == ([], 2, 0)
        engine.forget()
        reasons, others = engine.strike("foreign_row", length=6, new_tokens=3)
        assert ("WRONG_PREFIX" in reasons, others) == (True, set())


@very_slow
@pytest.mark.parametrize("version", ["", "3"])
def test_eagle(version):
    """Its prefix cache is keyed by pairs of tokens, since the draft pool is shifted by one."""
    drafter = saved_drafter(f"LlamaForCausalLMEagle{version}")
    options = {"speculative_algorithm": f"EAGLE{version}", "speculative_draft_model_path": drafter}
    options |= {"speculative_draft_load_format": "dummy", "speculative_num_steps": 2, "speculative_eagle_topk": 1}
    options |= {"speculative_num_draft_tokens": 3, "attention_backend": "triton"}
    with running("llama", variables={"RIG_MODEL": f"llama_eagle{version}"}, **options) as engine:
        assert "the draft model's attention" in engine.coverage()
        assert engine.serve_a_mix(3, stems=(10,), most_new=6)["spec_verify_ct"]
        assert second_turn(engine, 10) >= 10
        assert_still_checked(engine)


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_hicache(policy):
    with running("llama", hicache_write_policy=policy, **hicache()) as engine:
        assert engine.serve_a_mix(24, stems=(60,) * 6, most_new=6)["from_host"]

        engine.forget()
        for prompt in (prompts := [engine.text(60) for _ in range(6)]):  # the last ones push the first to the host
            engine.generate({"filler": prompt}, 2)
        engine.generate({"victim:damage_on_the_host": prompts[0]}, 2)
        assert ("KV_CHANGED", "victim:damage_on_the_host") in engine.findings()


@very_slow
def test_latent_attention():
    with running("deepseek_v2", attention_backend="triton") as engine:
        assert "latent" in engine.coverage()
        assert engine.serve_a_mix(5, stems=(20,), most_new=6)["cached_tokens"]
        assert_still_checked(engine, "stray_write", "KV_CHANGED")
        assert_recomputed(engine)


@very_slow
@needs_two
def test_data_parallel_attention():
    options = {"tp_size": 2, "attn_dp_size": 2, "max_running_requests": 12, "chunked_prefill_size": 128}
    with running("deepseek_v2", variables=two_cores(), attention_backend="triton", **options) as engine:
        engine.serve_a_mix(5, stems=(10,), most_new=6)
        assert all(each.stats["digests_checked"] for each in engine.statuses())


def test_the_hnd_layout():
    with running(
        "llama", variables={"SGLANG_USE_HND_KVCACHE": "1"}, page_size=16, attention_backend="torch_native"
    ) as engine:
        assert engine.serve_a_mix(3, most_new=6)["completion_tokens"]
        assert_still_checked(engine, "stray_write_within_a_page", "KV_CHANGED")


def test_fp4_and_its_scales():
    with running(
        "llama", kv_cache_dtype="fp4_mx_block16", dtype="bfloat16", attention_backend="torch_native"
    ) as engine:
        assert "full attention, 8 tensors" in engine.coverage()
        assert engine.serve_a_mix(6)["cached_tokens"]
        assert_still_checked(engine, "stray_write_to_a_scale", "KV_CHANGED")


def test_fp8_and_its_scales():
    with running("llama-scaled", canary="check_finite=1", kv_cache_dtype="fp8_e4m3", dtype="bfloat16") as engine:
        assert "4 KV scales" in engine.coverage()
        assert engine.serve_a_mix(6)["cached_tokens"]
        assert_recomputed(engine)
        engine.generate({"neighbour": engine.text(8), "victim:changed_scale": engine.text(8)}, 4)
        assert ("CONSTANT_CHANGED", None) in engine.findings()
        assert engine.ask("succeeds", "update_weights_from_disk", saved_model("llama-scaled"))
        engine.findings()
        engine.serve_a_mix(2)  # new weights may bring new scales


@pytest.mark.skipif(not find_spec("torchvision"), reason="needs scripts/test-engines --with torchvision")
def test_images_under_mrope():
    from PIL import Image

    def ask(sizes, colours=("red", "red")):
        prompt = "w9 <|vision_start|><|image_pad|><|vision_end|>" + " w10" * 5
        requests = [
            {"rid": name, "prompt": prompt, "image_data": Image.new("RGB", size, colour)}
            for (name, size), colour in zip(sizes.items(), colours, strict=False)
        ]
        new_tokens = 100 if ON_GPU else 4  # so that the first is still running when the next one's image is ready
        sampling = {"sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}}
        engine.ask("together", [each | sampling for each in requests])
        return set(engine.findings())

    options = {"skip_tokenizer_init": False, "mm_attention_backend": "sdpa", "enable_mixed_chunk": True}
    with running("qwen2_vl", model_path=tiny_vision_model(), **options) as engine:
        assert "M-RoPE" in engine.coverage()
        for _ in range(2):  # the large one takes two chunks, and then comes from the cache
            assert ask({"small": (84, 56), "large": (280, 224)}) == set()
        assert engine.recomputed() == 4, engine.statuses()[0].not_recomputed
        engine.serve_a_mix(2, stems=(10,), most_new=6)
        for bug, size in (("foreign_delta", (112, 112)), ("swapped_axes", (112, 84))):
            engine.forget()
            others = {"neighbour": (84, 56)} if bug == "foreign_delta" else {}
            assert ask(others | {f"victim:{bug}": size}) == {("WRONG_POSITION", f"victim:{bug}")}
        engine.forget()  # these two prompts differ in nothing but their images
        found = ask(dict.fromkeys(["neighbour", "victim:foreign_row"], (84, 56)), colours=("red", "blue"))
        assert ("WRONG_PREFIX", "victim:foreign_row") in found


def test_lora_adapters_do_not_share_a_prefix():
    options = {
        "enable_lora": True,
        "lora_paths": {"first": saved_adapter()},
        "lora_backend": "triton" if ON_GPU else "torch_native",
    }
    with running("llama", **options) as engine:
        prompt, cached = engine.text(20), []
        for adapter in (None, "first", "first"):
            (output,) = engine.ask("staggered", [engine.request("only", prompt, 3) | {"lora_path": adapter}], 1)
            cached.append(output["meta_info"]["cached_tokens"])
        assert (cached, engine.findings()) == ([0, 0, 19], [])
        assert engine.stats()["digests_checked"] >= 7
        assert engine.recomputed() == 3

        # An adapter that is loaded again has a new id, so it cannot hit the KV of its old self.
        assert engine.ask("succeeds", "unload_lora_adapter", "first")
        assert engine.ask("succeeds", "load_lora_adapter", "first", saved_adapter())
        (output,) = engine.ask("staggered", [engine.request("only", prompt, 3) | {"lora_path": "first"}], 1)
        assert (output["meta_info"]["cached_tokens"], engine.findings()) == (0, [])
