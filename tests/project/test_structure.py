"""What the import contracts cannot say."""

import ast
import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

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


def test_a_class_name_means_one_thing():
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def public_modules():
    """Those in the table of names that users may rely on."""
    return re.findall(r"^\| `(kvcanary[\w.]*)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)


@pytest.mark.parametrize("module", public_modules())
def test_every_public_name_has_a_docstring(module):
    if module == "kvcanary.kernels":
        pytest.importorskip("triton", reason="Triton is not available on this platform")
    module = importlib.import_module(module)
    texts = {name: inspect.getdoc(getattr(module, name)) for name in module.__all__}
    # A dataclass with no docstring makes one up from its signature.
    assert [name for name, text in texts.items() if not text or text.startswith(f"{name}(")] == []
