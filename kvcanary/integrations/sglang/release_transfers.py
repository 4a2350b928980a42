"""The names that the live adapter takes from SGLang to follow KV out of its slots: HiCache, hand-overs and drafts.

This is the second half of release.py, and the same rules hold.
"""

from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from sglang.srt import runtime_context as context
from sglang.srt.managers.scheduler import Req

from kvcanary import KVView
from kvcanary.serving.patches import HookSite

from . import release
from .release import AttentionPool, SglangBatch, SglangRequest, SglangScheduler

# SGLang's names for the pools on the host. A draft model's KV goes along with the served model's.
HOST_KV, HOST_STATES = "kv", "mamba"


# Whose KV it is


def owner_of(scheduler: SglangScheduler, request: SglangRequest, own_key: str | None) -> tuple[str | None, ...]:
    """Its tenant and adapter, alike on every host. An adapter's id is not, and SGLang appends it to the cache key."""
    key, adapter_name = own_key or "", None
    if (adapter := release.adapter_of(request)) is not None:
        key, adapter_name = key.removesuffix(adapter), scheduler.runner.lora_manager.lora_refs[adapter].lora_name
    return key, release.cache_salt(request), adapter_name


def named_weights(scheduler: SglangScheduler) -> tuple[Iterator[tuple[str, torch.Tensor]], int]:
    """The served model's, and its hidden size."""
    return scheduler.runner.model.named_parameters(), scheduler.runner.model_config.hidden_size


