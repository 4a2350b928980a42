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


@contextmanager
def planted(runner, bug, at_step=1):
    """It strikes at this decode step of those that the victim shares with another request."""
    original, steps = runner.prepare_attn, []

    def prepare_attn(batch):
        result = original(batch)
        victims = [place for place, name in enumerate(batch.req_ids) if name.startswith("victim")]
        if victims and batch.num_reqs > 1 and not batch.has_prefill:
            steps.append(batch)
            if len(steps) == at_step:
                bug(runner, batch, victims[0], int(victims[0] == 0))
        return result

    with mock.patch.object(runner, "prepare_attn", prepare_attn):
        yield
    assert len(steps) >= at_step, "the bug never struck"
