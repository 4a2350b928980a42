"""The error texts, letter for letter, and the order in which they are checked."""

import dataclasses

import numpy as np
import pytest
import torch
from toy import Toy, capacities

from kvcanary import Batch, Canary, CanaryLaunchCapacities, KVView, configure, reference
from kvcanary.reference import VerifyPlan, WritePlan

GPUS = torch.cuda.device_count()
SETTINGS = {"req_to_token_pool_size": 4, "max_seq_len_per_req": 100, "pool_slot_count": 50}


def message(call, *args, **kwargs):
    with pytest.raises(ValueError, match=r"^kv-canary: ") as raised:
        call(*args, **kwargs)
    return str(raised.value).removeprefix("kv-canary: ")


def ints(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.int64, device=device)


def tensors(**changes):
    per_request = {"req_pool_indices": ints(2), "prefix_lens": ints(2), "extend_seq_lens": ints(2)}
    return per_request | {"req_to_token": ints(3, 4)} | changes


def batch(**changes):
    return Batch(**tensors(**{"input_ids": ints(5), "out_cache_loc": ints(5)} | changes))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (150, 4, 16384)),
        ({"max_prefill_tokens": 10}, (150, 4, 100)),
        ({"max_prefill_tokens": 10, "chunked_prefill_size": -1}, (150, 4, 100)),
        ({"max_prefill_tokens": 10, "chunked_prefill_size": 20}, (150, 4, 10)),
        ({"chunked_prefill_size": 0}, (150, 4, 4)),
        ({"chunked_prefill_size": 8, "cuda_graph_max_bs": 6, "speculative_num_draft_tokens": 3}, (150, 6, 18)),
        ({"pool_slot_count": np.int32(2**30)}, (3 * 2**30, 4, 16384)),
    ],
)
def test_from_args(changes, expected):
    assert dataclasses.astuple(CanaryLaunchCapacities.from_args(**SETTINGS | changes)) == expected


def test_from_args_checks_in_order():
    texts = {
        "req_to_token_pool_size": "req_to_token_pool_size must be positive, got -1",
        "max_seq_len_per_req": "max_seq_len_per_req must be positive, got -1",
        "pool_slot_count": "pool_slot_count must be positive, got -1",
        "cuda_graph_max_bs": "cuda_graph_max_bs must be non-negative, got -1",
        "speculative_num_draft_tokens": "speculative_num_draft_tokens must be non-negative, got -1",
        "max_prefill_tokens": "max_prefill_tokens must be positive, got -1",
    }
    arguments = dict.fromkeys(texts, -1)
    for name, text in texts.items():
        assert message(CanaryLaunchCapacities.from_args, **arguments) == text
        arguments[name] = 1


def test_capacities_are_checked_in_order_frozen_and_keyword_only():
    assert message(capacities, 0, 0, 0) == "per_forward_verify_capacity must be positive, got 0"
    assert message(capacities, 1, -2, 0) == "per_forward_write_req_capacity must be positive, got -2"
    assert message(capacities, 1, 1, 0) == "per_forward_write_entry_capacity must be positive, got 0"
    assert message(capacities, torch.tensor(1)) == "per_forward_verify_capacity must be an integer, got tensor(1)"
    assert message(capacities, np.ones(2, int)) == "per_forward_verify_capacity must be an integer, got array([1, 1])"
    with pytest.raises(dataclasses.FrozenInstanceError):
        capacities().per_forward_verify_capacity = 1
    with pytest.raises(TypeError):
        CanaryLaunchCapacities(1, 1, 1)


