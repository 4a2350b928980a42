"""What a canary has checked, has not checked, and has found."""

from dataclasses import dataclass, fields
from typing import Any

from .violations import Violation, summarise


@dataclass(frozen=True, kw_only=True)
class Report:
    """Totals since the canary was made or reset. An entry is one prefix position of one request in one step."""

    violations: tuple[Violation, ...] = ()
    violations_dropped: int = 0  # found and counted, but beyond what the log keeps
    steps: int = 0
    tokens_written: int = 0
    entries_verified: int = 0
    entries_skipped: int = 0  # beyond per_forward_verify_capacity
    entries_audited: int = 0  # whose KV bytes were checked
    entries_unaudited: int = 0  # beyond kv_audit_bytes, or with no kv given
    digests_checked: int = 0
    identity_unchecked: int = 0  # prefixes that came with no digest
    overflow_steps: int = 0  # batches over per_forward_verify_capacity
    notes: tuple[str, ...] = ()  # checks that are off, and a canary that is not running

    def __str__(self) -> str:
        if self.violations:
            lines = [summarise(self.violations)]
        else:
            lines = ["kv-canary: " + ("no violations" if self.steps or self.tokens_written else "nothing was checked")]
        lines.append(
            f"checked: {self.steps:,} steps, {self.tokens_written:,} new tokens, {self.digests_checked:,} prefix "
            f"digests, {self.entries_verified:,} prefix entries, the KV bytes of {self.entries_audited:,}"
        )
        gaps = {
            "entries went unverified: the verify capacity overflowed": self.entries_skipped,
            "entries' KV bytes went unaudited": self.entries_unaudited,
            "prefixes had no digest, so their identity went unchecked": self.identity_unchecked,
            "more violations were found than the log keeps": self.violations_dropped,
        }
        lines += [f"note: {count:,} {text}" for text, count in gaps.items() if count]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for `json.dumps`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**values, "violations": [v.to_dict() for v in self.violations], "notes": list(self.notes)}
