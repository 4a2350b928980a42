"""A campaign's workers compile each kernel once between them."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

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
