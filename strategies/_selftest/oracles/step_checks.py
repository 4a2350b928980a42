"""What the kernels must do with one step: all that the reference does, and what each request is due."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from kvcanary import Batch, Canary, Reason, Report, Violation
from kvcanary.records import WHOLE_ROW_BYTES
from kvcanary.violations import summarise

from ..._forward.built_step import BuiltStep, Planting
from ..._forward.damage.registry import ANY_KV, DAMAGE, Affects, Blame, Need
from ..._forward.layout import AnyBatch
from ..._forward.step_case import Damage, StepCase
from ..steps import OneStep, as_step
from .by_hand import check_by_hand
from .differential import BackendPair, Discrepancy

# What a check has reached for each victim that was reported as it must be.
PLANTED = "planted faults"


def check_step(given: OneStep, device: torch.device) -> Counter[str]:
    """Returns how many victims of each kind were judged.

    Damage is done once, on the CPU, and copied: on a GPU each small access would wait for the device.
    """
    case = as_step(given)
    pair = BackendPair(case, device, follows=True)
    leader, follower = pair.steps
    planting = leader.plant(pair.canaries[0])
    pair.copy_records()
    with pair.watch.during(), ExitStack() as steps:
        copies = [follower.copy_of(batch) for batch in planting.batches]
        follower.copy_kv(leader, leader.pool.watched)
        pair.run(planting.tell)
        for canary, batches in zip(pair.canaries, (planting.batches, copies), strict=True):
            steps.enter_context(_around_the_forward(case, canary, batches))
        if case.poison:
            pair.compare_kv()
        follower.copy_kv(leader, leader.forward())
    report = pair.compare(*_contested(leader, planting.batches))
    ours, theirs = planting.batches[0].carried_digests, copies[0].carried_digests
    if ours is not None and theirs is not None and not torch.equal(ours, theirs.cpu()):
        raise Discrepancy(f"the carried digests differ at {(ours != theirs.cpu()).nonzero()[0].tolist()}")
    if not (case.expanded.targets or case.stray_padding or _may_overrun_its_ring(case)):
        _require_clean(case, report)
        check_by_hand(leader, pair.canaries[1])
    return _judge(leader, planting, report.violations)


@contextmanager
def _around_the_forward(case: StepCase, canary: Canary, batches: Sequence[AnyBatch]) -> Iterator[None]:
    if case.calls != "callbacks":
        with canary.step(*batches, early=case.calls == "early"):
            yield
        return
    (batch,) = batches
    overwrites_what_it_reads = not isinstance(batch, Batch) or batch.ring
    if overwrites_what_it_reads:
        canary.verify(batch)
    yield
    canary.write(batch)
    if not overwrites_what_it_reads:
        canary.verify(batch)


def _contested(step: BuiltStep, batches: list[AnyBatch]) -> tuple[torch.Tensor, set[int] | None]:
    """The real slots that several tokens are written to, and the rows that may then be reported either way."""
    slots = step.batch.out_cache_loc.long()
    real = (slots >= len(step.tensors.reserved_slots)) & (slots < step.tensors.num_slots)
    distinct, uses = slots[real].unique(return_counts=True)
    contested, targets = distinct[uses > 1], step.case.expanded.targets
    if not targets:  # Only requests that are alike share a write slot.
        return contested, set()
    if any(DAMAGE[each.damage.kind].affects is Affects.BATCH for each in targets):
        return contested, None
    owners = []
    for batch in (each.spelled_out() for each in batches):
        size = len(batch.input_ids)
        ends = batch.extend_seq_lens.long().clamp(0, size).cumsum(0)
        owner = torch.searchsorted(ends, torch.arange(size), right=True)
        owners.append(torch.cat([batch.req_pool_indices.long(), torch.tensor([-1])])[owner])
    rows = torch.cat(owners)
    distinct, uses = slots[real & (rows >= 0)].unique(return_counts=True)
    contested = distinct[uses > 1]
    return contested, set(rows[(rows >= 0) & torch.isin(slots, contested)].tolist())


def _require_clean(case: StepCase, report: Report) -> None:
    if report.violations:
        raise Discrepancy(f"a healthy step is reported: {summarise(report.violations)}", violations=report.violations)
    if report.entries_verified + report.entries_skipped != case.entries():
        raise Discrepancy(f"the batch reads {case.entries()} entries, but the report says:\n{report}")


# Who is to blame


def _may_overrun_its_ring(case: StepCase) -> bool:
    """With no window, `read_from` can ask for more than a ring holds, and that is rightly reported."""
    return not case.form.window_given and case.expanded.ranges.read_from is not None


def _blame_holds(case: StepCase, needs: Need) -> bool:
    """Whether, in this form of batch, damage with these needs does what it says."""
    is_of_states, row_sizes = case.form.kind == "states", [layer._row_bytes for layer in case.kv.layers]
    if Need.NO_RING in needs and (case.ring or is_of_states):
        return False
    if Need.ROW_TABLE in needs and (case.form.kind != "table" or case.form.cumulative):
        return False
    if not (is_of_states and needs & ANY_KV) or Need.STATE_WRITE_CHECK in needs:
        return True
    # A sample may leave the damage out. In a tiny state, damage may by chance put back what was there.
    return max(row_sizes) <= WHOLE_ROW_BYTES and (Need.STATES in needs or sum(row_sizes) >= 4)


def must_show(case: StepCase, damage: Damage) -> bool:
    """Whether the form and the canary's options are those under which this damage must be reported."""
    needs = damage.needs
    options = {Need.TRACKING: case.is_tracked, Need.FINITE_CHECK: case.check_finite, Need.POISON: case.poison}
    options[Need.STATE_WRITE_CHECK] = case.check_state_writes
    is_in_new_kv = Need.TOKEN in needs and needs & ANY_KV and Need.STATES not in needs
    return (
        _blame_holds(case, needs)
        and case.verify_budget is None
        and case.audit_budget is None
        and all(is_on for need, is_on in options.items() if need in needs)
        and not (is_in_new_kv and case.calls == "early")
    )


