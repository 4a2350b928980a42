import copy

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kvcanary import PrefixTracker, prefix_digest
from kvcanary.strategies._oracles.by_hand import chain, splitmix64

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
