"""Generated workloads for a live engine that is already running. KVCANARY_LIVE_WORKLOADS is how many."""

import os

from hypothesis import Phase, given, settings

from kvcanary.strategies import workloads


def for_each_workload(page_size, run):
    """The engine keeps its cache from one to the next, so a failure cannot be shrunk."""
    count = int(os.environ.get("KVCANARY_LIVE_WORKLOADS", "2"))
    bounds = {"min_page_size": page_size, "max_page_size": page_size, "min_requests": 2, "max_new_tokens": 4}

    @settings(max_examples=count, phases=[Phase.generate], deadline=None, database=None)
    @given(workloads(max_prompt_len=None, **bounds))
    def each(workload):
        run(workload)

    each()
