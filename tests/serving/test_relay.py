"""A worker on another host, whose news reaches the launcher only as messages."""

import json
import os

import pytest

from kvcanary import Reason, Violation
from kvcanary.serving import status_files
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.relay import Relay, receive
from kvcanary.serving.settings import Settings
from kvcanary.serving.sinks import append_event


class NoPools:
    def survey(self):
        return Survey(rank=1, ranks=2)

    def connect(self, canaries):
        assert canaries == []


def test_a_relayed_finding_reaches_the_status_the_events_and_the_scheduler(tmp_path, monkeypatch):
    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    settings, relay = Settings("abort", events=str(tmp_path / "events")), Relay()
    guard = Guard(settings, "toy", "rank 1", scheduler="toy", relay=relay)
    guard.attach(NoPools())
    guard.found(Violation(Reason.STALE_WEIGHTS, 0, request_id="r"), pages=[3])
    guard.close()
    assert list(tmp_path.iterdir()) == []

    victims = status_files.Victims("toy")
    receive(json.loads(json.dumps(relay.take())), settings, "toy")
    assert relay.take() is None
    (status,) = status_files.statuses(tmp_path)
    assert (status.rank, status.reasons["STALE_WEIGHTS"], status.host is not None) == (1, 1, True)
    assert victims.take() == ({"r"}, {3})
    events = [json.loads(line)["event"] for line in (tmp_path / "events").read_text().splitlines()]
    assert events == ["attached", "violation"]


def test_an_event_that_cannot_be_written_holds_no_other_news_up(tmp_path, monkeypatch):
    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    settings, relay = Settings("log", events=str(tmp_path / "no folder" / "events")), Relay()
    guard = Guard(settings, "toy", "rank 1", relay=relay)
    guard.attach(NoPools())
    receive(relay.take(), settings, "toy")
    guard.found(Violation(Reason.STALE_WEIGHTS, 0))
    receive(relay.take(), settings, "toy")
    assert status_files.statuses(tmp_path)[0].reasons["STALE_WEIGHTS"] == 1


def test_an_event_that_a_full_pipe_cuts_short_does_not_swallow_the_next(tmp_path):
    os.mkfifo(path := str(tmp_path / "pipe"))
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(OSError, match="no room"):
            append_event(path, {"request_id": "x" * (2 << 20)})
        read = reader.read()
        append_event(path, {"event": "next"})
        assert json.loads((read + reader.read()).splitlines()[-1]) == {"event": "next"}
