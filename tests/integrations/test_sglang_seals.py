"""The seal of a hand-over, which needs no engine."""

import numpy as np
import pytest

from kvcanary import Reason
from kvcanary.integrations.sglang.seals import (
    ABSENT,
    HandOverSeal,
    SealedPart,
    fault_in,
    form_of,
    total_of,
    vouches_for_the_bytes,
    word_of,
)

KV, DRAFT = SealedPart(form_of("kv"), total_of(np.array([1, -2, 3]))), SealedPart(form_of("draft"), -5)
SEAL = HandOverSeal(word_of(("", "tenant", None)), 1234, -77, KV, ABSENT, DRAFT)


def test_version_1_stays_as_it_is():
    assert SEAL.pack(room=7) == [-3324725305725983032, 1234, -77, 1558298247629383721, 2764605667465384810, 0, -5]


def test_a_seal_is_read_only_for_its_own_room():
    sent = HandOverSeal.unpack(SEAL.pack(room=7), room=7)
    assert (sent.parts, fault_in(SEAL, sent), vouches_for_the_bytes(SEAL, sent)) == (SEAL.parts, None, True)
    assert HandOverSeal.unpack(SEAL.pack(room=7), room=8) is None
    assert HandOverSeal.unpack([0] * 7, room=0) is None


@pytest.mark.parametrize(
    ("changes", "fault", "vouches"),
    [
        ({"owner": 1}, Reason.FOREIGN_ARRIVAL, True),
        ({"tokens": 1}, Reason.FOREIGN_ARRIVAL, True),
        ({"model": 1}, Reason.STALE_WEIGHTS, True),
        ({"tokens": 0, "model": 0}, None, True),
        ({"attention": KV._replace(total=total_of(np.array([3, -2, 1])))}, Reason.ARRIVAL_CHANGED, True),
        ({"draft": DRAFT._replace(total=0)}, Reason.ARRIVAL_CHANGED, True),
        ({"attention": SealedPart(form_of("other heads"), 0)}, None, False),
        ({"draft": SealedPart(form_of("other heads"), 0)}, None, False),
        ({"draft": ABSENT}, None, True),
    ],
)
def test_what_each_difference_means(changes, fault, vouches):
    sent = SEAL._replace(**changes)
    assert (fault_in(SEAL, sent), vouches_for_the_bytes(SEAL, sent)) == (fault, vouches)


def test_a_state_that_the_sender_did_not_check_is_unverified():
    assert not vouches_for_the_bytes(SEAL._replace(state=KV), SEAL)
