"""Plain `generate`: healthy calls are recomputed and clean, bugs are found, and the program sees nothing of it."""

import copy
import gc
import multiprocessing
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from integrations.transformers.architectures import (
    DECODERS,
    ENCODER_DECODERS,
    IMAGE_TOKEN,
    new_model,
    padded_prompts,
)
from integrations.transformers.faults import wrapped
from integrations.transformers.rig import HAS_SECTORS, switched_on
from transformers import cache_utils

from kvcanary import CanaryViolation, Reason
from kvcanary.integrations.transformers import attach, cold_forward, release
from kvcanary.serving.recompute import Auditor, Verdict

CACHE = "cache" if HAS_SECTORS else "past_key_values"
ALONE = (20,)


def generate(model, lengths=(20, 13), **options):
    return model.generate(**padded_prompts(model.device, lengths) | {"max_new_tokens": 9} | options)


def checked(model, *arguments, **options):
    with attach("log") as canary:
        generate(model, *arguments, **options)
    return canary.report()


def assert_clean(report, requests):
    assert (report.violations, report.notes, report.requests_recomputed) == ((), (), requests)


def assert_left_out(report, cause):
    assert (report.violations, report.requests_recomputed) == ((), 0)
    assert [cause in note for note in report.notes] == [True], report.notes


def first_finding(report):
    assert {violation.reason for violation in report.violations} == {Reason.RECOMPUTE_MISMATCH}, report
    violation = report.violations[0]
    assert violation.error > violation.limit
    return violation.request_id, violation.layer, violation.position, violation.origin


# Healthy calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [*DECODERS, *ENCODER_DECODERS])
def test_a_padded_batch_is_clean(kind, dtype, kvcanary_device):
    report = checked(new_model(kind, kvcanary_device).to(dtype))
    assert_clean(report, 2)
    assert report.tokens_recomputed == (2 * 9 if kind in ENCODER_DECODERS else 20 + 13 + 2 * 8)


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ({"cache_implementation": "static", "disable_compile": True}, 2),
        ({"prefill_chunk_size": 7}, 2),
        ({"num_beams": 3}, 6),
        ({"do_sample": True, "num_return_sequences": 2}, 4),
        ({"eos_token_id": list(range(8, 24)), "return_dict_in_generate": True, "output_hidden_states": True}, 2),
    ],
    ids=["static", "chunks", "beams", "samples", "early-ends"],
)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
def test_each_way_of_decoding_is_clean(kind, options, requests, kvcanary_device):
    assert_clean(checked(new_model(kind, kvcanary_device), **options), requests)


def test_an_encoder_decoder_with_beams_and_a_static_cache_is_clean():
    assert_clean(checked(new_model("t5"), num_beams=2), 4)
    assert_clean(checked(new_model("bart"), cache_implementation="static"), 2)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_speculation_is_clean_and_the_draft_is_not_counted(kind):
    assert_clean(checked(new_model(kind), ALONE, assistant_model=new_model("gpt2")), 1)
    assert_clean(checked(new_model(kind), ALONE, prompt_lookup_num_tokens=3, max_matching_ngram_size=1), 1)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_prompt_of_embeddings_is_clean(kind):
    model = new_model(kind)
    embeddings = model.get_input_embeddings()(padded_prompts()["input_ids"])
    assert_clean(checked(model, input_ids=None, inputs_embeds=embeddings), 2)


def with_an_image():
    tokens = padded_prompts(lengths=ALONE)["input_ids"]
    tokens[:, 1:5] = IMAGE_TOKEN
    return {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))}


def test_an_image_is_used_again():
    assert_clean(checked(new_model("llava"), ALONE, suppress_tokens=[IMAGE_TOKEN], **with_an_image()), 1)


