"""Names the request behind each violation, and does what the mode asks: nothing, stop the engine, or fail victims."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from ..violations import CanaryViolation, Reason, Violation, summarise
from .adapter import PoolSpec
from .relay import Relay
from .requests import RequestId
from .status_files import Victims

PagesByRequest = Mapping[RequestId, Sequence[torch.Tensor]]

# A GPU reports a violation a step or two late. The requests of this many steps, and exit audits, can still be named.
_REMEMBERED = 64
# What a step that was checked before its forward finds afterwards, with no row.
_OF_NEW_KV = (Reason.NON_FINITE, Reason.KV_NOT_WRITTEN)


class _ExitAudit(NamedTuple):
    pool: PoolSpec
    step: int  # the one that came next
    pages: PagesByRequest


class RecentRequests:
    """Who was in each of the last steps and exit audits."""

    def __init__(self) -> None:
        self.steps = 0
        self._request_at: deque[Callable[[int], RequestId]] = deque(maxlen=_REMEMBERED)
        self._audits: deque[_ExitAudit] = deque(maxlen=4 * _REMEMBERED)  # an engine has up to four pools

    def begin_step(self, request_at: Callable[[int], RequestId]) -> None:
        """`request_at` names the request in a row of this step. It is called only for a violation."""
        self._request_at.append(request_at)
        self.steps += 1

    def audited(self, pool: PoolSpec, pages: PagesByRequest) -> None:
        self._audits.append(_ExitAudit(pool, self.steps, pages))

    def clear(self) -> None:
        self.steps = 0
        self._request_at.clear()
        self._audits.clear()

    def name(self, pool: PoolSpec, violation: Violation) -> RequestId | None:
        if violation.row is not None:
            return self._in_row(violation.step, violation.row)
        if violation.slot is None:
            return None
        for request_id, pages in self._audited_with(pool, violation):
            if violation.slot // pool.page_size in pages:
                return request_id
        if violation.reason in _OF_NEW_KV and violation.writer_step == violation.step - 1:
            return self._in_row(violation.step - 1, violation.writer_row)
        return None

    def pages_in_doubt(self, pool: PoolSpec, violation: Violation) -> set[int]:
        """The damaged page. If an exit audit found it, also all pages of that audit's requests.

        What they computed after the damage is in doubt, and one violation may stand for several of them.
        """
        if violation.slot is None or not 0 <= violation.slot < pool.num_slots:
            return set()
        damaged = violation.slot // pool.page_size
        audited = {page for _, pages in self._audited_with(pool, violation) for page in pages}
        return audited if violation.row is None and damaged in audited else {damaged}

    def _audited_with(self, pool: PoolSpec, violation: Violation) -> Iterable[tuple[RequestId, list[int]]]:
        for audit in self._audits:
            if audit.pool is pool and audit.step == violation.step:
                for request_id, tensors in audit.pages.items():
                    yield request_id, [page for tensor in tensors for page in tensor.tolist()]

    def _in_row(self, step: int, row: int | None) -> RequestId | None:
        if row is not None and row >= 0 and 0 < (age := self.steps - step) <= len(self._request_at):
            with suppress(LookupError):  # padding, or a row that is itself wrong
                return self._request_at[-age](row)
        return None


class Response:
    """Carries out the mode. The scheduler, if there is one apart from the worker, hears through `victims`."""

    def __init__(self, mode: str, victims: Victims | Relay | None) -> None:
        self._mode, self._victims = mode, victims
        self.fatal: list[Violation] = []  # and not yet raised

    def respond(self, violation: Violation, pages_in_doubt: Callable[[], Iterable[int]]) -> None:
        if self._mode == "log":
            return
        # A changed constant spoils every request, now and later, so failing some of them would cure nothing.
        if self._victims is None or self._mode == "raise" or violation.reason is Reason.CONSTANT_CHANGED:
            self.fatal.append(violation)
            self.stop_engine(summarise([violation]))
            return
        # A recomputed request ended some time ago, and another may have taken its id since.
        has_victim = violation.request_id is not None and violation.reason is not Reason.RECOMPUTE_MISMATCH
        self._victims.send([violation.request_id] if has_victim else [], pages_in_doubt())  # type: ignore[list-item]

    def raise_fatal(self) -> None:
        fatal, self.fatal = self.fatal, []
        raise CanaryViolation(summarise(fatal), fatal)

    def stop_engine(self, why: str) -> None:
        with suppress(OSError):  # the worker raises too
            if self._victims:
                self._victims.send(stop=why)
