"""Run generated healthy simulations until the canary has checked enough steps. Exits 1 on any alarm."""

import argparse
import time
from collections import Counter
from itertools import count

from hypothesis import HealthCheck, given, seed, settings

from kvcanary.simulator import simulate
from kvcanary.simulator._behaviours import BEHAVIOURS
from kvcanary.strategies import healthy_simulations


def soak(steps, device, first_seed):
    totals, behaviours, start = Counter(), Counter(), time.monotonic()

    @settings(max_examples=50, database=None, deadline=None, derandomize=False, suppress_health_check=list(HealthCheck))
    @given(healthy_simulations(min_requests=3, max_requests=12, max_new_tokens=16))
    def healthy(case):
        outcome = simulate(case, device)
        assert outcome.problem() is None, outcome.problem()
        report = outcome.report
        totals.update(runs=1, steps=report.steps, tokens=report.tokens_written, entries=report.entries_verified)
        behaviours.update(outcome.behaviours)

    for number in count(first_seed):
        seed(number)(healthy)()
        print(f"{time.monotonic() - start:.0f} s, no alarm: {dict(totals)}", flush=True)
        if totals["steps"] >= steps:
            break
    print("runs with each behaviour:", {name: behaviours[name] for name in BEHAVIOURS})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    soak(options.steps, options.device, options.seed)
