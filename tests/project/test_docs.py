"""The docs' examples run, and what they list is what exists."""

import importlib
import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest

from kvcanary import Canary, Reason, cli
from kvcanary.serving import settings
from kvcanary.strategies._forward.faults import FAULT_KINDS
from kvcanary.strategies._saved import files as _saved

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", ["attention", "faults", "how-it-works", "kernel-campaigns", "kv-writes", "state-kernels", "strategies"]
)
def test_the_examples_run(page, tmp_path):
    examples = blocks(f"docs/{page}.md", "python")
    assert examples
    for number, block in enumerate(examples):
        (path := tmp_path / f"example_{number}.py").write_text(block)
        runpy.run_path(str(path))


def test_the_recipes_run_in_order(tmp_path):
    (path := tmp_path / "recipes.py").write_text("".join(blocks("docs/caches.md", "python")))
    assert runpy.run_path(str(path))["receiver"].report().violations


def test_the_readme_shows_the_examples_own_code_and_lines():
    downstream, wiring = blocks("README.md", "python")
    assert downstream == (ROOT / "examples/downstream/test_slot_mapping.py").read_text()
    assert textwrap.indent(wiring, " " * 8) in (source := (ROOT / "examples/own_scheduler.py").read_text())
    assert (frames := re.findall(r"own_scheduler.py:(\d+) in \w+: (.*)", (ROOT / "README.md").read_text()))
    assert all(source.splitlines()[int(line) - 1].strip() == text for line, text in frames)


def test_the_saved_case_opens():
    assert _saved.parse(blocks("docs/formats.md", "json")[0].encode()).case.kind == "flipped_bit"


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


def first_column(page, heading):
    table = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", (ROOT / page).read_text(), re.M)[1]
    rows = [row.split("|")[1:3] for row in table.splitlines()]
    return {name: second.strip() for first, second in rows for name in re.findall(r"`(-*[\w-]+)", first)}


def test_the_reference_has_every_argument_with_its_default_and_every_method():
    listed, parameters = first_column("docs/canary.md", "Argument"), inspect.signature(Canary).parameters
    assert listed.keys() == parameters.keys()
    for name, default in listed.items():
        assert default[:1] != "`" or default.strip("`").replace('"', "'") == repr(parameters[name].default), name
    methods = {name for name, _ in inspect.getmembers(Canary, inspect.isfunction) if name[0] != "_"}
    assert first_column("docs/canary.md", "Method").keys() == methods


def test_every_option_is_listed(capsys):
    with pytest.raises(SystemExit):
        cli.main(["fuzz", "--help"])
    flags = re.findall(r"^ +(--?[a-z][a-z-]*)", capsys.readouterr().out, re.M)
    assert first_column("docs/serving.md", "Option").keys() == settings.SYNTAX.keys()
    assert [flag for flag in flags if f"`{flag}" not in (ROOT / "docs/fuzzing.md").read_text()] == ["-h"]


def test_every_reason_is_listed_and_every_link_leads_somewhere():
    assert all(f"`{kind}`" in (ROOT / "docs/strategies.md").read_text() for kind in FAULT_KINDS)
    assert all(f"`{reason.name}`" in (ROOT / "docs/canary.md").read_text() for reason in Reason)
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (path := page.parent / (target or page.name)).exists(), f"{page.name}: {target}"
            assert not heading or heading in anchors(path), f"{page.name}: {target}#{heading}"


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
