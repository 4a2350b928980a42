"""How the client reads the streams of SGLang's own API."""

import pytest

from kvcanary.serving.traffic import Passage, TimedRequest
from kvcanary.strategies._servers.client import Reply

REQUEST = TimedRequest(0, (Passage(0, 0, 5),), new_tokens=4)


def read(*events):
    reply = Reply()
    for count, tokens in events:
        reply.take({"output_ids": tokens, "meta_info": {"completion_tokens": count, "finish_reason": None}}, REQUEST)
    return reply.tokens[0]


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([(1, [7]), (2, [7, 8]), (4, [7, 8, 9, 10])], id="all so far"),
        pytest.param([(1, [7]), (2, [8]), (4, [9, 10])], id="only the new"),
        pytest.param([(1, [7, 8, 9]), (2, [7, 8, 9, 10]), (4, [7, 8, 9, 10])], id="grown since they were counted"),
    ],
)
def test_each_token_is_taken_once(events):
    assert read(*events) == [7, 8, 9, 10]


def test_a_token_too_many_is_a_failure():
    with pytest.raises(ValueError, match="more tokens than were asked for"):
        read((4, [7, 8, 9, 10, 11]))
