"""Decides what can be checked in a worker's pool, and says what cannot."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from kvcanary.serving.adapter import PoolSpec
from kvcanary.serving.settings import Settings
from kvcanary.serving.versions import refuse, unsupported

from . import needs
from .release import CacheGroup, Deployment, LayerCost, StrangeGroup, VllmWorker

_RECORD_BYTES = 32
_FIXED_BYTES = 32 << 20  # workspaces, tables and graphs


def refuse_what_cannot_be_checked(worker: VllmWorker, deployment: Deployment, settings: Settings) -> None:
    refuse(worker.features_beyond_reach())
    if worker.has_connector:
        needs.require(needs.CONNECTORS)
    if settings.mode == "abort":
        needs.require(needs.ABORTS)
        if worker.has_connector:
            needs.require(needs.QUARANTINE)
        if deployment.may_span_hosts:
            needs.require(needs.OTHER_HOSTS)
        refuse(
            {"pipeline stages under torchrun, in abort mode": deployment.has_twin_schedulers and deployment.has_stages}
        )
    if settings.checks().poison and worker.has_connector:
        raise unsupported("a KV connector with poison", "poison could land on a transfer, so turn it off")


def less_our_share(kv_bytes: int, layers: Iterable[LayerCost]) -> int:
    """What is left for KV beside its records, however vLLM will group the layers."""
    slot_bytes: dict[object, float] = defaultdict(float)
    for layer in layers:
        slot_bytes[layer.kind] += layer.slot_bytes
    share = _RECORD_BYTES * len(slot_bytes) / min(slot_bytes.values()) if slot_bytes else 0
    return max(0, int((kv_bytes - _FIXED_BYTES) / (1 + share)))


@dataclass
class PoolPlan:
    known: list[CacheGroup] = field(default_factory=list)  # every group whose blocks are understood
    checked: list[CacheGroup] = field(default_factory=list)  # those that a canary can follow from step to step
    checks_axes: bool = False  # M-RoPE's
    reads_opaque_pages: bool = True
    not_covered: list[str] = field(default_factory=list)

    @property
    def constants(self) -> list[torch.Tensor]:
        if not needs.is_on(needs.SCALES):
            return []
        return [scale for group in self.checked for layer in group.layers for scale in layer.scales]

    @property
    def covered(self) -> list[str]:
        covered = []
        for group in self.checked:
            tensors = len(group.kv) + (len(group.opaque_kv) if self.reads_opaque_pages else 0)
            covered.append(f"layer group {group.index}: {group.kind.value}, {tensors} tensors")
        if self.checks_axes:
            covered.append("M-RoPE's axes")
        if self.constants:
            covered.append(f"{len(self.constants)} KV scales")
        return covered

    def overlays(self) -> list[list[CacheGroup]]:
        """Groups that lie over the same bytes in the same way, and so can share a canary."""
        overlays: dict[Any, list[CacheGroup]] = defaultdict(list)
        for group in (part for whole in self.checked for part in whole.parts or [whole]):
            places = frozenset((view.tensor.data_ptr(), view.row_shape, view.byte_strides) for view in group.kv)
            opaque = frozenset((pages.data_ptr(), pages.shape, pages.stride()) for pages in group.opaque_kv)
            overlays[group.is_state, group.page_size, places, opaque].append(group)
        return list(overlays.values())

    def pools(self, worker: VllmWorker) -> list[PoolSpec]:
        """One for each of `overlays`."""
        numbers = worker.layer_numbers(layer.name for group in self.known for layer in group.layers)
        return [
            PoolSpec(
                num_slots=worker.num_blocks * group.page_size,
                page_size=group.page_size,
                max_requests=worker.most_requests,
                max_new_tokens=worker.most_tokens,
                max_tokens=worker.num_blocks * group.block_size,
                kv=group.kv,
                layers=_layers_of_views(group, others, numbers),
                opaque_kv=group.opaque_kv if self.reads_opaque_pages else (),
                reserved_slots=range(group.page_size),  # the null block
                constants=self.constants if number == 0 else (),
                device=worker.device,
                # Where vLLM clears each new block, NaN in the unwritten rest of one is a broken promise.
                default_checks={"check_unowned": "tails"} if worker.zeroes_blocks and not group.is_state else {},
                # A convolution's states overlap, so poison for one would land in the others.
                fixed_checks={"poison": False} if group.states_per_block > 1 else {},
            )
            for number, (group, *others) in enumerate(self.overlays())
        ]


def _layers_of_views(group: CacheGroup, others: list[CacheGroup], numbers: dict[str, int]) -> list[list[int]]:
    """The `others` lie over the same bytes."""
    layers = defaultdict(set)
    for layer in (layer for each in (group, *others) for layer in each.layers):
        for view in layer.views:
            layers[view.tensor.data_ptr()].add(numbers[layer.name])
    return [sorted(layers[view.tensor.data_ptr()]) for view in group.kv]


def plan_pools(worker: VllmWorker, settings: Settings) -> PoolPlan:
    """A model with no KV cache, such as an encoder, gets a plan with no groups."""
    plan = PoolPlan(reads_opaque_pages=not settings.checks().poison)
    if worker.drafter_layers():
        plan.not_covered.append("the draft model's KV from step to step, since it is written after the check")
    for group in worker.layer_groups():
        if isinstance(group, StrangeGroup):
            plan.not_covered.append(f"layer group {group.number} ({group.layers} layers): {group.what}")
            continue
        plan.known.append(group)
        if group.moves_unseen:
            what = f"recurrent state with {group.moves_unseen}"
            plan.not_covered.append(f"layer group {group.index} ({len(group.layers)} layers): {what}")
            continue
        plan.checked.append(group)
        unknown = Counter(
            (layer.unknown_layout, plan.reads_opaque_pages and layer.pages is not None)
            for layer in group.layers
            if layer.unknown_layout
        )
        for (layout, has_pages), layers in unknown.items():
            what = "the values, and the bytes of unfilled pages," if has_pages else "the bytes"
            plan.not_covered.append(f"{what} of {layers} layers of group {group.index}, laid out by {layout}")
    if not worker.num_groups:
        return plan
    if not plan.checked:
        raise unsupported("this model", "; ".join(plan.not_covered))

    if worker.uses_mrope and needs.is_on(needs.AXES):
        has_attention = not all(group.is_state for group in plan.checked)
        if obstacle := worker.obstacle_to_axes() if has_attention else "no checked group of attention layers":
            plan.not_covered.append(f"M-RoPE's axes, with {obstacle}")
        else:
            plan.checks_axes = True
    if needs.is_on(needs.LISTS) and worker.derives_tables():
        plan.not_covered.append("the page lists that the attention backend derives from the block table")
    return plan
