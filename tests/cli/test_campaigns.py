"""What a campaign does for any suite: it counts cases, sets known findings aside, and confirms the others."""

import os
import re
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from kvcanary import Reason, Violation, cli
from kvcanary.strategies import Lengths, campaigns, load_case, prefix_extend_lengths, save_case
from kvcanary.strategies._fuzz import messages
from kvcanary.strategies._fuzz.suite import Failure, FromSeed, Property, Suite, Trial

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="workers must be forked, to inherit a stand-in suite"
)


def number(value):
    return Lengths(((value, 0),))


def value_of(case):
    return sum(case.prefix_lens)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command on a suite whose cases are numbers below 100, and gives its status and its output."""

    def run(arguments, check, planned=(), cases=None, **options):
        tested = Property(
            "plans",
            cases or FromSeed(lambda random: number(random.randrange(100))),
            lambda case, device: check(value_of(case)),
            1,
            planned=lambda random, device: map(number, planned),
        )
        suite = Suite([tested], "a stand-in", **{"goes_on": True, **options})
        monkeypatch.setattr(campaigns, "own_suite", lambda config, device: suite)
        status = cli.main([*arguments.split(), "--device", "cpu"])
        return status, "".join(capsys.readouterr())

    with chdir(tmp_path):
        yield run


def found():
    return sorted(value_of(load_case(path)) for path in Path().glob("kvcanary-findings/*.json"))


def passes(value):
    pass


@pytest.mark.parametrize("cases", [None, prefix_extend_lengths], ids=["from a seed", "from Hypothesis"])
@pytest.mark.parametrize(("count", "workers"), [(1, 3), (23, 0), (23, 2)])
def test_a_number_of_cases_is_run_exactly_and_is_the_same_each_time(command, cases, count, workers):
    def ran(name):
        def note(value):
            with open(name, "a") as file:
                print(value, file=file)

        status, output = command(f"fuzz --cases {count} -n {workers} --seed 3", note, range(5), cases)
        assert (status, f"Clean: {count} case" in output) == (0, True), output
        return sorted(Path(name).read_text().split())

    assert len(first := ran("first")) == count
    assert ran("second") == first


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({"enough_cases": 11}, 11), ({"planned": range(20)}, 21), ({"planned": range(20), "enough_cases": 11}, 21)],
)
def test_a_run_that_is_too_short_says_how_many_cases_would_do(command, options, wanted):
    status, output = command("fuzz --cases 10 -n 0", passes, **options)
    assert (status, f"is thin: some bugs take more cases to find. Try --cases {wanted}." in output) == (0, True)
    status, output = command(f"fuzz --cases {wanted} -n 0", passes, **options)
    assert (status, "is thin" in output) == (0, False)


def test_a_crash_costs_no_other_planned_case(command):
    def check(value):
        if value == 200:
            os._exit(3)
        assert value != 300

    status, output = command("fuzz --cases 6 -n 1", check, [1, 200, 2, 300])
    assert (status, found(), "2 findings in 6 cases" in output) == (1, [200, 300], True)


def test_each_failure_of_a_group_is_a_finding(command):
    def fails(least, value):
        try:
            assert value < 10 if least == 10 else True
            assert value < 20 if least == 20 else True
        except AssertionError as error:
            return error

    def check(value):
        if errors := [error for least in (10, 20) if (error := fails(least, value))]:
            raise ExceptionGroup("two probes", errors)

    assert command("fuzz --cases 2 -n 0", check, [90])[0] == 1
    assert found() == [10, 20]


def test_what_a_failing_case_reached_is_not_listed_as_missing(command):
    def check(value):
        error = AssertionError()
        error.reached = ["the moon"]
        raise error

    assert command("fuzz --cases 2 -n 0", check, situations=["the moon", "the sun"])[1].endswith("reached: the sun.\n")


def two_bugs(value):
    assert value < 30 or value >= 90
    assert value < 90


def two_bugs_and_a_crash(value):
    if 30 <= value < 90:
        os._exit(3)
    two_bugs(value)


@pytest.mark.parametrize("check", [two_bugs, two_bugs_and_a_crash])
def test_the_search_goes_on_past_a_known_finding(command, check):
    save_case(number(30), "known.json")
    save_case(number(0), "mended.json")
    arguments = "fuzz -n 1 --seed 1 --known known.json mended.json --cases"
    status, output = command(f"{arguments} 4", check, [50, 1, 60], FromSeed(lambda _: number(2)), goes_on=False)
    assert (status, found()) == (0, [])
    assert "Clean: 2 cases, no finding. 2 more failed as a known finding does" in output
    assert "mended.json: it passes now" in output
    assert command(f"{arguments} 4", two_bugs, [50, 95], goes_on=False)[0] == 1
    assert found() == [90]


def test_a_new_finding_does_not_shrink_into_a_known_one(command):
    """Both are raised in one place, as an engine's violations are."""

    def check(value):
        error = AssertionError()
        error.violations = [Violation(Reason.FREED if value < 90 else Reason.WRONG_PREFIX, 0)]
        if value >= 30:
            raise error

    save_case(number(30), "known.json")
    assert command("fuzz -n 0 --cases 2 --known known.json", check, [95], FromSeed(lambda _: number(2)))[0] == 1
    assert found() == [90]


