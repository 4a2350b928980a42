"""Bugs in a running engine. A request whose id is "victim:NAME" is struck once by that one, as it decodes."""

from pkgutil import resolve_name
from unittest import mock

import torch
from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_parallel

LEAKY = "leaky"  # salts that begin so are left out of the prefix cache's key
DRAFT_RUNNERS = []


def _named(name):
    """A bug of this module, or of any other if the name has a dot."""
    return resolve_name(name) if "." in name else globals()[name]


def _full(runner):
    return getattr(runner.token_to_kv_pool, "full_kv_pool", runner.token_to_kv_pool)


def _row(runner, forward, place):
    return runner.req_to_token_pool.req_to_token[int(forward.req_pool_indices[place])]


def _flip(tensor, slot):
    tensor[int(slot)].view(-1).view(torch.uint8)[0] ^= 1


def stray_write(runner, forward, own, other):
    pool = _full(runner)
    _flip((getattr(pool, "v_buffer", None) or pool.kv_buffer)[-1], _row(runner, forward, own)[3])


def stray_write_within_a_page(runner, forward, own, other):
    """For the HND layout."""
    page, token = divmod(int(_row(runner, forward, own)[3]), runner.page_size)
    _flip(_full(runner).v_buffer[-1][page, -1], token)


def stray_write_to_a_full_page(runner, forward, own, other):
    _flip(_full(runner).v_buffer[-1], _row(runner, forward, own)[0] // runner.page_size)


def stray_write_to_an_index_key(runner, forward, own, other):
    _flip(_full(runner).index_k_with_scale_buffer[-1], _row(runner, forward, own)[0] // runner.page_size)


def stray_write_to_a_scale(runner, forward, own, other):
    _flip(_full(runner).v_scale_buffer[-1], _row(runner, forward, own)[3])


def stray_write_in_the_last_stage(runner, *arguments):
    if get_parallel().pp_rank == get_parallel().pp_size - 1:
        stray_write(runner, *arguments)


def stray_write_on_the_last_rank(runner, *arguments):
    if get_parallel().tp_rank == get_parallel().tp_size - 1:
        stray_write(runner, *arguments)


def foreign_slot(runner, forward, own, other):
    _row(runner, forward, own)[5] = _row(runner, forward, other)[6]


def foreign_row(runner, forward, own, other):
    """A whole prefix of the same length is a sound chain. Only the digest can tell."""
    length = int(forward.seq_lens[own]) - forward.forward_mode.is_decode()
    _row(runner, forward, own)[:length] = _row(runner, forward, other)[:length]


def early_free(runner, forward, own, other):
    runner.token_to_kv_pool_allocator.free(_row(runner, forward, own)[3:4].long())


def wrong_write_slot(runner, forward, own, other):
    forward.out_cache_loc = forward.out_cache_loc.clone()
    forward.out_cache_loc[own] = _full(runner).size


def wrong_position(runner, forward, own, other):
    forward.positions[own * (len(forward.positions) // forward.batch_size)] += 1


def wrong_fed_token(runner, forward, own, other):
    """As when the relay from one step's sampler to the next step's input goes wrong."""
    forward.input_ids[own] ^= 1


def nan_in_new_kv(runner, forward, own, other):
    """One layer's kernel overflows for this request."""
    pool = _full(runner)
    slot = forward.out_cache_loc[own * (len(forward.out_cache_loc) // forward.batch_size)].clone()
    _after_the_model(runner, lambda: pool.v_buffer[-1].index_fill_(0, slot.long(), torch.nan))


def wrong_scale(runner, forward, own, other):
    """From now on, the kernel that stores this request's new KV doubles it. Every record stays right."""
    _double_after_the_model(runner, _full(runner), forward.out_cache_loc.view(forward.batch_size, -1)[own].clone())
    return wrong_scale


def wrong_scale_in_the_window(runner, forward, own, other):
    pools = runner.token_to_kv_pool
    _double_after_the_model(runner, pools.swa_kv_pool, pools.full_to_swa_index_mapping[forward.out_cache_loc[[own]]])
    return wrong_scale_in_the_window


def _double_after_the_model(runner, pool, slots):
    stored = (getattr(pool, "v_buffer", None) or pool.kv_buffer)[-1]

    def double():
        stored[slots] = (stored[slots].view(pool.dtype).float() * 2).to(pool.dtype).view(stored.dtype)

    _after_the_model(runner, double)


def wrong_scale_on_the_last_rank(runner, *arguments):
    return wrong_scale(runner, *arguments) if get_parallel().tp_rank == get_parallel().tp_size - 1 else None


def wrong_state(runner, forward, own, other):
    """From now on, the kernel that stores this request's convolution state negates it."""
    pool = runner.req_to_token_pool
    state = pool.mamba_pool.mamba_cache.conv[0][0, int(pool.get_mamba_indices(forward.req_pool_indices)[own])]
    _after_the_model(runner, state.neg_)
    return wrong_state


def weights_written_directly(runner, forward, own, other):
    """No bug of the cache's: a trainer that shares the weights' memory takes a step."""
    runner.model.model.layers[0].self_attn.qkv_proj.weight.data.mul_(1.5)


def _write_while_idle(scheduler, message):
    weights_written_directly(scheduler.tp_worker.model_runner, None, None, None)
    return RpcReqOutput(success=True, message="")


def guard_fails_on_the_last_rank(runner, forward, own, other):
    """The checks that follow this forward raise there."""
    if get_parallel().tp_rank == get_parallel().tp_size - 1:
        mock.patch("kvcanary.integrations.sglang.release.ran_in_a_graph", side_effect=RuntimeError).start()


def nan_in_unread_memory(runner, forward, own, other):
    """No bug: padding writes anything at all to the dummy slot, and a slot that was never used holds anything."""
    for tensor in (*_full(runner).k_buffer, *_full(runner).v_buffer):
        tensor[0] = tensor[-1] = torch.nan


def _after_the_model(runner, spoil):
    """Once, at the end of the coming forward."""

    def forward(*arguments):
        del runner._forward_raw
        output = runner._forward_raw(*arguments)
        spoil()
        return output

    runner._forward_raw = forward


def foreign_delta(runner, forward, own, other):
    forward.mrope_positions[:, own] = (
        forward.mrope_positions[:, other] - forward.positions[other] + forward.positions[own]
    )


def window_released_early(runner, forward, own, other):
    slot = _row(runner, forward, own)[forward.seq_lens[own] - 3]
    runner.token_to_kv_pool.full_to_swa_index_mapping[slot] = 0


def _in_its_list(runner, spoil, of_the_window=False):
    """The table stays right. The copy that the backend makes of it for this forward goes wrong."""
    ids = getattr(runner, "runner_ids", None) or runner.kv_index_translator  # its name before 1.0

    def pack(plan, *, indptr, out, **options):
        result = type(ids).pack_read_stream(ids, plan, indptr=indptr, out=out, **options)
        if (options.get("kv_start_idx") is not None) == of_the_window:
            del ids.pack_read_stream
            spoil(out.split([*indptr.diff().tolist(), len(out) - int(indptr[-1])]))
        return result

    ids.pack_read_stream = pack


def foreign_list(runner, forward, own, other):
    """As when two requests trade places in the batch, and the list is not made again."""
    length = int(forward.seq_lens[[own, other]].min()) - 1
    _in_its_list(runner, lambda lists: lists[own][:length].copy_(lists[other][:length]))


def stale_list(runner, forward, own, other):
    """It still ends in the last step's slot."""
    _in_its_list(runner, lambda lists: lists[own][-1].copy_(lists[own][-2]))


def stale_window_list(runner, forward, own, other):
    """The window has not moved on."""
    _in_its_list(runner, lambda lists: lists[own][1:-1].copy_(lists[own][:-2].clone()), of_the_window=True)


def new_graph_buffers(runner, forward, own, other):
    """No bug: SGLang does this when it captures its graphs again. Only graphs that a CPU plays at can follow."""
    runner.attn_backend.init_cuda_graph_state(forward.batch_size, forward.batch_size)


def foreign_state(runner, forward, own, other):
    slots, rows = runner.req_to_token_pool.req_index_to_mamba_index_mapping, forward.req_pool_indices
    slots[rows[own]] = slots[rows[other]]


def stale_state(runner, forward, own, other):
    """One layer goes back to what it held a step ago."""
    pool = runner.req_to_token_pool
    state = pool.mamba_pool.mamba_cache.conv[0][-1, int(pool.get_mamba_indices(forward.req_pool_indices)[own])]
    earlier = state.clone()

    def go_back(*arguments):
        state.copy_(earlier)

    return go_back


def _in_the_commit(runner, spoil):
    """Once, when the coming verify step's accepted states are kept."""
    backend = runner.attn_backend

    def commit(**given):
        del backend.update_mamba_state_after_mtp_verify
        spoil(backend.update_mamba_state_after_mtp_verify, given)

    backend.update_mamba_state_after_mtp_verify = commit


def state_of_a_rejected_draft(runner, forward, own, other):
    def keep_the_next_one(commit, given):
        last = given["last_correct_step_indices"].clone()
        last[own] = (last[own] + 1) % forward.spec_info.draft_token_num
        commit(**given | {"last_correct_step_indices": last})

    _in_the_commit(runner, keep_the_next_one)


def states_not_kept(runner, forward, own, other):
    _in_the_commit(runner, lambda commit, given: None)


def state_copied_from_a_neighbour(runner, forward, own, other):
    """The commit is told the right drafts, and its kernel reads another request's scratch memory."""
    module = resolve_name("sglang.srt.layers.attention.hybrid_linear_attn_backend")
    scatter = module.scatter_mamba_states_after_mtp_verify

    def from_the_wrong_row(states, *arguments, **options):
        module.scatter_mamba_states_after_mtp_verify = scatter
        scatter(states, *arguments, **options)
        states.conv[0][:, arguments[0][own]] = states.intermediate_conv_window[0][:, other, 0]

    module.scatter_mamba_states_after_mtp_verify = from_the_wrong_row


def stray_write_to_the_drafts(runner, forward, own, other):
    _flip(DRAFT_RUNNERS[0].token_to_kv_pool.v_buffer[-1], _row(runner, forward, own)[3])


def hook_replaced(runner, forward, own, other):
    """Another plugin takes the runner's forward, and does not call the one that it found."""
    vars(runner).pop("forward")


def changed_scale(runner, forward, own, other):
    next(layer for layer in runner.model.modules() if getattr(layer, "k_scale", None) is not None).k_scale.data += 1


def damage_on_the_host(load):
    """Every load for a request whose id is "victim:damage_on_the_host" comes from a host pool that has changed."""

    def start(cache, params):
        if params.req.rid == "victim:damage_on_the_host":
            params.req.bug = None
            cache.cache_controller.mem_pool_host.kv_buffer.view(torch.uint8)[..., 0] ^= 1
        elif params.req.rid == "victim:state_damaged_on_the_host":
            params.req.bug = None
            cache.cache_controller.mem_pool_host.get_pool("mamba").conv_buffer[0].neg_()
        return load(cache, params)

    return start


def prepare():
    init_new, init_key = ForwardBatch.init_new.__func__, RadixKey.__init__

    def new_forward(cls, batch, runner, **options):
        forward = init_new(cls, batch, runner, **options)
        if runner.is_draft_worker:
            DRAFT_RUNNERS[:] = [runner]
        decodes = forward.forward_mode.is_decode() or forward.forward_mode.is_target_verify()
        for place, request in enumerate(batch.reqs if not runner.is_draft_worker else ()):
            if request.rid.startswith("victim:") and request.rid.count(":") == 1:
                bug = vars(request).setdefault("bug", request.rid.split(":")[1])
                if bug == "wrong_prompt":
                    request.bug = None
                    forward.input_ids[sum(batch.extend_lens[:place])] ^= 1
                elif bug == "swapped_axes":
                    request.bug = None
                    forward.mrope_positions = forward.mrope_positions[[0, 2, 1]]
                elif bug and decodes and len(batch.reqs) > 1:
                    strike = _named(bug) if isinstance(bug, str) else bug
                    request.bug = strike(runner, forward, place, int(place == 0))  # what it does next, if anything
        return forward

    def new_key(key, *arguments, **options):
        init_key(key, *arguments, **options)
        if (key.cache_salt or "").startswith(LEAKY):
            key.cache_salt = None

    ForwardBatch.init_new, RadixKey.__init__ = classmethod(new_forward), new_key
    Scheduler.handle_rpc_request = _write_while_idle
    UnifiedRadixCache.init_load_back = damage_on_the_host(UnifiedRadixCache.init_load_back)
