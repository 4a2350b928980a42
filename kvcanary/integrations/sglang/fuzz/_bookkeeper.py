"""A short scheduling loop around SGLang's own admission, batches, retraction, cache and allocator."""

from array import array
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import create_context, use_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvcanary.engine import Request, Sizing
from kvcanary.integrations.bookkeeping import Bookkeeper, ScheduledTokens, Script
from kvcanary.serving.patches import Patches

from ._generations import GENERATION

# SGLang admits a request only if more than a page would be left over.
_ADMISSION_PAGES = 2
_FREE_LIST_METHODS = ("alloc", "alloc_extend", "alloc_decode", "free", "free_page_ids", "free_group_end")


@lru_cache(maxsize=16)
def _context(page_size: int) -> Any:
    """SGLang reads its settings from a global. With the path "dummy" it looks no model up."""
    arguments = ServerArgs(model_path="dummy", device="cpu", attention_backend="torch_native", page_size=page_size)
    return create_context(arguments, role="scheduler")


def _build_cache(sizing: Sizing, num_pages: int, unified: bool) -> Any:
    common = {"dtype": torch.float32, "device": "cpu", "kvcache": None, "need_sort": False}
    if sizing.page_size == 1:
        allocator = TokenToKVPoolAllocator(num_pages, **common)
    else:
        allocator = PagedTokenToKVPoolAllocator(num_pages * sizing.page_size, sizing.page_size, **common)
        allocator.use_triton_kernels = allocator.supports_fused_decode_write = False  # also on a machine with a GPU
    params = CacheInitParams(
        disable=False,
        req_to_token_pool=ReqToTokenPool(sizing.max_running, sizing.max_seq_len, "cpu", enable_memory_saver=False),
        token_to_kv_pool_allocator=allocator,
        page_size=sizing.page_size,
        **GENERATION.tree_options,
    )
    return UnifiedRadixCache(params) if unified else RadixCache(params)


