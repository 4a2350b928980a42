"""Every name that kvcanary takes from transformers, for each generation of it. `needs.py` lists them for probing.

In order: the paged cache, the engine of continuous batching, models, the caches of plain `generate`, and its loops.
"""

import copy
import dataclasses
import inspect
import re
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kvcanary import KVView
from kvcanary.serving.patches import Hook, Patches, ReportingPatches
from kvcanary.serving.recompute import Numerics
from kvcanary.serving.setups import EngineSetup, read_settings
from kvcanary.serving.versions import unsupported

from .pools import PagedPool, PageListener, TableGroup

BATCHING_MODULE = "transformers.generation.continuous_batching.continuous_api"
GENERATE_MODULE = "transformers.generation.utils"
UNKNOWN_TOKEN = -1

# The paged cache

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LAYER_TYPES = {
    "FullAttentionCacheAllocator": _FULL,
    "MLACacheAllocator": _FULL,
    "SlidingAttentionCacheAllocator": _SLIDING,
}


class CacheLayout(ABC):
    """Where one generation of the engine keeps its KV and its pages."""

    pools: list[PagedPool]
    groups: list[TableGroup]  # in the order of the engine's `read_index` and `write_index`

    @abstractmethod
    def cached_pages(self, pool: int) -> list[int]:
        """Pages that no request holds, kept for their prefix."""

    @abstractmethod
    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None: ...

    def holds_kv(self) -> bool:
        return any(any(group.tables.values()) or self.cached_pages(group.pool) for group in self.groups)


def _layout_of(cache: Any) -> CacheLayout:
    return _Sectors(cache) if hasattr(cache, "cache_allocators") else _SharedTensors(cache)


def _group(pool: int, allocator: Any) -> TableGroup:
    name = type(allocator).__name__
    if name not in _LAYER_TYPES:
        raise unsupported(f"layers kept by {name}", "only full, sliding and latent attention are known")
    layer_type = _LAYER_TYPES[name]
    window = allocator.sliding_window if layer_type == _SLIDING else None
    return TableGroup(pool, layer_type, window, allocator.block_table)


class _FreeList(deque[int]):
    """The engine's queue of free pages, telling a listener of what goes in and out."""

    def __init__(self, pages: Iterable[int], patches: Patches, listener: PageListener) -> None:
        super().__init__(pages)
        self.patches, self.listener = patches, weakref.proxy(listener)  # the engine may outlive the canary

    def append(self, page: int) -> None:
        self.extend((page,))

    def extend(self, pages: Iterable[int]) -> None:
        pages = list(pages)
        super().extend(pages)
        if self.patches.active:
            self.listener.freed(0, pages)

    def popleft(self) -> int:
        page = super().popleft()
        if self.patches.active:
            self.listener.allocated(0, (page,))
        return page


