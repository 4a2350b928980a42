"""What the kernels must do with a step, a planted fault, and calls on slots."""

from collections.abc import Sequence

import torch

from kvcanary import Canary, Reason, Violation
from kvcanary.violations import summarise

from ..._forward.batch_case import BatchCase
from ..._forward.faults import FaultCase
from ..._forward.lifetimes import LifetimeCase
from ..._forward.scene import Blame
from ..._forward.stage import Stage
from ..._forward.steps import StepCase
from .by_hand import check_by_hand
from .differential import Finding, Pair

# Interpreting small tiles takes time in proportion to the batch.
_SMALL_BATCH = 1000
# What a check has reached for each victim that was reported as it must be.
PLANTED = "planted faults"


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
    report = pair.compare(_contested(pair.stages[0]), None if case.garbage else ())
    if not case.garbage:
        if report.violations:
            raise Finding(f"a healthy step is reported: {summarise(report.violations)}", violations=report.violations)
        if report.entries_verified + report.entries_skipped != case.entries():
            raise Finding(f"the batch reads {case.entries()} entries, but the report says:\n{report}")
        check_by_hand(pair.stages[0], pair.canaries[1])


def check_fault(case: FaultCase, device: torch.device) -> list[str]:
    pair = Pair(case._stage, device, bool(case.where % 2) and _is_small(case._healthy()[0], device))
    pair.adopt()
    twins = _contested(pair.stages[0])
    blame, _ = pair.run(case._plant)
    pair.run(_take_step)
    contested = _contested(pair.stages[0])
    # A bad length shifts the tokens of the requests after it, so that twins no longer write alike.
    alike = torch.equal(contested, twins) and case.kind != "bad_length"
    require_blame(case.kind, blame, pair.compare(contested, () if alike else None).violations)
    return [case.kind, PLANTED]


def require_blame(kind: str, blame: Blame, violations: Sequence[Violation]) -> None:
    about = [v for v in violations if v.reason in blame.reasons and blame.row in (None, v.row)]
    if not any(violation.slot in blame.slots for violation in about):
        wanted = " or ".join(sorted(reason.name for reason in blame.reasons))
        raise Finding(f"{kind} is not reported as {wanted} in the marked slot:\n{summarise(violations)}", blame.slots)
    if wrong := [v for v in about if v.slot not in blame.slots and v.reason is not Reason.WRITE_CONFLICT]:
        raise Finding(f"{kind} is blamed on a healthy slot: {summarise(wrong)}", blame.slots)


def check_lifetimes(case: LifetimeCase, device: torch.device) -> None:
    pair = Pair(case.stage, device, case.small_tiles)
    pair.adopt(case.step)
    for call in case.calls:
        # Mentions of one destination have one source, so they store the same record and no race shows.
        ours, theirs = pair.run(call.apply)
        if ours is not None and theirs is not None and not torch.equal(ours, theirs):
            raise Finding(f"save differs in {call}:\n  reference {ours.tolist()}\n  kernels   {theirs.tolist()}")
        pair.compare()
