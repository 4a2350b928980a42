"""The recorder of a worker's last requests, and the case that it saves."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcanary.serving import recorder as recorder_module
from kvcanary.serving.recorder import KEPT_REQUESTS, RecordedRequest, TrafficRecorder
from kvcanary.serving.traffic import UNTIL_IDLE, Passage
from kvcanary.serving.traffic_shape import latest_that_fit, shape_of

PAGE = 16
# Few letters, in runs, so that prompts often begin alike.
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 16, 20])), min_size=1, max_size=4)
PROMPTS = RUNS.map(lambda runs: [letter for letter, length in runs for _ in range(length)])
TRAFFIC = st.lists(st.tuples(PROMPTS, st.sampled_from([None, "a", "b"])), min_size=1, max_size=8)


def request(name, prompt, hit=0, most_new_tokens=100, **more):
    return RecordedRequest(id=name, prompt=prompt, most_new_tokens=most_new_tokens, hit_end=hit, load_end=hit, **more)


def case_of(*requests, page_size=PAGE, writer=None):
    recorder = TrafficRecorder()
    for each in requests:
        recorder.admit(each, 0)
        recorder.end(each.id, 3)
    return shape_of(recorder.requests(), page_size, 0, reader=len(requests) - 1, writer=writer)


def made_up(case):
    return [[token for passage in each.prompt for token in passage.made_up(case.seed)] for each in case.requests]


def shared(first, second):
    pairs = zip(first, second, strict=False)
    return next((place for place, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


@settings(max_examples=150)
@given(TRAFFIC)
def test_prompts_keep_their_lengths_and_share_the_same_whole_pages_within_a_tenant_and_none_across(traffic):
    prompts = made_up(case_of(*(request(n, prompt, salt=salt) for n, (prompt, salt) in enumerate(traffic))))
    assert [len(each) for each in prompts] == [len(prompt) for prompt, _ in traffic]
    for later, (prompt, salt) in enumerate(traffic):
        for earlier, (other, other_salt) in enumerate(traffic[:later]):
            whole_pages = shared(prompt, other) // PAGE * PAGE if salt == other_salt else 0
            assert shared(prompts[later], prompts[earlier]) == whole_pages


@settings(max_examples=50)
@given(TRAFFIC, st.randoms(use_true_random=True))
def test_other_tokens_salts_and_ids_give_the_very_same_file(traffic, rng):
    """Each tenant gets a vocabulary of its own, and each unfinished page is filled anew."""
    letters = {salt: rng.sample(range(1 << 31), 2) for salt in (None, "a", "b")}

    def disguised(prompt, salt):
        whole = len(prompt) // PAGE * PAGE
        return [letters[salt][token] for token in prompt[:whole]] + [rng.getrandbits(31) for _ in prompt[whole:]]

    plain = case_of(*(request(n, prompt, salt=salt) for n, (prompt, salt) in enumerate(traffic)))
    other = case_of(
        *(request(f"id {n}", disguised(*each), salt=each[1] and each[1] * 9) for n, each in enumerate(traffic))
    )
    assert plain.as_saved_case() == other.as_saved_case()


def test_a_hit_that_the_engine_gave_is_kept_within_a_page_and_across_tenants():
    text = list(range(20))
    case = case_of(request(0, text, salt="a"), request(1, text[:7], hit=6, salt="a"), request(2, text, hit=8, salt="b"))
    first, partial, foreign = made_up(case)
    assert (shared(first, foreign), shared(first, partial)) == (8, 6)
    assert [each.salt for each in case.requests] == [0, 0, 1]


@pytest.mark.parametrize(("salt", "hit"), [("the guesser's", 21), ("the guesser's", 48), ("the victim's", 48)])
def test_a_hit_on_a_prompt_that_is_no_longer_recorded_does_not_tell_a_right_guess_from_a_wrong_one(salt, hit):
    secret = list(range(1000, 1064))

    def case_with(guess):
        guesser = request(1, [*secret[:20], guess, *[7] * 43], hit=hit, salt=salt)
        return case_of(request(0, secret, salt="the victim's"), guesser, request("the reader", [5]))

    assert case_with(secret[20]) == case_with(0)


@pytest.mark.parametrize(("page_size", "kept"), [(1, 32), (12, 24), (64, 0)])
def test_small_pages_say_no_more_of_a_prompt_that_had_no_hit(page_size, kept):
    case = case_of(request(0, [1] * 50), request(1, [1] * 47 + [2]), page_size=page_size)
    assert shared(*made_up(case)) == kept


@pytest.mark.parametrize(("hit", "salt", "is_kept"), [(48, None, True), (16, None, False), (48, "another's", False)])
def test_the_readers_wrong_hit_on_pages_after_another_prefix_is_kept(hit, salt, is_kept):
    pages = list(range(100, 132))
    first, second = request(0, [1] * 16 + pages + [3], salt=salt), request(1, [2] * 16 + [4] * 5)
    one, two, reader = made_up(case_of(first, second, request(2, [2] * 16 + pages + [3], hit=hit)))
    assert (len(reader), shared(reader, two), shared(reader[16:], one[16:])) == (49, 16, 32 * is_kept)


@pytest.mark.parametrize("writer", [0, 1])
def test_of_several_tenants_with_one_text_a_wrong_hit_is_on_the_writers(writer):
    text = list(range(20))
    requests = [request(0, text), request(1, text, salt="a"), request(2, text, hit=19, salt="b")]
    prompts = made_up(case_of(*requests, writer=writer))
    assert (shared(prompts[2], prompts[writer]), shared(prompts[2], prompts[1 - writer])) == (19, 0)


def test_the_next_turn_of_a_chat_quotes_the_answer():
    case = case_of(request(0, [1] * 6), request(1, [1] * 6 + [2] * 9, hit=8))
    assert case.requests[1].prompt == (Passage(0, 0, 6), Passage(0, 0, 2, is_answer=True), Passage(1, 8, 7))


def test_timing_cancels_preemptions_and_adapters():
    recorder = TrafficRecorder()
    recorder.admit(request("long", [1] * 5, adapter="x"), 10)
    recorder.admit(request("cancelled", [2] * 5, adapter="y"), 13)
    recorder.end("cancelled", 2, was_cancelled=True)
    recorder.release("long")
    recorder.admit(request("long", [1] * 9, hit=4, adapter="x"), 20, is_resumed=True)
    recorder.end("long", 30)
    recorder.admit(request("running", [3] * 5, most_new_tokens=None, adapter="x"), 50)
    for _ in range(3):
        recorder.prefill(["running"])

    timed = shape_of(recorder.requests(), PAGE, 55).requests
    assert [(each.prompt_len, each.wait, each.new_tokens, each.hang_up_tokens, each.adapter) for each in timed] == [
        (5, 0, 30, None, 0),
        (5, 3, 10, 2, 1),
        (5, UNTIL_IDLE, 13, None, 0),
    ]
    assert all(each.steers_from_eos for each in timed)
    reached = {"request": 2, "batch": 1, "cancel": 1, "preemption": 1, "prefix_hit": 1, "chunked_prefill": 1}
    assert (+recorder.situations, recorder.running) == (reached | {"adapter": 3}, 1)


def test_it_keeps_a_bounded_past_and_every_running_request(monkeypatch):
    recorder, rng = TrafficRecorder(), random.Random(0)
    recorder.admit(request("old but running", [1]), 0)
    for number in range(3 * KEPT_REQUESTS):
        recorder.admit(request(number, [rng.randrange(9)] * 10), number)
        recorder.end(number, 1)
    assert [each.id for each in recorder.requests()] == [
        "old but running",
        *range(2 * KEPT_REQUESTS, 3 * KEPT_REQUESTS),
    ]
    monkeypatch.setattr(recorder_module, "KEPT_TOKENS", 125)
    recorder.admit(request("large", [0] * 100), 0)
    recorder.end("large", 1)
    assert len(recorder.requests()) == 4
    assert "[0, 0" not in repr(recorder.requests())


def test_a_case_takes_only_as_many_as_it_can_hold():
    recorder = TrafficRecorder()
    for number in range(20):
        recorder.admit(request(number, range(1 << 21)), 0)
    assert [each.id for each in latest_that_fit(recorder.requests())] == list(range(4, 20))
