"""The small interface between `Canary` and its two backends. Arguments reach a backend already validated."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch

from .batch import Batch, StateBatch
from .capacities import CanaryLaunchCapacities
from .kv_view import KVView
from .opaque import OpaquePages
from .records import WHOLE_ROW_BYTES
from .violations import Violation

# The float types that `check_finite` understands.
FINITE_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.float8_e5m2fnuz,
    torch.float8_e4m3fnuz,
    torch.float8_e8m0fnu,
)
# The float types that have a -0.0, which is nothing although its bits are not zero.
SIGNED_ZERO_DTYPES = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e5m2,
    torch.float8_e4m3fn,
)


def _empty(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int64, device=device)


# The harness swaps this for an allocator that puts guard bands around every buffer.
allocator = ContextVar("allocator", default=_empty)


def allocate_words(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """An uninitialised int64 buffer for kernels to write."""
    return allocator.get()(shape, device)


class Pins:
    """Ties pinned positions to their request, once a gap parts them from the window that its digest vouches for.

    Beside each token that a batch with `pinned_lens` writes lies a pair: a key, and the chain at its request's last
    pinned position. The key is the token's own chain plus the pinned length. The request's next step finds the pair
    at its last prefix slot, and if the key matches its digest, holds its pinned positions to that chain.

    Equal chains mean equal tokens, so a pair is never out of date, and nothing need clear it when a slot changes hands.
    """

    def __init__(self) -> None:
        self.tensor: torch.Tensor | None = None  # [slots, 2] int64. Few canaries need it, so it is made on first use

    def made_like(self, hot: torch.Tensor) -> torch.Tensor:
        if self.tensor is None:
            with torch.inference_mode(False):
                self.tensor = allocate_words(tuple(hot.shape), hot.device)
            # A graph would clear it again on each replay. Leftover bytes match no key, so it can do without.
            if not (hot.is_cuda and torch.cuda.is_current_stream_capturing()):
                self.tensor.zero_()
        return self.tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class CanaryState:
    """A slot space: its records, its KV, and what is checked in it."""

    hot: torch.Tensor  # [slots, 2] int64
    cold: torch.Tensor  # [slots, 2] int64
    kv: tuple[KVView, ...]
    capacities: CanaryLaunchCapacities
    padding_row: int  # -1 if only negative rows are padding
    verify_budget: int  # entries a batch
    audit_budget: int  # entries a batch
    rotate: bool
    track_allocations: bool
    check_finite: bool
    poison: bool
    check_unowned: bool = False  # never without `check_finite` and KV
    reserved: torch.Tensor | None = None  # the slots, if they are to be searched for NaN
    constants: tuple[KVView, ...] = ()  # of one slot each
    audits_constants: bool = False  # in steps, and not only in sweeps
    audit_bytes: int = 0  # a batch
    opaque: OpaquePages | None = None  # if the last views of `kv` are shares of opaque pages
    pins: Pins = field(default_factory=Pins)

    @property
    def samples_states(self) -> bool:
        """Whether a recurrent state in this pool is too large to be fingerprinted whole."""
        return any(view.row_bytes > WHOLE_ROW_BYTES for view in self.kv)

    def watch_period(self, num_tokens: int) -> int:
        """In one of how many steps a decode's or a draft's state is read whole, to see it change. 0 is never."""
        if not self.samples_states:
            return 1
        if not self.audit_bytes:
            return 0
        most_bytes = 2 * max(num_tokens, 1) * sum(view.row_bytes for view in self.kv)
        return -(-most_bytes // self.audit_bytes)


class Job(NamedTuple):
    batch: Batch | StateBatch
    write: bool
    verify: bool
    early: bool = False  # the new tokens' KV is not there yet, so a sweep of their slots must follow
    request_ids: Mapping[int, Hashable] | None = None  # by row. Only an observer reads them


class Mark(IntEnum):
    """Ways to change slots' states."""

    ALLOCATE = 0
    FREE = 1
    ABANDON = 2  # a forward failed, so its live write slots hold nothing of use


class Counters(NamedTuple):
    """The totals of a `Report` that a backend keeps."""

    steps: int = 0
    tokens_written: int = 0
    entries_verified: int = 0
    entries_skipped: int = 0
    entries_audited: int = 0
    entries_unaudited: int = 0
    digests_checked: int = 0
    identity_unchecked: int = 0
    overflow_steps: int = 0
    violations_found: int = 0


class News(NamedTuple):
    """What the host can learn without waiting. On a GPU it lags, and `heartbeat` moves only every few steps."""

    violations: Sequence[Violation]
    overflow_steps: int
    heartbeat: int


class Backend(Protocol):
    @property
    def has_findings(self) -> Callable[[], object]:
        """Says whether `news` may hold a violation."""

    def run(self, jobs: Sequence[Job], advance: bool) -> None:
        """Store every job's new records, then check every job. With `advance`, this ends the step."""

    def mark(self, slots: torch.Tensor, mark: Mark) -> None: ...

    def poison_untouched(self, slots: torch.Tensor) -> None:
        """Poison those of `slots` that no token has used, and whose bytes still match their fingerprints."""

    def retake_shares(self, slots: torch.Tensor) -> None:
        """`slots` were written: bring the fingerprints in their opaque pages up to date with those pages' bytes."""

    def save(self, slots: torch.Tensor) -> torch.Tensor: ...

    def restore(self, slots: torch.Tensor, saved: torch.Tensor, check_bytes: bool) -> None: ...

    def sweep(self, slots: torch.Tensor | None = None, whole_states: bool = False) -> None:
        """Check the bytes of the live ones among `slots`; or of every slot, and the constants.

        With `whole_states`, all of a recurrent state is searched for NaN, and not only its sample.
        """

    def watch_states(self, batch: StateBatch) -> Any:
        """Before a forward, read the states that it must change. The result is for one call of `check_watched`."""

    def check_watched(self, watched: Any) -> None:
        """After that forward, when its records are stored, report those of the states that it left as they were."""

    def remember_constants(self) -> None: ...

    def find_leaks(self) -> None: ...

    def news(self) -> News:
        """Hand over each violation once. Never waits."""

    def counters(self) -> Counters:
        """Wait for the device. Afterwards `news` is up to date."""

    def recent_counters(self) -> Counters:
        """Never waits. On a GPU they are at least as recent as the last call that the device has got past."""

    def reset(self, counters: Counters) -> None:
        """Set the counters and empty the log."""


# The harness sets this to watch all that is told to the canaries that an engine builds.
observer: ContextVar[Callable[[Backend, CanaryState], Backend] | None] = ContextVar("observer", default=None)


class Uncompiled:
    """A backend for a canary that is called inside `torch.compile`, which would otherwise trace the backend too."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return torch.compiler.disable(getattr(vars(self).get("_backend"), name))