def cache_of(model, tokens):
    cache = hf.DynamicCache(config=model.config)
    with torch.no_grad():
        model(tokens, use_cache=True, **{CACHE: cache})
    return cache


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage).*")
def test_a_model_that_torch_has_quantised_raises_no_alarm():
    model = torch.ao.quantization.quantize_dynamic(new_model("llama"), {torch.nn.Linear})
    report = checked(model)
    assert (report.violations, report.requests_recomputed) == ((), 2)


def test_a_cached_prompt_is_clean():
    model = new_model("llama")
    cache = cache_of(model, padded_prompts(lengths=ALONE)["input_ids"][:, :12])
    assert_clean(checked(model, ALONE, **{CACHE: cache}), 1)


# Bugs


def test_a_state_that_is_forgotten_between_chunks_is_found():
    def forget(mixer, args, kwargs):
        cache = next(value for value in kwargs.values() if isinstance(value, hf.Cache))
        hidden = args[0] if args else kwargs["hidden_states"]
        if hidden.shape[1] > 1 and cache.has_previous_state(0):
            cache.layers[0].conv_states[0].zero_()
            cache.layers[0].recurrent_states[0].zero_()

    model = new_model("bamba")
    model.model.layers[0].mamba.register_forward_pre_hook(forget, with_kwargs=True)
    assert_clean(checked(model, ALONE), 1)
    assert first_finding(checked(model, ALONE, prefill_chunk_size=9))[0] == "call 0, row 0"


def test_a_state_that_decoding_never_writes_is_found():
    def update(original, layer, state, *args, **kwargs):
        return state if any(layer.is_recurrent_states_initialized.values()) else original(layer, state, *args, **kwargs)

    with wrapped(cache_utils.LinearAttentionLayer, "update_recurrent_state", update):
        assert first_finding(checked(new_model("qwen3_5_text"), ALONE))[1] == 0


def test_a_wrong_position_in_decoding_is_laid_at_its_first_token_past_the_padding():
    def prepare(original, model, *args, **kwargs):
        inputs = original(model, *args, **kwargs)
        if inputs["input_ids"].shape[1] == 1:
            inputs["position_ids"][1] += 7  # as if its padding counted
        return inputs

    with wrapped(hf.GenerationMixin, "prepare_inputs_for_generation", prepare):
        report = checked(new_model("llama"))
    assert (first_finding(report), len(report.violations)) == (("call 0, row 1", 0, 13, "decode"), 1)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_beams_whose_cache_is_not_reordered_are_found(kind):
    with mock.patch.object(cache_utils.Cache, "reorder_cache"):
        assert first_finding(checked(new_model(kind), ALONE, num_beams=3))[1::2] == (0, "decode")


def test_rejected_drafts_that_stay_in_the_cache_are_found():
    def crop(original, cache, count):
        if len(cache.layers) == 3:  # not the draft model's
            count = min(count + 1, 0)
        original(cache, count)

    with wrapped(cache_utils.Cache, "crop", crop):
        model = new_model("llama", num_hidden_layers=3, attn_implementation="eager")
        report = checked(model, ALONE, assistant_model=new_model("gpt2"), max_new_tokens=4)
    assert first_finding(report)[1::2] == (0, "decode")


def test_another_prompts_cache_is_found_as_a_prefix_hit():
    model, tokens = new_model("llama"), padded_prompts(lengths=ALONE)["input_ids"][:, :12].clone()
    tokens[0, 5] ^= 1
    assert first_finding(checked(model, ALONE, **{CACHE: cache_of(model, tokens)})) == (
        "call 0, row 0",
        0,
        5,
        "prefix hit",
    )


def test_a_cache_from_old_weights_is_found_unless_it_is_allowed():
    model = new_model("llama")
    cache = cache_of(model, padded_prompts(lengths=ALONE)["input_ids"][:, :12])
    model.model.layers[1].self_attn.v_proj.weight.data.mul_(1.5)
    assert first_finding(checked(model, ALONE, **{CACHE: copy.deepcopy(cache)}))[1:] == (1, 0, "prefix hit")
    with attach(allow_stale_weights=True) as canary:
        generate(model, ALONE, **{CACHE: cache})
    assert_left_out(canary.report(), "old weights")