class SglangEngine:
    def __init__(self, sizing: Sizing, unified: bool, reached: Counter[str]) -> None:
        self._sizing = sizing
        self._num_pages = sizing.num_pages + _ADMISSION_PAGES
        self._context = _context(sizing.page_size)
        self._bookkeeper = Bookkeeper(sizing, self._num_pages, reached)
        self.canary = self._bookkeeper.canary
        with use_context(self._context):
            self._cache = _build_cache(sizing, self._num_pages, unified)
        self._allocator = self._cache.token_to_kv_pool_allocator
        self._rows = self._cache.req_to_token_pool
        self._exits = GENERATION.exits(self._cache)
        self._scripts: dict[str, Script] = {}
        self._waiting: list[Any] = []
        self._chunked: Any = None  # the one request that is in the middle of its prompt
        self._running = ScheduleBatch(reqs=[])
        self._times_free = self._count_free()
        for name in _FREE_LIST_METHODS:
            Patches().wrap(self._allocator, name, self._on_free_list_change)

    def _count_free(self) -> torch.Tensor:
        return torch.bincount(self._allocator.get_all_free_pages(), minlength=self._num_pages + 1)

    def _on_free_list_change(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Read the free list itself: frees may be deferred, name any part of a page, or name a page twice."""
        result = original(*args, **kwargs)
        before, self._times_free = self._times_free, self._count_free()
        change = self._times_free - before
        self._bookkeeper.freed(torch.repeat_interleave(change.clamp(min=0)).tolist())
        self._bookkeeper.allocated(torch.repeat_interleave((-change).clamp(min=0)).tolist())
        return result

    def submit(self, request: Request) -> None:
        with use_context(self._context):
            for script in self._bookkeeper.submitted(request):
                self._scripts[script.name] = script
                params = SamplingParams(max_new_tokens=request.max_new_tokens, stop_token_ids=[self._bookkeeper.eos])
                params.normalize(tokenizer=None)
                self._waiting.append(
                    GENERATION.request(
                        script.name, "", array("q", request.prompt), params, cache_salt=script.cache_salt
                    )
                )

    def cancel(self, request_id: int) -> None:
        names = {script.name for script in self._bookkeeper.scripts(request_id)}
        with use_context(self._context):
            for req in [req for req in self._waiting if req.rid in names]:
                self._waiting.remove(req)
                self._exits.abort(req)
            if self._chunked is not None and self._chunked.rid in names:
                self._bookkeeper.count("cancel while running")
                self._exits.abort(self._chunked)
                self._chunked = None
            for req in self._running.reqs:
                if req.rid in names:
                    self._bookkeeper.count("cancel while running")
                    req.to_finish = GENERATION.abort_reason()  # it leaves after one more forward

    def step(self) -> bool:
        with use_context(self._context):
            cached = self._cached()
            batch = self._next_prefill() or self._next_decode()
            self._bookkeeper.count("eviction", self._cached() < cached)
            if batch is not None:
                self._forward(batch)
                self._settle(batch)
        return bool(self._waiting or self._running.reqs) or self._chunked is not None

    def finish(self) -> None:
        with use_context(self._context):
            self._cache.evict(EvictParams(num_tokens=self._allocator.size))
        self.canary.assert_empty()

    def _cached(self) -> int:
        return self._cache.evictable_size() + self._cache.protected_size()

    def _next_prefill(self) -> Any:
        page = self._sizing.page_size
        chunk = -(-self._sizing.chunk_size // page) * page  # SGLang takes only whole pages
        # Reserving nothing for the running requests' future tokens makes retraction common.
        adder = GENERATION.adder(
            page,
            self._cache,
            self._allocator,
            self._running,
            new_token_ratio=0.0,
            rem_input_tokens=chunk,
            rem_chunk_tokens=chunk,
        )
        if self._chunked is not None:
            self._chunked.init_next_round_input()
            self._chunked = adder.add_chunked_req(self._chunked)
        for req in list(self._waiting):
            full = len(self._running.reqs) + len(adder.can_run_list) >= self._sizing.max_running
            if full or adder.budget_state() != GENERATION.may_add_more:
                break
            req.init_next_round_input(self._cache)
            adder.add_one_req(req, has_chunked_req=self._chunked is not None, truncation_align_size=None)
            if req not in adder.can_run_list:
                break
            self._waiting.remove(req)
        if not adder.can_run_list:
            return None
        self._chunked = adder.new_chunked_req or self._chunked
        vocab = self._sizing.vocab_size
        batch = ScheduleBatch.init_new(
            adder.can_run_list,
            self._rows,
            self._allocator,
            self._cache,
            SimpleNamespace(is_encoder_decoder=False, vocab_size=vocab, token_id_vocab_size=vocab),
            spec_algorithm=SpeculativeAlgorithm.NONE,
            **GENERATION.batch_options,
            chunked_req=self._chunked,
        )
        batch.prepare_for_extend()
        return batch

    def _next_decode(self) -> Any:
        batch = self._running
        if batch.is_empty():
            return None
        if not batch.check_decode_mem():
            retracted, aborted = self._exits.retract_from(batch)
            self._bookkeeper.count("preemption", len(retracted))
            self._waiting += retracted
            for req in aborted:  # a chunked prompt holds the rest of the pool
                self._bookkeeper.count("abort for lack of memory")
                self._bookkeeper.ended(self._scripts[req.rid], req.output_ids, aborted=True)
            if batch.is_empty():
                return None
        batch.prepare_for_decode()
        return batch

    def _forward(self, batch: Any) -> None:
        if batch.forward_mode.is_decode():
            lengths = zip(batch.reqs, batch.seq_lens.tolist(), strict=True)
            works = [
                ScheduledTokens(self._scripts[req.rid], length - 1, req.output_ids[-1:], False)
                for req, length in lengths
            ]
        else:
            chunks = zip(
                batch.reqs, batch.prefix_lens, batch.prefill_input_ids_cpu.split(batch.extend_lens), strict=True
            )
            works = [
                ScheduledTokens(self._scripts[req.rid], start, tokens.tolist(), req.extend_batch_idx == 1)
                for req, start, tokens in chunks
            ]
        addressing = {"req_pool_indices": batch.req_pool_indices, "out_cache_loc": batch.out_cache_loc}
        self._bookkeeper.forward(
            works, self._bookkeeper.batch(works, req_to_token=self._rows.req_to_token, **addressing)
        )

    def _settle(self, batch: Any) -> None:
        """Hand out the sampled tokens, cache what was prefilled, and release what has finished."""
        decoding = batch is self._running
        if decoding:
            self._allocator.free_group_begin()
        for req in batch.reqs:
            if req is not self._chunked:
                req.output_ids.append(self._scripts[req.rid].token(req.seqlen))
                req.update_finish_state()
            if req.finished():
                self._exits.finish(req)
                self._bookkeeper.ended(self._scripts[req.rid], req.output_ids)
            elif not decoding:
                checkpoint_kv_cache(req, self._cache)
        batch.filter_batch(reqs_to_exclude=self._chunked)
        if decoding:
            self._allocator.free_group_end()
        elif self._running.is_empty():
            self._running = batch
        elif not batch.is_empty():
            self._running.merge_batch(batch)
