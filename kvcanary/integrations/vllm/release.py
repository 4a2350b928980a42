"""Every name that the live adapter takes from vLLM, and where its releases differ.

The other modules reach vLLM in three ways. They call a `Vllm...` class here. They hook a `HookSite`. And on each step
they read the fields of vLLM's own records, which the protocols list.

`needs.py` lists the same names by the check that needs them, and they are looked for before this module is imported.
So only the essential ones are imported at the top, and a method may be called only if its check is on.
"""

import copy
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvcanary import KVView
from kvcanary.serving.patches import HookSite
from kvcanary.serving.recompute import Numerics
from kvcanary.serving.setups import EngineSetup, read_settings

from . import needs

_Function = TypeVar("_Function", bound=Callable[..., Any])

NULL_BLOCK = 0

# In 0.34.0 a layer's spec also says how its blocks are managed, and a few features have yet to come.
_IS_0_34 = hasattr(kv_cache_interface, "KVCacheGroupSpec")


# Records that are read on each step


class ContinuingRequests(Protocol):
    """`CachedRequestData`."""

    new_block_ids: list[tuple[list[int], ...] | None]


class NewRequest(Protocol):
    """`NewRequestData`: a request that is new to the workers. One that was preempted comes this way again."""

    req_id: str
    prefill_token_ids: list[int]
    num_computed_tokens: int
    block_ids: tuple[list[int], ...]
    lora_request: Any
    mm_features: list[Any]
    sampling_params: Any


class ScheduledStep(Protocol):
    """`SchedulerOutput`."""

    scheduled_new_reqs: list[NewRequest]
    scheduled_cached_reqs: ContinuingRequests
    num_scheduled_tokens: dict[str, int]
    total_num_scheduled_tokens: int
    scheduled_spec_decode_tokens: dict[str, list[int]]
    finished_req_ids: set[str]
    preempted_req_ids: set[str] | None
    kv_cache_block_copies: list[tuple[int, int]] | None


class ForwardBatch(Protocol):
    """`InputBatch`. Its arrays go by each request's place in the forward."""

    req_ids: list[str]
    num_reqs: int
    num_tokens: int
    has_prefill: bool
    input_ids: torch.Tensor
    idx_mapping: torch.Tensor  # each request's row in the runner's tables
    idx_mapping_np: np.ndarray
    query_start_loc_np: np.ndarray
    num_scheduled_tokens: np.ndarray
    is_prefilling_np: np.ndarray
    prefill_len_np: np.ndarray
    num_computed_prefill_tokens_np: np.ndarray


class PoolBlock(Protocol):
    """`KVCacheBlock`."""

    block_id: int
    ref_cnt: int
    block_hash: object
    is_null: bool


# Methods to hook

SCHEDULER_BUILT = HookSite(Scheduler, "__init__")
# Plugins are loaded inside `init_worker`, so this is the first call that has a worker.
WORKER_BUILT = HookSite(WorkerWrapperBase, "init_device")
USUAL_GRACE_SECONDS = 5


def core_takes_request() -> HookSite:
    """Plugins are also loaded inside `EngineCore.__init__`, so this is the first call that has a core."""
    from vllm.v1.engine.core import EngineCore

    return HookSite(EngineCore, "add_request")


def ending_processes() -> HookSite:
    """A program calls this to end its engine's processes. With no `timeout`, it kills them after the usual grace."""
    from vllm.v1.engine import utils

    return HookSite(utils, "shutdown")


def reading_replicas() -> HookSite:
    """A server with data-parallel engines calls this in its event loop, from its start on."""
    from vllm.v1.engine.core_client import DPAsyncMPClient

    return HookSite(DPAsyncMPClient, "get_output_async")


def is_first_server(client: Any) -> bool:
    return client.client_index == 0


def have_engines_ended(client: Any) -> bool:
    """Whether they were shut down, or one has died."""
    return client.resources.engine_dead


def keep_on_cores(name: str, method: Callable[..., Any]) -> None:
    """`ask_every_engine` calls what an engine's core has under this name."""
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, name, method)


async def ask_every_engine(client: Any, name: str, *args: Any) -> list[Any]:
    """Each answers between two of its steps."""
    return await client.call_utility_all_async(name, *args)


def keep_on_worker(wrapper: Any, name: str, value: object) -> None:
    """`collective_rpc` calls what a worker has under this name."""
    setattr(wrapper.worker, name, value)


def pass_on_to_ray(prefix: str) -> None:
    """On a cluster that is already up, an engine gets only the variables that vLLM lists."""
    from vllm.ray.ray_env import DEFAULT_ENV_VAR_PREFIXES

    DEFAULT_ENV_VAR_PREFIXES.add(prefix)


def allowing_gpu_waits(hook: _Function) -> _Function:
    """vLLM's CI forbids a wait for the device inside a step. A hook waits on purpose, as when the engine falls idle."""
    if not os.environ.get("VLLM_GPU_SYNC_CHECK"):
        return hook
    needs.require(needs.SYNC_CHECK)
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    def allowed(*args: Any, **kwargs: Any) -> Any:
        with gpu_sync_allowed():
            return hook(*args, **kwargs)

    return cast(_Function, allowed)


def calling_on_arrival(output: Any, arrived: Callable[[], None]) -> Any:
    """The same output of a step. If it is still on its way to the host, it calls `arrived` before it is handed on."""
    return _WatchedOutput(output, arrived) if isinstance(output, AsyncModelRunnerOutput) else output


class _WatchedOutput(AsyncModelRunnerOutput):
    def __init__(self, output: Any, arrived: Callable[[], None]) -> None:
        self._output, self._arrived = output, arrived

    def get_output(self) -> Any:
        output = self._output.get_output()
        self._arrived()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)


def answering_later(answer: Any, fill_in: Callable[[], None]) -> Any:
    """What a worker returns from a call, if `fill_in` may wait. vLLM runs that where it waits for a step's output."""
    return _LaterAnswer(answer, fill_in)


class _LaterAnswer(AsyncModelRunnerOutput):
    def __init__(self, answer: Any, fill_in: Callable[[], None]) -> None:
        self._answer, self._fill_in = answer, fill_in

    def get_output(self) -> Any:
        self._fill_in()
        return self._answer

    def get_kv_connector_output(self) -> None:
        return None


# The engine's configuration


# What an incident says of it, by the names of `vllm serve`. These only describe, so a release may lack any.
_FLAGS = {
    "dtype": "model_config.dtype",
    "quantization": "model_config.quantization",
    "revision": "model_config.revision",
    "max-model-len": "model_config.max_model_len",
    "enforce-eager": "model_config.enforce_eager",
    "kv-cache-dtype": "cache_config.cache_dtype",
    "block-size": "cache_config.block_size",
    "enable-prefix-caching": "cache_config.enable_prefix_caching",
    "prefix-caching-hash-algo": "cache_config.prefix_caching_hash_algo",
    "mamba-cache-mode": "cache_config.mamba_cache_mode",
    "kv-offloading-size": "cache_config.kv_offloading_size",
    "max-num-seqs": "scheduler_config.max_num_seqs",
    "max-num-batched-tokens": "scheduler_config.max_num_batched_tokens",
    "enable-chunked-prefill": "scheduler_config.enable_chunked_prefill",
    "async-scheduling": "scheduler_config.async_scheduling",
    "tensor-parallel-size": "parallel_config.tensor_parallel_size",
    "pipeline-parallel-size": "parallel_config.pipeline_parallel_size",
    "data-parallel-size": "parallel_config.data_parallel_size",
    "attention-backend": "attention_config.backend",
    "compilation-config.cudagraph_mode": "compilation_config.cudagraph_mode",
    "speculative-config.method": "speculative_config.method",
    "speculative-config.num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "max-loras": "lora_config.max_loras",
    "kv-transfer-config.kv_connector": "kv_transfer_config.kv_connector",
    "kv-transfer-config.kv_role": "kv_transfer_config.kv_role",
}