@pytest.mark.parametrize(("cached", "options"), [(12, {"prompt_lookup_num_tokens": 3}), (20, {})])
def test_transformers_own_bug_of_a_prompt_that_is_fed_again_on_top_of_its_cache_is_found(cached, options):
    model = new_model("llama")
    cache = cache_of(model, padded_prompts(lengths=ALONE)["input_ids"][:, :cached])
    report = checked(model, ALONE, **{CACHE: cache}, **options)
    assert cache.get_seq_length() == cached + 20 + 8
    assert first_finding(report)[:3] == ("call 0, row 0", 0, cached)


def broken_beams():
    return mock.patch.object(cache_utils.Cache, "reorder_cache")


def test_raise_mode_raises_from_generate_once_and_the_next_call_is_checked():
    with attach() as canary:
        with broken_beams(), pytest.raises(CanaryViolation, match="RECOMPUTE_MISMATCH"):
            generate(new_model("llama"), ALONE, num_beams=3)
        generate(new_model("llama"))
    assert canary.report().requests_recomputed == 3 + 2


def test_a_stream_ends_only_once_its_call_has_been_checked():
    """Its reader goes on from there, and may leave the block, change the model or exit."""
    at_the_end = []
    with attach("log") as canary:
        streamer = mock.Mock(end=lambda: at_the_end.append(canary.report().requests_recomputed))
        generate(new_model("llama"), ALONE, streamer=streamer)
    assert at_the_end == [1]


def test_a_stream_ends_before_its_reader_gives_up_however_long_the_check_takes():
    streamer = mock.Mock(timeout=0.1)
    streamer.end.side_effect = (has_ended := threading.Event()).set

    def forward(original, *arguments):
        assert has_ended.wait(60)
        return original(*arguments)

    with wrapped(release, "forward_from_nothing", forward):
        assert_clean(checked(new_model("llama"), ALONE, streamer=streamer), 1)
    streamer.end.assert_called_once()


def test_the_switch_reports_it_from_any_thread():
    with switched_on() as switch, broken_beams():
        thread = threading.Thread(target=generate, args=(new_model("llama"), ALONE), kwargs={"num_beams": 3})
        thread.start()
        thread.join()
        assert {reason for reason, _ in switch.findings()} == {"RECOMPUTE_MISMATCH"}
        assert switch.stats()["requests_recomputed"] == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_another_threads_rerun_is_checked():
    is_rerunning, may_go_on, model = threading.Event(), threading.Event(), new_model("llama")

    def forward(original, *arguments):
        if threading.current_thread() is thread:
            is_rerunning.set()
            may_go_on.wait(120)
        return original(*arguments)

    def in_the_child():
        torch.set_num_threads(1)  # the parent's pool of threads does not come along
        generate(model)
        assert torch._dynamo.eval_frame._stance.stance == "default"

    thread = threading.Thread(target=generate, args=(model, ALONE))
    child = multiprocessing.get_context("fork").Process(target=in_the_child)
    with switched_on() as switch, wrapped(release, "forward_from_nothing", forward):
        thread.start()
        assert is_rerunning.wait(60)
        child.start()
        child.join(60)
        child.kill()
        may_go_on.set()
        thread.join()
        recomputed = [status.stats["requests_recomputed"] for status in switch.statuses()]
    assert (child.exitcode, recomputed) == (0, [1, 2])


def test_the_switch_refuses_abort():
    with switched_on("abort"), pytest.raises(ValueError, match="in abort mode"):
        generate(new_model("llama"))


