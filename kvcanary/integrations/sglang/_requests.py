"""Who a batch's requests are, and what their own tokens say that it must read and be fed."""

from array import array
from typing import Any

import torch

from kvcanary import prefix_digest
from kvcanary.serving.uploads import upload


def name_in_row(names: list[str], rows: torch.Tensor, beams: Any, row: int) -> str:
    """Beams have rows after those of the requests. Raises LookupError for a row that is not in the batch."""
    leaders = [names[each.leader_idx] for each in (beams.entries if beams else ()) for _ in range(each.start, each.end)]
    return dict(zip(rows.tolist(), names + leaders, strict=False))[row]


def own_key(request: Any) -> str | None:
    """Its `extra_key` as it came. In "abort" mode the engine's may have been added to."""
    return vars(request).setdefault("kvcanary_key", request.extra_key)


def _salt(request: Any) -> tuple[str | None, ...]:
    # Token ids do not tell such prompts apart, and SGLang shares none of their KV.
    is_embedded = request.input_embeds is not None or request.positional_embed_overrides is not None
    salt = (own_key(request), request._user_cache_salt, request.rid if is_embedded else None)
    if request.session is None or not request.session.streaming:
        return salt
    # A turn is meant to go on from its session's KV, whatever salt that was begun under.
    record, first_salt = vars(request.session).get("kvcanary_salt", (None, None))
    if record is request.kv:
        return first_salt
    request.session.kvcanary_salt = (request.kv, salt)
    return salt


def expectations(batch: Any, device: torch.device) -> tuple[torch.Tensor, ...]:
    """The digest of each request's prefix, and its new tokens.

    A mixed batch ends in requests that are decoding. Their digests are carried on the device, and their tokens have
    not reached the host.
    """
    digests, tokens, decoding = array("q"), array("q"), len(batch.decoding_reqs or ())
    prefilling = batch.reqs[: len(batch.reqs) - decoding]
    for request, start, count in zip(prefilling, batch.prefix_lens, batch.extend_lens, strict=False):
        own = request.origin_input_ids + request.output_ids
        digests.append(prefix_digest(own[:start], (_salt(request), request.lora_id)))
        tokens += (new := own[start : start + count]) + array("q", [-1]) * (count - len(new))
    return upload([digests + array("q", [0]) * decoding, tokens + array("q", [-1]) * decoding], device)
