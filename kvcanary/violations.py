"""What the canary finds, and how each finding reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from numbers import Integral
from typing import Any

from .digest import differ_by_a_salt
from .records import ROW_BITS, ROW_MASK, WRITER_MASK

# Stands for None in int64 tensors.
UNKNOWN = -(1 << 63)


class Reason(IntEnum):
    """Why a violation was reported.

    A request, token, entry or state that breaks several rules is reported for the first here. Only a prefix entry's
    links and bytes are judged apart, so it may get `BROKEN_CHAIN` and `KV_CHANGED` besides.
    """

    # A request
    BAD_ROW = 1
    BAD_LENGTH = 2
    # An entry of its prefix
    BAD_SLOT = 3
    RESERVED_SLOT = 4
    UNWRITTEN = 5
    FREED = 6
    MISPLACED = 7
    BROKEN_CHAIN = 8
    WRONG_PREFIX = 9
    KV_CHANGED = 10
    # One of its new tokens
    BAD_WRITE_SLOT = 11
    PADDING_WRITE = 12
    WRITE_SLOT_MISMATCH = 13
    WRITE_TO_FREE = 14
    WRITE_CONFLICT = 15
    BAD_PARENT = 16
    WRONG_POSITION = 17
    WRONG_TOKEN = 18
    NON_FINITE = 19
    KV_NOT_WRITTEN = 20
    # A slot's lifetime
    DOUBLE_FREE = 21
    DOUBLE_ALLOCATION = 22
    LEAK = 23
    BAD_RECORD = 24
    # A request's flat list, or its recurrent state
    BAD_LIST = 25
    STATE_NOT_LOADED = 26
    STALE_STATE = 27
    # Memory that no request owns
    CONSTANT_CHANGED = 28
    # A recurrent state that a forward was to leave
    STATE_NOT_WRITTEN = 29
    # The first request of a batch
    BAD_START = 30
    # What a live engine's host finds. No kernel reports these
    RECOMPUTE_MISMATCH = 64
    STALE_WEIGHTS = 65
    ARRIVAL_CHANGED = 66
    FOREIGN_ARRIVAL = 67
    NOT_ZEROED = 68


# What is wrong with something that a request read. Within a step these are effects, and other reasons causes.
OF_A_READ = {Reason.BAD_SLOT, Reason.RESERVED_SLOT, Reason.UNWRITTEN, Reason.FREED, Reason.MISPLACED}
OF_A_READ |= {Reason.BROKEN_CHAIN, Reason.WRONG_PREFIX, Reason.KV_CHANGED}


# What was expected and found, then the kind of bug that usually causes it. {expected} and {found} are numbers;
# {expected_hash} and {found_hash} are the same in hexadecimal.
_WORDING = {
    Reason.BAD_ROW: (
        "expected a row below {expected}, found {found}",
        "a stale or uninitialised req_pool_indices value",
    ),
    Reason.BAD_LENGTH: (
        "expected {length} from 0 to {expected}, found {found}",
        "a length that outgrew the table or the token tensors, or one left over from another batch",
    ),
    Reason.BAD_SLOT: (
        "expected {index} from 0 to below {expected}, found {found}",
        "an entry that was never filled in, was cleared too early, or belongs to another pool",
    ),
    Reason.RESERVED_SLOT: (
        "expected the request's KV, found a reserved slot",
        "an entry that still holds padding, or a slot released inside the window",
    ),
    Reason.UNWRITTEN: (
        "expected the request's KV, found a slot not written since it was allocated",
        "a prefix length that runs ahead of the writes, a skipped copy, or a slot handed out while still in use",
    ),
    Reason.FREED: (
        "expected the request's KV, found a free slot",
        "a use after free: a missing lock or reference, or a slot released inside the window",
    ),
    Reason.MISPLACED: (
        "expected the KV of position {expected}, found that of position {found}",
        "a slot given to two requests, or table entries that were swapped, shifted or left by an earlier request",
    ),
    Reason.BROKEN_CHAIN: (
        "the slot does not belong with its neighbour: expected chain {expected_hash}, found {found_hash}",
        "a slot given to two requests, a shared page written without copy-on-write, a rejected draft that was kept, "
        "or a request with no digest that read what another wrote in the same step",
    ),
    Reason.WRONG_PREFIX: (
        "the prefix ending here is not the request's own: expected digest {expected_hash}, found {found_hash}",
        "a cache key that collides or leaves out the salt, another request's slot, a wrong token fed earlier, or a "
        "salted request whose first step gave no digest",
    ),
    Reason.KV_CHANGED: (
        "the KV bytes are not those written: expected fingerprint {expected_hash}, found {found_hash}",
        "a stray write, a late or partial transfer, or layers out of order",
    ),
    Reason.BAD_WRITE_SLOT: (
        "expected a write slot below {expected}, found {found}",
        "a stale or uninitialised out_cache_loc value",
    ),
    Reason.PADDING_WRITE: (
        "expected a padding token to write to a negative or reserved slot, found a real slot",
        "a graph's input buffer that still holds an earlier batch's slots",
    ),
    Reason.WRITE_SLOT_MISMATCH: (
        "expected a write to slot {expected}, which the table names, found one to slot {found}",
        "a table and a slot mapping built from different allocations",
    ),
    Reason.WRITE_TO_FREE: (
        "expected a write to an allocated slot, found a free one",
        "a step or transfer that outlived its request, or a missing allocate call",
    ),
    Reason.WRITE_CONFLICT: (
        "different tokens or prefixes were written here at once: expected chain {expected_hash}, found {found_hash}",
        "a slot given to two requests, or a shared page written without copy-on-write",
    ),
    Reason.BAD_PARENT: (
        "expected a parent from -1 to below {expected}, found {found}",
        "a draft tree indexed across the batch instead of within its request",
    ),
    Reason.WRONG_POSITION: (
        "expected the model to be given position {expected}, found {found}",
        "positions that are off at a chunk edge or after a rollback",
    ),
    Reason.WRONG_TOKEN: (
        "expected input token {expected}, found {found}",
        "input_ids that are stale or in another order than the requests",
    ),
    Reason.NON_FINITE: (
        "expected finite KV, found NaN or infinity",
        "an overflow in the model, a bad quantisation scale, or leftover bytes in a dummy slot or the rest of a page",
    ),
    Reason.KV_NOT_WRITTEN: (
        "expected fresh KV, found the poison left when the slot was freed",
        "a layer that skipped its KV write or sent it elsewhere",
    ),
    Reason.DOUBLE_FREE: (
        "expected to free an allocated slot, found a free one",
        "two owners of one slot, or a reference dropped twice",
    ),
    Reason.DOUBLE_ALLOCATION: (
        "expected to allocate a free slot, found one in use",
        "a slot that is on the free list twice or was put there while in use",
    ),
    Reason.LEAK: (
        "expected an empty pool, found a slot still held",
        "a path (cancel, preemption, rejected drafts) that does not free its slots",
    ),
    Reason.BAD_RECORD: (
        "expected a saved record of format version {expected}, found version {found}",
        "a tensor that did not come from save, or came from a newer kvcanary",
    ),
    Reason.BAD_LIST: (
        "expected a list of {expected} pages inside kv_indices, found {found}",
        "a kv_indptr left from another batch, a window that is off by one, or a list that outgrew its buffer",
    ),
    Reason.STATE_NOT_LOADED: (
        "expected the state after the request's prefix to be loaded, found none",
        "a continued request that is flagged as new, or a cache hit with no state to go with it",
    ),
    Reason.STALE_STATE: (
        "expected a request with no prefix to start from nothing, found a state that is not all zeros",
        "a first token that is run as a decode, or a slot that was not cleared for its new owner",
    ),
    Reason.CONSTANT_CHANGED: (
        "expected constants[{found}] to stay as it was, found other bytes",
        "a scale that was reset on waking or reloading, or a stray write",
    ),
    Reason.STATE_NOT_WRITTEN: (
        "expected the forward to leave a new state, found every byte of the slot as it was",
        "a kernel that skipped this state or checkpoint, or stored it elsewhere",
    ),
    Reason.BAD_START: (
        "expected query_start_loc to begin at 0, found {found}",
        "a slice of another batch's offsets, or a buffer that was never filled in",
    ),
    Reason.RECOMPUTE_MISMATCH: (
        "the cache in layer {layer}, which came from {origin}, is {error:.1%} off what the same tokens give with no "
        "cache, where the limit is {limit:.1%}",
        "a kernel that read or wrote the wrong place, a wrong position or scale, a wrong checkpoint, or a bad transfer",
    ),
    Reason.NOT_ZEROED: (
        "expected zeros in the unwritten rest of a new page, found leftover bytes",
        "a pool that also holds another type, whose pages the engine did not clear; a kernel may read those as NaN",
    ),
    Reason.STALE_WEIGHTS: (
        "expected KV from the present weights, found a prefix that was computed before they, or the adapter, changed",
        "an update with no reset of the prefix cache; if that is meant, set allow_stale_weights",
    ),
    Reason.ARRIVAL_CHANGED: (
        "expected the KV that arrived here to be what its writer computed, found other bytes",
        "a store or load that failed, was cut short or came late, a page saved too early, or a damaged file",
    ),
    Reason.FOREIGN_ARRIVAL: (
        "expected the KV that arrived here to be the request's own, found that of other tokens, or of another tenant "
        "or adapter",
        "a store's key that collides or leaves out the salt, or a hand-over that went to another request; if other "
        "engines write to the store, share their receipts or set unknown_writers",
    ),
}
# A WRONG_PREFIX whose two digests prove this.
_WRITTEN_WITH_NO_SALT = (
    "the prefix ending here has the request's own tokens, but was written with no salt: expected digest "
    "{expected_hash}, found {found_hash}",
    "a cache key that leaves out the salt; or a salted request whose first step gave a digest of 0, and not "
    "prefix_digest([], salt)",
)


@dataclass(frozen=True, slots=True)
class Violation:
    """One finding. Any field that is unknown, or does not apply, is None.

    Attributes:
        reason: What is wrong.
        step: The step that found it, from 0. For a call on slots, the step that came next.
        row: The request's row in the table.
        position: The token's position in the request.
        slot: The slot that was read or written.
        expected, found: What should have been there, and what was. `str()` says what they are for each reason.
        writer_step, writer_row: The step and the row that last wrote the slot.
        count: How many like it the request had in this step. The other fields are about the first.
        request_id: The engine's own name for the request.
        layer: For `RECOMPUTE_MISMATCH`, the first layer that differs from the recomputed one.
        origin: Where that KV came from: "prefill", "decode", "prefix hit" or "load".
        error, limit: How far off it is, and how far rounding could explain, as shares of a typical token's size.
    """

    reason: Reason
    step: int
    row: int | None = None
    position: int | None = None
    slot: int | None = None
    expected: int | None = None
    found: int | None = None
    writer_step: int | None = None
    writer_row: int | None = None
    count: int = 1
    request_id: Hashable = None
    layer: int | None = None
    origin: str | None = None
    error: float | None = None
    limit: float | None = None

    def __str__(self) -> str:
        finding, cause = self._wording()
        more = f" ({self.count - 1} more like it)" if self.count > 1 else ""
        finding = self._filled_in(finding)
        return f"{self.reason.name} {self._place()}: {finding}{more}.{self._last_writer()} Likely cause: {cause}."

    def _wording(self) -> tuple[str, str]:
        return _WRITTEN_WITH_NO_SALT if self._lacks_its_salt() else _WORDING[self.reason]

    def _filled_in(self, finding: str) -> str:
        return finding.format(
            expected=self.expected,
            found=self.found,
            expected_hash=_hex(self.expected),
            found_hash=_hex(self.found),
            length="a prefix length" if self.position is None else "an extend length",
            index="a slot" if self.row is None else "a table entry",
            layer=self.layer,
            origin=f"this request's {self.origin}" if self.origin in ("prefill", "decode") else f"a {self.origin}",
            error=self.error or 0,
            limit=self.limit or 0,
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields and the sentence, ready for `json.dumps`."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {"reason": self.reason.name, "request_id": plain_id(self.request_id), "message": str(self)}

    def _lacks_its_salt(self) -> bool:
        if self.reason is not Reason.WRONG_PREFIX or self.expected is None or self.found is None:
            return False
        return differ_by_a_salt(self.expected, self.found)

    def _place(self) -> str:
        padding = self.reason is Reason.PADDING_WRITE
        in_step = self.row is not None or padding or self.reason is Reason.BAD_WRITE_SLOT
        where = {
            "in step" if in_step else "before step": self.step,
            "request": None if self.request_id is None else repr(self.request_id),
            "padding row" if padding else "request row" if self.request_id is None else "row": self.row,
            "position": self.position,
            "slot": self.slot,
        }
        return ", ".join(f"{name} {value}" for name, value in where.items() if value is not None)

    def _last_writer(self) -> str:
        if self.writer_step is None:
            return " Nothing has written the slot." if self.reason in (Reason.UNWRITTEN, Reason.FREED) else ""
        who = "" if self.writer_row is None else f" by row {self.writer_row}"
        verb = "was to be written" if self.reason is Reason.STATE_NOT_WRITTEN else "was last written"
        return f" The slot {verb}{who} in step {self.writer_step}."


def in_brief(violation: Violation) -> tuple[str, str]:
    """What was found and its likely cause, with no token id and no hash, against which a guess could be tried."""
    finding, cause = violation._wording()
    if violation.reason is Reason.WRONG_TOKEN:
        return "the model was fed another token than the request's", cause
    return violation._filled_in(finding.partition(": expected")[0]), cause


def plain_id(request_id: Hashable) -> str | int | None:
    """As JSON can hold it."""
    if isinstance(request_id, Integral):
        return int(request_id)
    return None if request_id is None else str(request_id)


def _hex(value: int | None) -> str:
    return "unknown" if value is None else f"{value % (1 << 64):#018x}"


def decode(words: Sequence[int]) -> Violation:
    """Build a violation from (reason, step, row, position, slot, expected, found, writer, count)."""
    reason, step, *known, writer, count = words
    row, position, slot, expected, found = (None if word == UNKNOWN else word for word in known)
    row_field = writer & ROW_MASK
    writer_step = (writer & WRITER_MASK) >> ROW_BITS if row_field else None
    writer_row = row_field - 1 if 0 < row_field < ROW_MASK else None
    return Violation(Reason(reason), step, row, position, slot, expected, found, writer_step, writer_row, count)


_SHOWN = 10


def summarise(violations: Sequence[Violation]) -> str:
    lines = [f"kv-canary: {len(violations)} violation{'' if len(violations) == 1 else 's'}"]
    lines += [f"  {violation}" for violation in violations[:_SHOWN]]
    if len(violations) > _SHOWN:
        lines.append(f"  ... and {len(violations) - _SHOWN} more")
    return "\n".join(lines)


class CanaryViolation(AssertionError):
    """The cache is corrupt, or the canary was asked to vouch for it without having checked anything.

    Args:
        message: The text of the exception.
        violations: What was found, kept as a tuple under this name. It is empty if nothing was checked.
    """

    def __init__(self, message: str, violations: Sequence[Violation] = ()) -> None:
        super().__init__(message)
        self.violations = tuple(violations)
