"""Bugs in the ways that KV leaves its slots. Each strikes a request whose id is "transfer:NAME"."""

import os
from importlib import import_module

import torch
from sglang.srt.disaggregation.decode import DecodeTransferQueue
from sglang.srt.managers.scheduler import Req, Scheduler
from sglang.srt.mem_cache import utils

from .bugs import _flip, _full


def _slots(scheduler, request):
    return scheduler.req_to_token_pool.req_to_token[request.kv.req_pool_idx, : request.kv.kv_committed_len].long()


def flipped_bit(scheduler, request):
    _flip(_full(scheduler.tp_worker.model_runner).v_buffer[-1], _slots(scheduler, request)[-2])


def flipped_bit_on_the_last_rank(scheduler, request):
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        flipped_bit(scheduler, request)


def late_layer(scheduler, request):
    """The transfer counts as done before its last layer has landed."""
    _full(scheduler.tp_worker.model_runner).k_buffer[-1][_slots(scheduler, request)] = 0


def swapped_tokens(scheduler, request):
    pool, slots = _full(scheduler.tp_worker.model_runner), _slots(scheduler, request)[-2:]
    for tensor in (*pool.k_buffer, *pool.v_buffer):
        tensor[slots] = tensor[slots.flip(0)]


def flipped_bit_in_the_window(scheduler, request):
    pools = scheduler.tp_worker.model_runner.token_to_kv_pool
    _flip(pools.swa_kv_pool.v_buffer[-1], pools.full_to_swa_index_mapping[_slots(scheduler, request)[-2]])


def flipped_bit_in_the_state(scheduler, request):
    _flip(scheduler.req_to_token_pool.mamba_pool.mamba_cache.conv[0][0], request.kv.mamba_pool_idx)


def flipped_bit_in_the_drafts(scheduler, request):
    _flip(scheduler.draft_worker.primary_draft_kv_pool.v_buffer[-1], _slots(scheduler, request)[-2])


def prepare():
    commit, load, start = DecodeTransferQueue._commit_transfer_to_req, Req.load_kv_cache, Scheduler.init_disaggregation
    schedulers = []

    def remember(scheduler):
        schedulers.append(scheduler)
        return start(scheduler)

    def strike_on_arrival(queue, transfer):
        kind, _, bug = transfer.req.rid.partition(":")
        if kind == "transfer":
            globals()[bug](queue.scheduler, transfer.req)
        return commit(queue, transfer)

    def strike_on_return(request, *arguments):
        load(request, *arguments)
        if request.rid.startswith("damaged while retracted"):
            flipped_bit(schedulers[0], request)

    DecodeTransferQueue._commit_transfer_to_req, Req.load_kv_cache = strike_on_arrival, strike_on_return
    Scheduler.init_disaggregation = remember
    if host := os.environ.get("RIG_FAKE_HOST"):  # the address by which SGLang knows a request whose KV is made up
        import_module("sglang.srt.disaggregation.utils").FAKE_BOOTSTRAP_HOST = host
    if os.environ.get("RIG_STORE_IGNORES_SALTS"):
        utils.storage_namespace_seed = lambda *arguments: None
