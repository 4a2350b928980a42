"""The weights and inputs of two small layers, for the state kernels of both engines."""

from functools import cache

import torch
from torch.nn.functional import logsigmoid, normalize

# Each is (width, *state_shape). A convolution keeps its last inputs, one fewer than its filter has taps.
CONVOLUTIONS = [(96, 96, 3), (264, 264, 2)]
# A token has Q and K for one head, and V, a gate and a strength for each of two. The state is [heads, V, K].
HEADS, DIM = 2, 64
DELTA_RULES = [(2 * DIM + HEADS * (DIM + 8), HEADS, DIM, DIM)]
DELTA_DTYPES = [(torch.bfloat16, torch.float32), torch.bfloat16]


@cache
def filter_and_bias(width, state_length, dtype, device):
    values = torch.randn(width, state_length + 2, generator=torch.Generator().manual_seed(0)).to(device, dtype) / 2
    return values[:, 1:].contiguous(), values[:, 0].contiguous()


def delta_inputs(x):
    """Q, K, V, the gate and the strength, as one batch of tokens. The last two are not yet squashed."""
    q, k, v, gates = x[None].split([DIM, DIM, HEADS * DIM, HEADS * 8], -1)
    q, k = (normalize(each.float(), dim=-1).to(x.dtype)[:, :, None] for each in (q, k))
    v = v.unflatten(-1, (HEADS, DIM)).contiguous()
    return q, k, v, gates[..., :HEADS].contiguous(), gates[..., HEADS : 2 * HEADS].contiguous()


def squashed(gate, strength):
    """A slow decay, so that an old state matters for many tokens."""
    return logsigmoid(gate.float() + 4), strength.sigmoid()


def clear_new_states(states, slots, has_state):
    """The delta-rule kernels always read a state, so an engine clears it for a new sequence."""
    states[slots[(slots >= 0) & ~has_state].long()] = 0
