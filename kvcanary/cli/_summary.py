"""The end of `kvcanary run`: one summary and one verdict over all the command's workers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..serving.sinks import describe
from ..serving.status_files import NO_VERDICT_ON_A_SUSPECT, WorkerStatus
from ._numbers import counted

_SHOWN = 10  # violations


@dataclass(frozen=True, kw_only=True)
class Summary:
    workers: Sequence[WorkerStatus]
    unreached: Sequence[str]  # a sentence for each process that ran an engine, or may have, with no canary
    is_stale: bool  # a worker could not save its last status
    command_status: int

    @property
    def exit_status(self) -> int:
        if self._totals["violations_found"]:
            return 1
        return 2 if self.gap() else self.command_status

    def lines(self) -> Iterator[str]:
        attached = [each for each in self.workers if each.attached]
        yield f"kv-canary: {counted(len(attached), 'worker')} attached: {describe(self._totals)}"
        yield from [f"  {each.worker}: {text}" for each in self.workers for text in each.violations][:_SHOWN]
        cases = [incident["case"] for each in self.workers for incident in each.incidents if incident["case"]]
        yield from (f"  an incident's traffic is saved in {case}" for case in cases[:_SHOWN])
        yield from self._arrivals()
        yield from self._recomputation()
        for text in dict.fromkeys(text for each in self.workers for text in each.not_covered):
            yield f"  not checked: {text}"
        yield from (f"  {each.worker} checked no step" for each in attached if not each.has_checked)
        yield from (f"  {each.worker} was not guarded: {each.failure}" for each in self.workers if each.failure)
        yield from (f"  {text}" for text in self.unreached)
        yield f"kv-canary: {self._verdict()}"

    @property
    def _totals(self) -> Counter[str]:
        totals = sum((Counter(each.stats) for each in self.workers), Counter[str]())
        totals["violations_found"] = max(totals["violations_found"], self._reasons.total())
        return totals

    @property
    def _reasons(self) -> Counter[str]:
        return sum((Counter(each.reasons) for each in self.workers), Counter[str]())

    def _arrivals(self) -> Iterator[str]:
        totals = self._totals
        counts = {outcome: totals[f"arrivals_{outcome}"] for outcome in ("good", "bad", "unverified")}
        if any(counts.values()):
            outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
            tokens = f"{totals['tokens_unverified']:,} of {totals['tokens_arrived']:,} tokens unverified"
            yield f"  arrivals: {outcomes} ({tokens})"

    def _recomputation(self) -> Iterator[str]:
        totals = self._totals
        if totals["requests_recomputed"]:
            requests, tokens = totals["requests_recomputed"], totals["tokens_recomputed"]
            yield f"  recomputed: {counted(requests, 'request')}, {counted(tokens, 'token')}"
        causes = sum((Counter(each.not_recomputed) for each in self.workers), Counter[str]())
        if causes:
            tokens = totals["tokens_not_recomputed"]
            why = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())
            yield f"  not recomputed: {counted(causes.total(), 'request')}, {counted(tokens, 'token')} ({why})"

    def _verdict(self) -> str:
        if found := self._totals["violations_found"]:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in self._reasons.most_common())
            return f"FOUND {counts or f'{found:,} violations'}."
        if (gap := self.gap()) is None:
            return "clean."
        if self.command_status:
            return f"no verdict: {gap}. The command's status was {self.command_status}."
        return f"no verdict: {gap}."

    def gap(self) -> str | None:
        """Why a run that found nothing still cannot be called clean."""
        failures = [each.failure for each in self.workers if each.failure]
        if self.is_stale:
            return "a worker could not write its status to the temporary folder, so its findings are only in its log"
        if failures:
            return f"a worker was not guarded: {failures[0].splitlines()[0].rstrip('.')}"
        if self.unreached:
            return "a process of the command was out of kvcanary's reach"
        if not self.workers:
            return "nothing attached. The command ran no vLLM, SGLang or transformers engine that loaded kvcanary"
        if not any(each.has_checked for each in self.workers):
            return "no step was checked"
        if any(each.has_uncleared_suspects for each in self.workers):
            return NO_VERDICT_ON_A_SUSPECT
        for ranks in {each.ranks for each in self.workers}:
            heard = len({each.rank for each in self.workers if each.ranks == ranks})
            if heard < ranks:
                return f"only {heard} of an engine's {ranks} ranks reported here; see the other hosts' logs and events"
        return None
