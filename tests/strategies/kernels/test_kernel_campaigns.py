"""`kvcanary fuzz` on a user's kernel: findings replay, and a refusal is neither an alarm nor a pass."""

import sys

import pytest
import torch
from planted.torch_attention import attention_with

from kvcanary import cli, strategies
from kvcanary.strategies import BatchCase, KernelCase, RequestCase, check_attention, load_case, save_case
from kvcanary.strategies._kernels import far

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests use fork, and the probe far")

KERNELS = """
import os, torch
from functools import partial
from planted.torch_attention import attention_with, copy_with, store_with
from planted.state_kernels import convolution_with
from kvcanary.strategies import supports

right, right_store, wrong_store = attention_with(), store_with(), store_with("32-bit offset")
right_copy, wrong_copy = copy_with(), copy_with("whole words only")
right_state, wrong_state = convolution_with(), convolution_with("has_state ignored")
leaking = attention_with("last page's tail multiplied by 0")
wrong = attention_with("last tile skipped when it holds one key")
declared = supports(dtypes=[torch.bfloat16], shapes=[(6, 3, 32)], page_sizes=[8], max_extend_len=1)(partial(wrong))

def ignores_window(*arguments):
    return right(*arguments[:-1], None)

@supports(windows=False)
def has_no_window(*arguments):
    return ignores_window(*arguments)

def refuses_windows(*arguments):
    if arguments[-1] is not None:
        raise NotImplementedError("no windows here")
    return right(*arguments)

def asserts_on_windows(*arguments):
    assert arguments[-1] is None, "no windows here"
    return right(*arguments)

def takes_pages_of_one(k, v, k_cache, v_cache, slots):
    k_cache.view(len(k_cache), *k.shape[1:]) if k_cache.shape[1] > 1 else None
    right_store(k, v, k_cache, v_cache, slots)

declares_pages_of_one = supports(page_sizes=[1])(partial(takes_pages_of_one))
bad_shape = supports(shapes=[(3, 2, 64)])(partial(right))

def stores_padding(k, v, k_cache, v_cache, slots):
    right_store(k, v, k_cache, v_cache, slots.clamp(min=0))

def also_wrong_in_bf16(k, v, k_cache, v_cache, slots):
    stores_padding(k, -v if v.dtype == torch.bfloat16 else v, k_cache, v_cache, slots)

def three_bugs(*arguments, sinks=None, soft_cap=None):
    return leaking(*arguments)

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
def fuzz(command, tmp_path):
    def run(name, option="--attention", workers=0, cases=4):
        status, output = command("fuzz", option, f"my_kernels:{name}", "-n", workers, "--seed", 0, "--cases", cases)
        return status, output, sorted(tmp_path.glob("kvcanary-findings/*.json"))

    return run


@pytest.mark.parametrize(
    ("option", "name", "mended"),
    [
        ("--attention", "wrong", "right"),
        ("--kv-write", "wrong_store", "right_store"),
        ("--kv-copy", "wrong_copy", "right_copy"),
        ("--state", "wrong_state", "right_state"),
    ],
)
def test_a_finding_is_shrunk_saved_and_replayed(fuzz, command, option, name, mended):
    assert fuzz(mended, option)[0] == 0
    status, output, [path] = fuzz(name, option)
    assert status == 1
    case = load_case(path)
    assert (case.count if option == "--kv-copy" else len(case.batch.requests), len(case.probes), case.strides) == (
        1,
        1,
        (),
    )
    assert f"kvcanary replay kvcanary-findings/{path.name} {option} my_kernels:{name}" in output
    assert command("replay", path, option, f"my_kernels:{name}")[0] == 1
    assert command("replay", path, option, f"my_kernels:{mended}")[0] == 0
    assert f"name the code to run it on with {option}" in command("replay", path)[1]


def test_a_folder_with_findings_of_two_kinds_replays_each_on_its_own_target(fuzz, command):
    assert fuzz("wrong_store", "--kv-write")[0] == fuzz("wrong_copy", "--kv-copy")[0] == 1
    replay = ["replay", "kvcanary-findings", "--kv-write", "my_kernels:right_store"]
    assert "name the code to run it on with --kv-copy" in command(*replay)[1]
    assert "Of 2 files, 1 failed, 1 passed." in command(*replay, "--kv-copy", "my_kernels:wrong_copy")[1]
    assert command(*replay, "--kv-copy", "my_kernels:right_copy")[0] == 0


def test_each_bug_is_a_finding_with_only_the_settings_that_it_needs(fuzz):
    cases = map(load_case, fuzz("three_bugs", cases=8)[2])
    assert {(*case.probes, *case.extras, case.head_dim, case.dtype, case.batch.sliding_window) for case in cases} == {
        ("poison", 64, "float16", None),
        ("reference", "sinks", 64, "float16", None),
        ("reference", "soft_cap", 64, "float16", None),
    }


def test_a_replay_whose_probe_cannot_run_is_no_pass(command, monkeypatch):
    def no_room(size):
        raise far.NoFarPages("no addresses")

    monkeypatch.setattr(far, "_lazy_memory", no_room)
    save_case(KernelCase(BatchCase((RequestCase(),))), "case.json")
    status, output = command("replay", "case.json", "--kv-write", "my_kernels:wrong_store")
    assert status == 2
    assert "probe 'far' cannot run here (no addresses)" in output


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
    status, output, _ = fuzz("refuses_windows", cases=3)
    assert status == 0
    assert "sliding window" in output
    assert "cases that the kernel refused (NotImplementedError: no windows here)" in output


@pytest.mark.parametrize(
    ("name", "option", "expected", "said"),
    [
        ("asserts_on_windows", "--attention", 1, "The case has a window of 128. If the kernel is not for that"),
        ("takes_pages_of_one", "--kv-write", 1, "is invalid for input of size"),
        ("declares_pages_of_one", "--kv-write", 0, "no finding"),
        ("bad_shape", "--attention", 2, "heads must be a multiple of kv_heads"),
    ],
)
def test_a_setting_that_raises_is_a_finding_unless_it_is_ruled_out(fuzz, name, option, expected, said):
    status, output, _ = fuzz(name, option)
    assert (status, said in output) == (expected, True), output


@pytest.mark.parametrize(
    ("name", "option"), [("stores_padding", "--kv-write"), ("wrong_copy", "--kv-copy"), ("wrong_state", "--state")]
)
def test_a_printed_finding_can_be_pasted_into_a_test(fuzz, name, option):
    _, output, paths = fuzz(name, option)
    lines = output.splitlines()
    printed = [lines[number + 1] for number, line in enumerate(lines) if line.startswith("FAILED")]
    public = {name: getattr(strategies, name) for name in strategies.__all__}
    assert {eval(each, public) for each in printed} == set(map(load_case, paths)) != set()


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


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a worker is not forked once CUDA has started")
def test_a_crash_is_a_finding(fuzz):
    status, output, [path] = fuzz("crashes", workers=1, cases=16)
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


def test_a_known_finding_hides_no_failure_of_its_probe_that_needs_other_settings(command):
    def fuzz(name, *options):
        return command("fuzz", "--kv-write", f"my_kernels:{name}", "-n", 0, "--seed", 1, *options)

    assert fuzz("stores_padding", "--cases", 30, "--output", "known")[0] == 1
    assert fuzz("stores_padding", "--cases", 150, "--known", "known")[0] == 0
    status, output = fuzz("also_wrong_in_bf16", "--cases", 150, "--known", "known")
    assert (status, "The case has bfloat16" in output) == (1, True)
