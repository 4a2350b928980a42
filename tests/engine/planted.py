"""Copies of the example with one line made wrong, and a measure of how soon a campaign finds each.

`python tests/engine/planted.py` runs ten seeds a bug, and counts those that find it in a default run's CPU time.
"""

import runpy
import statistics
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from random import Random
from typing import NamedTuple

from kvcanary.strategies._engines.sources import Seeded
from kvcanary.strategies._engines.workloads import Bounds, draw_workload
from kvcanary.strategies.campaigns import WorkerConfig, engine_suite

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "own_scheduler.py"
EXAMPLE, Scheduler = EXAMPLE_PATH.read_text(), runpy.run_path(str(EXAMPLE_PATH))["Scheduler"]
DEFAULT_SECONDS = 30


class Bug(NamedTuple):
    function: str  # that is wrong
    right: str
    wrong: str
    bounds: str = ""

    def source(self):
        assert EXAMPLE.count(self.right) == 1, self.right
        return EXAMPLE.replace(self.right, self.wrong).replace(
            "kvcanary_bounds = {", "kvcanary_bounds = {" + self.bounds
        )


KEY = "tuple(seq.tokens[: (index + 1) * self.page_size])"
FORGETFUL_KEY = "index, tuple(seq.tokens[index * self.page_size : (index + 1) * self.page_size])"
SLOT = "seq.pages[at // size] * size + at % size"
BUGS = {
    # The scheduler's own lists are right in these three. Only what the kernel gets is wrong.
    "chunk_starts_its_page": Bug("kernel_arguments", SLOT, "seq.pages[at // size] * size + (at - seq.computed) % size"),
    "positions_restart": Bug(
        "kernel_arguments",
        "[at for _, at in new]",
        "[at - seq.computed * (at < len(seq.request.prompt)) for seq, at in new]",
    ),
    "offset_in_seven_bits": Bug("kernel_arguments", SLOT, "seq.pages[at // size] * size + (at % size & 127)"),
    "full_pool_miscounted": Bug("admit", "missing + sum(page in self.free_pages for page in hits) >", "missing >"),
    "preempted_is_dropped": Bug("preempt", "        self.waiting.insert(0, seq)\n", ""),
    "preempted_keeps_pages": Bug(
        "preempt", "self.release(seq)\n        self.waiting.ins", "self.running.remove(seq)\n        self.waiting.ins"
    ),
    "key_forgets_the_past": Bug("key", KEY, FORGETFUL_KEY),
    "key_forgets_the_past_256": Bug("key", KEY, FORGETFUL_KEY, '"min_page_size": 256, "max_page_size": 256, '),
    "key_narrows_its_tokens": Bug("key", KEY, KEY.replace("tuple(", "tuple(token & 0xFFFF for token in ")),
    "key_has_no_salt": Bug("key", "return seq.request.salt, tuple", "return None, tuple"),
    "hit_is_not_locked": Bug(
        "admit", "        self.lock(hits)\n", "        self.lock([p for p in hits if not self.users[p]])\n"
    ),
    "cancelled_in_flight_advances": Bug("step", "if seq in self.running:  #", "if seq.pages:  #"),
    "cancel_is_ignored": Bug(
        "cancel", "self.running if seq.request.id == request_id]", "self.running if seq is request_id]"
    ),
    "early_stop_keeps_pages": Bug(
        "advance",
        "self.release(seq)\n                self.on_f",
        "self.running.remove(seq) if token == self.eos else self.release(seq)\n                self.on_f",
    ),
    "early_stop_ignored": Bug("advance", "token == self.eos or ", ""),
    "first_token_sampled": Bug("forward", "hidden[end - 1]", "hidden[min(end, ends[0]) - 1]"),
    "preemption_never_ends": Bug("schedule", "self.preempt(self.running[-1])", "self.waiting.reverse()"),
}


def drawn(count, seed=0, **bounds):
    """Seeded workloads that use all that the example supports."""
    source, bounds = Seeded(Random(seed)), Bounds.of({"early_stops": True, "in_flight": True, **bounds})
    return [draw_workload(bounds, source) for _ in range(count)]


def without_ids(engine):
    """The same engine, but it does not tell its canary whose each row is."""

    class Nameless(engine):
        def __init__(self, sizing):
            super().__init__(sizing)
            step = self.canary.step
            self.canary.step = lambda batch, request_ids: step(batch)

    return Nameless


def write(name, folder):
    """The target that names this bug's scheduler, from that folder."""
    Path(folder, f"planted_{name}.py").write_text(BUGS[name].source())
    return f"planted_{name}:Scheduler"


def search(target, seed, seconds):
    """The first failure among the workloads that a campaign's first worker draws: CPU seconds, case and error."""
    (tested,) = engine_suite(WorkerConfig(seconds, seed, target=target), None).properties
    random, began = Random(f"{seed} 0 0 {tested.name}"), time.process_time()
    while (taken := time.process_time() - began) < seconds:
        try:
            tested.check(case := tested.cases.draw(random), None)
        except AssertionError as error:
            return time.process_time() - began, case, error
    return taken, None, None


if __name__ == "__main__":
    first = int(sys.argv[1]) if sys.argv[1:] else 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in sys.argv[2:] or BUGS:
            runs = [search(write(name, folder), seed, DEFAULT_SECONDS) for seed in range(first, first + 10)]
            times, found = [run[0] for run in runs], [run for run in runs if run[1] and run[0] <= DEFAULT_SECONDS]
            print(f"{name:30} {len(found)} of 10, median {statistics.median(times):.2f} s, most {max(times):.2f} s")
