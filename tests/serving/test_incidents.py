"""One fault is one incident, which says who was hurt, who wrote the slot, and where the damage lies."""

import json
import logging
import random
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
from toy import tokens_of
from toy_worker import Worker

from kvcanary import KVView, Reason, Violation
from kvcanary.cli._summary import Summary
from kvcanary.reference import fingerprint
from kvcanary.serving import incident_book, sinks, status_files
from kvcanary.serving.adapter import PoolSpec
from kvcanary.serving.locating import locate
from kvcanary.serving.recorder import RecordedRequest
from kvcanary.serving.settings import Settings
from kvcanary.serving.setups import EngineSetup, describe_worker
from kvcanary.strategies import load_case
from kvcanary.violations import in_brief


class Server(Worker):
    """It tells the recorder of its requests. The one in row 1 is "r1"."""

    def admit(self, *rows, length=5):
        for row in rows:
            request = RecordedRequest(id=f"r{row}", prompt=tokens_of(row, length), most_new_tokens=3, salt="a secret")
            self.guard.recorder.admit(request, self.guard.steps)
        self.guard.begin_step({row: f"r{row}" for row in rows}.__getitem__)
        self.guard.prefilling({row: f"r{row}" for row in rows})
        self.step(*((row, 0, length) for row in rows))

    def finish(self, row, name=None):
        self.guard.audit_exits({self.canary: {name or f"r{row}": [self.ints(2 * row, 2 * row + 1)]}})
        self.guard.recorder.end(name or f"r{row}", 3)

    def pass_steps(self, count):
        for _ in range(count):
            self.forward((0, 0, 1))

    def flip(self, view, slot):
        self.kv[view].view(torch.int32)[slot, 1, 2] ^= 1 << 9

    def incidents(self):
        self.guard.idle()
        return [each["incident"] for each in self.events("violation") if "incident" in each]

    def status(self):
        self.guard.idle()
        return status_files.statuses(self.folder)[-1]


@pytest.fixture
def server(kvcanary_device, tmp_path, monkeypatch):
    monkeypatch.setenv(status_files.VARIABLE, str(tmp_path))
    toy = Server(kvcanary_device, "triton" if kvcanary_device.type == "cuda" else "reference", tmp_path, "log")
    yield toy
    toy.guard.close()


@pytest.fixture
def log(caplog):
    logging.getLogger("kvcanary.serving").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("kvcanary.serving").removeHandler(caplog.handler)


def test_one_flipped_bit_is_one_event_that_explains_itself(server, log):
    server.admit(1)
    server.finish(1, "an earlier holder")
    server.admit(1, 2)
    server.flip(1, 9)
    for length in (5, 6, 7):
        server.forward((2, length, 1), (1, length, 1))
    server.finish(1)
    status = server.status()
    assert (status.reasons["KV_CHANGED"], status.incident_counts["KV_CHANGED"], len(status.violations)) == (5, 1, 1)

    (event,), (incident,) = server.events("violation"), server.incidents()
    assert (event["version"], event["request_id"], event["incident_id"]) == (1, "r1", incident["id"])
    assert [incident[name] for name in ("slot", "position", "layers", "change")] == [9, 1, [7], "one bit"]
    assert [incident[who]["request_id"] for who in ("reader", "writer")] == ["r1", "r1"]
    history = [tuple(each.values()) for each in incident["history"]]
    assert history == [(1, "released", "an earlier holder"), (1, "written", "r1"), (2, "found", "r1")]
    setup = incident["setup"]
    assert (setup["host"], setup["engine"], setup["model"]) == (socket.gethostname(), "toy 1", "toy/model")
    assert (setup["flags"], bool(setup["gpu"])) == ({"block-size": 4}, server.device.type == "cuda")
    assert Path(incident["case"]).with_suffix(".txt").read_text() == incident["message"] + "\n"
    assert log.text.count(incident["message"]) == 1
    assert [each.prompt_len for each in load_case(incident["case"]).requests] == [5, 5, 5]
    summary = Summary(workers=[status], unreached=[], is_stale=False, command_status=0)
    assert incident["case"] in "\n".join(summary.lines())


def test_a_reader_of_an_earlier_releases_events_finds_every_field_in_todays(server):
    """That release wrote the sample from these same steps."""
    server.forward((1, 0, 5))
    server.kv[1][9] += 1
    server.forward((1, 5, 1))
    server.guard.close()
    sample = map(json.loads, (Path(__file__).parents[1] / "samples/events-v1.jsonl").read_text().splitlines())
    released = {event["event"]: event for event in reversed(list(sample))}
    assert released.keys() == {"attached", "violation", "stats"}
    for kind, old in released.items():
        new = server.events(kind)[0]
        assert {name: type(new[name]) for name in old} == {name: type(value) for name, value in old.items()}
    same = released["violation"].keys() - {"time", "worker", "expected", "found", "message"}
    assert [name for name in same if server.events("violation")[0][name] != released["violation"][name]] == []


