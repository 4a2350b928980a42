"""A release that lacks a name loses the checks that need it, and no others."""

import ast
import dataclasses
import functools
import json
import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run_engine_command
from integrations.vllm.rig import read_events, small_engine
from tiny_models import tiny_model

import kvcanary
from kvcanary.integrations.vllm import needs

# Each private name, with the checks that must be announced as off without it. Only a layer of fp8 KV has scales.
LOSSES = {
    "_connector_finished": {needs.RECEIPTS},
    "_connectors": {needs.RECEIPTS},
    "_free_request": {needs.RERUNS, needs.RECEIPTS, needs.ABORTS},
    "_get_new_block_ids_to_zero": {needs.RERUNS},
    "_k_scale": set(),
    "_load_adapter": {needs.ADAPTERS},
    "_preempt_request": {needs.RECEIPTS, needs.ABORTS},
    "_range_load": {needs.RECEIPTS},
    "_requests_to_connector": {needs.RECEIPTS},
    "_update_waiting_for_remote_kv": {needs.CONNECTORS},
    "_v_scale": set(),
}
PRIVATE = list(LOSSES)
one_by_one = pytest.mark.skipif(
    not os.environ.get("KVCANARY_SLOW_TESTS"), reason="each starts an engine; KVCANARY_SLOW_TESTS=1 runs them"
)
FOLDER = Path(needs.__file__).parent

PROGRAM = """
import json, sys
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], skip_tokenizer_init=True, **json.loads(sys.argv[2]))
llm.generate([{"prompt_token_ids": [9] * 20}], SamplingParams(max_tokens=4, detokenize=False, ignore_eos=True))
"""


def defined_in(paths):
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
        if isinstance(node, ast.ClassDef):
            for line in node.body:
                targets = line.targets if isinstance(line, ast.Assign) else [getattr(line, "target", None)]
                yield from (target.id for target in targets if isinstance(target, ast.Name))


def test_every_attribute_that_is_taken_from_vllm_is_probed():
    """A name that kvcanary or a library also has gets past this."""
    ours = set(defined_in([*FOLDER.glob("*.py"), *Path(kvcanary.__file__).with_name("serving").rglob("*.py")]))
    libraries = [torch, torch.Tensor, torch.nn.Module, torch.version, torch.distributed, torch.distributed.ReduceOp]
    libraries += [np, np.ndarray, dataclasses, functools, os, re, sys, dict, list, set, str, type]
    others = {name for each in libraries for name in dir(each)}
    listed = set(re.findall(r"\w+", (FOLDER / "needs.py").read_text()))
    tree = ast.parse((FOLDER / "release.py").read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    # These two belong to a class that a function makes, which no probe can see.
    assert sorted(used - ours - others - listed) == ["causal_backend_cls", "general_backend_cls"]
    assert sorted(name for name in listed - ours if re.fullmatch(r"_[a-z]\w+", name)) == PRIVATE


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [PRIVATE, *(pytest.param([name], marks=one_by_one) for name in PRIVATE if LOSSES[name])], ids="-".join
)
def test_a_release_that_renames_private_names_is_still_guarded(tmp_path, names):
    private = re.compile(rf"\b({'|'.join(names)})\b".encode())

    def link_or_rename(source, target):
        if source.endswith(".py") and private.search(text := Path(source).read_bytes()):
            Path(target).write_bytes(private.sub(rb"\1_renamed", text))
        else:
            os.symlink(source, target)

    shutil.copytree(Path(find_spec("vllm").origin).parent, tmp_path / "vllm", copy_function=link_or_rename)
    switch = ["--events", tmp_path / "events", "--option", "plant_at_step=2"]
    program = [sys.executable, "-c", PROGRAM, tiny_model("llama"), json.dumps(small_engine())]
    done = run_engine_command(
        [sys.executable, "-m", "kvcanary", "run", *switch, "--", *program],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"},
    )
    assert (done.returncode, "KV_CHANGED" in done.stderr.splitlines()[-1]) == (1, True), done.stderr[-3000:]
    (attached,) = (each for each in read_events(tmp_path / "events") if each["event"] == "attached")
    lost = {gap.partition(", since")[0] for gap in attached["not_covered"] if ", since" in gap}
    assert lost == {check for name in names for check in LOSSES[name]}
