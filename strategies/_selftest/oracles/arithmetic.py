"""Properties of plans, fingerprints, capacities and error messages."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from kvcanary import reference
from kvcanary.reference import VerifyPlan, WritePlan

from ..._forward.batches import Lengths
from ..._forward.capacity_configs import CapacityConfig, InvalidCapacityConfig
from ..._forward.invalid_batches import InvalidBatch
from ..._forward.kv_layouts import KVLayout
from .differential import Discrepancy, subject_backend
from .step_checks import check_step

_PLAN_TENSORS = ("req_pool_indices", "prefix_lens", "extend_seq_lens", "req_to_token")


def _plan_launchers() -> list[Callable[..., None]]:
    if subject_backend() == "reference":
        return [reference.launch_plan_offsets_kernel]
    from kvcanary import kernels

    return [reference.launch_plan_offsets_kernel, kernels.launch_plan_offsets_kernel]


def _plan_arguments(tensors: dict[str, Any], size: int, device: torch.device) -> dict[str, Any]:
    plans = {"verify_plan": VerifyPlan.allocate(size + 1, device), "write_plan": WritePlan.allocate(size + 1, device)}
    return {name: tensors[name] for name in _PLAN_TENSORS} | plans


def check_plan(lengths: Lengths, device: torch.device) -> None:
    tile, size = 16, len(lengths.pairs)
    batch = lengths.as_batch().build(device).batch
    expected = [
        [0, *accumulate(lengths.prefix_lens), 0],
        [0, *accumulate(-(-prefix // tile) for prefix in lengths.prefix_lens), 0],
        [0, *accumulate(lengths.extend_seq_lens), 0],
        [*batch.req_pool_indices.tolist(), -1, 0],
    ]
    for launch in _plan_launchers():
        arguments = _plan_arguments({name: getattr(batch, name) for name in _PLAN_TENSORS}, size, device)
        launch(**arguments, num_tokens=len(batch.input_ids), tile=tile)
        found = [
            offsets.tolist() for plan in ("verify_plan", "write_plan") for offsets in vars(arguments[plan]).values()
        ]
        if found != expected:
            raise Discrepancy(f"{launch.__module__} plans {found}, not {expected}")


def check_layout(layout: KVLayout, device: torch.device) -> None:
    """Fingerprints are taken and audited alike by both backends, and do not depend on the physical layout."""
    check_step(layout, device)
    slots = torch.arange(7)
    layers = tuple(replace(layer, order="pthd", gap=0, offset=0) for layer in layout.layers)
    ours, plain = (reference.fingerprint(each.build(7), slots) for each in (layout, KVLayout(layers, 1, layout.seed)))
    if not torch.equal(ours, plain):
        raise Discrepancy("the same values have another fingerprint in a contiguous pool")


def check_capacities(config: CapacityConfig, device: torch.device) -> None:
    """Each batch that an engine with these settings can form must fit."""
    capacities, drafts = config.build(), config.speculative_num_draft_tokens or 1
    batches = {
        "a decode step of every request": (config.req_to_token_pool_size, config.req_to_token_pool_size * drafts),
        "the largest graph": (config.cuda_graph_max_bs, config.cuda_graph_max_bs * drafts),
    }
    if config.chunked_prefill_size is None or config.chunked_prefill_size < 0:
        batches |= {
            "a full prefill": (1, config.max_prefill_tokens),
            "the longest prompt": (1, config.max_seq_len_per_req),
        }
    else:
        batches["a full chunk"] = (1, min(config.max_prefill_tokens, config.chunked_prefill_size))
    for name, (requests, tokens) in batches.items():
        if requests > capacities.per_forward_write_req_capacity or tokens > capacities.per_forward_write_entry_capacity:
            raise Discrepancy(f"{name}, with {requests} requests and {tokens} tokens, does not fit {capacities}")
    if capacities.per_forward_verify_capacity < config.pool_slot_count:
        raise Discrepancy(f"a batch that reads each of {config.pool_slot_count} slots once overflows {capacities}")


def _expect_error(message: str, call: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
    try:
        call(*arguments, **keywords)
    except ValueError as error:
        if str(error) != message:
            raise Discrepancy(f"expected the error {message!r}, got {str(error)!r}") from None
    else:
        raise Discrepancy(f"expected the error {message!r}, got none")


def check_invalid_capacities(case: InvalidCapacityConfig, device: torch.device) -> None:
    _expect_error(case.message, case.build)


def check_invalid_batch(case: InvalidBatch, device: torch.device) -> None:
    message = case.message_on(device)
    for backend in {"reference", subject_backend()}:
        _expect_error(message, case.run, device, backend=backend)
    if case.name in _PLAN_TENSORS and case.defect != "capacity":
        arguments = _plan_arguments(case.arguments(device), len(case.valid.requests) + 2, device)
        for launch in _plan_launchers():
            _expect_error(message, launch, **arguments, num_tokens=0)
