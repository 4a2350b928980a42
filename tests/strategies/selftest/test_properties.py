"""The properties that `kvcanary fuzz` runs. xdist spreads tests and not examples, so the slow ones are sharded."""

import pytest
from hypothesis import given, seed, settings

from kvcanary.strategies._forward.swarms import swarms
from kvcanary.strategies._selftest.properties import PROPERTIES

ERRORS = ["capacities", "capacity errors", "batch errors"]
SHARDS = [
    (name, shard) for name, each in PROPERTIES.items() if name not in ERRORS for shard in range(1 + (each.weight >= 10))
]


def check(name, shard, device):
    tested = PROPERTIES[name]
    cheap = device.type == "cuda" or tested.weight == 1

    @settings(max_examples=settings.default.max_examples * (6 if cheap else 1))
    @given(swarms(most_members=12) if name == "wide batches" else tested.cases())
    def holds(case):
        tested.run(case, device)

    (seed(shard)(holds) if settings.default.derandomize else holds)()


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name, kvcanary_device):
    check(name, 0, kvcanary_device)


@pytest.mark.parametrize(("name", "shard"), SHARDS)
def test_property(name, shard, kvcanary_device):
    check(name, shard, kvcanary_device)