def test_batch_checks_in_order():
    faults = [
        ("out_cache_loc", ints(5, 1), "out_cache_loc must be 1-D, got shape (5, 1)"),
        ("req_to_token", ints(3), "req_to_token must be 2-D, got shape (3,)"),
        ("extend_seq_lens", ints(3), "extend_seq_lens length must be 2, got 3"),
        ("positions", ints(4), "positions length must be 5, got 4"),
        ("prefix_lens", ints(2, device="meta"), "prefix_lens must be on req_pool_indices's device cpu, got meta"),
        ("prefix_digests", ints(2).int(), "prefix_digests must be int64, got torch.int32"),
        ("page_size", 2**30 + 1, "page_size must be at most 1073741824, got 1073741825"),
        ("ring", True, "ring needs a sliding_window"),
    ]
    for first, (name, value, text) in enumerate(faults):
        assert message(batch, **{name: value}) == text
        assert message(batch, **{name: value for name, value, _ in faults[first:]}) == text


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_batch_takes_what_engines_have():
    assert batch(page_size=np.int64(2**30), sliding_window=np.int32(4)).page_size == 2**30
    assert batch(req_to_token=ints(3, 8)[:, ::8]).req_to_token.shape == (3, 1)
    assert message(batch, req_to_token=ints(3, 4)[:, ::2]) == "req_to_token must be contiguous"
    assert message(batch, req_to_token=ints(3, 4).to_sparse()) == "req_to_token must be contiguous"
    assert message(batch, req_to_token=ints(3, 4).to_sparse_csr()) == "req_to_token must be contiguous"
    assert message(batch, input_ids=ints(), out_cache_loc=ints()) == "input_ids must be 1-D, got shape ()"
    assert message(batch, ring=1, sliding_window=4) == "ring must be True or False, got 1"


def test_plan_errors_are_alike_on_both_backends(backend, kvcanary_device):
    if backend == "triton":
        from kvcanary.kernels import launch_plan_offsets_kernel as launch
    else:
        launch = reference.launch_plan_offsets_kernel
    good = {"verify_plan": VerifyPlan.allocate(2), "write_plan": WritePlan.allocate(2), "num_tokens": 0}
    for changes, text in [
        ({"verify_plan": VerifyPlan.allocate(1)}, "verify_plan.entry_offsets length must be >= 3, got 2"),
        ({"write_plan": WritePlan(ints(3), ints(3).int())}, "write_plan.rows must be int64, got torch.int32"),
        (
            dict.fromkeys(["req_pool_indices", "prefix_lens", "extend_seq_lens"], ints(3)),
            "verify_plan.entry_offsets length must be >= 4, got 3",
        ),
        ({"write_plan": None}, "write_plan must be a WritePlan, got NoneType"),
        ({"num_tokens": -1}, "num_tokens must be non-negative, got -1"),
        ({"tile": 24}, "tile must be a power of two, got 24"),
    ]:
        assert message(launch, **tensors(**good | changes)) == text


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"num_slots": 0}, "num_slots must be positive, got 0"),
        ({"num_slots": 2**31}, "num_slots must be at most 2147483647, got 2147483648"),
        ({"capacities": None}, "capacities must be a CanaryLaunchCapacities, got NoneType"),
        ({"kv": ints(8, 2)}, "kv must be a list of tensors or KVViews, got Tensor"),
        ({"kv": [ints(8), [1]]}, "kv[1] must be a [slots, ...] tensor or a KVView, got list"),
        ({"kv": [ints(7, 2)]}, "kv[0] length must be >= 8, got 7"),
        ({"kv": [ints(8, 0)]}, "kv[0] must hold at least one byte a slot, got shape (8, 0)"),
        ({"kv": [ints(8), ints(8, device="meta")]}, "kv[1] must be on the canary's device cpu, got meta"),
        ({"reserved_slots": [8]}, "reserved_slots must be at most 7, got 8"),
        ({"reserved_slots": [-1]}, "reserved_slots must be non-negative, got -1"),
        ({"reserved_slots": 0}, "reserved_slots must be a sequence of slots, got int"),
        ({"padding_row": 0.0}, "padding_row must be an integer, got 0.0"),
        ({"mode": "warn"}, "mode must be one of 'raise', 'log', 'none', got 'warn'"),
        ({"poison": "yes"}, "poison must be True or False, got 'yes'"),
        ({"kv_audit_bytes": -1}, "kv_audit_bytes must be non-negative, got -1"),
        ({"on_overflow": None}, "on_overflow must be one of 'rotate', 'skip', got None"),
        ({"backend": "cuda"}, "backend must be one of 'auto', 'triton', 'reference', got 'cuda'"),
        ({"device": "gpu"}, "device must name a torch device, got 'gpu'"),
        ({"device": "meta"}, "device must be a CPU or a CUDA or ROCm GPU, got meta"),
        ({"device": f"cuda:{GPUS}"}, f"device cuda:{GPUS} is not available: torch sees {GPUS} GPUs"),
    ],
)
def test_canary_arguments(changes, text):
    assert message(Canary, **{"num_slots": 8, "capacities": capacities(), "device": "cpu"} | changes) == text


