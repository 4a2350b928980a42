"""Names the request behind each violation, and does what the mode asks: nothing, stop the engine, or fail victims."""

from collections import OrderedDict, deque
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
# A cached prefix may be read long after it was written, so the rows that prefilled are remembered for far longer.
_REMEMBERED_PREFILLS = 1 << 16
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
        self._prefills: OrderedDict[tuple[int, int], RequestId] = OrderedDict()  # by step and row

    def begin_step(self, request_at: Callable[[int], RequestId]) -> None:
        """`request_at` names the request in a row of this step. It is called only for a violation."""
        self._request_at.append(request_at)
        self.steps += 1

    def prefilling(self, requests: Mapping[int, RequestId]) -> None:
        """Those that bring a part of their prompt to the step that has just begun, by row."""
        for row, request_id in requests.items():
            self._prefills[self.steps - 1, row] = request_id
            if len(self._prefills) > _REMEMBERED_PREFILLS:
                self._prefills.popitem(last=False)

    def audited(self, pool: PoolSpec, pages: PagesByRequest) -> None:
        self._audits.append(_ExitAudit(pool, self.steps, pages))

    def clear(self) -> None:
        self.steps = 0
        self._request_at.clear()
        self._audits.clear()
        self._prefills.clear()

    def name(self, pool: PoolSpec, violation: Violation) -> RequestId | None:
        if violation.row is not None:
            return self.in_row(violation.step, violation.row)
        if violation.slot is None:
            return None
        for request_id, pages in self._audited_with(pool, violation):
            if violation.slot // pool.page_size in pages:
                return request_id
        if violation.reason in _OF_NEW_KV and violation.writer_step == violation.step - 1:
            return self.in_row(violation.step - 1, violation.writer_row)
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

    def holders(self, pool: PoolSpec, violation: Violation, most: int) -> list[tuple[int, RequestId]]:
        """The last requests that gave up the violation's page, each with its step. It waits for the device."""
        holders: list[tuple[int, RequestId]] = []
        if violation.slot is not None and 0 <= violation.slot < pool.num_slots:
            page = violation.slot // pool.page_size
            for audit in reversed(self._audits):
                if audit.pool is pool and audit.step <= violation.step and len(holders) < most:
                    holders[:0] = [
                        (audit.step, request_id)
                        for request_id, tensors in audit.pages.items()
                        if any(page in tensor.cpu() for tensor in tensors)
                    ]
        return holders[-most:]

    def _audited_with(self, pool: PoolSpec, violation: Violation) -> Iterable[tuple[RequestId, list[int]]]:
        for audit in self._audits:
            if audit.pool is pool and audit.step == violation.step:
                for request_id, tensors in audit.pages.items():
                    yield request_id, [page for tensor in tensors for page in tensor.tolist()]

    def in_row(self, step: int, row: int | None) -> RequestId | None:
        if row is None or row < 0:
            return None
        if 0 < (age := self.steps - step) <= len(self._request_at):
            with suppress(LookupError):  # padding, or a row that is itself wrong
                return self._request_at[-age](row)
        return self._prefills.get((step, row))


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
