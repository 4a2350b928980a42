"""Makes planned cases. What a plan leaves open comes from the campaign's seed."""

from collections.abc import Iterable
from dataclasses import fields, replace
from random import Random
from typing import Any

import torch

from kvcanary.backend import FINITE_DTYPES

from ..._forward.batch_form import BatchForm
from ..._forward.damage.registry import DAMAGE, SPECIAL_FORMS, Affects, Need
from ..._forward.kv_layouts import DTYPES, KVLayout, LayerCase
from ..._forward.step_case import Damage, RequestGroup, StepCase
from ..oracles.tunings import tuning_for

# Each is seen by one term of the fast check and by nothing else, so a gap in that check cannot hide behind another.
LONE_FLAWS = ("spliced_prefix", "freed_slot")
FLOATS = [name for name, dtype in DTYPES.items() if dtype in FINITE_DTYPES]
# How many of these kinds' first variants leave later requests their own tokens, if the victim has no new ones.
UNSHIFTING_VARIANTS = {"bad_length": 3, "huge_extend_len": 1}
_OF_DAMAGE = [field.name for field in fields(Damage)]


def group(prefix: int = 0, extend: int = 0, kind: str | None = None, place: int = 0, **more: Any) -> RequestGroup:
    """Requests with at most one piece of damage. `more` has the other fields of both."""
    aim = {name: more.pop(name) for name in _OF_DAMAGE if name in more}
    return RequestGroup(prefix, extend, (Damage(kind, place, **aim),) if kind else (), **more)


def around(*edges: int) -> list[int]:
    return sorted({edge + off for edge in edges for off in (-1, 0, 1) if edge + off >= 0})


class CaseMaker:
    def __init__(self, random: Random, device: torch.device) -> None:
        self.random, self.on_gpu = random, device.type == "cuda"
        self.tuning, self.small = tuning_for(device), tuning_for(device, small_tiles=True)

    def case(self, requests: Iterable[RequestGroup], kv: Iterable[LayerCase] = (), **options: Any) -> StepCase:
        """`options` are the case's fields, `kv_page_size` and `table_int32`. What they leave open is drawn."""
        random = self.random
        layout = KVLayout(tuple(kv), options.pop("kv_page_size", random.choice([1, 2, 4])), random.getrandbits(32))
        table_int32 = options.pop("table_int32", random.random() < 0.5)
        form = replace(options.pop("form", BatchForm()), table_int32=table_int32, table_slack=random.randrange(3))
        drawn: dict[str, Any] = {
            "convention": random.choice(["plain", "vllm", "sglang"]),
            "int32": random.random() < 0.5,
            "step": random.randrange(2**33, 2**41),
            "seed": random.getrandbits(32),
        }
        return StepCase(tuple(requests), layout, form, **drawn | options)

    def victim(self, kind: str | None, prefix: int, extend: int, place: int | None = None, **more: Any) -> RequestGroup:
        """As `group` gives, but what `more` leaves open of its aim is drawn."""
        draw = self.random.randrange
        drawn: dict[str, Any] = {"variant": draw(360), "layer": draw(8), "byte": draw(64), "digest": draw(3) > 0}
        return group(prefix, extend, kind, draw(max(prefix, extend, 1)) if place is None else place, **drawn | more)

    def catalogue(self, every_variant: bool, **more: Any) -> list[RequestGroup]:
        """A victim of each kind that needs no special form and no drafts. None moves the next one's tokens."""
        draw, requests = self.random.randint, []
        for kind, damage in DAMAGE.items():
            variants = range(damage.variants) if every_variant else [draw(0, damage.variants - 1)]
            if damage.affects is not Affects.VICTIM:
                unshifting = range(UNSHIFTING_VARIANTS.get(kind, 0))
                requests += [self.victim(kind, draw(0, 5), 0, variant=variant) for variant in unshifting]
            elif not damage.needs & (SPECIAL_FORMS | Need.TREE):
                requests += [self.victim(kind, draw(1, 9), draw(1, 3), variant=each, **more) for each in variants]
        requests += [group(draw(0, 3), draw(0, 2), digest=index > 2, padding=index > 5) for index in range(8)]
        return self.random.sample(requests, len(requests))

    def twins(self) -> list[LayerCase]:
        return [LayerCase(self.random.choice(FLOATS), 2, 8)] * 2
