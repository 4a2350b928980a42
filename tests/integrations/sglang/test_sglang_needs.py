"""The table of what each check needs of SGLang."""

import ast
import inspect
import re
from http import HTTPStatus
from pathlib import Path

import numpy as np
import pytest
import torch

from kvcanary.integrations.sglang import needs
from kvcanary.serving.patches import ReportingPatches
from kvcanary.serving.probing import missing_names

_LIBRARIES = (dict, list, str, type, inspect, inspect.Signature, HTTPStatus, np, torch, torch.Tensor, torch.nn.Module)
_LIBRARIES += (torch.cuda, torch.cuda.Stream, torch.cuda.Event, torch.distributed, torch.distributed.ReduceOp)
_LIBRARIES += (ReportingPatches,)
_NOT_IN_THE_SOURCE = {
    *("deterministic", "features", "mamba"),  # groups of settings, which SGLang builds as it runs
    *("conv", "temporal", "intermediate_conv_window", "intermediate_ssm"),  # of a class within a class
    "row_shape",  # of kvcanary's own views
    *("Socket", "poll", "remote", "__ray_actor_class__"),  # ZeroMQ's and Ray's
}


@pytest.mark.slow
def test_a_tested_release_lacks_nothing():
    assert missing_names(needs.RELEASE.needs) == {}


def test_each_name_that_is_taken_from_sglang_is_in_the_table():
    sources = [Path(needs.__file__).with_name(name).read_text() for name in ("release.py", "release_transfers.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    taken = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and "sglang." in (node.module or "")]
    taken |= {alias.name for node in imports for alias in node.names}
    sites = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "HookSite"]
    taken |= {site.args[1].value for site in sites if isinstance(site.args[1], ast.Constant)}

    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and node.id.isupper()}  # members of its enums
    listed = {word for names in needs.RELEASE.needs.values() for name in names for word in re.findall(r"\w+", name)}
    of_libraries = {name for owner in _LIBRARIES for name in dir(owner)}
    assert taken - own - listed - of_libraries == _NOT_IN_THE_SOURCE
