"""The docs' examples run, and what they list is what exists."""

import importlib
import re
import runpy
from pathlib import Path

import pytest

from kvcanary import Reason, cli
from kvcanary.strategies._forward.damage import DAMAGE
from kvcanary.strategies._saved import files as _saved

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("page", ["docs/attention.md", "docs/canary.md", "docs/strategies.md", "docs/faults.md"])
def test_the_examples_run(page, tmp_path):
    assert blocks(page, "python")
    for number, block in enumerate(blocks(page, "python")):
        (path := tmp_path / f"example_{number}.py").write_text(block)
        runpy.run_path(str(path))


def test_the_recipes_run_in_order(tmp_path):
    (path := tmp_path / "recipes.py").write_text("".join(blocks("docs/caches.md", "python")))
    assert runpy.run_path(str(path))["receiver"].report().violations


def test_the_readme_shows_the_downstream_test_and_a_real_report(capsys):
    assert blocks("README.md", "python") == [(ROOT / "examples/downstream/test_slot_mapping.py").read_text()]
    cli.main(["faults", "no-copy-on-write", "--device", "cpu"])
    assert " ".join(blocks("README.md", "text")[0].split()) in " ".join(capsys.readouterr().out.split())
    assert len((ROOT / "README.md").read_text().splitlines()) < 150


def test_the_saved_case_opens():
    assert _saved.loads(blocks("docs/formats.md", "json")[0].encode())[0].kind == "flipped_bit"


def test_the_listed_interface_is_the_exported_one():
    listed = re.findall(r"^\| `(kvcanary[\w.]*)` \| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
    sources = [path for folder in ("kvcanary", "strategies") for path in (ROOT / folder).rglob("*.py")]
    assert len(listed) == sum("\n__all__ = " in path.read_text() for path in sources)
    for name, names in listed:
        if name == "kvcanary.kernels" and importlib.util.find_spec("triton") is None:
            continue
        module = importlib.import_module(name)
        assert re.findall(r"`(\w+)`", names) == module.__all__
        assert all(hasattr(module, each) for each in module.__all__)


def test_every_reason_is_listed_and_every_link_leads_somewhere():
    assert all(f"`{kind}`" in (ROOT / "docs/strategies.md").read_text() for kind in DAMAGE)
    assert all(f"`{reason.name}`" in (ROOT / "docs/canary.md").read_text() for reason in Reason)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
