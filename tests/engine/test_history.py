"""A violation comes with its slot's history: which request, and which lines of the engine."""

import re

import pytest
from engine.planted import Scheduler, without_ids

from kvcanary import CanaryViolation
from kvcanary.engine import EngineCrash, Request, Sizing, Step, Submit, Workload, run_workload
from kvcanary.engine._model import continuation

FIRST, SECOND = Request(5, (1, 2, 3), max_new_tokens=2), Request(9, (1, 2, 4), max_new_tokens=4)
WORKLOAD = Workload(Sizing(page_size=2, num_pages=8), (Submit(FIRST), Step(), Submit(SECOND)))


class Hasty(Scheduler):
    def release(self, seq):
        super().release(seq)
        self.evict(seq.pages)  # although another request holds one of them


class Logging(Hasty):
    def __init__(self, sizing):
        super().__init__(sizing)
        self.canary.mode = "log"


@pytest.mark.parametrize("engine", [Hasty, Logging, without_ids(Hasty)])
def test_a_use_after_free_is_told_from_its_allocation_on(engine):
    with pytest.raises(CanaryViolation) as failure:
        run_workload(engine, WORKLOAD)
    text = str(failure.value)
    assert failure.value.violations[0].request_id == 9
    assert "FREED in step 2, request 9, row 0, position 0, slot 0" in text
    assert [line for line in text[text.index("The history") :].splitlines() if not line.startswith("    ")] == [
        "The history of slot 0:",
        "  allocated for request 5 before step 0",
        "  written by request 5 in step 0, at position 0",
        "  read by request 9 in step 1, at position 0, from the same lines",
        "  freed after its use by request 9, before step 2",
        "  read by request 9 in step 2, at position 0, from the same lines",
        "The tables that hold its page, 0:",
        "  request 5 in step 1   >0<   1",
        "  request 9 in step 2   >0<   2",
    ]
    assert re.search(
        r"  freed .*\n.* in on_discard: .*\n.* in evict: .*\n.*test_history.py:19 in release: self.ev", text
    )
    assert "_driver.py" not in text


def test_a_slot_that_its_owner_never_wrote_is_traced_to_the_owner_of_its_page():
    class CachesEarly(Scheduler):
        def release(self, seq):
            if len(seq.tokens) == len(seq.pages) * self.page_size:  # though its last token was never computed
                key = self.key(seq, len(seq.pages) - 1)
                self.cache[key], self.keys[seq.pages[-1]] = seq.pages[-1], key
            super().release(seq)

    sizing, first = Sizing(page_size=2, num_pages=8, max_running=1), Request(5, (1,))
    second = Request(9, (1, *continuation(first, 0, sizing.vocab_size), 3))
    with pytest.raises(CanaryViolation, match="UNWRITTEN") as failure:
        run_workload(CachesEarly, Workload(sizing, (Submit(first), Submit(second))))
    text = str(failure.value)
    assert [line for line in text[text.index("The history") :].splitlines() if not line.startswith("    ")] == [
        "The history of slot 1:",
        "  allocated for request 5 before step 0",
        "  read by request 9 in step 1, at position 1",
        "The tables that hold its page, 0:",
        "  request 5 in step 0   >0<",
        "  request 9 in step 1   >0<   1",
    ]


def test_the_tables_of_one_requests_samples_are_told_apart_by_their_rows():
    forked = Request(9, SECOND.prompt, max_new_tokens=4, samples=2)
    with pytest.raises(CanaryViolation) as failure:
        run_workload(Hasty, Workload(WORKLOAD.sizing, (Submit(FIRST), Step(), Submit(forked))))
    assert re.findall(r"request 9 in step 2, row (\d) +>0<", str(failure.value)) == ["0", "1"]


def test_requests_that_cannot_be_told_apart_are_both_named():
    twins = Workload(WORKLOAD.sizing, tuple(Submit(Request(id, (1, 2, 3), 1 + 2 * id)) for id in (0, 1)))

    class Shifted(Scheduler):
        def kernel_arguments(self, counts):
            return (arguments := super().kernel_arguments(counts)) | {"positions": arguments["positions"] + 1}

    with pytest.raises(CanaryViolation, match="written by request 0 or 1 in step 0") as failure:
        run_workload(without_ids(Shifted), twins)
    assert failure.value.violations[0].request_id is None
    with pytest.raises(CanaryViolation, match="written by request 0 in step 0") as failure:
        run_workload(Shifted, twins)
    assert failure.value.violations[0].request_id == 0


def test_a_crash_shows_the_engines_frames():
    class Broken(Scheduler):
        def lock(self, pages):
            raise KeyError

    with pytest.raises(
        EngineCrash, match=r"KeyError\(\) at .* in lock: raise KeyError\n.* in admit: self.lock\(hits\)"
    ):
        run_workload(Broken, WORKLOAD)
