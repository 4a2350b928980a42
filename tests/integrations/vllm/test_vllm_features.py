"""Each feature of vLLM is clean when healthy, really used, and still checked."""

import json
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from integrations.vllm import bugs
from integrations.vllm.rig import BLOCK, ON_GPU, needs_gpu, on_request, running, saved_adapter
from tiny_models import tiny_model, tiny_vision_model

from kvcanary import Canary

pytestmark = pytest.mark.slow
needs_torchvision = pytest.mark.skipif(
    not find_spec("torchvision"), reason="needs scripts/test-engines --with torchvision"
)


@mock.patch("kvcanary.serving.guard._CHORE_STEPS", 2)  # so that the pool is swept between steps
def serve_a_mix(engine, new_tokens=4):
    """Two rounds, so that the second hits the cache. Repeats give an n-gram drafter something to find."""
    shared = engine.text(4) * (engine.runner.cache_config.block_size // 2)  # vLLM enlarges a block to hold a state
    for turn in range(2):
        engine.generate({f"{turn}{each}": shared + engine.text(1 + each) * 2 for each in range(2)}, new_tokens)
    assert engine.findings() == []
    assert engine.stats()["digests_checked"] > 0
    assert engine.stats()["identity_unchecked"] == 0


def assert_still_checked(engine, bug=bugs.foreign_row, reason="WRONG_PREFIX"):
    with bugs.planted(engine.runner, bug):
        engine.generate({"neighbour": engine.text(2 * BLOCK), "victim": engine.text(2 * BLOCK)}, 4)
    assert (reason, "victim") in engine.findings()


def coverage(engine, kind="covered"):
    return " ".join(engine.events("attached")[0][kind])


def without_extra_keys():
    from vllm_rig import no_extra_keys

    return mock.patch("vllm.v1.core.kv_cache_utils.generate_block_hash_extra_keys", no_extra_keys)


def nap(engine):
    engine.llm.sleep(level=1)
    engine.llm.wake_up()


def test_sliding_and_full_groups():
    with running(tiny_model("gemma3_text")) as engine:
        assert "sliding-window" in coverage(engine)
        serve_a_mix(engine)
        assert engine.metric("prefix_cache_hits")
        assert_still_checked(engine)


def test_every_optional_check_with_frees_and_reuse():
    canary = "track_allocations=1,poison=1,check_finite=1"
    options = {"num_gpu_blocks_override": 6, "max_model_len": 64, "enable_sleep_mode": ON_GPU}
    with running(tiny_model("llama"), canary=canary, **options) as engine:
        serve_a_mix(engine)
        for empty_the_cache in (lambda: None, engine.llm.reset_prefix_cache, lambda: nap(engine)):
            empty_the_cache()
            engine.generate({"evicting": engine.text(3 * BLOCK + 5)}, 2)
            assert engine.findings() == []

        engine.add("victim", engine.text(5), 4)
        engine.llm.llm_engine.step()
        manager = engine.core.scheduler.kv_cache_manager
        manager.block_pool.free_blocks(manager.get_blocks(next(iter(engine.core.scheduler.requests))).blocks[0])
        engine.drain()
        assert ("FREED", "victim") in engine.findings()


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation(method):
    drafter = (
        {"model": tiny_model("llama")} if method == "draft_model" else {"prompt_lookup_max": 2, "prompt_lookup_min": 1}
    )
    config = {"method": method, "num_speculative_tokens": 2, **drafter}
    with running(tiny_model("llama"), speculative_config=config) as engine:
        serve_a_mix(engine, 6)
        assert engine.metric("spec_decode_num_draft_tokens")
        assert engine.statuses()[-1].situations["speculation"] > 0
        assert ("draft model's KV" in coverage(engine, "not_covered")) == (method == "draft_model")
        if method == "draft_model":
            assert_the_drafter_is_recomputed(engine)
        assert_still_checked(engine)


def assert_the_drafter_is_recomputed(engine):
    """Wrong KV in a drafter changes no answer, so nothing else would show it."""
    assert "in the draft model" in coverage(engine)
    engine.add("victim", engine.text(BLOCK + 4), 4)
    engine.llm.llm_engine.step()
    scheduler, layer = engine.core.scheduler, min(engine.runner.speculator.draft_attn_layer_names)
    first_blocks = [own[0] for own in scheduler.kv_cache_manager.get_block_ids(next(iter(scheduler.requests)))]
    with torch.inference_mode():
        engine.runner.kv_caches_by_layer[layer][first_blocks] *= -1
    engine.drain()
    assert engine.findings() == [("RECOMPUTE_MISMATCH", "victim")]
    assert engine.events("violation")[-1]["layer"] == 2
    # The rerun had row 0. On a GPU, a padding row of the drafter's next graph may look up whatever it left there.
    assert engine.runner.speculator.draft_tokens[0, 0] >= 0


@on_request
def test_a_backend_that_keeps_a_rejected_drafts_state_shows_in_the_layers_after_it():
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    with running(tiny_model("lfm2"), speculative_config=drafts, enable_prefix_caching=False) as engine:
        prompt, state = list(range(8, 256, 5)), engine.runner.model_state
        engine.generate({"healthy": prompt}, 16)
        assert engine.metric("spec_decode_num_draft_tokens") > engine.metric("spec_decode_num_accepted_tokens")
        assert (engine.findings(), engine.stats()["requests_recomputed"]) == ([], 1)
        prepare = state.prepare_attn

        def accept_all(*args, **kwargs):
            """The runner's own count stays right, so no step can tell."""
            with mock.patch.object(state, "num_accepted_tokens_gpu", torch.full_like(state.num_accepted_tokens_gpu, 3)):
                return prepare(*args, **kwargs)

        with mock.patch.object(state, "prepare_attn", accept_all):
            engine.generate({"victim": prompt}, 16)
        assert engine.findings() == [("RECOMPUTE_MISMATCH", "victim")]


def test_eagle3(tmp_path):
    config = json.loads(Path(tiny_model("llama"), "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}))
    drafts = {"method": "eagle3", "model": str(tmp_path), "num_speculative_tokens": 2}
    drafts["draft_load_config"] = {"load_format": "dummy"}
    with running(tiny_model("llama"), speculative_config=drafts) as engine:
        serve_a_mix(engine, 6)
        assert engine.metric("spec_decode_num_draft_tokens")
        assert "draft model's KV" in coverage(engine, "not_covered")
        assert_the_drafter_is_recomputed(engine)
        assert_still_checked(engine)


def test_lora(tmp_path):
    adapter = saved_adapter(tmp_path, seed=0)

    def base_then_tuned():
        engine.generate({"base": (prompt := engine.text(BLOCK + 1))}, 1)
        engine.generate({"tuned": prompt}, 1, lora_request=adapter)
        return set(engine.findings())

    with running(tiny_model("llama"), enable_lora=True, max_lora_rank=8) as engine:
        assert base_then_tuned() == set()
        with without_extra_keys():
            assert base_then_tuned() == {("WRONG_PREFIX", "tuned")}
        incident = engine.events("violation")[0]["incident"]
        assert (incident["reader"]["adapted"], incident["writer"]["request_id"][:4]) == (True, "base")
        assert [engine.statuses()[-1].situations[name] for name in ("adapter", "salt")] == [2, 0]


def test_kv_that_was_loaded_for_a_request_that_never_ran():
    import slow_connector

    transfer = {"kv_connector": "SlowConnector", "kv_connector_module_path": "slow_connector", "kv_role": "kv_both"}
    options = {"num_gpu_blocks_override": 6, "max_model_len": 64, "async_scheduling": False}
    with running(tiny_model("llama"), kv_transfer_config=transfer, **options) as engine:
        step, scheduler, prompt = engine.llm.llm_engine.step, engine.core.scheduler, engine.text(2 * BLOCK + 4)
        engine.add("first", prompt, 2)
        step()
        own = scheduler.kv_cache_manager.get_block_ids(next(iter(scheduler.requests)))[0][:2]
        saved = [layer[own].clone() for layer in engine.runner.kv_caches]
        computed = list(engine.drain()["first"].outputs[0].token_ids)
        engine.forget()

        engine.add("other", engine.text(2 * BLOCK - 2), 6)
        step()
        engine.add("loader", prompt, 2)
        with mock.patch.object(Canary, "wait", autospec=True, side_effect=Canary.wait) as wait:
            for _ in range(3):  # the other grows into the last free block, so the loader will have to wait
                step()
        assert wait.call_count == 1  # for audits, before the load began
        name, blocks = slow_connector.loading.popitem()
        with torch.inference_mode():
            for layer, kv in zip(engine.runner.kv_caches, saved, strict=True):
                layer[blocks[:2]] = kv
        slow_connector.finished.add(name)
        step(), step()
        assert scheduler.requests[name].status.name == "WAITING"
        engine.llm.llm_engine.abort_request(["loader"])
        engine.add("later", prompt, 2)
        later = engine.drain()["later"]
        assert (later.num_cached_tokens, list(later.outputs[0].token_ids)) == (2 * BLOCK, computed)
        assert engine.findings() == []


def test_an_update_of_the_weights_may_borrow_the_pool():
    """The pool's own class needs a GPU to map memory, so only that is left out."""
    from vllm.v1.worker import extensible_kv_cache as lending

    from kvcanary.integrations.vllm.hooks import WorkerHooks

    pool, attach = object.__new__(lending.ExtensibleKVCache), WorkerHooks._attach
    vars(pool).update(buffer=mock.Mock(), num_committed_blocks=1, torch_memory_limit=None)
    pool._released_torch_memory_limit = None

    def attach_to_the_pool(hooks):
        runner = hooks._worker._runner
        pool.commit = lambda blocks: [layer.zero_() for layer in runner.kv_caches]
        with mock.patch.object(runner, "extensible_kv_cache", pool):
            attach(hooks)

    with mock.patch.object(WorkerHooks, "_attach", attach_to_the_pool), running(tiny_model("llama")) as engine:
        engine.generate({"before": engine.text(3 * BLOCK)}, 1)
        engine.forget()
        with torch.inference_mode():
            pool.release_physical()
            pool.recommit()
        engine.generate({"after": engine.text(3)}, 1)
        assert engine.findings() == []
        assert_still_checked(engine)


def test_prompt_embeddings():
    with running(tiny_model("llama"), enable_prompt_embeds=True) as engine:
        dtype = engine.runner.dtype
        first, second = torch.randn(2, 5 * BLOCK, 64).to(dtype)  # longer than a chunk
        for name, embeds in {"first": first, "again": first, "second": second}.items():
            engine.generate({name: {"prompt_embeds": embeds}}, 2)
        assert engine.metric("prefix_cache_hits")
        assert engine.findings() == []
        with without_extra_keys():
            for name, embeds in {"first": first, "second": second}.items():
                engine.generate({name: {"prompt_embeds": embeds[: BLOCK + 1]}}, 1)
        assert engine.findings() == [("WRONG_PREFIX", "second")]

        def chat():
            """As vLLM renders one: the text's rows are zeros."""
            is_text = torch.arange(BLOCK + 1) >= 4
            embeds = first[: BLOCK + 1] * ~is_text[:, None]
            mixed = {"prompt_embeds": embeds, "prompt_is_token_ids": is_text.tolist()}
            return mixed | {"prompt_token_ids": engine.text(BLOCK + 1)}

        prompt = chat()
        for name in ("first", "again"):
            engine.generate({name: prompt}, 2)
        assert engine.findings() == []
        with bugs.planted(engine.runner, bugs.foreign_row):
            engine.generate({"neighbour": chat(), "victim": chat()}, 2)
        assert ("WRONG_PREFIX", "victim") in engine.findings()


def test_chunked_local_groups():
    with running(tiny_model("llama4_text")) as engine:
        assert "chunked-local" in coverage(engine)
        serve_a_mix(engine)
        with bugs.planted(engine.runner, bugs.foreign_block):
            engine.generate({"neighbour": engine.text(BLOCK + 3), "victim": engine.text(BLOCK + 3)}, 2)
        assert "victim" in {name for _, name in engine.findings()}


@pytest.mark.parametrize(
    ("kind", "caching"), [("lfm2", True), ("lfm2", False), pytest.param("qwen3_5_text", True, marks=needs_gpu)]
)
def test_recurrent_state(kind, caching):
    options = {"enable_prefix_caching": caching, "additional_config": {"gdn_prefill_backend": "triton"}}
    with running(tiny_model(kind), **options) as engine:
        assert "recurrent state" in coverage(engine)
        serve_a_mix(engine)
        assert bool(engine.metric("prefix_cache_hits")) == caching
        for bug, steps, reason in [
            (bugs.stale_state(), [1, 2], "KV_CHANGED"),
            (bugs.foreign_state, [1], "WRONG_PREFIX"),
        ]:
            with bugs.planted(engine.runner, bug, steps):
                engine.generate({"neighbour": engine.text(3), "victim": engine.text(3)}, 3)
            assert (reason, "victim") in engine.findings()


def picture(colour, size=(280, 224), words=5):
    """The default takes 80 tokens, and so two chunks."""
    from PIL import Image

    prompt = {"prompt": "w9 <|vision_start|><|image_pad|><|vision_end|>" + " w10" * words}
    return prompt | {"multi_modal_data": {"image": Image.new("RGB", size, colour)}}


def seeing(**options):
    return running(tiny_vision_model(), skip_tokenizer_init=False, mm_encoder_attn_backend="TORCH_SDPA", **options)


@needs_torchvision
def test_images_under_mrope():
    def ask(name, colour):
        engine.generate({name: picture(colour)}, 2)

    with seeing() as engine:
        assert "M-RoPE" in coverage(engine)
        for name, colour in {"red": "red", "again": "red", "blue": "blue"}.items():
            ask(name, colour)
        assert engine.metric("prefix_cache_hits")
        engine.generate({"text": engine.text(5), "small": picture("red", (84, 56)), "large": picture("cyan")}, 4)
        assert engine.findings() == []

        with bugs.planted(engine.runner, bugs.foreign_delta):
            engine.generate({"neighbour": picture("grey", (84, 56)), "victim": picture("grey", (112, 112))}, 4)
        assert set(engine.findings()) == {("WRONG_POSITION", "victim")}
        with bugs.axes_spoiled(engine.runner, lambda axes: axes[1:].copy_(axes[1:].flip(0))):  # height for width
            engine.generate({"text": engine.text(5), "victim": picture("pink", (84, 56))}, 2)
        assert set(engine.findings()) == {("WRONG_POSITION", "victim")}

        with without_extra_keys():
            ask("green", "green")
            ask("white", "white")
        assert ("WRONG_PREFIX", "white") in engine.findings()


@needs_torchvision
def test_mrope_with_drafts_and_preemption():
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    with seeing(speculative_config=drafts, num_gpu_blocks_override=5, max_model_len=64) as engine:
        # The second finds all but its last token cached, and vLLM pads that with drafts that have no positions.
        for name in ("first", "again"):
            engine.generate({name: picture("red", (84, 56), words=BLOCK - 8)}, 3)
        assert engine.metric("prefix_cache_hits") == BLOCK
        engine.generate({colour: picture(colour, (112, 112), words=11) for colour in ("blue", "green")}, 6)
        assert engine.metric("num_preemptions")
        assert engine.findings() == []


@needs_gpu
def test_mla():
    with running(tiny_model("deepseek_v3"), attention_backend="TRITON_MLA") as engine:
        serve_a_mix(engine)
        assert_still_checked(engine, bugs.stray_write, "KV_CHANGED")
        assert_still_checked(engine)


@needs_gpu
def test_fp8_kv_and_its_scales():
    with running(tiny_model("llama"), canary="check_finite=1", kv_cache_dtype="fp8") as engine:
        assert "KV scales" in coverage(engine)
        serve_a_mix(engine)
        assert_still_checked(engine, bugs.stray_write, "KV_CHANGED")
        layers = engine.runner.vllm_config.compilation_config.static_forward_context
        layers[next(iter(engine.runner.kv_caches_by_layer))]._k_scale.mul_(2)
        engine.generate({"any": engine.text(3)}, 2)
        assert ("CONSTANT_CHANGED", None) in engine.findings()


@needs_gpu
def test_torch_compile_and_piecewise_graphs():
    with running(tiny_model("llama"), compilation_config={}) as engine:
        serve_a_mix(engine)
        assert_still_checked(engine)


@needs_gpu
def test_a_pool_that_vllm_sizes_itself():
    with running(tiny_model("llama"), kv_cache_memory_bytes=None, gpu_memory_utilization=0.1) as engine:
        assert engine.runner.cache_config.enable_extensible_kv_cache
        serve_a_mix(engine)
        assert_still_checked(engine, bugs.stray_write, "KV_CHANGED")


@needs_gpu
def test_sleep():
    with running(tiny_model("llama"), enable_sleep_mode=True) as engine:
        serve_a_mix(engine)
        nap(engine)
        serve_a_mix(engine)
        assert_still_checked(engine)
