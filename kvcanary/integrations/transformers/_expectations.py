"""What each scheduled request ought to read and be given, worked out on the host from its own tokens alone.

This runs on every step, in plain Python: NumPy's code would likely push the engine's own out of the processor's cache.
"""

from typing import Any, NamedTuple

from kvcanary.digest import anchor
from kvcanary.records import signed
from kvcanary.serving.chains import Trackers

UNKNOWN_TOKEN = -1


class Expectations(NamedTuple):
    prefix_lens: list[int]
    extend_lens: list[int]
    digests: list[list[int]]  # for each group, whose salt is its index
    new_tokens: list[int]


def _tokens(state: Any, start: int, stop: int) -> list[int]:
    prompt_len = len(state.initial_tokens)
    generated = state.generated_tokens[max(start - prompt_len, 0) : max(stop - prompt_len, 0)]
    tokens = [*map(int, state.initial_tokens[start:stop]), *generated]  # a prompt may hold 0-d tensors
    # In async batching, the newest is still on the device.
    return tokens + [UNKNOWN_TOKEN] * (stop - start - len(tokens))


class RequestChains:
    def __init__(self, num_groups: int) -> None:
        # A salt only adds a constant to the chain, so the first group's tracker serves all of them.
        self._shifts = [anchor(group) - anchor(0) for group in range(1, num_groups)]
        self._trackers = Trackers()

    def advance(self, requests: list[Any]) -> Expectations:
        """`requests` are the engine's scheduled requests, whose offsets already count this forward's tokens."""
        prefix_lens, extend_lens, digests, new_tokens = [], [], [], []
        for request in requests:
            state = request.state
            prefix = state.position_offset - request.query_length
            tracker = self._trackers.of(state, prefix, salt=0)
            tokens, behind = _tokens(state, len(tracker), state.position_offset), prefix - len(tracker)
            if behind == 1:
                tracker.append(tokens[0])
            else:
                tracker.extend(tokens[:behind])
            prefix_lens.append(prefix)
            extend_lens.append(request.query_length)
            digests.append(tracker.digest)
            new_tokens += tokens[behind:]
        others = ([signed(digest + shift) for digest in digests] for shift in self._shifts)
        return Expectations(prefix_lens, extend_lens, [digests, *others], new_tokens)
