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
}


@functools.cache
def tiny_model(kind, seed=0):
    """The folder in which it is saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tempfile.mkdtemp(prefix=f"{kind}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_KINDS[kind])).save_pretrained(folder)
    return folder