class _SharedTensors(CacheLayout):
    """As in 5.17: every group takes its pages from the same `[slots, heads, dim]` tensors, dummy pages last."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._manager = cache, cache._block_manager
        keys, values = [*map(KVView, cache.key_cache)], [*map(KVView, cache.value_cache)]
        num_pages = len(cache.key_cache[0]) // cache.block_size
        dummy_pages = range(cache.num_blocks, num_pages)
        self.pools = [PagedPool((*keys, *values), num_pages, cache.block_size, cache.block_size, dummy_pages)]
        self.groups = [_group(0, allocator) for allocator in cache.group_cache_managers]
        for layer, (group, place) in cache.layer_index_to_group_indices.items():
            self.groups[group].layers[layer] = (keys[place], values[place])
        if any(group.window == 1 for group in self.groups):
            raise unsupported("sliding_window=1", "this release of transformers takes it to mean no window")

    def cached_pages(self, pool: int) -> list[int]:
        return list(self._manager._init_block_ids)

    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None:
        def copy(original: Hook, sources: list[int], targets: list[int]) -> None:
            listener.copy(lambda: original(sources, targets), 0, sources, targets)

        def offload(original: Hook, victims: list[Any]) -> Any:
            result = original(victims)
            for state in victims:
                if state.is_cpu_offloaded:  # else there was no room, and it will start again
                    listener.offloaded(state, [group.tables.get(state.request_id, []) for group in self.groups])
            return result

        patches.wrap(self._cache, "copy_cache", copy)
        patches.wrap(offloader, "_offload_to_cpu", offload)
        # This one stays after `undo`, silent: the engine's thread may be using the queue at that moment.
        self._manager._uninit_block_ids = _FreeList(self._manager._uninit_block_ids, patches, listener)


class _Sectors(CacheLayout):
    """As in 5.27: each layer type cuts one byte tensor into pages of its own size, so each is a slot space."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._allocators = cache, list(cache.cache_allocators.values())
        self.pools, self.groups = [], []
        for number, allocator in enumerate(self._allocators):
            self.groups.append(group := _group(number, allocator))
            rows_by_layer = getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views
            for layer, (keys, values) in rows_by_layer.items():
                group.layers[layer] = (self._paged(allocator, keys), self._paged(allocator, values))
            kv = tuple(view for pair in group.layers.values() for view in pair)
            num_pages, stride = len(allocator._copy_view), allocator.block_physical_stride
            dummy_pages = range(num_pages - allocator.num_blocks)
            self.pools.append(PagedPool(kv, num_pages, allocator.tokens_per_page, stride, dummy_pages))

    @staticmethod
    def _paged(allocator: Any, rows: torch.Tensor) -> KVView:
        """The other layers' rows lie between one page of this layer and the next."""
        shape = (len(allocator._copy_view), allocator.tokens_per_page, *rows.shape[1:])
        strides = (allocator.block_physical_stride * rows.stride(0), *rows.stride())
        return KVView(rows.as_strided(shape, strides), page_dim=0, token_dim=1)

    def cached_pages(self, pool: int) -> list[int]:
        return list(self._allocators[pool].ledger.cached_blocks)

    def subscribe(self, patches: Patches, offloader: Any, listener: PageListener) -> None:
        def free(original: Hook, pool: int, pages: list[int]) -> None:
            original(pool, pages)
            listener.freed(pool, pages)

        def allocate(original: Hook, pool: int, count: int) -> list[int]:
            pages = original(pool, count)
            listener.allocated(pool, pages)
            return pages

        def offload(original: Hook, victims: list[Any], tables: dict[str, dict[str, list[int]]]) -> Any:
            result = original(victims, tables)
            for state in victims:
                if state.is_cpu_offloaded:  # else there was no room, and it will start again
                    listener.offloaded(state, list(tables[state.request_id].values()))
            return result

        def release(original: Hook) -> None:
            raise unsupported("pause(release_memory=True)", "the pool may come back at another address")

        patches.wrap(self._cache.pool, "free_blocks", free)
        patches.wrap(self._cache.pool, "get_free_blocks", allocate)
        patches.wrap(offloader, "_offload_to_cpu", offload)
        if hasattr(self._cache, "release_memory"):
            patches.wrap(self._cache, "release_memory", release)
        for pool in range(len(self.pools)):
            self._subscribe_to_allocator(patches, listener, pool)

    def _subscribe_to_allocator(self, patches: Patches, listener: PageListener, pool: int) -> None:
        def copy(original: Hook, sources: list[int], targets: list[int]) -> None:
            listener.copy(lambda: original(sources, targets), pool, sources, targets)

        def forget_prefixes(original: Hook) -> None:
            listener.freed(pool, self.cached_pages(pool))
            original()

        patches.wrap(self._allocators[pool], "copy_blocks", copy)
        patches.wrap(self._allocators[pool].ledger, "reset", forget_prefixes)


# The engine of continuous batching. A "state" is its record of one request.


def request_id(state: Any) -> Any:
    return state.request_id


def prompt_length(state: Any) -> int:
    """After a preemption, that includes what it had generated."""
    return len(state.initial_tokens)


def prompt_tokens(state: Any) -> list[int]:
    """The engine's own list."""
    return state.initial_tokens


def most_new_tokens(state: Any) -> int | None:
    return state.max_new_tokens


def output_length(state: Any) -> int:
    """With what it had generated before a preemption."""
    return token_count(state) - (state._true_initial_tokens if was_preempted(state) else prompt_length(state))


