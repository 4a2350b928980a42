"""What a worker knows of each request from its admission: its own tokens, its salt, and KV that was brought for it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary import Canary, prefix_digest
from kvcanary.digest import anchor
from kvcanary.records import signed
from kvcanary.serving.tokens import StandIns, own_tokens
from kvcanary.serving.uploads import upload

from ._groups import Group
from ._mrope import Axes
from ._prompts import Loaded, salt_of, stand_ins_of
from ._scheduler import Notes


class Admitted(NamedTuple):
    data: Any  # vLLM's NewRequestData
    salt: tuple[Any, ...]


class Requests:
    """From its first step on, a request's digest is carried on the device, and the host does nothing for it."""

    def __init__(self, canaries: dict[Canary, list[Group]], num_groups: int, axes: Axes | None) -> None:
        self._canaries, self._num_groups, self._device = canaries, num_groups, next(iter(canaries)).device
        self._axes = axes
        self.admitted: dict[str, Admitted] = {}  # and not yet run
        self.stand_ins: dict[str, StandIns] = {}

    def admit(self, data: Any, notes: Notes) -> None:
        """A request that was preempted comes this way again."""
        name = data.req_id
        self.admitted[name] = Admitted(data, salt_of(data, notes.salts.get(name)))
        self.stand_ins.pop(name, None)
        if stand_ins := stand_ins_of(data):
            self.stand_ins[name] = stand_ins
        if self._axes:
            self._axes.admit(data)

    def forget(self, name: str) -> None:
        self.admitted.pop(name, None)
        self.stand_ins.pop(name, None)
        if self._axes:
            self._axes.forget(name)

    def take_digests(self, batch: Any) -> tuple[torch.Tensor, ...]:
        """Each group's, if this is any request's first forward. They are 0 for all the other requests."""
        firsts = {place: self.admitted.pop(name) for place, name in enumerate(batch.req_ids) if name in self.admitted}
        digests = [[0] * batch.num_reqs for _ in range(self._num_groups)]
        anchor_of = functools.cache(anchor)  # most of a step's requests have the same salt
        for place, (data, salt) in firsts.items():
            # A salt only adds a constant to the chain.
            tokens = own_tokens(data.prefill_token_ids, data.num_computed_tokens, self.stand_ins.get(data.req_id))
            links = prefix_digest(tokens) - anchor_of(None) if len(tokens) else 0
            for group, each in enumerate(digests):
                each[place] = signed(links + anchor_of((*salt, group)))
        return upload(digests, self._device) if firsts else ()

    def adopt(self, loads: list[Loaded]) -> None:
        for tokens, start, salt, block_ids in loads:
            for canary, groups in self._canaries.items():
                for group in groups:
                    (pages,) = upload([block_ids[group.index]], self._device)
                    canary.adopt(pages, tokens, salt=(*salt, group.index), start=start, page_size=group.page_size)

    def own_ids(self, batch: Any, expected: torch.Tensor) -> torch.Tensor | None:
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
