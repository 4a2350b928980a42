"""SGLang's launcher for Ray, with a stand-in for Ray itself, whose servers would listen on every address."""

import os
import subprocess
import sys

import pytest

_PROGRAM = """
import os, sys
from unittest import mock

def remote(cls):
    return type("ActorClass", (), {"__ray_actor_class__": cls})

ray = mock.MagicMock(remote=remote)
sys.modules |= {name: ray for name in ("ray", "ray.util", "ray.util.placement_group", "ray.util.scheduling_strategies")}

from sglang.srt import plugins
from sglang.srt.entrypoints import engine

engine._set_envs_and_config = lambda server_args: None
plugins.load_plugins()
from sglang.srt.ray import engine as launcher, scheduler_actor  # after the plugins, as SGLang's server does

engine._set_envs_and_config(None)

# An actor starts with the cluster's environment, and with no plugin loaded.
del os.environ["KVCANARY"], os.environ["KVCANARY_OPTIONS"]
plugins._plugins_loaded = False
plugins.load_plugins_by_group = lambda *args, **kwargs: print("plugins see", os.environ["KVCANARY_OPTIONS"]) or {}
scheduler_actor.SchedulerActor.__ray_actor_class__.__init__ = lambda self, tp_rank: print("rank", tp_rank, "starts")
launcher.SchedulerActor.__ray_actor_class__(tp_rank=3)
"""


@pytest.mark.slow
def test_an_actor_gets_the_switch_and_loads_the_plugins_before_it_starts():
    variables = os.environ | {"KVCANARY": "raise", "KVCANARY_OPTIONS": "sweep_bytes=7"}
    command = [sys.executable, "-c", _PROGRAM]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False, timeout=240)
    assert result.stdout.splitlines()[-2:] == ["plugins see sweep_bytes=7", "rank 3 starts"], result.stderr
