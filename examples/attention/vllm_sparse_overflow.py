"""vLLM 0.36.0's Triton sparse MLA reads the wrong slot in a large cache. This needs no kvcanary, and 9 GB of addresses.

python vllm_sparse_overflow.py                        # on a GPU
TRITON_INTERPRET=1 python vllm_sparse_overflow.py     # on a CPU, where Triton 3.6 needs NumPy below 2.4

It multiplies an int32 slot by the cache's stride. From slot 3,728,271 the offset is negative, and at twice that it is
back at the start of the cache, where the read does not crash.
"""

import torch
import vllm_on_any_device  # noqa: F401

# isort: split
from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface

far_slot, outputs = 2**32 // 576 + 1, []
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    q, cache = torch.zeros(1, 16, 576).half(), torch.empty(far_slot + 1, 1, 576, dtype=torch.half)
    cache[:4] = 0
    for slot in (3, far_slot):
        cache[slot] = 1
        slots = torch.tensor([[[slot] + [-1] * 15]], dtype=torch.int32)
        outputs.append(triton_bf16_mla_sparse_interface(q, cache, slots, 1.0)[0].mean())
print(f"Both slots hold 1. The near one gives {outputs[0]:g}, and the far one gives {outputs[1]:g}.")
