"""What needs no engine."""

import os
import subprocess
import sys

import torch
from hypothesis import given
from hypothesis import strategies as st

from kvcanary.integrations.sglang.trees import parents_of


def trees(nodes):
    return st.tuples(st.just(-1), *(st.integers(0, node - 1) for node in range(1, nodes)))


@given(st.integers(1, 12).flatmap(lambda nodes: st.lists(trees(nodes), min_size=1, max_size=3)))
def test_parents_are_recovered_from_children_and_siblings(forest):
    first_child, next_sibling = torch.full((2, len(forest), len(forest[0])), -1)
    for request, parents in enumerate(forest):
        for node in reversed(range(1, len(parents))):
            next_sibling[request, node] = first_child[request, parents[node]]
            first_child[request, parents[node]] = node
    assert parents_of(first_child, next_sibling).tolist() == [parent for tree in forest for parent in tree]


def test_an_sglang_that_cannot_be_hooked_does_not_start(tmp_path):
    """SGLang catches every Exception that a plugin raises."""
    (tmp_path / "sglang.py").touch()
    program = "from kvcanary.integrations import plugins\ntry: plugins.sglang()\nexcept Exception: pass"
    for mode, status in (("log", 0), ("raise", 1)):
        variables = os.environ | {"KVCANARY": mode}
        command = [sys.executable, "-c", program]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        assert (result.returncode, "NOT GUARDED" in result.stderr) == (status, True), result.stderr