def scheduled_length(state: Any) -> int:
    """How many tokens' KV it has once every forward that is scheduled has run."""
    return state.position_offset


def token_count(state: Any) -> int:
    return len(state.initial_tokens) + len(state.generated_tokens)


def tokens(state: Any, start: int, stop: int) -> list[int]:
    prompt_len = len(state.initial_tokens)
    generated = state.generated_tokens[max(start - prompt_len, 0) : max(stop - prompt_len, 0)]
    known = [*map(int, state.initial_tokens[start:stop]), *generated]  # a prompt may hold 0-d tensors
    # In async batching, the newest is still on the device.
    return known + [UNKNOWN_TOKEN] * (stop - start - len(known))


def was_preempted(state: Any) -> bool:
    """It only makes a request likelier to be recomputed, so a release may leave it unsaid."""
    return bool(getattr(state, "_true_initial_tokens", 0))


def has_output(state: Any) -> bool:
    """A fork has some from its start, and so has a request that starts again after a preemption."""
    return bool(state.generated_tokens or state._true_initial_tokens)


def _is_complete(state: Any) -> bool:
    """The state that a preemption discards is marked as finished too, but is given no time of ending."""
    return state.status.name == "FINISHED" and state.lifespan[1] >= 0


class ScheduledRequest(NamedTuple):
    state: Any
    prefix_len: int
    extend_len: int


