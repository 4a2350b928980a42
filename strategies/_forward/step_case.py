"""One step of an engine, healthy or damaged, as plain data. Every other case of one step is a way to make this one."""

import dataclasses
import functools
from dataclasses import dataclass, replace
from random import Random
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from kvcanary import validation
from kvcanary.backend import FINITE_DTYPES

from .._fields import Checked
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import MAX_CELLS, MAX_LENGTH, MAX_REQUESTS, Convention, Length, RequestCase
from .batch_form import BatchForm, Ranges
from .damage.registry import DAMAGE, Affects, Need
from .kv_layouts import DTYPES, NO_KV, KVLayout
from .origin import NEAR, Origin

MAX_HITS = 1 << 20
_MAX_REPEATED_HITS = 1 << 17
_PLAIN_TABLE = BatchForm()
_BATCH_FIELDS = [field.name for field in dataclasses.fields(BatchCase) if field.name != "requests"]
# One victim cannot have both a key and any of its value.
_CONTRADICTIONS = {
    Need.NO_PREFIX: Need.ENTRY | Need.LINK | Need.PAGES,
    Need.FORK: Need.TREE | Need.DRAFTS | Need.CULPRIT,
}

Wrapping = Annotated[int, Field(ge=-MAX_LENGTH, le=MAX_LENGTH)]
Steps = Annotated[int, Field(ge=0, le=2**62)]
TreeShape = Literal["chain", "bushy", "deep", "star"]


@dataclass(frozen=True)
class Damage(Checked):
    """What is done to a request. A victim grows to what its damage needs, or stays healthy if the batch cannot have it.

    Args:
        kind: The name of a function in `damage/`.
        place: Which position is hit, among those that are read; or which new token. Like the next three, it wraps.
        variant, layer, byte: Which form the damage takes, and where in a slot's KV.
        hits: In how many places in a row, each time with the next variant and in the next word of KV.
        value: For garbage.
    """

    kind: str
    place: Wrapping = 0
    variant: Length = 0
    layer: Wrapping = 0
    byte: Wrapping = 0
    hits: Annotated[int, Field(ge=1, le=MAX_HITS)] = 1
    value: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.choice("kind", self.kind, DAMAGE)

    @property
    def needs(self) -> Need:
        return DAMAGE[self.kind].needs


@dataclass(frozen=True)
class RequestGroup(Checked):
    """Some requests of a `StepCase` that are alike and follow each other.

    Args:
        prefix_len, extend_len, digest, padding, shares, salt: As in `RequestCase`.
        damage: What is done to each of them.
        count: How many there are.
        tree: A draft tree, by its shape or as `RequestCase.parents`.
        read_from, pinned_len: Their range. The batch has such a tensor if any of its requests has a value.
    """

    prefix_len: Length = 0
    extend_len: Length = 0
    damage: Annotated[tuple[Damage, ...], Field(max_length=1024)] = ()
    count: Annotated[int, Field(ge=1, le=MAX_REQUESTS)] = 1
    digest: bool = True
    padding: bool = False
    shares: bool = False
    salt: int | None = 0
    tree: TreeShape | tuple[int, ...] | None = None
    read_from: Length | None = None
    pinned_len: Length | None = None

    @classmethod
    def of(cls, request: RequestCase, **fields: Any) -> Self:
        same = {name: getattr(request, name) for name in ("prefix_len", "extend_len", "digest", "padding", "shares")}
        return cls(salt=request.salt, tree=request.parents, **same, **fields)


class Target(NamedTuple):
    """Damage that will be done, with the indices in the batch of its victim and of that one's stranger."""

    damage: Damage
    request: int
    stranger: int


class Expansion(NamedTuple):
    """A step's requests one by one, with its victims grown and joined by the requests that their damage needs."""

    healthy: BatchCase  # the step's requests, and after them strangers that are only read from
    ranges: Ranges
    size: int  # how many are the step's
    targets: list[Target]


