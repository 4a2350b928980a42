"""Programs written against a release keep working, and what a release stored keeps its meaning."""

import importlib
import json
import sys

import pytest
import torch
from promises import snapshots

RELEASES = {path.stem: json.loads(path.read_text()) for path in snapshots.SAMPLES.glob("interface-*.json")}
BUILT = json.loads((snapshots.SAMPLES / "built-v1.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the snapshots cover Triton and the transport")


def broken_calls(old, new):
    """How a call that fits the parameters `old` could fail, or mean something else, under `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"lost {name}"
        elif now[name][1] != kind or (kind in POSITIONAL and now[name][0] != place):
            yield f"moved {name}"
        elif default not in (None, now[name][2]):
            yield f"changed the default of {name}"
    for name in now.keys() - {each[0] for each in old}:
        if now[name][2] is None and not now[name][1].startswith("VAR_"):
            yield f"now needs {name}"


def breaks(name, old, new):
    if new is None:
        yield f"{name} is gone"
        return
    if "parameters" in old:
        yield from (f"{name} {text}" for text in broken_calls(old["parameters"], new.get("parameters", [])))
    if not old.get("values", {}).items() <= new.get("values", {}).items():
        yield f"{name} changed a value"
    if not set(old.get("bases", ())) <= set(new.get("bases", ())):
        yield f"{name} lost a base"
    for member, described in old.get("members", {}).items():
        yield from breaks(f"{name}.{member}", described, new.get("members", {}).get(member))


@pytest.mark.parametrize("release", RELEASES)
def test_the_interface_has_only_grown(release):
    old, new = RELEASES[release], snapshots.interface()
    assert [text for name, each in old["names"].items() for text in breaks(name, each, new["names"].get(name))] == []
    assert all(set(flags) <= set(new["commands"][command]) for command, flags in old["commands"].items())
    for module in old["modules"]:
        importlib.import_module(module)


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        (lambda a, b=1, *, c=2, d=3: None, None),
        (lambda b, a=1, *, c=2: None, "f moved a"),
        (lambda a, b=1: None, "f lost c"),
        (lambda a, b=1, *, c=3: None, "f changed the default of c"),
        (lambda a, b=1, *, c=2, d: None, "f now needs d"),
    ],
)
def test_a_break_would_be_seen(changed, text):
    old = snapshots.describe(lambda a, b=1, *, c=2: None)
    assert next(breaks("f", old, snapshots.describe(changed)), None) == text


@pytest.mark.skipif(torch.cuda.is_available(), reason="cases are laid out on the CPU, and this replays them there")
@pytest.mark.parametrize("sample", BUILT, ids=lambda each: each["built"])
def test_a_saved_case_builds_the_tensors_that_it_did(sample):
    assert snapshots.built(sample["document"]) == sample["built"]
