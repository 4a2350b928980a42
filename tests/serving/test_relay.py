"""A worker on another host, whose news reaches the launcher only as messages."""

import json

from kvcanary import Reason, Violation
from kvcanary.serving import status_files
from kvcanary.serving.adapter import Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.relay import Relay, receive
from kvcanary.serving.settings import Settings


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
