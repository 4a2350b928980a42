"""What the import contracts cannot say."""

import ast
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest
from promises.snapshots import MODULES, describe

ROOT = Path(__file__).parents[2]
SOURCES = {
    path: path.relative_to(ROOT).with_suffix("").parts[folder == "kvcanary" :]
    for folder in ("kvcanary", "strategies")
    for path in (ROOT / folder).rglob("*.py")
}


def test_no_package_imports_anothers_private_names():
    packages = {parts[0] for parts in SOURCES.values() if len(parts) > 1}
    crossings = []
    for path, parts in SOURCES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("kvcanary")):
                module = (node.module or "").split(".")
                base = [*parts[: -node.level], *filter(None, module)] if node.level else module[1:]
                for target in ([*base, alias.name] for alias in node.names):
                    same = {parts[0]} & packages == {target[0]} & packages
                    if not same and any(part.startswith("_") for part in target):
                        crossings.append(f"{path.relative_to(ROOT)}: {'.'.join(target)}")
    assert crossings == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["kvcanary", *parts[:-1]]) for parts in SOURCES.values()}


def undocumented(name, value, described, fallback=""):
    text = f"{inspect.getdoc(value) or ''}"
    if not text or text.startswith(f"{getattr(value, '__name__', '')}("):  # what a dataclass makes up
        yield name
    for parameter, *_ in described.get("parameters", ()):
        if parameter not in ("self", "cls") and not re.search(rf"\b{parameter}\b", text + fallback):
            yield f"{name}({parameter})"


@pytest.mark.parametrize("module", MODULES)
def test_every_public_argument_is_explained_where_help_shows_it(module):
    if module == "kvcanary.kernels":
        pytest.importorskip("triton", reason="Triton is not available on this platform")
    missing = []
    for name in (module := importlib.import_module(module)).__all__:
        if callable(value := getattr(module, name)):
            missing += undocumented(name, value, described := describe(value), inspect.getdoc(value.__init__) or "")
            for member, each in described.get("members", {}).items():
                if each and member[0] != "_":
                    missing += undocumented(f"{name}.{member}", getattr(value, member), each)
    assert missing == []
