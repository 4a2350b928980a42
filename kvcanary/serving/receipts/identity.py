"""Whose KV it is: the tokens, the salt, the adapter and the weights."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ...digest import Salt, anchor, records_of
from ..recompute import Span
from ..requests import RequestId, Standing
from ..weights import sample_digest


@dataclass(kw_only=True, eq=False)
class HeldKV:
    """One request's KV in one worker. Its tokens and salt are secrets, so they stay out of `repr`.

    Attributes:
        request_id: The engine's own name for the request.
        tokens: Its own tokens, with stand-ins for media, from position 0 to at least the end of each span.
        salt: Its tenant and the name of its adapter, spelled alike on every host.
        weights: A digest of this worker's weights and of the request's adapter, if they can be read. It is compared
            only with the digests that this worker has had, so it need not be alike on other hosts.
        has_media: Whether it has stand-ins, which another host may work out differently.
        standing: The request's, which may change before its receipts are filed.
        spans: Where the KV lies. Each should begin at or before the multiple of `RUN` below `start`.
        start: The first position that was written, or has arrived.
    """

    request_id: RequestId
    tokens: Sequence[int] | np.ndarray = field(repr=False)
    salt: Salt = field(default=None, repr=False)
    weights: bytes | None = None
    has_media: bool = False
    standing: Standing = field(default_factory=Standing)
    spans: Sequence[Span]
    start: int = 0

    @functools.cached_property
    def chains(self) -> np.ndarray:
        """The chain of the tokens alone, at each position."""
        return records_of(self.tokens, None)[:, 1].numpy()

    @functools.cached_property
    def owner(self) -> int:
        return anchor(self.salt)


@dataclass(kw_only=True, eq=False)
class ArrivedKV(HeldKV):
    """KV that a request did not compute here.

    Attributes:
        note: The lists that the sender's ranks got from `hand_over`, joined. Give it only if the bytes are to be the
            sender's own, and not a store's. It may come from a client: what cannot be read of it is ignored.
        pages: What must leave the prefix cache in "abort" mode, if the arrival is bad.
        other_readers: Given the first bad position, names the other requests that hold it by now. Each is reported.
        may_mix_writers: Whether the store's pages are not whole runs. One run may then have a few positions of one
            writer and the rest of another, who rounded differently.
        is_whole: False if the spans leave out some of what arrived. It is then unverified at best.
        lacks_its_adapter: Whether the worker has yet to load that, and so cannot tell which weights are due.
        may_be_stale: Whether the request is resuming, and so may go on with its KV from before new weights.
        was_stale: Set when it is judged: whether it was from old weights, and that was allowed.
        issues_receipts: Whether to issue receipts for it if its note proves it good, since this engine may store it.
            They are not shared: a note says only that the bytes are the sender's, which may not have computed them.
    """

    note: object = field(default=None, repr=False)
    pages: Iterable[int] = ()
    other_readers: Callable[[int], Iterable[RequestId]] = lambda position: ()
    may_mix_writers: bool = False
    is_whole: bool = True
    lacks_its_adapter: bool = False
    may_be_stale: bool = False
    was_stale: bool = False
    issues_receipts: bool = False


def model_digest(parameters: Iterable[tuple[str, torch.Tensor]], hidden_size: int) -> bytes | None:
    """Tells checkpoints apart across hosts, by the weights of their norms: no sharding or kernel rearranges those."""
    norms = [
        tensor.data.float()
        for name, tensor in sorted(parameters, key=lambda named: named[0])
        if "norm" in name and "layers." in name and name.endswith(".weight") and tensor.shape == (hidden_size,)
        if not any(part in name for part in _NOT_ON_EVERY_HOST)
    ]
    return sample_digest([torch.cat(norms)]) if norms else None


# Norms inside attention or a mixer may be sharded, and a host that only decodes may leave out the encoders.
_NOT_ON_EVERY_HOST = ("attn.", "attention.", "mixer.", "mamba.", "vis", "audio", "encoder")
