"""What the tests of both engines share."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
from hypothesis import Phase, find, given, settings

from kvcanary import CanaryViolation, Reason, cli
from kvcanary.engine import EngineCrash, Step, run_workload
from kvcanary.strategies import workloads

SEEDED = settings(derandomize=True, database=None, deadline=None)


def hurried(workload):
    return replace(workload, events=tuple(Step() if isinstance(event, Step) else event for event in workload.events))


# Short prompts that arrive in quick succession and grow, so that running requests must give way to each other.
CROWDED = workloads(
    min_requests=4, max_requests=6, max_prompt_len=8, max_new_tokens=12, max_page_size=2, max_spare_pages=4
).map(hurried)
_SHORT = {"max_prompt_len": 9, "max_new_tokens": 4, "max_samples": 1, "max_page_size": 4, "max_spare_pages": 4}
SMALL, PAIRS = workloads(max_requests=4, **_SHORT), workloads(min_requests=2, max_requests=2, **_SHORT)

FOREIGN_KV = {Reason.WRONG_PREFIX, Reason.BROKEN_CHAIN, Reason.MISPLACED, Reason.UNWRITTEN, Reason.FREED}
SITUATIONS = {"cache hit", "salted cache hit", "chunked prefill", "eviction", "preemption", "cancel while running"}


def needs(package):
    reason = f"{package} is not installed; scripts/test-engines builds an environment with it"
    return pytest.mark.skipif(find_spec(package) is None, reason=reason)


def assert_clean(factory, *, default, crowded, crowding=CROWDED, reaching=SITUATIONS):
    """Run so many different workloads of each kind, and print what they reached."""
    reports = {}
    for strategy, count in ((workloads(), default), (crowding, crowded)):
        if count:
            _run_new(factory, strategy, reports, len(reports) + count)
    assert len(reports) == default + crowded
    steps = sum(report.steps for report in reports.values())
    entries = sum(report.entries_verified for report in reports.values())
    print(f"\n{factory}: {len(reports)} workloads, {steps} forwards, {entries} entries, {dict(factory.reached)}")
    assert entries > steps > len(reports)
    assert not any(report.identity_unchecked or report.entries_skipped for report in reports.values())
    assert set(factory.reached) >= reaching


def _run_new(factory, strategy, reports, total):
    @settings(SEEDED, max_examples=2 * (total - len(reports)))  # different draws can make the same workload
    @given(strategy)
    def run(workload):
        if len(reports) < total and workload not in reports:
            reports[workload] = run_workload(factory, workload)

    run()


def fuzz(target, folder, capsys, *, cases):
    """A short campaign's exit status and output."""
    options = ["-n", "0", "--seed", "1", "--cases", str(cases), "--output", str(folder)]
    return cli.main(["fuzz", "--engine", target, *options]), capsys.readouterr().out


def reasons(factory, workload):
    try:
        run_workload(factory, workload)
    except CanaryViolation as error:
        return {violation.reason for violation in error.violations}
    except EngineCrash:  # a planted bug may trip the engine's own assertions first, which is not the canary's catch
        pass
    return set()


def assert_caught(factory, plant, expected, among=SMALL):
    """With the bug, a workload of at most two requests fails for an expected reason. Without it, that one is clean."""
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        shrunk = find(
            among,
            lambda workload: bool(reasons(factory, workload) & expected),
            settings=settings(SEEDED, max_examples=1000, phases=(Phase.generate, Phase.shrink)),
        )
        names = sorted(reason.name for reason in reasons(factory, shrunk))
    print(f"\n{plant.__name__}: {names} in {[(r.prompt, r.max_new_tokens, r.salt) for r in shrunk.requests]}")
    assert len(shrunk.requests) <= 2
    assert run_workload(factory, shrunk).steps


_OFFLINE = """
import os, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"):
        print("network call:", event, arguments, file=sys.stderr, flush=True)
        os._exit(3)  # an exception could be swallowed

for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"):
    os.environ.pop(name, None)
sys.addaudithook(refuse)
"""


def run_offline(code):
    """Run `code` in a new process that dies before it makes any network call."""
    return subprocess.run([sys.executable, "-c", _OFFLINE + code], capture_output=True, text=True, timeout=600)
