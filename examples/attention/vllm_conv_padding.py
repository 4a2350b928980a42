"""vLLM 0.36.0's causal_conv1d_fn stores the state of a padding row just before the states. This needs no kvcanary.

python vllm_conv_padding.py     # on a GPU

Its docstring says that a row whose entry in `cache_indices` is `pad_slot_id`, which is -1, is not processed.
"""

import torch
import vllm_on_any_device  # noqa: F401

# isort: split
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn

with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    memory, x, weight = torch.zeros(3, 16, 3), torch.ones(4, 16), torch.ones(16, 4)
    starts, slots = (torch.tensor(each, dtype=torch.int32) for each in ([0, 4], [-1]))
    has_state = torch.tensor([False])
causal_conv1d_fn(x.T, weight, None, memory[1:], starts, slots, has_state)
print(f"The padding row changed {int(memory[0].count_nonzero())} elements before the states.")
