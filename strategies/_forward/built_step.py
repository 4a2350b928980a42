"""A `StepCase` as tensors on one device, and how its damage is done."""

import copy
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import torch

from kvcanary import Batch, Canary, Reason, Report

from .damage.registry import AFTER_THE_FORM, DAMAGE, Affects, Blame
from .damage.victim import Aim, DamagedStep, Records, Victim
from .kv_layouts import NO_KV, KVLayout
from .layout import AnyBatch, in_form, lay_out
from .memory import placed
from .pool import Edit, KVPool
from .state_placement import StateTensors
from .step_case import Damage, StepCase, Target

_OPTIONS = ("on_overflow", "check_finite", "check_unowned", "check_state_writes", "poison")
_PER_REQUEST = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "prefix_digests", "read_from", "pinned_lens")
_PER_TOKEN = ("input_ids", "out_cache_loc", "positions", "expected_tokens", "parents")


class Planting(NamedTuple):
    """A step whose damage has been done, but for the calls on its canary."""

    batches: list[AnyBatch]  # as the canary is given them
    blames: list[Blame | None]  # for each of the case's targets
    freed: list[int]
    allocated: list[int]

    def tell(self, step: "BuiltStep", canary: Canary) -> None:
        canary.free(step.pool.slots(self.freed))
        canary.allocate(step.pool.slots(self.allocated))


class BuiltStep:
    """A case's healthy tensors, its KV pool, and the options of a canary for them.

    Attributes:
        batch: As it is laid out, with rows, lengths and a table or states.
        pool, opaque_pool: The case's `kv` and `opaque`.
        constants: The first page of each layer of the layout of that name.
    """

    def __init__(self, case: StepCase, device: torch.device, constants: KVLayout = NO_KV) -> None:
        self.case, self.device = case, device
        self.healthy, ranges, size, _ = case.expanded
        tensors = lay_out(self.healthy, case.form, device, ranges)
        if case.origin:
            tensors = case.origin.moved(tensors, self.healthy)
        spare_slots = case.spare_slots or int(case.stray_padding > 0)
        self.tensors = replace(tensors, num_slots=tensors.num_slots + spare_slots)
        self.batch = tensors.batch if size == tensors.batch.size else _part(tensors.batch, slice(size), slice(None))
        self.pool, self.opaque_pool = self._new_pools()
        self.pool.fill()
        self.opaque_pool.fill()
        self.constants = [view.tensor[0] for view in constants.build(constants.page_size, device)]
        if isinstance(tensors, StateTensors):
            layers = range(len(self.pool.views))
            self.pool.edit(Edit(x, slot, lambda row: row.fill(0)) for x in layers for slot in tensors.zeroed_slots)

    def _new_pools(self) -> tuple[KVPool, KVPool]:
        case = self.case
        used = range(case.origin.page * case.page_size, self.tensors.num_slots)
        whole_pages = range(used.start, used.stop + -used.stop % case.opaque.page_size)
        return (
            KVPool(case.kv, used, case.page_size, case.split_pages, self.device),
            KVPool(case.opaque, whole_pages, case.page_size, False, self.device),
        )

    def canary(self, **options: Any) -> Canary:
        """One with the case's options, or else `options`. It knows nothing yet."""
        case, slot_bytes = self.case, sum(view.row_bytes for view in self.pool.views + self.opaque_pool.views)
        arguments = self.tensors._canary_arguments()
        arguments |= {"device": self.device, "kv": self.pool.views, "mode": "log"}
        arguments |= {name: getattr(case, name) for name in _OPTIONS}
        arguments |= {"track_allocations": case.is_tracked, "constants": self.constants}
        arguments["kv_audit_bytes"] = 1 << 50 if case.audit_budget is None else case.audit_budget * slot_bytes
        if case.opaque.layers:
            arguments["opaque_kv"] = [view.tensor for view in self.opaque_pool.views]
            arguments["opaque_page_size"] = case.opaque.page_size
        if case.verify_budget is not None:
            arguments["capacities"] = replace(arguments["capacities"], per_forward_verify_capacity=case.verify_budget)
        return Canary(**arguments | options)

    def adopt(self, canary: Canary) -> None:
        """Tell the canary of the batch's past."""
        canary.allocate(torch.arange(self.pool.used.start, self.pool.used.stop, device=self.device))
        canary.write(self.tensors.history)

    def forward(self) -> torch.Tensor:
        """Write to each write slot that lies in the pool. Returns the slots that changed, on the CPU."""
        slots = self.batch.out_cache_loc.cpu().long().unique()
        slots = slots[(slots >= 0) & (slots < self.tensors.num_slots)]
        self.pool.forward(slots)
        self.opaque_pool.forward(slots)
        damaged = torch.tensor([each.slot for each in self.pool.after_forward], dtype=torch.int64)
        return torch.cat([slots, damaged]).unique()

    # Damage

    def plant(self, canary: Canary) -> Planting:
        """Damage the tensors, the KV and the records of `canary`, which has adopted the past."""
        case, targets = self.case, self.case.expanded.targets
        on_the_cpu = {name: words.cpu() for name, words in records_of(canary).items() if name in Records._fields}
        records, first_column = (
            Records(**{name: words.numpy() for name, words in on_the_cpu.items()}),
            case.origin.first_column(self.healthy),
        )
        damaged = DamagedStep(
            self.tensors, self.batch, self.pool, self.opaque_pool, records, first_column, case.form.has_rows
        )
        # Damage to the whole batch comes last, so that other damage finds the tensors as they were laid out.
        order = sorted(range(len(targets)), key=lambda at: DAMAGE[targets[at].damage.kind].affects is Affects.BATCH)
        blames = {at: _strike(damaged, targets[at]) for at in order if not targets[at].damage.needs & AFTER_THE_FORM}
        if case.stray_padding:
            self.batch.out_cache_loc[-case.stray_padding :] = self.pool.used[-1]
        if not case.form.is_a_plain_table:
            damaged.batch = in_form(self.batch, self.tensors._sequences, case.form)
        blames |= {at: _strike(damaged, targets[at]) for at in order if at not in blames}
        self.pool.edit(damaged.edits)
        self.opaque_pool.edit(damaged.opaque_edits)
        if self.device.type != "cpu":
            for name, changed in on_the_cpu.items():
                records_of(canary)[name].copy_(changed)
        return Planting(
            self._cut(damaged.batch), [blames[at] for at in range(len(targets))], damaged.freed, damaged.allocated
        )

    def _cut(self, batch: Any) -> list[AnyBatch]:
        cut = self.case.second_batch
        if not (self.case.form.is_a_plain_table and 0 < cut < batch.size):
            return [batch]
        token = sum(request.extend_len for request in self.healthy.requests[:cut])
        return [_part(batch, slice(cut), slice(token)), _part(batch, slice(cut, None), slice(token, None))]

    # A second step that only follows this one

    def follower(self, device: torch.device) -> Self:
        """A step on `device` with a pool of its own, to be kept up to date by copying. This step is on the CPU."""
        follower = copy.copy(self)
        follower.device = device
        follower.pool, follower.opaque_pool = follower._new_pools()
        follower.copy_kv(self, self.pool.watched)
        return follower

    def copy_kv(self, leader: "BuiltStep", slots: torch.Tensor) -> None:
        """Take the leader's rows of `slots`, and all of its opaque pages."""
        self.pool.copy_from(leader.pool, slots)
        self.opaque_pool.copy_from(leader.opaque_pool, leader.opaque_pool.watched)

    def copy_of(self, batch: AnyBatch) -> AnyBatch:
        """On this follower's device. The batch is its leader's, or is made from that."""
        copies: dict[str, Any] = {}
        origin, table = self.case.origin, getattr(self.batch, "req_to_token", None)
        for each in fields(batch):
            if not isinstance(tensor := getattr(batch, each.name), torch.Tensor):
                continue
            if table is not None and tensor is table:
                used = table[origin.row :, origin.first_column(self.healthy) :]
                copies[each.name] = origin.table(used, self.healthy, self.case.form.table_slack, self.device)
            else:
                copies[each.name] = placed(tensor.clone(memory_format=torch.contiguous_format), self.device)
        return replace(batch, **copies)


