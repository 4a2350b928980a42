"""A campaign's workers compile each kernel once between them, and little waits for the slowest kernel."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from unittest.mock import MagicMock

import pytest

pytest.importorskip("triton", reason="Triton is not available on this platform")


def test_a_process_waits_for_the_shares_that_others_are_compiling(monkeypatch, tmp_path):
    from kvcanary.kernels import launch
    from kvcanary.kernels.compiling import compile_a_share

    has_begun, may_end, loaded = Event(), Event(), []

    def load(share, device):
        if "slow" in share:
            has_begun.set()
            may_end.wait(60)
        loaded.append(share)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "not yet made"))
    monkeypatch.setattr(launch, "load", load)
    with ThreadPoolExecutor() as threads:
        threads.submit(compile_a_share, ["slow", "b", "c"], 0, 2, None)
        assert has_begun.wait(60)
        other = threads.submit(compile_a_share, ["slow", "b", "c"], 1, 2, None)
        was_waiting = bool(wait([other], timeout=0.3).not_done)
        may_end.set()
        other.result()
    assert (was_waiting, sorted(loaded)) == (True, [["b"], ["slow", "c"]])


@pytest.mark.parametrize("count", [4, 8, 16])
def test_each_kernels_variants_are_dealt_evenly(count):
    from kvcanary.kernels.catalogue import all_variants

    kernels = [variant.kernel for variant in all_variants()]
    for kernel in kernels:
        dealt = [kernels[index::count].count(kernel) for index in range(count)]
        assert max(dealt) - min(dealt) <= 1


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
