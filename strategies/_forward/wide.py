"""One step with many victims. A launch is nearly free in its width, and a failure shrinks to those that matter."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from kvcanary import Batch, Canary, StateBatch, validation
from kvcanary.backend import FINITE_DTYPES
from kvcanary.validation import bounded_field

from .._fields import at_most, check_types
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import MAX_LENGTH, MAX_REQUESTS, Convention, RequestCase
from .damage import DAMAGE
from .kv_layouts import DTYPES, KVLayout
from .origin import NEAR, Origin
from .scene import Blame, Need, Scene
from .spelling import Slip, Spelling
from .stage import AnyBatch, Edit, Stage
from .subtle_damage import SUBTLE_DAMAGE

ALL_DAMAGE = DAMAGE | SUBTLE_DAMAGE
NO_KV = KVLayout(())
_MAX_HITS = 1 << 17
_PER_REQUEST = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "prefix_digests")
_PER_TOKEN = ("input_ids", "out_cache_loc", "positions", "expected_tokens", "parents")


@dataclass(frozen=True)
class Member:
    """Requests of a `WideCase`. A victim grows to what its damage needs, or stays healthy if the batch cannot have it.

    Args:
        prefix_len, extend_len, digest, padding: As in `RequestCase`.
        damage: The name of a kind, or None.
        place: Which entry is hit, among those that are read; or which new token. Like the next three, it wraps.
        variant, layer, byte: Which form the damage takes, and where in a slot's KV.
        hits: In how many places in a row, each time with the next variant and in the next word of KV.
        count: How many such requests follow each other.
        tree: The shape of a draft tree.
        read_from, pinned_len, slip: With a `Spelling`: its range, and what is wrong with how it is spelled.
    """

    prefix_len: int = 0
    extend_len: int = 0
    damage: str | None = None
    place: int = 0
    variant: int = 0
    layer: int = 0
    byte: int = 0
    hits: int = 1
    count: int = 1
    digest: bool = True
    padding: bool = False
    tree: Literal["chain", "bushy", "deep", "star"] | None = None
    read_from: int = 0
    pinned_len: int = 0
    slip: Slip | None = None

    def __post_init__(self) -> None:
        if self.damage is not None:
            validation.choice("damage", self.damage, ALL_DAMAGE)
        for name in ("prefix_len", "extend_len", "place", "variant", "layer", "byte", "read_from", "pinned_len"):
            bounded_field(name, getattr(self, name), 0, MAX_LENGTH)
        bounded_field("hits", self.hits, 1, _MAX_HITS)
        bounded_field("count", self.count, 1, MAX_REQUESTS)


class Role(NamedTuple):
    """A victim, with its index in the batch and its stranger's."""

    member: Member
    request: int
    stranger: int


class Cast(NamedTuple):
    healthy: BatchCase  # the step's requests, and after them strangers that are only read from
    members: list[Member]  # of each request in the step
    victims: list[Role]


_EXTRA = Member()


@functools.lru_cache(maxsize=4096)
def _request(prefix: int, extend: int, padding: bool, salt: int, digest: bool, tree: str | None) -> RequestCase:
    random, back = Random(extend), {"chain": 1, "deep": 3}.get(tree or "", extend)
    parents = tuple(random.randrange(max(-1, index - back), index) for index in range(extend)) if tree else None
    if tree == "star":
        parents = (-1, *[0] * extend)[:extend]
    return RequestCase(prefix, extend, padding, False, salt, digest, parents)


