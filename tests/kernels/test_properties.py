"""The properties that `kvcanary fuzz` runs. xdist spreads tests and not examples, so the slow ones are sharded."""

import pytest
from hypothesis import given, seed, settings

from kvcanary.strategies._properties import PROPERTIES

SHARDS = [(name, shard) for name, each in PROPERTIES.items() for shard in range(2 if each.weight >= 10 else 1)]


@pytest.mark.parametrize(("name", "shard"), SHARDS)
def test_property(name, shard, kvcanary_device):
    tested = PROPERTIES[name]
    cheap = kvcanary_device.type == "cuda" or tested.weight <= 2

    @settings(max_examples=settings.default.max_examples * (6 if cheap else 1))
    @given(tested.cases())
    def holds(case):
        tested.run(case, kvcanary_device)

    (seed(shard)(holds) if settings.default.derandomize else holds)()
