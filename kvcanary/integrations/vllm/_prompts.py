"""What a request's KV depends on. vLLM's `Request` and its `NewRequestData` have the same fields for that."""

from typing import Any, NamedTuple

import numpy as np

from kvcanary.serving.tokens import StandIns, own_tokens


def salt_of(request: Any, cache_salt: str | None) -> tuple[Any, ...]:
    """Each layer group adds its index."""
    lora = request.lora_request
    return (lora and (lora.lora_name, lora.lora_path), cache_salt or None)


def stand_ins_of(request: Any) -> StandIns | None:
    media = [(each.mm_position.offset, each.mm_position.length, each.identifier) for each in request.mm_features or ()]
    return StandIns.of(media, request.prompt_embeds, request.prompt_is_token_ids)


class Loaded(NamedTuple):
    """KV that a connector brings: that of `tokens`, from `start` on."""

    tokens: np.ndarray
    start: int
    salt: tuple[Any, ...]
    block_ids: tuple[list[int], ...]  # by layer group

    @classmethod
    def of(cls, request: Any, start: int, end: int, block_ids: tuple[list[int], ...]) -> "Loaded":
        tokens = own_tokens(request.all_token_ids, end, stand_ins_of(request))
        return cls(np.asarray(tokens), start, salt_of(request, request.cache_salt), block_ids)