def test_auto_is_triton_on_a_gpu_where_it_can_run(monkeypatch):
    launch = pytest.importorskip("kvcanary.kernels.launch", reason="Triton is not available on this platform")

    def chosen(backend, device):
        return configure.choose_backend(backend, torch.device(device)).__name__

    monkeypatch.setattr(launch, "obstacle", lambda device: None)
    assert [chosen("auto", "cuda"), chosen("triton", "cpu")] == ["TritonBackend"] * 2
    assert [chosen("auto", "cpu"), chosen("reference", "cuda")] == ["ReferenceBackend"] * 2
    monkeypatch.setattr(launch, "obstacle", lambda device: "it is Tuesday")
    assert chosen("auto", "cuda") == "ReferenceBackend"
    assert message(chosen, "triton", "cpu") == "backend='triton' cannot run on cpu: it is Tuesday"


@pytest.mark.parametrize("make", [batch, lambda: VerifyPlan.allocate(2), lambda: WritePlan.allocate(2)])
def test_holders_of_tensors_are_frozen_and_compare_by_identity(make):
    first = make()
    assert first != make()
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(first, dataclasses.fields(first)[0].name, None)


def test_kv_view_arguments():
    assert message(KVView, [1]) == "tensor must be a Tensor, got list"
    assert message(KVView, ints(2, 2).to_sparse()) == "tensor must be a plain strided tensor"
    assert message(KVView, ints(2).cfloat().conj()) == "tensor must be a plain strided tensor"
    assert message(KVView, ints(2, 2), page_dim=2) == "page_dim must be a dimension of shape (2, 2), got 2"
    assert message(KVView, ints(2, 2), page_dim=1, token_dim=-1) == "page_dim and token_dim must differ, got 1 and -1"


def test_refused_calls_change_nothing(backend, kvcanary_device):
    toy = Toy(kvcanary_device, backend)
    canary, slots = toy.canary, toy.ints(0, 1)
    too_many = toy.batch(*[(0, 0, 1)] * 9)
    too_long = toy.batch((0, 0, 1), input_ids=toy.ints(*[0] * 4097), out_cache_loc=toy.ints(*[0] * 4097))
    for call in (canary.step, canary.write, canary.verify):
        assert message(call, too_many) == "bs=9 exceeds write_req_capacity=8"
        assert message(call, too_long) == "num_tokens=4097 exceeds write_entry_capacity=4096"
        assert message(call, None) == "batch must be a Batch, got NoneType"
    assert message(canary.step, toy.batch((0, 0, 1)), too_many) == "bs=9 exceeds write_req_capacity=8"
    assert message(canary.step) == "step needs at least one batch"
    assert message(canary.free, [0]) == "slots must be a Tensor, got list"
    assert message(canary.allocate, slots.to("meta")) == f"slots must be on the canary's device {toy.device}, got meta"
    assert message(canary.copy, slots, slots[:1]) == "dst length must be 2, got 1"
    assert message(canary.restore, slots, ints(2, 3)) == "saved must be 2-D with 4 columns, got shape (2, 3)"
    assert message(canary.restore, slots, ints(3, 4)) == "saved length must be 2, got 3"
    assert message(canary.restore, slots, ints(2, 4).int()) == "saved must be int64, got torch.int32"
    assert not canary.save(toy.table.flatten()).any()
    assert canary.report().steps == 0
