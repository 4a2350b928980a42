"""A campaign's workers compile each kernel once between them, and little waits for the slowest kernel."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from unittest.mock import MagicMock

import pytest

pytest.importorskip("triton", reason="Triton is not available on this platform")


def test_a_worker_takes_what_another_has_not_begun_and_waits_for_the_rest(monkeypatch, tmp_path):
    from kvcanary.kernels import launch
    from kvcanary.kernels.compiling import compile_together

    has_begun, may_end, loaded = Event(), Event(), []

    def load(variants, worker):
        if variants == ["slow"]:
            has_begun.set()
            may_end.wait(60)
        loaded.append((worker, *variants))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "not yet made"))
    monkeypatch.setattr(launch, "load", load)
    one_thread_each = 1024
    with ThreadPoolExecutor() as threads:
        threads.submit(compile_together, ["slow", "b", "c"], one_thread_each, "first")
        assert has_begun.wait(60)
        other = threads.submit(compile_together, ["slow", "b", "c"], one_thread_each, "second")
        was_waiting, meanwhile = bool(wait([other], timeout=1).not_done), list(loaded)
        may_end.set()
        other.result()
    assert (was_waiting, meanwhile) == (True, [("second", "b"), ("second", "c")])


def test_threads_that_compile_together_hash_triton_once(monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from kvcanary.kernels import launch
    from kvcanary.kernels.catalogue import all_variants

    if not launch.TESTED:
        pytest.skip("kvcanary uses none of this Triton's internals")
    key = triton.runtime.cache.triton_key
    key.cache_clear()
    monkeypatch.setattr(launch, "_KernelSource", MagicMock())
    monkeypatch.setattr(triton, "compile", lambda *arguments: key())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda variant: variant.compile(GPUTarget("cuda", 90, 32)), all_variants()[:4]))
    assert key.cache_info().misses == 1


def test_launchers_are_made_while_a_slow_kernel_still_compiles(monkeypatch):
    from kvcanary.kernels import launch

    has_a_launcher, slow, quick = Event(), MagicMock(), MagicMock()
    slow.compile = lambda target: "slow" if has_a_launcher.wait(10) else "gave up waiting"
    quick.compile = lambda target: "quick"

    def launcher(compiled, constants, device):
        has_a_launcher.set()
        return compiled

    stand_ins = {
        "INTERPRETED": False,
        "_loaded": {},
        "_launcher": launcher,
        "torch": MagicMock(),
        "triton": MagicMock(),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(launch, name, stand_in)
    assert launch.load([slow, quick], None) == ["slow", "quick"]
