"""What the kernels must do with a batch of many victims: all that the reference does, and what each victim is due."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from kvcanary import Reason, Violation
from kvcanary.violations import summarise

from ..._forward.scene import Blame
from ..._forward.stage import AnyBatch, Stage
from ..._forward.wide import Calls, Role, WideCase
from .differential import Finding, Pair
from .kernel_checks import PLANTED, require_blame


def check_wide(case: WideCase, device: torch.device) -> Counter[str]:
    """Returns how many victims of each kind were judged.

    Damage is done once, on the CPU, and copied: on a GPU each small access would wait for the device.
    """
    pair = Pair(case.stage, device, case.small_tiles, case.programs, follows=True)
    pair.adopt(case.step)
    (leader, twin), calls = pair.stages, Calls(pair.canaries[0])
    blamed, batches = case.plant(leader, calls), case.batches(leader)
    pair.copy_records()
    with pair.watch.during(), ExitStack() as steps:
        copies = [twin.copy_of(batch) for batch in batches]
        twin.follow_kv(leader, leader.watched())
        pair.run(calls.make)
        for canary, given in zip(pair.canaries, (batches, copies), strict=True):
            steps.enter_context(canary.step(*given, early=bool(case.spelling and case.spelling.early)))
        if case.poison:
            pair.compare_kv()
        leader.forward()
        twin.follow_kv(leader, leader.write_slots())
    plain = [batch.spelled_out() for batch in batches]
    report = pair.compare(*_contest(leader, plain))
    ours, theirs = batches[0].carried_digests, copies[0].carried_digests
    if ours is not None and theirs is not None and not torch.equal(ours, theirs.cpu()):
        raise Finding(f"the carried digests differ at {(ours != theirs.cpu()).nonzero()[0].tolist()}")
    rows = torch.cat([batch.req_pool_indices.long() for batch in plain]).tolist()
    return _judge(case, leader, rows, blamed, report.violations)


def _contest(stage: Stage, batches: list[AnyBatch]) -> tuple[torch.Tensor, set[int]]:
    """The real slots that several tokens are written to, and those tokens' rows."""
    owners = []
    for batch in batches:
        size = len(batch.input_ids)
        ends = batch.extend_seq_lens.long().clamp(0, size).cumsum(0)
        owner = torch.searchsorted(ends, torch.arange(size), right=True)
        owners.append(torch.cat([batch.req_pool_indices.long(), torch.tensor([-1])])[owner])
    rows, slots = torch.cat(owners), stage.batch.out_cache_loc.long()
    real = (rows >= 0) & (slots >= len(stage.tensors.reserved_slots)) & (slots < stage.tensors.num_slots)
    distinct, uses = slots[real].unique(return_counts=True)
    return distinct[uses > 1], set(rows[real & torch.isin(slots, distinct[uses > 1])].tolist())


def _judge(
    case: WideCase, stage: Stage, rows: list[int], blamed: list[tuple[Role, Blame]], violations: Sequence[Violation]
) -> Counter[str]:
    by_row, by_slot = defaultdict[int | None, list[Violation]](list), defaultdict[int | None, list[Violation]](list)
    for violation in violations:
        by_row[violation.row].append(violation)
        by_slot[violation.slot].append(violation)
    # After a request whose number of tokens has changed, the others get tokens that are not theirs.
    lengths = zip(stage.batch.extend_seq_lens.tolist(), stage.case.requests, strict=False)
    shifted = next((index for index, (now, was) in enumerate(lengths) if max(now, 0) != was.extend_len), len(rows))
    innocent, judged = set(range(shifted)) & stage.tensors._sequences.keys(), Counter[str]()
    for role, blame in blamed:
        kind = role.member.damage or ""
        if blame.reasons:
            innocent -= {role.request, role.stranger}
        if case.shows(kind) and role.request < shifted + (Reason.BAD_LENGTH in blame.reasons):
            if blame.reasons:
                about = [v for x in blame.slots for v in by_slot[x]] if blame.row is None else by_row[blame.row]
                require_blame(kind, blame, about)
            judged.update([kind, PLANTED] if blame.reasons else [kind])
    if not case.may_slip() and (wrong := [v for index in innocent if rows[index] >= 0 for v in by_row[rows[index]]]):
        raise Finding(f"a healthy request is reported: {summarise(wrong)}", violations=wrong)
    return judged
