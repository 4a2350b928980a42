"""Triton kernels that were written for a GPU are judged rightly without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvcanary.strategies import BatchCase, RequestCase, check_against_reference, check_attention

pytest.importorskip("triton", reason="Triton is not available on this platform")

from planted.triton_attention import add, by_other_names, decode_with, narrow_arithmetic

from kvcanary.kernels.cpu.foreign import faithful_interpreter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASE = BatchCase((RequestCase(64, 1), RequestCase(5, 1)), page_size=16)
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU, the interpreter is off")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
def test_a_right_kernel_passes(kv_dtype):
    check_attention(decode_with(), CASE, dtype=torch.bfloat16, kv_dtype=kv_dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("bug", "kv_dtype", "said"),
    [
        ("last tile", None, r"\[values\] request 0, .* skipped positions 64$"),
        ("32-bit offset", None, r"\[far\]"),
        ("tail", torch.float8_e4m3fn, r"\[poison\]"),
    ],
)
def test_a_planted_bug_is_found(bug, kv_dtype, said):
    with pytest.raises(AssertionError, match=said):
        check_attention(decode_with(bug), CASE, dtype=torch.bfloat16, kv_dtype=kv_dtype, device=DEVICE)


@interpreted
def test_narrow_floats_are_computed_as_torch_does():
    x, y = torch.randn(2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.zeros(6, 16)
    with faithful_interpreter():
        narrow_arithmetic[1,](out, x, y)
    saturated = (x.float() * 1000).clamp(-448, 448).to(torch.float8_e4m3fn)
    wanted = [x * y, -x + 0.5, torch.minimum(x, y), saturated, (x[0] + x[1]).expand(16), torch.arange(16)]
    assert out.tolist() == [each.float().tolist() for each in wanted]


@interpreted
def test_aliases_libdevice_and_autotuning_run():
    x, out, names = torch.linspace(-2, 2, 16), torch.zeros(4, 16), dict(by_other_names.base_fn.__globals__)
    with faithful_interpreter():
        by_other_names[1,](out, x)
    torch.testing.assert_close(out, torch.stack([x.exp2(), x.tanh(), x.exp(), x.square()]))
    assert by_other_names.base_fn.__globals__.items() >= names.items()


def test_a_bf16_kernel_agrees_with_its_reference():
    x, y = torch.randn(2, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)

    def reference(out, x, y):
        torch.add(x, y, out=out)

    check_against_reference(lambda *tensors: add[1,](*tensors, 16) and None, reference, torch.zeros_like(x), x, y)


def test_what_a_compiler_would_refuse_is_the_kernels_fault():
    with pytest.raises(Exception, match="power of 2") as caught:
        check_attention(decode_with(), CASE, head_dim=80, device=DEVICE)
    assert not isinstance(caught.value, ValueError)


@interpreted
def test_the_interpreter_is_left_as_it_was():
    from triton.runtime import interpreter

    owners = (interpreter, interpreter.InterpreterBuilder, interpreter.InterpretedFunction, interpreter.ReduceOps)
    before = [dict(vars(each)) for each in owners]
    with pytest.raises(KeyError), faithful_interpreter():
        raise KeyError
    assert [dict(vars(each)) for each in owners] == before


@interpreted
def test_what_the_interpreter_lacks_is_not_the_kernels_fault():
    with pytest.raises(ValueError, match=r"interpreter cannot run this kernel, so try it on a GPU: .*inline_asm"):
        check_attention(decode_with("inline assembly"), CASE)


@pytest.mark.slow
@interpreted
def test_nor_is_an_interpreter_that_is_off():
    program = (
        "from planted.triton_attention import decode_with; from kvcanary.strategies import *;"
        "check_attention(decode_with(), BatchCase((RequestCase(),)))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", program]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert "kv-canary: Triton asks for a GPU; set TRITON_INTERPRET=1" in ran.stderr
