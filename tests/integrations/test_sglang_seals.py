"""The seal of a hand-over, which needs no engine."""

import json
import pkgutil
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from kvcanary import KVView, Reason
from kvcanary.integrations import sglang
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
from kvcanary.serving.recompute import LayerGroup

KV, DRAFT = SealedPart(form_of("kv"), total_of(np.array([1, -2, 3]))), SealedPart(form_of("draft"), -5)
SEAL = HandOverSeal(word_of(("", "tenant", None)), 1234, -77, KV, ABSENT, DRAFT)


def test_version_1_stays_as_it_is():
    assert SEAL.pack(room=7) == [-3324725305725983032, 1234, -77, 1558298247629383721, 2764605667465384810, 0, -5]


def seal_of_the_sample(monkeypatch):
    """What a worker makes of the hand-over that release 0.3.0 sealed in seal-v1.json. Never change these values."""
    for module in pkgutil.iter_modules(sglang.__path__):  # they import SGLang
        if module.name not in ("hand_overs", "seals"):
            monkeypatch.setitem(sys.modules, f"{sglang.__name__}.{module.name}", mock.MagicMock())
    sealer_type = runpy.run_path(f"{sglang.__path__[0]}/hand_overs.py", run_name=f"{sglang.__name__}.copy")["Sealer"]
    groups = {
        name: LayerGroup(name, [(layer, KVView(torch.zeros(8, 2, 4 + layer).half()))], name == "states", first_head=2)
        for layer, name in enumerate(["full", "window", "states", "draft"])
    }
    found = mock.Mock(attention_pools=["full", "window"], **{name: name for name in groups})
    batches = mock.Mock(found=found, scheduler=mock.Mock(window=lambda: 3))
    identity = {"salt": ("a key", "a tenant", "an adapter"), "tokens": list(range(100, 108)), "has_media": False}
    arrivals = mock.Mock(identity_of=lambda request: identity, model=lambda: bytes(range(32)))
    sealer = sealer_type(batches, {}, mock.Mock(groups=groups), arrivals, mock.Mock(), mock.Mock())
    fingerprints = dict(zip(["full", "window", "draft"], np.arange(-9, 9).reshape(3, 6), strict=True))
    return sealer.seal(None, mock.Mock(by_position=fingerprints, of_state=np.array([77])), range(1, 6))


def test_the_sample_of_a_whole_seal_still_vouches_for_the_same_hand_over(monkeypatch):
    sample = json.loads((Path(__file__).parents[1] / "samples/seal-v1.json").read_text())
    found, sent = seal_of_the_sample(monkeypatch), HandOverSeal.unpack(sample["words"], sample["room"])
    assert sent == found._replace(owner=found.owner % (1 << 32))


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
