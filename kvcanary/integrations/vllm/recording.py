"""Feeds each worker's `TrafficRecorder`. The scheduler adds what a worker cannot know to the notes of a step."""

from collections.abc import Callable, Mapping

from kvcanary.serving.guard import Guard
from kvcanary.serving.patches import ReportingPatches
from kvcanary.serving.recorder import RecordedRequest

from .notes import RequestIdentity, TrafficNews, portable
from .release import ScheduledStep, VllmRequest, VllmScheduler


class TrafficWatch:
    """In the scheduler's process. Its counts wait for a step in which a request comes or ends."""

    def __init__(self, scheduler: VllmScheduler, patches: ReportingPatches, hit_end_of: Callable[[str], int]) -> None:
        self._scheduler, self._speculates, self._hit_end_of = scheduler, scheduler.speculates, hit_end_of
        self._requests: dict[str, VllmRequest] = {}  # the scheduler forgets one before a step says that it has ended
        self._evictions = self._drafting_steps = 0
        patches.follow(*scheduler.allocate_blocks, before=self._allocating)

    def _allocating(self, num_blocks: int) -> None:
        self._evictions += self._scheduler.would_evict(num_blocks)

    def news_of(self, step: ScheduledStep) -> TrafficNews | None:
        """None for a plain decode step."""
        if self._speculates and step.scheduled_spec_decode_tokens:
            self._drafting_steps += 1
        if not (step.scheduled_new_reqs or step.finished_req_ids):
            return None
        news = TrafficNews(situations={"eviction": self._evictions, "speculation": self._drafting_steps})
        self._evictions = self._drafting_steps = 0
        for name in step.finished_req_ids:
            if request := self._requests.pop(name, None):
                news.ended.append((name, request.new_tokens, request.was_cancelled))
        for new in step.scheduled_new_reqs:
            if request := self._scheduler.request(name := new.req_id):
                news.admitted.append((request.most_new_tokens, self._hit_end_of(name), request.preemptions > 0))
                self._requests[name] = request
        return portable(news)


def record(guard: Guard, step: ScheduledStep, news: TrafficNews, identities: Mapping[str, RequestIdentity]) -> None:
    """In a worker, before the step."""
    with guard.lock:
        recorder = guard.recorder
        recorder.situations.update(news.situations)
        for name, new_tokens, was_cancelled in news.ended:
            recorder.end(name, new_tokens, was_cancelled)
        for new, (most_new_tokens, hit_end, is_resumed) in zip(step.scheduled_new_reqs, news.admitted, strict=True):
            identity = identities[new.req_id]
            adapter, salt = identity.salt
            request = RecordedRequest(
                id=new.req_id,
                prompt=new.prefill_token_ids,
                most_new_tokens=most_new_tokens,
                salt=salt,
                adapter=adapter,
                hit_end=hit_end,
                load_end=new.num_computed_tokens,
                has_media=identity.stand_ins is not None,
            )
            recorder.admit(request, guard.steps, is_resumed)
