"""How much of the memory that SGLang would give its pools the canaries need."""

from typing import Any

from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator
from sglang.srt.runtime_context import get_memory, get_parallel, get_schedule

from kvcanary.records import RECORD_WORDS

_FIXED_BYTES = 32 << 20  # workspaces, tables, graphs, and the records of recurrent states
_MOST_REQUESTS = 4096  # that SGLang chooses by itself


def less_our_share(configurator: Any, budget: int) -> int:
    """Reckoned for pools that take the whole budget, which the real ones then fall just short of."""
    if get_parallel().nnodes > 1:  # each rank sizes its own pool, and another host may not have the switch on
        return budget
    budget = max(0, budget - _FIXED_BYTES)
    schedule, memory = get_schedule(), get_memory()
    sizes = create_memory_pool_configurator(configurator).calculate_pool_sizes(budget, schedule.page_size)
    full, window = sizes.full_max_total_num_tokens or sizes.max_total_num_tokens, sizes.swa_max_total_num_tokens or 0
    records, words = full + window, 0
    if memory.enable_hierarchical_cache:
        records += full * (memory.hicache_size * 1e9 / budget if memory.hicache_size > 0 else memory.hicache_ratio)
    elif window:  # the list of each request's window
        reach = min(configurator.sliding_window_size, configurator.model_config.context_len)
        words = (schedule.max_running_requests or _MOST_REQUESTS) * reach + window
    return max(0, budget - int(8 * (RECORD_WORDS * records + words)))
