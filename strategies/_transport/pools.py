"""Transport pools: their configs, valid and invalid, and what a producer and its consumers may do to one."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Annotated, get_args

import torch
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from pydantic import Field

from kvcanary import validation
from kvcanary.transport import ALIGNMENT, MAX_CONSUMERS, MAX_POOL_BYTES, CudaVmmMemoryPool, HostMemoryPool

from .._bounds import check_bounds, sizes
from .._fields import Checked
from .._saved.registry import saved_as
from .model import GRANULE, SHARES, Act, Action, PoolConfig, PoolModel, Publish


@saved_as("pool errors")
@dataclass(frozen=True)
class InvalidPoolConfig:
    """A config that breaks one rule, and the exact message of the ValueError that both kinds of pool must raise."""

    config: PoolConfig
    message: str


@saved_as("transport pools")
@dataclass(frozen=True)
class PoolCase(Checked):
    """A pool, and what happens to it."""

    config: PoolConfig
    operations: Annotated[tuple[Publish | Act, ...], Field(max_length=1000)]

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.bounded("config.memory_size", self.config.memory_size, GRANULE, 64 << 20)
        validation.bounded("config.consumer_count", self.config.consumer_count, 1, 64)
        if not self.config.recycle_interval > 0:
            raise validation.error(f"config.recycle_interval must be positive, got {self.config.recycle_interval}")


def pool_configs(
    *,
    min_memory_size: int = GRANULE,
    max_memory_size: int = 3 * GRANULE,
    min_consumers: int = 1,
    max_consumers: int = 4,
) -> st.SearchStrategy[PoolConfig]:
    """Configs that both kinds of pool accept. `config.build(device)` makes the pool.

    Args:
        min_memory_size, max_memory_size: Bounds on the pool's bytes.
        min_consumers, max_consumers: Bounds on the number of consumers.
    """
    check_bounds("memory_size", min_memory_size, max_memory_size, GRANULE, MAX_POOL_BYTES)
    check_bounds("consumers", min_consumers, max_consumers, 1, MAX_CONSUMERS)
    return st.builds(
        PoolConfig,
        memory_size=sizes(min_memory_size, max_memory_size, [GRANULE]),
        recycle_interval=st.sampled_from([3600.0, 0.0005]) | st.floats(0.0005, 3600.0),
        consumer_count=st.integers(min_consumers, max_consumers),
    )


@st.composite
def invalid_pool_configs(draw: st.DrawFn) -> InvalidPoolConfig:
    """A valid config with one of its three numbers made zero or negative."""
    config = draw(pool_configs())
    name = draw(st.sampled_from(["memory_size", "consumer_count", "recycle_interval"]))
    values = st.floats(max_value=0.0, allow_infinity=False) if name == "recycle_interval" else st.integers(max_value=0)
    changes: dict = {name: draw(st.just(0) | values)}
    return InvalidPoolConfig(replace(config, **changes), f"{name} must be positive")


_PUBLISHES = st.builds(
    Publish,
    shares=st.sampled_from([SHARES // 4, SHARES // 2, SHARES]) | st.integers(0, 3) | st.integers(0, SHARES),
    extra_bytes=st.sampled_from([0, 1, -1, ALIGNMENT, -ALIGNMENT]) | st.integers(-4096, 4096),
    tensors=st.just(1) | st.integers(1, 4),
)
_ACTS = st.builds(
    Act, st.just("read") | st.sampled_from(get_args(Action)), back=st.integers(0, 5), rank=st.integers(0, 3)
)


def pool_cases() -> st.SearchStrategy[PoolCase]:
    """Pools that fill, fragment and empty while consumers read, lag, restart and try stale handles."""
    rounds = st.lists(st.tuples(_PUBLISHES, st.lists(_ACTS, max_size=4)), min_size=1, max_size=20)
    operations = rounds.map(lambda drawn: tuple(each for publish, acts in drawn for each in (publish, *acts)))
    return st.builds(PoolCase, pool_configs(), operations)


def _run(case: PoolCase, device: torch.device | str) -> set[str]:
    with closing(PoolModel(case.config, device)) as model:
        for operation in case.operations:
            model.apply(operation)
        model.finish()
    return model.situations


def check_pool(case: PoolCase, device: torch.device | str = "cpu") -> None:
    """Live chunks never overlap, none is recycled early, no stale handle is served, and all memory comes back."""
    _run(case, device)


def pool_situations(case: PoolCase) -> set[str]:
    """What the case reaches on a host pool whose recycler sleeps. A case that fails there reaches nothing."""
    try:
        return _run(replace(case, config=replace(case.config, recycle_interval=3600.0)), "cpu")
    except AssertionError:
        return set()


def check_invalid_pool_config(case: InvalidPoolConfig, device: torch.device | str = "cpu") -> None:
    """Both kinds of pool refuse the config in the same words. The guards come first, so neither needs `device`."""
    size, interval, consumers = case.config.memory_size, case.config.recycle_interval, case.config.consumer_count
    for build in (
        lambda: HostMemoryPool(size, interval, consumers),
        lambda: CudaVmmMemoryPool(size, interval, 0, consumers),
    ):
        try:
            build().close()
            message = None
        except ValueError as error:
            message = str(error)
        assert message == case.message, f"expected ValueError({case.message!r}), got {message!r}"


def pool_machine(device: torch.device | str = "cpu") -> type[RuleBasedStateMachine]:
    """A state machine with `check_pool`'s rules. A failure prints a `PoolCase` that `check_pool` replays."""

    class PoolMachine(RuleBasedStateMachine):
        model: PoolModel | None = None

        @initialize(config=pool_configs())
        def start(self, config: PoolConfig) -> None:
            self.config, self.model, self.healthy = config, PoolModel(config, device), True
            self.operations: list[Publish | Act] = []

        @rule(operation=_PUBLISHES | _ACTS)
        def operate(self, operation: Publish | Act) -> None:
            assert self.model
            self.operations.append(operation)
            self.healthy = False
            self.model.apply(operation)
            self.healthy = True

        def teardown(self) -> None:
            if self.model:
                with closing(self.model):
                    note(f"# For check_pool: PoolCase({self.config}, {tuple(self.operations)})")
                    if self.healthy:
                        self.model.finish()

    return PoolMachine
