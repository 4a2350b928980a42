"""Random steps with many victims. Each turns most features off, so that those that it keeps come up often and meet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from random import Random
from typing import Any, get_args

from kvcanary.records import WHOLE_ROW_BYTES

from .._forward.batch_fields import Convention
from .._forward.batch_form import BatchForm
from .._forward.batches import TILE_EDGES
from .._forward.damage.registry import DAMAGE, SPECIAL_FORMS, Affects
from .._forward.kv_layouts import DTYPES, NO_KV, KVLayout, LayerCase
from .._forward.origin import NEAR, Origin
from .._forward.step_case import Damage, RequestGroup, StepCase

_ORDERS = ["pthd", "phtd"] * 24 + list(map("".join, permutations("pthd")))


def random_step(most_requests: int, random: Random) -> StepCase:
    """With up to `most_requests` groups of requests: fewer, if they are long."""
    seldom = partial(_seldom, random)
    kv = seldom(_layout(random), NO_KV, 0.3)
    longest = random.choice([3, 6, 12] if kv.layers else [3, 3, 8, 20, 40, 300, 1100])
    newest = random.choice([1, 1, 3, 6] if kv.layers else [1, 1, 1, 3, 6, 20, 280])
    size = max(2, most_requests * 40 // (40 + (longest + 3 * newest) // 8) >> random.randrange(2))
    setting = _setting(random, longest + newest, kv)
    if setting.form.kind == "states" and seldom(True, False, 0.4):
        setting = replace(setting, kv=_with_a_long_layer(random, _layout(random)))
        size, longest, newest = 2, 2, 1
    elif setting.form.kind != "states" and longest < 40 and seldom(True, False, 0.1):
        setting = replace(setting, opaque=_opaque_layout(random, setting.page_size), poison=False)
    requests = _requests(random, setting, size, longest, newest)
    entries = sum(each.prefix_len for each in requests)
    far = Origin(page=(1 << 16) - random.randrange(size))
    if setting.form.is_a_plain_table and not setting.has_ranges:
        more = {"position": random.randrange(1 << 14)} if setting.sliding_window else {"row": random.randrange(1 << 12)}
        far = replace(far, **more)
    return replace(
        setting,
        requests=tuple(requests),
        origin=seldom(far, NEAR, 0.05),
        second_batch=seldom(random.randrange(size), 0),
        verify_budget=seldom(random.randint(1, entries + 1), odds=0.1),
        audit_budget=seldom(random.randint(0, entries + 1), odds=0.1) if kv.layers else None,
    )


def _seldom(random: Random, value: Any, otherwise: Any = None, odds: float = 0.2) -> Any:
    return value if random.random() < odds else otherwise


def _some(random: Random, options: Sequence[Any]) -> list[Any]:
    """A sample whose size is as likely to be 1 or 2 as to be half or all."""
    return random.sample(options, min(len(options), 1 << random.randrange(len(options).bit_length() + 1)))


def _length(random: Random, most: int) -> int:
    edges = [edge * times + off for edge in TILE_EDGES for times in (1, 2) for off in (-1, 0, 1) if edge * times < most]
    return random.choice(edges) if edges and random.random() < 0.4 else random.randint(0, most)


def _layout(random: Random) -> KVLayout:
    def layer() -> LayerCase:
        shape = random.randint(1, 3), random.choice([4, 8, 16, random.randint(1, 20)])
        gap, offset = (random.choice([0] * 6 + [1, 2, 4]) for _ in range(2))
        return LayerCase(random.choice(list(DTYPES)), *shape, random.choice(_ORDERS), gap, offset)

    layers = (layer(),) * random.randint(0, 1) + (layer(),) * random.choice([1, 2, 2, 3, 7])
    return KVLayout(layers, random.choice([1, 2, 4, 6, 16]), random.getrandbits(32))


def _with_a_long_layer(random: Random, layout: KVLayout) -> KVLayout:
    """One layer, whatever its type and strides, grows past the length from which a state is sampled."""
    layers = list(layout.layers[:4])
    layer = random.choice(layers)
    head_dim = WHOLE_ROW_BYTES // (layer.heads * DTYPES[layer.dtype].itemsize) + random.randint(1, 40)
    layers.insert(random.randint(0, len(layers)), replace(layer, head_dim=head_dim))
    return replace(layout, layers=tuple(layers))


def _opaque_layout(random: Random, page_size: int) -> KVLayout:
    layout = _layout(random)
    own_size = random.choice([page_size, *(size for size in range(1, page_size) if page_size % size == 0)])
    return replace(layout, layers=layout.layers[:2], page_size=own_size)


def _plain_addressing(random: Random, form: BatchForm, page_size: int, longest: int) -> dict[str, Any]:
    window = _seldom(random, random.randint(1, longest + page_size + 3), odds=0.3)
    ring = window is not None and random.random() < 0.5
    return {"form": form, "page_size": page_size, "sliding_window": window, "ring": ring}


def _other_addressing(random: Random, form: BatchForm, page_size: int) -> dict[str, Any]:
    """Another form than a plain table, or one with ranges. The one request stands for those that will have ranges."""
    flags: dict[str, Any] = {name: random.random() < 0.5 for name in ("cumulative", "rows", "carried_rows")}
    form = replace(form, carried=random.choice([0, 1, 3]), **flags)
    kind: Any = random.choice(["table", "list", "states", "ring"])
    fields: dict[str, Any] = {"calls": random.choice(["step", "early"])}
    if kind == "states":
        every, zeroed = random.choice([None, 1, 2]), random.random() < 0.5
        return fields | {"form": replace(form, kind=kind, checkpoint_every=every, zeroed=zeroed), "page_size": 1}
    window = random.choice([None, random.randint(1, 12)])
    read_from, pinned_len = (random.choice([None, 0]) for _ in range(2))
    fields |= {"page_size": page_size, "requests": (RequestGroup(read_from=read_from, pinned_len=pinned_len),)}
    if kind != "ring":
        return fields | {"form": replace(form, kind=kind), "sliding_window": window}
    ring_size = (window or 1) + random.randint(0, 4)
    form = replace(form, ring_size=ring_size, window_given=window is not None)
    return fields | {"form": form, "sliding_window": window or ring_size, "ring": True}


def _setting(random: Random, longest: int, kv: KVLayout) -> StepCase:
    """All but the requests, and what depends on them."""
    seldom = partial(_seldom, random)
    form = BatchForm(table_int32=random.random() < 0.5, table_slack=random.randrange(3))
    page_size = random.choice([1, 1, 2, 3, 4, 16])
    if random.random() < 0.25:
        addressing = _other_addressing(random, form, page_size)
    else:
        addressing = _plain_addressing(random, form, page_size, longest)
    padding = seldom(random.randint(1, 20), 0)
    return StepCase(
        addressing.pop("requests", ()),
        **addressing,
        kv=kv,
        trailing_padding=padding,
        stray_padding=seldom(random.randint(0, padding), 0),
        spare_slots=seldom(random.randrange(addressing["page_size"]), 0),
        convention=random.choice(get_args(Convention)),
        int32=seldom(True, False, 0.4),
        split_pages=seldom(True, False),
        step=seldom(random.getrandbits(41), random.randrange(100)),
        on_overflow=seldom("skip", "rotate"),
        track_allocations=seldom(False, True, 0.3),
        check_finite=seldom(False, True),
        check_unowned=seldom(random.choice([False, "tails"]), True, 0.3),
        check_state_writes=seldom(False, True),
        poison=seldom(False, True, 0.3),
        programs=seldom(random.choice([1, 2, 3, 7, 40]), odds=0.4),
        small_tiles=longest < 30 and seldom(True, False, 0.3),
        seed=random.getrandbits(32),
    )


def _requests(random: Random, setting: StepCase, size: int, longest: int, newest: int) -> list[RequestGroup]:
    seldom = partial(_seldom, random)
    possible = [kind for kind in DAMAGE if setting.allows(Damage(kind))]
    contained = [kind for kind in possible if DAMAGE[kind].affects is Affects.VICTIM]
    of_the_form = [kind for kind in contained if DAMAGE[kind].needs & SPECIAL_FORMS]
    kinds = _some(random, contained) * 4 + seldom([None], [], 0.5)
    second_kinds = seldom([None, *of_the_form], [None], 0.5)
    trees = seldom([None, "chain", "bushy", "deep", "star"], [None])
    odds = {name: seldom(0.3, 0, 0.4) for name in ("padding", "undigested", "hits", "empty")}
    decode = seldom(random.randint(1, newest))
    ranged = setting.requests[0] if setting.requests else RequestGroup()

    def damage(kind: str, prefix: int, extend: int) -> Damage:
        return Damage(
            kind,
            place=random.choice([0, max(0, prefix - 1), max(0, extend - 1), -1, _length(random, longest + newest)]),
            variant=random.randrange(360),
            layer=random.randrange(8),
            byte=random.randrange(512),
            hits=seldom(random.randint(2, 5), 1, odds["hits"]),
            value=random.randint(-2, 20),
        )

    def group(*kinds: str | None) -> RequestGroup:
        prefix = seldom(0, _length(random, longest), odds["empty"])
        extend = decode or seldom(0, _length(random, newest), odds["empty"])
        read_from, pinned_len = (seldom(random.randint(0, prefix + 1), 0, 0.5) for _ in range(2))
        return RequestGroup(
            prefix,
            extend,
            tuple(damage(kind, prefix, extend) for kind in kinds if kind),
            digest=random.random() >= odds["undigested"],
            padding=random.random() < odds["padding"] / 3,
            tree=random.choice(trees),
            read_from=None if ranged.read_from is None else read_from,
            pinned_len=None if ranged.pinned_len is None else pinned_len,
        )

    groups = [group(random.choice(kinds), random.choice(second_kinds)) for _ in range(size)]
    # One that may spoil other requests comes last, or few of the others could be judged.
    spreading = [kind for kind in possible if kind not in contained]
    spreading += [kind for kind in spreading if DAMAGE[kind].affects is Affects.LATER_REQUESTS] * 3
    return groups + seldom([group(random.choice(spreading))], [], 0.25)