class Deployment:
    """How an engine is spread over processes and hosts."""

    def __init__(self, config: Any) -> None:
        parallel = config.parallel_config
        self.index: int = parallel.data_parallel_index  # every engine of a dense model has `data_parallel_rank` 0
        self.key = f"vllm-{config.instance_id}-{self.index}"  # the same in a scheduler and in its workers
        self.is_one_of_several = self.index > 0 or parallel.data_parallel_size > 1
        self.ranks: int = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self.has_stages: bool = parallel.pipeline_parallel_size > 1
        self.is_on_ray: bool = parallel.distributed_executor_backend == "ray"
        self.may_span_hosts = parallel.nnodes > 1 or self.is_on_ray
        self.is_on_a_further_node = parallel.nnodes > 1 and parallel.node_rank_within_dp > 0
        # Under torchrun, each rank has a scheduler of its own, and they stay alike only by doing the same.
        self.has_twin_schedulers = parallel.distributed_executor_backend == "external_launcher" and self.ranks > 1
        self.obstacle_to_reruns = _obstacle_to_reruns(config) if needs.is_on(needs.RERUNS) else None


def _obstacle_to_reruns(config: Any) -> str | None:
    """It completes "finished requests are not recomputed"."""
    obstacles = {
        # A forward of one engine alone would leave the others waiting in their next exchange of tokens.
        "in engines that step together": config.parallel_config.data_parallel_size > 1,
        # vLLM turns it off for a model whose tokens see later ones. Confirming a suspect takes several chunks.
        "without chunked prefill": not config.scheduler_config.enable_chunked_prefill,
        "in a diffusion model": config.model_config.is_diffusion,
        "with auxiliary outputs": config.aux_output_config.enabled,
        "in pipeline stages under torchrun": config.parallel_config.pipeline_parallel_size > 1
        and config.parallel_config.distributed_executor_backend == "external_launcher",
    }
    return next((name for name, is_on in obstacles.items() if is_on), None)


def _hands_over(connector_name: str | None) -> bool:
    """Whether it brings the very bytes that the prefill engine holds, and keeps no store."""
    return (connector_name or "").startswith("Nixl")


def largest_among_twins(values: torch.Tensor) -> torch.Tensor:
    """Every one of the twin schedulers must call this at the same point, with integers of the same shape."""
    from vllm.distributed.parallel_state import get_tp_group

    torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX, get_tp_group().cpu_group)
    return values


# Requests


class Lora(NamedTuple):
    """A LoRA adapter. vLLM's prefix cache knows it by its name and path, and its workers by its number."""

    name: str
    path: str
    number: int


def adapter_of(request: Any) -> Lora | None:
    """It takes a `Request` or a `NewRequest`."""
    lora = request.lora_request
    return None if lora is None else Lora(lora.lora_name, lora.lora_path, lora.lora_int_id)


def _statuses() -> Any:
    from vllm.v1.request import RequestStatus

    return RequestStatus


class VllmRequest:
    """A request in the scheduler. Its values are those of the moment at which they are read."""

    def __init__(self, request: Any) -> None:
        self.raw = request
        self.name: str = request.request_id
        self.tokens: Sequence[int] = request.all_token_ids
        self.adapter = adapter_of(request)
        self.cache_salt: str | None = request.cache_salt or None
        self.embeddings: torch.Tensor | None = request.prompt_embeds
        self.is_token: list[bool] | None = request.prompt_is_token_ids

    @property
    def media(self) -> list[tuple[int, int, str]]:
        """The offset, length and identifier of each."""
        return [(each.mm_position.offset, each.mm_position.length, each.identifier) for each in self.raw.mm_features]

    @property
    def computed(self) -> int:
        """The tokens that have been scheduled, those in flight too."""
        return self.raw.num_computed_tokens

    @property
    def is_prefilled_elsewhere(self) -> bool:
        """A router may send a prefill engine this key too, with no value."""
        return self.transfer_parameter("remote_engine_id") is not None

    @property
    def is_decoded_elsewhere(self) -> bool:
        return bool(self.transfer_parameter("do_remote_decode"))

    def transfer_parameter(self, key: str) -> object:
        parameters = self.raw.kv_transfer_params
        return parameters.get(key) if isinstance(parameters, dict) else None

    @property
    def preemptions(self) -> int:
        return self.raw.num_preemptions

    @property
    def was_answered(self) -> bool:
        return self.raw.num_output_tokens > 0 or self.raw.status is _statuses().FINISHED_STOPPED

    @property
    def new_tokens(self) -> int:
        return self.raw.num_output_tokens

    @property
    def most_new_tokens(self) -> int:
        return self.raw.max_tokens

    @property
    def was_cancelled(self) -> bool:
        return self.raw.status is _statuses().FINISHED_ABORTED

    @property
    def has_failed(self) -> bool:
        return self.raw.status is _statuses().FINISHED_ERROR

    def certain_length(self, speculates: bool) -> int:
        """Of a request that has just finished: how many of its tokens will have their KV once its steps have run.

        A step that is still in flight feeds it the last token that it was given. With drafts, that step is left out.
        """
        if speculates:
            return min(self.computed - self.raw.num_in_flight_tokens, len(self.tokens) - 1)
        return min(self.computed, len(self.tokens))

    def forbid_loads(self) -> None:
        """vLLM lets no connector load KV for a request whose hits are limited, whatever the limit is."""
        if self.raw.prefix_cache_hit_limit is None:
            self.raw.prefix_cache_hit_limit = sys.maxsize


# The scheduler


