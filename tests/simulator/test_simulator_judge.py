"""The simulator's verdicts can fail: it needs no canary to see a wrong read, and it notices a canary that errs."""

from dataclasses import replace

import pytest

from kvcanary import Reason, Violation
from kvcanary.engine import Cancel, Request, Sizing, Submit
from kvcanary.simulator import Action, Inject, SimulatedEngine, Simulation, SimulatorConfig, Transfer, simulate
from kvcanary.simulator._faults import FAULTS
from kvcanary.simulator._outcome import simulate_unchecked
from kvcanary.simulator._scenarios import fault_scenario

NEVER_READ = {"idle-damage", "double-free", "leak"}


def reporting(outcome, *violations):
    return replace(outcome, report=replace(outcome.report, violations=violations))


@pytest.fixture(scope="module")
def swapped():
    """A request reads two pages in each other's place."""
    return simulate(fault_scenario(FAULTS["swapped-entries"]))


@pytest.mark.parametrize("name", FAULTS)
def test_wrong_reads_are_known_without_the_canary(name):
    outcome = simulate_unchecked(fault_scenario(FAULTS[name]))
    assert (outcome.fault, outcome.report.steps) == (name, 0)
    assert bool(outcome.wrong_reads) == (name not in NEVER_READ)


def test_a_flipped_bit_is_read_in_its_own_slot_only():
    outcome = simulate_unchecked(fault_scenario(FAULTS["first-key-bit"]))
    assert len(outcome.damaged_slots) == 1
    assert {read.slot for read in outcome.wrong_reads} == outcome.damaged_slots


def test_silence_is_a_miss(swapped):
    assert reporting(swapped).problem().startswith("missed swapped-entries")


def test_a_step_late_is_late(swapped):
    late = [replace(violation, step=violation.step + 1) for violation in swapped.report.violations]
    assert reporting(swapped, *late).problem().startswith("late on swapped-entries")


@pytest.mark.parametrize("name", ["last-value-bit", "key-collision", "nan-written", "idle-damage", "leak"])
def test_the_neighbouring_slot_is_not_good_enough(name):
    outcome = simulate(fault_scenario(FAULTS[name]))
    violations = outcome.report.violations
    beyond = max(outcome.damaged_slots | {read.slot for read in outcome.wrong_reads}) + 1
    assert outcome.problem() is None
    assert reporting(outcome, *(replace(v, slot=beyond) for v in violations)).problem().startswith("wrong slot")
    assert reporting(outcome, *(replace(v, slot=None) for v in violations)).problem().startswith("wrong slot")
    assert reporting(outcome, *violations, replace(violations[0], slot=beyond)).problem().startswith("wrong slot")


def test_a_run_of_bad_writes_may_begin_with_one_that_did_no_harm():
    outcome = simulate(
        Simulation(
            config=SimulatorConfig(sizing=Sizing(page_size=5), draft_tokens=1, seed=168),
            events=(
                Inject(fault="foreign-entry"),
                Submit(request=Request(id=0, prompt=(0, 1, 2), max_new_tokens=2)),
                Submit(request=Request(id=1, prompt=(0, 1, 2), max_new_tokens=2)),
            ),
        )
    )
    (violation,) = outcome.first_violations
    assert violation.position < min(read.position for read in outcome.wrong_reads)
    assert outcome.problem() is None
    assert reporting(outcome, replace(violation, count=1)).problem().startswith("wrong slot")


def test_the_position_must_be_the_slots_own(swapped):
    shifted = [replace(violation, position=violation.position + 1) for violation in swapped.report.violations]
    assert reporting(swapped, *shifted).problem().startswith("wrong position")


def test_a_grouped_violation_covers_whoever_reads_its_run():
    config = SimulatorConfig(groups=("sliding",), window=3)
    prompt = tuple(range(8))
    events = (Inject("first-chunk-position"), Submit(Request(0, prompt)), Submit(Request(1, (*prompt, 9))))
    outcome = simulate(Simulation(config, events))
    (violation,) = outcome.report.violations
    assert (violation.row, violation.slot, violation.count) == (0, 0, 8)
    assert {read.slot for read in outcome.wrong_reads if read.row == 1} == {6, 7}
    assert outcome.problem() is None
    assert reporting(outcome, replace(violation, count=6)).problem().startswith("wrong slot")


def test_any_report_of_a_healthy_engine_is_a_false_alarm():
    outcome = simulate(Simulation(SimulatorConfig(), (Submit(Request(0, (1, 2), 2)),)))
    assert outcome.problem() is None
    assert (outcome.report.steps, outcome.report.tokens_written, outcome.report.entries_verified) == (2, 3, 2)
    assert reporting(outcome, Violation(Reason.FREED, 0)).problem().startswith("false alarm")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SimulatorConfig(groups=()), "groups must be"),
        (lambda: SimulatorConfig(groups=("mamba",)), "groups must be"),
        (lambda: SimulatorConfig(window=0), "window must be"),
        (lambda: SimulatorConfig(tree=1), "tree must be True or False"),
        (lambda: SimulatorConfig(lifetimes="yes"), "lifetimes must be"),
        (lambda: SimulatorConfig(verify_capacity=0), "verify_capacity must be"),
        (lambda: SimulatorConfig(Sizing(max_seq_len=1 << 20)), "sizing.max_seq_len must be"),
        (lambda: Action("nap"), "kind must be"),
        (lambda: Transfer(-1), "index must be"),
        (lambda: Inject("gremlin"), "fault must be"),
        (lambda: Simulation(SimulatorConfig(), [Transfer()]), "events must be a tuple"),
        (lambda: Simulation(SimulatorConfig(), (Cancel(0),)), "events cancel request 0 before"),
        (lambda: Simulation(SimulatorConfig(), (Inject("leak"), Inject("leak"))), "events may hold one Inject"),
        (lambda: Simulation(SimulatorConfig(), (Inject("leak"),)), "leak can be seen only with lifetimes='tracked'"),
        (lambda: Simulation(SimulatorConfig(digests=False), (Inject("salt-ignored"),)), "salt-ignored .* digests=True"),
        (lambda: SimulatedEngine(SimulatorConfig()).submit(Request(0, (1,) * 99)), "request 0 needs max_seq_len"),
        (lambda: SimulatedEngine(Sizing()), "config must be a SimulatorConfig, got Sizing"),
        (lambda: SimulatedEngine(SimulatorConfig(), device="gpu"), "device must"),
        (lambda: SimulatedEngine(SimulatorConfig()).apply("sweep"), "event must be one of Submit, .*, got str"),
        (lambda: [*map(SimulatedEngine(SimulatorConfig()).apply, [Inject("leak")] * 2)], "an engine takes one Inject"),
        (lambda: simulate(SimulatorConfig()), "simulation must be a Simulation, got SimulatorConfig"),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises(ValueError, match=f"^kv-canary: {message}"):
        build()
