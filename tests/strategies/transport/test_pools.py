"""The pool against its model, and the model against broken pools."""

import sys

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from hypothesis.stateful import run_state_machine_as_test

from kvcanary.strategies._transport import pools
from kvcanary.strategies._transport.model import GRANULE
from kvcanary.transport._allocator import Allocator
from kvcanary.transport._table import ChunkTable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the transport needs Linux")
SEARCH = settings(max_examples=300, phases=[Phase.generate], derandomize=True, database=None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_state_machine(device):
    run_state_machine_as_test(pools.pool_machine(device), settings=settings(max_examples=15, stateful_step_count=40))


@settings(max_examples=15)
@given(pools.pool_cases())
def test_cases_pass(kvcanary_device, case):
    pools.check_pool(case, kvcanary_device)


def test_cases_reach_every_edge():
    missing = {
        "chunk cancelled",
        "chunk fills a gap",
        "chunk larger than the pool",
        "chunk reclaimed",
        "consumer restarted",
        "empty tensor",
        "pool fragmented",
        "pool full",
        "stale handle",
    }

    def all_reached(case):
        if missing:
            missing.difference_update(pools.pool_situations(case))
        return not missing

    find(pools.pool_cases(), all_reached, settings=SEARCH)
    assert not missing


@given(pools.invalid_pool_configs())
def test_invalid_configs_raise_their_message(case):
    pools.check_invalid_pool_config(case)


def test_a_config_that_is_accepted_is_a_finding():
    with pytest.raises(AssertionError, match="got None"):
        pools.check_invalid_pool_config(pools.InvalidPoolConfig(pools.PoolConfig(GRANULE, 1.0, 1), "no"))


def test_impossible_bounds_and_cases_are_refused():
    with pytest.raises(InvalidArgument, match="min_consumers"):
        pools.pool_configs(min_consumers=5)
    with pytest.raises(ValueError, match=r"config\.memory_size"):
        pools.PoolCase(pools.PoolConfig(1 << 40, 1.0, 1), ())


def free_without_merging(self, offset, nbytes):
    self._add_gap(offset, offset + nbytes)


def allocate_without_taking(self, nbytes):
    return 0


def acknowledge_for_everyone(self, handle, rank, original=ChunkTable.acknowledge):
    for each in range(self._width - 2):
        original(self, handle, each)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (Allocator, "free", free_without_merging, "did not come back merged"),
        (Allocator, "allocate", allocate_without_taking, "counts as free"),
        (ChunkTable, "acknowledge", acknowledge_for_everyone, "recycled"),
        (ChunkTable, "is_acknowledged", lambda *arguments: False, "allowed to use the stale"),
    ],
)
def test_the_model_finds_a_planted_bug(monkeypatch, owner, name, bug, finding):
    def is_found(case):
        try:
            pools.check_pool(case)
        except AssertionError as error:
            return finding in str(error)
        return False

    monkeypatch.setattr(owner, name, bug)
    sleeping = pools.pool_cases().filter(lambda case: case.config.recycle_interval > 60)
    assert find(sleeping, is_found, settings=SEARCH).operations


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 20)), min_size=20, max_size=80))
def test_the_allocator_matches_a_map_of_bytes(operations):
    allocator, used, live = Allocator(64), bytearray(64), []
    for allocate, number in operations:
        if allocate:
            offset = allocator.allocate(number)
            assert (offset is None) == (bytes(number) not in used)
            if offset is not None:
                assert used[offset : offset + number] == bytes(number)
                used[offset : offset + number] = b"x" * number
                live.append((offset, number))
        elif live:
            offset, nbytes = live.pop(number % len(live))
            allocator.free(offset, nbytes)
            used[offset : offset + nbytes] = bytes(nbytes)
        assert (allocator.free_bytes, allocator.largest_gap) == (used.count(0), max(map(len, used.split(b"x"))))