def test_a_failure_of_kvcanarys_own_is_raised_when_the_mode_says():
    with mock.patch("kvcanary.integrations.transformers.generate.group_shapes", side_effect=MemoryError("ours")):
        with attach(), pytest.raises(MemoryError, match="ours"):
            generate(new_model("llama"))
        with switched_on() as switch:
            assert generate(new_model("llama")).shape == (2, 29)
            assert switch.failures() == ["MemoryError('ours')"]


# The program sees nothing


def test_outputs_cache_generator_streamer_and_hooks_are_as_without_it():
    def observe(mode):
        model, streamer, forwards = new_model("lfm2"), mock.Mock(), []
        model.model.embed_tokens.register_forward_hook(lambda module, tokens, output: forwards.append(output.shape))
        torch.manual_seed(0)
        with attach(mode) as canary:
            output = generate(model, do_sample=True, streamer=streamer, return_dict_in_generate=True)
        convolution, attention = output[CACHE].layers
        tensors = [output.sequences, torch.get_rng_state(), convolution.conv_states[0], attention.keys]
        return [each.tolist() for each in tensors], str(streamer.mock_calls), forwards, canary.report()

    *alone, _ = observe("none")
    *watched, report = observe("raise")
    assert watched == alone
    assert_clean(report, 2)


@pytest.mark.slow
def test_a_compiled_forward_is_not_compiled_again():
    graphs, model = [], new_model("llama")

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model.forward = torch.compile(model.forward, backend=backend, dynamic=False)
    generate(model, max_new_tokens=2)
    before = len(graphs)
    assert_clean(checked(model, max_new_tokens=2), 2)
    assert len(graphs) == before > 0


def test_a_hook_that_steers_the_model_is_part_of_it():
    model = new_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, arguments, output: output + 3)
    assert_clean(checked(model), 2)


def spoil_every_forward(model, layer):
    """Each in another way. It draws nothing from torch, which a rerun would take for dropout."""
    mlp, random = model.model.layers[layer].mlp, np.random.default_rng(0)
    mlp.forward = lambda hidden: torch.from_numpy(random.normal(0, 100, hidden.shape)).to(hidden)


def test_a_fault_that_spoils_every_forward_is_not_taken_for_a_model_that_looks_ahead():
    spoil_every_forward(model := new_model("llama"), 0)
    assert first_finding(checked(model, ALONE))[1] == 1


def test_such_a_fault_in_a_deep_layer_is_not_called_clean():
    model = new_model("llama", num_hidden_layers=6)
    with attach("log") as canary:
        generate(model, ALONE)
        canary.assert_clean()
        spoil_every_forward(model, 4)
        generate(model, ALONE)
    with pytest.raises(CanaryViolation, match="never confirmed or cleared"):
        canary.assert_clean()


def test_a_hook_is_tried_though_the_reruns_without_it_were_too_noisy_to_judge():
    model = new_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, arguments, output: output + 3)
    compare = Auditor.compare

    def never_confirms(auditor, reruns):
        return [Verdict.TOO_NOISY if each is Verdict.CONFIRMED else each for each in compare(auditor, reruns)]

    with mock.patch.object(Auditor, "compare", never_confirms):
        assert_clean(checked(model), 2)


def test_weights_that_have_been_replaced_are_not_kept():
    model = new_model("llama")
    with attach():
        generate(model)
        old = weakref.ref(model.lm_head.weight)
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        gc.collect()
        assert old() is None


# What is left out is counted, with its cause


def test_a_hook_that_goes_by_the_end_of_its_input_is_left_out():
    """So do those of PEFT's activated LoRA."""

    def steer_the_last_tokens(module, arguments, output):
        output[:, -4:] += 3

    model = new_model("llama")
    model.model.layers[0].mlp.register_forward_hook(steer_the_last_tokens)
    assert_left_out(checked(model, ALONE), "not the same in a longer forward")


