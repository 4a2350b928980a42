"""What a campaign has found and reached so far."""

from collections import Counter
from dataclasses import dataclass, field

from .suite import Failure, Trial

_MAX_REASONS = 8


@dataclass(eq=False)
class Finding:
    """A failure, from when a worker first saw it."""

    worker: int  # its index
    first: Failure
    simplest: Failure  # so far
    history: tuple[Trial, ...]  # what the worker had run before the simplest


def _size(finding: Finding) -> tuple[int, str]:
    text = finding.simplest.trial.case_json
    return len(text), text


@dataclass
class Results:
    ran_on: set[str] = field(default_factory=set)
    cases: Counter[str] = field(default_factory=Counter)  # that got a verdict, by property
    enough_cases: int = 0
    situations: list[str] = field(default_factory=list)  # that the suite should reach
    reached: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of workers that were lost outside any case

    # Cases with no verdict.
    unchecked: Counter[str] = field(default_factory=Counter)  # by reason
    set_aside: int = 0
    without_room: int = 0
    planned_left: int = 0

    @property
    def distinct_findings(self) -> list[Finding]:
        """The smallest of each cause."""
        smallest: dict[tuple[str, ...], Finding] = {}
        for finding in sorted(self.findings, key=_size):
            smallest.setdefault((finding.simplest.trial.property_name, *finding.simplest.cause), finding)
        return list(smallest.values())

    @property
    def failures(self) -> list[Failure]:
        return [finding.simplest for finding in self.distinct_findings]

    @property
    def cases_wanted(self) -> int | None:
        """How many a run needs, if this one was too thin to vouch for much."""
        if not self.planned_left and self.cases.total() >= self.enough_cases:
            return None
        unjudged = self.unchecked.total() + self.set_aside + self.without_room
        return unjudged + max(self.enough_cases, self.cases.total() + self.planned_left)

    @property
    def not_reached(self) -> list[str]:
        missing = [situation for situation in self.situations if not self.reached[situation]]
        missing += [reason for reason, _ in self.unchecked.most_common(_MAX_REASONS)]
        if self.without_room:
            missing.append(f"{self.without_room} cases that the device had no room for")
        if self.planned_left:
            missing.append(f"{self.planned_left} planned cases that the run did not get to")
        return missing

    @property
    def why_no_case_ran(self) -> str:
        if self.errors:
            return self.errors[0]
        if self.set_aside:
            return "each failed as a known finding does"
        if self.unchecked:
            return f"there were only {next(iter(self.unchecked))}"
        return "the GPU has too little free memory"
