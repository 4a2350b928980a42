"""A server fetches the statuses of data-parallel engines on other hosts. The tests of clusters have real ones."""

import asyncio
import json
import weakref
from types import SimpleNamespace

import pytest

from kvcanary.serving import status_files
from kvcanary.serving.settings import Settings

FAILURE = OSError("Too many open files")


class Client:
    """It gives each of the answers in turn, and its engines then end."""

    def __init__(self, answers):
        self.answers, self.resources = answers, SimpleNamespace(engine_dead=False)

    async def call_utility_all_async(self, name, folder):
        answer = self.answers.pop(0)
        self.resources.engine_dead = not self.answers
        if isinstance(answer, Exception):
            raise answer
        return [None, answer]


def status(**reasons):
    worker = status_files.WorkerStatus(engine="vLLM", worker="far", mode="log", pid=1, began=0, reasons=reasons)
    return json.dumps({"1": vars(worker)})


@pytest.fixture
def follow(tmp_path, monkeypatch):
    from kvcanary.integrations.vllm import replicas  # it imports vLLM, which must wait for the rig's environment

    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    monkeypatch.setattr(replicas, "_SECONDS_BETWEEN_CALLS", 0)

    def follow(*answers):
        client = Client(list(answers))
        asyncio.run(asyncio.wait_for(replicas.follow_engines(weakref.ref(client), Settings("log")), 10))
        return status_files.statuses(tmp_path)

    return follow


def test_what_is_found_after_calls_have_failed_still_arrives(follow):
    (worker,) = follow(status(), *[FAILURE] * 19, status(), *[FAILURE] * 19, status(KV_CHANGED=1))
    assert worker.reasons == {"KV_CHANGED": 1}


def test_calls_that_go_on_failing_are_reported_once(follow):
    _, unheard = follow(status(), *[FAILURE] * 50)
    assert "its findings could not be fetched" in unheard.failure
    assert "Too many open files" in unheard.failure


def test_a_call_that_fails_as_the_engines_end_is_no_failure(follow):
    (worker,) = follow(status(), FAILURE)
    assert worker.failure is None
