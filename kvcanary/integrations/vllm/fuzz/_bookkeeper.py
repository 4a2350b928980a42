"""Stand where vLLM's engine core and worker do, and learn of requests only what `SchedulerOutput` tells a worker."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request as VllmRequest
from vllm.v1.request import RequestStatus

from kvcanary.batch import Batch
from kvcanary.engine import Request, Sizing
from kvcanary.integrations.bookkeeping import Bookkeeper, ScheduledTokens, Script
from kvcanary.serving.patches import Patches


@dataclass
class _Resident:
    """A worker's copy of a running request."""

    tokens: list[int]
    pages: list[list[int]]  # by layer group


class VllmEngine:
    def __init__(self, scheduler: Any, sizing: Sizing, sliding_window: int | None, reached: Counter[str]) -> None:
        self._scheduler = scheduler
        self._sizing = sizing
        self._windows = (None,) if sliding_window is None else (None, sliding_window)
        self._pool = scheduler.kv_cache_manager.block_pool
        self._bookkeeper = Bookkeeper(sizing, self._pool.num_gpu_blocks - 1, reached)
        self.canary = self._bookkeeper.canary
        self._scripts: dict[str, Script] = {}
        self._residents: dict[str, _Resident] = {}
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._launched = False
        self._outputs: dict[str, list[int]] = defaultdict(list)
        self._hasher = None
        if scheduler.cache_config.enable_prefix_caching:
            hash_function = get_hash_fn_by_name(scheduler.cache_config.prefix_caching_hash_algo)
            init_none_hash(hash_function)
            self._hasher = get_request_block_hasher(sizing.page_size, hash_function)
        Patches().wrap(self._pool, "get_new_blocks", self._on_allocation)
        Patches().wrap(self._pool, "free_blocks", self._on_release)
        Patches().wrap(self._pool, "_maybe_evict_cached_block", self._on_eviction)

    # vLLM keeps cached blocks in its free queue. To the canary a block is free with no reference and no hash.

    def _on_allocation(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cached = len(self._pool.cached_block_hash_to_block)
        blocks = original(*args, **kwargs)
        self._bookkeeper.count("eviction", len(self._pool.cached_block_hash_to_block) < cached)
        self._bookkeeper.allocated([block.block_id for block in blocks])
        return blocks

    def _on_release(self, original: Callable[..., Any], ordered_blocks: Iterable[Any], *args: Any, **kw: Any) -> None:
        blocks = list(ordered_blocks)
        original(blocks, *args, **kw)
        self._bookkeeper.freed([block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None])
        # More releases than references is a double free, even of a block that the cache had kept.
        self._bookkeeper.freed(2 * [block.block_id for block in blocks if block.ref_cnt < 0])

    def _on_eviction(self, original: Callable[..., Any], block: Any) -> Any:
        if block.ref_cnt == 0 and block.block_hash is not None:
            self._bookkeeper.freed([block.block_id])
        return original(block)

    def submit(self, request: Request) -> None:
        for script in self._bookkeeper.submitted(request):
            self._scripts[script.name] = script
            self._scheduler.add_request(
                VllmRequest(
                    request_id=script.name,
                    prompt_token_ids=list(request.prompt),
                    sampling_params=SamplingParams(
                        max_tokens=request.max_new_tokens, stop_token_ids=[self._bookkeeper.eos]
                    ),
                    pooling_params=None,
                    cache_salt=script.cache_salt,
                    priority=-request.id,
                    arrival_time=len(self._scripts),
                    block_hasher=self._hasher,
                )
            )

    def cancel(self, request_id: int) -> None:
        names = [script.name for script in self._bookkeeper.scripts(request_id)]
        self._bookkeeper.count("cancel while running", sum(r.request_id in names for r in self._scheduler.running))
        self._scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def launch(self) -> None:
        """vLLM's engine core takes aborts between a forward and its results."""
        if self._scheduler.has_requests():
            output = self._scheduler.schedule()
            self._in_flight.append((output, self._execute(output)))
            self._launched = True

    def step(self) -> bool:
        scheduler = self._scheduler
        if not self._launched:
            self.launch()
        depth, self._launched = scheduler.vllm_config.max_concurrent_batches if self._launched else 1, False
        if len(self._in_flight) >= depth:
            output, result = self._in_flight.popleft()
            self._deliver(scheduler.update_from_output(output, result).values())
            if scheduler.num_spec_tokens:
                scheduler.update_draft_token_ids(DraftTokenIds(result.req_ids, [*map(self._draft, result.req_ids)]))
        return bool(self._in_flight) or scheduler.has_unfinished_requests()

    def _deliver(self, by_client: Iterable[Any]) -> None:
        for output in (output for client in by_client for output in client.outputs):
            self._outputs[output.request_id] += output.new_token_ids
            if output.finished:
                self._bookkeeper.ended(self._scripts[output.request_id], self._outputs[output.request_id])

    def finish(self) -> None:
        self._pool.evict_blocks(set(range(self._pool.num_gpu_blocks)))
        self.canary.assert_empty()

    def _execute(self, output: Any) -> Any:
        works = self._read(output)
        if works:
            self._bookkeeper.forward(works, *(self._batch(works, group) for group in range(len(self._windows))))
        return ModelRunnerOutput(
            req_ids=[work.script.name for work in works], sampled_token_ids=[self._sample(work) for work in works]
        )

    def _read(self, output: Any) -> list[ScheduledTokens]:
        if output.kv_cache_block_copies or output.new_block_ids_to_zero:
            raise NotImplementedError("kv-canary: this integration does not follow vLLM's block copies or zeroing")
        preempted = output.preempted_req_ids or set()
        self._bookkeeper.count("preemption", len(preempted))
        for name in output.finished_req_ids | preempted:
            self._residents.pop(name, None)
        admitted = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        for new in output.scheduled_new_reqs:
            self._residents[new.req_id] = _Resident(list(new.prefill_token_ids), [list(ids) for ids in new.block_ids])
        running = output.scheduled_cached_reqs
        for name, new_pages in zip(running.req_ids, running.new_block_ids, strict=True):
            for group, pages in enumerate(new_pages or ()):
                self._residents[name].pages[group] += pages
        starts = admitted | dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        works = []
        for name, count in output.num_scheduled_tokens.items():
            start, drafts = starts[name], output.scheduled_spec_decode_tokens.get(name, [])
            tokens = self._residents[name].tokens[start : start + count - len(drafts)] + drafts
            if len(tokens) != count:
                raise RuntimeError(f"vLLM scheduled {count} tokens of request {name}, which has {len(tokens)} left")
            works.append(ScheduledTokens(self._scripts[name], start, tokens, name in admitted, len(drafts)))
        return works

    def _batch(self, works: list[ScheduledTokens], group: int) -> Batch:
        size = self._sizing.page_size
        tables = [self._residents[work.script.name].pages[group] for work in works]
        width = max(-(-self._sizing.max_seq_len // size), *map(len, tables))
        tables = [table + [0] * (width - len(table)) for table in tables]
        slots = [
            table[position // size] * size + position % size
            for work, table in zip(works, tables, strict=True)
            for position in range(work.start, work.start + len(work.tokens))
        ]
        return self._bookkeeper.batch(
            works,
            group,
            req_pool_indices=torch.arange(len(works), device="cpu"),
            req_to_token=torch.tensor(tables, dtype=torch.int32, device="cpu"),
            out_cache_loc=torch.tensor(slots, device="cpu"),
            page_size=size,
            sliding_window=self._windows[group],
        )

    def _sample(self, work: ScheduledTokens) -> list[int]:
        """The drafts that were right and one token more; nothing in the middle of a prompt."""
        known = self._residents[work.script.name].tokens
        first = len(known)
        if work.start + len(work.tokens) - work.drafts < first:
            return []
        for draft in (*work.tokens[len(work.tokens) - work.drafts :], None):
            known.append(work.script.token(len(known)))
            if draft != known[-1]:
                self._bookkeeper.count("rejected draft", draft is not None)
                break
            self._bookkeeper.count("accepted draft")
        return known[first:]

    def _draft(self, name: str) -> list[int]:
        """The guess at every third position is wrong."""
        first, script = len(self._residents[name].tokens), self._scripts[name]
        positions = range(first, first + self._scheduler.num_spec_tokens)
        return [script.token(position) ^ (position % 3 == 0) for position in positions]
