"""Bugs for RIG_PLANT. Each is planted as an engine's process starts, and only particular traffic reaches it."""


def vllm_forgets_the_parent():
    """A block's key leaves out the blocks before it."""
    from vllm.v1.core import kv_cache_utils

    original = kv_cache_utils.hash_block_tokens

    def hash_block_tokens(function, parent, tokens, extra_keys=None):
        return original(function, None if parent is None else b"any", tokens, extra_keys)

    kv_cache_utils.hash_block_tokens = hash_block_tokens


def vllm_dies_of_a_preemption():
    from vllm.v1.core.sched.scheduler import Scheduler

    def preempt(*arguments, **options):
        raise AssertionError("a planted crash")

    Scheduler._preempt_request = preempt


def sglang_cuts_salts_short():
    from sglang.srt.mem_cache.radix_cache import RadixKey

    original = RadixKey.__init__

    def new_key(key, *arguments, **options):
        original(key, *arguments, **options)
        key.cache_salt = key.cache_salt and key.cache_salt[:32]

    RadixKey.__init__ = new_key
