"""The parts of an engine that are under test."""

import torch


def slot_mapping(block_table, query_start_loc, positions, page_size):
    """The slot that each new token's KV goes to."""
    request = torch.repeat_interleave(query_start_loc.diff())
    return block_table[request, positions // page_size] * page_size + positions % page_size


def plan_offsets(*, req_pool_indices, prefix_lens, extend_seq_lens, verify_plan, write_plan, tile, **_):
    """Where each request's work begins, for batches with no padding and no window."""
    size = len(req_pool_indices)
    verify_plan.entry_offsets[1 : size + 1] = prefix_lens.cumsum(0)
    verify_plan.tile_offsets[1 : size + 1] = ((prefix_lens + tile - 1) // tile).cumsum(0)
    write_plan.token_offsets[1 : size + 1] = extend_seq_lens.cumsum(0)
    write_plan.rows[:size], write_plan.rows[size] = req_pool_indices, -1
