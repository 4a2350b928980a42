import copy
from array import array

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kvcanary import PrefixTracker, prefix_digest
from kvcanary.strategies._selftest.oracles.by_hand import chain, splitmix64

TOKENS = st.lists(st.integers(-(2**70), 2**70), max_size=150)


def test_splitmix64_gives_its_published_first_output():
    assert splitmix64(0) == 0xE220A8397B1DCDAF


def test_digests_never_change():
    """Saved records hold chains, so these values are part of the format."""
    assert prefix_digest([1, 2, 3]) == -3095750252635210563
    assert prefix_digest([1, 2, 3], ("lora", 7, None, b"\x00")) == -7754599953185724009


@given(TOKENS, st.none() | st.integers())
@example(list(range(-3, 200)), -5)
def test_digest_is_the_sum_of_links(tokens, salt):
    digest = prefix_digest(tokens, salt)
    assert -(2**63) <= digest < 2**63
    assert digest % 2**64 == chain(tokens, salt)


def test_salts_that_look_alike_differ():
    salts = [
        None,
        (),
        (None,),
        ((),),
        "",
        b"",
        0,
        "0",
        "a",
        b"a",
        ("a",),
        ("a", None),
        (None, "a"),
        ("ab",),
        ("a", "b"),
    ]
    salts += [("a", ("b",)), (("a",), "b"), 1, -1, 10, 2**64, "\ud800"]
    assert len({prefix_digest([5], salt) for salt in salts}) == len(salts)


def test_tokens_may_be_any_sequence_of_integers():
    forms = [(1, 2), np.array([1, 2], np.int32), torch.tensor([1, 2]), iter([np.int64(1), 2]), range(1, 3)]
    assert {prefix_digest(form, np.int64(3)) for form in forms} == {prefix_digest([1, 2], 3)}


@pytest.mark.parametrize(
    ("tokens", "salt", "cause"),
    [([1.0], None, "each token"), ("ab", None, "tokens"), (np.ones((1, 1), int), None, "1-D"), ([], 1.5, "salt")]
    + [([], salt, "salt") for salt in (True, ["a"], ("a", {}))],
)
def test_bad_arguments(tokens, salt, cause):
    with pytest.raises(ValueError, match=f"^kv-canary: .*{cause}"):
        prefix_digest(tokens, salt)


@given(TOKENS, TOKENS, st.data())
def test_tracker_rolls_back(first, second, data):
    tracker = PrefixTracker("salt")
    for token in first:
        tracker.append(token)
    kept = data.draw(st.integers(0, len(first)))
    assert tracker.digest_at(kept) == prefix_digest(first[:kept], "salt")
    tracker.truncate(kept)
    tracker.extend(second)
    assert (len(tracker), tracker.digest) == (kept + len(second), prefix_digest(first[:kept] + second, "salt"))
    with pytest.raises(ValueError, match="length must be at most"):
        tracker.truncate(len(tracker) + 1)


def test_a_copy_is_a_fork():
    parent = PrefixTracker("salt")
    fork = copy.copy(parent)
    fork.append(1)
    assert (parent.digest, fork.digest) == (prefix_digest([], "salt"), prefix_digest([1], "salt"))


@pytest.mark.parametrize("odd", [True, 1.0, torch.tensor(1), "1", None])
def test_a_long_list_is_held_to_integers_as_a_short_one_is(odd):
    for length in (2, 200):
        with pytest.raises(ValueError, match="must be an integer"):
            prefix_digest([*range(length), odd])


def test_every_spelling_of_tokens_gives_one_digest():
    tokens = [5, -1, 2**31 - 1, *range(40)]
    wide = [token + 2**32 * number for number, token in enumerate(tokens)]
    spellings = [tuple(tokens), iter(tokens), wide, array("q", wide), np.array(wide), torch.tensor(tokens).int()]
    assert {prefix_digest(each) for each in spellings} == {
        prefix_digest([*map(np.int64, tokens)]),
        prefix_digest(tokens),
    }
    assert prefix_digest(tokens) % 2**64 == chain(tokens, None)


def test_many_trackers_take_a_token_each():
    trackers = [PrefixTracker(salt) for salt in range(3)]
    trackers[1].extend([7, 8])
    digests = PrefixTracker.append_each(trackers, [4, -5, 6]).tolist()
    assert digests == [prefix_digest([4], 0), prefix_digest([7, 8, -5], 1), prefix_digest([6], 2)]
    assert digests == [tracker.digest for tracker in trackers]
    with pytest.raises(ValueError, match="tokens length must be 3, got 1"):
        PrefixTracker.append_each(trackers, [1])
