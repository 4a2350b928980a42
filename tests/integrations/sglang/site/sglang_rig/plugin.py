"""The tests' own SGLang plugin."""

import copy
import gc
import hashlib
import multiprocessing
import os
from array import array
from importlib import import_module
from importlib.metadata import version
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import torch

from . import flashinfer_on_cpu, packed_pools

_CYCLES = 8_000_000  # some milliseconds


def prepare():
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        from . import on_cpu

        on_cpu.prepare()
        if os.environ.get("RIG_NIXL"):
            on_cpu.allow_nixl()
        gc.freeze()
        multiprocessing.set_start_method("fork", force=True)  # so that SGLang is not imported again
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    else:  # the fused MLP needs CuTe DSL
        mock.patch("sglang.srt.layers.dual_gemm.DualGemm._select_mode", return_value=None).start()
    keys = import_module("sglang.srt.mem_cache.cpp_utils.native_hash")
    keys._load_native_hash_module = lambda: SimpleNamespace(get_hash=_page_keys)
    entries = import_module(f"sglang.srt.models.{os.environ.get('RIG_MODEL', 'llama')}").EntryClass
    models = import_module("sglang.srt.models.registry").ModelRegistry.models
    models.update({each.__name__: each for each in (entries if isinstance(entries, list) else [entries])})
    if os.environ.get("RIG_EAGLE_FOR_LFM2"):  # it stands for the hybrid models that do have such a drafter
        entries[0].get_embed_and_head = lambda model: (model.model.embed_tokens.weight, model.lm_head.weight)
        models.update({each.__name__: each for each in import_module("sglang.srt.models.llama_eagle").EntryClass})
    if free := os.environ.get("RIG_FREE_BYTES"):  # as SGLang sees them when it sizes its pools
        import_module("sglang.srt.mem_cache.kv_cache_configurator").get_available_gpu_memory = lambda *args, **kwargs: (
            int(free) / 2**30
        )
    if os.environ.get("SGLANG_USE_HND_KVCACHE"):
        _let_plain_attention_read_hnd()
    if os.environ.get("RIG_SHUFFLED_PAGES"):
        packed_pools.shuffle_pages()
    if os.environ.get("RIG_INDEXER"):
        packed_pools.add_an_indexer()
    if os.environ.get("RIG_FLASHINFER"):
        flashinfer_on_cpu.prepare()
    if os.environ.get("RIG_MODEL") == "gemma2":
        _give_gemma_a_window_pool()
    if os.environ.get("RIG_WHOLE_WINDOW"):
        _mend_tritons_window()
    if os.environ.get("RIG_WINDOW_SLOTS"):
        _mend_plain_attentions_window()
    if os.environ.get("RIG_NGRAMS"):  # without sgl_kernel, its trees need the Triton kernel that SGLang has for XPUs
        import_module("sglang.kernels.ops.speculative.reconstruct_tree")._is_xpu = True
        import_module("sglang.srt.speculative.ngram_worker")._is_cpu = False  # the Triton backend reads a full mask
    if os.environ.get("RIG_PLAIN_DRAFTS"):
        _let_plain_attention_run_drafts()
    if due := os.environ.get("RIG_DUE_FORWARDS"):  # how long a rerun waits in a busy engine
        import_module("kvcanary.serving.recompute.planner")._DUE_FORWARDS = int(due)
    if os.environ.get("RIG_BUGS"):
        from . import bugs, transfer_bugs

        bugs.prepare()
        transfer_bugs.prepare()
        _let_the_scheduler_run_ahead()
        _show_the_schedulers_accounts()
    if bug := os.environ.get("RIG_PLANT"):
        resolve_name(bug)()


def _page_keys(tokens, length, _unit_width, is_bigram, prior, page_size):
    """In place of SGLang's C++, which needs OpenSSL's headers and takes most of a minute to compile."""
    keys, size = [], page_size or length
    for start in range(0, length, size):
        page = [
            tokens[at + offset] for at in range(start, min(start + size, length)) for offset in range(1 + is_bigram)
        ]
        prior = hashlib.sha256((prior or b"") + array("I", page).tobytes()).digest()
        keys.append(prior.hex())
    return keys if page_size else keys[0]


