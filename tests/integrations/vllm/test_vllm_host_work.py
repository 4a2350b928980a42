"""A small model's engine is bound by the host, where each call of ours costs it some microseconds in every step."""

import sys
from pathlib import Path
from unittest import mock

import pytest
from integrations.vllm.rig import running
from tiny_models import tiny_model

import kvcanary

pytestmark = pytest.mark.slow

MOST_CALLS = 22


def our_calls_in(function):
    calls, ours = [], str(Path(kvcanary.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(ours):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def test_a_plain_decode_step_makes_one_launch_and_few_calls_however_many_requests_it_has():
    with running(tiny_model("llama")) as engine:
        step = engine.llm.llm_engine.step
        captured = engine.core.model_executor.driver_worker.worker.kvcanary._checker._captured
        calls = []
        for requests in (1, 4):
            for number in range(requests):
                engine.add(f"request {number}", engine.text(3), 8)
            for _ in range(4):
                step()
            with mock.patch.object(captured, "after") as launch:
                calls.append(our_calls_in(step))
            # The launch was held back, and vLLM's buffers still describe its forward.
            launch.assert_called_once_with(requests)
            captured.after(requests)
            engine.drain()
        assert calls[0] == calls[1]
        assert len(calls[0]) <= MOST_CALLS, calls[0]
        assert engine.findings() == []
