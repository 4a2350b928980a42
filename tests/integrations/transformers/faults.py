"""Bugs to plant in the real engine. Each is a context manager, written against the engine's own objects."""

from contextlib import contextmanager, nullcontext
from itertools import count
from math import nan
from typing import NamedTuple
from unittest.mock import patch

import torch
from integrations.transformers.rig import HAS_SECTORS
from transformers.generation.continuous_batching import cache, input_outputs, model_runner, offloading_manager

if HAS_SECTORS:
    from transformers.generation.continuous_batching.cache_allocators import (
        SlidingAttentionCacheAllocator,
        cache_allocator,
    )
else:
    from transformers.generation.continuous_batching.cache_manager import BlockManager, SlidingAttentionCacheAllocator

_STEP = 3  # in which a one-off fault happens; some requests are decoding by then


def allocators(pool):
    return list(pool.cache_allocators.values()) if HAS_SECTORS else pool.group_cache_managers


def last_values(pool, group=-1):
    """The V rows of a group's last layer, as the engine's indices address them."""
    if not HAS_SECTORS:
        return pool.value_cache[-1]
    allocator = allocators(pool)[group]
    return (getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views)[allocator.layer_indices[-1]][
        1
    ]


def first_index(pool, page, group=-1):
    """The engine's index of a page's first token."""
    return page * (allocators(pool)[group].block_physical_stride if HAS_SECTORS else pool.block_size)


def flip_bit(pool, page, group=-1):
    last_values(pool, group)[first_index(pool, page, group)].view(torch.int32).view(-1)[-1:] ^= 1


@contextmanager
def wrapped(owner, name, hook):
    original = getattr(owner, name)
    with patch.object(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs)):
        yield


def _in_one_step(owner, name, damage):
    steps = count()

    def hook(original, engine_part, *args, **kwargs):
        original(engine_part, *args, **kwargs)
        warming_up = any(name.startswith("__warmup") for name in allocators(engine_part.cache)[0].block_table)
        if not warming_up and next(steps) == _STEP:
            damage(engine_part)

    return wrapped(owner, name, hook)


def _in_one_batch(damage):
    """Call `damage` with the engine's input tensors, once it has filled them."""

    def finished(io):
        damage(io)
        if io.input_ids.is_cuda:
            torch.cuda.synchronize()

    return _in_one_step(input_outputs.ContinuousBatchingIOs, "prepare_batch_tensors", finished)


def _after_one_forward(damage):
    def on_stream(runner):
        stream = runner.inputs_and_outputs.compute_stream
        with torch.cuda.stream(stream) if stream else nullcontext():
            damage(runner.cache, runner.inputs_and_outputs)

    return _in_one_step(model_runner.ModelRunner, "compute_batch", on_stream)


def _oldest_table(pool, group=-1):
    return next(iter(allocators(pool)[group].block_table.values()))


def flipped_bit(group=-1):
    return _after_one_forward(lambda pool, _: flip_bit(pool, _oldest_table(pool, group)[0], group))


def swapped_reads():
    """The page tables are right; what the model is given is not."""

    return _in_one_batch(lambda io: io.read_index_storage[-1, :2].copy_(io.read_index_storage[-1, :2].flip(0)))


def foreign_block_table_entry():
    def fill(original, pool, request_id, past, query, table):
        original(pool, request_id, past, query, table)
        table[0, 0] = table[0, 1]

    return wrapped(cache.PagedAttentionCache, "fill_block_table", fill)


def shifted_positions():
    return _in_one_batch(lambda io: io.position_ids.add_(1))


def wrong_input_token():
    return _in_one_batch(lambda io: io.input_ids.bitwise_xor_(1))


def padding_written_to_a_real_slot():
    return _in_one_batch(lambda io: io.write_index_storage[0, io.num_q_tokens - 1].copy_(io.read_index_storage[0, 0]))


def not_a_number():
    return _after_one_forward(lambda pool, io: last_values(pool).index_fill_(0, io.write_index_storage[-1, :1], nan))


def skipped_write():
    """From its second use on, a slot's last layer keeps what it held."""
    used = set()

    def compute(original, runner, model, inputs):
        values, slots = last_values(runner.cache), inputs["write_index"][-1]
        reused = [slot for slot in slots.tolist() if slot in used]
        held = values[reused]
        original(runner, model, inputs)
        values[reused] = held
        used.update(slots.tolist())

    return wrapped(model_runner.ModelRunner, "compute_batch", compute)


def colliding_cache_keys():
    """A page's key leaves out its tokens."""
    if HAS_SECTORS:
        return wrapped(cache_allocator, "compute_block_hash", lambda key, parent, tokens: key(parent, []))
    return wrapped(BlockManager, "compute_hash", lambda key, self, parent, tokens, group_id: key(self, parent, [], 0))


