"""What describes one healthy forward. Every combination of fields is one that an engine could produce."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from kvcanary import validation
from kvcanary.batch import checked_addressing

from .._fields import Checked

MAX_REQUESTS = 1 << 17
MAX_LENGTH = 1 << 21
MAX_PAGE_SIZE = 1 << 12
MAX_CELLS = 1 << 25  # requests times the longest of them

Convention = Literal["plain", "sglang", "vllm"]
Length = Annotated[int, Field(ge=0, le=MAX_LENGTH)]
PageSize = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]
Seed = Annotated[int, Field(ge=0, le=2**64 - 1)]


@dataclass(frozen=True)
class RequestCase(Checked):
    """One request of a `BatchCase`.

    Args:
        prefix_len, extend_len: How many of its tokens are cached, and how many are new.
        padding: Whether it only pads the batch.
        shares: It takes the salt of the request before it, and as many whole pages of its prefix from that request as
            it can, even pages written in this step. With equal lengths too, both write the same tokens into the same
            slots.
        salt: What else its KV depends on. It is ignored without a digest.
        digest: Whether the batch gives its prefix's digest.
        parents: A draft tree: each new token's parent, or -1 for the prefix.
    """

    prefix_len: Length = 0
    extend_len: Length = 1
    padding: bool = False
    shares: bool = False
    salt: int | None = None
    digest: bool = True
    parents: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parents is not None:
            validation.bounded("the length of parents", len(self.parents), self.extend_len, self.extend_len)
            for index, parent in enumerate(self.parents):
                validation.bounded(f"parents[{index}]", parent, -1, index - 1)


@dataclass(frozen=True)
class BatchFields(Checked):
    """The fields of a `BatchCase`, which says what they mean."""

    requests: Annotated[tuple[RequestCase, ...], Field(max_length=MAX_REQUESTS)]
    page_size: PageSize = 1
    sliding_window: Annotated[int, Field(ge=1, le=MAX_LENGTH)] | None = None
    ring: bool = False
    trailing_padding: Length = 0
    convention: Convention = "plain"
    int32: bool = False
    positions: bool = True
    expected_tokens: bool = True
    vocab_size: Annotated[int, Field(ge=1, le=2**32 - 1)] = 32000
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_addressing(self.page_size, self.sliding_window, self.ring)
        longest = max((request.prefix_len + request.extend_len for request in self.requests), default=0)
        longest = max(longest, self.sliding_window or 0) + self.page_size
        validation.bounded("the number of requests times the longest", len(self.requests) * longest, 0, MAX_CELLS)

    @property
    def _most_slots(self) -> int:
        """No fewer than the pool that `build` lays out has."""
        return sum(each.prefix_len + each.extend_len + self.page_size for each in self.requests) + 3 * self.page_size
