"""The pytest plugin. Every project that installs kvcanary loads it, so it imports nothing heavy and changes nothing.

The fixtures work when a test asks for them. The rest is off until `kvcanary = true` is in pytest's configuration, or
`--kvcanary-profile` is given. Those projects may have any pytest, so this uses nothing that old ones lack.
"""

from __future__ import annotations

import functools
import os
import shlex
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from . import environment

if TYPE_CHECKING:
    import torch

    from .canary import Canary


_EXAMPLES = {"quick": 25, "thorough": 1000}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("kvcanary", "turn on kvcanary's gpu marker, profiles and GPU workers", type="bool", default=False)
    parser.getgroup("kvcanary").addoption(
        "--kvcanary-profile",
        choices=list(_EXAMPLES),
        help="quick (the default): few, seeded Hypothesis examples; thorough: many fresh ones",
    )


def _enabled(config: pytest.Config) -> bool:
    return bool(config.getini("kvcanary") or config.getoption("kvcanary_profile"))


@functools.lru_cache(maxsize=1)
def _seats(config: pytest.Config) -> list[int]:
    return environment.gpu_seats(environment.free_gpu_memory())


@pytest.hookimpl(optionalhook=True, hookwrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, Any, None]:
    outcome = yield
    if _enabled(config) and outcome.excinfo is None and (seats := _seats(config)):
        outcome.force_result(min(outcome.get_result(), len(seats)))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not _enabled(config):
        return
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.pluginmanager.register(_Session(config), "kvcanary-session")
    if (worker := getattr(config, "workerinput", None)) is not None:
        environment.use_one_thread()
        # A worker on another machine gets no seat from the controller, and looks at its own GPUs.
        seats = worker["kvcanary_seats"] if "kvcanary_seats" in worker else _seats(config)
        if seats:
            environment.take_gpu(seats[worker["kvcanary_number"] % len(seats)])
    if not (seats if worker is not None else _seats(config)):
        environment.interpret_kernels()
    _load_profile(config.getoption("kvcanary_profile") or "quick", config)


def _load_profile(chosen: str, config: pytest.Config) -> None:
    from hypothesis import HealthCheck, settings

    for name, examples in _EXAMPLES.items():
        settings.register_profile(
            f"kvcanary-{name}",
            parent=settings.get_profile("default"),
            max_examples=examples,
            derandomize=name == "quick",
            deadline=None,  # a first example compiles kernels
            suppress_health_check=[HealthCheck.too_slow],
        )
    if not config.getoption("hypothesis_profile", None):
        settings.load_profile(f"kvcanary-{chosen}")


class _Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._numbers: dict[str, int] = {}  # of the running workers, by id
        self._context_lost = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Number workers from 0, so that a replacement takes the GPU of the one it replaces."""
        number = min(set(range(len(self._numbers) + 1)) - set(self._numbers.values()))
        self._numbers[node.gateway.id] = node.workerinput["kvcanary_number"] = number
        if node.gateway.spec.popen:
            node.workerinput["kvcanary_seats"] = _seats(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._numbers.pop(node.gateway.id, None)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if journal := sys.modules.get("kvcanary.strategies._journal"):
            journal.forget()  # or an earlier test's case would be saved as this one's
        marked = item.get_closest_marker("gpu") is not None
        if self._context_lost and (marked or "kvcanary_device" in getattr(item, "fixturenames", ())):
            pytest.skip("an earlier test lost the CUDA context; with -n, workers are replaced instead")
        if marked:
            import torch

            if not torch.cuda.is_available():
                pytest.skip("needs a GPU")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        # After a test that passed, too: an illegal access may not have surfaced yet.
        if call.when != "setup" and not self._context_lost and environment.cuda_context_lost():
            self._context_lost = True
            message = "kv-canary: this test lost the CUDA context. " + self._save_case()
            if report.failed:
                report.sections.append(("kvcanary", message))
            else:
                report.outcome, report.longrepr = "failed", message

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        """The reports have been sent. xdist replaces a worker that dies, and gives its tests to the others."""
        if self._context_lost and hasattr(self._config, "workerinput"):
            os._exit(1)

    def _save_case(self) -> str:
        from kvcanary.strategies.campaigns import journal, save_finding

        if journal.latest is None:
            return "It had built no case."
        path = save_finding(Path(self._config.rootpath, environment.FINDINGS), journal.latest, None)
        return f"Its last case is saved: kvcanary replay {shlex.quote(str(path))}"


@pytest.fixture(scope="session")
def kvcanary_device() -> torch.device:
    """This worker's GPU, or the CPU if there is none."""
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


_passed: weakref.WeakSet[pytest.Item] = weakref.WeakSet()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    _passed.discard(item)  # it may be run again
    if (yield).excinfo is None:
        _passed.add(item)


@pytest.fixture
def make_canary(request: pytest.FixtureRequest, kvcanary_device: torch.device) -> Iterator[Callable[..., Canary]]:
    """Makes canaries from `Canary`'s arguments. At teardown, each must have checked something and found nothing."""
    from .canary import Canary
    from .report import checked_anything, merged, require_clean

    made: list[Canary] = []

    def make(**arguments: Any) -> Canary:
        if isinstance(kv := arguments.get("kv", ()), list | tuple) and not kv:
            arguments.setdefault("device", kvcanary_device)
        made.append(Canary(**arguments))
        return made[-1]

    yield make
    # A test that skipped or failed has an excuse for checking nothing.
    passed = request.node in _passed
    if passed and not made:
        pytest.fail("kv-canary: the test asked for make_canary and made no canary, so nothing was checked")
    for canary in made:
        since_reset = canary.report()
        report = merged([since_reset])  # a reset hides nothing here
        if passed or report.violations:
            require_clean(report, "mode is 'none'" if canary.mode == "none" else "is it attached to the forward?")
        if passed and checked_anything(since_reset):
            canary.assert_clean()  # which knows more than its report: whether its writes were ever verified
