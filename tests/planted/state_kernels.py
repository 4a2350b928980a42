"""A causal convolution and a decaying sum in PyTorch, each with a switch that plants one bug."""

from itertools import pairwise

import torch
from torch.nn.functional import logsigmoid

from kvcanary.strategies import supports

WIDTH, TAPS, CHUNK = 24, 4, 64
FILTER = torch.randn(TAPS, WIDTH, generator=torch.Generator().manual_seed(0))


def convolution_with(bug=None):
    @supports(shapes=[(WIDTH, WIDTH, TAPS - 1)])
    def convolution(x, states, state_slots, query_start_loc, has_state):
        out = torch.empty_like(x)
        if bug == "slots taken as contiguous":
            state_slots = state_slots.as_strided(state_slots.shape, (1,))
        if bug == "state stride from the shape":
            states = states.as_strided(states.shape, (WIDTH * (TAPS - 1), *states.stride()[1:]))
        for row, (first, last) in enumerate(pairwise(query_start_loc.tolist())):
            slot, resumes = int(state_slots[row]), bool(has_state[0 if bug == "first row's flag" else row])
            if slot < {"padding goes to the last slot": -1, "slot 0 taken as padding": 1}.get(bug, 0):
                out[first:last] = 0
                continue
            slot = slot % 2**16 if bug == "16-bit slot" else slot
            old = states[row + 1 if bug == "state read by row" and row + 1 < len(states) else slot].T.float()
            if not resumes and bug != "has_state ignored":
                old = old * 0 if bug == "old state multiplied by 0" else torch.zeros_like(old)
            if first == last and bug == "an empty row clears its state":
                old = torch.zeros_like(old)
            tokens = torch.cat([old, x[first:last].float()])
            if bug == "reads into the row before" and not resumes and first:
                tokens[TAPS - 2] = x[first - 1]
            out[first:last] = sum(tokens[tap : tap + last - first] * FILTER[tap].to(x.device) for tap in range(TAPS))
            if bug == "a short chunk drops the old state":
                tokens[: TAPS - 1] = 0
            if bug != "state not stored":
                states[slot] = tokens[1 - TAPS :].T
        if bug == "x overwritten":
            x.copy_(out)
        return torch.zeros_like(out) if bug == "output not written" else out

    return convolution


def scan_with(bug=None):
    @supports(shapes=[(WIDTH, WIDTH + 1)])
    def scan(x, states, state_slots, query_start_loc, has_state):
        """The state's last element is spare, and keeps whatever it held."""
        out = torch.empty_like(x)
        for row, (first, last) in enumerate(pairwise(query_start_loc.tolist())):
            if (slot := int(state_slots[row])) < 0 or first == last:
                continue
            state = states[slot, :WIDTH].float() if has_state[row] else x.new_zeros(WIDTH, dtype=torch.float32)
            for start in range(first, last, CHUNK):
                chunk = x[start : min(last, start + CHUNK)].float()
                carried = 0 if bug == "third chunk loses its carry" and start - first == 2 * CHUNK else state
                decays = (logsigmoid(chunk.roll(1, 1)) / 2).cumsum(0)
                between = decays[:, None] - decays
                later = torch.ones(between.shape[:2], dtype=torch.bool, device=x.device).triu(1)[..., None]
                weights = between.exp() * ~later if bug == "masks after exp" else between.exp().masked_fill(later, 0)
                sums = decays.exp() * carried + (weights * chunk).sum(1)
                out[start : start + len(chunk)], state = sums, sums[-1]
            unused = -(last - first) % CHUNK if bug == "state decays past the end" and last - first > 1 else 0
            states[slot, :WIDTH] = (state.bfloat16() if bug == "state kept in bf16" else state) * 0.9**unused
        return out

    return scan