class ForwardInputs:
    """The tensors that the model is given. Those of a group come in the order of `CacheLayout.groups`."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.input_ids: torch.Tensor = inputs["input_ids"]  # [1, tokens], as are the positions
        self.positions: torch.Tensor = inputs["position_ids"]
        self.page_tables: torch.Tensor | None = inputs["block_table"]  # only on flash attention's decode path
        self.read_indices: Sequence[torch.Tensor] = inputs["read_index"]
        self.write_indices: Sequence[torch.Tensor] = inputs["write_index"]
        self._read_bounds = inputs["cu_seq_lens_k"]

    def read_starts(self, group: TableGroup) -> torch.Tensor:
        """Where each request's part of the group's read indices begins."""
        bounds = self._read_bounds
        return bounds[group.layer_type] if isinstance(bounds, dict) else bounds


# What an incident says of the engine. These only describe, so a release may lack any.
_FLAGS = {
    "dtype": "model_dtype",
    "attn_implementation": "config._attn_implementation",
    **{name: f"cb_config.{name}" for name in ("allow_block_sharing", "use_async_batching", "use_cuda_graph")},
    **{name: f"cb_config.{name}" for name in ("max_batch_tokens", "scheduler_type", "cpu_offload_space")},
}


class BatchingEngine:
    """The parts of one batch processor. It does not hold the processor, whose end shows that the engine has gone."""

    def __init__(self, processor: Any) -> None:
        self.layout = _layout_of(processor.cache)
        self.device = self.layout.pools[0].kv[0].tensor.device
        self.tensor_parallel_size: int = processor.distributed_helper.tp_size
        self.max_requests: int = processor.cb_config.max_requests_per_batch
        self.max_new_tokens: int = processor.max_batch_tokens
        self._io, self._runner = processor.inputs_and_outputs, processor.model_runner
        self._cache, self._scheduler = processor.cache, processor.scheduler
        self._offloader, self._status = processor.offloading_manager, processor.background_thread_status
        self._arrivals = processor.input_queue
        self.stream = self._io.compute_stream
        self.setup = self._setup_of(processor)
        self.scheduled()  # so that a release which keeps them elsewhere is refused now

    def _setup_of(self, processor: Any) -> EngineSetup:
        pool = self.layout.pools[0]
        sizes = {
            "page_tokens": pool.page_size,
            "pool_tokens": (pool.num_pages - len(pool.dummy_pages)) * pool.page_size,
        }
        sizes |= {"max_requests": self.max_requests, "max_step_tokens": self.max_new_tokens}
        name = read_settings(processor, {"model": "config.name_or_path"}).get("model")
        return EngineSetup(model=name or None, flags=read_settings(processor, _FLAGS), sizes=sizes)

    def _batch(self) -> list[Any]:
        io = self._io
        return (io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io).requests_in_batch

    def scheduled(self) -> list[ScheduledRequest]:
        """The requests of the next forward, in the order of its rows."""
        return [
            ScheduledRequest(each.state, each.state.position_offset - each.query_length, each.query_length)
            for each in self._batch()
        ]

    def is_cancelled(self, request_id: Any) -> bool:
        return self._scheduler.request_is_cancelled(request_id)

    def has_arrivals(self) -> bool:
        return bool(self._arrivals.queue)

    def computes_anything(self) -> bool:
        """A batch may hold only a fork, which has no new token."""
        return any(each.query_length for each in self._batch())

    def hook(
        self,
        patches: ReportingPatches,
        pages: PageListener,
        *,
        forward: Hook,
        warm_up: Hook,
        outputs_fetched: Callable[[], None],
        releasing: Callable[[Any], None],
        completing: Callable[[Any], None],
        resumed: Callable[[], None],
    ) -> None:
        """`releasing` gets the id of a request that gives up its pages. `completing` gets a state, just before that."""

        def restore(original: Hook, requests: list[Any]) -> None:
            pages.restore(lambda: original(requests), {each.state.request_id: each.state for each in requests})

        def finishing(request_id: Any) -> None:
            state = self._scheduler.active_requests.get(request_id)
            if state is not None and _is_complete(state):
                completing(state)

        patches.wrap(self._runner, "compute_batch", forward)
        patches.wrap(self._runner, "warmup", warm_up)
        patches.wrap(self._offloader, "restore_scheduled_requests", restore)
        patches.follow(self._io, "prepare_batch_update", after=lambda update: outputs_fetched())
        patches.follow(self._scheduler, "finish_request", before=finishing)
        patches.follow(self._cache, "free_blocks", before=lambda request_id, *_, **__: releasing(request_id))
        if hasattr(self._status, "pause_and_wait"):  # 5.17 cannot pause
            patches.follow(self._status, "pause_and_wait", after=lambda _: resumed())
        self.layout.subscribe(patches, self._offloader, pages)


def hook_batching(
    patches: Patches,
    api: ModuleType,
    *,
    starting: Hook,
    scheduling: Hook,
    stopping: Hook,
    destroying: Hook,
    batch: Hook,
) -> None:
    """`scheduling` wraps a method of the processor, `batch` one of the model, and the others those of the manager."""
    patches.wrap(api.ContinuousBatchingManager, "__init__", starting)
    patches.wrap(api.ContinuousBatchProcessor, "prepare_next_batch", scheduling)
    patches.wrap(api.ContinuousBatchingManager, "stop", stopping)
    patches.wrap(api.ContinuousBatchingManager, "join", stopping)
    patches.wrap(api.ContinuousBatchingManager, "destroy", destroying)
    patches.wrap(api.ContinuousMixin, "generate_batch", batch)


def entry_point(module: ModuleType) -> tuple[type | None, str]:
    """The class and method through which a program first uses one of the two modules, in any release."""
    if module.__name__ == BATCHING_MODULE:
        return getattr(module, "ContinuousBatchingManager", None), "__init__"
    return getattr(module, "GenerationMixin", None), "generate"


def engine_key(manager_or_processor: Any) -> int:
    """The same for a manager and its processor."""
    return id(manager_or_processor.output_router)


class ManagerStatus(NamedTuple):
    is_running: bool
    is_kept: bool  # for another session
    has_served_all: bool
    device: torch.device


def manager_status(manager: Any) -> ManagerStatus:
    processor = manager.batch_processor
    is_busy = processor is not None and processor.has_pending_requests()
    has_crashed = manager.background_thread_status.fatal_error is not None
    return ManagerStatus(
        manager.is_running(), processor is not None, not (is_busy or has_crashed), manager.model.device
    )


# Models

EMBEDDINGS, ENCODER_OUTPUTS, ENCODER_MASK = "inputs_embeds", "encoder_outputs", "attention_mask"
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_CHOOSES = re.compile("Experts|Router|SparseMoe|MoE|Indexer")  # in the name of a module that picks experts or keys
_SCANS = re.compile("Mamba|Delta|LinearAttention|LightningAttention|Recurrent|Rwkv")  # or sums up all earlier tokens
_QUANTISES = re.compile(r"\b(torch\.ao|torchao|bitsandbytes|optimum\.quanto)\.")  # a module's or a weight's package


def adapter_choice(module: torch.nn.Module) -> object:
    """What PEFT changes in a layer to switch between adapters, with no change to a weight."""
    own = vars(module)
    return (str(own["_active_adapter"]), own.get("_disable_adapters")) if "_active_adapter" in own else None


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def is_multimodal(model: Any) -> bool:
    return not model.config.is_encoder_decoder and _text_config(model) is not model.config


def placeholder_tokens(model: Any) -> list[int]:
    """Those that stand for a part of an image, a video or a sound."""
    names = (f"{medium}_token_{suffix}" for medium in ("image", "video", "audio") for suffix in ("id", "index"))
    return [token for name in names if isinstance(token := getattr(model.config, name, None), int)]


def numerics(model: Any) -> Numerics:
    device = model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    kinds = " ".join({type(module).__name__ for module in model.modules()})
    packages = " ".join({type(each).__module__ for each in (*model.modules(), *model.parameters())})
    is_quantised = getattr(model.config, "quantization_config", None) is not None or bool(_QUANTISES.search(packages))
    return Numerics(dtype, bool(_CHOOSES.search(kinds)), is_quantised, bool(_SCANS.search(kinds)))


def obstacle_in_model(model: Any, length: int) -> str | None:
    """Why one forward over `length` tokens cannot stand for this model's steps, in words that follow a count."""
    config = _text_config(model)
    if model.device.type not in ("cpu", "cuda"):
        return f"on {model.device.type}"
    if any(hasattr(each, "device_mesh") or hasattr(each, "ds_id") for each in model.parameters()):
        return "of a model that is sharded over processes"  # whose ranks would have to rerun in step
    if hasattr(config, "expert_capacity"):
        return "whose experts drop tokens in a long forward"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:  # or one for each layer type
        kind = each.get("rope_type") or ""
        limit = each.get("original_max_position_embeddings") if kind == "longrope" else None
        if (kind == "longrope" or "dynamic" in kind) and length > (limit or config.max_position_embeddings):
            return "past the length at which rotary frequencies change"
    return None