def test_a_targets_own_attributes_and_its_use_of_the_standard_output_break_nothing(command):
    def check(value):
        sys.stdout.buffer.write(b"")
        error = ValueError("out of slots")
        error.slots = error.reached = error.violations = 3
        raise error

    status, output = command("fuzz --cases 1 -n 1", check)
    assert (status, "out of slots" in output, found()) == (1, True, [0])


def test_a_run_in_which_all_was_set_aside_has_no_verdict(command):
    save_case(number(30), "known.json")
    status, output = command("fuzz -n 0 --cases 3 --known known.json", two_bugs, cases=FromSeed(lambda _: number(50)))
    assert (status, "each failed as a known finding does" in output) == (2, True)


def test_replay_takes_files_and_folders(command):
    Path("folder").mkdir()
    assert command("replay folder", two_bugs) == (2, "kv-canary: the folder 'folder' has no .json file\n")
    for path, value in {"one.json": 1, "folder/two.json": 2, "folder/three.json": 30}.items():
        save_case(number(value), path)
    status, output = command("replay one.json folder", two_bugs)
    assert (status, output.splitlines()[-1]) == (1, "Of 3 files, 1 failed, 2 passed.")
    assert command("replay one.json folder/two.json", two_bugs)[0] == 0
    status, output = command("replay one.json nowhere.json", two_bugs)
    assert (status, "Passed" in output) == (2, False)


@pytest.mark.parametrize("ending", ["raises", "crashes"])
@pytest.mark.parametrize("place", [0, 7, 15], ids=["the first call", "one in the middle", "the last call"])
def test_a_finding_keeps_the_earlier_case_that_it_needs(command, place, ending):
    seen = set()

    def check(value):
        seen.add(value)
        if value == 300 and 200 in seen:
            return os._exit(3) if ending == "crashes" else 1 / 0

    planned = [*range(place), 200, *range(place, 15), 300]
    status, output = command("fuzz --cases 18 -n 1", check, planned)
    assert (status, "This case passes alone" in output) == (1, True)
    (path,) = Path().glob("kvcanary-findings/*.json")
    assert campaigns.read_file(path) == (number(300), "plans", ((number(200), "plans"),))
    if ending == "raises":  # a replay runs in this process
        assert "`return os._exit(3)" in output
        assert command(f"replay {path}", check)[0] == 1


def test_a_failure_that_spoils_its_process_is_not_shrunk_to_a_harmless_case(command):
    seen = []

    def check(value):
        seen.append(value)
        assert max(seen) < 200

    assert command("fuzz --cases 3 -n 1", check, [1, 250])[0] == 1
    assert found() == [250]


def test_a_failure_that_never_comes_again_is_kept_and_says_so(command):
    def check(value):
        was_there = Path("ran").exists()
        Path("ran").touch()
        assert was_there

    status, output = command("fuzz --cases 3 -n 1", check)
    assert (status, len(found())) == (1, 1)
    assert re.search("passed in a fresh process.*a replay may pass", output)


def test_a_message_arrives_as_it_was_sent():
    trial = Trial.of(number(1), "plans")
    message = messages.Failed(0, Failure(trial, "half a pair: \ud800", ("a", "b"), (2**70,), (trial,)))
    assert messages.from_json(messages.to_json(message)) == message
