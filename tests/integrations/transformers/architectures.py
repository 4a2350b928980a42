"""Tiny random models of the kinds that plain `generate` serves. A GPU's kernels need rows of a multiple of 16 bytes."""

import copy
from functools import cache

import torch
import transformers as hf

VOCAB_SIZE, IMAGE_TOKEN = 64, 3
_TOKENS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIZE = _TOKENS | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_ATTENTION = _SIZE | {"num_attention_heads": 2, "num_key_value_heads": 2}
_HEADS = _ATTENTION | {"head_dim": 16}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 8, "patch_size": 4}

DECODERS = {
    "llama": _HEADS,
    "gpt2": _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    "gemma3_text": _HEADS | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": _HEADS | {"num_local_experts": 8},
    "deepseek_v3": _ATTENTION | _LATENT,
    "bamba": _ATTENTION | {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8},
    "lfm2": _ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _HEADS | _LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba": _SIZE | {"state_size": 16, "time_step_rank": 16},
}
ENCODER_DECODERS = {
    "t5": _TOKENS
    | {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": _TOKENS
    | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3, "forced_eos_token_id": None},
}
WITH_IMAGES = {
    "llava": {
        "text_config": _HEADS | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_layer": -1,
    },
    "paligemma": {
        "text_config": _HEADS | {"model_type": "gemma"},
        "vision_config": _VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "image_token_index": IMAGE_TOKEN,
        "projection_dim": 32,
        "hidden_size": 32,
    },
}


@cache
def _built(kind, **overrides):
    for builder, kinds in (
        (hf.AutoModelForCausalLM, DECODERS),
        (hf.AutoModelForSeq2SeqLM, ENCODER_DECODERS),
        (hf.AutoModelForImageTextToText, WITH_IMAGES),
    ):
        if kind in kinds:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return builder.from_config(
                    hf.AutoConfig.for_model(kind, **copy.deepcopy(kinds[kind]) | overrides)
                ).eval()
    raise KeyError(kind)


def new_model(kind, device="cpu", **overrides):
    """A copy that a test may spoil."""
    return copy.deepcopy(_built(kind, **overrides)).to(device)


def padded_prompts(device="cpu", lengths=(20, 13)):
    """Keywords of `generate`."""
    tokens = torch.randint(8, VOCAB_SIZE, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}
