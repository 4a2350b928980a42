"""Did every request get done? With the toy model that is known exactly, and without it as far as the forwards say."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from ..report import Report
from ._history import Diagnosis
from ._model import continuation
from ._stacks import stack_lines
from ._stints import Stints, outnumber_their_samples
from ._trace import Trace, Work
from ._workloads import Request

_ADVICE = "The engine dropped a request, or ran a forward without the canary"


def _shared(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def saw_everything(trace: Trace, report: Report) -> bool:
    """Not so with a canary that was built before the workload, a forward in another thread, or a CUDA graph."""
    works = [entry for observer in trace.observers for entry in observer.entries if isinstance(entry, Work)]
    tokens = sum(len(work.row.tokens) for work in works if work.writes)
    return tokens == report.tokens_written and not trace.lost_a_chain


def unchecked(trace: Trace, followed: Sequence[Stints], due: Sequence[Request], report: Report) -> Diagnosis | None:
    """However well an engine caches, it computes each distinct prefix of its prompts at least once."""
    prompts = sorted(request.prompt for request in due)
    least = sum(len(prompt) - _shared(before, prompt) for before, prompt in pairwise([(), *prompts]))
    if report.tokens_written < least:
        counts = f"the prompts need at least {least} tokens to be computed, and the canary saw {report.tokens_written}"
        return Diagnosis([f"a request was not checked: {counts}. {_ADVICE}"], ("dropped request",))
    # An engine may change its prompts, as by putting a token in front. So accuse it only if it ran nothing unexplained.
    explained = all(stint.sure and stint.requests for stints in followed for stint in stints.all)
    if (
        explained
        and saw_everything(trace, report)
        and not any(outnumber_their_samples(stints.all) for stints in followed)
    ):
        for request in due:
            if not any(stints.computed(request) for stints in followed):
                text = f"a request was not checked: no forward computed the prompt of request {request.id}. {_ADVICE}"
                return Diagnosis([text], ("dropped request",))
    return None


def wrong_output(trace: Trace, followed: Sequence[Stints], due: Sequence[Request], vocab_size: int) -> Diagnosis | None:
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
                own = [stint for stints in followed for stint in stints.all if request in stint.requests]
                return Diagnosis([text], ("dropped request",), [stint.last.moment.forward + 1 for stint in own[-2:]])
    return None


def _name(request: Request, sample: int) -> str:
    return f"sample {sample} of " * (request.samples > 1) + f"request {request.id}"
