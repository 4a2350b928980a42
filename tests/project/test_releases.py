"""The releases that are said to be tested are those that the tests install."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("package", "count"), [("vllm", 3), ("sglang", 2)])
def test_the_range_is_that_of_the_pinned_releases(package, count):
    pins = "".join((ROOT / "scripts" / name).read_text() for name in ("engines-older.txt", "engines.txt"))
    releases = re.findall(rf"^{package}==(.*)", pins, re.M)
    tested = import_module(f"kvcanary.integrations.{package}.needs").RELEASE.tested
    assert (len(releases), re.findall(r"\d[\d.]+", tested)) == (count, [releases[0], releases[-1]])
    assert tested in (ROOT / "docs" / f"{package}.md").read_text()
    assert [each for each in releases if each not in (ROOT / "docs" / "coverage.md").read_text()] == []
