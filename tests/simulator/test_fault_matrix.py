"""Every fault is caught for the right reason, and every healthy behaviour takes place and stays clean."""

import json
from dataclasses import replace

import pytest

from kvcanary import Canary, cli
from kvcanary.engine import Request, Sizing, Step, Submit
from kvcanary.serving.receipts import ArrivalChecker
from kvcanary.simulator import Inject, Simulation, SimulatorConfig, _matrix, simulate
from kvcanary.simulator._behaviours import BEHAVIOURS
from kvcanary.simulator._faults import FAULTS
from kvcanary.simulator._model import SLOT_BYTES
from kvcanary.simulator._scenarios import fault_scenario, healthy_scenario

REASONS = {
    "MISPLACED": [
        "live-slot-reused",
        "slot-given-twice",
        "foreign-entry",
        "swapped-entries",
        "stale-row",
        "early-checkpoint",
        "rejected-state-kept",
    ],
    "RESERVED_SLOT": ["reserved-entry", "window-page-unmapped"],
    "BAD_SLOT": ["entry-past-end", "negative-entry"],
    "BAD_ROW": ["row-past-end"],
    "BAD_LENGTH": ["length-past-end"],
    "WRONG_PREFIX": ["key-collision", "salt-ignored", "rejected-draft-kept", "wrong-token-later"],
    "FREED": ["freed-prefix", "freed-in-flight", "window-page-freed", "sink-page-freed"],
    "UNWRITTEN": ["unwritten-prefix", "reload-not-awaited", "skipped-copy"],
    "BROKEN_CHAIN": ["foreign-salt-write"],
    "WRONG_POSITION": ["first-chunk-position", "chunk-edge-position"],
    "KV_CHANGED": ["first-key-bit", "last-value-bit", "swapped-layers", "stale-layer", "idle-damage", "lost-copy"],
    "WRITE_CONFLICT": ["no-copy-on-write", "state-not-copied"],
    "WRITE_SLOT_MISMATCH": ["write-slot-mismatch", "last-write-mismatch"],
    "PADDING_WRITE": ["padding-write"],
    "NON_FINITE": ["nan-written", "infinity-written"],
    "DOUBLE_FREE": ["double-free"],
    "DOUBLE_ALLOCATION": ["double-allocation"],
    "LEAK": ["leak"],
    "WRONG_TOKEN": ["wrong-token"],
    "KV_NOT_WRITTEN": ["skipped-write"],
    "STATE_NOT_WRITTEN": ["state-not-written"],
    "STALE_STATE": ["stale-state"],
    "FOREIGN_ARRIVAL": ["swapped-pages", "foreign-tenant-pages", "crossed-hand-over", "wrong-state-stored"],
    "ARRIVAL_CHANGED": ["zeroed-pages", "stored-bit", "failed-store", "hand-over-cut-short", "null-state-stored"],
    "STATE_NOT_LOADED": ["state-not-loaded"],
}
REASON_OF = {fault: reason for reason, faults in REASONS.items() for fault in faults}


class LazyRows(dict):
    """Each row is run when it is first asked for, so that xdist's workers do not all run every one."""

    def __init__(self, device):
        self.device = device

    def __missing__(self, name):
        self[name] = _matrix.run_row(name, self.device)
        return self[name]

    def values(self):
        return [self[name] for name in _matrix.select(None)]


@pytest.fixture(scope="module")
def rows(kvcanary_device):
    return LazyRows(kvcanary_device)


@pytest.fixture
def cached_rows(rows, monkeypatch):
    """The command, without running each row again."""
    monkeypatch.setattr("kvcanary.simulator.run_row", lambda name, device: rows[name])