def _can_drop_logits(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(type(model).forward).parameters


def forward_bytes(model: Any, length: int) -> int:
    """A generous guess at the memory that one forward takes for a row of `length` tokens, if it has no state."""
    config = _text_config(model)
    layers, width = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
    numbers = (2 * layers + 32) * width + length  # KV, one layer's activations, and the mask
    if "eager" in (config._attn_implementation_internal or "eager"):
        numbers += 3 * getattr(config, "num_attention_heads", 0) * length
    if not _can_drop_logits(model):
        numbers += getattr(config, "vocab_size", 0)
    return 4 * numbers * length


def with_plain_attention(value: Any) -> Any:
    """Any attribute of a module. In 5.17, an engine sets the config to attention that needs the paged cache."""
    name = getattr(value, "_attn_implementation_internal", None) if hasattr(value, "model_type") else None
    if not (name or "").startswith("paged|"):
        return value
    config = copy.copy(value)
    config._attn_implementation_internal = "eager" if name == "paged|eager" else "sdpa"
    return config


def embedding_of(model: Any) -> torch.nn.Module:
    return model.get_input_embeddings()


class InputNames(NamedTuple):
    """The keywords of the decoder's inputs that have one entry for each token."""

    mask: str
    positions: str
    repeated: tuple[str, ...] = ("token_type_ids",)  # a new token's entry is that of the token before
    zeros: tuple[str, ...] = ("mm_token_type_ids", "moe_mm_token_type_ids")

    @property
    def all(self) -> tuple[str, ...]:
        return (self.mask, self.positions, *self.repeated, *self.zeros)


def input_names(model: Any) -> InputNames:
    if model.config.is_encoder_decoder:
        return InputNames("decoder_attention_mask", "decoder_position_ids", (), ())
    return InputNames("attention_mask", "position_ids")


def _cache_name(model: Any) -> str:
    output = import_module(GENERATE_MODULE).GenerateDecoderOnlyOutput
    if "cache" in output.__dataclass_fields__:  # as in 5.27, where all models use one name
        return "cache"
    return "cache_params" if "mamba" in type(model).__name__.lower() else "past_key_values"


def cache_in(values: Mapping[str, Any]) -> Any:
    """Among the keywords of a forward, or its outputs."""
    return next((values[name] for name in _CACHE_NAMES if name in values and values[name] is not None), None)


def without_cache(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Also without what is empty, or only asks for more outputs."""
    unwanted = (*_CACHE_NAMES, "use_cache", "output_attentions", "output_hidden_states", "logits_to_keep")
    return {name: value for name, value in arguments.items() if name not in unwanted and not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    """For text alone, 5.27 gives a multimodal model a dict of no encoder outputs."""
    return value is None or (type(value) is dict and all(each is None for each in value.values()))


def forward_from_nothing(model: Any, tokens: torch.Tensor, arguments: Mapping[str, Any]) -> Any:
    """Prefill `tokens` as `generate` would, into a new cache, which is returned."""
    caches, arguments = import_module("transformers.cache_utils"), {**arguments, "use_cache": True}
    if _can_drop_logits(model):
        arguments["logits_to_keep"] = 1
    if model._supports_default_dynamic_cache():  # else the model makes its own
        cache = caches.DynamicCache(config=_text_config(model))
        if model.config.is_encoder_decoder:
            cache = caches.EncoderDecoderCache(cache, caches.DynamicCache(config=_text_config(model)))
        arguments[_cache_name(model)] = cache
    inputs = model.prepare_inputs_for_generation(tokens, is_first_iteration=True, **arguments)
    returned = cache_in(model(**inputs, return_dict=True))
    return cache_in(inputs) if returned is None else returned


def encoded_rows(encoder_outputs: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """An encoder's outputs, with a change to the hidden states, which are all that a decoder reads."""
    outputs = import_module("transformers.modeling_outputs")
    if type(encoder_outputs) in (tuple, outputs.BaseModelOutput, outputs.BaseModelOutputWithPastAndCrossAttentions):
        return outputs.BaseModelOutput(change(encoder_outputs[0]))
    return dataclasses.replace(encoder_outputs, last_hidden_state=change(encoder_outputs.last_hidden_state))


# The caches of plain `generate`


class CachedLayer(NamedTuple):
    """What one layer holds. KV is `[rows, heads, positions, width]`, and a state is `[rows, ...]`."""

    kind: str  # "attention", "cross-attention" or "state"
    number: int
    tensors: list[torch.Tensor]
    start: int = 0  # the first position that it holds


def obstacle_in_cache(cache: Any) -> str | None:
    """Why it need not hold what one forward would give, in words that follow a count."""
    if cache is None:
        return "with no cache"
    parts = [cache, *_decoder_caches(cache)]
    if not all(hasattr(each, "layers") for each in parts[1:]):
        return f"with a cache of the type {type(cache).__name__}"
    for kind in map(type, [*parts, *(layer for each in parts[1:] for layer in each.layers)]):
        if any("Quantized" in base.__name__ for base in kind.__mro__):
            return "with a quantised cache"
        if not kind.__module__.startswith("transformers."):  # it may evict or merge tokens on purpose
            return f"with a cache of the type {kind.__name__}"
    return None


def _decoder_caches(cache: Any) -> list[Any]:
    return (
        [cache.self_attention_cache, cache.cross_attention_cache] if hasattr(cache, "self_attention_cache") else [cache]
    )


def cached_length(cache: Any) -> int | None:
    """How many positions it has seen. None if it is empty, or has only states, which 5.17 does not count."""
    for layer in getattr(_decoder_caches(cache)[0], "layers", ()):
        if _holds_kv(layer):
            return int(layer.get_seq_length()) or None
    return None


def holds_a_state(cache: Any) -> bool:
    layers = getattr(_decoder_caches(cache)[0], "layers", ())
    return any(any(getattr(layer, "has_previous_state", {}).values()) for layer in layers)


def _holds_kv(layer: Any) -> bool:
    return all(getattr(getattr(layer, name, None), "ndim", 0) == 4 for name in ("keys", "values"))


def cached_layers(cache: Any) -> list[CachedLayer]:
    """Dynamic, static and sliding layers all keep their newest positions in order, from their first column."""
    found = []
    for kind, part in zip(("attention", "cross-attention"), _decoder_caches(cache), strict=False):
        if getattr(part, "offloading", False) and torch.cuda.is_available():
            torch.cuda.synchronize()  # its layers travel on a stream of their own
        for number, layer in enumerate(part.layers):
            if _holds_kv(layer) and (length := int(layer.get_seq_length())):
                held = min(length, layer.keys.shape[2])
                found.append(
                    CachedLayer(kind, number, [layer.keys[:, :, :held], layer.values[:, :, :held]], length - held)
                )
            if states := _states_of(layer):
                found.append(CachedLayer("state", number, states))
    return found


def _states_of(layer: Any) -> list[torch.Tensor]:
    """A convolution's state may be longer than its kernel while drafts can still be rolled back."""
    convolutions = getattr(layer, "conv_states", {}).items()
    states = [state[..., -layer.conv_kernel_size[place] :] for place, state in convolutions if state is not None]
    return states + [state for state in getattr(layer, "recurrent_states", {}).values() if state is not None]


# Plain `generate`


def hook_generate(patches: Patches, utils: ModuleType, generating: Hook) -> None:
    patches.wrap(utils.GenerationMixin, "generate", generating)


def hook_decoding(
    patches: Patches,
    *,
    decoding: Hook,
    stepped: Callable[[dict[str, Any], int], None],
    beams_chosen: Callable[[torch.Tensor], None],
) -> None:
    """`stepped` gets the next forward's keywords, and how many tokens came of the last. Beams are `[rows, length]`."""

    def update(
        original: Hook,
        model: Any,
        outputs: Any,
        model_kwargs: Any,
        is_encoder_decoder: bool = False,
        num_new_tokens: int = 1,
    ) -> Any:
        arguments = original(model, outputs, model_kwargs, is_encoder_decoder, num_new_tokens)
        stepped(arguments, num_new_tokens)
        return arguments

    def choose(original: Hook, *args: Any, **kwargs: Any) -> Any:
        sequences, *_ = chosen = original(*args, **kwargs)
        beams_chosen(sequences.flatten(0, 1))
        return chosen

    mixin = import_module(GENERATE_MODULE).GenerationMixin
    for loop in ("_sample", "_beam_search", "_assisted_decoding"):
        patches.wrap(mixin, loop, decoding)
    patches.wrap(mixin, "_update_model_kwargs_for_generation", update)
    patches.wrap(mixin, "_get_running_beams_for_next_iteration", choose)


def is_paged(generate_keywords: Mapping[str, Any]) -> bool:
    """Such a call of `generate` is passed on to continuous batching."""
    return generate_keywords.get("cache_implementation") == "paged"


class DecodingCall(NamedTuple):
    """The arguments of a decoding loop. Beams and samples are already rows of their own."""

    model: Any
    prompt: torch.Tensor  # it may have no columns, if the prompt is embeddings
    arguments: dict[str, Any]  # for the model
    is_draft: bool
    is_speculated: bool
    is_in_step_with_others: bool


def decoding_call(loop: Hook, *args: Any, **kwargs: Any) -> DecodingCall:
    signature = inspect.signature(loop)
    given = signature.bind(*args, **kwargs).arguments
    return DecodingCall(
        model=given["self"],
        prompt=given["input_ids"],
        arguments={name: value for name, value in kwargs.items() if name not in signature.parameters},
        is_draft=bool(given["generation_config"].is_assistant),
        is_speculated=loop.__name__ == "_assisted_decoding",
        is_in_step_with_others=bool(given.get("synced_gpus")),
    )


STREAMER = "streamer"  # a decoding loop's keyword


def patience_of(streamer: Any) -> float | None:
    """The seconds for which its reader waits for more, if there is a limit."""
    return timeout if isinstance(timeout := getattr(streamer, "timeout", None), int | float) else None


def sequences_of(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result.sequences
