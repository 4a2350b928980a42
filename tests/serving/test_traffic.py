import pytest

from kvcanary.serving.traffic import Passage, ServerTraffic, TimedRequest
from kvcanary.strategies import load_case, save_case

FIRST = TimedRequest(0, (Passage(3, 0, 20),), 4, salt=1, hang_up_tokens=0)
SECOND = TimedRequest(7, (Passage(3, 0, 20), Passage(0, 0, 4, is_answer=True)), wait=2, adapter=0)


def test_what_a_worker_writes_is_a_saved_case(tmp_path):
    traffic = ServerTraffic((FIRST, SECOND), seed=5)
    (tmp_path / "a.json").write_text(traffic.as_saved_case())
    save_case(traffic, tmp_path / "b.json")
    assert load_case(tmp_path / "a.json") == load_case(tmp_path / "b.json") == traffic


def test_made_up_texts_stay_the_same():
    assert Passage(3, 0, 6).made_up(0) == [176, 13, 149, 185, 105, 59]
    assert Passage(3, 250, 300).made_up(0) == Passage(3, 0, 600).made_up(0)[250:550]
    assert all(map(int.__ne__, Passage(3, 0, 600).made_up(0), Passage(4, 0, 600).made_up(0)))
    assert Passage(3, 0, 6).made_up(0) not in (Passage(3, 0, 6).made_up(1), Passage(259, 0, 6).made_up(0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ServerTraffic(()), "the length of requests must be from 1"),
        (lambda: ServerTraffic((FIRST, FIRST)), "two requests have the id 0"),
        (lambda: ServerTraffic((SECOND, FIRST)), "request 7 quotes the answer to 0, which is not before it"),
        (lambda: TimedRequest(0, ()), "the length of prompt must be from 1"),
        (lambda: TimedRequest(1, SECOND.prompt[1:]), "must begin with a made-up passage"),
        (lambda: Passage(0, 1, 1 << 21), "length must be from 1 to 2097151"),
    ],
)
def test_traffic_that_cannot_be_sent_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
