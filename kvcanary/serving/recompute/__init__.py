"""Recomputes finished requests with no cache, and compares the KV that was served with the fresh KV.

A `Planner` lives beside the engine's scheduler, and an `Auditor` in each worker. An adapter joins them like this:

    A request finishes         ticket = planner.offer(request); if there is one, auditor.keep([(ticket, spans)])
    The engine is idle,        for each of planner.take(tokens): prefill its tokens in spare slots, with no cache;
    or planner.is_due(...)     verdicts = auditor.compare(...); planner.finish(rerun, the highest verdict of any rank)
    After either               guard.recomputed(planner.progress())

A request whose first rerun differs is only a suspect. Two more reruns then measure what rounding alone does to it.
All that passes between a planner and its auditors is tuples, strings and numbers.
"""

from .auditor import Auditor  # noqa: F401
from .judging import Numerics  # noqa: F401
from .planner import Planner, Rerun, Stage, Ticket, Verdict  # noqa: F401
from .sketches import LayerGroup, Span  # noqa: F401
