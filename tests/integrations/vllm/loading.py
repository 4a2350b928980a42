"""Has an engine load KV through its connector, and says what was made of it."""

import time
from collections import Counter

from integrations.vllm.rig import ON_GPU

_PATIENCE = 60 if ON_GPU else 600


def arrivals(engine):
    stats = engine.stats()
    return Counter({outcome: stats.get(f"arrivals_{outcome}", 0) for outcome in ("good", "bad", "unverified")})


def finish_transfers(engine):
    deadline = time.monotonic() + _PATIENCE
    while engine.core.scheduler.has_requests() or engine.core.batch_queue:  # a step or a store still holds blocks
        assert time.monotonic() < deadline
        engine.core.step_fn()


def load(engine, prompt, keep_cache=False, **arguments):
    """What became of the one arrival of a request that is named "reader": an outcome, or the reason if it was bad."""
    finish_transfers(engine)
    deadline = time.monotonic() + _PATIENCE
    if not keep_cache:
        engine.forget()
    before = arrivals(engine)
    engine.add("reader", prompt, 2, **arguments)
    while engine.llm.llm_engine.has_unfinished_requests():
        assert time.monotonic() < deadline, "the load never ends"
        for output in engine.llm.llm_engine.step():
            engine.last = output
    outcomes, findings = list((arrivals(engine) - before).elements()), engine.findings()
    if outcomes == ["bad"]:
        ((reason, name),) = set(findings)
        assert name == "reader"
        return reason
    assert findings == []
    return "/".join(outcomes) or None
