"""The tests' own SGLang plugin."""

import gc
import multiprocessing
import os
from importlib import import_module
from unittest import mock

import torch

_CYCLES = 8_000_000  # some milliseconds


def prepare():
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        from . import on_cpu

        on_cpu.prepare()
        gc.freeze()
        multiprocessing.set_start_method("fork", force=True)  # so that SGLang is not imported again
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    else:  # the fused MLP needs CuTe DSL
        mock.patch("sglang.srt.layers.dual_gemm.DualGemm._select_mode", return_value=None).start()
    entries = import_module(f"sglang.srt.models.{os.environ.get('RIG_MODEL', 'llama')}").EntryClass
    models = import_module("sglang.srt.models.registry").ModelRegistry.models
    models.update({each.__name__: each for each in (entries if isinstance(entries, list) else [entries])})
    if free := os.environ.get("RIG_FREE_BYTES"):  # as SGLang sees them when it sizes its pools
        import_module("sglang.srt.mem_cache.kv_cache_configurator").get_available_gpu_memory = lambda *args, **kwargs: (
            int(free) / 2**30
        )
    if due := os.environ.get("RIG_DUE_FORWARDS"):  # how long a rerun waits in a busy engine
        import_module("kvcanary.serving.recompute.planner")._DUE_FORWARDS = int(due)
    if os.environ.get("RIG_BUGS"):
        from . import bugs

        bugs.prepare()
        _let_the_scheduler_run_ahead()
        _show_the_schedulers_accounts()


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
            torch.cuda._sleep(_CYCLES)
        return output

    runner._forward_raw = slow_forward
