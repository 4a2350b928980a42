"""The host's memory of what a backend has found, and the warnings that go with it."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from .backend import News
from .violations import OF_A_READ, Reason, Violation, summarise

logger = logging.getLogger("kvcanary")

# A server in "log" mode may run for months with a fault: keep this many of the first findings, and of the latest.
_KEPT = 1 << 16
# The requests of this many steps are known by name. A GPU is never that far behind its host.
_NAMED_STEPS = 1024
# A backend's heartbeat moves at least every 64 steps.
_STALLED_POLLS = 1024
# Of each reason, this many new places are logged in full in this many seconds. The rest are counted.
_IN_FULL, _PERIOD = 10, 60


def _order(violation: Violation) -> tuple[int, ...]:
    """Within a step, causes before effects: calls made ahead of it, then bad requests and writes, then reads."""
    places = (violation.row, violation.position, violation.slot)
    return (
        violation.step,
        violation.row is not None,
        violation.reason in OF_A_READ,
        *(-1 if place is None else place for place in places),
        violation.reason,
    )


class ViolationLog:
    def __init__(self, verify_capacity: int, rotate: bool) -> None:
        self._overflow = f"per_forward_verify_capacity={verify_capacity}; " + (
            "each verified one rotating run of its entries" if rotate else "their entries went unverified"
        )
        self._first: list[Violation] = []
        self._latest: deque[Violation] = deque(maxlen=_KEPT)
        self._warn_at_overflows = 1
        self._heartbeat = 0
        self._quiet_polls = 0
        self._logged: dict[tuple[Reason, int | None], None] = {}  # the latest places that were logged in full
        self._period_end = 0.0
        self._in_period: Counter[Reason] = Counter()
        self._repeats: Counter[str] = Counter()
        self._count_at = 1
        self._naming_failed = False
        self._request_ids: dict[int, Mapping[int, Hashable]] = {}  # by step, and then by row

    @property
    def violations(self) -> tuple[Violation, ...]:
        return (*self._first, *self._latest)

    def name_rows(self, step: int, request_ids: Mapping[int, Hashable]) -> None:
        self._request_ids[step] = request_ids
        if len(self._request_ids) > _NAMED_STEPS:
            del self._request_ids[next(iter(self._request_ids))]

    def take(self, news: News, request_id_of: Callable[[Violation], Hashable] | None = None) -> Sequence[Violation]:
        """Record the news and return its violations, in the same order on every backend."""
        if news.overflow_steps >= self._warn_at_overflows:
            logger.warning("kv-canary: overflow: %d batches so far exceeded %s", news.overflow_steps, self._overflow)
            self._warn_at_overflows = 2 * news.overflow_steps
        self._quiet_polls = self._quiet_polls + 1 if news.heartbeat == self._heartbeat else 0
        self._heartbeat = news.heartbeat
        if self._quiet_polls == _STALLED_POLLS:
            logger.warning("kv-canary: polled %d times with few or no steps; is it still attached?", _STALLED_POLLS)
        if not news.violations:
            return ()
        fresh = sorted(news.violations, key=_order)
        fresh = [self._named(violation, request_id_of) for violation in fresh]
        room = _KEPT - len(self._first)
        self._first += fresh[:room]
        self._latest += fresh[room:]
        return fresh

    def _named(self, violation: Violation, request_id_of: Callable[[Violation], Hashable] | None) -> Violation:
        ids = self._request_ids.get(violation.step, {})
        if violation.row is not None and violation.row in ids:
            return replace(violation, request_id=ids[violation.row])
        if request_id_of is None:
            return violation
        try:
            return replace(violation, request_id=request_id_of(violation))
        except Exception:  # the backend has forgotten the violation, so it must be kept here
            if not self._naming_failed:
                logger.exception("kv-canary: request_id_of raised, so such violations name no request")
            self._naming_failed = True
            return violation

    def waited(self) -> None:
        """Whoever waits for the device can read the counters, and may well be idle."""
        self._quiet_polls = 0

    def log(self, violations: Sequence[Violation]) -> None:
        """A fault that lasts is found on every step: log it once, and then its count, each time that has doubled."""
        if not violations:
            return
        if (now := time.monotonic()) >= self._period_end:
            self._period_end, self._in_period = now + _PERIOD, Counter()
        if fresh := [violation for violation in violations if self._is_news(violation)]:
            logger.error("%s", summarise(fresh))
        if self._repeats.total() >= self._count_at:
            self._count_at = 2 * self._repeats.total()
            counts = ", ".join(f"{count:,} {name}" for name, count in self._repeats.items())
            logger.error(
                "kv-canary: more violations like those logged, in all by step %d: %s", violations[-1].step, counts
            )

    def _is_news(self, violation: Violation) -> bool:
        place = (violation.reason, violation.row if violation.slot is None else violation.slot)
        if place in self._logged or self._in_period[violation.reason] >= _IN_FULL:
            self._repeats[violation.reason.name] += 1
            return False
        if len(self._logged) == _KEPT:
            del self._logged[next(iter(self._logged))]
        self._logged[place] = None
        self._in_period[violation.reason] += 1
        return True


@contextmanager
def quiet() -> Iterator[None]:
    """Log nothing inside the block: where faults are planted, violations are results and not news."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
