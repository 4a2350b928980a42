"""The tests' own vLLM plugins. This folder is on the path of every process that an engine starts."""

import gc
import os
import sys
from pkgutil import resolve_name


def platform():
    return "vllm_on_cpu.Interpreted" if os.environ.get("TRITON_INTERPRET") == "1" else None


def prepare():
    if platform():
        from vllm_on_cpu import use_the_gpus_convolution

        use_the_gpus_convolution()
        gc.collect = _collect_unless_vllm_asks
    if os.environ.get("RIG_DROPS_SALTS"):  # a server cannot be handed a bug once it runs
        from vllm.v1.core import kv_cache_utils

        kv_cache_utils.generate_block_hash_extra_keys = no_extra_keys
    if bug := os.environ.get("RIG_PLANT"):
        resolve_name(bug)()


def _collect_unless_vllm_asks(generation=2, collect=gc.collect):
    """vLLM collects often, to measure and free a GPU's memory. That would be most of a tiny engine's life on a CPU."""
    return 0 if sys._getframe(1).f_globals["__name__"].startswith("vllm.") else collect(generation)


def no_extra_keys(request, start, end, media_index):
    """vLLM's block hash, less the salt, the adapter and the images."""
    return None, media_index
