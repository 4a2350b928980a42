"""Engine settings that give capacities, and ones that must be refused with an exact message."""

import dataclasses
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from hypothesis import strategies as st

from kvcanary import CanaryLaunchCapacities, validation

from .._bounds import check_bounds, sizes
from .._fields import Checked
from .._saved.registry import saved_as


@saved_as("capacities")
@dataclass(frozen=True)
class CapacityConfig(Checked):
    """The arguments of `CanaryLaunchCapacities.from_args`.

    Args:
        req_to_token_pool_size: How many requests the engine can run at once.
        max_seq_len_per_req: The longest request, prompt and output together.
        pool_slot_count: Slots in the KV pool.
        max_prefill_tokens: New tokens in one prefill.
        chunked_prefill_size: The size of a prefill's chunks. None or a negative number means no chunking.
        cuda_graph_max_bs: The largest batch that a graph is padded to.
        speculative_num_draft_tokens: Tokens of one request in a step that verifies drafts.
    """

    req_to_token_pool_size: int
    max_seq_len_per_req: int
    pool_slot_count: int
    max_prefill_tokens: int = 16384
    chunked_prefill_size: int | None = None
    cuda_graph_max_bs: int = 0
    speculative_num_draft_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.build()

    def build(self) -> CanaryLaunchCapacities:
        """The capacities that follow from these settings."""
        return CanaryLaunchCapacities.from_args(**asdict(self))


def capacity_configs(
    *,
    min_requests: int = 1,
    max_requests: int = 1 << 16,
    min_seq_len: int = 1,
    max_seq_len: int = 1 << 20,
    min_slots: int = 1,
    max_slots: int = (1 << 31) - 1,
) -> st.SearchStrategy[CapacityConfig]:
    """Valid settings of an engine, for `CanaryLaunchCapacities.from_args`.

    Args:
        min_requests, max_requests: Bounds on the pool of requests, and on the graph's batch size.
        min_seq_len, max_seq_len: Bounds on the longest request, and on prefills and their chunks.
        min_slots, max_slots: Bounds on the KV pool.
    """
    check_bounds("requests", min_requests, max_requests, 1, 1 << 62)
    check_bounds("seq_len", min_seq_len, max_seq_len, 1, 1 << 62)
    check_bounds("slots", min_slots, max_slots, 1, 1 << 62)
    requests, lengths = sizes(min_requests, max_requests), sizes(min_seq_len, max_seq_len)
    return st.builds(
        CapacityConfig,
        req_to_token_pool_size=requests,
        max_seq_len_per_req=lengths,
        pool_slot_count=sizes(min_slots, max_slots),
        max_prefill_tokens=lengths,
        chunked_prefill_size=st.sampled_from([None, -1, 0]) | lengths,
        cuda_graph_max_bs=st.just(0) | requests,
        speculative_num_draft_tokens=st.none() | st.integers(0, 64),
    )


def capacity_situations(config: CapacityConfig) -> set[str]:
    chunked = config.chunked_prefill_size is not None and config.chunked_prefill_size >= 0
    reached = {
        "chunked" if chunked else "unchunked": True,
        "graph above pool": config.cuda_graph_max_bs > config.req_to_token_pool_size,
        "draft tokens": (config.speculative_num_draft_tokens or 0) > 1,
    }
    return {edge for edge, hit in reached.items() if hit}


_NON_NEGATIVE = ("cuda_graph_max_bs", "speculative_num_draft_tokens")
_ANY_SIGN = "chunked_prefill_size"
_SETTINGS = tuple(field.name for field in dataclasses.fields(CapacityConfig))
_CAPACITIES = tuple(field.name for field in dataclasses.fields(CanaryLaunchCapacities))
_WRONG_TYPES: dict[str, Any] = {"True": True, "1.5": 1.5, "nan": float("nan"), "'8'": "8", "[8]": [8]}


def _highest_invalid(name: str) -> int:
    return -1 if name in _NON_NEGATIVE else 0


@saved_as("capacity errors")
@dataclass(frozen=True)
class InvalidCapacityConfig(Checked):
    """Valid settings with one thing wrong.

    Args:
        valid: The settings.
        name: The argument of `from_args`, or the capacity, that is replaced.
        value: What replaces it. Text such as "1.5" stands for a value of a wrong type.
    """

    valid: CapacityConfig
    name: str
    value: int | Literal["True", "1.5", "nan", "'8'", "[8]"]

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.choice("name", self.name, _SETTINGS + _CAPACITIES)
        if isinstance(self.value, int) and (self.name == _ANY_SIGN or self.value > _highest_invalid(self.name)):
            raise validation.error(f"value must be invalid for {self.name}, got {self.value}")

    @property
    def message(self) -> str:
        """The text of the ValueError that `build` must raise."""
        rule = "non-negative" if self.name in _NON_NEGATIVE else "positive"
        return (
            f"kv-canary: {self.name} must be {'an integer' if isinstance(self.value, str) else rule}, got {self.value}"
        )

    def build(self) -> CanaryLaunchCapacities:
        """Try to make the capacities, which must raise a ValueError with the text `message`."""
        change = {self.name: _WRONG_TYPES[self.value] if isinstance(self.value, str) else self.value}
        if self.name in _CAPACITIES:
            return replace(self.valid.build(), **change)
        return CanaryLaunchCapacities.from_args(**asdict(self.valid) | change)


def invalid_capacity_configs(
    *, valid: st.SearchStrategy[CapacityConfig] | None = None
) -> st.SearchStrategy[InvalidCapacityConfig]:
    """Each breaks one rule of a config from `valid`."""

    def breaking(name: str) -> st.SearchStrategy[InvalidCapacityConfig]:
        values: st.SearchStrategy[Any] = st.sampled_from(list(_WRONG_TYPES))
        if name != _ANY_SIGN:
            highest = _highest_invalid(name)
            values = st.just(highest) | st.integers(max_value=highest) | values
        return st.builds(InvalidCapacityConfig, capacity_configs() if valid is None else valid, st.just(name), values)

    return st.sampled_from(_SETTINGS + _CAPACITIES).flatmap(breaking)
