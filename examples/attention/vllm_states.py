"""vLLM's convolution and gated-delta kernels. In this folder:

kvcanary fuzz --state vllm_states:convolution      # or gated_delta
"""

import torch
import vllm_on_any_device  # noqa: F401

# isort: split
from state_layers import (
    CONVOLUTIONS,
    DELTA_DTYPES,
    DELTA_RULES,
    delta_inputs,
    filter_and_bias,
    squashed,
)
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule
from vllm.third_party.flash_linear_attention.ops.fused_recurrent import fused_recurrent_gated_delta_rule

from kvcanary.strategies import supports


def decodes(starts, slots, has_state):
    """As in the engine, a batch of single tokens that all have a state takes another kernel than a prefill."""
    return bool((starts.diff() == 1).all() and has_state[slots >= 0].all())


# Slot 0 is vLLM's null block, which padding rows get.
@supports(shapes=CONVOLUTIONS, slot_zero=False)
def convolution(x, states, slots, starts, has_state):
    weight, bias = filter_and_bias(*states.shape[1:], states.dtype, x.device)
    blocks = slots.clamp(min=0)
    if decodes(starts, slots, has_state):
        x = x[: len(slots)].clone()  # it writes its output over its input
        return causal_conv1d_update(x, states, weight, bias, "silu", blocks)
    return causal_conv1d_fn(x.T, weight, bias, states, starts, blocks, has_state).T


@supports(shapes=DELTA_RULES, dtypes=DELTA_DTYPES, strides=["padded", "fused", "sliced table"], slot_zero=False)
def gated_delta(x, states, slots, starts, has_state):
    q, k, v, *gates = delta_inputs(x[: int(starts[-1])])
    arguments = (q, k, v, *squashed(*gates))
    if decodes(starts, slots, has_state):
        out, _ = fused_recurrent_gated_delta_rule(
            *arguments, initial_state=states, cu_seqlens=starts, ssm_state_indices=slots.clamp(min=0)
        )
        return out[0]
    # The prefill kernel takes no slots and no empty rows, so the engine gathers the states and scatters them again.
    rows = (starts.diff() > 0).nonzero()[:, 0]
    starts, slots, has_state = torch.cat([starts[rows], starts[-1:]]), slots[rows].long(), has_state[rows]
    old = torch.where(has_state[:, None, None, None], states[slots.clamp(min=0)], 0)
    out, new = chunk_gated_delta_rule(*arguments, initial_state=old, output_final_state=True, cu_seqlens=starts)
    states[slots[slots >= 0]] = new[slots >= 0].to(states.dtype)
    return out[0]
