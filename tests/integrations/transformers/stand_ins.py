"""Run the engine's GPU-only code on a CPU: the engine's own logic stays, and CUDA's part is done at once."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from transformers.generation.continuous_batching import initialization, input_outputs, model_runner, offloading_manager


class _Immediate:
    """A stream or an event, whose work is always done."""

    def __init__(self, *args, **kwargs):
        pass

    record_event = wait_event = wait_stream = synchronize = __init__


def _present(module, **replacements):
    """Patches for those of the names that this release has."""
    return [patch.object(module, name, value) for name, value in replacements.items() if hasattr(module, name)]


def _while_built(cls, patches):
    original = cls.__init__

    def init(self, *args, **kwargs):
        with ExitStack() as stack:
            for each in patches:
                stack.enter_context(each)
            original(self, *args, **kwargs)

    return patch.object(cls, "__init__", init)


def _capture(runner, forward, stream, *args):
    """Like a graph, this runs once now and then replays on the tensors that it was first given."""
    forward(*args)
    runner.inputs_and_outputs.set_graph(SimpleNamespace(replay=lambda: forward(*args), reset=lambda: None))


def _keep_graph_setting(cb_config, **_):
    cb_config.use_cuda_graph = (bool(cb_config.use_cuda_graph),) * 2


def _keep_block_table_setting(config, cb_config, user_requested):
    if not user_requested:
        cb_config.max_blocks_per_request = 0


@contextmanager
def cuda_stand_ins():
    empty, async_ios = torch.empty, input_outputs.ContinuousBatchingAsyncIOs
    unpinned = patch("torch.empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
    streams = [
        patch("torch.cuda.is_available", lambda: True),
        *_present(torch.cuda, Stream=_Immediate, Event=_Immediate),
        *_present(torch, Event=_Immediate),
        *_present(input_outputs, create_device_stream=_Immediate, get_available_devices=lambda: {"cpu"}),
        *_present(async_ios, _supported_device_types=("cpu",)),
    ]
    patches = [
        _while_built(offloading_manager.OffloadingManager, [unpinned]),
        _while_built(async_ios, streams),
        *_present(torch.cuda, stream=nullcontext, current_stream=_Immediate),
        *_present(model_runner.ModelRunner, _capture_graph=_capture),
        *_present(model_runner, get_cuda_pools=lambda: (None, None), get_memory_pools=lambda: (None, None)),
        *_present(
            initialization,
            decide_use_cuda_graphs=_keep_graph_setting,
            ensure_decode_fast_path_is_available=_keep_block_table_setting,
            ensure_block_table_is_available=_keep_block_table_setting,
        ),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def attend_through_block_table(model, args, kwargs):
    """A forward pre-hook in place of flash attention's decode kernel, which finds its slots in the page table."""
    if kwargs.get("block_table") is None:
        return None
    cache, bounds = kwargs["cache"], kwargs["cu_seq_lens_k"]
    owner = next(iter(cache.cache_allocators.values())) if hasattr(cache, "cache_allocators") else cache
    page_size = getattr(owner, "tokens_per_page", None) or cache.block_size
    lengths = (bounds["full_attention"] if isinstance(bounds, dict) else bounds).diff().tolist()
    reads = [
        (row.long()[:, None] * page_size + torch.arange(page_size)).flatten()[:length]
        for row, length in zip(kwargs["block_table"][0], lengths, strict=True)
    ]
    writes = torch.tensor([slots[-1] if len(slots) else owner.write_trash_index for slots in reads])
    mask = (1 - torch.block_diag(*(torch.ones(1, length) for length in lengths))) * torch.finfo(model.dtype).min
    indices = {"read_index": [torch.cat(reads)], "write_index": [writes], "attention_mask": mask[None, None]}
    return args, {**kwargs, **indices, "block_table": None}