def events_of_every_kind(server):
    """Release 0.3.0 wrote events-v1-incidents.jsonl from these steps."""
    server.admit(1)
    server.flip(1, 9)
    for name in ("r1", "a later reader"):
        server.guard.begin_step({1: name}.__getitem__)
        server.step((1, 5, 1))
    server.guard.idle()
    server.guard.break_down(RuntimeError("the device is gone"))
    server.guard.close()
    return [json.loads(line) for line in (server.folder / "events").read_text().splitlines()]


def fields_of(value, place=()):
    """The place and the value of each, however deep it lies."""
    if not isinstance(value, dict | list):
        return {place: value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: each for name, member in members for at, each in fields_of(member, (*place, name)).items()}


def test_a_reader_of_an_earlier_releases_incidents_finds_every_field_in_todays(server):
    lines = (Path(__file__).parents[1] / "samples/events-v1-incidents.jsonl").read_text().splitlines()
    old, new = fields_of([*map(json.loads, lines)]), fields_of(events_of_every_kind(server))
    assert old.keys() - new.keys() == set()
    assert [at for at in old if type(new[at]) is not type(old[at]) and at[-1] != "gpu"] == []
    may_differ = {"time", "worker", "host", "gpu", "releases", "options", "id", "incident_id", "case"}
    may_differ |= {"expected", "found", "message", "finding", "likely_cause", "failure"}  # random KV, and wording
    assert [at for at in old if new[at] != old[at] and may_differ.isdisjoint(at)] == []


def test_the_writer_of_a_prefix_is_known_long_after_its_step_is_forgotten(server):
    server.admit(1)
    server.finish(1)
    server.pass_steps(70)
    server.flip(0, 9)
    (incident,) = server.incidents()  # a sweep finds it
    assert (incident["reader"], incident["writer"]["request_id"], incident["layers"]) == (None, "r1", [3])


@pytest.mark.parametrize(("is_still_running", "writer"), [(True, "r1"), (False, None)])
def test_an_old_decode_steps_writer_is_named_only_if_it_must_be_the_reader(server, is_still_running, writer):
    server.admit(1)
    server.forward((1, 5, 1))
    server.pass_steps(70)
    if not is_still_running:  # another request of that name has a hit on the slot
        request = RecordedRequest(id="r1", prompt=tokens_of(1, 7), most_new_tokens=1, hit_end=6, load_end=6)
        server.guard.recorder.admit(request, server.guard.steps)
    server.flip(0, 13)
    server.forward((1, 6, 1))
    (incident,) = server.incidents()
    assert (incident["writer"] or {}).get("request_id") == writer
    assert ("no longer known" in incident["message"]) == (writer is None)


def test_each_further_reader_of_the_damage_gets_one_line_of_the_same_incident(server):
    server.admit(1)
    server.flip(0, 9)
    for name in ("first", "second", "second", "first"):
        server.guard.begin_step({1: name}.__getitem__)
        server.step((1, 5, 1))
    (incident,) = server.incidents()
    lines = [(each["request_id"], each["incident_id"]) for each in server.events("violation")]
    assert lines == [("first", incident["id"]), ("second", incident["id"])]


def test_what_a_hurt_request_writes_belongs_to_its_incident_and_another_fault_does_not(server):
    server.admit(1, 2)
    server.flip(0, 9)
    server.forward((1, 5, 1))
    server.flip(0, 9)
    server.flip(0, 13)
    server.guard.begin_step({1: "a later reader"}.__getitem__)
    server.step((1, 6, 1))
    server.flip(0, 17)
    server.forward((2, 5, 1))
    assert [each["slot"] for each in server.incidents()] == [9, 17]
    assert [name for _, name in server.named()] == ["r1", "a later reader", "r2"]


def test_the_same_fault_in_a_new_request_of_the_same_name_is_a_new_incident(server):
    for _ in range(2):
        server.admit(1)
        server.guard.found(Violation(Reason.FREED, server.guard.steps, slot=9, request_id="r1"))
        server.finish(1)
    assert len(server.incidents()) == 2