class VllmScheduler:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._pool, cache = self._manager.block_pool, scheduler.kv_cache_config
        self.deployment = Deployment(scheduler.vllm_config)
        self.num_blocks: int = cache.num_blocks
        self.num_groups = len(cache.kv_cache_groups)
        self.zeroes_blocks: bool = cache.needs_kv_cache_zeroing
        self.has_connector = scheduler.connector is not None
        self.speculates = scheduler.vllm_config.speculative_config is not None

        self.schedule = HookSite(scheduler, "schedule")
        self.take_output = HookSite(scheduler, "update_from_output")
        self.finish = HookSite(scheduler, "_free_request")
        self.finish_for_connector = HookSite(scheduler, "_connector_finished")
        self.preempt = HookSite(scheduler, "_preempt_request")
        self.add_request = HookSite(scheduler, "add_request")
        self.load_arrived = HookSite(scheduler, "_update_waiting_for_remote_kv")
        self.allocate_slots = HookSite(self._manager, "allocate_slots")
        self.allocate_blocks = HookSite(self._pool, "get_new_blocks")
        self.free_blocks = HookSite(self._pool, "free_blocks")
        self.reset_blocks = HookSite(self._pool, "reset_prefix_cache")

    @property
    def reset_stores(self) -> list[HookSite]:
        """Each returns True if it was reset. A `MultiConnector` says so even if one of its own cannot be."""
        from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

        connector = self._scheduler.connector
        parts = connector._connectors if isinstance(connector, MultiConnector) else [connector]
        return [HookSite(each, "reset_cache") for each in parts if not _hands_over(type(each).__name__)]

    @property
    def cache_blocks(self) -> HookSite:
        return HookSite(self._manager.coordinator, "cache_blocks")

    @property
    def only_hands_over(self) -> bool:
        return _hands_over(self._scheduler.vllm_config.kv_transfer_config.kv_connector)

    def loads_from_its_sender(self, name: str) -> bool:
        """Among several connectors, a store may have been the first to offer the KV."""
        from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

        if not isinstance(connector := self._scheduler.connector, MultiConnector):
            return self.only_hands_over
        chosen = connector._requests_to_connector.get(name)
        is_split = bool(vars(connector).get("_range_load"))  # since 0.36.0, each may bring a part
        return chosen is not None and not is_split and _hands_over(type(connector._connectors[chosen]).__name__)

    @property
    def smallest_hit(self) -> int:
        """In tokens."""
        return self._scheduler.hash_block_size

    def names(self) -> list[str]:
        """Of all its requests, in the order of their arrival."""
        return list(self._scheduler.requests)

    def request(self, name: str) -> VllmRequest | None:
        request = self._scheduler.requests.get(name)
        return None if request is None else VllmRequest(request)

    def blocks_of(self, name: str) -> tuple[list[int], ...]:
        """By layer group."""
        return self._manager.get_block_ids(name)

    def blocks_in_flight(self, name: str) -> set[int]:
        """Those that it writes in the steps whose outputs the scheduler has yet to take, and any after them."""
        request, managers = self._scheduler.requests[name], self._manager.coordinator.single_type_managers
        start = request.num_computed_tokens - request.num_in_flight_tokens
        by_group = zip(self.blocks_of(name), managers, strict=True)
        return {block for blocks, each in by_group for block in blocks[start // each.block_size :]} - {NULL_BLOCK}

    def is_running(self) -> bool:
        return bool(self._scheduler.running) and not self._scheduler.pause_state

    def has_work(self) -> bool:
        """A pause hides the requests that it holds up."""
        return self._scheduler.has_unfinished_requests()

    def holds_running_requests(self) -> bool:
        return bool(self._scheduler.running)

    def would_evict(self, count: int) -> bool:
        """Whether one of the next `count` free blocks is in the prefix cache."""
        block = self._pool.free_block_queue.fake_free_list_head
        while count and (block := block.next_free_block) is not None:
            if block.block_hash is not None:
                return True
            count -= 1
        return False

    def evict(self, blocks: set[int]) -> None:
        self._pool.evict_blocks(blocks)

    def fail(self, names: Iterable[str]) -> list[VllmRequest]:
        """Their clients hear of it only through `add_failures`."""
        return [VllmRequest(each) for each in self._scheduler.finish_requests(names, _statuses().FINISHED_ERROR)]

    @staticmethod
    def add_failures(outputs: dict[int, Any], failed: list[VllmRequest]) -> None:
        """`outputs` is what `take_output` has returned."""
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

        for request in (each.raw for each in failed):
            output = EngineCoreOutput(
                request_id=request.request_id,
                new_token_ids=[],
                finish_reason=request.get_finished_reason(),
                events=request.take_events(),
                trace_headers=request.trace_headers,
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)


# The engine's core, and forwards that its scheduler does not know of


class VllmCore:
    def __init__(self, core: Any) -> None:
        from vllm.v1.engine.core import EngineCoreProc

        self._core, self._scheduler = core, core.scheduler
        self._manager, self._config = core.scheduler.kv_cache_manager, core.scheduler.vllm_config
        self.speculates = self._config.speculative_config is not None
        self.has_loop = isinstance(core, EngineCoreProc)  # else a program steps it, and nothing runs between steps
        self.forwards = 0  # see `count_forward`

        self.take_step = HookSite(core, "step_fn")
        self.has_work = HookSite(core, "has_work") if self.has_loop else None
        # After any of these a finished request may be past recomputing: the weights may change, or leave the device.
        self.interruptions = [
            HookSite(core, name) for name in ("collective_rpc", "pause_scheduler", "add_lora", "remove_lora")
        ]
        self.shut_down = HookSite(core, "shutdown")
        self.reset_prefix_cache = HookSite(self._manager, "reset_prefix_cache")
        self.measure_usage = HookSite(self._manager.block_pool, "get_usage")

    @staticmethod
    def scheduler_of(core: Any) -> Any:
        return core.scheduler

    def count_forward(self, result: tuple[Any, bool]) -> None:
        """`result` is that of `take_step`."""
        _, has_run = result
        self.forwards += has_run

    def begin_to_call_workers(self, method: str, *args: Any) -> "Future[list[Any]]":
        """The answers come with the output of the next step, or when they are asked for."""
        return self._core.model_executor.collective_rpc(method, args=args, non_block=True)

    def call_workers(self, method: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """It waits for every rank, and so for any step that is in flight."""
        return self._core.model_executor.collective_rpc(method, timeout, args)

    def workers_have(self, method: str) -> bool:
        return all(self._core.model_executor.collective_rpc(hasattr, args=(method,)))

    def is_idle(self) -> bool:
        scheduler = self._scheduler
        return not (scheduler.running or scheduler.has_unfinished_requests() or scheduler.pause_state)

    def has_untold_endings(self) -> bool:
        """Whether requests have ended since the last step was scheduled."""
        return bool(self._scheduler.finished_req_ids)

    def has_input(self) -> bool:
        return self.has_loop and not self._core.input_queue.empty()

    def is_stopping(self) -> bool:
        return self.has_loop and not self._core.is_running()

    def can_take_a_forward(self) -> bool:
        """Not while it is paused, nor between a forward and its sampling."""
        return not self._scheduler.pause_state and (_IS_0_34 or self._core.deferred_step is None)

    def has_steps_in_flight(self) -> bool:
        return bool(self._core.batch_queue)

    def connector_reads_free_blocks(self) -> bool:
        """One that offloads may store blocks after they are freed, and waits for that only if it sees them taken."""
        connector = self._scheduler.connector
        return connector is not None and bool(self.has_untold_endings() or connector.has_pending_push_work())

    def abort_everything(self) -> None:
        self._scheduler.finish_requests(None, _statuses().FINISHED_ABORTED)

    def step(self) -> None:
        """For an engine with no request left, so that its connector and its workers hear of the last ones."""
        _, has_run = self._core.step_fn()
        self._core.post_step(has_run)

    # Room

    def free_rows(self) -> int:
        """In the workers' tables, once they have heard of the requests that have ended."""
        scheduler, running = self._scheduler, _statuses().RUNNING
        if (free := scheduler.max_num_running_reqs - len(scheduler.running)) <= 0:
            return free
        # A request whose input is streamed keeps its row while it waits, both for more input and for its next turn.
        sessions = (each for each in scheduler.requests.values() if each.resumable and each.num_computed_tokens)
        return free - sum(each.status is not running for each in sessions)

    @property
    def most_tokens(self) -> int:
        return min(self._scheduler.max_num_scheduled_tokens, self._config.scheduler_config.max_num_batched_tokens)

    @property
    def draft_slots(self) -> int:
        """What each request takes of `most_tokens`, besides its own."""
        return self._config.speculative_config.max_num_new_slots_for_drafting if self.speculates else 0

    def free_blocks(self) -> int:
        """Cached blocks that no request holds are among them."""
        return self._manager.block_pool.get_num_free_blocks()

    def holds_no_blocks(self) -> bool:
        return self.free_blocks() == self._manager.block_pool.num_gpu_blocks - 1

    def evictions_for(self, count: int) -> int:
        """How many of the next `count` free blocks are in the prefix cache."""
        block, cached = self._manager.block_pool.free_block_queue.fake_free_list_head, 0
        for _ in range(count):
            block = block.next_free_block
            cached += block.block_hash is not None
        return cached

    def share_of_pool(self, request: "HiddenRequest") -> float:
        held = sum(block != NULL_BLOCK for blocks in self.blocks_of(request) for block in blocks)
        return held / (self._manager.block_pool.num_gpu_blocks - 1)

    # Hidden requests

    def obstacle_to_rerun(self, request: VllmRequest) -> str | None:
        """It follows a number of requests."""
        raw = request.raw
        if raw.resumable:
            return "whose input was streamed"
        if raw.pooling_params is not None and raw.pooling_params.late_interaction_params is not None:
            return "with late interaction"
        if not raw.mm_features:
            has_delta = raw.sampling_params and _transferred_delta(self._config, raw.sampling_params)
            return "whose media are not at hand" if has_delta else None
        if any(map(_lacks_its_data, raw.mm_features)):
            return "whose media are not at hand"
        embeddings = sum(map(raw.get_num_encoder_embeds, range(len(raw.mm_features))))
        return "with too many media" if embeddings > self._scheduler.max_num_encoder_input_tokens else None

    def blocks_of(self, request: "HiddenRequest") -> tuple[list[int], ...]:
        return self._manager.get_block_ids(request.name)

    def release(self, request: "HiddenRequest") -> None:
        """Its blocks go back to the head of the free queue, in the order in which they left it."""
        self._manager.block_pool.free_blocks(self._manager.pop_blocks_for_free(request.raw))

    def new_hidden_step(self) -> Any:
        """It tells the workers of the requests that have ended, as the next real step will again."""
        step, scheduler = SchedulerOutput.make_empty(), self._scheduler
        step.finished_req_ids, step.preempted_req_ids = (
            set(scheduler.finished_req_ids),
            set(scheduler.reset_preempted_req_ids),
        )
        # It drafts, though nobody wants that. A step that skips its drafts leaves -1 in the drafter's buffer, and a
        # later graph that is padded over those rows would look that token up.
        step.num_spec_tokens_to_schedule = scheduler.num_spec_tokens
        return step

    def add_to_hidden_step(self, step: Any, request: "HiddenRequest", tokens: int) -> bool:
        """Give it blocks that never enter the prefix cache, if there are any."""
        raw, scheduler = request.raw, self._scheduler
        blocks = self._manager.allocate_slots(
            raw,
            tokens,
            num_lookahead_tokens=scheduler.num_lookahead_tokens,
            delay_cache_blocks=True,
            full_sequence_must_fit=raw.num_computed_tokens == 0,
            has_scheduled_reqs=False,
        )
        if blocks is None:
            return False
        if raw.num_computed_tokens == 0:
            all_blocks = self.blocks_of(request)
            step.scheduled_new_reqs.append(NewRequestData.from_request(raw, all_blocks, raw.prefill_token_ids))
            if raw.mm_features:
                step.scheduled_encoder_inputs[request.name] = list(range(len(raw.mm_features)))
        else:
            continuing = step.scheduled_cached_reqs
            continuing.req_ids.append(request.name)
            continuing.new_block_ids.append(blocks.get_block_ids(allow_none=True))
            continuing.num_computed_tokens.append(raw.num_computed_tokens)
            continuing.num_output_tokens.append(raw.num_output_tokens)
        step.num_scheduled_tokens[request.name] = tokens
        step.total_num_scheduled_tokens += tokens
        # By the scheduler's own rule. A rerun that cleaned what the engine leaves dirty would hide that bug.
        if to_zero := scheduler._get_new_block_ids_to_zero():
            step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *to_zero]
        raw.num_computed_tokens += tokens
        return True


def _lacks_its_data(medium: Any) -> bool:
    """With an address, the data lie in shared memory that the workers may have given back."""
    return medium.data is None or "address" in medium.data or (not _IS_0_34 and medium.is_metadata_only)


def _transferred_delta(config: Any, sampling_params: Any) -> int | None:
    """M-RoPE's, from an engine that prefilled the request, and saw its media."""
    if _IS_0_34:
        return None
    from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta

    return get_transferred_mrope_position_delta(config, sampling_params)


class HiddenRequest(VllmRequest):
    """The first `length` tokens of a finished request, as vLLM would resume it after a preemption.

    It has no block hashes, so nothing of it can be cached. Its media get new names, so they are encoded again.
    """

    def __init__(self, name: str, served: VllmRequest, length: int) -> None:
        from vllm.sampling_params import SamplingParams

        old = served.raw
        adapter = copy.copy(old.lora_request)
        if adapter is not None:
            adapter.load_inplace = False
        sampling = None
        if old.sampling_params is not None:  # without a seed, the worker would draw one from the stream of the others'
            most = old.sampling_params.max_tokens
            sampling = SamplingParams(max_tokens=most, temperature=0, seed=0, extra_args=old.sampling_params.extra_args)
        new = Request(
            name,
            old.prompt_token_ids,
            sampling,
            old.pooling_params,
            prompt_embeds=old.prompt_embeds,
            prompt_is_token_ids=old.prompt_is_token_ids,
            mm_features=[
                dataclasses.replace(each, identifier=f"{name}/{at}") for at, each in enumerate(old.mm_features)
            ],
            lora_request=adapter,
        )
        new.append_output_token_ids(list(served.tokens[old.num_prompt_tokens : length]))
        super().__init__(new)


# Layers, and the layout of their pages

# These backends keep a token's K and V at `[block, :, token, :]`. A backend is known by its module, since vLLM derives
# classes from it as it runs, and since ROCM_AITER_FA, which may shuffle a page, calls itself FLASH_ATTN.
_BACKENDS = "vllm.v1.attention.backends."
_ROW_BACKENDS = {
    "flash_attn",
    "flash_attn_diffkv",
    "flashinfer",
    "flashinfer_ts",
    "flex_attention",
    "hpc_attn",
    "triton_attn",
    "triton_attn_diffkv",
    "triton_flash_attn",
    "triton_flashinfer",
    "mla.cutlass_mla",
    "mla.flashattn_mla",
    "mla.flashattn_mla_sparse",
    "mla.flashinfer_mla",
    "mla.flashinfer_mla_sparse",
    "mla.flashinfer_mla_sparse_sm90",
    "mla.flashmla",
    "mla.flashmla_sparse",
    "mla.tokenspeed_mla",
    "mla.triton_mla",
}
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class GroupKind(Enum):
    FULL = "full attention"
    SLIDING = "sliding-window attention"
    CHUNKED = "chunked-local attention"
    STATE = "recurrent state"


_KINDS_OF_MANAGER = {
    "FullAttentionManager": GroupKind.FULL,
    "SlidingWindowManager": GroupKind.SLIDING,
    "ChunkedLocalAttentionManager": GroupKind.CHUNKED,
}
_KINDS_OF_SPEC_IN_0_34 = {
    "FullAttentionSpec": GroupKind.FULL,
    "MLAAttentionSpec": GroupKind.FULL,
    "SlidingWindowSpec": GroupKind.SLIDING,
    "ChunkedLocalAttentionSpec": GroupKind.CHUNKED,
}
_ATTENTION_SPECS = {"AttentionSpec", *_KINDS_OF_SPEC_IN_0_34}


@dataclass(frozen=True, eq=False)
class CacheLayer:
    name: str
    views: tuple[KVView, ...]  # none, if its layout is unknown
    unknown_layout: str | None = None  # what it is that lays the page out
    scales: tuple[torch.Tensor, ...] = ()
    pages: torch.Tensor | None = None  # if its layout is unknown, all its bytes by block


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """Layers that share a block table. A drafter's are left out."""

    index: int
    kind: GroupKind
    layers: tuple[CacheLayer, ...]
    block_size: int  # in tokens
    window: int | None = None  # counting the query
    chunk: int | None = None
    # Of recurrent state:
    moves_unseen: str | None = None  # the feature under which it cannot be followed from step to step
    parts: tuple["CacheGroup", ...] = ()  # with drafts, its convolutions and its other tensors, which move differently
    states_per_block: int = 1  # more only in such a part of convolutions

    @property
    def is_state(self) -> bool:
        return self.kind is GroupKind.STATE

    @property
    def page_size(self) -> int:
        """The slots of a block. A recurrent state is one slot."""
        return self.states_per_block if self.is_state else self.block_size

    @property
    def kv(self) -> tuple[KVView, ...]:
        return tuple(view for layer in self.layers for view in layer.views)

    @property
    def opaque_kv(self) -> tuple[torch.Tensor, ...]:
        return tuple(layer.pages for layer in self.layers if layer.pages is not None)


class StrangeGroup(NamedTuple):
    """A layer group of a kind that the adapter does not know."""

    number: int
    layers: int
    what: str


def read_attention_layer(name: str, module: Any, spec: Any, cache: torch.Tensor) -> CacheLayer:
    """`cache` is `[blocks, heads, tokens, K and V]`, but only in name: some backends rearrange each page.

    Its blocks may be the backend's, of which several make one of the scheduler's.
    """
    if unknown := _unknown_layout(module.get_attn_backend(), spec):
        return CacheLayer(name, (), unknown, pages=cache.unflatten(0, (-1, spec.block_size // cache.shape[2])))
    if spec.state_content_bytes is not None or module.kv_cache_dtype not in _FP8:
        return CacheLayer(name, (KVView(cache, 0, 2),))
    # AMD's fp8 has other special values.
    dtype = _FP8[module.kv_cache_dtype] if cache.dtype is torch.uint8 and not torch.version.hip else cache.dtype
    scales: tuple[torch.Tensor, ...] = ()
    with needs.probe().checks.trying(needs.SCALES):
        scales = tuple(scale for scale in (module._k_scale, module._v_scale) if scale.device == cache.device)
    return CacheLayer(name, (KVView(cache, 0, 2, dtype),), scales=scales)


def _with_drafts(states: CacheGroup, convolutions: dict[str, list[bool]], drafts: int) -> CacheGroup:
    """A convolution's block has a row more for each draft. The state after draft n is the window from row n on.

    The group itself keeps the first window alone, since that is all that a prefix hit or a load brings.
    """
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    rows = 2 if is_conv_state_dim_first() else 1
    settled, of_windows, of_others = [], [], []
    for layer in states.layers:
        kinds = list(zip(layer.views, convolutions[layer.name], strict=True))
        others = [view for view, is_convolution in kinds if not is_convolution]
        inputs = [view.tensor for view, is_convolution in kinds if is_convolution]
        # Each is `[blocks, drafts + 1, ...]`, and a window has the shape of a state with no drafts.
        windows = [
            each.unfold(rows, each.shape[rows] - drafts, 1).movedim(rows, 1).movedim(-1, rows + 1) for each in inputs
        ]
        settled.append(CacheLayer(layer.name, (*(KVView(each[:, 0]) for each in windows), *others)))
        of_windows.append(CacheLayer(layer.name, tuple(KVView(each, 0, 1) for each in windows)))
        of_others.append(CacheLayer(layer.name, tuple(others)))
    parts = (
        dataclasses.replace(states, layers=tuple(of_windows), states_per_block=drafts + 1),
        dataclasses.replace(states, layers=tuple(of_others)),
    )
    return dataclasses.replace(states, layers=tuple(settled), parts=tuple(part for part in parts if part.kv))


def _role_of(spec: Any) -> Any:
    """In a model that picks the keys that it attends to. In 0.34.0 every MLA layer has one, and no other layer."""
    if _IS_0_34:
        return spec.cache_role if isinstance(spec, kv_cache_interface.MLAAttentionSpec) else None
    return spec.cache_role if isinstance(spec, kv_cache_interface.AttentionSpec) else None


def _unknown_layout(backend: Any, spec: Any) -> str | None:
    source = backend.__module__.removeprefix(_BACKENDS)
    if source == "composite":
        return _unknown_layout(backend.general_backend_cls, spec) or _unknown_layout(backend.causal_backend_cls, spec)
    if source not in _ROW_BACKENDS or _role_of(spec) is kv_cache_interface.SparseCacheRole.INDEXER:
        return backend.__name__
    if spec.num_head_slots is not None:
        is_a_row = False
    elif spec.state_content_bytes is None:
        is_a_row = spec.kv_quant_mode in (
            kv_cache_interface.KVQuantMode.NONE,
            kv_cache_interface.KVQuantMode.FP8_PER_TENSOR,
        )
    elif source == "triton_attn":  # its scales lie in each token's row
        is_a_row = spec.kv_quant_mode.is_per_token_head
    else:  # and so do those of DeepSeek-V3.2's latent, but not those of later models
        is_a_row = source == "mla.flashmla_sparse" and (spec.cache_dtype_str, spec.model_version) == (
            "fp8_ds_mla",
            None,
        )
    return None if is_a_row else f"{backend.__name__}, quantised as {spec.kv_quant_mode.name}"


class _GroupFacts(NamedTuple):
    specs: dict[str, Any]  # by layer
    block_size: int
    kind: GroupKind | None  # None, if its blocks are managed in a way that the adapter does not know
    manager: str
    is_replayed: bool
    window: int | None
    chunk: int | None


def _facts_of(group: Any) -> _GroupFacts:
    manager = group.manager_cls.__name__
    kind = _KINDS_OF_MANAGER.get(manager) if group.uses_slot_mapping and not group.host_resident else None
    window = group.sliding_window_reach + 1 if kind is GroupKind.SLIDING else None
    chunk = group.manager_config.params.attention_chunk_size if kind is GroupKind.CHUNKED else None
    is_replayed = bool(group.prefix_replay_tokens)
    return _GroupFacts(group.kv_cache_specs, group.block_size, kind, manager, is_replayed, window, chunk)


def _facts_in_0_34(group: Any) -> _GroupFacts:
    whole = group.kv_cache_spec
    is_mixed = isinstance(whole, kv_cache_interface.UniformTypeKVCacheSpecs)
    specs = {name: whole.kv_cache_specs[name] if is_mixed else whole for name in group.layer_names}
    spec = next(iter(specs.values()), whole)
    kind = None if group.host_resident else _KINDS_OF_SPEC_IN_0_34.get(type(spec).__name__)
    window = spec.sliding_window if kind is GroupKind.SLIDING else None
    chunk = spec.attention_chunk_size if kind is GroupKind.CHUNKED else None
    is_replayed = kind is GroupKind.SLIDING and bool(spec.prefix_replay_tokens)
    return _GroupFacts(specs, whole.block_size, kind, type(spec).__name__, is_replayed, window, chunk)


def _strangeness(group: _GroupFacts) -> str | None:
    specs = group.specs.values()
    if strange := [type(spec).__name__ for spec in specs if type(spec).__name__ not in _ATTENTION_SPECS]:
        return f"a cache of kind {strange[0]}"
    if any(spec.tokens_per_state != 1 for spec in specs):
        return "a compressed cache"
    if group.kind is None:
        return f"a cache kept by {group.manager}"
    return "a window that is replayed" if group.is_replayed else None


# A worker


@dataclass(frozen=True, eq=False)
class ForwardBuffers:
    """What each forward's kernels read. They stay where they are, and are padded past the real requests and tokens."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_tables: Sequence[torch.Tensor]  # by layer group, with a row for each place in the forward
    slot_mappings: torch.Tensor  # by layer group
    all_tokens: torch.Tensor  # with a row for each request
    known_lens: torch.Tensor  # how much of each of those rows is certain


@dataclass(frozen=True, eq=False)
class DraftBuffers:
    """What says which draft's recurrent state counts. All go by a request's row, and stay where they are."""

    accepted: torch.Tensor  # one more than the offset of the state that its next forward loads
    computed: torch.Tensor  # its tokens that have been fed and accepted
    tables_by_row: Sequence[torch.Tensor]  # by layer group


class Checkpoints(NamedTuple):
    """States that a forward leaves on its way through a prompt."""

    group: int
    places: torch.Tensor  # of their requests in the forward
    offsets: torch.Tensor  # how many of its new tokens each has seen. 0 is no checkpoint
    blocks: torch.Tensor


class LayerCost(NamedTuple):
    kind: object  # equal for layers that vLLM may put in one group
    slot_bytes: float


class VllmWorker:
    """It is built once the worker has its device. Most of it can be used only when the pool has been allocated."""

    def __init__(self, wrapper: Any) -> None:
        self._worker = worker = wrapper.worker
        self._runner = runner = worker.model_runner
        self._config = config = worker.vllm_config
        self._deployment = Deployment(config)
        self.device: torch.device = runner.device
        self.most_requests: int = runner.max_num_reqs
        self.most_tokens: int = runner.max_num_tokens
        self.most_drafts: int = runner.num_speculative_steps
        self.has_connector = config.kv_transfer_config is not None
        self.has_adapters = config.lora_config is not None
        self.uses_mrope: bool = config.model_config.uses_mrope

        self.measure_memory = HookSite(worker, "determine_available_memory")
        self.warm_up = HookSite(worker, "compile_or_warm_up_model")
        self.extend_pool = HookSite(worker, "extend_kv_cache")
        self.execute = HookSite(runner, "execute_model")
        self.sample = HookSite(worker, "sample_tokens")
        self.embed = HookSite(runner, "pool")
        self.sleep = HookSite(worker, "sleep")
        self.discard = HookSite(worker, "discard")
        self.wake_up = HookSite(worker, "wake_up")
        self.shut_down = HookSite(worker, "shutdown")

    @staticmethod
    def identify(wrapper: Any) -> tuple[int, Deployment]:
        """Its rank in its engine, and that engine, which even a worker that cannot be guarded must give."""
        deployment = Deployment(wrapper.worker.vllm_config)
        return wrapper.worker.rank % deployment.ranks, deployment

    def features_beyond_reach(self) -> dict[str, bool]:
        runner, parallel = self._runner, self._config.parallel_config
        return {
            "context parallelism": runner.use_dcp or runner.pcp_manager is not None,
            "an encoder-decoder model": runner.is_encoder_decoder,
            "microbatches": parallel.use_ubatching,
            "elastic expert parallelism": parallel.enable_elastic_ep,
            "HiSparse": self._config.attention_config.hisparse_config is not None,
        }

    def setup(self, page_tokens: int | None) -> EngineSetup:
        """`page_tokens` is None for a model with no pool."""
        model = {"context_tokens": "max_model_len", "vocabulary_tokens": "hf_text_config.vocab_size"}
        sizes = read_settings(self._config.model_config, model)
        sizes |= {"max_requests": self.most_requests, "max_step_tokens": self.most_tokens}
        if page_tokens:
            sizes |= {"page_tokens": page_tokens, "pool_tokens": (self.num_blocks - 1) * page_tokens}
        name = read_settings(self._config, {"model": "model_config.model"}).get("model")
        return EngineSetup(model=name, flags=read_settings(self._config, _FLAGS), sizes=sizes)

    # The pool's size

    @property
    def has_fixed_pool(self) -> bool:
        return bool(self._config.cache_config.kv_cache_memory_bytes)

    @property
    def has_extensible_pool(self) -> bool:
        """Such a pool gets its size and its memory only after the warm-up."""
        if self.device.type != "cpu":
            needs.require(needs.EXTENSIBLE)
        return needs.is_on(needs.EXTENSIBLE) and bool(self._config.cache_config.enable_extensible_kv_cache)

    def layer_costs(self) -> Iterator[LayerCost]:
        if _IS_0_34:
            layers = [(spec, spec) for spec in self._worker.get_kv_cache_spec().values()]
        else:
            configs = self._worker.get_kv_cache_layer_configs().values()
            layers = [((layer.manager_config, type(layer.spec)), layer.spec) for layer in configs]
        for kind, spec in layers:
            yield LayerCost(kind, spec.page_size_bytes / (1 if isinstance(spec, MambaSpec) else spec.block_size))

    def shrink_measured_pool(self, warmed_up: Any, shrink: Callable[[int], int]) -> Any:
        """Return the result of `warm_up` with fewer blocks. `shrink` takes and gives bytes.

        vLLM has capped torch's allocator at what the larger pool would leave, so the cap rises by what is given up.
        """
        pool, measured = self._runner.extensible_kv_cache, warmed_up.num_kv_blocks
        if not measured or not self.num_groups:
            return warmed_up
        kept = shrink(measured * pool.bytes_per_block) // pool.bytes_per_block
        if pool.torch_memory_limit is not None:
            given_up = pool.physical_bytes_for(measured) - pool.physical_bytes_for(kept)
            pool.set_torch_memory_limit(pool.torch_memory_limit + given_up)
        return warmed_up._replace(num_kv_blocks=kept)

    # The pool

    @property
    def num_blocks(self) -> int:
        return self._runner.kv_cache_config.num_blocks

    @property
    def num_groups(self) -> int:
        return len(self._runner.kv_cache_config.kv_cache_groups)

    @property
    def zeroes_blocks(self) -> bool:
        """Whether each block of attention KV is cleared when a request gets it."""
        return self._runner.kv_cache_config.needs_kv_cache_zeroing

    @property
    def caches_prefixes(self) -> bool:
        return self._config.cache_config.enable_prefix_caching

    def drafter_layers(self) -> set[str]:
        from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

        speculator = self._runner.speculator
        return speculator.draft_attn_layer_names if isinstance(speculator, DraftModelSpeculator) else set()

    def _group_facts(self) -> list[_GroupFacts]:
        return list(map(_facts_in_0_34 if _IS_0_34 else _facts_of, self._runner.kv_cache_config.kv_cache_groups))

    def layer_groups(self) -> Iterator[CacheGroup | StrangeGroup]:
        """A stage of a pipeline may have no layer of some group."""
        drafter = self.drafter_layers()
        for index, group in enumerate(self._group_facts()):
            specs = {name: spec for name, spec in group.specs.items() if name not in drafter}
            if not specs:
                continue
            if not all(isinstance(spec, MambaSpec) for spec in specs.values()):
                yield self._attention_group(index, group, specs)
            elif needs.is_on(needs.STATES):
                yield self._state_group(index, group, specs)
            else:
                yield StrangeGroup(index, len(specs), "recurrent state")

    def _state_group(self, index: int, group: _GroupFacts, specs: dict[str, Any]) -> CacheGroup:
        modules = self._config.compilation_config.static_forward_context
        tensors = {name: tuple(modules[name].kv_cache) for name in specs}
        whole = tuple(CacheLayer(name, tuple(map(KVView, own))) for name, own in tensors.items())
        states = CacheGroup(index, GroupKind.STATE, whole, group.block_size)
        if self.replays_states:
            return dataclasses.replace(states, moves_unseen="ReplaySSM")
        if not self.most_drafts:
            return states
        kinds = self._convolutions(specs) if needs.is_on(needs.DRAFTED_STATES) else None
        if kinds is None or any(len(kinds[name]) != len(own) for name, own in tensors.items()):
            return dataclasses.replace(states, moves_unseen="speculation, in this kind of layer")
        return _with_drafts(states, kinds, self.most_drafts)

    def _convolutions(self, specs: dict[str, Any]) -> dict[str, list[bool]] | None:
        """For each layer, which of its tensors are a convolution's. None, if one is kept in a way of its own."""
        from vllm.model_executor.layers.mamba.mamba_utils import get_conv_copy_spec, get_temporal_copy_spec

        model = self._runner.get_model()
        if not hasattr(model, "get_mamba_state_copy_funcs"):
            return None
        copiers = model.get_mamba_state_copy_funcs({spec.mamba_type for spec in specs.values()})
        if not {each for own in copiers.values() for each in own} <= {get_conv_copy_spec, get_temporal_copy_spec}:
            return None
        return {name: [each is get_conv_copy_spec for each in copiers[spec.mamba_type]] for name, spec in specs.items()}

    def _attention_group(self, index: int, group: _GroupFacts, specs: dict[str, Any]) -> CacheGroup | StrangeGroup:
        if strangeness := _strangeness(group):
            return StrangeGroup(index, len(specs), strangeness)
        assert group.kind is not None
        layers = [CacheLayer(name, ()) for name in specs]
        if needs.is_on(needs.BYTES):
            modules, caches = self._config.compilation_config.static_forward_context, self._runner.kv_caches_by_layer
            layers = [read_attention_layer(name, modules[name], spec, caches[name]) for name, spec in specs.items()]
        return CacheGroup(index, group.kind, tuple(layers), group.block_size, group.window, group.chunk)

    def state_column(self, group: CacheGroup, length: int) -> int:
        """Which of a request's blocks holds its recurrent state, once it has prefilled or loaded so many tokens."""
        return (length - 1) // group.block_size if self.caches_prefixes else 0

    def derives_tables(self) -> bool:
        """Whether a backend's kernels read tables of their own, which are worked out from the runner's."""
        groups = [group for groups in self._runner.attn_groups for group in groups]
        return any(each.kernel_block_size is not None or each.backend.get_name() == "FLASHINFER" for each in groups)

    def lending_sites(self) -> tuple[HookSite, HookSite] | None:
        """Where the pool lends its memory to an update of the weights, and where it gets it back."""
        pool = self._runner.extensible_kv_cache if needs.is_on(needs.EXTENSIBLE) else None
        return None if pool is None else (HookSite(pool, "release_physical"), HookSite(pool, "recommit"))

    @staticmethod
    def includes_pool(tags: Sequence[str] | None) -> bool:
        """`tags` are those of `discard` or `wake_up`."""
        return tags is None or "kv_cache" in tags

    # Forwards

    @property
    def before_forward(self) -> HookSite:
        """It gets the `ForwardBatch`, once every buffer is filled and each state has been moved to its new block."""
        return HookSite(self._runner.model_state, "preprocess_state")

    def buffers(self) -> ForwardBuffers:
        inputs, tables, requests = self._runner.input_buffers, self._runner.block_tables, self._runner.req_states
        return ForwardBuffers(
            input_ids=inputs.input_ids,
            positions=inputs.positions,
            query_start_loc=inputs.query_start_loc,
            seq_lens=inputs.seq_lens,
            block_tables=tables.input_block_tables,
            slot_mappings=tables.slot_mappings,
            all_tokens=requests.all_token_ids.gpu,
            known_lens=requests.total_len.gpu,
        )

    @property
    def accept_drafts(self) -> HookSite:
        """It gets the rows of a forward's requests after sampling, and copies states to the blocks that have filled."""
        return HookSite(self._runner.model_state, "postprocess_state")

    @property
    def hear_of_tokens(self) -> HookSite:
        """In a stage that does not sample, each step begins with this. It calls `accept_drafts` for an earlier one."""
        return HookSite(self._runner, "update_pp_decode_requests")

    @property
    def is_last_stage(self) -> bool:
        return self._runner.is_last_pp_rank

    def draft_buffers(self) -> DraftBuffers:
        return DraftBuffers(
            accepted=self._runner.model_state.num_accepted_tokens_gpu,
            computed=self._runner.req_states.num_computed_tokens.gpu,
            tables_by_row=[table.gpu for table in self._runner.block_tables.block_tables],
        )

    @property
    def rows(self) -> dict[str, int]:
        """The row of each request that the runner holds."""
        return self._runner.req_states.req_id_to_index

    def blocks_in_row(self, group: int, row: int) -> torch.Tensor:
        tables = self._runner.block_tables
        return tables.block_tables[group].gpu[row, : int(tables.num_blocks.np[group, row])]

    @functools.cached_property
    def checkpoint_planner(self) -> HookSite | None:
        """Where a worker plans its own checkpoints, as it does before 0.36.0. See `read_checkpoints`."""
        from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointBuilder
        from vllm.v1.worker.gpu.input_batch import InputBatch

        is_planned = "mamba_prefill_checkpoints" in {field.name for field in dataclasses.fields(InputBatch)}
        return None if is_planned else HookSite(MambaPrefillCheckpointBuilder, "build")

    def planned_checkpoints(self, batch: Any) -> dict[int, dict[int, tuple[int, int]]]:
        """By layer group and then by place, the offset and block of each checkpoint that the scheduler has planned."""
        return {} if self.checkpoint_planner else batch.mamba_prefill_checkpoints or {}

    def read_checkpoints(self, planner: Any, plan: Any, groups: Iterable[CacheGroup]) -> Iterator[Checkpoints]:
        """One plan serves all the groups whose blocks have the planner's size."""
        for group in groups:
            if group.block_size == planner.kv_cache_spec.block_size:
                table = self._runner.block_tables.input_block_tables[group.index]
                blocks = table[plan.request_rows, plan.block_cols].long()
                yield Checkpoints(group.index, plan.request_rows, plan.checkpoint_offsets, blocks)

    # Transfers

    @property
    def only_hands_over(self) -> bool:
        return _hands_over(self._config.kv_transfer_config.kv_connector)

    @property
    def is_a_twin(self) -> bool:
        return self._deployment.has_twin_schedulers

    @property
    def list_failed_loads(self) -> HookSite:
        """It returns their blocks, once the forward has run."""
        return HookSite(self._runner.kv_connector.kv_connector, "get_block_ids_with_load_errors")

    @property
    def replays_states(self) -> bool:
        return self._config.cache_config.use_replayssm

    @property
    def tensor_ranks(self) -> int:
        return self._config.parallel_config.tensor_parallel_size

    @property
    def tensor_rank(self) -> int:
        return self._worker.rank % self.tensor_ranks

    @property
    def stage(self) -> str:
        number = self._worker.rank % self._deployment.ranks // self.tensor_ranks
        return f"stage {number} of {self._config.parallel_config.pipeline_parallel_size}"

    def first_head(self, heads: int) -> int | None:
        """Of a layer of which this rank has `heads` KV heads. None, if a lone one may or may not be repeated."""
        if heads > 1 or self.tensor_ranks == 1:
            return self.tensor_rank * heads
        if self._config.model_config.use_mla:
            return 0
        specs = [spec for group in self._group_facts() for spec in group.specs.values()]
        if len({(spec.num_kv_heads, spec.head_size) for spec in specs if not isinstance(spec, MambaSpec)}) > 1:
            return None
        return self.tensor_rank // max(1, self.tensor_ranks // self._config.model_config.get_total_num_kv_heads())

    def own_layers(self) -> int:
        """How many have a cache, besides a drafter's."""
        return len({name for group in self._group_facts() for name in group.specs} - self.drafter_layers())

    def settled_draft_groups(self) -> Iterator[CacheGroup]:
        """A drafter's attention layers, unless it goes back to positions that an earlier step has filled."""
        drafter = self.drafter_layers()
        if drafter and not self._config.speculative_config.use_multi_module_mtp():
            for index, group in enumerate(self._group_facts()):
                specs = {name: spec for name, spec in group.specs.items() if name in drafter}
                if specs and isinstance(layers := self._attention_group(index, group, specs), CacheGroup):
                    yield layers

    def named_parameters(self) -> tuple[Iterable[tuple[str, torch.Tensor]], int]:
        """With the model's hidden size."""
        return self._runner.get_model().named_parameters(), self._config.model_config.get_hidden_size()

    # M-RoPE

    def obstacle_to_axes(self) -> str | None:
        from vllm.v1.worker.gpu.model_states.default import DefaultModelState

        state = self._runner.model_state
        if type(state).prepare_inputs is not DefaultModelState.prepare_inputs:
            return "a model that prepares its own inputs"
        if not self._runner.is_first_pp_rank:
            return "a stage that is sent its positions"
        is_pruned = state.mm_pruner is not None if _IS_0_34 else state.positions_depend_on_encoder
        return "media that are pruned" if is_pruned else None

    def rotary_axes(self) -> torch.Tensor:
        """The `[axes, tokens]` positions that the model is given."""
        return self._runner.model_state.rope_state.positions

    def right_axes(self, request: NewRequest) -> tuple[torch.Tensor, int]:
        """The positions of its prompt, and how far later ones are from their index, as the model itself has them."""
        media = [each for each in request.mm_features or () if each.modality != "prompt_embeds"]
        positions, delta = self._runner.model_state.model.get_mrope_input_positions(request.prefill_token_ids, media)
        brought = None if media else _transferred_delta(self._config, request.sampling_params)
        if brought is not None:  # another engine saw the media
            return (positions + brought).clamp(min=0), int(brought)
        return positions, int(delta)

    # Hidden steps

    def numerics(self) -> Numerics:
        model = self._config.model_config
        specs = [spec for group in self._group_facts() for spec in group.specs.values()]
        picks_keys = any(_role_of(spec) is kv_cache_interface.SparseCacheRole.INDEXER for spec in specs)
        recurrent = {spec.mamba_type.name for spec in specs if isinstance(spec, MambaSpec)}
        has_scans = recurrent != {"SHORT_CONV"} if recurrent else model.is_hybrid  # a stage may have none
        return Numerics(model.dtype, model.is_moe or picks_keys, model.quantization is not None, has_scans)

    @property
    def depth(self) -> int:
        """The whole model's, in layers."""
        return self._config.model_config.get_total_num_hidden_layers()

    @property
    def drafts_from_hidden_states(self) -> bool:
        """Such a drafter's KV at each position depends on the next token too."""
        return self._config.speculative_config.method != "draft_model"

    def can_rerun_drafter(self) -> bool:
        """Whether a rerun gives the drafter's KV again, to within the limits that suit the model itself."""
        config, own = self._config.speculative_config, self.numerics()
        if config.method not in ("draft_model", "eagle", "eagle3", "mtp") or config.parallel_drafting:
            return False
        # A store may give a block's last position as it was for another next token.
        if self.has_connector and self.drafts_from_hidden_states:
            return False
        drafter = config.draft_model_config
        is_coarser = drafter.is_moe > own.has_experts or (drafter.quantization is not None) > own.is_quantised
        return drafter.dtype == self._config.model_config.dtype and not is_coarser

    def layer_numbers(self, names: Iterable[str]) -> dict[str, int]:
        """From their names. Only the one that was built first can be 0, since a model may have two stacks of layers."""
        wanted = set(names)
        in_order = [name for name in self._config.compilation_config.static_forward_context if name in wanted]
        numbers = {}
        for place, name in enumerate(in_order):
            digits = re.search(r"\.(\d+)(?:\.|$)", name)
            numbers[name] = max(int(digits[1]) if digits else place, min(place, 1))
        return numbers

    def adapters(self) -> set[int]:
        """The numbers of those that are loaded."""
        return set(self._runner.lora_manager.list_adapters())

    @property
    def pin_adapter(self) -> HookSite:
        """It takes the adapter's number. That adapter then keeps one of the `adapter_slots` until it is removed."""
        return HookSite(self._runner.lora_manager, "pin_adapter")

    @property
    def adapter_slots(self) -> int:
        return self._config.lora_config.max_loras

    def run_hidden_step(self, step: ScheduledStep) -> None:
        """It goes past the worker's profiler and timers, and no connector hears of it. This waits for the device."""
        from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR

        runner, connector = self._runner, self._runner.kv_connector
        connector.set_disabled(True)
        runner.kv_connector = NO_OP_KV_CONNECTOR
        try:
            with torch.inference_mode(), runner.eplb.suppress():
                if self._config.parallel_config.pipeline_parallel_size > 1:  # the worker passes it from stage to stage
                    output = self._worker.execute_model(step) or runner.sample_tokens(None)
                else:
                    runner.execute_model(step)
                    output = runner.pool() if runner.is_pooling_model else runner.sample_tokens(None)
                if isinstance(output, AsyncModelRunnerOutput):
                    output.get_output()
        finally:
            runner.kv_connector = connector
            connector.set_disabled(False)

    def remove_hidden_request(self, name: str) -> None:
        if (cache := self._runner.encoder_cache) is not None:
            for feature in cache.mm_features.get(name, ()):
                cache.free_encoder_cache(feature.identifier)
        step = SchedulerOutput.make_empty()
        step.preempted_req_ids = {name}  # a drafter may learn from requests that finish
        self._runner.finish_requests(step)

    # Weights

    @property
    def rotates_weights(self) -> bool:
        """Offloaded layers then take turns in a few buffers, so a parameter may hold another layer's values."""
        return bool(self._config.offload_config.prefetch.offload_group_size)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter.data for parameter in self._runner.get_model().parameters()]

    def weight_sites(self) -> list[HookSite]:
        """Each may change the weights. Trainers call the model's own method, past the runner."""
        model = self._runner.get_model()
        loaders = (
            [HookSite(model, "load_weights")] if hasattr(model, "load_weights") else []
        )  # a model need not have one
        transfers = [HookSite(self._worker, "start_weight_update"), HookSite(self._worker, "finish_weight_update")]
        return [HookSite(self._runner, "reload_weights"), *transfers, *loaders]

    @property
    def load_adapter(self) -> HookSite:
        """`read_adapter` takes what it returns, and its argument."""
        return HookSite(self._runner.lora_manager, "_load_adapter")

    @staticmethod
    def read_adapter(loaded: Any, asked_for: Any) -> tuple[Lora, list[torch.Tensor]]:
        """Which it is, and all that its effect depends on."""
        tensors = []
        for _, weights in sorted(loaded.loras.items()):
            tensors += [weights.lora_a, weights.lora_b, torch.tensor(weights.scaling, device="cpu")]
        adapter = Lora(asked_for.lora_name, asked_for.lora_path, loaded.id)
        return adapter, [tensor for tensor in tensors if tensor is not None]
