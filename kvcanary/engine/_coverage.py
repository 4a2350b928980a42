"""What clean runs can vouch for: the situations that came up, and the checks that were on."""

from collections import Counter
from collections.abc import Iterator

from ._stints import Stint, Stints, fits
from ._trace import Trace
from ._workloads import Cancel, Launch, Step

SITUATIONS = ("cache hit", "chunked prefill", "page reuse", "preemption", "cancel", "cancel in flight", "early stop")
# Each with what turns it on.
CHECKS = {
    "digest check": "give Batch prefix_digests",
    "position check": "give Batch positions",
    "token check": "give Batch expected_tokens",
    "lifetime check": "give Canary track_allocations",
    "leak check": "call assert_empty in finish()",
    "KV byte check": "give Canary kv",
    "output check": "deliver whole outputs to a ToyModel",
}
GOALS = {name: name for name in SITUATIONS} | {name: f"{name} ({advice})" for name, advice in CHECKS.items()}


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
        return [name for name in GOALS if not self.reached[name]]

    def __str__(self) -> str:
        counts = "".join(f", {self.reached[name]:,} with {name}" for name in SITUATIONS if self.reached[name])
        missing = ", ".join(GOALS[name] for name in self.not_reached) or "nothing"
        return f"kv-canary: {self.workloads:,} clean workloads{counts}.\nNot reached: {missing}."


def notes(reached: set[str]) -> tuple[str, ...]:
    """The same for the report of one workload."""
    gaps = {"never came up": SITUATIONS, "left off": CHECKS}
    missing = {how: [GOALS[name] for name in names if name not in reached] for how, names in gaps.items()}
    return tuple(f"{how}: {', '.join(names)}" for how, names in missing.items() if names)


def _began_in_its_prompt(stint: Stint) -> bool:
    return all(stint.first.row.start < len(request.prompt) for request in stint.requests)


def situations(trace: Trace, stints: Stints) -> Iterator[str]:
    """Where the forwards leave it in doubt, a situation is not counted."""
    known = [stint for stint in stints.all if stint.sure and stint.requests]
    for stint in known:
        if stint.first.row.start and _began_in_its_prompt(stint):
            yield "cache hit"
        if all(stint.first.row.end < len(each.prompt) for each in trace.requests() if fits(each, stint.first)):
            yield "chunked prefill"

    cancelled = {event.id for event in trace.events if isinstance(event, Cancel)}
    for request in trace.requests():
        if request.id not in cancelled and request.stop_after not in (None, request.max_new_tokens):
            yield "early stop"

    owners: dict[int, object] = {}
    for work, stint in stints.of.items():
        if work.writes and any(owners.setdefault(slot, stint) is not stint for slot in work.row.written if slot >= 0):
            yield "page reuse"
            break

    # More stints began than there are samples. They are counted by their first token, which no mistake between requests
    # changes. One that begins past its prompt may only be one whose track was lost, as after a tree of drafts.
    began = Counter(each.requests[0].prompt[0] for each in known if _began_in_its_prompt(each))
    if began - Counter(request.prompt[0] for request in trace.requests() for _ in range(request.samples)):
        yield "preemption"

    launched = None
    for index, event in enumerate(trace.events):
        if isinstance(event, Step | Launch):
            launched = None if isinstance(event, Step) else index if launched is None else launched
        elif isinstance(event, Cancel):
            own = [stint for stint in stints.all if any(each.id == event.id for each in stint.requests)]
            begun = [
                each for each in own if each in known and len(each.requests) == 1 and each.first.moment.event < index
            ]
            if begun and not any(stint.may_be_complete(begun[0].requests[0]) for stint in own):
                yield "cancel"
            if any(stint.last.moment.event == launched for stint in begun):
                yield "cancel in flight"
