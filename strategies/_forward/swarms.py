"""Random wide cases. Each turns most features off, so that those that it keeps come up often and meet each other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from random import Random
from typing import Any, get_args

from hypothesis import strategies as st

from kvcanary.records import WHOLE_ROW_BYTES

from .batch_fields import Convention
from .batches import TILE_EDGES
from .kv_layouts import DTYPES, KVLayout, LayerCase
from .origin import NEAR, Origin
from .spelling import SLIP_VARIANTS, Spelling
from .wide import ALL_DAMAGE, NO_KV, Member, WideCase

_ORDERS = ["pthd", "phtd"] * 24 + list(map("".join, permutations("pthd")))
# These can take tokens from the requests after them, which are then not judged.
SHIFTING = ("bad_length", "huge_extend_len")


def _some(random: Random, options: Sequence[Any]) -> list[Any]:
    return random.sample(options, min(len(options), 1 << random.randrange(len(options).bit_length() + 1)))


def _length(random: Random, most: int) -> int:
    edges = [edge * times + off for edge in TILE_EDGES for times in (1, 2) for off in (-1, 0, 1) if edge * times < most]
    return random.choice(edges) if edges and random.random() < 0.4 else random.randint(0, most)


def _layout(random: Random) -> KVLayout:
    def layer() -> LayerCase:
        shape = random.randint(1, 3), random.choice([4, 8, 16, random.randint(1, 20)])
        slack = [random.choice([0] * 6 + [1, 2, 4]) for _ in range(2)]
        return LayerCase(random.choice(list(DTYPES)), *shape, random.choice(_ORDERS), *slack)

    layers = (layer(),) * random.randint(0, 1) + (layer(),) * random.choice([1, 2, 2, 3, 7])
    return KVLayout(layers, random.choice([1, 2, 4, 6, 16]), random.getrandbits(32))


def _with_a_long_layer(random: Random, layout: KVLayout) -> KVLayout:
    """One layer, whatever its type and strides, grows past the length from which a state is sampled."""
    layers = list(layout.layers[:4])
    layer = random.choice(layers)
    head_dim = WHOLE_ROW_BYTES // (layer.heads * DTYPES[layer.dtype].itemsize) + random.randint(1, 40)
    layers.insert(random.randint(0, len(layers)), replace(layer, head_dim=head_dim))
    return replace(layout, layers=tuple(layers))


def _spelling(random: Random, slot_table: bool) -> Spelling:
    form: Any = random.choice(["table", "list", "states", *["ring"] * slot_table])
    window = random.choice([None, random.randint(1, 12)])
    flags = {name: random.random() < 0.5 for name in ("cumulative", "rows", "carried_rows", "early")}
    ring_size = (window or 1) + random.randint(0, 4)
    return Spelling(form, window=window, ring_size=ring_size, carried=random.choice([0, 1, 3]), **flags)


def _seldom(random: Random, value: Any, otherwise: Any = None, odds: float = 0.2) -> Any:
    return value if random.random() < odds else otherwise


def _setting(random: Random, longest: int, kv: KVLayout) -> WideCase:
    """All but the members, and what depends on them."""
    seldom = partial(_seldom, random)
    page_size, convention = random.choice([1, 1, 2, 3, 4, 16]), random.choice(get_args(Convention))
    spelling = seldom(_spelling(random, page_size == 1 or convention == "sglang"))
    window = None if spelling else seldom(random.randint(1, longest + page_size + 3), odds=0.3)
    padding = seldom(random.randint(1, 20), 0)
    return WideCase(
        (),
        kv,
        page_size,
        window,
        ring=window is not None and seldom(True, False, 0.5),
        trailing_padding=padding,
        stray_padding=seldom(random.randint(0, padding), 0),
        spare_slots=seldom(random.randrange(page_size), 0),
        convention=convention,
        int32=seldom(True, False, 0.4),
        split_pages=seldom(True, False),
        spelling=spelling,
        step=seldom(random.getrandbits(41), random.randrange(100)),
        on_overflow=seldom("skip", "rotate"),
        track_allocations=seldom(False, True, 0.3),
        check_finite=seldom(False, True),
        poison=seldom(False, True, 0.3),
        programs=seldom(random.choice([1, 2, 3, 7, 40]), odds=0.4),
        small_tiles=longest < 30 and seldom(True, False, 0.3),
        seed=random.getrandbits(32),
    )


def _members(random: Random, setting: WideCase, size: int, longest: int, newest: int) -> list[Member]:
    seldom = partial(_seldom, random)
    possible = [kind for kind in ALL_DAMAGE if kind not in SHIFTING and setting.allows(Member(damage=kind))]
    kinds = _some(random, possible) * 4 + seldom([None], [], 0.5)
    trees = seldom([None, "chain", "bushy", "deep", "star"], [None])
    slips = seldom([None, *SLIP_VARIANTS], [None], 0.5 * bool(setting.spelling))
    odds = {name: seldom(0.3, 0, 0.4) for name in ("padding", "undigested", "hits", "empty")}
    odds |= {name: seldom(0.5, 0, 0.5 * bool(setting.spelling)) for name in ("read_from", "pinned")}
    decode = seldom(random.randint(1, newest))

    def member(kind: str | None) -> Member:
        prefix = seldom(0, _length(random, longest), odds["empty"])
        extend = decode or seldom(0, _length(random, newest), odds["empty"])
        return Member(
            prefix,
            extend,
            kind,
            place=random.choice([0, max(0, prefix - 1), max(0, extend - 1), _length(random, longest + newest)]),
            variant=random.randrange(360),
            layer=random.randrange(8),
            byte=random.randrange(512),
            hits=seldom(random.randint(2, 5), 1, odds["hits"]),
            digest=random.random() >= odds["undigested"],
            padding=random.random() < odds["padding"] / 3,
            tree=random.choice(trees),
            read_from=seldom(random.randint(0, prefix + 1), 0, odds["read_from"]),
            pinned_len=seldom(random.randint(0, prefix + 1), 0, odds["pinned"]),
            slip=random.choice(slips),
        )

    return [member(random.choice(kinds)) for _ in range(size)] + seldom([member(random.choice(SHIFTING))], [])


def swarm(most_members: int, random: Random) -> WideCase:
    seldom = partial(_seldom, random)
    kv = seldom(_layout(random), NO_KV, 0.3)
    longest = random.choice([3, 6, 12] if kv.layers else [3, 3, 8, 20, 40, 300, 1100])
    newest = random.choice([1, 1, 3, 6] if kv.layers else [1, 1, 1, 3, 6, 20, 280])
    size = max(2, most_members * 40 // (40 + (longest + 3 * newest) // 8) >> random.randrange(2))
    setting = _setting(random, longest + newest, kv)
    if setting.spelling and setting.spelling.form == "states" and seldom(True, False, 0.5):
        setting = replace(setting, kv=_with_a_long_layer(random, _layout(random)))
        size, longest, newest = 2, 2, 1
    members = _members(random, setting, size, longest, newest)
    entries = sum(each.prefix_len for each in members)
    far = Origin(page=(1 << 16) - random.randrange(size))
    if setting.sliding_window:
        far = replace(far, position=random.randrange(1 << 14))
    elif not setting.spelling:
        far = replace(far, row=random.randrange(1 << 12))
    return replace(
        setting,
        members=tuple(members),
        origin=seldom(far, NEAR, 0.05),
        second_batch=seldom(random.randrange(size), 0),
        verify_budget=seldom(random.randint(1, entries + 1), odds=0.1),
        audit_budget=seldom(random.randint(0, entries + 1), odds=0.1 * bool(kv.layers)),
    )


def swarms(most_members: int = 150) -> st.SearchStrategy[WideCase]:
    return st.randoms(use_true_random=True).map(partial(swarm, most_members))
