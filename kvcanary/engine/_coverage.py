"""What clean runs can vouch for: the situations that came up, and the checks that were on."""

from collections import Counter

from ._runs import RequestRun, RequestRuns, may_end, outnumber_their_samples
from ._trace import Trace
from ._traffic import Cancel, Launch, Request, Step

# What a workload can reach: things that happen to an engine...
_HAPPENINGS = ("cache hit", "chunked prefill", "page reuse", "preemption", "cancel", "cancel in flight", "early stop")
# ...and checks that are on, each with what turns it on.
_CHECKS = {
    "digest check": "give Batch prefix_digests",
    "position check": "give Batch positions",
    "token check": "give Batch expected_tokens",
    "lifetime check": "give Canary track_allocations",
    "leak check": "call assert_empty in finish()",
    "KV byte check": "give Canary kv",
    "output check": "deliver whole outputs to a ToyModel",
}
# Each situation's name, and its wording for when it was not reached.
SITUATIONS = {name: name for name in _HAPPENINGS} | {name: f"{name} ({advice})" for name, advice in _CHECKS.items()}


class Coverage:
    """Gathers what many runs of `run_workload` reached, from what their canaries saw. Print it for a summary.

    Attributes:
        workloads: How many ran clean.
        reached: For each situation and each check, in how many of those it came up or was on.
    """

    def __init__(self) -> None:
        self.workloads = 0
        self.reached: Counter[str] = Counter()

    @property
    def not_reached(self) -> list[str]:
        """The situations that never came up, and then the checks that were never on."""
        return [name for name in SITUATIONS if not self.reached[name]]

    def __str__(self) -> str:
        counts = "".join(f", {self.reached[name]:,} with {name}" for name in _HAPPENINGS if self.reached[name])
        missing = ", ".join(SITUATIONS[name] for name in self.not_reached) or "nothing"
        return f"kv-canary: {self.workloads:,} clean workloads{counts}.\nNot reached: {missing}."


def notes(reached: set[str]) -> tuple[str, ...]:
    """The same for the report of one workload."""
    gaps = {"never came up": _HAPPENINGS, "left off": _CHECKS}
    missing = {how: [SITUATIONS[name] for name in names if name not in reached] for how, names in gaps.items()}
    return tuple(f"{how}: {', '.join(names)}" for how, names in missing.items() if names)


def happenings(trace: Trace, runs: RequestRuns) -> set[str]:
    """Where the forwards leave it in doubt, a situation is not counted."""
    admitted = [run for run in runs.all if _begins_in_its_prompt(run, runs)]
    cancels = [(index, event.id) for index, event in enumerate(trace.events) if isinstance(event, Cancel)]
    holds = {
        "cache hit": any(run.first.row.start for run in admitted),
        "chunked prefill": any(
            all(run.first.row.end < len(request.prompt) for request in runs.requests_of[run.first]) for run in admitted
        ),
        "page reuse": _reuses_a_slot(runs),
        "preemption": outnumber_their_samples([runs.requests_of[run.first] for run in admitted]),
        "cancel": any(_is_under_way(request_id, index, runs) for index, request_id in cancels),
        "cancel in flight": any(_is_in_flight(request_id, index, trace, runs) for index, request_id in cancels),
        "early stop": any(_stops_early(request, runs) for request in trace.requests()),
    }
    return {name for name, held in holds.items() if held}


def _begins_in_its_prompt(run: RequestRun, runs: RequestRuns) -> bool:
    """One that begins past its prompt may only be a fork, or one whose track was lost, as after a tree of drafts."""
    requests = runs.requests_of[run.first]
    return bool(requests) and all(run.first.row.start < len(request.prompt) for request in requests)


def _reuses_a_slot(runs: RequestRuns) -> bool:
    writers: dict[int, RequestRun] = {}
    for step, run in runs.run_of.items():
        if step.writes and any(writers.setdefault(slot, run) is not run for slot in step.row.written if slot >= 0):
            return True
    return False


def _is_under_way(request_id: int, event: int, runs: RequestRuns) -> bool:
    """Whether, by that event, a forward had surely been this request's, and none may have been its last."""
    begun = False
    for step, requests in runs.requests_of.items():
        for request in requests:
            if request.id == request_id and step.moment.event < event:
                if may_end(request, step):
                    return False
                begun |= len(requests) == 1
    return begun


def _is_in_flight(request_id: int, event: int, trace: Trace, runs: RequestRuns) -> bool:
    """Whether it was in a forward that was launched before that event, with no step since."""
    return any(
        [request.id for request in requests] == [request_id]
        and step.moment.event < event
        and isinstance(trace.events[step.moment.event], Launch)
        and not any(isinstance(each, Step) for each in trace.events[step.moment.event : event])
        for step, requests in runs.requests_of.items()
    )


def _stops_early(request: Request, runs: RequestRuns) -> bool:
    if request.id in runs.cancelled_at or request.stop_after in (None, request.max_new_tokens):
        return False
    return any(request in requests and may_end(request, step) for step, requests in runs.requests_of.items())
