"""Prometheus metrics for every worker that has a status file, to be served by the engine's own `/metrics`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import status_files
from .status_files import SIZES, STILL_WAITING, UNSETTLED_SUSPECTS, WorkerStatus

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
_ALL_COUNTERS = _COUNTERS | {
    "violations": "Violations by reason. A fault that lasts gives one on every step",
    "incidents": "Faults, by the reason of the first violation that each gave",
    "situations": "What the traffic has reached, such as prefix hits, evictions and preemptions",
    "requests_passed_over": "Finished requests that will not be recomputed, by the cause",
}
_ALL_GAUGES = {
    "guarded": "1 while the worker's checks are running",
    "worker_info": "1, with what the worker runs and where",
    "not_checked": "1 for each thing that the worker does not check",
    "incident_time_seconds": "When each of the worker's latest incidents opened, in seconds since 1970",
    "requests_running": "Requests that hold KV",
    "recomputations_pending": "Finished requests that were chosen to be recomputed, and have no verdict yet",
    **_GAUGES,
    **SIZES,
}
_INFO = ("host", "gpu", "model")


class _SeriesValue(NamedTuple):
    family: str  # its name, after "kvcanary_"
    value: float
    labels: Mapping[str, str] = {}  # besides the worker's


def _samples(status: WorkerStatus) -> Iterator[_SeriesValue]:
    yield _SeriesValue("guarded", status.attached and not status.failure and not status.closed)
    facts = {name: status.setup.get(name) or "" for name in _INFO}
    share = str(status.setup.get("options", {}).get("recompute", "default"))
    yield _SeriesValue("worker_info", 1, {"engine": status.engine, "mode": status.mode, **facts, "recompute": share})
    yield from (_SeriesValue(name, status.stats.get(name, 0)) for name in (*_COUNTERS, *_GAUGES))
    yield from (_SeriesValue(name, size) for name, size in status.sizes.items())
    yield from (_SeriesValue("not_checked", 1, {"what": text}) for text in status.not_covered)
    yield from (_SeriesValue("violations", count, {"reason": name}) for name, count in status.reasons.items())
    yield from (_SeriesValue("incidents", count, {"reason": name}) for name, count in status.incident_counts.items())
    for each in status.incidents:
        labels = {"incident": each["id"], "reason": each["reason"], "layers": ",".join(map(str, each["layers"]))}
        yield _SeriesValue("incident_time_seconds", each["time"], labels)
    yield from (_SeriesValue("situations", count, {"situation": name}) for name, count in status.situations.items())
    yield _SeriesValue("requests_running", status.running)
    yield _SeriesValue("recomputations_pending", status.pending_recomputations)
    for cause, count in status.not_recomputed.items():
        if cause not in (STILL_WAITING, UNSETTLED_SUSPECTS):
            yield _SeriesValue("requests_passed_over", count, {"cause": cause})


class Collector:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        counters = {name: CounterMetricFamily(f"kvcanary_{name}", text) for name, text in _ALL_COUNTERS.items()}
        gauges = {name: GaugeMetricFamily(f"kvcanary_{name}", text) for name, text in _ALL_GAUGES.items()}
        families = counters | gauges
        for status in status_files.statuses(self._folder):
            for name, value, labels in _samples(status):
                series = f"kvcanary_{name}_total" if name in counters else f"kvcanary_{name}"
                families[name].add_sample(series, {"worker": status.worker, **labels}, float(value))
        yield from families.values()