@saved_as("wide batches")
@dataclass(frozen=True)
class WideCase:
    """A step whose requests are `members`.

    Args:
        members: In the order of the batch. A victim that needs a culprit is followed by two more requests.
        kv: The pool's layers.
        page_size, sliding_window, ring, trailing_padding, convention, int32, seed: As in `BatchCase`.
        stray_padding: How many of the last padding tokens write to a spare slot.
        spare_slots: At the pool's end, where they can cut a page short.
        origin: How far into the pool, the table and its requests the batch lies.
        split_pages: Whether the KV's token dimension is split in two.
        spelling: Another way to give the batch. Then the reference alone says what the victims are due.
        second_batch: Without one, the index of the request that begins another batch of the same step, or 0.
        step: How many came before.
        verify_budget, audit_budget: In entries. None is no limit.
        on_overflow, track_allocations, check_finite, poison: As in `Canary`.
        programs: In each launch that has a fixed grid. None leaves it to the device.
        small_tiles: Whether the kernels' tiles are shrunk, where that needs no compiling.
    """

    members: tuple[Member, ...] = at_most(MAX_REQUESTS)
    kv: KVLayout = NO_KV
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False
    trailing_padding: int = 0
    stray_padding: int = 0
    spare_slots: int = 0
    convention: Convention = "plain"
    int32: bool = False
    origin: Origin = NEAR
    split_pages: bool = False
    spelling: Spelling | None = None
    second_batch: int = 0
    step: int = 0
    verify_budget: int | None = None
    audit_budget: int | None = None
    on_overflow: Literal["rotate", "skip"] = "rotate"
    track_allocations: bool = False
    check_finite: bool = False
    poison: bool = False
    programs: int | None = None
    small_tiles: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("the number of requests", sum(each.count for each in self.members), 0, MAX_REQUESTS)
        hits = sum(each.count * each.hits for each in self.members if each.damage)
        bounded_field("the number of hits", hits, 0, _MAX_HITS)
        tokens = sum(each.count * each.extend_len for each in self.members)
        bounded_field("the number of new tokens", tokens, 0, 4 * MAX_LENGTH)
        bounded_field("stray_padding", self.stray_padding, 0, self.trailing_padding)
        bounded_field("spare_slots", self.spare_slots, 0, self.page_size)
        bounded_field("second_batch", self.second_batch, 0, MAX_REQUESTS)
        bounded_field("step", self.step, 0, 2**62)
        for name, least in (("verify_budget", 1), ("audit_budget", 0), ("programs", 1)):
            if (value := getattr(self, name)) is not None:
                bounded_field(name, value, least, 2**40)
        if self.spelling and (self.sliding_window or replace(self.origin, page=0)):
            raise validation.error("a spelling needs a near table, and has its own window")
        if self.spelling and self.spelling.form == "ring" and self.convention != "sglang":
            bounded_field("page_size, in a ring that is spelled,", self.page_size, 1, 1)
        self.kv._check_size(self.cast.healthy._most_slots)
        self.origin.check(self.cast.healthy)

    @functools.cached_property
    def cast(self) -> Cast:
        players: list[Member] = []
        requests: list[RequestCase] = []
        victims: list[tuple[Member, int, Need]] = []
        for member in self.members:
            needs = ALL_DAMAGE[member.damage].needs if member.damage else Need.NOTHING
            planted = self.allows(member)
            group = self._requests(member, needs if planted else Need.NOTHING)
            if planted:
                victims += [(member, len(requests) + copy * len(group), needs) for copy in range(member.count)]
            requests += group * member.count
            players += [member, *[_EXTRA] * (len(group) - 1)] * member.count
        size, strangers, roles = len(requests), dict[int, int](), []
        for member, index, needs in victims:
            stranger = index + (Need.CULPRIT in needs)
            if Need.STRANGER in needs:
                stranger = strangers.setdefault(requests[index].prefix_len, size + len(strangers))
            roles.append(Role(member, index, stranger))
        requests += [_request(prefix, 0, False, 1, True, None) for prefix in strangers]
        shared = ("page_size", "sliding_window", "ring", "trailing_padding", "convention", "int32", "seed")
        options = {name: getattr(self, name) for name in shared}
        return Cast(BatchCase(tuple(requests), vocab_size=2**32 - 1, **options), players, roles)

    def _entries_needed(self, needs: Need) -> int:
        return self.page_size + 2 if Need.PAGES in needs else 2 if Need.LINK in needs else int(Need.ENTRY in needs)

    def allows(self, member: Member) -> bool:
        """Whether it is a victim in this batch."""
        if member.damage is None:
            return False
        layers, needs = self.kv.layers, ALL_DAMAGE[member.damage].needs
        layer = layers[member.layer % len(layers)] if layers else None
        lacking = {
            Need.PLAIN_TABLE: self.ring,
            Need.SLOT_TABLE: self.page_size > 1 and self.convention != "sglang",
            Need.KV: not layer,
            Need.WORDS: not layer or layer._row_bytes < 4,
            Need.FLOATS: not layer or DTYPES[layer.dtype] not in FINITE_DTYPES,
            Need.LIKE_LAYERS: len(layers) < 2 or layers[-1] != layers[-2] or layers[-1]._row_bytes < 8,
        }
        fits = self._entries_needed(needs) < (self.sliding_window or MAX_LENGTH)
        return fits and not member.padding and not any(need in needs for need, lacks in lacking.items() if lacks)

    def _requests(self, member: Member, needs: Need) -> list[RequestCase]:
        window = (self.sliding_window or 0) * bool(self.origin.position)
        lengths = (
            max(member.prefix_len, self._entries_needed(needs), window),
            max(member.extend_len, int(Need.TOKEN in needs)),
        )
        digest, tree = member.digest or Need.DIGEST in needs, member.tree or ("chain" if Need.TREE in needs else None)
        victim = _request(*lengths, member.padding, 0, digest, tree)
        if Need.CULPRIT not in needs:
            return [victim]
        return [victim, _request(*lengths, False, 1, True, tree), _request(0, 1, True, 0, True, None)]

    def shows(self, damage: str) -> bool:
        """Whether the canary's options are those under which this kind must be reported."""
        tracked = self.track_allocations and self.origin.can_be_swept(self.cast.healthy)
        off = {Need.TRACKING: not tracked, Need.FINITE_CHECK: not self.check_finite, Need.POISON: not self.poison}
        unlimited = self.verify_budget is self.audit_budget is self.spelling is None
        return unlimited and not any(need in ALL_DAMAGE[damage].needs for need, lacks in off.items() if lacks)

    def may_slip(self) -> bool:
        """Whether the spelling itself may be at fault, for any request."""
        overruns = self.spelling and self.spelling.form == "ring" and any(each.read_from for each in self.members)
        return bool(overruns or (self.spelling and any(each.slip for each in self.members)))

    def stage(self, device: torch.device) -> Stage:
        spare = self.spare_slots or int(self.stray_padding > 0)
        stage = Stage(self.cast.healthy, self.kv, device, self.origin, spare, self.split_pages)
        stage.batch = _part(stage.batch, slice(len(self.cast.members)), slice(None))
        if self.spelling and self.spelling.form == "states":
            history = stage.tensors.history
            past = {name: getattr(history, name) for name in (*_PER_REQUEST, *_PER_TOKEN)}
            stage.tensors = replace(stage.tensors, history=StateBatch(state_slots=history.prefix_lens - 1, **past))  # type: ignore[arg-type]
        stage.options |= {name: getattr(self, name) for name in ("on_overflow", "check_finite", "poison")}
        stage.options["track_allocations"] = self.track_allocations and self.origin.can_be_swept(self.cast.healthy)
        slot_bytes = sum(view.row_bytes for view in stage.kv)
        stage.options["kv_audit_bytes"] = 1 << 50 if self.audit_budget is None else self.audit_budget * slot_bytes
        if self.verify_budget is not None:
            capacities = replace(stage.options["capacities"], per_forward_verify_capacity=self.verify_budget)
            stage.options["capacities"] = capacities
        return stage

    def batches(self, stage: Stage) -> list[AnyBatch]:
        """Those of the step, from a stage on the CPU."""
        healthy, members, _ = self.cast
        if self.spelling:
            return [self.spelling.spell(stage, members)]
        if not 0 < (cut := self.second_batch) < len(members):
            return [stage.batch]
        token = sum(request.extend_len for request in healthy.requests[:cut])
        return [_part(stage.batch, slice(cut), slice(token)), _part(stage.batch, slice(cut, None), slice(token, None))]

    def plant(self, stage: Stage, calls: "Calls") -> list[tuple[Role, Blame]]:
        """Damage a stage on the CPU, and the records in `calls`. What is freed and allocated is only noted there."""
        blamed: list[tuple[Role, Blame]] = []
        edits: list[Edit] = []
        for role in self.cast.victims:
            member, damage, blames = role.member, ALL_DAMAGE[role.member.damage or ""], []
            request = stage.case.requests[role.request]
            places = request.extend_len if Need.TOKEN in damage.needs else request.prefix_len
            if damage.needs & (Need.ENTRY | Need.TOKEN):
                places = min(places, (self.sliding_window or MAX_LENGTH) - 1) or 1
            else:
                places = member.hits
            for hit in range(min(member.hits, places) if damage.repeats else 1):
                scene = Scene(stage, role.request, role.stranger, _Aim(member, hit), member.layer)
                blames.append(damage(scene, calls))
                edits += scene.edits
            blamed.append((role, blames[0]._replace(slots=frozenset().union(*(each.slots for each in blames)))))
        stage.edit(edits)
        if self.stray_padding:
            stage.batch.out_cache_loc[-self.stray_padding :] = stage.used[-1]
        return blamed


