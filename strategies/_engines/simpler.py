"""Simpler workloads, for a campaign to shrink with. They stay within the bounds, as all that an engine gets must."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvcanary.engine import Cancel, Event, Request, Step, Submit, Workload

from .workloads import Bounds


def _below(value: int, least: int = 1) -> list[int]:
    """The boldest first."""
    return [value - ((value - least) >> shift) for shift in range(max(0, value - least).bit_length())]


def _needed(events: tuple[Event, ...], page_size: int) -> int:
    return max((each.request.pages_needed(page_size) for each in events if isinstance(each, Submit)), default=1)


def _changed(
    workload: Workload, change: Callable[[Request], Request], only: Request | None = None
) -> tuple[Event, ...]:
    return tuple(
        Submit(change(event.request)) if isinstance(event, Submit) and only in (None, event.request) else event
        for event in workload.events
    )


def _shorter(request: Request, by: int, from_the_front: bool = False) -> Request:
    kept = max(1, len(request.prompt) - by)
    return replace(request, prompt=request.prompt[-kept:] if from_the_front else request.prompt[:kept])


def _with_smaller_pages(request: Request, old: int, new: int) -> Request:
    """As many pages, as nearly full, and equal where they were equal."""
    pages = [request.prompt[start : start + old] for start in range(0, len(request.prompt), old)]
    lengths = [max(min(len(page), new // 2 or 1), new - (old - len(page))) for page in pages]
    return replace(request, prompt=tuple(t for page, n in zip(pages, lengths, strict=True) for t in page[:n]))


def _request_changes(request: Request, bounds: Bounds) -> Iterator[Callable[[Request], Request]]:
    changes: list[dict[str, Any]] = [{"stop_after": None}, {"salt": bounds.salts[0]}]
    changes += [{"samples": samples} for samples in _below(request.samples)]
    changes += [
        {"max_new_tokens": count, "stop_after": request.stop_after and min(count, request.stop_after)}
        for count in _below(request.max_new_tokens)
    ]
    changes += [{"stop_after": count} for count in _below(request.stop_after or 1)]
    yield from (partial(replace, **each) for each in changes)
    yield from (partial(_shorter, by=len(request.prompt) - length) for length in _below(len(request.prompt)))


def _candidates(workload: Workload, bounds: Bounds) -> Iterator[tuple[tuple[Event, ...], dict[str, int]]]:
    """Events, and changes to the sizing."""
    sizing, events, page = workload.sizing, workload.events, workload.sizing.page_size
    for request in workload.requests:
        yield tuple(event for event in events if event not in (Submit(request), Cancel(request.id))), {}
    for size in [size for size in bounds.page_sizes if size < page]:
        smaller = _changed(workload, partial(_with_smaller_pages, old=page, new=size))
        least, most = bounds.chunk_sizes(size)
        pages = max(sizing.num_pages, _needed(smaller, size))
        for chunk in (max(least, sizing.chunk_size * size // page), sizing.chunk_size):
            yield smaller, {"page_size": size, "chunk_size": min(chunk, most), "num_pages": pages}
    for index, event in enumerate(events):
        before, after = events[:index], events[index + 1 :]
        if not isinstance(event, Submit):
            yield (*before, *after), {}
        if isinstance(event, Step):
            yield from (((*before, Step(count), *after), {}) for count in _below(event.count))
    for front in (True, False):
        yield _changed(workload, partial(_shorter, by=page, from_the_front=front)), {}
    for request in workload.requests:
        yield from ((_changed(workload, change, request), {}) for change in _request_changes(request, bounds))
    yield from ((events, {"num_pages": pages}) for pages in _below(sizing.num_pages))
    yield from ((events, {"max_running": count}) for count in _below(sizing.max_running))
    _, largest_chunk = bounds.chunk_sizes(page)
    if largest_chunk > sizing.chunk_size:
        yield events, {"chunk_size": largest_chunk}
    ids = {request.id: number for number, request in enumerate(workload.requests)}
    renumbered = _changed(workload, lambda request: replace(request, id=ids[request.id]))
    yield tuple(Cancel(ids[event.id]) if isinstance(event, Cancel) else event for event in renumbered), {}


def simpler_workloads(workload: Workload, bounds: Bounds) -> Iterator[Workload]:
    """Where the requests get smaller, the pool first does too: a bug may need it to stay as tight as it was."""
    sizing = workload.sizing
    spare = sizing.num_pages - _needed(workload.events, sizing.page_size)
    for events, changes in _candidates(workload, bounds):
        pages = changes.get("num_pages", sizing.num_pages)
        needed = _needed(events, changes.get("page_size", sizing.page_size))
        for count in dict.fromkeys((min(pages, needed + spare), pages)):
            with suppress(ValueError):  # a request no longer fits
                candidate = Workload(replace(sizing, **changes | {"num_pages": count}), events)
                is_allowed = bounds.min_spare_pages <= count - needed <= bounds.max_spare_pages
                if candidate != workload and is_allowed and len(candidate.requests) >= bounds.min_requests:
                    yield candidate
