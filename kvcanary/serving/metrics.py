"""Prometheus counters for every worker that has a status file, to be served by the engine's own `/metrics`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import status_files

_COUNTERS = {
    "steps": "Forwards checked",
    "tokens_written": "New tokens recorded",
    "entries_verified": "Prefix entries whose bookkeeping was checked",
    "entries_skipped": "Prefix entries beyond the verify capacity",
    "entries_audited": "Prefix entries whose KV bytes were checked",
    "digests_checked": "Prefixes held to their request's digest",
    "identity_unchecked": "Prefixes with no digest",
    "exit_audits": "Finished requests whose KV bytes were all checked",
    "requests_recomputed": "Finished requests whose KV was compared with a fresh prefill's",
    "tokens_recomputed": "The tokens of the requests that were recomputed",
    "arrivals_good": "Loads and hand-overs whose KV was all as its writer's receipts say",
    "arrivals_bad": "Loads and hand-overs whose KV was changed, or not the request's own",
    "arrivals_unverified": "Loads and hand-overs of which some KV could not be judged",
    "tokens_arrived": "The tokens of all loads and hand-overs",
    "tokens_unverified": "The tokens that arrived and could not be judged",
    "violations_found": "Violations, those that the log could not keep included",
}
# These fall again when a request that was waiting has been recomputed.
_GAUGES = {
    "requests_not_recomputed": "Finished requests that were passed over, could not be recomputed, or are waiting",
    "tokens_not_recomputed": "The tokens of the requests that were not recomputed",
}


class Collector:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        workers = status_files.statuses(self._folder)
        guarded = GaugeMetricFamily("kvcanary_guarded", "1 while the worker's checks are running", labels=["worker"])
        reasons = CounterMetricFamily("kvcanary_violations", "Violations by reason", labels=["worker", "reason"])
        totals = {
            name: family(f"kvcanary_{name}", text, labels=["worker"])
            for family, texts in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES))
            for name, text in texts.items()
        }
        for status in workers:
            worker = status.worker
            guarded.add_metric([worker], status.attached and not status.failure and not status.closed)
            for reason, count in status.reasons.items():
                reasons.add_metric([worker, reason], count)
            for name, family in totals.items():
                family.add_metric([worker], status.stats.get(name, 0))
        yield from (guarded, reasons, *totals.values())
