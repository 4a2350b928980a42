"""Models of real architectures with a few small layers and random weights."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch

_SIZE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,  # so that the output depends on every token
}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
_KINDS = {
    "llama": {},
    "llama-scaled": {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "kv_cache_scheme": _FP8,
            "config_groups": {},
            "format": "dense",
        }
    },
    "deepseek_v2": {
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 2048,
        },
        "num_experts_per_tok": 1,
    },
    "gemma2": {
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": None,
        "hidden_act": "gelu_pytorch_tanh",
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}


def _folder(name):
    folder = tempfile.mkdtemp(prefix=f"{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def saved_adapter():
    """A LoRA adapter of the Llama's attention."""
    from safetensors.torch import save_file

    folder, rank, width, modules = _folder("adapter"), 16, _SIZE["hidden_size"], ["q_proj", "k_proj", "v_proj"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{side}.weight": torch.full(shape, 0.01)
        for layer in range(_SIZE["num_hidden_layers"])
        for module in modules
        for side, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    save_file(weights, f"{folder}/adapter_model.safetensors")
    return folder


def with_other_norms(model):
    """A copy of a saved model. Random ones differ in all but their norms, which training changes too."""
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(model, _folder("trained"), dirs_exist_ok=True)
    weights = load_file(f"{model}/model.safetensors")
    save_file({name: each + 0.01 * ("norm" in name) for name, each in weights.items()}, f"{folder}/model.safetensors")
    return folder


def saved_drafter(architecture):
    """The configuration alone, of one layer that drafts for the Llama."""
    folder, config = _folder("drafter"), json.loads(Path(saved_model("llama"), "config.json").read_text())
    config |= {"architectures": [architecture], "num_hidden_layers": 1, "draft_vocab_size": _SIZE["vocab_size"]}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0], "use_aux_hidden_state": True}
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def saved_model(kind, seed=0):
    """The folder in which it is saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = _folder(kind)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind.partition("-")[0], **_SIZE | _KINDS[kind])
        ).save_pretrained(folder)
    return folder