@saved_as("healthy steps", "garbage indices", "wide batches", "planted faults", "ranges", "states")
@dataclass(frozen=True)
class StepCase(Checked):
    """One step, and the canary that checks it. It may have many victims: a launch is nearly free in its width.

    Args:
        requests: In the order of the batch.
        kv: The pool's layers.
        form: Which tensors describe the batch.
        opaque: More layers, which the canary is given as `opaque_kv`. Their page size must divide the batch's.
        page_size, sliding_window, ring, trailing_padding, convention, int32: As in `BatchCase`.
        positions, expected_tokens, vocab_size, seed: The same.
        stray_padding: How many of the last padding tokens write to a spare slot.
        spare_slots: At the pool's end, where they can cut a page short.
        origin: How far into the pool, the table and its requests the batch lies.
        split_pages: Whether the KV's token dimension is split in two.
        second_batch: With a plain table, the index of the request that begins another batch of the same step, or 0.
        calls: "step" is `Canary.step`, and "early" is that with `early=True`. "callbacks" are `write` and `verify`.
        step: How many came before.
        verify_budget, audit_budget: In entries. None is no limit.
        on_overflow, track_allocations, check_finite, check_unowned, check_state_writes, poison: As in `Canary`.
        programs: In each launch that has a fixed grid. None leaves it to the device.
        small_tiles: Whether the kernels' tiles are shrunk, where that needs no compiling.
    """

    requests: Annotated[tuple[RequestGroup, ...], Field(max_length=MAX_REQUESTS)]
    kv: KVLayout = NO_KV
    form: BatchForm = _PLAIN_TABLE
    opaque: KVLayout = NO_KV
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False
    trailing_padding: int = 0
    convention: Convention = "plain"
    int32: bool = False
    positions: bool = True
    expected_tokens: bool = True
    vocab_size: int = 2**32 - 1
    seed: int = 0
    stray_padding: int = 0
    spare_slots: int = 0
    origin: Origin = NEAR
    split_pages: bool = False
    second_batch: Annotated[int, Field(ge=0, le=MAX_REQUESTS)] = 0
    calls: Literal["step", "early", "callbacks"] = "step"
    step: Steps = 0
    verify_budget: Annotated[int, Field(ge=1, le=2**40)] | None = None
    audit_budget: Annotated[int, Field(ge=0, le=2**40)] | None = None
    on_overflow: Literal["rotate", "skip"] = "rotate"
    track_allocations: bool = False
    check_finite: bool = False
    check_unowned: bool | Literal["tails"] = True
    check_state_writes: bool = True
    poison: bool = False
    programs: Annotated[int, Field(ge=1, le=2**40)] | None = None
    small_tiles: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        groups = self.requests
        validation.bounded("the number of requests", sum(each.count for each in groups), 0, MAX_REQUESTS)
        validation.bounded("the number of new tokens", sum(x.count * x.extend_len for x in groups), 0, MAX_CELLS)
        hits = sum(x.count * (each.hits if DAMAGE[each.kind].repeats else 1) for x in groups for each in x.damage)
        validation.bounded("the number of hits", hits, 0, _MAX_REPEATED_HITS)
        healthy = self.expanded.healthy
        validation.bounded("stray_padding", self.stray_padding, 0, self.trailing_padding)
        validation.bounded("spare_slots", self.spare_slots, 0, self.page_size)
        if self.has_ranges and self.form.kind == "states":
            raise validation.error("a batch of states has no ranges")
        if replace(self.origin, page=0) and (self.has_ranges or not self.form.is_a_plain_table):
            raise validation.error("only a plain table with no ranges can have far rows or positions")
        if self.calls == "callbacks" and (self.form.carried or self.second_batch):
            raise validation.error("callbacks take one batch, with no carried digests")
        if self.opaque.layers and (self.poison or self.form.kind == "states" or self.page_size % self.opaque.page_size):
            raise validation.error("opaque layers need whole pages of the batch, and neither poison nor states")
        self.form.check(healthy)
        self.opaque._check_size(healthy._most_slots)
        self.kv._check_size(healthy._most_slots)
        self.origin.check(healthy)

    @classmethod
    def of(cls, batch: BatchCase, **fields: Any) -> Self:
        """The step whose batch `batch` builds. `fields` are its others, and may replace any of those."""
        given = {name: getattr(batch, name) for name in _BATCH_FIELDS}
        given |= {"requests": tuple(map(RequestGroup.of, batch.requests)), "form": BatchForm.of(batch)}
        return cls(**given | fields)

    @functools.cached_property
    def has_ranges(self) -> bool:
        return any(each.read_from is not None or each.pinned_len is not None for each in self.requests)

    @property
    def is_tracked(self) -> bool:
        return self.track_allocations and self.origin.can_be_swept(self.page_size)

    def entries(self) -> int:
        """How many the healthy batch reads."""
        healthy, ranges, size, _ = self.expanded
        if self.form.kind == "states":
            return sum(request.prefix_len > 0 for request in healthy.requests if not request.padding)
        total = 0
        for index, request in enumerate(healthy.requests[:size]):
            start = max(ranges.read_from[index] if ranges.read_from else 0, request.prefix_len - self._reach)
            skipped = min(start, request.prefix_len) - (ranges.pinned_lens[index] if ranges.pinned_lens else 0)
            total += 0 if request.padding else request.prefix_len - max(0, skipped)
        return total

    # Which damage the batch can have

    @property
    def _reach(self) -> int:
        """The most positions that a request reads, besides pinned ones."""
        if self.form.kind == "states":
            return 1
        return self.sliding_window - 1 if self.sliding_window else MAX_LENGTH

    @functools.cached_property
    def _lacking(self) -> Need:
        form, layers, is_table = self.form, self.kv.layers, self.form.kind != "states"
        has = {
            Need.TABLE: is_table,
            Need.SLOT_TABLE: is_table and (self.page_size == 1 or self.convention == "sglang"),
            Need.ROWS: form.has_rows,
            Need.POSITIONS: self.positions,
            Need.EXPECTED_TOKENS: self.expected_tokens,
            Need.RANGES: self.has_ranges,
            Need.STATES: not is_table,
            Need.LIST: form.kind == "list",
            Need.CUMULATIVE: form.cumulative,
            Need.CARRIED: form.carried > 0,
            Need.CARRIED_ROWS: form.carried_rows,
            Need.OPAQUE: bool(self.opaque.layers),
            Need.LIKE_LAYERS: len(layers) > 1 and layers[-1] == layers[-2] and layers[-1]._row_bytes >= 8,
        }
        if not layers:
            has |= dict.fromkeys((Need.KV, Need.WORDS, Need.FLOATS), False)
        return functools.reduce(Need.__or__, (need for need, is_met in has.items() if not is_met), Need.NOTHING)

    def allows(self, damage: Damage) -> bool:
        """Whether a request of this batch can take it."""
        needs = damage.needs
        if needs & self._lacking or self._entries_needed(needs) > self._reach:
            return False
        if not needs & (Need.WORDS | Need.FLOATS):
            return True
        layer = self.kv.layers[damage.layer % len(self.kv.layers)]
        lacks_words = Need.WORDS in needs and layer._row_bytes < 4
        return not lacks_words and (Need.FLOATS not in needs or DTYPES[layer.dtype] in FINITE_DTYPES)

    def _entries_needed(self, needs: Need) -> int:
        if Need.PAGES in needs:
            return self.page_size + 2
        return 2 if Need.LINK in needs else int(Need.ENTRY in needs)

    # The requests, one by one

    @functools.cached_property
    def expanded(self) -> Expansion:
        groups: list[RequestGroup] = []  # one for each request
        targets: list[Target] = []
        follows_a_victim = False
        for group in self.requests:
            damage, needs = self._damage_of(group)
            # A request that shared a victim's slots would be reported too. Only garbage is allowed to do that.
            is_a_victim = any(DAMAGE[each.kind].affects is not Affects.BATCH for each in damage)
            if group.shares and (is_a_victim or follows_a_victim):
                group = replace(group, shares=False)
            together = _with_company(self._grown(group, needs), needs)
            for index in range(len(groups), len(groups) + group.count * len(together), len(together)):
                targets += [Target(each, index, index + 1 if together[1:] else index) for each in damage]
            groups += together * group.count
            follows_a_victim = is_a_victim

        size, strangers = len(groups), dict[RequestGroup, int]()
        for number, target in enumerate(targets):
            if Need.STRANGER in target.damage.needs:
                stranger = replace(_stranger_to(groups[target.request]), extend_len=0, tree=None)
                targets[number] = target._replace(stranger=strangers.setdefault(stranger, size + len(strangers)))
        groups += strangers

        requests = [_request(x.prefix_len, x.extend_len, x.padding, x.shares, x.salt, x.digest, x.tree) for x in groups]
        healthy = BatchCase(tuple(requests), **{name: getattr(self, name) for name in _BATCH_FIELDS})
        ranges = Ranges(_tensor_of([x.read_from for x in groups]), _tensor_of([x.pinned_len for x in groups]))
        return Expansion(healthy, ranges, size, targets)

    def _damage_of(self, group: RequestGroup) -> tuple[list[Damage], Need]:
        """What of its damage can be done, and all that this needs."""
        possible, needs = [], Need.NOTHING
        for each in group.damage:
            together = needs | each.needs
            is_contradictory = any(one in together and together & others for one, others in _CONTRADICTIONS.items())
            if self.allows(each) and not group.padding and not is_contradictory:
                possible.append(each)
                needs = together
        return possible, needs

    def _grown(self, group: RequestGroup, needs: Need) -> RequestGroup:
        """With all that its damage needs. At far positions, every request fills its window."""
        least = (self.sliding_window or 0) if self.origin.position else 0
        if not needs and group.prefix_len >= least:
            return group
        entries = self._entries_needed(needs)
        prefix_len = max(group.prefix_len, entries, least, 2 if Need.LONG_PREFIX in needs else 0)
        extend_len = max(group.extend_len, 2 if Need.DRAFTS in needs else int(Need.TOKEN in needs))
        read_from, pinned_len, tree = group.read_from, group.pinned_len, group.tree
        if Need.RANGES in needs:
            read_from, pinned_len = read_from or 0, pinned_len or 0
        if Need.GAP in needs:
            pinned_len = pinned_len or self.page_size + 1
            read_from = max(read_from or 0, pinned_len + 3 * self.page_size - 1)
            prefix_len = max(prefix_len, read_from + entries)
        if read_from and entries:
            read_from = min(read_from, prefix_len - entries)
        if Need.FORK in needs:
            tree = None
        elif (needs & (Need.TREE | Need.DRAFTS) and not tree) or (tree is not None and extend_len > group.extend_len):
            tree = tree if isinstance(tree, str) else "chain"
        return replace(
            group,
            prefix_len=0 if Need.NO_PREFIX in needs else prefix_len,
            extend_len=extend_len,
            digest=group.digest or Need.DIGEST in needs,
            tree=tree,
            read_from=read_from,
            pinned_len=pinned_len,
        )


