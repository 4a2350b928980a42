"""Models of real architectures with a few small layers and random weights, for live engines to load."""

import atexit
import functools
import shutil
import tempfile

import torch

_SIZE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,  # so that the output depends on every token
}
_KINDS = {
    "llama": _SIZE,
    "gemma3_text": _SIZE | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": _SIZE | {"hidden_size": 128, "conv_dim": 128, "block_dim": 128, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _SIZE
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "granitemoehybrid": _SIZE
    | {"hidden_size": 128, "layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
    | {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
    | {"shared_intermediate_size": 128},
    "llama4_text": _SIZE
    | {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "moe_layers": [], "interleave_moe_layer_step": 0}
    | {"intermediate_size_mlp": 128},
    "deepseek_v3": _SIZE
    | {"first_k_dense_replace": 2, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 32},
}


def _saved(build, seed=0):
    folder = tempfile.mkdtemp(prefix="tiny-model-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        build().save_pretrained(folder)
    return folder


@functools.cache
def tiny_model(kind, seed=0):
    """The folder in which it is saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    return _saved(lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_KINDS[kind])), seed)


def _tokenizer():
    """Its words are w5 to w255."""
    import tokenizers
    import transformers as hf

    marks = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = {word: number for number, word in enumerate(marks + [f"w{number}" for number in range(5, 256)])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w5"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=splitter, eos_token=marks[0], pad_token=marks[0], extra_special_tokens=marks[1:]
    )


def tiny_tokenizer():
    return _saved(_tokenizer)


@functools.cache
def tiny_vision_model():
    """A Qwen2-VL, with a tokenizer."""
    import transformers as hf

    ids = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    text = _SIZE | {"hidden_size": 128, "bos_token_id": 0, "eos_token_id": 0}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    vision = {"depth": 1, "embed_dim": 64, "num_heads": 1, "hidden_size": 128, "in_chans": 3}
    config = hf.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    folder = _saved(lambda: hf.Qwen2VLForConditionalGeneration(config))

    tokenizer = _tokenizer()
    size = {"size": {"shortest_edge": 56 * 56, "longest_edge": 280 * 280}}
    hf.Qwen2VLProcessor(hf.Qwen2VLImageProcessor(**size), tokenizer, hf.Qwen2VLVideoProcessor(**size)).save_pretrained(
        folder
    )
    return folder
