"""`kvcanary fuzz --attention` and `--kv-write`: findings replay, and a refusal is neither an alarm nor a pass."""

import sys
from random import Random

import pytest
import torch
from planted.torch_attention import attention_with

from kvcanary import cli
from kvcanary.strategies import BatchCase, RequestCase, check_attention, load_case, save_case, supports
from kvcanary.strategies._fuzz import search
from kvcanary.strategies._kernels.case import KernelCase
from kvcanary.strategies._kernels.space import Space, reached_by

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests use fork, and the probe far")

KERNELS = """
import os, torch
from functools import partial
from planted.torch_attention import attention_with, store_with
from kvcanary.strategies import supports

right, right_store, wrong_store = attention_with(), store_with(), store_with("32-bit offset")
wrong = attention_with("last tile skipped when it holds one key")
declared = supports(dtypes=[torch.bfloat16], shapes=[(6, 3, 32)], page_sizes=[8], max_extend_len=1)(partial(wrong))

def ignores_window(*arguments):
    return right(*arguments[:-1], None)

@supports(windows=False)
def has_no_window(*arguments):
    return ignores_window(*arguments)

def refuses_windows(*arguments):
    assert arguments[-1] is None, "no windows here"
    return right(*arguments)

refuses_its_own_window = supports(windows=[7])(partial(refuses_windows))
refuses_what_it_never_declared = supports(page_sizes=[16])(partial(refuses_windows))

def slips_on_windows(*arguments):
    return right(*arguments) if arguments[-1] is None else undefined

@supports(page_sizes=[16])
def needs_another_machine(*arguments):
    raise RuntimeError("no such device")

def refuses_all(*arguments):
    raise NotImplementedError("not yet")

def raises_when_long(*arguments):
    if arguments[5].max() > 100:
        raise RuntimeError("a bug")
    return right(*arguments)

def crashes(*arguments):
    return os._exit(3) if arguments[5].max() > 500 else right(*arguments)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_kernels", raising=False)

    def run(*arguments):
        status = cli.main([*map(str, arguments), "--device", "cpu"])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def fuzz(command, tmp_path, monkeypatch):
    """Runs the first planned cases and no others, so that nothing depends on the machine's speed."""
    planned = Space.planned
    monkeypatch.setattr(Space, "planned", lambda *arguments: list(planned(*arguments))[:4])
    monkeypatch.setattr(search.Search, "_draw_with_hypothesis", lambda *arguments, **keywords: None)

    def run(name, option="--attention", workers=0):
        status, output = command("fuzz", option, f"my_kernels:{name}", "-n", workers, "--seed", 0, "--seconds", 600)
        return status, output, sorted(tmp_path.glob("kvcanary-findings/*.json"))

    return run


@pytest.mark.parametrize(("option", "name"), [("--attention", "right"), ("--kv-write", "right_store")])
def test_a_right_kernel_is_clean(command, option, name):
    status, output = command("fuzz", option, f"my_kernels:{name}", "-n", 0, "--seconds", 1.5)
    assert status == 0, output
    assert "fp8 cache" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("option", "name", "mended"),
    [("--attention", "wrong", "right"), ("--kv-write", "wrong_store", "right_store")],
)
def test_a_finding_is_shrunk_saved_and_replayed(fuzz, command, option, name, mended):
    status, output, [path] = fuzz(name, option)
    assert status == 1
    assert len(load_case(path).batch.requests) == 1
    assert f"kvcanary replay kvcanary-findings/{path.name} {option} my_kernels:{name}" in output
    assert command("replay", path, option, f"my_kernels:{name}")[0] == 1
    assert command("replay", path, option, f"my_kernels:{mended}")[0] == 0
    assert f"name the code to run it on with {option}" in command("replay", path)[1]


def test_shrinking_keeps_to_what_was_declared_and_the_file_holds_it(fuzz):
    case = load_case(fuzz("declared")[2][0])
    assert (case.dtype, case.heads, case.head_dim, case.batch.page_size) == ("bfloat16", 6, 32, 8)
    with pytest.raises(AssertionError, match="skipped positions"):
        check_attention(attention_with("last tile skipped when it holds one key"), case)


def test_ignoring_the_window_is_a_finding_unless_it_is_declared(fuzz):
    status, output, _ = fuzz("has_no_window")
    assert status == 0
    assert "sliding window" in output.splitlines()[-1]
    status, output, _ = fuzz("ignores_window")
    assert status == 1
    assert "the kernel ignores `window`: if it is meant to, give it no windows (windows=False)" in output


def test_refused_cases_are_listed_and_not_counted(fuzz):
    status, output, _ = fuzz("refuses_windows")
    assert status == 0
    assert "Clean: 2 cases" in output
    assert "sliding window" in (last := output.splitlines()[-1])
    assert last.endswith("cases that the kernel refused (AssertionError: no windows here).")


@pytest.mark.parametrize(
    ("name", "expected", "said"),
    [
        ("refuses_its_own_window", 1, "no windows here"),
        ("slips_on_windows", 1, "NameError at my_kernels.py"),
        ("refuses_what_it_never_declared", 0, "cases that the kernel refused"),
        ("needs_another_machine", 2, "no such device"),
    ],
)
def test_a_slip_or_an_error_on_what_was_declared_is_no_refusal(fuzz, name, expected, said):
    status, output, _ = fuzz(name)
    assert (status, said in output) == (expected, True), output


def test_a_kernel_that_refuses_everything_has_no_verdict(fuzz, command):
    status, output, _ = fuzz("refuses_all")
    assert status == 2
    assert "no case was run: there were only cases that the kernel refused (NotImplementedError: not yet)" in output
    save_case(KernelCase(BatchCase((RequestCase(),))), "case.json")
    assert command("replay", "case.json", "--attention", "my_kernels:refuses_all")[0] == 2


def test_an_error_that_depends_on_the_lengths_is_a_finding(fuzz):
    status, output, [path] = fuzz("raises_when_long")
    assert status == 1
    assert "RuntimeError at my_kernels.py" in output
    assert load_case(path).batch.requests == (RequestCase(100, 1),)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a worker is not forked once CUDA has started")
def test_a_crash_is_a_finding(fuzz):
    status, output, [path] = fuzz("crashes", workers=1)
    assert status == 1
    assert "the worker exited with status 3" in output
    assert load_case(path).batch.requests == (RequestCase(500, 1),)


@pytest.mark.parametrize(
    ("target", "said"), [("my_kernels", "module:name"), ("my_kernels:no", "AttributeError"), ("os:sep", "a function")]
)
def test_a_bad_target_is_bad_use(command, target, said):
    status, output = command("fuzz", "--attention", target, "-n", 0)
    assert status == 2
    assert said in output


def test_the_plan_reaches_all_that_a_kernel_takes_with_few_variants():
    kernel = supports(dtypes=[torch.float16, (torch.bfloat16, torch.float8_e4m3fn)])(attention_with())
    space = Space(kernel, True, torch.device("cuda"), seed=0)
    planned = list(space.planned(Random(0), None))
    assert len(space.variants) <= 16
    assert all(map(space.holds, planned))
    missed = set(space.goals()) - {name for case in planned for name in reached_by(case)}
    assert {name for name in missed if "probe" not in name} == {"prefill", "draft tree", "MLA"}
