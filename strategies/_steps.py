"""One step under any options, healthy or with garbage in its tensors: the kernels must match the reference."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from hypothesis import strategies as st

from kvcanary import Canary, Reason, Report, validation
from kvcanary.validation import bounded_field
from kvcanary.violations import summarise

from ._batch_case import BatchCase, RequestCase
from ._batches import batch_edges, batches
from ._bounds import SEEDS, rarely, sizes
from ._by_hand import check_by_hand
from ._codec import at_most
from ._differential import Finding, Pair
from ._faults import FaultCase
from ._kv_layouts import KVLayout, kv_layouts, layout_edges
from ._planting import PLANTERS
from ._stage import Stage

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
# Interpreting small tiles takes time in proportion to the batch.
_SMALL_BATCH = 200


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


def _is_small(batch: BatchCase, device: torch.device) -> bool:
    size = sum(request.prefix_len + request.extend_len for request in batch.requests)
    return device.type != "cpu" or size <= _SMALL_BATCH


def _contested(stage: Stage) -> torch.Tensor:
    slots, uses = stage.batch.out_cache_loc.long().unique(return_counts=True)
    real = (slots >= len(stage.tensors.reserved_slots)) & (slots < stage.tensors.num_slots)
    return slots[(uses > 1) & real]


def _take_step(stage: Stage, canary: Canary, callbacks: bool = False) -> None:
    if not callbacks:
        with canary.step(stage.batch):
            stage.forward()
        return
    if stage.batch.ring:
        canary.verify(stage.batch)
    stage.forward()
    canary.write(stage.batch)
    if not stage.batch.ring:
        canary.verify(stage.batch)


def check_step(case: StepCase | BatchCase, device: torch.device) -> None:
    case = StepCase(case) if isinstance(case, BatchCase) else case
    pair = Pair(case.stage, device, case.small_tiles and _is_small(case.batch, device))
    pair.adopt(case.step)
    for garbage in case.garbage:
        pair.run(garbage.apply)
    pair.run(lambda stage, canary: _take_step(stage, canary, case.callbacks))
    report = pair.compare(_contested(pair.stages[0]), alike=not case.garbage)
    if not case.garbage:
        if report.violations:
            raise Finding(f"a healthy step is reported: {summarise(report.violations)}", _slots(report))
        if report.entries_verified + report.entries_skipped != case.entries():
            raise Finding(f"the batch reads {case.entries()} entries, but the report says:\n{report}")
        check_by_hand(pair.stages[0], pair.canaries[1])


def _slots(report: Report) -> frozenset[int | None]:
    return frozenset(violation.slot for violation in report.violations)


def check_fault(case: FaultCase, device: torch.device) -> None:
    pair = Pair(case._scene, device, bool(case.where % 2) and _is_small(case._healthy()[0], device))
    pair.adopt()
    twins = _contested(pair.stages[0])
    blame, _ = pair.run(PLANTERS[case.kind])
    pair.run(_take_step)
    contested = _contested(pair.stages[0])
    # A bad length shifts the tokens of the requests after it, so that twins no longer write alike.
    report = pair.compare(contested, alike=torch.equal(contested, twins) and case.kind != "bad_length")
    about = [v for v in report.violations if v.reason in blame.reasons and blame.row in (None, v.row)]
    if not any(violation.slot in blame.slots for violation in about):
        wanted = " or ".join(sorted(reason.name for reason in blame.reasons))
        raise Finding(f"{case.kind} is not reported as {wanted} in the marked slot:\n{report}", blame.slots)
    if wrong := [v for v in about if v.slot not in blame.slots and v.reason is not Reason.WRITE_CONFLICT]:
        raise Finding(f"{case.kind} is blamed on a healthy slot: {summarise(wrong)}", blame.slots)


def fault_edges(case: FaultCase) -> set[str]:
    return batch_edges(case._healthy()[0]) | layout_edges(case.kv)