@pytest.mark.slow
def test_the_matrix_covers_every_kind(rows):
    assert {row.kind for row in rows.values()} == {None, *range(1, 27)}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_by_the_step_that_reads_it(name, rows):
    row = rows[name]
    assert row.problem is None
    assert REASON_OF[name] in row.reasons
    assert row.steps_after_read in (0, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_under_overflow(name, rows):
    row = rows[f"overflow/{name}"]
    assert row.problem is None
    assert row.outcome.report.entries_skipped


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_healthy_behaviour_is_clean(name, rows):
    outcome = rows[name].outcome
    assert name in outcome.behaviours
    assert outcome.report.entries_verified
    assert (outcome.report.violations, outcome.wrong_reads) == ((), ())


def test_the_audit_rotates_over_a_steady_batch(kvcanary_device):
    sizing = Sizing(page_size=4, num_pages=32, chunk_size=32, max_running=2, max_seq_len=128)
    config = SimulatorConfig(sizing, kv_audit_bytes=8 * SLOT_BYTES)
    delays = set()
    for seed in range(4):
        events = (Submit(Request(0, (1,) * 32, 90)), Step(), Inject("last-value-bit", seed))
        outcome = simulate(Simulation(config, events), kvcanary_device)
        assert outcome.problem() is None
        assert outcome.first_violations[0].row == 0  # a step found it, not the last sweep
        delays.add(outcome.first_violations[0].step - outcome.wrong_reads[0].step)
    assert max(delays) > 0


def test_both_backends_report_the_same(kvcanary_device):
    case = fault_scenario(FAULTS["last-value-bit"])
    triton, reference = (simulate(case, kvcanary_device, backend=backend) for backend in ("triton", "reference"))
    assert triton.problem() is None
    assert triton.report.violations == reference.report.violations != ()


@pytest.mark.gpu
@pytest.mark.parametrize("name", BEHAVIOURS)
def test_gpu_counts_what_the_cpu_does(name, rows):
    assert rows[name].outcome.report == simulate(healthy_scenario(BEHAVIOURS[name]), "cpu").report


@pytest.mark.slow
@pytest.mark.usefixtures("cached_rows")
def test_command_prints_the_matrix(capsys):
    assert cli.main(["faults", "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    assert all(f"{name} " in text for name in (*FAULTS, *BEHAVIOURS))
    assert "caught 26 of 26 kinds" in text
    assert "FAILED" not in text


@pytest.mark.slow
@pytest.mark.usefixtures("cached_rows")
def test_command_prints_json(capsys):
    assert cli.main(["faults", "--json", "--device", "cpu"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["format"], document["version"], document["passed"]) == ("kvcanary-faults", 1, True)
    assert [row["name"] for row in document["healthy"] if row["clean"]] == list(BEHAVIOURS)
    assert all(row["caught"] and row["report"]["violations"][0]["message"] for row in document["faults"])


@pytest.mark.slow
def test_command_fails_if_one_row_does(rows, monkeypatch, capsys):
    silent = replace(rows["leak"].outcome, report=replace(rows["leak"].outcome.report, violations=()))
    spoiled = {"overflow/leak": replace(rows["overflow/leak"], outcome=silent)}
    monkeypatch.setattr("kvcanary.simulator.run_row", lambda name, device: spoiled.get(name) or rows[name])
    assert cli.main(["faults", "--device", "cpu"]) == 1
    text = capsys.readouterr().out
    assert "missed leak" in text
    assert "caught 25 of 26 kinds" in text


def test_command_shows_the_report_a_user_gets(rows, capsys):
    assert cli.main(["faults", "9"]) == 0
    printed = capsys.readouterr()
    assert str(rows["freed-prefix"].outcome.report) in printed.out
    assert str(rows["freed-in-flight"].outcome.report) in printed.out
    assert printed.err == ""


def test_command_fails_with_a_canary_that_is_not_told(monkeypatch, capsys):
    monkeypatch.setattr(Canary, "free", lambda self, slots: None)
    assert cli.main(["faults", "window-page-freed", "--device", "cpu"]) == 1
    assert "FAILED: missed window-page-freed" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["stored-bit", "crossed-hand-over"])
def test_only_the_receipts_find_a_bad_arrival(name, monkeypatch):
    monkeypatch.setattr(ArrivalChecker, "arrived", lambda self, arrivals: None)
    assert simulate(fault_scenario(FAULTS[name])).problem().startswith(f"missed {name}")


def test_a_healthy_arrival_that_is_left_unverified_is_a_problem(monkeypatch):
    monkeypatch.setattr(ArrivalChecker, "wrote", lambda self, written: None)
    assert simulate(healthy_scenario(BEHAVIOURS["store-load"])).problem().endswith("were left unverified")


@pytest.mark.parametrize("name", ["", "0", "27", "None", "overflow/", "overflow/fork", "LEAK"])
def test_command_refuses_an_unknown_name(name):
    with pytest.raises(ValueError, match=r"^kv-canary: no fault or healthy behaviour is named .*live-slot-reused"):
        _matrix.select(name)
