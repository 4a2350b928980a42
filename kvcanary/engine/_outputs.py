"""Did every request get done, and every cancel heeded? With the toy model the first is known exactly."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from ..report import Report
from ._history import Diagnosis
from ._model import continuation
from ._runs import RequestRuns, outnumber_their_samples
from ._stacks import stack_lines
from ._trace import RowStep, Trace
from ._traffic import Request

_ADVICE = "The engine dropped a request, or ran a forward without the canary"
# An engine that runs ahead, or in a pipeline, has a few tokens under way when a cancel comes.
_TOKENS_AFTER_A_CANCEL = 4


def _shared(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def saw_everything(trace: Trace, report: Report) -> bool:
    """Not so with a canary that was built before the workload, a forward in another thread, or a CUDA graph."""
    steps = [entry for recorder in trace.recorders for entry in recorder.entries if isinstance(entry, RowStep)]
    tokens = sum(len(step.row.tokens) for step in steps if step.writes)
    return tokens == report.tokens_written and not trace.lost_a_chain


def dropped_request(
    trace: Trace, followed: Sequence[RequestRuns], due: Sequence[Request], report: Report
) -> Diagnosis | None:
    """However well an engine caches, it computes each distinct prefix of its prompts at least once."""
    prompts = sorted(request.prompt for request in due)
    least = sum(len(prompt) - _shared(before, prompt) for before, prompt in pairwise([(), *prompts]))
    if report.tokens_written < least:
        counts = f"the prompts need at least {least} tokens to be computed, and the canary saw {report.tokens_written}"
        return Diagnosis([f"a request was not checked: {counts}. {_ADVICE}"], ("dropped request",))
    if not saw_everything(trace, report):
        return None
    if _all_named(followed):
        finished = {
            request.id
            for runs in followed
            for step, (request,) in runs.requests_of.items()
            if step.row.end >= len(request.prompt)
        }
        missing = [request for request in due if request.id not in finished]
    else:
        missing = [request for request in due if not _computed(request, followed)]
        if missing and not _all_explained(followed):
            return None
    if missing:
        text = f"a request was not checked: no forward computed the prompt of request {missing[0].id}. {_ADVICE}"
        return Diagnosis([text], ("dropped request",))
    return None


def _computed(request: Request, followed: Sequence[RequestRuns]) -> bool:
    return any(runs.computed(request) for runs in followed)


def _all_named(followed: Sequence[RequestRuns]) -> bool:
    return all(runs.is_named(step) for runs in followed for step in runs.run_of)


def _all_explained(followed: Sequence[RequestRuns]) -> bool:
    """An engine may change its prompts, as by putting a token in front. Its rows are then no proof of anything."""
    for runs in followed:
        if not all(runs.requests_of.values()) or None in runs.tokens_of.values():
            return False
        wanted = [
            [request for request in runs.requests_of[run.last] if not runs.was_cancelled(request, run.first)]
            for run in runs.all
        ]
        if outnumber_their_samples(wanted):
            return False
    return True


def ignored_cancel(followed: Sequence[RequestRuns], due: Sequence[Request]) -> Diagnosis | None:
    """A sequence that goes on making tokens, though every request that it may be has been cancelled."""
    for runs in followed:
        for run in runs.all:
            unwanted = [step for step in run.steps if _decodes_for_nobody(step, runs)]
            tokens = min(len({step.moment.turn for step in unwanted}), len({step.row.end for step in unwanted}))
            # If some prompt was not computed as it was given, the engine rewrites them, and this may be another's row.
            if tokens > _TOKENS_AFTER_A_CANCEL and all(_computed(request, followed) for request in due):
                text = (
                    f"a cancel was ignored: {runs.name(run.last)} got new tokens in {tokens} steps after it. "
                    "If the engine cannot cancel, give it the bound cancels=False"
                )
                lines = [text, f"  still run in step {run.last.moment.step}", *stack_lines(run.last.moment.stack)]
                return Diagnosis(lines, ("ignored cancel",), [unwanted[0].moment.forward])
    return None


def _decodes_for_nobody(step: RowStep, runs: RequestRuns) -> bool:
    requests = runs.requests_of[step]
    return bool(requests) and all(
        runs.was_cancelled(request, step) and step.row.end >= len(request.prompt) for request in requests
    )


def wrong_output(
    trace: Trace, followed: Sequence[RequestRuns], due: Sequence[Request], vocab_size: int
) -> Diagnosis | None:
    if trace.outputs is None:
        return None
    submitted, ends = {request.id: request for request in trace.requests()}, Counter[tuple[int, int]]()
    for moment, given, sample, tokens, aborted in trace.outputs:
        request = submitted.get(given.id, given)
        expected, name = continuation(request, sample, vocab_size), _name(request, sample)
        ends[request.id, sample] += 1
        right = _shared(tokens, expected)
        if ends[request.id, sample] > 1:
            cause, text = "ended twice", f"{name} ended twice"
        elif right < min(len(tokens), len(expected)):
            cause, text = "wrong output", f"{name} got a wrong token at position {len(request.prompt) + right}"
        elif len(tokens) > len(expected):
            cause, text = "ended late", f"{name} went on past its end"
        elif len(tokens) < len(expected) and request in due and not aborted:
            cause, text = "ended early", f"{name} ended too soon"
        else:
            continue
        lines = [f"{text}: expected {list(expected)}, found {list(tokens)}", "  delivered", *stack_lines(moment.stack)]
        return Diagnosis(lines, (cause,), [moment.forward - 1, moment.forward])
    for request in due:
        for sample in range(request.samples):
            if not ends[request.id, sample]:
                text = f"{_name(request, sample)} never ended: the engine is idle, and has not called deliver for it"
                own = [run for runs in followed for run in runs.all if request in runs.requests_of[run.last]]
                return Diagnosis([text], ("dropped request",), [run.last.moment.forward + 1 for run in own[-2:]])
    return None


def _name(request: Request, sample: int) -> str:
    return f"sample {sample} of request {request.id}" if request.samples > 1 else f"request {request.id}"
