"""What describes one healthy forward. Every combination of fields is one that an engine could produce."""

from dataclasses import dataclass
from typing import Literal, get_args

from kvcanary import validation
from kvcanary.batch import checked_addressing
from kvcanary.validation import bounded_field

from .._fields import at_most, check_types

Convention = Literal["plain", "sglang", "vllm"]

MAX_REQUESTS = 1 << 17
MAX_LENGTH = 1 << 21
MAX_PAGE_SIZE = 1 << 12
_MAX_CELLS = 1 << 25  # requests times the longest of them


@dataclass(frozen=True)
class RequestCase:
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

    prefix_len: int = 0
    extend_len: int = 1
    padding: bool = False
    shares: bool = False
    salt: int | None = None
    digest: bool = True
    parents: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("prefix_len", self.prefix_len, 0, MAX_LENGTH)
        bounded_field("extend_len", self.extend_len, 0, MAX_LENGTH)
        if self.parents is not None:
            bounded_field("the length of parents", len(self.parents), self.extend_len, self.extend_len)
            for index, parent in enumerate(self.parents):
                bounded_field(f"parents[{index}]", parent, -1, index - 1)


@dataclass(frozen=True)
class BatchFields:
    """The fields of a `BatchCase`, which says what they mean."""

    requests: tuple[RequestCase, ...] = at_most(MAX_REQUESTS)
    page_size: int = 1
    sliding_window: int | None = None
    ring: bool = False
    trailing_padding: int = 0
    convention: Convention = "plain"
    int32: bool = False
    positions: bool = True
    expected_tokens: bool = True
    vocab_size: int = 32000
    seed: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        bounded_field("the number of requests", len(self.requests), 0, MAX_REQUESTS)
        bounded_field("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        bounded_field("trailing_padding", self.trailing_padding, 0, MAX_LENGTH)
        bounded_field("vocab_size", self.vocab_size, 1, 2**32 - 1)
        bounded_field("seed", self.seed, 0, 2**64 - 1)
        validation.choice("convention", self.convention, get_args(Convention))
        checked_addressing(self.page_size, self.sliding_window, self.ring)
        if self.sliding_window is not None:
            bounded_field("sliding_window", self.sliding_window, 1, MAX_LENGTH)
        longest = max((request.prefix_len + request.extend_len for request in self.requests), default=0)
        longest = max(longest, self.sliding_window or 0) + self.page_size
        bounded_field("the number of requests times the longest", len(self.requests) * longest, 0, _MAX_CELLS)

    @property
    def _most_slots(self) -> int:
        """No fewer than the pool that `build` lays out has."""
        return sum(each.prefix_len + each.extend_len + self.page_size for each in self.requests) + 3 * self.page_size
