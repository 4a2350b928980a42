"""Makes planned cases. What a plan leaves open comes from the campaign's seed."""

from collections.abc import Iterable
from random import Random
from typing import Any

import torch

from kvcanary.backend import FINITE_DTYPES

from ..._forward.kv_layouts import DTYPES, KVLayout, LayerCase
from ..._forward.scene import Need
from ..._forward.swarms import SHIFTING
from ..._forward.wide import ALL_DAMAGE, Member, WideCase
from ..oracles.tunings import tuning_for

# Each is seen by one term of the fast check and by nothing else, so a gap in that check cannot hide behind another.
LONE_FLAWS = ("spliced_prefix", "freed_slot")
FLOATS = [name for name, dtype in DTYPES.items() if dtype in FINITE_DTYPES]
STRICT: dict[str, Any] = {"track_allocations": True, "check_finite": True, "poison": True}


def around(*edges: int) -> list[int]:
    return sorted({edge + off for edge in edges for off in (-1, 0, 1) if edge + off >= 0})


class Planner:
    def __init__(self, random: Random, device: torch.device) -> None:
        self.random, self.on_gpu = random, device.type == "cuda"
        self.tuning, self.small = tuning_for(device), tuning_for(device, small_tiles=True)

    def case(self, members: Iterable[Member], kv: Iterable[LayerCase] = (), **options: Any) -> WideCase:
        """What `options` leave open is drawn. An odd seed gives the table the width of the other tensors."""
        random = self.random
        layout = KVLayout(tuple(kv), options.pop("kv_page_size", random.choice([1, 2, 4])), random.getrandbits(32))
        drawn: dict[str, Any] = {
            "convention": random.choice(["plain", "vllm", "sglang"]),
            "int32": random.random() < 0.5,
        }
        drawn |= {"step": random.randrange(2**33, 2**41), "seed": random.getrandbits(32)}
        return WideCase(tuple(members), layout, **drawn | options)

    def victim(self, kind: str | None, prefix: int, extend: int, place: int | None = None, **more: Any) -> Member:
        draw = self.random.randrange
        drawn: dict[str, Any] = {"variant": draw(360), "layer": draw(8), "byte": draw(64), "digest": draw(3) > 0}
        return Member(prefix, extend, kind, draw(max(prefix, extend, 1)) if place is None else place, **drawn | more)

    def catalogue(self, every_variant: bool, trees: bool = False, **more: Any) -> list[Member]:
        """No victim in it changes where the next one's tokens lie."""
        draw, members = self.random.randint, []
        for kind, damage in ALL_DAMAGE.items():
            variants = range(damage.variants) if every_variant else [draw(0, damage.variants - 1)]
            if kind in SHIFTING:
                harmless = range(3 if kind == "bad_length" else 1)
                members += [self.victim(kind, draw(0, 5), 0, variant=variant) for variant in harmless]
            elif trees or Need.TREE not in damage.needs:
                members += [self.victim(kind, draw(1, 9), draw(1, 3), variant=each, **more) for each in variants]
        members += [Member(draw(0, 3), draw(0, 2), digest=index > 2, padding=index > 5) for index in range(8)]
        return self.random.sample(members, len(members))

    def twins(self) -> list[LayerCase]:
        return [LayerCase(self.random.choice(FLOATS), 2, 8)] * 2