def test_a_flood_is_counted_whole_and_explained_only_in_part(server):
    def flood(first_step):
        for step in range(first_step, first_step + 30):
            server.guard.found(Violation(Reason.RECOMPUTE_MISMATCH, step, request_id=step, layer=2, origin="decode"))

    server.admit(1)
    flood(0)
    assert (len(server.incidents()), server.status().incident_counts["RECOMPUTE_MISMATCH"]) == (10, 30)
    clock = incident_book.time.monotonic()
    for minute in range(1, 12):
        with mock.patch.object(incident_book.time, "monotonic", return_value=clock + 61 * minute):
            flood(30 * minute)
    explained = server.incidents()
    assert (len(explained), {tuple(each["layers"]) for each in explained}) == (120, {(2,)})
    assert len(list((server.folder / "incidents").glob("*.json"))) == sinks.MOST_SAVED
    assert len(server.status().incidents) == 8


def test_a_folder_that_cannot_be_written_costs_only_the_files(server, log):
    (server.folder / "incidents").touch()
    server.admit(1)
    server.flip(0, 9)
    (incident,) = server.incidents()
    assert (incident["case"], incident["layers"], "cannot write" in log.text) == (None, [3], True)


def test_a_violation_is_acted_on_even_if_it_cannot_be_explained(server, log):
    server.admit(1)
    server.flip(0, 9)
    with mock.patch.object(incident_book, "locate", side_effect=RuntimeError("the device is gone")):
        (incident,) = server.incidents()
    assert (incident["writer"]["request_id"], "explained only in part" in log.text) == ("r1", True)
    assert server.status().failure is None


@pytest.mark.parametrize("reason", Reason)
def test_an_incident_holds_no_token_and_no_hash(reason):
    is_secret = reason.name in ("WRONG_TOKEN", "WRONG_PREFIX", "BROKEN_CHAIN", "WRITE_CONFLICT", "KV_CHANGED")
    texts = {in_brief(Violation(reason, 1, expected=number, found=number + 1)) for number in (111, 222)}
    assert len(texts) == 1 or not is_secret
    assert "0x" not in str(texts)


def test_nothing_that_is_saved_depends_on_a_token_or_a_salt(server):
    server.admit(1)
    server.forward((1, 5, 1), input_ids=server.ints(987654), expected_tokens=server.ints(876543))
    (incident,) = server.incidents()
    saved = json.dumps(incident) + "".join(path.read_text() for path in (server.folder / "incidents").iterdir())
    assert incident["reason"] == "WRONG_TOKEN"
    assert [text for text in ("987654", "876543", "secret") if text in saved.replace(incident["id"], "")] == []


def test_the_options_are_given_without_their_passwords():
    settings = Settings("log", {"poison": True}, recompute=1.0, receipts="redis://:hunter2@127.0.0.1")
    options = describe_worker(EngineSetup(), settings, None)["options"]
    assert options == {"poison": True, "recompute": 1.0, "receipts": "(given)"}


def pool_of(dtype, width):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(4, width, generator=generator).to(dtype) for _ in range(6)]
    layers = [[number // 2] for number in range(6)]
    return PoolSpec(
        num_slots=4, page_size=1, max_requests=1, max_new_tokens=1, kv=[*map(KVView, tensors)], layers=layers
    )


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 2048), (torch.float8_e4m3fn, 7), (torch.float32, 600)])
def test_the_layer_of_one_changed_word_is_found_and_that_of_more_is_never_guessed(dtype, width):
    pool, rng, slot = pool_of(dtype, width), random.Random(0), torch.tensor([2])
    for bytes_changed in [1, 1, 8] * 10:
        before, view = int(fingerprint(pool.kv, slot)), rng.randrange(6)
        row = pool.kv[view].tensor[2].view(torch.uint8)
        if bytes_changed == 1:
            row[rng.choice([0, len(row) - 1, rng.randrange(len(row))])] ^= 1 << rng.randrange(8)
        else:
            row[:bytes_changed] ^= 0x55
        violation = Violation(Reason.KV_CHANGED, 0, slot=2, expected=before, found=int(fingerprint(pool.kv, slot)))
        assert locate(pool, violation) == (((view // 2,), "one bit") if bytes_changed == 1 else ((), None))


def test_the_first_layer_with_nan_or_poison_is_found():
    pool = pool_of(torch.bfloat16, 16)
    for view in (5, 3):
        pool.kv[view].tensor[1, 4] = torch.nan
    pool.kv[4].tensor[2].view(torch.int32).fill_(0x44C34542)
    sites = [(Reason.NON_FINITE, 1), (Reason.NON_FINITE, 2), (Reason.KV_NOT_WRITTEN, 2), (Reason.NON_FINITE, 99)]
    assert [locate(pool, Violation(reason, 0, slot=slot)).layers for reason, slot in sites] == [(1,), (), (2,), ()]
