"""Works out each request's first digest from its own tokens. From then on the digest is carried on the device."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary import prefix_digest
from kvcanary.digest import anchor
from kvcanary.records import signed
from kvcanary.serving.tokens import StandIns, own_tokens
from kvcanary.serving.uploads import upload

from .notes import RequestIdentity
from .release import ForwardBatch, NewRequest


class _Admitted(NamedTuple):
    request: NewRequest
    salt: tuple[Any, ...]


class FirstDigests:
    def __init__(self, num_groups: int, device: torch.device) -> None:
        self._num_groups, self._device = num_groups, device
        self.admitted: dict[str, _Admitted] = {}  # and not yet run
        self.stand_ins: dict[str, StandIns] = {}

    def admit(self, request: NewRequest, identity: RequestIdentity) -> None:
        self.forget(request.req_id)
        self.admitted[request.req_id] = _Admitted(request, identity.salt)
        if identity.stand_ins:
            self.stand_ins[request.req_id] = StandIns(*identity.stand_ins)

    def forget(self, name: str) -> None:
        self.admitted.pop(name, None)
        self.stand_ins.pop(name, None)

    def take(self, batch: ForwardBatch) -> tuple[torch.Tensor, ...]:
        """Each group's digests, if this is any request's first forward. They are 0 for all the other requests."""
        firsts = {place: self.admitted.pop(name) for place, name in enumerate(batch.req_ids) if name in self.admitted}
        if not firsts:
            return ()
        digests = [[0] * batch.num_reqs for _ in range(self._num_groups)]
        anchor_of = functools.cache(anchor)  # most of a step's requests have the same salt
        for place, (request, salt) in firsts.items():
            stand_ins = self.stand_ins.get(request.req_id)
            tokens = own_tokens(request.prefill_token_ids, request.num_computed_tokens, stand_ins)
            # A salt only adds a constant to the chain, so the tokens are hashed once for all the groups.
            links = prefix_digest(tokens) - anchor_of(None) if len(tokens) else 0
            for group, of_group in enumerate(digests):
                of_group[place] = signed(links + anchor_of((*salt, group)))
        return upload(digests, self._device)

    def own_ids(self, batch: ForwardBatch, expected: torch.Tensor) -> torch.Tensor | None:
        """The step's tokens with stand-ins for images and embeddings, if it has any. Those go into `expected` too."""
        places, ids = [], []
        for place, name in enumerate(batch.req_ids):
            if name in self.stand_ins and batch.is_prefilling_np[place]:
                start, first = batch.num_computed_prefill_tokens_np[place], batch.query_start_loc_np[place]
                part = self.stand_ins[name].within(start, start + batch.query_start_loc_np[place + 1] - first)
                places.append(part.positions - start + first)
                ids.append(part.ids)
        if not sum(map(len, places)):
            return None
        where, values = upload([np.concatenate(each).tolist() for each in (places, ids)], self._device)
        expected[where] = values
        return batch.input_ids[: batch.num_tokens].to(torch.int64, copy=True).index_copy_(0, where, values)
