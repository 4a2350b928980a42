"""Which requests are recomputed, and how they are counted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcanary.serving.recompute import Planner, Stage, Verdict
from kvcanary.serving.recompute.planner import MAX_WAITING_TOKENS, OPENING_TOKENS
from kvcanary.serving.requests import FinishedRequest
from kvcanary.serving.status_files import ABANDONED_SUSPECTS, UNSETTLED_SUSPECTS


def request(length=100, **fields):
    return FinishedRequest(id="r", tokens=range(length), **fields)


def drain(planner, verdict=Verdict.AGREES):
    done = []
    while reruns := planner.take(1 << 20, 64):
        for rerun in reruns:
            planner.finish(rerun, verdict)
        done += reruns
    return done


def serve(planner, requests, forwards_each=0):
    """The requests that were recomputed."""
    done = []
    for number, each in enumerate(requests):
        planner.offer(each, forwards_each * number)
        done += [rerun.request for rerun in drain(planner)]
    return done


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0), (0.1, 97, 101), (0.9, 896, 901), (1, 1000, 1000)])
def test_a_share_is_of_the_served_tokens(share, least, most):
    assert least <= len(serve(Planner(share), [request() for _ in range(1000)])) <= most


def test_by_default_a_small_run_is_covered_whole_and_a_long_one_costs_under_half_a_percent():
    planner, opening = Planner(None), OPENING_TOKENS // 512
    assert len(serve(planner, [request(512) for _ in range(opening)])) == opening
    later = serve(planner, [request(512) for _ in range(20_000)])
    assert 5 <= len(later) <= 0.005 * 20_000 * 512 / (512 + 2048)


def test_prefix_hits_earn_no_budget_since_they_cost_the_engine_nothing():
    planner = Planner(None)
    serve(planner, [request(OPENING_TOKENS)])
    assert len(serve(planner, [request(8000, hit_end=7990) for _ in range(5000)])) == 1


def test_a_new_path_is_taken_at_once_and_risky_ones_are_preferred():
    traffic = [request(hit_end=16 * (number % 10 == 3)) for number in range(20_000)]
    chosen = serve(planner := Planner(0.01), traffic)
    assert sum(each.hit_end > 0 for each in chosen) > 0.9 * len(chosen)
    rare = [request(was_preempted=True) for _ in range(110)]
    assert serve(planner, rare)


def test_a_suspect_gets_two_control_runs_alone_and_before_the_others():
    planner = Planner(1)
    tickets = [planner.offer(request(length)) for length in (10, 20, 30)]
    first, second = planner.take(max_tokens=35, max_requests=8)
    planner.finish(first, Verdict.SUSPECT)
    planner.finish(second, Verdict.AGREES)
    for stage, verdict in ((Stage.CONTROL, Verdict.SUSPECT), (Stage.COARSE, Verdict.CONFIRMED)):
        (rerun,) = planner.take(1000, 8)
        assert (rerun.number, rerun.stage, rerun.chunk_size) == (tickets[0].number, stage, 3)
        planner.finish(rerun, verdict)
    totals = {"requests_recomputed": 2, "tokens_recomputed": 30}
    totals |= {"requests_not_recomputed": 1, "tokens_not_recomputed": 30}
    assert planner.progress() == {"totals": totals, "causes": {"still waiting": 1}}


def test_a_busy_engine_is_asked_in_time_and_what_waits_is_bounded():
    planner = Planner(1)
    planner.offer(request(), forwards=10)
    assert (planner.is_due(500), planner.is_due(2000)) == (False, True)
    assert planner.offer(request(MAX_WAITING_TOKENS))
    assert planner.is_due(11)
    assert planner.offer(request()) is None
    assert planner.drop_all("after an update") == [0, 1]
    assert planner.progress()["causes"] == {"while too many waited": 1, "after an update": 2}
    assert planner.offer(request())


@given(
    st.none() | st.floats(0, 1),
    st.lists(st.tuples(st.integers(1, 200_000), st.sampled_from(["wait", "drop", "put back", *Verdict]))),
)
def test_every_request_is_counted_once(share, actions):
    planner = Planner(share)
    for length, action in actions:
        planner.offer(request(length))
        for rerun in [] if action == "wait" else planner.take(1000, 2):
            if action == "drop":
                planner.drop(rerun, "dropped")
            elif action == "put back":
                planner.put_back([rerun])
            else:
                planner.finish(rerun, Verdict.AGREES if rerun.stage is Stage.COARSE else action)
    totals, causes = planner.progress().values()
    assert totals["requests_recomputed"] + sum(causes.values()) == len(actions)
    assert totals["tokens_recomputed"] + totals["tokens_not_recomputed"] == sum(length for length, _ in actions)
    assert causes.get("still waiting", 0) + causes.get(UNSETTLED_SUSPECTS, 0) == len(planner)


def test_a_suspect_stays_one_while_it_runs_and_if_it_is_given_up():
    planner = Planner(1)
    for _ in range(3):
        planner.offer(request())
    suspect, excused, plain = planner.take(1000, 3)
    for each in (suspect, excused):
        planner.finish(each, Verdict.SUSPECT)
    (excused,), (suspect,) = planner.take(1000, 3), planner.take(1000, 3)
    assert planner.progress()["causes"] == {UNSETTLED_SUSPECTS: 2, "still waiting": 1}
    planner.drop(excused, "whose weights changed")
    planner.put_back([suspect, plain])
    planner.give_all_up("with no room")
    assert planner.progress()["causes"] == {ABANDONED_SUSPECTS: 1, "whose weights changed": 1, "with no room": 1}


def test_a_ticket_holds_no_secret_and_says_where_each_stretch_came_from():
    served = FinishedRequest(id="r", tokens=[777] * 50, salt="tenant", hit_end=16, load_end=32, prefill_end=40)
    ticket = Planner(1).offer(served)
    assert ticket.stretches == (("prefix hit", 0, 16), ("load", 16, 32), ("prefill", 32, 40), ("decode", 40, 50))
    assert not {"777", "tenant"} & set(f"{ticket} {served}".replace("'", " ").replace(",", " ").split())


def test_a_request_with_an_unverified_load_is_chosen_before_others_and_runs_first():
    traffic = [request(load_end=50, has_unverified_load=number % 10 == 5) for number in range(1000)]
    chosen = serve(Planner(0.05), traffic)
    assert 50 <= len(chosen) <= 53
    assert sum(not each.has_unverified_load for each in chosen) <= 1
    planner = Planner(1)
    for each in traffic[:20]:
        planner.offer(each)
    assert [rerun.number for rerun in drain(planner)][:3] == [5, 15, 0]