def records_of(canary: Canary) -> dict[str, torch.Tensor]:
    """All that it keeps of each slot, as `[slots, words]` tensors. Only some canaries have pins and shares."""
    if canary.mode == "none":  # It keeps nothing, so damage to its records is lost.
        return {name: torch.zeros((canary.num_slots, 2), dtype=torch.int64) for name in ("hot", "cold")}
    pool = canary._pool
    records = {"hot": pool.hot, "cold": pool.cold}
    if pool.pins.tensor is not None:
        records["pins"] = pool.pins.tensor
    if pool.opaque is not None:
        records["shares"] = pool.opaque.sums[:, None]
    return records


def _part(batch: Batch, requests: slice, tokens: slice) -> Batch:
    cuts = dict.fromkeys(_PER_REQUEST, requests) | dict.fromkeys(_PER_TOKEN, tokens)
    return replace(batch, **{name: x[cut] for name, cut in cuts.items() if (x := getattr(batch, name)) is not None})


def _aim(damage: Damage, hit: int) -> Aim:
    """Each hit is at the next place, in the next word of KV, and at another byte of that word."""
    byte = damage.byte + 4 * hit + (hit + hit // 4) % 4
    return Aim(damage.place + hit, damage.variant + hit, damage.layer, byte, damage.value, damage.hits)


def _strike(damaged: DamagedStep, target: Target) -> Blame | None:
    """Do one target's damage, as often as it asks and has room for."""
    damage, kind = target.damage, DAMAGE[target.damage.kind]

    def victim(hit: int) -> Victim:
        return Victim(damaged, target.request, target.stranger, kind.needs, _aim(damage, hit))

    first = victim(0)
    blame = kind.plant(first)
    if blame is None or not kind.repeats:
        return blame
    further = [kind.plant(victim(hit)) for hit in range(1, min(damage.hits, first.places))]
    return blame._replace(slots=blame.slots.union(*(each.slots for each in further if each)))


@dataclass(frozen=True, eq=False)
class PlantedFault:
    """What `FaultCase.build` and `plant` give: a `canary` that knows the healthy past, and the damaged `batch`.

    The fault must be reported for one of `reasons`, in one of `slots`.
    """

    canary: Canary
    batch: AnyBatch
    reasons: frozenset[Reason]
    slots: frozenset[int | None]
    _built: BuiltStep = field(repr=False)

    def step(self) -> Report:
        """Run the faulty forward under the canary, and return its report."""
        with self.canary.step(self.batch):
            self._built.forward()
        return self.canary.report()


def plant_one(case: StepCase, device: torch.device | str, options: dict[str, Any]) -> PlantedFault:
    """For a case with one victim. `options` are `Canary`'s."""
    built = BuiltStep(case, torch.device(device))
    canary = built.canary(**options)
    built.adopt(canary)
    planting = built.plant(canary)
    planting.tell(built, canary)
    (batch,), (blame,) = planting.batches, planting.blames
    assert blame is not None, "public damage says who is to blame"
    return PlantedFault(canary, batch, blame.reasons, blame.slots, built)
