"""Feeds measured samples to pytest-benchmark, and holds them to a baseline for this GPU model."""

import statistics
from pathlib import Path

import pytest
import torch
from gate import Baseline, path_for

_CLOCK = [0.0]
_BASELINE = pytest.StashKey[Baseline]()
_RESULTS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    group = parser.getgroup("kvcanary benchmarks")
    group.addoption("--gate", action="store_true", help="fail on a regression against this GPU model's baseline")
    group.addoption("--save-baseline", action="store_true", help="make these results this GPU model's baseline")
    group.addoption("--baselines", type=Path, default=Path(__file__).parent / "baselines", help="their folder")
    group.addoption("--tiny", action="store_true", help="tiny sizes, to see that the suite runs; implied by no GPU")


def _tiny(config):
    return config.getoption("tiny") or not torch.cuda.is_available()


def pytest_configure(config):
    config.stash[_RESULTS] = {}
    gate, save = config.getoption("gate"), config.getoption("save_baseline")
    if not (gate or save):
        return
    if config.getoption("numprocesses", None) or config.getoption("tx", None):
        raise pytest.UsageError("benchmarks cannot be gated or saved under xdist: pass -n 0")
    if config.getoption("benchmark_disable") or config.getoption("benchmark_skip") or _tiny(config):
        raise pytest.UsageError("gating or saving needs a GPU, full sizes, and benchmarks that are not disabled")
    try:
        config.stash[_BASELINE] = Baseline.load(path_for(config.getoption("baselines")), missing_ok=not gate)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_collection_modifyitems(items):
    for item in items:
        if "measure" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=lambda: _CLOCK[0], group=item.path.stem))


def pytest_sessionfinish(session):
    config, results = session.config, session.config.stash[_RESULTS]
    if config.getoption("gate") and not results:
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
    if config.getoption("save_baseline") and results:
        config.stash[_BASELINE].save(results)


@pytest.fixture(scope="session")
def tiny(pytestconfig):
    return _tiny(pytestconfig)


@pytest.fixture
def measure(benchmark, request):
    """Record samples, in seconds, that the benchmark timed itself.

    `tolerance` is how much slower than its baseline the median may be. Device times repeat to a few per cent; times
    on the host do not, and say so with a wider one.
    """

    def record(samples, *, tolerance=0.10, **extra_info):
        remaining = iter(samples)

        def advance_clock():
            _CLOCK[0] += next(remaining)

        benchmark.extra_info.update(extra_info)
        benchmark.pedantic(advance_clock, rounds=len(samples), iterations=1)
        name, config = f"{request.path.stem}::{request.node.name}", request.config
        median = statistics.median(samples) * 1e6
        config.stash[_RESULTS][name] = {"median_us": median, **extra_info}
        if config.getoption("gate") and (complaint := config.stash[_BASELINE].judge(name, median, tolerance)):
            pytest.fail(complaint, pytrace=False)

    return record
