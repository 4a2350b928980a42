"""Makes sure that a finding fails again in a fresh process, as it must when it is replayed.

Code under test may keep state from call to call: a cached plan, a workspace, a global. A case can then fail only after
certain others, and the finding has to keep those.
"""

import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TypeVar

from .results import Finding
from .search import SHRINK_SECONDS
from .suite import Trial

T = TypeVar("T")
# A function that yields whenever it has to wait for a worker, so that the campaign can look after the others.
Waiting = Generator[None, None, T]
# Runs trials in a fresh process, and says whether the last of them failed.
FailsAfresh = Callable[[tuple[Trial, ...]], Waiting[bool]]

_UNREPEATABLE = (
    "\nThis case passed in a fresh process, alone and after the cases that came before it. So the failure is not "
    "deterministic, or needs more than those, and a replay may pass."
)


def confirm(finding: Finding, fails_afresh: FailsAfresh) -> Waiting[None]:
    """Leave in `finding.simplest` what a replay needs in order to fail."""
    failure, history = finding.simplest, finding.history
    if (yield from fails_afresh((failure.trial,))):
        return
    # A failure may leave state behind that makes any case fail, and shrinking then ends at a case that is harmless.
    if finding.first.trial != failure.trial and (yield from fails_afresh((finding.first.trial,))):
        finding.simplest = finding.first
        return
    for earlier in _ever_more_of(history):
        if (yield from fails_afresh((*earlier, failure.trial))):
            finding.simplest = replace(failure, earlier=earlier)
            yield from _drop_needless_trials(finding, fails_afresh)
            return
    finding.simplest = replace(failure, message=failure.message + _UNREPEATABLE)


def _ever_more_of(history: tuple[Trial, ...]) -> list[tuple[Trial, ...]]:
    """Its two ends, and at last all of it. State is mostly left by a process's first calls, or by its latest."""
    parts, count = [], 1
    while 2 * count < len(history):
        parts.append(history[:count] + history[-count:])
        count *= 4
    return [*parts, history] if history else []


def _drop_needless_trials(finding: Finding, fails_afresh: FailsAfresh) -> Waiting[None]:
    """Try without each half of the earlier trials, then without each quarter, and so on while there is time."""
    deadline, size = time.monotonic() + SHRINK_SECONDS, len(finding.simplest.earlier)
    while size > 1:
        size, start = -(-size // 2), 0
        while start < len(earlier := finding.simplest.earlier) and time.monotonic() < deadline:
            fewer = earlier[:start] + earlier[start + size :]
            if fewer and (yield from fails_afresh((*fewer, finding.simplest.trial))):
                finding.simplest = replace(finding.simplest, earlier=fewer)
            else:
                start += size