def skipped_fork_copy():
    owner, name = (
        (cache_allocator.CacheAllocator, "copy_blocks") if HAS_SECTORS else (cache.PagedAttentionCache, "copy_cache")
    )
    return wrapped(owner, name, lambda *_: None)


def stale_reload():
    """Reloading from the CPU leaves out one layer."""

    def restore(original, offloader, requests):
        with offloader._stream_ctx():
            held = last_values(offloader.cache).clone()
            original(offloader, requests)
            last_values(offloader.cache).copy_(held)

    return wrapped(offloading_manager.OffloadingManager, "restore_scheduled_requests", restore)


def ring_off_by_one():
    def read(original, allocator, request_id, past, query):
        return original(allocator, request_id, past + (past >= allocator.sliding_window), query)

    return wrapped(SlidingAttentionCacheAllocator, "get_read_indices", read)


def wrong_carry_over():
    """In async batching, a request is given another's sampled token."""

    def infer(original, io):
        sources = original(io)
        return torch.where(sources >= 0, 0, sources)

    return wrapped(input_outputs.ContinuousBatchingAsyncIOs, "infer_carry_over_ids", infer)


def _give_back(pool, pages):
    if HAS_SECTORS:
        pool.pool.free_blocks(allocators(pool)[-1].index, pages)
    else:
        pool._block_manager.free_blocks(pages, shareable=False)


def early_free():
    return _after_one_forward(lambda pool, _: _give_back(pool, _oldest_table(pool)[:1]))


def double_free():
    def free(original, pool, request_id, **kwargs):
        pages = allocators(pool)[-1].block_table.get(request_id, [])[-1:]
        original(pool, request_id, **kwargs)
        _give_back(pool, pages)

    return wrapped(cache.PagedAttentionCache, "free_blocks", free)


def leaked_page():
    def free(original, pool, request_id, **kwargs):
        del allocators(pool)[-1].block_table[request_id][-1]
        original(pool, request_id, **kwargs)

    return wrapped(cache.PagedAttentionCache, "free_blocks", free)


def empty_the_prefix_cache(pool):
    if HAS_SECTORS:
        pool.evict_cached_blocks()
    else:
        pool._block_manager.has_enough_free_blocks(pool.num_blocks)  # it evicts what it must


class Row(NamedTuple):
    """One request of a decode step."""

    place: int
    reads: torch.Tensor  # its part of `read_index`, without the new token


@contextmanager
def at_the_victim(bug):
    """Call `bug(io, victim, other)` in the first decode step that the request "victim" shares with another."""
    struck = []

    def prepare(original, io, *args, **kwargs):
        original(io, *args, **kwargs)
        rows, start = {}, 0
        for place, request in enumerate(io.requests_in_batch):
            end = start + request.state.position_offset
            rows[request.state.request_id], start = Row(place, io.read_index_storage[0, start : end - 1]), end
        decodes = all(request.query_length == 1 for request in io.requests_in_batch)
        if decodes and "victim" in rows and len(rows) > 1 and not struck:
            struck.append(True)
            bug(io, rows.pop("victim"), next(iter(rows.values())))
            if io.input_ids.is_cuda:
                torch.cuda.synchronize()

    with wrapped(input_outputs.ContinuousBatchingIOs, "prepare_batch_tensors", prepare):
        yield
    assert struck, "the bug never struck"


@contextmanager
def after_the_victims_forward(spoil):
    """`spoil(pool, index)` follows the forward of that decode step, so the canary takes its work for the model's."""
    struck = []

    def sample(original, runner, *args):
        if struck:
            spoil(runner.cache, struck.pop())
        original(runner, *args)

    def remember(io, victim, other):
        struck.append(int(io.write_index_storage[0, victim.place]))

    with wrapped(model_runner.ModelRunner, "_sample", sample), at_the_victim(remember):
        yield


def nan_written(pool, index):
    last_values(pool)[index] = nan


def wrong_kv_written(pool, index):
    last_values(pool)[index] *= -1


def nan_in_the_dummy_slot(pool, index):
    owner = allocators(pool)[-1] if HAS_SECTORS else pool
    last_values(pool)[owner.write_trash_index] = nan


def stray_write(io, victim, other):
    last_values(io.cache)[int(victim.reads[3])] += 1


def foreign_slot(io, victim, other):
    victim.reads[5] = other.reads[6]


def foreign_row(io, victim, other):
    victim.reads.copy_(other.reads)


def wrong_write_slot(io, victim, other):
    io.write_index_storage[0, victim.place] += 1


def wrong_token(io, victim, other):
    io.input_ids[victim.place] ^= 1


def wrong_position(io, victim, other):
    io.position_ids[victim.place] += 1
