"""FlashInfer's wrappers in torch, so that SGLang's own backend for it runs on a CPU. Each page is one token."""

from importlib import import_module

import torch
from torch.nn.functional import scaled_dot_product_attention


class _Wrapper:
    """It attends to whatever the lists that it was given hold when it runs, as the kernels do."""

    _window_left = -1

    def __init__(self, workspace, layout, use_cuda_graph=False, paged_kv_indices_buffer=None, **options):
        self.is_cuda_graph_enabled, self._paged_kv_indices_buf = use_cuda_graph, paged_kv_indices_buffer

    def forward(self, queries, cache, sm_scale, window_left=-1, **options):
        outputs, (starts, bounds, slots) = torch.zeros_like(queries), self._lists
        for row in range(len(bounds) - 1):
            own, read = slice(starts[row], starts[row + 1]), slots[bounds[row] : bounds[row + 1]].long()
            places = torch.arange(len(read))
            behind = places[len(read) - len(queries[own]) :, None] - places
            seen = (behind >= 0) & (behind <= (window_left if window_left >= 0 else len(read)))
            heads = (each.transpose(0, 1) for each in (queries[own], cache[0][read], cache[1][read]))
            outputs[own] = scaled_dot_product_attention(*heads, seen, scale=sm_scale, enable_gqa=True).transpose(0, 1)
        return outputs


class _Decode(_Wrapper):
    def begin_forward(self, indptr, indices, *args, **options):
        self._lists = range(len(indptr)), indptr, indices


class _Prefill(_Wrapper):
    def begin_forward(self, starts, indptr, indices, *args, window_left=-1, **options):
        self._lists, self._window_left = (starts, indptr, indices), window_left


def prepare():
    """The ragged wrapper is never run, under SGLANG_FLASHINFER_USE_PAGED."""
    backend = import_module("sglang.srt.layers.attention.flashinfer_backend")
    backend.BatchDecodeWithPagedKVCacheWrapper, backend.fast_decode_plan = _Decode, _Decode.begin_forward
    backend.BatchPrefillWithPagedKVCacheWrapper = backend.BatchPrefillWithRaggedKVCacheWrapper = _Prefill
    plan = backend.FlashInferAttnBackend.init_forward_metadata_out_graph

    def plan_with_real_writes(self, batch, in_capture):
        """The graphs that a CPU plays at are captured anew in each step, and a capture writes to the dummy slot."""
        plan(self, batch, in_capture)
        if self.use_sliding_window_kv_pool:
            slots = self.token_to_kv_pool.full_to_swa_index_mapping[batch.out_cache_loc]
            self.forward_metadata.swa_out_cache_loc.copy_(slots)

    backend.FlashInferAttnBackend.init_forward_metadata_out_graph = plan_with_real_writes
