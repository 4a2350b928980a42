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
    if os.environ.get("RIG_BUGS"):
        from . import bugs

        bugs.prepare()
        _let_the_scheduler_run_ahead()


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
