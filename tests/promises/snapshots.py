"""What a release promises, as JSON values. It uses public names alone, so that it runs on any release.

At a release, `python tests/promises/snapshots.py VERSION` adds that release's snapshots. Older ones never change.
"""

import contextlib
import dataclasses
import enum
import hashlib
import importlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

SAMPLES = Path(__file__).parents[1] / "samples"
MODULES = ["kvcanary"] + [
    f"kvcanary.{name}"
    for name in (
        *("strategies", "engine", "reference", "kernels", "simulator", "transport"),
        *("integrations.transformers", "integrations.vllm", "integrations.sglang"),
    )
]


def parameters(function):
    """(name, kind, default) for each; the default is None where there is none."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if not callable(value):
        return {}
    if not isinstance(value, type):
        return {"parameters": parameters(value)}
    if issubclass(value, enum.Enum):
        return {"values": {each.name: each.value for each in value}}
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("kvcanary")]
    names = {name for kind in ours for name in vars(kind) if name[0] != "_" or name in ("__enter__", "__len__")}
    names |= {each.name for each in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    members = {name: getattr(value, name, None) for name in sorted(names) if name[0] != "_" or name[1] == "_"}
    built_by_users = any("__init__" in vars(kind) for kind in ours) and not getattr(value, "_is_protocol", False)
    only_returned = ("Attachment", "BatchTensors", "MemoryPool", "PlantedFault", "StateTensors")
    signature = {"parameters": parameters(value)} if built_by_users and value.__name__ not in only_returned else {}
    return signature | {
        "bases": [kind.__name__ for kind in value.__mro__[1:] if issubclass(kind, BaseException)],
        "members": {name: describe(each) if inspect.isroutine(each) else {} for name, each in members.items()},
    }


def flags(*command):
    from kvcanary import cli

    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return sorted(set(re.findall(r"^ +(--?[a-z][a-z-]*)", text.getvalue(), re.M)))


def interface():
    return {
        "modules": MODULES,
        "names": {
            f"{module.__name__}.{name}": describe(getattr(module, name))
            for module in map(importlib.import_module, MODULES)
            for name in module.__all__
        },
        "commands": {command: flags(command) for command in ("fuzz", "replay", "faults", "run")},
    }


def digest(*values):
    hashed = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Tensor):
            hashed.update(repr((value.dtype, tuple(value.shape), value.stride() if value.numel() else ())).encode())
            value = value.flatten().contiguous().view(torch.uint8).numpy().tobytes() if value.numel() else b""
        hashed.update(repr(value).encode())
    return hashed.hexdigest()[:16]


BATCH = (
    *("req_pool_indices", "prefix_lens", "extend_seq_lens", "req_to_token", "input_ids", "out_cache_loc"),
    *("prefix_digests", "positions", "expected_tokens", "parents", "page_size", "sliding_window", "ring"),
)
LATER_FIELDS = ("state_slots", "query_start_loc", "seq_lens", "kv_indptr", "read_from", "pinned_lens")


def built(document):
    """Replays a saved case, and digests what canaries are given: each step's batches and KV, and each call's slots."""
    from kvcanary import Canary, cli

    seen = set()

    def spy(name):
        original = getattr(Canary, name)

        def call(canary, *arguments, **keywords):
            values = [canary.num_slots, *arguments[:1]]
            if name in ("step", "verify"):
                values[1:] = [getattr(batch, field, None) for batch in arguments for field in BATCH]
                later = (getattr(batch, field, None) for batch in arguments for field in LATER_FIELDS)
                values += [each for each in later if isinstance(each, torch.Tensor)]
                values += [view.tensor for view in canary.kv]
            seen.add(f"{name} {digest(*values)}")
            return original(canary, *arguments, **keywords)

        return mock.patch.object(Canary, name, call)

    def on_the_reference(canary, build=Canary.__init__, **options):
        build(canary, **options | {"backend": "reference"})  # the interpreter is slow, and other tests run it

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Canary, "__init__", on_the_reference))
        for name in ("step", "verify", "free", "copy", "restore"):
            stack.enter_context(spy(name))
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "case.json")
        path.write_text(json.dumps(document))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if document["case"]["type"] in ("RangeCase", "StateCase"):  # which no property replays
            tensors = importlib.import_module("kvcanary.strategies").load_case(path).build()
            tensors.canary().verify(tensors.batch)
        else:
            assert cli.main(["replay", str(path), "--device", "cpu"]) == 0, output.getvalue()
    assert seen, "the replay gave no canary anything"
    return digest(*sorted(seen))


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    (SAMPLES / f"interface-{sys.argv[1]}.json").write_text(json.dumps(interface(), separators=(",", ":")) + "\n")
