"""SGLang's Triton convolution and gated-delta kernels. In this folder:

kvcanary fuzz --state sglang_states:convolution      # or gated_delta or gated_delta_in_chunks
"""

from contextlib import nullcontext

import torch
from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule
from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import fused_sigmoid_gating_delta_rule_update
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_fn, causal_conv1d_update
from state_layers import (
    CONVOLUTIONS,
    DELTA_DTYPES,
    DELTA_RULES,
    HEADS,
    clear_new_states,
    delta_inputs,
    filter_and_bias,
    squashed,
)

from kvcanary.strategies import supports

if not torch.cuda.is_available():  # its prefill kernel enters its tensors' device
    torch.cpu.device = nullcontext

DELTA = {"shapes": DELTA_RULES, "dtypes": DELTA_DTYPES, "strides": ["padded", "fused"]}


@supports(shapes=CONVOLUTIONS, dtypes=[torch.bfloat16, torch.float16], strides=["padded", "transposed", "fused"])
def convolution(x, states, slots, starts, has_state):
    """As in the engine, a batch of single tokens that all have a state takes another kernel than a prefill."""
    weight, bias = filter_and_bias(*states.shape[1:], x.dtype, x.device)
    if (starts.diff() == 1).all() and has_state[slots >= 0].all():
        return causal_conv1d_update(x[: len(slots)], states, weight, bias, "silu", conv_state_indices=slots)
    return causal_conv1d_fn(x.T, weight, bias, states, starts, starts.diff().tolist(), slots, has_state).T


@supports(**DELTA)
def gated_delta(x, states, slots, starts, has_state):
    """The kernel for decodes and drafts, which takes a token at a time."""
    q, k, v, gate, strength = delta_inputs(x)
    clear_new_states(states, slots, has_state)
    zeros = torch.zeros(HEADS, device=x.device)
    arguments = (zeros, gate, zeros - 4, 1.0, 20.0, q, k, v, strength, states, slots)
    return fused_sigmoid_gating_delta_rule_update(*arguments, cu_seqlens=starts)[0]


# A prefill has no padding rows, and none that is empty.
@supports(**DELTA, padding=False)
def gated_delta_in_chunks(x, states, slots, starts, has_state):
    q, k, v, *gates = delta_inputs(x)
    clear_new_states(states, slots, has_state)
    arguments = (q, k, v, *squashed(*gates))
    return chunk_gated_delta_rule(*arguments, initial_state=states, initial_state_indices=slots, cu_seqlens=starts)[0][
        0
    ]