def _judge(step: BuiltStep, planting: Planting, violations: Sequence[Violation]) -> Counter[str]:
    case, targets = step.case, step.case.expanded.targets
    if spreading := [each.damage.kind for each in targets if DAMAGE[each.damage.kind].affects is Affects.BATCH]:
        if len(targets) == 1 and (blame := planting.blames[0]):
            require_blame(spreading[0], blame, violations)
        return Counter(spreading)
    if _may_overrun_its_ring(case):
        return Counter()
    by_row, by_slot = defaultdict[int | None, list[Violation]](list), defaultdict[int | None, list[Violation]](list)
    for violation in violations:
        by_row[violation.row].append(violation)
        by_slot[violation.slot].append(violation)
    # After a request whose number of tokens has changed, the others get tokens that are not theirs.
    lengths = list(zip(step.batch.extend_seq_lens.tolist(), step.healthy.requests, strict=False))
    shifted = next((at for at, (now, was) in enumerate(lengths) if max(now, 0) != was.extend_len), len(lengths))
    innocent, judged = set(range(shifted)) & step.tensors._sequences.keys(), Counter[str]()
    pieces = Counter(each.request for each in targets)
    for (damage, request, stranger), blame in zip(targets, planting.blames, strict=True):
        is_alone = pieces[request] == 1  # Two pieces of damage can hide each other.
        if blame is None or blame.reasons or not is_alone or not _blame_holds(case, damage.needs):
            innocent -= {request, stranger}
        moved_the_others = request == shifted and blame is not None and Reason.BAD_LENGTH in blame.reasons
        if not (is_alone and must_show(case, damage) and (request < shifted or moved_the_others)):
            continue
        judged[damage.kind] += 1
        if blame and blame.reasons:
            about = [v for slot in blame.slots for v in by_slot[slot]] if blame.row is None else by_row[blame.row]
            require_blame(damage.kind, blame, about)
            judged[PLANTED] += 1
    rows = [step.tensors._sequences[index].row if case.form.has_rows else index for index in innocent]
    if wrong := [violation for row in rows for violation in by_row[row]]:
        raise Discrepancy(f"a healthy request is reported: {summarise(wrong)}", violations=wrong)
    return judged


def require_blame(kind: str, blame: Blame, violations: Sequence[Violation]) -> None:
    about = [v for v in violations if v.reason in blame.reasons and blame.row in (None, v.row)]
    if not any(violation.slot in blame.slots for violation in about):
        wanted = " or ".join(sorted(reason.name for reason in blame.reasons))
        raise Discrepancy(
            f"{kind} is not reported as {wanted} in the marked slot:\n{summarise(violations)}", blame.slots
        )
    if wrong := [v for v in about if v.slot not in blame.slots and v.reason is not Reason.WRITE_CONFLICT]:
        raise Discrepancy(f"{kind} is blamed on a healthy slot: {summarise(wrong)}", blame.slots)
