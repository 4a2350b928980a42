from dataclasses import replace

import pytest
from hypothesis import given
from my_engine import plan_offsets, slot_mapping

from kvcanary import CanaryLaunchCapacities, reference
from kvcanary.strategies import BatchCase, RequestCase, check_against_reference, prefix_extend_lengths


@given(prefix_extend_lengths(max_requests=16))
def test_plan_matches_the_reference(kvcanary_device, lengths):
    batch = lengths.as_batch().build(kvcanary_device).batch
    check_against_reference(
        plan_offsets,
        reference.launch_plan_offsets_kernel,
        req_pool_indices=batch.req_pool_indices,
        prefix_lens=batch.prefix_lens,
        extend_seq_lens=batch.extend_seq_lens,
        req_to_token=batch.req_to_token,
        num_tokens=len(batch.input_ids),
        verify_plan=reference.VerifyPlan.allocate(16, kvcanary_device),
        write_plan=reference.WritePlan.allocate(16, kvcanary_device),
        tile=128,
    )


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_prefill_under_the_canary(make_canary, kvcanary_device, page_size):
    """The fixture fails this test at teardown if the canary saw a violation, or checked nothing."""
    case = BatchCase((RequestCase(0, 40), RequestCase(0, 3)), page_size=page_size, convention="vllm")
    tensors, vllm = case.build(kvcanary_device), case.to_vllm(kvcanary_device)
    capacities = CanaryLaunchCapacities.from_args(
        req_to_token_pool_size=2, max_seq_len_per_req=64, pool_slot_count=tensors.num_slots
    )
    canary = make_canary(num_slots=tensors.num_slots, capacities=capacities)
    slots = slot_mapping(vllm["block_table"], vllm["query_start_loc"], vllm["positions"], page_size)
    with canary.step(replace(tensors.batch, out_cache_loc=slots)):
        pass  # the forward
