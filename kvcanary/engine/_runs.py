"""Says whose each row of each forward was, and which rows were one sequence's.

An engine names its rows with `step(..., request_ids=)`. A row with no name may be any request whose prompt agrees with
the tokens that lead up to it. Nothing is guessed: where several agree, the row has them all.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ._trace import Recorder, RowStep, Trace
from ._traffic import Cancel, Request

_MOST_NAMED = 3  # a row that may be more requests than this goes by its number


@dataclass(eq=False)
class RequestRun:
    """One sample's forwards, from its admission until it ends or is preempted."""

    steps: list[RowStep]

    @property
    def first(self) -> RowStep:
        return self.steps[0]

    @property
    def last(self) -> RowStep:
        return self.steps[-1]


def may_end(request: Request, step: RowStep) -> bool:
    """Whether this forward gets far enough to give the request its last token."""
    return step.row.end >= len(request.prompt) + (request.stop_after or request.max_new_tokens) - 1


def outnumber_their_samples(candidates: list[list[Request]]) -> bool:
    """Given the requests that each of some runs may be, whether one of those requests must have begun again."""
    groups = Counter(frozenset(requests) for requests in candidates)
    return any(
        sum(count for other, count in groups.items() if other <= group) > sum(request.samples for request in group)
        for group in groups
    )


class RequestRuns:
    """Those that one canary saw."""

    def __init__(self, trace: Trace, recorder: Recorder) -> None:
        self.all: list[RequestRun] = []
        self.run_of: dict[RowStep, RequestRun] = {}
        self.requests_of: dict[RowStep, list[Request]] = {}  # that it may be
        self.tokens_of: dict[RowStep, tuple[int, ...] | None] = {}  # from position 0, unless its prefix was not seen
        self.cancelled_at: dict[int, int] = {}  # for a request's id, the event
        for index, event in enumerate(trace.events):
            if isinstance(event, Cancel):
                self.cancelled_at.setdefault(event.id, index)

        self._tokens_at: dict[int, tuple[int, ...]] = {}  # for each chain, tokens that begin with those that make it
        self._runs_at: dict[int, list[RequestRun]] = defaultdict(list)  # by each chain that they may go on from
        submitted = [trace.requests(event) for event in range(len(trace.events))]
        runs_by_row: dict[tuple[int, int, int], RequestRun] = {}  # a row comes once for each layer group
        for step in recorder.entries:
            if isinstance(step, RowStep) and step.moment.event >= 0:
                self.tokens_of[step] = self._whole_tokens(step)
                self.requests_of[step] = self._candidates(step, submitted[step.moment.event])
                key = step.moment.forward, step.row.number, step.row.start
                if key not in runs_by_row:
                    runs_by_row[key] = self._follow(step)
                self.run_of[step] = runs_by_row[key]

    def name(self, step: RowStep) -> str:
        if step.request_id is not None:
            return f"request {step.request_id}"
        if 0 < len(requests := self.requests_of[step]) <= _MOST_NAMED:
            return "request " + " or ".join(str(request.id) for request in requests)
        return f"row {step.row.number}"

    def is_named(self, step: RowStep) -> bool:
        """Whether the engine gave it the id of a request that its tokens agree with."""
        return [request.id for request in self.requests_of[step]] == [step.request_id]

    def was_cancelled(self, request: Request, step: RowStep) -> bool:
        """Whether that happened before this forward."""
        return request.id in self.cancelled_at and self.cancelled_at[request.id] < step.moment.event

    def computed(self, request: Request) -> bool:
        """Whether some forward got to the end of this prompt."""
        return any(tokens and tokens[: len(request.prompt)] == request.prompt for tokens in self.tokens_of.values())

    def _whole_tokens(self, step: RowStep) -> tuple[int, ...] | None:
        before = self._tokens_at.get(step.chains[0]) if step.row.start else ()
        if before is None:
            return None
        tokens = (*before[: step.row.start], *step.row.tokens)
        self._tokens_at.update(dict.fromkeys(step.chains[1:], tokens))
        return tokens

    def _candidates(self, step: RowStep, submitted: list[Request]) -> list[Request]:
        whole, row = self.tokens_of[step], step.row
        first, tokens = (row.start, tuple(row.tokens)) if whole is None else (0, whole)
        agreeing = []
        for request in submitted:
            known = request.prompt[first : row.end]
            if row.start < request.max_len and known == tokens[: len(known)]:
                agreeing.append(request)
        return [request for request in agreeing if request.id == step.request_id] or agreeing

    def _follow(self, step: RowStep) -> RequestRun:
        if run := self._run_before(step):
            run.steps.append(step)
        else:
            self.all.append(run := RequestRun([step]))
        # The next forward starts where this one ends; or sooner, past the prompt, where tokens may be rejected drafts.
        prompt_len = min((len(request.prompt) for request in self.requests_of[step]), default=0)
        for chain in step.chains[max(0, min(prompt_len - step.row.start, len(step.row.tokens))) :]:
            self._runs_at[chain].append(run)
        return run

    def _run_before(self, step: RowStep) -> RequestRun | None:
        """Of the runs that have these very tokens so far, the one with the same page."""
        row = step.row
        column = slice(max(0, row.start - 1) // row.page_size, -(-row.start // row.page_size))
        runs = [
            run
            for run in self._runs_at.get(step.chains[0], ())
            if run.last.request_id == step.request_id
            and run.last.moment.forward < step.moment.forward
            and run.last.row.start <= row.start <= run.last.row.end
        ]

        def likeness(run: RequestRun) -> tuple[bool, bool, int]:
            last = run.last
            return last.row.end == row.start, last.row.pages[column] == row.pages[column], last.moment.forward

        return max(runs, key=likeness, default=None)
