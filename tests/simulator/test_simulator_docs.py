"""The fault model's page names every switch, and its example runs."""

import re
from dataclasses import fields
from pathlib import Path
from types import FunctionType

import pytest

from kvcanary.simulator import Outcome, SimulatorConfig
from kvcanary.simulator._behaviours import BEHAVIOURS
from kvcanary.simulator._faults import FAULTS

PAGE = (Path(__file__).parents[2] / "docs" / "faults.md").read_text(encoding="utf-8")


def test_every_switch_is_listed_under_its_number():
    for name, fault in FAULTS.items():
        assert re.search(rf"^\| {fault.kind or ''} ?\|.*`{name}`", PAGE, re.MULTILINE), name
    assert [name for name in BEHAVIOURS if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize("kind", [SimulatorConfig, Outcome])
def test_every_public_member_is_described(kind):
    names = {field.name for field in fields(kind)} | {name for name in vars(kind) if not name.startswith("_")}
    described = [name for name in names if isinstance(vars(kind).get(name), property | FunctionType)]
    assert all(getattr(kind, name).__doc__ for name in described)
    assert [name for name in names - set(described) if not re.search(rf"\b{name}[:,]", kind.__doc__)] == []


def test_the_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code, {})
    assert "KV_CHANGED" in capsys.readouterr().out
