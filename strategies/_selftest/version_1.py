"""The two private cases of one step that version 1 of the file format had. Each loads as today's `StepCase`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from .._fields import Checked
from .._forward.batch_case import BatchCase
from .._forward.batch_fields import MAX_LENGTH, MAX_REQUESTS, Convention, Length
from .._forward.batch_form import BatchForm
from .._forward.kv_layouts import NO_KV, KVLayout
from .._forward.origin import NEAR, Origin
from .._forward.step_case import Damage, RequestGroup, StepCase, Steps, TreeShape
from .._saved.registry import read_from_version_1
from .steps import STRICT, garbage, with_budgets, with_garbage, with_small_tiles


@dataclass(frozen=True)
class GarbageV1(Checked):
    target: Literal[
        "req_to_token", "out_cache_loc", "req_pool_indices", "prefix_lens", "extend_seq_lens", "input_ids",
        "prefix_digests", "positions", "expected_tokens", "parents", "kv", "free", "allocate",
    ]  # fmt: skip
    seed: int = 0
    count: int = 1
    value: int = 0
    relative: bool = False


@read_from_version_1
@dataclass(frozen=True)
class StepCaseV1(Checked):
    batch: BatchCase
    kv: KVLayout = NO_KV
    garbage: Annotated[tuple[GarbageV1, ...], Field(max_length=1024)] = ()
    verify_budget: Steps | None = None
    audit_budget: Steps | None = None
    on_overflow: Literal["rotate", "skip"] = "rotate"
    strict: bool = False
    step: int = 0
    callbacks: bool = False
    small_tiles: bool = False

    def upgraded(self) -> StepCase:
        case = StepCase.of(
            self.batch,
            kv=self.kv,
            on_overflow=self.on_overflow,
            step=self.step,
            calls="callbacks" if self.callbacks else "step",
            **dict.fromkeys(STRICT, self.strict),
        )
        case = with_budgets(case, self.verify_budget, self.audit_budget)
        case = with_garbage(case, *(garbage(x.target, x.seed, x.count, x.value, x.relative) for x in self.garbage))
        return with_small_tiles(case) if self.small_tiles else case


# What a request's "slip" was, for each of its variants: today's kind of damage, and that one's variant.
_SLIPS = {
    "list": [("short_list", 0), ("long_list", 0), ("cut_list", 0), *(("moved_list", each) for each in range(3))],
    "range": [("bad_range", each) for each in range(5)],
    "state": [("bad_state_slot", each) for each in range(6)],
    "zeroed_state": [("zeroed_state", 0)],
    "carried_digest": [("bad_carried_digest", each) for each in range(5)],
    "carried_row": [("bad_carried_row", each) for each in range(4)],
}


@dataclass(frozen=True)
class SpellingV1(Checked):
    form: Literal["table", "ring", "list", "states"] = "table"
    cumulative: bool = False
    rows: bool = True
    window: int | None = None
    ring_size: int = 1
    carried: int = 0
    carried_rows: bool = False
    early: bool = False


@dataclass(frozen=True)
class MemberV1(Checked):
    prefix_len: Length = 0
    extend_len: Length = 0
    damage: str | None = None
    place: int = 0
    variant: int = 0
    layer: int = 0
    byte: int = 0
    hits: int = 1
    count: int = 1
    digest: bool = True
    padding: bool = False
    tree: TreeShape | None = None
    read_from: int = 0
    pinned_len: int = 0
    slip: Literal["list", "range", "state", "zeroed_state", "carried_digest", "carried_row"] | None = None

    def upgraded(self, spelling: SpellingV1 | None) -> RequestGroup:
        """Its range and its slip meant nothing without a spelling."""
        damage = []
        if self.damage:
            damage.append(Damage(self.damage, self.place, self.variant, self.layer, self.byte, self.hits))
        if spelling and self.slip:
            kind, variant = _SLIPS[self.slip][self.variant % len(_SLIPS[self.slip])]
            damage.append(Damage(kind, variant=variant))
        same = {name: getattr(self, name) for name in ("count", "digest", "padding", "tree")}
        if spelling and spelling.form != "states":
            same |= {"read_from": self.read_from or None, "pinned_len": self.pinned_len or None}
        return RequestGroup(self.prefix_len, self.extend_len, tuple(damage), **same)


@read_from_version_1
@dataclass(frozen=True)
class WideCaseV1(Checked):
    members: Annotated[tuple[MemberV1, ...], Field(max_length=MAX_REQUESTS)]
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
    spelling: SpellingV1 | None = None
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

    def upgraded(self) -> StepCase:
        fields = {name: value for name, value in vars(self).items() if name not in ("members", "spelling")}
        fields["form"] = BatchForm.of(BatchCase((), int32=self.int32, seed=self.seed))
        if self.spelling:
            fields |= self._addressing(self.spelling, fields["form"])
        return StepCase(tuple(member.upgraded(self.spelling) for member in self.members), **fields)

    def _addressing(self, spelling: SpellingV1, form: BatchForm) -> dict[str, Any]:
        same = {name: getattr(spelling, name) for name in ("cumulative", "rows", "carried", "carried_rows")}
        form = replace(form, **same)
        fields: dict[str, Any] = {"calls": "early" if spelling.early else "step", "second_batch": 0}
        if spelling.form == "states":  # Every token left a state, and pages meant nothing.
            return fields | {
                "form": replace(form, kind="states", checkpoint_every=1),
                "page_size": 1,
                "spare_slots": min(1, self.spare_slots),
                "origin": replace(self.origin, page=self.origin.page * self.page_size),
            }
        if spelling.form == "ring":
            form = replace(form, ring_size=spelling.ring_size, window_given=bool(spelling.window))
            return fields | {"form": form, "ring": True, "sliding_window": spelling.window or spelling.ring_size}
        # A window that no request fills, even once it has grown for its damage, is as good as any larger one.
        unfilled = max((member.prefix_len for member in self.members), default=0) + self.page_size + 3
        window = min(spelling.window, unfilled, MAX_LENGTH) if spelling.window else None
        return fields | {"form": replace(form, kind=spelling.form), "sliding_window": window}
