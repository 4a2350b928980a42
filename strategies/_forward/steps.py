"""One step under any options, healthy or with garbage in its tensors."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from hypothesis import strategies as st

from kvcanary import Canary, validation
from kvcanary.validation import bounded_field

from .._bounds import SEEDS, rarely, sizes
from .._fields import at_most
from .._saved.registry import saved_as
from .batch_case import BatchCase
from .batch_fields import RequestCase
from .batches import batch_edges, batches
from .kv_layouts import KVLayout, kv_layouts, layout_edges
from .stage import Stage

_TENSORS = (
    "req_to_token",
    "out_cache_loc",
    "req_pool_indices",
    "prefix_lens",
    "extend_seq_lens",
    "input_ids",
    "prefix_digests",
    "positions",
    "expected_tokens",
    "parents",
)
_TARGETS = (*_TENSORS, "kv", "free", "allocate")
_WILD = (-1, 0, -2, 2**30 - 1, 2**30, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, 2**63 - 1, -(2**63) + 1)


@dataclass(frozen=True)
class Garbage:
    """Overwrites `count` neighbouring elements of one of the batch's tensors; or harms that many slots."""

    target: str
    seed: int = 0  # of the place
    count: int = 1
    value: int = 0
    relative: bool = False  # add the value instead

    def __post_init__(self) -> None:
        validation.choice("target", self.target, _TARGETS)
        bounded_field("seed", self.seed, 0, 2**64 - 1)
        bounded_field("count", self.count, 1, 1 << 20)
        bounded_field("value", self.value, -(2**63), 2**63 - 1)

    def apply(self, stage: Stage, canary: Canary) -> None:
        rng, sequences = np.random.default_rng(self.seed), list(stage.tensors._sequences.values())
        victim = sequences[rng.integers(len(sequences))] if sequences else None
        if self.target in _TENSORS:
            tensor = getattr(stage.batch, self.target)
            if self.target == "req_to_token":
                tensor = tensor[victim.row, : -(-len(victim.slots) // stage.batch.page_size)] if victim else None
            if tensor is not None and len(tensor):
                run = tensor[rng.integers(len(tensor)) :][: self.count]
                run.copy_(run.long() * self.relative + self.value)
        elif victim is not None and len(victim.slots):
            chosen = np.unique(victim.slots[rng.integers(len(victim.slots)) :][: self.count])
            slots = torch.from_numpy(chosen).to(stage.device)
            if self.target != "kv":
                getattr(canary, self.target)(slots)
            elif stage.kv:
                view = stage.kv[rng.integers(len(stage.kv))]
                rows = view.read(slots)
                rows.view(len(rows), -1).view(torch.uint8)[:, rng.integers(view.row_bytes)] ^= self.value % 255 + 1
                view.write(slots, rows)


@saved_as("healthy steps", "garbage indices")
@dataclass(frozen=True)
class StepCase:
    batch: BatchCase
    kv: KVLayout = KVLayout(())  # noqa: RUF009  frozen
    garbage: tuple[Garbage, ...] = at_most(1024, default=())
    # Budgets in entries, modulo one more than the batch has, so that they bind. None is no limit.
    verify_budget: int | None = None
    audit_budget: int | None = None
    on_overflow: Literal["rotate", "skip"] = "rotate"
    strict: bool = False  # track_allocations, check_finite and poison
    step: int = 0  # how many came before
    callbacks: bool = False  # call write and verify, not step
    small_tiles: bool = False

    def __post_init__(self) -> None:
        bounded_field("the length of garbage", len(self.garbage), 0, 1024)
        self.kv._check_size(self.batch._most_slots)
        for name in ("verify_budget", "audit_budget", "step"):
            bounded_field(name, getattr(self, name) or 0, 0, 2**62)

    def entries(self) -> int:
        reach = (self.batch.sliding_window or 2**31) - 1
        return sum(min(request.prefix_len, reach) for request in self.batch.requests if not request.padding)

    def stage(self, device: torch.device) -> Stage:
        stage = Stage(self.batch, self.kv, device)
        options, entries = stage.options, self.entries()
        options |= dict.fromkeys(("track_allocations", "check_finite", "poison"), self.strict)
        options |= {"on_overflow": self.on_overflow, "kv_audit_bytes": 1 << 50}
        if self.verify_budget is not None:
            budget = max(1, self.verify_budget % (entries + 1))
            options["capacities"] = replace(options["capacities"], per_forward_verify_capacity=budget)
        if self.audit_budget is not None:
            options["kv_audit_bytes"] = self.audit_budget % (entries + 1) * sum(view.row_bytes for view in stage.kv)
        return stage


def layout_step(layout: KVLayout) -> StepCase:
    """A small step over `layout`, with every check on."""
    return StepCase(BatchCase((RequestCase(5, 6),), seed=layout.seed), layout, strict=True)


def steps(*, garbage: bool) -> st.SearchStrategy[StepCase]:
    pieces = st.builds(
        Garbage,
        target=st.sampled_from(("req_to_token", "free", "kv")) | st.sampled_from(_TARGETS),
        seed=SEEDS,
        count=st.just(1) | sizes(1, 600, (16,)),
        value=st.integers(-2, 20) | st.sampled_from(_WILD),
        relative=st.booleans(),
    )
    small = batches(min_requests=1, max_prefix_len=40, max_extend_len=36, max_vocab_size=2**32 - 1)
    return st.builds(
        StepCase,
        batch=small | batches(min_requests=1, max_requests=4, min_extend_len=1) | batches(),
        kv=kv_layouts(min_layers=0, max_layers=3, max_heads=4, max_head_dim=20),
        garbage=st.lists(pieces, min_size=1, max_size=4).map(tuple) if garbage else st.just(()),
        verify_budget=st.none() | st.integers(1, 5000),
        audit_budget=st.none() | st.integers(0, 5000),
        on_overflow=rarely("skip", "rotate"),
        strict=st.booleans(),
        step=st.integers(0, 100) | st.sampled_from([2**31 - 1, 2**32, 2**40 - 1, 2**40 + 5]),
        callbacks=rarely(True, False),
        small_tiles=st.booleans(),
    )


def step_edges(case: StepCase) -> set[str]:
    entries = case.entries()
    reached = {
        "overflow": case.verify_budget is not None and max(1, case.verify_budget % (entries + 1)) < entries,
        "partial audit": case.kv.layers
        and case.audit_budget is not None
        and case.audit_budget % (entries + 1) < entries,
        "step past 2^32": case.step >= 2**32,
    }
    return batch_edges(case.batch) | layout_edges(case.kv) | {edge for edge, hit in reached.items() if hit}
