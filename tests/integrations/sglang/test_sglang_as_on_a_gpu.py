"""What an engine on a CPU never meets: captures, streams, and the backends that need a GPU."""

import pytest
from integrations.sglang.rig import running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def inside(_environment):
    with running("llama") as engine:
        yield lambda name, *arguments: engine.ask(f"integrations.sglang.gpu_inside.{name}", *arguments)


def test_a_capture_leaves_no_slots_for_an_idle_step_to_record(inside):
    assert inside("idle_after_captures") == 0


def test_a_copy_of_a_state_waits_for_the_checks_that_were_launched(inside):
    assert inside("copy_a_state") == ["wait", "copy"]


@pytest.mark.parametrize(
    ("role", "prefill", "decode", "obstacles"),
    [
        ("decode", "FlashMLABackend", "FlashMLABackend", ["FlashMLABackend in a decode worker"]),
        ("decode", "FlashInferMLAAttnBackend", "TRTLLMMLABackend", ["FlashInferMLAAttnBackend in a decode worker"]),
        ("decode", "FlashAttentionBackend", "FlashMLABackend", []),
        ("prefill", "FlashMLABackend", "FlashMLABackend", []),
        ("null", "FlashMLABackend", "FlashMLABackend", []),
    ],
)
def test_a_backend_that_cannot_prefill_gets_no_reruns(inside, role, prefill, decode, obstacles):
    assert inside("obstacles_to_reruns", role, prefill, decode) == obstacles
