"""The fault model's page names every fault, and its example runs."""

import re
from pathlib import Path

from kvcanary.simulator._behaviours import BEHAVIOURS
from kvcanary.simulator._faults import FAULTS

PAGE = (Path(__file__).parents[2] / "docs" / "faults.md").read_text(encoding="utf-8")


def test_every_fault_is_listed_under_its_number():
    for name, fault in FAULTS.items():
        assert re.search(rf"^\| {fault.kind or ''} ?\|.*`{name}`", PAGE, re.MULTILINE), name
    assert [name for name in BEHAVIOURS if f"`{name}`" not in PAGE] == []


def test_the_example_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code, {})
    assert "KV_CHANGED" in capsys.readouterr().out
