"""Finding an engine's names in its source, and turning off the checks that lack one."""

import sys

import pytest

from kvcanary.serving.optional_checks import OptionalChecks
from kvcanary.serving.probing import is_present
from kvcanary.serving.versions import ESSENTIAL, Release

SOURCES = {
    "__init__.py": "from .core import *\nraise SystemExit('imported')",
    "base.py": "class Base:\n    def start(self):\n        self.queue, other.stray = [], 0\n        print(self.read)",
    "core.py": """
from toy_engine.base import Base as Parent
from toy_engine import Circular
if True:
    LIMIT: int = 3
class Scheduler(Parent[int]):
    policy: str
    def allocate(self, request, *, delay=False, **more): ...
def helper(size): ...
""",
}


@pytest.fixture(autouse=True)
def _engine(tmp_path, monkeypatch):
    (tmp_path / "toy_engine").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / "toy_engine" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "toy_engine.core:LIMIT",
        "toy_engine.core:helper(size)",
        "toy_engine:Scheduler.policy",
        "toy_engine.core:Scheduler.queue",
        "toy_engine.core:Scheduler.allocate(request, delay)",
        "toy_engine.old:Scheduler | toy_engine.core:Scheduler",
    ],
)
def test_a_name_is_found_without_an_import(name):
    assert is_present(name)
    assert "toy_engine" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        "no_such_engine:Scheduler",
        "toy_engine.old:Scheduler",
        "toy_engine.core:Circular",
        "toy_engine.core:Scheduler.read",
        "toy_engine.core:Scheduler.stray",
        "toy_engine.core:Scheduler.allocate(external)",
        "toy_engine.core:Scheduler.policy(size)",
    ],
)
def test_a_name_that_has_moved_is_missing(name):
    assert not is_present(name)


def release(**needs):
    return Release("toy_engine", "1", "", {ESSENTIAL: ["toy_engine.core:Scheduler"]} | needs)


def test_only_the_check_that_lacks_a_name_is_off_and_it_is_announced_once():
    said = []
    checks = OptionalChecks(release(loads=["toy_engine.core:load"], limits=["toy_engine.core:LIMIT"]), said.append)
    assert (checks.is_on("loads"), checks.is_on("limits")) == (False, True)
    for _ in range(2):
        with checks.trying("limits"):
            raise AttributeError("limit")
    assert not checks.is_on("limits")
    assert [text.split(",")[0] for text in said] == ["loads", "limits"]
    assert "lacks toy_engine.core:load" in said[0]


def test_a_release_that_lacks_an_essential_name_is_refused():
    with pytest.raises(ValueError, match=r"which lacks toy_engine\.core:Worker"):
        OptionalChecks(release(**{ESSENTIAL: ["toy_engine.core:Worker"]}), print)