def first_head(runner: Any, heads: int) -> int:
    """Of this rank's `heads`, among the model's. Where there are more ranks than heads, neighbours hold the same."""
    if runner.use_mla_backend:
        return 0
    parallel = context.get_parallel()
    copies = max(1, parallel.attn_tp_size * heads // runner.model_config.get_total_num_kv_heads())
    return parallel.attn_tp_rank // copies * heads


def attention_rank() -> int:
    return context.get_parallel().attn_tp_rank


def any_in_queue(flags: Sequence[bool]) -> list[bool]:
    """Whether each is set on some rank that schedules these requests. They must all ask at the same point."""
    group = context.get_parallel().attn_tp_group
    highest = torch.tensor(flags, dtype=torch.int64, device="cpu")
    if group.world_size > 1:
        torch.distributed.all_reduce(highest, torch.distributed.ReduceOp.MAX, group=group.cpu_group)
    return highest.bool().tolist()


def requests_of(batch: SglangBatch) -> list[SglangRequest]:
    return batch.reqs


def shared_length(request: SglangRequest) -> int:
    """How many of its first tokens lie in slots that the prefix cache owns."""
    return request.kv.cache_protected_len


# HiCache


class HostMove(NamedTuple):
    """A copy between the device and one of the pools on the host, in either direction."""

    pool: str
    slots: torch.Tensor
    places: torch.Tensor  # on the host


def host_moves(slots: torch.Tensor, places: torch.Tensor, others: Sequence[Any] | None) -> list[HostMove]:
    """`others` are the transfers of the pools beside the KV's."""
    moves = [HostMove(HOST_KV, slots, places)]
    for each in others or ():
        if each.name == HOST_STATES:
            moves.append(HostMove(HOST_STATES, each.device_indices, each.host_indices))
    return [move for move in moves if len(move.places)]


class HostTier:
    def __init__(self, scheduler: SglangScheduler) -> None:
        tree = scheduler.itself.tree_cache
        self._controller = controller = tree.cache_controller
        self.load_stream = controller.l2_transfer_engine.host_to_device_stream
        self.write = HookSite(controller, "write")  # (slots, extra_pools=) -> their places on the host
        self.start_loading = HookSite(controller, "start_loading")
        self.attach_storage = HookSite(tree, "attach_storage_backend")  # -> (succeeded, message)

    def num_places(self, pool: str) -> int:
        pools = self._controller.mem_pool_host
        return pools.logical_size if pool == HOST_KV else pools.get_pool(pool).size

    def queued_loads(self) -> list[HostMove]:
        queue = self._controller.load_queue
        return [move for op in queue for move in host_moves(op.device_indices, op.host_indices, op.pool_transfers)]


class FetchedPlaces(NamedTuple):
    """Where on the host a store's answer lies."""

    start: int  # the position of the first
    of_kv: torch.Tensor
    of_state: torch.Tensor | None  # it has seen the last of those positions


class AlreadyCached(NamedTuple):
    """What the prefix cache had before a request offered its own. It keeps that, and gives it to the request."""

    length: int
    has_state: bool


def already_cached(insertion: Any) -> AlreadyCached:
    return AlreadyCached(insertion.prefix_len, insertion.mamba_exist)


class StorageTier:
    """What lies behind HiCache's host tier."""

    def __init__(self, scheduler: SglangScheduler) -> None:
        self._tree = tree = scheduler.itself.tree_cache
        self.publish = HookSite(tree, "checkpoint")  # (request): the prefix cache takes in its KV
        self.insert = HookSite(tree, "insert")  # -> an insertion. Of those within `publish`, the first is of all its KV
        self.prefetch = HookSite(scheduler.itself, "_prefetch_kvcache")  # (request)
        self.finish_prefetch = HookSite(tree, "_handle_prefetch_result")  # (prefetch)

    def prefetch_of(self, request: SglangRequest) -> object | None:
        """The one that is under way."""
        ongoing = self._tree.ongoing_prefetch.get(request.cache_request_handle)
        return ongoing.operation if ongoing else None

    def fetched_places(self, prefetch: Any) -> FetchedPlaces:
        places = self._tree.ongoing_prefetch[prefetch.handle].host_indices[: prefetch.completed_tokens]
        states = (each.host_indices for each in prefetch.pool_transfers or () if each.name == HOST_STATES)
        return FetchedPlaces(prefetch.storage_start, places, next(states, None))

    def shared_state_slot(self, request: SglangRequest) -> torch.Tensor | None:
        """Of the state that the prefix cache keeps for the request's shared prefix."""
        from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

        return self._tree.tree_core.get_component_device_value(request.last_node, ComponentType.MAMBA)


def has_storage() -> bool:
    return context.get_memory().hicache_storage_backend is not None


def features_that_hide_storage(scheduler: SglangScheduler) -> dict[str, object]:
    return {
        "a host tier that is only a buffer": context.get_memory().hicache_host_memory_mode == "buffer_only",
        "pipeline parallelism": scheduler.is_pipelined,
    }


def keeps_states_only_on_the_host(scheduler: SglangScheduler) -> bool:
    tree = scheduler.itself.tree_cache
    return hasattr(tree, "_mamba_host_only_checkpoint") and tree._mamba_host_only_checkpoint()


# Disaggregation


def features_that_hide_hand_overs(scheduler: SglangScheduler) -> dict[str, object]:
    options = context.get_disagg()
    uses_hicache = scheduler.offloads or options.disaggregation_decode_enable_offload_kvcache
    return {
        "pipeline parallelism": scheduler.is_pipelined,
        "workers that switch roles": options.enable_pd_role_switch,
        "HiCache on the decode side": scheduler.role == "decode" and uses_hicache,
    }


def _spare_words(buffers: Any, row: int) -> torch.Tensor:
    """Each request has a row of eight words that every backend sends whole. SGLang uses the first, for the room."""
    return buffers.bootstrap_room[row, 1:].view(torch.int64)


def room_of(request: SglangRequest) -> int:
    """The number by which a prefill and a decode worker know one hand-over."""
    return request.bootstrap_room or 0


def is_made_up(request: SglangRequest) -> bool:
    """Whether no KV is sent for it, as in warm-up and health checks."""
    from sglang.srt.disaggregation.utils import _is_fake_transfer

    return _is_fake_transfer(request)


class PrefillRole:
    def __init__(self, scheduler: SglangScheduler) -> None:
        self._buffers = scheduler.itself.disagg_metadata_buffers
        self.fill_row = HookSite(self._buffers, "set_buf")  # (request), just before the last of its KV is sent

    def sent_positions(self, request: SglangRequest) -> range:
        """The decode worker has the earlier ones in its own prefix cache."""
        return range(request.disagg_decode_prefix_len, release.prompt_length(request))

    def send(self, request: SglangRequest, words: list[int]) -> None:
        _spare_words(self._buffers, request.metadata_buffer_index).copy_(torch.tensor(words, device="cpu"))


class DecodeRole:
    def __init__(self, scheduler: SglangScheduler) -> None:
        self._scheduler = own = scheduler.itself
        self.match_prefix = HookSite(own.disagg_decode_prealloc_queue, "_match_prefix_and_lock")  # (request)
        self.ask_for_another_prefill = HookSite(Req, "build_rebootstrap_payload")  # (request), with its cache key
        self.set_slots_aside = HookSite(own.disagg_decode_prealloc_queue, "_pre_alloc")  # (request)
        self.end_transfer = HookSite(own.disagg_decode_transfer_queue, "_commit_transfer_to_req")  # (transfer)
        # (batch) of requests that arrived or were resumed, before they meet the prefix cache or give out a token
        self.admit = HookSite(own, "_verify_kv_checksums")

    def received(self, transfer: Any) -> tuple[SglangRequest, list[int]]:
        return transfer.req, _spare_words(
            self._scheduler.disagg_metadata_buffers, transfer.metadata_buffer_index
        ).tolist()

    def turn_away(self, batch: SglangBatch, is_bad: Sequence[bool], message: str) -> None:
        """End those requests with status 503 and no token, and take them out of the batch."""
        from sglang.srt.disaggregation.utils import prepare_abort
        from sglang.srt.mem_cache.common import release_kv_cache

        scheduler = self._scheduler
        for request in [request for request, bad in zip(batch.reqs, is_bad, strict=True) if bad]:
            request.finished_len = len(request.output_ids) - 1  # the last came with the KV
            prepare_abort(request, message, status_code=HTTPStatus.SERVICE_UNAVAILABLE)
            scheduler.output_streamer.stream_output([request], request.return_logprob)
            if hasattr(scheduler, "request_retirer"):
                scheduler.request_retirer.release(request, checkpoint=False)
            else:
                release_kv_cache(request, scheduler.tree_cache, checkpoint=False)
        batch.filter_batch(keep_indices=[place for place, bad in enumerate(is_bad) if not bad])


def is_retracted_at_release(request: SglangRequest) -> bool:
    return not request.finished()


def retraction_keeps_drafts() -> bool:
    """Whether a retracted request gets its draft model's KV back. If not, it drafts from whatever its slots hold."""
    return context.get_disagg().disaggregation_decode_retraction_backup == "host_pool"


# Speculation


class DraftModel:
    def __init__(self, scheduler: SglangScheduler) -> None:
        worker = scheduler.itself.model_worker
        self.runner, *self._other_runners = worker._draft_model_runners()
        self._allocator = scheduler.runner.token_to_kv_pool_allocator
        self.step = HookSite(worker, "forward_batch_generation")  # -> result, once both models have run

    def obstacles(self) -> list[str]:
        if self._other_runners:
            return ["several draft models"]
        return release.pool_obstacles(self._cache(), self._allocator)

    def pool(self) -> AttentionPool:
        """It has the same slots as the served model's."""
        cache = self._cache()
        return AttentionPool("the draft model's", cache, self._allocator, range(cache.layer_num))

    def _cache(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool

        cache = self.runner.token_to_kv_pool
        return cache.full_kv_pool if type(cache) is HybridLinearKVPool else cache


def accepted_counts(result: Any) -> torch.Tensor:
    """How many of each request's tokens a verify step has kept."""
    return result.accept_lens


class StateCommits:
    """A verify step leaves a state for each draft in scratch memory. The accepted one is then copied to its slot."""

    def __init__(self, scheduler: SglangScheduler) -> None:
        from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

        self._runner = scheduler.runner
        self._states, self._views = self._runner.req_to_token_pool.mamba_pool.mamba_cache, scheduler.state_pool().views
        # On the class, since adaptive speculation has a backend for each length of draft.
        self.site = HookSite(HybridLinearAttnBackend, "update_mamba_state_after_mtp_verify")

    def obstacles(self) -> dict[str, object]:
        """With any of these, a state is not copied by a call that is hooked."""
        from sglang.srt.environ import envs

        backend = self._runner.attn_backend
        if getattr(type(backend), self.site.name, None) is not getattr(*self.site):
            return {f"speculation in {type(backend).__name__}": True}
        linear, graphs = backend.linear_attn_backend, "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH"
        counts = linear.accept_count if hasattr(linear, "accept_count") else linear.accept_lens_pool
        kept = [(view.dtype, view.row_shape) for view in self._views]
        drafted = [(view.dtype, view.row_shape) for view in self.draft_views()]
        return {
            "speculation that does not keep a whole state for each draft": kept != drafted,
            "speculation that leaves the accepted state among the drafts'": counts is not None,
            "graphs that run after a verify step": hasattr(envs, graphs) and getattr(envs, graphs).get(),
            "speculation in a megakernel": _has_megakernel(self._runner.model),
        }

    def draft_views(self) -> list[KVView]:
        """In the order of the pool's own. A page is a request's place in the batch, with a slot for each draft."""
        stacks = (*self._states.intermediate_conv_window, self._states.intermediate_ssm)
        return [KVView(layer, 0, 1) for stack in stacks if stack is not None and stack.numel() for layer in stack]

    def follower(self, follow: Callable[["CommittedDrafts"], None]) -> Callable[..., None]:
        """A hook for after the call."""

        def hook(result: None, *args: Any, **given: Any) -> None:
            tracked = given["mamba_track_indices"], given["mamba_steps_to_track"]
            follow(CommittedDrafts(given["last_correct_step_indices"], *tracked))

        return hook


class CommittedDrafts(NamedTuple):
    """For each request, whose states SGLang has kept. A draft is named by its place among the request's own."""

    last: torch.Tensor
    checkpoint_slots: torch.Tensor | None
    checkpoints: torch.Tensor | None  # -1 where a request leaves none


def _has_megakernel(model: Any) -> bool:
    if find_spec("sglang.srt.kernel_plugins") is None:
        return False
    return import_module("sglang.srt.kernel_plugins.nvidia.binding").built_megakernel(model) is not None
