"""Runs on a CPU what SGLang runs only on a GPU: its own Triton kernels, interpreted, and kvcanary's padded steps."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import triton

LARGEST_GRAPH = 2
_WITH_TRITON_KERNELS = (
    "kernels.ops.speculative.eagle",
    "kernels.ops.speculative.cache_locs",
    "kernels.ops.speculative.spec_tree",
    "kernels.ops.kvcache.cache_move",
    "srt.mem_cache.allocation",
    "srt.speculative.eagle_utils",
)


@cache
def prepare():
    for name in _WITH_TRITON_KERNELS:
        module = import_module(f"sglang.{name}")
        module._is_cpu = False
        if name.startswith("kernels.ops.speculative"):
            module._is_xpu = True  # which has Triton's kernels for trees too
    import_module("sglang.srt.arg_groups.mamba_hook")._platform_supports_mamba_cache_extra_buffer = lambda: True
    import_module("sglang.srt.arg_groups.speculative_hook")._disable_overlap_schedule_for_cpu = lambda options: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.set_device = lambda device: None  # which Ray's actors call
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros, torch.empty = map(_unpinned, (torch.tensor, torch.zeros, torch.empty))
    _allow_fp8()
    _allow_fp4()
    _allow_hicache()
    _allow_gated_delta_nets()
    _allow_states_with_drafts()
    attention = import_module("sglang.srt.layers.attention.triton_backend").TritonAttnBackend
    attention.get_cpu_graph_seq_len_fill_value = attention.get_cuda_graph_seq_len_fill_value
    _pad_as_graphs_do()
    _fill_lists_as_graphs_do()


def _unpinned(factory):
    def on_the_host(*args, pin_memory=False, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return on_the_host


def _allow_fp8():
    configurator = import_module("sglang.srt.mem_cache.kv_cache_configurator")
    configurator.current_platform = copy.copy(configurator.current_platform)
    configurator.current_platform.is_cpu = lambda: False


def _allow_fp4():
    def handle_kv4_compatibility(server_args):
        """SGLang knows each of its hooks by name."""

    import_module("sglang.srt.arg_groups.kv_cache_hook").handle_kv4_compatibility = handle_kv4_compatibility
    configurator = import_module("sglang.srt.mem_cache.kv_cache_configurator")
    configurator.is_float4_e2m1fn_x2 = lambda dtype: dtype is torch.float4_e2m1fn_x2


def _allow_hicache():
    def transfer(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    def to_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
        """The host has `[pages, layers, slots of a page, ...]` for each part of the KV."""
        places = [(host, layer) for host in dst_ptrs for layer in range(host.shape[1])]
        for source, (host, layer) in zip(src_ptrs, places, strict=True):
            host[dst_indices // page_size, layer, dst_indices % page_size] = source[src_indices]

    def from_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
        for host, target in zip(src_ptrs, dst_ptrs, strict=True):
            target[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]

    for name in ("mha", "mamba"):
        pool = import_module(f"sglang.srt.mem_cache.pool_host.{name}")
        pool.transfer_kv_direct = transfer
        pool.transfer_kv_all_layer_direct_lf_pf, pool.transfer_kv_per_layer_direct_pf_lf = to_pages, from_pages
    import_module("sglang.srt.mem_cache.pool_host.common")._cuda_host_register = lambda *args: None
    torch.cpu.Event.elapsed_time = lambda start, end: 1.0


def allow_nixl():
    """SGLang tells NIXL that its pools lie on a GPU."""
    agent = import_module("nixl._api").nixl_agent
    start = agent.__init__

    def start_without_a_gpu(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.nixl_mems["VRAM"] = self.nixl_mems["DRAM"]

    agent.__init__ = start_without_a_gpu
    torch.cuda.Event = torch.cpu.Event  # 0.5.23 makes one before it sends a cached prefix


def _allow_gated_delta_nets():
    # The interpreter replaces Triton's functions where they are defined, so an alias would miss it.
    import_module("sglang.kernels.ops.attention.fla.op").exp = lambda values: triton.language.exp(values)
    # And its loops count in plain integers.
    import_module("sglang.kernels.ops.attention.fla.chunk_delta_h").range = lambda stop: (
        triton.language.full([], index, triton.language.int32) for index in range(stop)
    )
    import_module("sglang.srt.models.llama")  # the layers that all models share must know where they are
    with mock.patch("sglang.srt.utils.is_cpu", return_value=False):
        import_module("sglang.srt.layers.attention.linear.gdn_backend")
        import_module("sglang.srt.models.qwen3_5")
    torch.cpu.device = lambda index: nullcontext()
    triton.runtime.Autotuner.prune_configs = lambda tuner, options: tuner.configs[:1]
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: [0.0]


def _allow_states_with_drafts():
    """The Triton kernels that keep an accepted draft's state refuse a tensor that is on no accelerator."""
    module = import_module("sglang.kernels.ops.mamba.mamba_state_scatter_triton")
    for name in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):
        setattr(module, name, mock.patch.object(torch.Tensor, "is_xpu", True, create=True)(getattr(module, name)))
    # As on a GPU, the convolution states of a chain's drafts are then overlapping views of one buffer.
    import_module("sglang.srt.mem_cache.memory_pool")._is_cpu = False


def _pad_as_graphs_do():
    from kvcanary.serving import captured_checks

    checks = captured_checks.CapturedChecks
    start = checks.__init__
    captured_checks._captured = lambda check, size: SimpleNamespace(replay=partial(check, size))
    checks.__init__ = lambda self, before, after, most, captures: start(self, before, after, most, True)


def _fill_lists_as_graphs_do():
    """Small decode steps use the backend's buffers for graphs, and leave none of their metadata behind."""
    runner = import_module("sglang.srt.model_executor.model_runner").ModelRunner
    capture, forward = runner.init_cuda_graphs, runner._forward_raw

    def make_buffers(self, *args, **kwargs):
        capture(self, *args, **kwargs)
        has_lists = type(self.attn_backend).__name__ in ("TritonAttnBackend", "FlashInferAttnBackend")
        if has_lists and self.spec_algorithm.is_none():
            self.attn_backend.init_cuda_graph_state(LARGEST_GRAPH, LARGEST_GRAPH)

    def fill(backend, batch):
        backend.init_forward_metadata_out_graph(batch, in_capture=True)
        if hasattr(backend, "window_lengths"):
            backend._fill_cuda_graph_window_out_cache_locs(batch)
        elif type(backend).__name__ == "TritonAttnBackend":
            backend._fill_cuda_graph_swa_out_cache_loc(batch)

    def replay(self, batch, *args):
        backend, fits = self.attn_backend, batch.forward_mode.is_decode() and batch.batch_size <= LARGEST_GRAPH
        if not (fits and hasattr(backend, "cuda_graph_kv_indices")) or batch.global_num_tokens_cpu:
            return forward(self, batch, *args)
        with mock.patch.multiple(backend, init_forward_metadata=partial(fill, backend), forward_metadata=None):
            return replace(forward(self, batch, *args), can_run_graph=True)

    runner.init_cuda_graphs, runner._forward_raw = make_buffers, replay
