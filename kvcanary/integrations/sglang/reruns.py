"""Prefills finished requests' tokens again, with no prefix hit and no drafts.

A rerun is never queued. Between two of the scheduler's steps it takes spare rows and slots, runs its forwards, and
gives them back. So no client, metric, event or prefix cache sees it, and it never holds memory that a real request
asks for. The canaries take no step for it: its slots are free before and after.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from . import release
from .release import RerunInput, SglangRequest, SglangScheduler


class HiddenPrefill:
    """Some reruns that share their forwards."""

    def __init__(
        self,
        scheduler: SglangScheduler,
        inputs: Sequence[RerunInput],
        chunk_size: int,
        before_writing: Callable[[list[SglangRequest]], AbstractContextManager[None]],
    ) -> None:
        """`before_writing` enters the forward's stream, and finishes the checks of what the slots held before."""
        self._scheduler, self._chunk_size, self._before_writing = scheduler, chunk_size, before_writing
        self._inputs = {scheduler.hidden_request(each): each for each in inputs}
        self.requests = list(self._inputs)

    @property
    def is_done(self) -> bool:
        return all(release.cached_length(request) == len(each.tokens) for request, each in self._inputs.items())

    def run_chunk(self) -> bool:
        """Run one forward, and wait for it. False if there was no room for it."""
        ends = {request: self._chunk_end(request) for request in self.requests}
        batch = self._scheduler.allocate_hidden(
            {request: end for request, end in ends.items() if end > release.cached_length(request)}
        )
        if batch is None:
            return False
        with self._before_writing(self.requests):
            self._scheduler.forward_hidden(batch)
        # SGLang's staging buffers on the host allow for only so many forwards in flight. This also outlasts `batch`.
        self._scheduler.wait_for_forward_stream()
        return True

    def _chunk_end(self, request: SglangRequest) -> int:
        given, start = self._inputs[request], release.cached_length(request)
        # A forward takes either embeddings or ids, and the output has only ids.
        stop = given.prompt_len if given.embeddings is not None and start < given.prompt_len else len(given.tokens)
        return min(start + self._chunk_size, stop, len(given.tokens))

    @contextmanager
    def holding_slots(self) -> Iterator[None]:
        # The step in flight may still read a row, or write a slot, that its finished request has given up.
        self._scheduler.hold_scheduler_for_forward_stream()
        try:
            yield
        finally:
            self._scheduler.hold_scheduler_for_forward_stream()
            for request in self.requests:
                self._scheduler.release_hidden(request)
