"""Bugs to plant in a running engine. Each strikes once, at the request named "victim", on a decode step."""

from contextlib import contextmanager
from unittest import mock


def stray_write(runner, batch, own, other):
    block = runner.block_tables.input_block_tables[0][own, 1]
    next(iter(runner.kv_caches_by_layer.values()))[int(block), 0, 3, 0] += 1


def foreign_block(runner, batch, own, other):
    table = runner.block_tables.input_block_tables[0]
    table[own, 1] = table[other, 1]


def foreign_row(runner, batch, own, other):
    """A whole prefix of the same length is a sound chain. Only the digest can tell."""
    table = runner.block_tables.input_block_tables[0]
    table[own, :2] = table[other, :2]


def slot_off_by_one(runner, batch, own, other):
    runner.block_tables.slot_mappings[0, own] += 1


def wrong_input(runner, batch, own, other):
    batch.input_ids[own] ^= 1


def wrong_position(runner, batch, own, other):
    batch.positions[own] += 1


def foreign_delta(runner, batch, own, other):
    deltas = runner.model_state.rope_state.prefill_delta
    deltas.np[batch.idx_mapping_np[own]] = deltas.np[batch.idx_mapping_np[other]]
    deltas.copy_to_uva()


@contextmanager
def axes_spoiled(runner, spoil):
    """`spoil` gets the `[axes, tokens]` positions of each forward, just before the model does."""
    rope = runner.model_state.rope_state
    original = rope.prepare_positions

    def prepare_positions(*arguments):
        original(*arguments)
        spoil(rope.positions)

    with mock.patch.object(rope, "prepare_positions", prepare_positions):
        yield


def states_of(runner):
    """Of the first recurrent layer, with its group's table."""
    layers = runner.vllm_config.compilation_config.static_forward_context
    for index, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        if isinstance(states := layers[group.layer_names[0]].kv_cache, tuple):
            return states[-1], runner.block_tables.input_block_tables[index], runner.block_tables.block_sizes[index]
    raise LookupError("the model has no recurrent layer")


def foreign_state(runner, batch, own, other):
    _, table, _ = states_of(runner)
    table[own] = table[other]


def stale_state():
    """Plant it at two steps running: the second puts back the state that the first one found."""
    kept = []

    def bug(runner, batch, own, other):
        states, table, block_size = states_of(runner)
        state = states[int(table[own, (int(batch.positions[own]) - 1) // block_size])]
        state.copy_(kept[0]) if kept else kept.append(state.clone())

    return bug


@contextmanager
def planted(runner, bug, at_steps=(1,)):
    """It strikes at these decode steps, of those that the victim shares with another request."""
    original, steps = runner.prepare_attn, []

    def prepare_attn(batch):
        result = original(batch)
        victims = [place for place, name in enumerate(batch.req_ids) if name.startswith("victim")]
        if victims and batch.num_reqs > 1 and not batch.has_prefill:
            steps.append(batch)
            if len(steps) in at_steps:
                bug(runner, batch, victims[0], int(victims[0] == 0))
        return result

    with mock.patch.object(runner, "prepare_attn", prepare_attn):
        yield
    assert len(steps) >= max(at_steps), "the bug never struck"
