"""Checks KV that arrives from a store or from another engine against receipts of what the model first wrote.

An adapter makes one `ArrivalChecker` in each worker of an engine that moves KV, and describes a request's KV to it as
`HeldKV`, with the `LayerGroup`s and `Span`s that recomputation uses:

    A forward has written KV        checker.wrote([held, ...])
    A prefill is to be handed over  note = checker.hand_over(held); later, send `note()` beside the KV
    KV has arrived                  checker.arrived([ArrivedKV(...), ...]), before a forward overwrites any of it
    Before tokens are handed out    checker.settle(), which reports bad arrivals to the guard and returns each outcome
    After any other step            checker.settle(wait=False), if `checker.is_busy`
    The engine falls idle           checker.drain()
    The worker stops                checker.close(), before the guard's own

Set `FinishedRequest.has_unverified_load` for a request whose outcome was `UNVERIFIED`. It is then recomputed first.
"""

from .checker import ArrivalChecker, ArrivalOutcome  # noqa: F401
from .fingerprints import RUN, GroupReader  # noqa: F401
from .identity import ArrivedKV, HeldKV, model_digest  # noqa: F401
