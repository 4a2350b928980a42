"""The pytest plugin, as a downstream project meets it."""

import os

import pytest

from kvcanary import environment
from kvcanary.strategies import BatchCase, RequestCase, load_case

GIB = 1 << 30


@pytest.fixture
def project(pytester, monkeypatch):
    for name in ("TRITON_INTERPRET", "OMP_NUM_THREADS", "PYTEST_XDIST_AUTO_NUM_WORKERS"):
        monkeypatch.delenv(name, raising=False)
    return pytester


def test_it_changes_nothing_where_it_is_not_used(project):
    project.makepyfile("""
        import os, sys

        def test_untouched(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("kvcanary")
            assert not {"torch", "triton", "kvcanary.strategies"} & set(sys.modules)
            assert not {"TRITON_INTERPRET", "OMP_NUM_THREADS"} & set(os.environ)
            assert not any(marker.startswith("gpu") for marker in pytestconfig.getini("markers"))
            from hypothesis import settings
            assert settings.default.max_examples == 100
    """)
    project.runpytest_subprocess("-n", "1").assert_outcomes(passed=1)


def test_fixtures_marker_and_profile(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.makepyfile("""
        import pytest, torch
        from hypothesis import settings
        from kvcanary import Batch, CanaryLaunchCapacities, environment
        from kvcanary.strategies import BatchCase

        CAPACITIES = CanaryLaunchCapacities.from_args(
            req_to_token_pool_size=1, max_seq_len_per_req=2, pool_slot_count=2)

        def step(make_canary, prefix, canary=None):
            one = torch.ones(1, dtype=torch.int64)
            batch = Batch(req_pool_indices=one * 0, prefix_lens=one * prefix, extend_seq_lens=one, input_ids=one,
                          req_to_token=torch.tensor([[0, 1]]), out_cache_loc=one * prefix)
            canary = canary or make_canary(num_slots=2, capacities=CAPACITIES, mode="log")
            with canary.step(batch):
                return canary

        def test_clean(make_canary): step(make_canary, 0)
        def test_violation(make_canary): step(make_canary, 1)
        def test_reset_after_a_violation(make_canary):
            (canary := step(make_canary, 1)).reset()
            step(make_canary, 0, canary)
        def test_no_step(make_canary): make_canary(num_slots=2, capacities=CAPACITIES)
        def test_no_canary(make_canary): pass
        def test_skips(make_canary): pytest.skip("not today")
        def test_fails(make_canary): assert not make_canary(num_slots=2, capacities=CAPACITIES)
        def test_bad_kv(make_canary):
            with pytest.raises(ValueError, match="kv must be a list"):
                make_canary(num_slots=2, capacities=CAPACITIES, kv=torch.zeros(2, 2))
            step(make_canary, 0)
        def test_profile(): assert (settings.default.max_examples, settings.default.derandomize) == (1000, False)

        @pytest.mark.gpu
        def test_gpu(): assert False

        def test_builds_a_case(): BatchCase(()).build()
        def test_loses_the_context(): environment.cuda_context_lost = lambda: True
        def test_after_that(kvcanary_device): assert False
    """)
    result = project.runpytest_subprocess("--kvcanary-profile=thorough", "--strict-markers", "-rsf")
    result.assert_outcomes(passed=8, failed=2, errors=4, skipped=3)
    result.stdout.fnmatch_lines(["*lost the CUDA context. It had built no case.", "*an earlier test lost*"])
    result.stdout.fnmatch_lines(["*UNWRITTEN in step 0*", "*no step was checked*", "*made no canary*", "*needs a GPU*"])


@pytest.mark.parametrize(
    ("free", "seats"),
    [([], []), ([GIB], [0]), ([0, GIB], [1]), ([5 * GIB, 0, 7 * GIB], [0, 2, 0, 2, 2])],
)
def test_seats_are_dealt_round_the_gpus_by_memory(free, seats):
    assert environment.gpu_seats(free) == seats


FULL_AND_FREE = """
class cuda:
    def is_available(): return True
    def device_count(): return 2
    def mem_get_info(index):
        if index == 0:
            raise RuntimeError("CUDA error: out of memory")
        return 5, 8
"""


def test_a_full_gpu_does_not_hide_the_others(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(FULL_AND_FREE)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        patch.setattr("os.path.exists", lambda path: True)
        free = environment.free_gpu_memory()
    assert free == [0, 5]


@pytest.mark.parametrize(
    ("driver", "given", "taken"),
    [
        ("/dev/kfd", {"HIP": "4,6"}, {"HIP": "6", "CUDA": "6"}),
        ("/dev/kfd", {"HIP": "4,6", "CUDA": "4,6"}, {"HIP": "6", "CUDA": "6"}),
        ("/dev/kfd", {"ROCR": "4,6"}, {"ROCR": "4,6", "HIP": "1", "CUDA": "1"}),
        ("/dev/nvidiactl", {"HIP": "4,6", "CUDA": "2,3"}, {"HIP": "4,6", "CUDA": "3"}),
    ],
)
def test_a_worker_takes_its_gpu_from_the_list_that_its_driver_reads(driver, given, taken, monkeypatch):
    monkeypatch.setattr(os, "environ", {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()})
    monkeypatch.setattr("os.path.exists", lambda path: path == driver)
    environment.take_gpu(1)
    assert os.environ == {f"{name}_VISIBLE_DEVICES": value for name, value in taken.items()}


def test_the_users_thread_count_stands(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4,2")
    environment.use_one_thread()
    assert os.environ["OMP_NUM_THREADS"] == "4,2"


def test_auto_workers_are_capped_and_spread_over_the_inherited_gpus(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, GPU-b")
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "8")
    project.makeini("[pytest]\nkvcanary = true")
    project.makeconftest(f"import kvcanary.environment as e\ne.free_gpu_memory = lambda: [{5 * GIB}, {3 * GIB}]")
    project.makepyfile("""
        import os

        def test_seat(worker_id):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == {"gw0": "GPU-a", "gw1": "GPU-b", "gw2": "GPU-a"}[worker_id]
            assert os.environ["OMP_NUM_THREADS"] == "1"
            assert "TRITON_INTERPRET" not in os.environ
    """)
    project.runpytest_subprocess("-n", "auto", "--dist=each").assert_outcomes(passed=3)


LOSES_ITS_CONTEXT = """
    import torch
    from hypothesis import given, strategies as st
    import kvcanary.environment
    from kvcanary.strategies import BatchCase, RequestCase

    @given(st.sampled_from([1, 2, 3]))
    def test_a_strays(kvcanary_device, length):
        BatchCase((RequestCase(length),)).build(kvcanary_device)
        if length == 2 and kvcanary_device.type == "cuda":
            torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
        elif length == 2:
            kvcanary.environment.cuda_context_lost = lambda: True
            BatchCase.build = None
            raise RuntimeError("an illegal memory access was encountered")

    def test_b_goes_on(kvcanary_device):
        assert len(BatchCase((RequestCase(),)).build(kvcanary_device).batch.input_ids) == 1
"""


def test_a_worker_that_loses_its_context_saves_its_case_and_is_replaced(project):
    """On a GPU the context is really lost; on a CPU the test only says so."""
    project.makeini("[pytest]\nkvcanary = true")
    project.makepyfile(LOSES_ITS_CONTEXT)
    result = project.runpytest_subprocess("-n", "1", "-v")
    result.stdout.fnmatch_lines(["*PASSED*test_b_goes_on*", "*lost the CUDA context*kvcanary replay *"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    (path,) = (project.path / "kvcanary-findings").iterdir()
    assert load_case(path) == BatchCase((RequestCase(2),))
