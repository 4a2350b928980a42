"""The engines' real kernels pass through the examples, and SGLang's real fault does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from integrations.fuzz.harness import needs

EXAMPLES = Path(__file__).parents[3] / "examples/attention"
on_a_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)

# Short requests, in each variant that differs from the plainest in one thing.
PROGRAM = """
import sys, torch
from dataclasses import replace
from kvcanary.strategies import RequestCase, check_attention, check_kv_write
from kvcanary.strategies._kernels import space
from kvcanary.strategies._kernels.calling import takes
from kvcanary.strategies._fuzz.targets import load_target

kernel, device = load_target(sys.argv[1]), torch.device("cuda" if torch.cuda.is_available() else "cpu")
reads, space._MIXED_ON_A_CPU = "store" not in sys.argv[1], 0
check = check_attention if reads else check_kv_write
for turn, variant in enumerate(space.Space(kernel, reads, device, 0).variants):
    window = variant.batch.sliding_window or 0
    new = RequestCase(20, 1 if "decode" in sys.argv[1] or turn % 2 else 9)
    if takes(kernel, "parents") and not window and turn % 3 == 0:
        new = RequestCase(20, 4, parents=(-1, -1, 0, 1))
    batch = replace(variant.batch, requests=(RequestCase(window + 32, 1), new), trailing_padding=1, seed=turn)
    check(kernel, replace(variant, batch=batch), device=device)
"""


def python(*arguments):
    """In a process of its own, since the examples set vLLM up before they import it."""
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    command = [sys.executable, "-W", "error:kv-canary", *arguments]
    ran = subprocess.run(command, cwd=EXAMPLES, env=environment, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr


@pytest.mark.parametrize(
    "target",
    [
        *(pytest.param(f"vllm_kernels:{name}", marks=needs("vllm")) for name in ("attention", "store_kv")),
        *(
            pytest.param(f"sglang_kernels:{name}", marks=needs("sglang"))
            for name in ("decode", "decode_mla", "extend", "store_kv")
        ),
        pytest.param("flash_attention:attention", marks=[needs("vllm"), on_a_hopper]),
    ],
)
def test_a_real_kernel_passes(target):
    status, output = python("-c", PROGRAM, target)
    assert status == 0, output


@needs("sglang")
def test_sglangs_window_is_one_key_short():
    status, output = python("-c", PROGRAM, "sglang_kernels:decode_as_served")
    assert status == 1
    assert "must read positions 33-160 of KV head 0: skipped positions 33\n" in output


@needs("sglang")
def test_the_fault_shows_without_the_checks():
    program = (
        "import runpy; from kvcanary.kernels.cpu.foreign import faithful_interpreter\n"
        "with faithful_interpreter(): runpy.run_path('sglang_window_bug.py', run_name='__main__')"
    )
    assert "Extend gives 1, and decode gives 0." in python("-c", program)[1]