def _give_gemma_a_window_pool():
    """SGLang 0.5.23 gives one only to models that are far slower to interpret."""
    config_class = import_module("sglang.srt.configs.model_config").ModelConfig
    derive = config_class._derive_hybrid_model

    def derive_with_windows(config):
        config.disable_hybrid_swa_memory = False
        with mock.patch.multiple(
            "sglang.srt.configs.model_config",
            is_hybrid_swa_model=lambda *args: True,
            get_hybrid_layer_ids=lambda *args: ([0], [1]),
        ):
            derive(config)

    if version("sglang") == "0.5.23":
        config_class._derive_hybrid_model = derive_with_windows


def _mend_tritons_window():
    """The Triton backend's decode step reads one token fewer of a window than its prefill does."""
    backend = import_module("sglang.srt.layers.attention.triton_backend").TritonAttnBackend
    start = backend.__init__

    def start_with_the_whole_window(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.sliding_window_size += 1
        if hasattr(self, "window_lengths"):
            self.window_lengths = {name: length + 1 for name, length in self.window_lengths.items()}

    backend.__init__ = start_with_the_whole_window


def _mend_plain_attentions_window():
    """It writes a window's KV to that pool's own slots, but reads it by the slots of the pool of full attention."""
    backend = import_module("sglang.srt.layers.attention.torch_native_backend").TorchNativeAttnBackend

    def by_the_windows_slots(attend):
        def mended(self, query, output, keys, values, table, *args, **kwargs):
            if kwargs["sliding_window_size"] is not None:
                written = self.swa_out_cache_loc
                self.init_forward_metadata(SimpleNamespace(out_cache_loc=table.flatten().long()))  # which translates
                table, self.swa_out_cache_loc = self.swa_out_cache_loc.view(table.shape), written
            return attend(self, query, output, keys, values, table, *args, **kwargs)

        return mended

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(backend, name, by_the_windows_slots(getattr(backend, name)))


def _let_plain_attention_read_hnd():
    """SGLang itself writes this layout, but only kernels that the tests do not have can read it."""
    pool = import_module("sglang.srt.mem_cache.memory_pool").MHATokenToKVPool
    pool.get_key_buffer = lambda self, layer: self.k_buffer[layer].transpose(1, 2).flatten(0, 1)
    pool.get_value_buffer = lambda self, layer: self.v_buffer[layer].transpose(1, 2).flatten(0, 1)


def _let_plain_attention_run_drafts():
    """In a chain, of one step if a model drafts them. Triton's attention takes seconds a step to interpret."""
    backend = import_module("sglang.srt.layers.attention.torch_native_backend").TorchNativeAttnBackend
    extend = backend.forward_extend

    def extend_or_verify(self, q, k, v, layer, forward_batch, *args, **kwargs):
        if forward_batch.forward_mode.is_target_verify():
            forward_batch = batch = copy.copy(forward_batch)
            batch.extend_prefix_lens = batch.seq_lens
            batch.extend_seq_lens = torch.full_like(batch.seq_lens, batch.spec_info.draft_token_num)
            batch.seq_lens = batch.extend_prefix_lens + batch.extend_seq_lens
        return extend(self, q, k, v, layer, forward_batch, *args, **kwargs)

    backend.forward_extend = extend_or_verify
    factory = import_module("sglang.srt.speculative.draft_utils").DraftBackendFactory
    factory.create_draft_extend_backend = lambda self: backend(self.draft_model_runner)


def _show_the_schedulers_accounts():
    scheduler_class = import_module("sglang.srt.managers.scheduler").Scheduler
    get_state = scheduler_class.get_internal_state

    def get_state_with_accounts(scheduler, message):
        output = get_state(scheduler, message)
        output.internal_state["rig_accounts"] = {
            "forwards": scheduler.forward_ct,
            "prefilled tokens": scheduler.processed_tokens_counter,
            "cached tokens": scheduler.tree_cache.full_evictable_size(),
            "free slots": scheduler.token_to_kv_pool_allocator.available_size(),
            "free rows": scheduler.req_to_token_pool.available_size(),
        }
        return output

    scheduler_class.get_internal_state = get_state_with_accounts


def _let_the_scheduler_run_ahead():
    """A tiny model's forward ends before the scheduler has touched the table again, which would hide every race."""
    runner = import_module("sglang.srt.model_executor.model_runner").ModelRunner
    forward = runner._forward_raw

    def slow_forward(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        if self.device == "cuda":
            torch.cuda._sleep(_CYCLES * int(os.environ.get("RIG_SLOWNESS", "1")))
        return output

    runner._forward_raw = slow_forward
