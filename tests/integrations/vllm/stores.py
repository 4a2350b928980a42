"""The stores that the tests give an engine."""

import torch
from integrations.vllm.rig import BLOCK, ON_GPU

SHELF = {"kv_connector": "ShelfConnector", "kv_connector_module_path": "shelf_connector", "kv_role": "kv_both"}
SHELF["kv_load_failure_policy"] = "recompute"
OFFLOAD = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
OFFLOAD["kv_connector_extra_config"] = {"cpu_bytes_to_use": 16 << 20, "offload_prompt_only": False}
if not ON_GPU:
    OFFLOAD["kv_connector_extra_config"] |= {"spec_name": "CopyingSpec", "spec_module_path": "offload_on_cpu"}


def flip_a_bit(tensor):
    with torch.inference_mode():
        tensor[(0,) * (tensor.ndim - 1)].view(torch.uint8)[0] ^= 1


def stored(engine, shelf, blocks=3):
    """A new prompt, and what the shelf keeps of each of its blocks."""
    before, prompt = set(shelf.blocks), engine.text(blocks * BLOCK + 3)
    engine.generate({"writer": prompt}, 1)
    return prompt, [layers for key, layers in shelf.blocks.items() if key not in before]
