"""What a canary has checked, has not checked, and has found."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .violations import CanaryViolation, Violation, summarise

# What a canary counts, and what each total means. `Report` and the backends' `Counters` have a field for each.
TOTALS = {
    "steps": "Forwards checked",
    "tokens_written": "New tokens of real requests",
    "entries_verified": "Prefix entries whose bookkeeping was checked",
    "entries_skipped": "Prefix entries beyond per_forward_verify_capacity",
    "entries_audited": "Prefix entries whose KV bytes were checked",
    "entries_unaudited": "Prefix entries beyond kv_audit_bytes, or with no kv given",
    "digests_checked": "Prefixes that were held to a digest",
    "identity_unchecked": "Prefixes that came with no digest",
    "overflow_steps": "Batches over per_forward_verify_capacity",
}
_TOTALS_AS_ATTRIBUTES = "\n        ".join(f"{name}: {meaning}." for name, meaning in TOTALS.items())


@dataclass(frozen=True, kw_only=True)
class Report:
    __doc__ = f"""Totals since the canary was made or reset. An entry is one prefix position of a request in one step.

    Attributes:
        violations: What was found, oldest first.
        violations_dropped: How many more were found and counted, beyond what the log keeps.
        {_TOTALS_AS_ATTRIBUTES}
        requests_recomputed, tokens_recomputed: A live engine's finished requests that were computed again with no
            cache, and their tokens. A canary alone leaves these at 0.
        requests_not_recomputed, tokens_not_recomputed: Those that were not.
        notes: Checks that are off, and a canary that is not running.
        before_reset: The totals that `reset` has cleared, with their first violations; None if it was never called.
    """

    violations: tuple[Violation, ...] = ()
    violations_dropped: int = 0
    steps: int = 0
    tokens_written: int = 0
    entries_verified: int = 0
    entries_skipped: int = 0
    entries_audited: int = 0
    entries_unaudited: int = 0
    digests_checked: int = 0
    identity_unchecked: int = 0
    overflow_steps: int = 0
    requests_recomputed: int = 0
    tokens_recomputed: int = 0
    requests_not_recomputed: int = 0
    tokens_not_recomputed: int = 0
    notes: tuple[str, ...] = ()
    before_reset: "Report | None" = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.violations:
            lines = [summarise(self.violations)]
        else:
            lines = ["kv-canary: " + ("no violations" if checked_anything(self) else "nothing was checked")]
        lines.append(
            f"checked: {self.steps:,} steps, {self.tokens_written:,} new tokens, {self.digests_checked:,} prefix "
            f"digests, {self.entries_verified:,} prefix entries, the KV bytes of {self.entries_audited:,}"
        )
        if self.tokens_recomputed:
            lines.append(f"recomputed: {self.requests_recomputed:,} requests, {self.tokens_recomputed:,} tokens")
        earlier = self.before_reset or Report()
        gaps = {
            "entries went unverified: the verify capacity overflowed": self.entries_skipped,
            "entries' KV bytes went unaudited": self.entries_unaudited,
            "prefixes had no digest, so their identity went unchecked": self.identity_unchecked,
            "more violations were found than the log keeps": self.violations_dropped,
            "violations were found before the last reset": len(earlier.violations) + earlier.violations_dropped,
        }
        lines += [f"note: {count:,} {text}" for text, count in gaps.items() if count]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for `json.dumps`. `before_reset` is there only if it is set."""
        values = {name: getattr(self, name) for name in _SUMMED}
        values |= {"violations": [v.to_dict() for v in self.violations], "notes": list(self.notes)}
        return values | ({"before_reset": self.before_reset.to_dict()} if self.before_reset else {})


_SUMMED = [each.name for each in fields(Report) if each.name != "before_reset"]


def merged(reports: Sequence[Report], *, same_steps: bool = False) -> Report:
    """The sum of the reports, with what their resets cleared. `same_steps` is for the canaries of one engine."""
    if same_steps:
        return replace(merged(reports), steps=max((merged([report]).steps for report in reports), default=0))
    reports = [each for report in reports for each in (report.before_reset, report) if each]
    totals: dict[str, Any] = {
        name: sum((getattr(each, name) for each in reports), getattr(Report, name)) for name in _SUMMED
    }
    totals["notes"] = tuple(dict.fromkeys(totals["notes"]))
    return Report(**totals)


def checked_anything(report: Report) -> bool:
    """Steps alone do not count, since their batches may be all padding. Nor do writes that no step followed."""
    read_a_prefix = report.entries_verified or report.entries_audited or report.digests_checked
    return bool(read_a_prefix or report.tokens_recomputed or (report.steps and report.tokens_written))


def require_clean(report: Report, hint: str) -> None:
    """Raise `CanaryViolation` if the report holds a violation, or vouches for nothing. `hint` is for the second."""
    if report.violations:
        raise CanaryViolation(summarise(report.violations), report.violations)
    if not checked_anything(report):
        if report.steps:
            hint = f"none of its {report.steps:,} steps held a token of a real request"
        elif report.tokens_written:
            hint = "write was called without verify"
        raise CanaryViolation(f"kv-canary: no step was checked; {hint}")
