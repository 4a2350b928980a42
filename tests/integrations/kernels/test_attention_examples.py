"""The engines' real kernels pass through the examples, and SGLang's real fault does not."""

import os
import re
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

pytestmark = pytest.mark.slow

# The first of a campaign's planned cases, which are short, and between them have most settings.
PROGRAM = """
import sys, torch
from importlib import import_module
from itertools import islice
from random import Random
from kvcanary.strategies._fuzz.targets import load_target

kind, target, count = sys.argv[1:]
names = vars(import_module(f"kvcanary.strategies._kernels.{kind}.space")).values()
[space_type] = [each for each in names if isinstance(each, type) and "KIND" in vars(each)]
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
space = space_type(load_target(target), device, 0)
for case in islice(space.planned(Random(0)), int(count)):
    results = space.PROBES(space.kernel, case, device).run()
    if results.error:
        raise results.error
    assert not results.not_run, results.not_run
    for failure in results.failures:
        print(f"{failure}{failure.diagnosis()}")
"""


def python(*arguments):
    """In a process of its own, since the examples set vLLM up before they import it."""
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    command = [sys.executable, "-W", "error:kv-canary", *arguments]
    ran = subprocess.run(command, cwd=EXAMPLES, env=environment, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr


on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("kind", "target", "count"),
    [
        *(
            pytest.param(*row, marks=needs(row[1].partition("_")[0]))
            for row in [
                ("attention", "vllm_kernels:attention", 4),
                ("kv_write", "vllm_kernels:store_kv", 9),
                ("kv_copy", "vllm_kernels:copy_pages", 5),
                ("state", "vllm_states:convolution", 6),
                ("state", "vllm_states:gated_delta", 2),
                ("attention", "sglang_kernels:decode", 4),
                ("attention", "sglang_kernels:decode_mla", 1),
                ("attention", "sglang_kernels:extend", 4),
                ("kv_write", "sglang_kernels:store_kv", 9),
                ("kv_copy", "sglang_kernels:copy_pages", 3),
                ("state", "sglang_states:convolution", 5),
                ("state", "sglang_states:gated_delta", 2),
                ("state", "sglang_states:gated_delta_in_chunks", 2),
            ]
        ),
        pytest.param("kv_write", "vllm_kernels:store_kv_in_cuda", 9, marks=[needs("vllm"), on_a_gpu]),
        pytest.param("attention", "flash_attention:attention", 4, marks=[needs("vllm"), on_a_hopper]),
    ],
)
def test_a_real_kernel_passes(kind, target, count):
    status, output = python("-c", PROGRAM, kind, target, str(count))
    assert status == 0, output
    assert "kv-canary: [" not in output


@needs("vllm")
def test_vllms_sparse_mla_overflows_and_is_otherwise_right():
    output = python("-c", PROGRAM, "attention", "vllm_kernels:sparse_mla", "1")[1]
    assert re.findall(r"kv-canary: \[(\w+)\]", output) == ["far"], output


@needs("sglang")
def test_sglangs_window_is_one_key_short():
    output = python("-c", PROGRAM, "attention", "sglang_kernels:decode_as_served", "2")[1]
    assert "must read positions 95-222 of KV head 0: skipped positions 95\n" in output


@pytest.mark.parametrize(
    ("script", "said"),
    [
        pytest.param("sglang_window_bug.py", "Extend gives 1, and decode gives 0.", marks=needs("sglang")),
        pytest.param("vllm_conv_padding.py", "changed 48 elements before the states", marks=needs("vllm")),
        pytest.param("vllm_sparse_overflow.py", "gives 1, and the far one gives 0.", marks=needs("vllm")),
    ],
)
def test_a_fault_shows_without_the_checks(script, said):
    program = (
        "import runpy; from kvcanary.kernels.cpu.foreign import faithful_interpreter\n"
        f"with faithful_interpreter(): runpy.run_path({script!r}, run_name='__main__')"
    )
    assert said in python("-c", program)[1]
