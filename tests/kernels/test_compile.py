"""The compiler rejects code that the interpreter accepts, and needs no GPU to say so."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="Triton is not available on this platform")

SCRIPT = r"""
import re
import sys
from triton.backends.compiler import GPUTarget
from kvcanary.kernels.plan import plan_offsets_kernel
from kvcanary.kernels.catalogue import variants
from kvcanary.kernels.run_sums import run_sums_kernel
from kvcanary.kernels.tuning import Tuning
from kvcanary.kernels.window_list import window_list_kernel

name, width = sys.argv[1], int(sys.argv[2])
target = GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm_") else GPUTarget("hip", name, 64)
others = {"plan": plan_offsets_kernel.variant(BLOCK=128), "window": window_list_kernel.variant(TILE=1024)}
others["runs"] = run_sums_kernel.variant(RUN=16, TILE=32)
for label, variant in (variants(Tuning(), width) | others).items():
    compiled = variant.compile(target)
    assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]
    if target.backend == "cuda" and label in ("verify", "fingerprint"):
        assert any(f"ld.global.{wide}" in compiled.asm["ptx"] for wide in ("v2.b64", "v4.b32")), label
        assert ("griddepcontrol.wait" in compiled.asm["ptx"]) == (target.arch >= 90), label
    # The time of Triton's coalescing pass grows faster than the square of a function's size.
    for function in compiled.asm["ttir"].split("tt.func")[1:]:
        accesses = len(re.findall(r"tt\.(?:load|store|atomic_rmw) .*tensor<", function))
        assert accesses <= 160, f"{label} has {accesses} accesses to tensors in one function"
    # A function that was kept apart for that pass must be inlined after it, or its call would cost registers.
    assert not re.search(r"^define internal", compiled.asm["llir"], re.MULTILINE), label
    print(label)
"""


def compiling(script, *arguments):
    """The output of a script that runs as on a GPU, without Triton's interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kv_width"), [("sm_90", 512), ("sm_80", 32), ("sm_100", 128), ("gfx942", 256)])
def test_every_kernel_compiles(target, kv_width):
    assert {"verify", "write", "fingerprint", "plan"} <= set(compiling(SCRIPT, target, kv_width).split())


@pytest.mark.slow
def test_a_process_that_compiles_imports_no_interpreter():
    script = """
import sys
from kvcanary.kernels import run_sums, token_table, triton_backend, window_list
print([name for name in sys.modules if name.startswith(("kvcanary.kernels.cpu", "triton.runtime.interpreter"))])
"""
    assert compiling(script).strip() == "[]"