def _part(batch: Batch, requests: slice, tokens: slice) -> Batch:
    cuts = dict.fromkeys(_PER_REQUEST, requests) | dict.fromkeys(_PER_TOKEN, tokens)
    return replace(batch, **{name: x[cut] for name, cut in cuts.items() if (x := getattr(batch, name)) is not None})


class _Aim:
    """Dice that fall as a member says."""

    def __init__(self, member: Member, hit: int) -> None:
        self._variant = member.variant + hit
        place, byte = member.place + hit, member.byte + 4 * hit + (hit + hit // 4) % 4
        self._aims = {"entry": place, "token": place, "layer": member.layer, "byte": byte}

    def pick(self, what: str, options: range) -> int:
        return options[self._aims[what] // options.step % len(options)] if what in self._aims else self.choose(options)

    def choose(self, options: Sequence[Any]) -> Any:
        self._variant, index = divmod(self._variant, len(options))
        return options[index]


class Calls:
    """Lends damage a canary's records, and gathers what it frees and allocates into one call of each."""

    def __init__(self, canary: Canary) -> None:
        self.hot: np.ndarray = canary._pool.hot.numpy()
        self.cold: np.ndarray = canary._pool.cold.numpy()
        self._freed: list[int] = []
        self._allocated: list[int] = []

    def free(self, slots: torch.Tensor) -> None:
        self._freed += slots.tolist()

    def allocate(self, slots: torch.Tensor) -> None:
        self._allocated += slots.tolist()

    def make(self, stage: Stage, canary: Canary) -> None:
        canary.free(stage.slots(self._freed))
        canary.allocate(stage.slots(self._allocated))
