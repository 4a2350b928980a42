"""What each scheduled request ought to read and be given, worked out on the host from its own tokens alone."""

import weakref
from typing import Any, NamedTuple, cast

import numpy as np

from kvcanary.digest import anchor
from kvcanary.records import TOKEN_MASK, mix

UNKNOWN_TOKEN = -1


class Expectations(NamedTuple):
    prefix_lens: np.ndarray  # [requests]
    extend_lens: np.ndarray  # [requests]
    digests: np.ndarray  # [groups, requests]; a group's salt is its index
    new_tokens: np.ndarray  # [tokens]


class RequestChains:
    """A `PrefixTracker` for every request and group, advanced for a whole batch at once: it runs on every step."""

    def __init__(self, num_groups: int) -> None:
        self._anchors = np.array([anchor(group) for group in range(num_groups)], dtype=np.int64)[:, None]
        # How many tokens are summed, and the sum of their links; by the id of a live state, which is not hashable.
        self._sums: dict[int, tuple[int, int]] = {}

    def advance(self, requests: list[Any]) -> Expectations:
        """`requests` are the engine's scheduled requests, whose offsets already count this forward's tokens."""
        keys: list[int] = []
        numbers: list[int] = []
        flat: list[int] = []  # each request's tokens, from the first that is not summed to the last of this forward
        for request in requests:
            state = request.state
            key, stop = id(state), state.position_offset
            prefix = stop - request.query_length
            summed, total = self._sums.get(key) or self._meet(state)
            if summed > prefix:  # the engine rolled it back
                summed = total = 0
            prompt_len = len(state.initial_tokens)
            if summed >= prompt_len:
                tokens = state.generated_tokens[summed - prompt_len : stop - prompt_len]
            else:
                tokens = state.initial_tokens[summed:stop] + state.generated_tokens[: max(0, stop - prompt_len)]
            flat += tokens
            if missing := stop - summed - len(tokens):  # in async batching, the newest is still on the device
                flat += [UNKNOWN_TOKEN] * missing
            keys.append(key)
            numbers += (summed, prefix, stop, total)

        firsts, prefixes, stops, totals = np.array(numbers, dtype=np.int64).reshape(-1, 4).T
        token_ids, counts = np.array(flat, dtype=np.int64), stops - firsts
        origins = counts.cumsum() - stops  # where each request's position 0 would be in `flat`
        positions = np.arange(len(flat)) - origins.repeat(counts)
        running = np.zeros(len(flat) + 1, dtype=np.int64)
        # `mix` is plain int64 arithmetic, which NumPy does with less overhead than torch.
        cast(Any, mix)(positions << 32 | token_ids & TOKEN_MASK).cumsum(out=running[1:])
        totals = totals + running[origins + prefixes] - running[origins + firsts]
        self._sums.update(zip(keys, zip(prefixes.tolist(), totals.tolist(), strict=True), strict=True))
        new_tokens = token_ids[positions >= prefixes.repeat(counts)]
        return Expectations(prefixes, stops - prefixes, self._anchors + totals, new_tokens)

    def _meet(self, state: Any) -> tuple[int, int]:
        weakref.finalize(state, self._sums.pop, id(state), None)
        return 0, 0