def test_a_call_whose_weights_change_is_left_out_though_another_has_begun_since():
    model = new_model("llama")

    def update_and_call_again(tokens, scores):
        if tokens.shape[1] == 24:
            model.model.layers[0].self_attn.v_proj.weight.mul_(1.5)
            generate(model, ALONE)
        return scores

    report = checked(model, ALONE, logits_processor=[update_and_call_again])
    assert (report.violations, report.requests_recomputed) == ((), 1)
    assert ["1 whose weights changed meanwhile" in note for note in report.notes] == [True]


def test_a_cache_with_only_the_new_tokens_is_left_out():
    model, tokens = new_model("llama"), padded_prompts(lengths=ALONE)["input_ids"]
    report = checked(model, ALONE, input_ids=tokens[:, 12:], **{CACHE: cache_of(model, tokens[:, :12])})
    assert_left_out(report, "not all among their inputs")


def test_dropout_is_left_out_before_it_draws():
    def rng_after(mode):
        torch.manual_seed(0)
        with attach(mode) as canary:
            generate(new_model("gpt2").train())
        return torch.get_rng_state().tolist(), canary.report()

    (alone, _), (watched, report) = rng_after("none"), rng_after("raise")
    assert watched == alone
    assert_left_out(report, "random numbers")
    assert_clean(checked(new_model("llama").train()), 2)  # it has no dropout


def test_a_rerun_that_would_not_fit_is_left_out():
    with mock.patch.object(cold_forward, "_free_bytes", return_value=1000):
        assert_left_out(checked(new_model("llama")), "2 for want of memory")


def test_a_rerun_that_runs_out_of_memory_is_left_out():
    def forward(original, mlp, hidden):
        if hidden.shape[1] > 20:
            raise torch.OutOfMemoryError
        return original(mlp, hidden)

    model = new_model("llama")
    with wrapped(type(model.model.layers[0].mlp), "forward", forward):
        assert_left_out(checked(model), "2 for want of memory")


def test_rotary_frequencies_that_change_with_the_length_are_left_out():
    def model_for(length):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        config = hf.LlamaConfig(**DECODERS["llama"], max_position_embeddings=length, rope_parameters=rope)
        return hf.LlamaForCausalLM(config).eval()

    assert_left_out(checked(model_for(22)), "rotary frequencies")
    assert_clean(checked(model_for(28)), 2)


def test_a_prompt_that_attends_both_ways_raises_no_alarm():
    assert_left_out(checked(new_model("llama", is_causal=False), ALONE), "not the same in a longer forward")
    inputs = with_an_image() | {"token_type_ids": torch.zeros(1, 20, dtype=torch.long)}
    report = checked(new_model("paligemma"), ALONE, suppress_tokens=[IMAGE_TOKEN], **inputs)
    assert (report.violations, report.requests_recomputed + report.requests_not_recomputed) == ((), 1)


def test_a_generated_placeholder_is_left_out():
    report = checked(new_model("llava"), ALONE, sequence_bias=[[[IMAGE_TOKEN], 100.0]], **with_an_image())
    assert_left_out(report, "placeholder")


class OwnCache(hf.DynamicCache):
    pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"use_cache": False}, "2 with no cache"),
        (lambda: {CACHE: OwnCache()}, "2 with a cache of the type OwnCache"),
        (lambda: {"custom_generate": lambda model, input_ids, **others: input_ids}, "a decoding loop of their own"),
    ],
)
def test_other_calls_are_left_out_and_are_not_called_clean(options, cause):
    with attach() as canary:
        generate(new_model("llama"), **options())
    assert_left_out(canary.report(), cause)
    with pytest.raises(CanaryViolation, match="no step was checked"):
        canary.assert_clean()


def test_a_share_is_of_the_tokens():
    with attach(recompute=0.25) as canary:
        generate(new_model("llama"), (8,) * 64, max_new_tokens=3)
    report = canary.report()
    assert (report.requests_recomputed + report.requests_not_recomputed, report.violations) == (64, ())
    assert 14 <= report.requests_recomputed <= 17
