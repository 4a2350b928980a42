"""What a guarded server says of itself: kvcanary's metrics, from its `/metrics` or from its workers' status files."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

_PREFIX = "kvcanary_"
_PUT_OFF_SECONDS = 5


class ServerCounts:
    def __init__(self, families: Iterable[Any] = ()) -> None:
        self._samples = [sample for family in families for sample in family.samples]

    @classmethod
    def of_page(cls, text: str) -> Self:
        """Raises ValueError if one of kvcanary's lines is malformed."""
        ours = [line for line in text.split("\n") if line.startswith(_PREFIX)]
        return cls(text_string_to_metric_families("\n".join(ours)))

    def _named(self, name: str) -> list[Any]:
        return [sample for sample in self._samples if sample.name == _PREFIX + name]

    def by(self, name: str, label: str) -> Counter[str]:
        """Summed over the other labels."""
        totals: Counter[str] = Counter()
        for sample in self._named(name):
            totals[sample.labels.get(label, "")] += int(sample.value)
        return totals

    def total(self, name: str) -> int:
        return self.by(name, "worker").total()

    def least(self, name: str) -> int | None:
        """Of the workers that give it."""
        return min((int(sample.value) for sample in self._named(name)), default=None)

    def info(self, label: str) -> str:
        return next(iter(self.by("worker_info", label)), "")

    @property
    def situations(self) -> Counter[str]:
        """The ranks of one engine count the same requests, so each count is that of the worker that saw most."""
        most: Counter[str] = Counter()
        for sample in self._named("situations_total"):
            most |= Counter({sample.labels.get("situation", ""): int(sample.value)})
        return most

    @property
    def work(self) -> Counter[str]:
        """How much has been checked."""
        names = ("steps", "tokens_written", "requests_recomputed", "tokens_recomputed")
        return Counter({name: self.total(f"{name}_total") for name in names})

    @property
    def finished_requests(self) -> int:
        """Those that the scheduler has offered for recomputing. Only one worker of each scheduler counts them."""
        return self.total("requests_recomputed_total") + self.total("requests_not_recomputed")

    def is_at_rest(self, still_for: float) -> bool:
        """Under the default budget, vLLM puts off a rerun that would evict much, so those may wait for good."""
        is_put_off = self.info("recompute") == "default" and still_for > _PUT_OFF_SECONDS
        return not self.total("requests_running") and (is_put_off or not self.total("recomputations_pending"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServerCounts) and self._samples == other._samples


@dataclass
class TrafficTally:
    """What a run has sent, and what the server has counted of it, across restarts."""

    requests_sent: int = 0
    requests_cut: int = 0  # to fit the server
    refusals: Counter[str] = field(default_factory=Counter)  # by the server's answer
    reached: Counter[str] = field(default_factory=Counter)  # by situation
    work: Counter[str] = field(default_factory=Counter)
    passed_over: Counter[str] = field(default_factory=Counter)  # requests that were not recomputed, by the cause

    def add_growth(self, before: ServerCounts, after: ServerCounts) -> None:
        causes = ("requests_passed_over_total", "cause")
        self.reached += after.situations - before.situations
        self.work += after.work - before.work
        self.passed_over += after.by(*causes) - before.by(*causes)
