"""Remembers a worker's last requests, and counts the situations that its traffic has reached.

Nothing here runs in a plain decode step. A prompt is never copied or read while the engine serves: the recorder keeps
the engine's own list alive, and `traffic_shape` compares the lists only when there is an incident.
"""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from .requests import RequestId
from .status_files import SITUATIONS

# Besides those that are running, whose prompts the engine holds anyway. A busy engine may recompute a request only a
# thousand steps after its end, and that request should still be here.
KEPT_REQUESTS, KEPT_TOKENS = 1024, 1 << 21
_MOST_RUNNING = 1 << 14  # in case an engine lets requests go unseen


@dataclass(kw_only=True, eq=False, slots=True)
class RecordedRequest:
    """An adapter gives the fields down to `has_media`. The prompt and the salt are secrets, and stay in memory.

    Attributes:
        id: The engine's own name for it.
        prompt: Its tokens. The engine may append to the list, but must not change those that are there.
        most_new_tokens: How many it asked for, if that has a limit.
        salt, adapter: Anything that is equal for requests with the same one, or None.
        hit_end, load_end: As in `FinishedRequest`, at its last admission.
        number: Its place in the order in which all began to run.
        came_alone: Whether no other was running then.
        first_step, admitted_step: Of its first admission, and of its last.
        new_tokens: How many it got. None until it has ended.
    """

    id: RequestId
    prompt: Sequence[int] = field(repr=False)
    most_new_tokens: int | None
    salt: Hashable = field(default=None, repr=False)
    adapter: Hashable = field(default=None, repr=False)
    hit_end: int = 0
    load_end: int = 0
    has_media: bool = False

    prompt_length: int = 0
    first_hit_end: int = 0
    number: int = 0
    came_alone: bool = False
    first_step: int = 0
    admitted_step: int = 0
    prefill_steps: int = 0  # since its last admission
    preemptions: int = 0
    new_tokens: int | None = None
    was_cancelled: bool = False


class TrafficRecorder:
    """Call it under the guard's lock, or from the one thread that also delivers findings."""

    def __init__(self) -> None:
        self.situations: Counter[str] = Counter(dict.fromkeys(SITUATIONS, 0))
        self._running: dict[RequestId, RecordedRequest] = {}
        self._gone: deque[RecordedRequest] = deque()  # those that have ended, or wait to be admitted again
        self._gone_tokens = 0
        self._numbers = itertools.count()

    @property
    def running(self) -> int:
        return len(self._running)

    def admit(self, request: RecordedRequest, step: int, is_resumed: bool = False) -> None:
        """Its first forward is `step`. One that `is_resumed` after a preemption goes on with its old record."""
        counts = self.situations
        counts["prefix_hit"] += request.hit_end > 0
        counts["load"] += request.load_end > request.hit_end
        counts["preemption"] += is_resumed
        if request.id in self._running:
            self.release(request.id)
        earlier = self.find(request.id) if is_resumed else None
        if earlier is None:
            request.prompt_length, request.first_hit_end = len(request.prompt), request.load_end
            request.number, request.first_step, request.came_alone = next(self._numbers), step, not self._running
        else:
            self._gone.remove(earlier)
            self._gone_tokens -= earlier.prompt_length
            earlier.hit_end, earlier.load_end, earlier.prefill_steps = request.hit_end, request.load_end, 0
            request = earlier
        if not is_resumed:
            counts["batch"] += bool(self._running)
            counts["salt"] += request.salt is not None
            counts["adapter"] += request.adapter is not None
            counts["media"] += request.has_media
        request.admitted_step = step
        request.preemptions += is_resumed
        self._running[request.id] = request
        if len(self._running) > _MOST_RUNNING:
            self.release(next(iter(self._running)))

    def prefill(self, request_ids: Iterable[RequestId]) -> None:
        """A step brings a part of each of these requests' prompts."""
        for request_id in request_ids:
            if request := self._running.get(request_id):
                request.prefill_steps += 1
                self.situations["chunked_prefill"] += request.prefill_steps == 2

    def release(self, request_id: RequestId) -> None:
        """It has given up its KV. Unless it also `end`s, it may be admitted again."""
        if (request := self._running.pop(request_id, None)) is None:
            return
        self._gone.append(request)
        self._gone_tokens += request.prompt_length
        while len(self._gone) > KEPT_REQUESTS or (self._gone_tokens > KEPT_TOKENS and len(self._gone) > 1):
            self._gone_tokens -= self._gone.popleft().prompt_length

    def end(self, request_id: RequestId, new_tokens: int, was_cancelled: bool = False) -> None:
        if request := self.find(request_id):
            request.new_tokens, request.was_cancelled = new_tokens, was_cancelled
        self.release(request_id)
        self.situations["request"] += 1
        self.situations["cancel"] += was_cancelled

    def find(self, request_id: Hashable) -> RecordedRequest | None:
        """The latest with this id: a client may use one id again."""
        if request_id in self._running:
            return self._running[request_id]  # type: ignore[index]
        return next((each for each in reversed(self._gone) if each.id == request_id), None)

    def requests(self) -> list[RecordedRequest]:
        """In the order in which they began."""
        return sorted([*self._gone, *self._running.values()], key=lambda request: request.number)
