"""Generated workloads, in every mode of the real engine, raise no false alarm.

For a campaign, set KVCANARY_HF_WORKLOADS=1000. With `pytest -s -m ''` it prints how each workload ended.
"""

import os
import re
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from integrations.transformers.faults import wrapped
from integrations.transformers.rig import KINDS, Setup, SteppedEngine

from kvcanary import Canary
from kvcanary.engine import EngineCrash, run_workload
from kvcanary.strategies import workloads

COUNT = int(os.environ.get("KVCANARY_HF_WORKLOADS", "12"))
BOUNDS = {
    "varied": {},
    # The engine admits few requests into a small pool, so it only preempts those that grow a lot.
    "crowded": {"min_requests": 4, "max_prompt_len": 8, "max_new_tokens": 16, "max_page_size": 4, "max_spare_pages": 1},
}


@st.composite
def setups(draw):
    kind = draw(st.sampled_from(KINDS))
    return Setup(
        kind,
        graphs=draw(st.booleans()),
        asynchronous=draw(st.booleans()),
        offload=draw(st.booleans()),
        block_table=kind == "full" and draw(st.booleans()),
        sharing=draw(st.sampled_from([True, True, False])),
        scheduler=draw(st.sampled_from(["fifo", "prefill_first"])),
    )


def cause(crash):
    return repr(crash.__cause__ or crash)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BOUNDS)
def test_no_false_alarm(kind):
    endings, totals = Counter(), Counter()

    @settings(max_examples=COUNT)
    @given(setups(), workloads(min_page_size=4, salts=(None,), **BOUNDS[kind]))
    def check(setup, workload):
        try:
            report = run_workload(partial(SteppedEngine, setup), workload)
        except EngineCrash as crash:
            watched = cause(crash)
        else:
            endings["clean"] += 1
            totals.update(steps=report.steps, entries=report.entries_verified)
            return
        # A crash is the engine's own only if it happens just the same with no canary.
        with pytest.raises(EngineCrash) as alone:
            run_workload(partial(SteppedEngine, setup, mode="none"), workload)
        assert cause(alone.value) == watched
        endings["the engine crashed: " + re.sub(r"\d+", "N", watched)[:100]] += 1

    def counted(name):
        def count(original, *args):
            totals[name] += 1
            original(*args)

        return wrapped(Canary, name, count)

    with counted("copy"), counted("restore"):
        check()
    print(dict(totals), *(f"{count:6} {ending}" for ending, count in endings.most_common()), sep="\n")
    assert endings["clean"] > endings.total() / 2