def _stranger_to(victim: RequestGroup) -> RequestGroup:
    lengths = victim.prefix_len, victim.extend_len
    salt = (victim.salt or 0) + 1
    return RequestGroup(*lengths, salt=salt, tree=victim.tree, read_from=victim.read_from, pinned_len=victim.pinned_len)


def _with_company(victim: RequestGroup, needs: Need) -> list[RequestGroup]:
    """The victim, and the requests that must follow it in the batch."""
    if Need.CULPRIT in needs:
        return [victim, _stranger_to(victim), RequestGroup(0, 1, padding=True)]
    if Need.FORK in needs:
        return [victim, replace(victim, extend_len=victim.extend_len + 1, shares=True)]
    return [victim]


def _tensor_of(values: list[int | None]) -> tuple[int, ...] | None:
    return None if values.count(None) == len(values) else tuple(value or 0 for value in values)


@functools.lru_cache(maxsize=4096)
def _request(
    prefix_len: int,
    extend_len: int,
    padding: bool,
    shares: bool,
    salt: int | None,
    digest: bool,
    tree: TreeShape | tuple[int, ...] | None,
) -> RequestCase:
    parents = _parents(tree, extend_len) if isinstance(tree, str) else tree
    return RequestCase(prefix_len, extend_len, padding, shares, salt, digest, parents)


def _parents(shape: TreeShape, size: int) -> tuple[int, ...]:
    if shape == "star":
        return (-1, *[0] * size)[:size]
    random, furthest = Random(size), {"chain": 1, "deep": 3, "bushy": size}[shape]
    return tuple(random.randrange(max(-1, index - furthest), index) for index in range(size))
