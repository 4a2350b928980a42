"""Which features the simulated engine uses, and what it tells its canary."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from kvcanary.engine import Sizing
from kvcanary.validation import bounded_field, choice, error, flag, instance

GroupKind = Literal["full", "sliding", "ring", "draft", "sinks", "state"]
Arrivals = Literal["none", "store", "open-store", "hand-over"]
Lifetimes = Literal["untold", "freed", "tracked"]

_MAX_GROUPS = 4
_MAX_SIZING = {"num_slots": 1 << 16, "page_size": 256, "chunk_size": 4096, "max_running": 256, "max_seq_len": 4096}


@dataclass(frozen=True)
class SimulatorConfig:
    """Which features the simulated engine uses, and what it tells its canary.

    Args:
        sizing: The engine's size.
        groups: Its layer groups, in one slot space. "draft" stores token p + 1 at position p. A ring overwrites its
            past, so "ring" turns the prefix cache and speculation off. "sinks" slides, but keeps its first five
            positions. "state" is recurrent: each page holds the state after the last of its tokens so far.
        window: Of "sliding", "sinks" and "ring" groups.
        prefix_cache: Whether full pages are cached by their tokens.
        merge_duplicates: Whether a full page gives way to an equal one in the cache.
        draft_tokens, tree: How many tokens are drafted in a step, and whether they form a tree and not a chain.
        offload: Whether preemption moves KV to the host, and does not drop it.
        arrivals: Whether a prompt's KV comes from another engine, through a "store" or in a "hand-over". Some of the
            writers of an "open-store" leave no receipts. Nothing arrives for an engine with a "ring".
        padding: Rows and tokens are padded to a multiple of this, as for CUDA graphs.
        idle_rows: Whether requests sometimes get no tokens, and stay in the batch.
        reserve_zero: Whether page 0 and row 0 are dummies. Otherwise they are real, and padding is -1.
        slot_table: Whether tensors are int64 and the table holds slots. Otherwise they are int32, and it holds pages.
        view_per_layer: Whether the canary gets each layer's K and V, and not two strided views of all layers.
        seed: Of drafts, idle rows and the places of padding rows.
        digests, expected_tokens: Whether batches have these tensors.
        lifetimes: "freed" calls `free`. "tracked" calls `allocate` too, with `track_allocations`. "untold" calls
            neither.
        poison, check_finite, kv_audit_bytes: As in `Canary`. With None for the last, every byte is audited.
        verify_capacity: The canary's, where None is enough for any batch.
    """

    sizing: Sizing = field(default_factory=Sizing)
    _: KW_ONLY
    groups: tuple[GroupKind, ...] = ("full",)
    window: int = 4
    prefix_cache: bool = True
    merge_duplicates: bool = False
    draft_tokens: int = 0
    tree: bool = False
    offload: bool = False
    arrivals: Arrivals = "none"
    padding: int = 0
    idle_rows: bool = False
    reserve_zero: bool = False
    slot_table: bool = False
    view_per_layer: bool = False
    seed: int = 0

    digests: bool = True
    expected_tokens: bool = False
    lifetimes: Lifetimes = "untold"
    poison: bool = False
    check_finite: bool = True
    verify_capacity: int | None = None
    kv_audit_bytes: int | None = None

    def __post_init__(self) -> None:
        instance("sizing", self.sizing, Sizing)
        for name, limit in _MAX_SIZING.items():
            bounded_field(f"sizing.{name}", getattr(self.sizing, name), 1, limit)
        kinds = get_args(GroupKind)
        if not (
            isinstance(self.groups, tuple)
            and 1 <= len(self.groups) <= _MAX_GROUPS
            and all(kind in kinds for kind in self.groups)
        ):
            raise error(f"groups must be a tuple of 1 to {_MAX_GROUPS} of {kinds}, got {self.groups!r}")
        choice("arrivals", self.arrivals, get_args(Arrivals))
        choice("lifetimes", self.lifetimes, get_args(Lifetimes))
        bounded_field("window", self.window, 1, _MAX_SIZING["max_seq_len"])
        bounded_field("draft_tokens", self.draft_tokens, 0, 64)
        bounded_field("padding", self.padding, 0, 256)
        bounded_field("seed", self.seed, 0, 1 << 32)
        for name in ("verify_capacity", "kv_audit_bytes"):
            if getattr(self, name) is not None:
                bounded_field(name, getattr(self, name), 1, 1 << 40)
        for name, annotation in SimulatorConfig.__annotations__.items():
            if annotation == "bool":
                flag(name, getattr(self, name))


class Blueprint(SimulatorConfig):
    """A configuration with what follows from it, which is no part of the public type."""

    @classmethod
    def of(cls, config: SimulatorConfig) -> Blueprint:
        instance("config", config, SimulatorConfig)
        return cls(**vars(config))

    @property
    def caches(self) -> bool:
        return self.prefix_cache and "ring" not in self.groups

    @property
    def recurs(self) -> bool:
        return "state" in self.groups

    @property
    def drafts(self) -> int:
        return 0 if "ring" in self.groups else self.draft_tokens

    @property
    def first_real(self) -> int:
        """The first real page, and the first real row."""
        return int(self.reserve_zero)

    @property
    def dummy(self) -> int:
        """The slot, and the row, of padding."""
        return 0 if self.reserve_zero else -1

    @property
    def num_pages(self) -> int:
        """The sizing's pages and room for drafts, for each group; one more lets a run outlive a leak."""
        return self.first_real + len(self.groups) * (self.sizing.num_pages + self.pages_for(self.drafts)) + 1

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.sizing.page_size

    @property
    def table_shape(self) -> tuple[int, int]:
        longest = max(self.sizing.max_seq_len + self.drafts, self.window)
        return self.first_real + self.sizing.max_running, self.pages_for(longest)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.sizing.page_size)

    def slots_of(self, *pages: int) -> list[int]:
        size = self.sizing.page_size
        return [slot for page in pages for slot in range(page * size, (page + 1) * size)]
