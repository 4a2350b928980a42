"""Constants as kernels see them, and the layout of the buffers that kernels pass to each other."""

from typing import TYPE_CHECKING

from triton.language import constexpr

from .. import plans, records, splitmix, violations
from ..backend import Counters, Mark
from ..digest import anchor
from ..records import State
from ..violations import Reason


def _numbered(count: int) -> list[constexpr]:
    return [constexpr(number) for number in range(count)]


UNKNOWN = constexpr(violations.UNKNOWN)
NEVER = constexpr((1 << 63) - 1)  # loses every atomic_min
NOWHERE = constexpr((1 << 31) - 1)  # the same among positions and tokens
PADDING_REQUEST = constexpr(plans.PADDING_REQUEST)
BAD_REQUEST = constexpr(plans.BAD_REQUEST)

STATE_SHIFT = constexpr(records.STATE_SHIFT)
CONTENT_MASK = constexpr(records.CONTENT_MASK)
TOKEN_MASK = constexpr(records.TOKEN_MASK)
ROW_BITS = constexpr(records.ROW_BITS)
ROW_MASK = constexpr(records.ROW_MASK)
STEP_MASK = constexpr(records.STEP_MASK)
VERSION_SHIFT = constexpr(records.VERSION_SHIFT)
WRITER_MASK = constexpr(records.WRITER_MASK)
SAMPLED = constexpr(records.SAMPLED)
MAX_POSITIONS = constexpr(records.MAX_POSITIONS)
PIECE_BYTES = constexpr(4 * records.PIECE_WORDS)
RECORD_WORDS = constexpr(records.RECORD_WORDS)
FORMAT_VERSION = constexpr(records.FORMAT_VERSION)
WRITER_GROUPS = constexpr(records.WRITER_GROUPS)
GOLDEN = constexpr(splitmix.GOLDEN)
MIX_FIRST = constexpr(splitmix.FIRST_FACTOR)
MIX_SECOND = constexpr(splitmix.SECOND_FACTOR)
FINGERPRINT_BASE = constexpr(records.FINGERPRINT_BASE)
POISON_WORD = constexpr(records.POISON_WORD)
POISON_PAIR = constexpr(records.POISON_WORD << 32 | records.POISON_WORD)
UNSALTED_ANCHOR = constexpr(anchor(None))

STATE_UNWRITTEN = constexpr(State.UNWRITTEN.value)
STATE_LIVE = constexpr(State.LIVE.value)
STATE_FREE = constexpr(State.FREE.value)
STATE_RESERVED = constexpr(State.RESERVED.value)
MARK_FREE = constexpr(Mark.FREE.value)
MARK_ABANDON = constexpr(Mark.ABANDON.value)

# Every reason, under its name. A diagnosis gives each a lane.
globals().update({reason.name: constexpr(reason.value) for reason in Reason})
REASON_LANES = constexpr(1 << max(reason for reason in Reason if reason < Reason.RECOMPUTE_MISMATCH).bit_length())

if TYPE_CHECKING:

    def __getattr__(reason_or_counter: str) -> constexpr: ...


# Bits of a launch's `tasks`.
WRITE = constexpr(1)
VERIFY = constexpr(2)
ADVANCE = constexpr(4)
FINGERPRINT = constexpr(8)  # of the new tokens
FLUSH = constexpr(16)  # what was found in memory that no request owns
AWAIT_PLAN = constexpr(32)  # the launch just before may be the plan

# Bits of `audit_slots_kernel`'s `kinds`: the slots that it takes.
WHOLE_SLOTS = constexpr(1)
SAMPLED_SLOTS = constexpr(2)
RESERVED_SLOTS = constexpr(4)
OUTSIDE_SLOTS = constexpr(8)  # to report

# The place of each counter in PoolArgs.counters, under its name in capitals.
globals().update({name.upper(): constexpr(place) for place, name in enumerate(Counters._fields)})

# A tally: how many findings, the lowest key among them, and that one's 64-bit value as two words of key << 32 | half.
TALLY_COUNT, TALLY_KEY, TALLY_LOW, TALLY_HIGH, TALLY_WORDS = _numbered(5)

# A request's words in WorkArgs.requests. A program sets a bit of CLAIMS to take on the request's diagnosis.
# OLDEST is the first position read, BASE where page 0's entry lies in the table, ORIGIN where a ring's wrapping part
# begins, and CARRIED where the request's carried digests lie, or -1.
SEED, PREFIX, OLDEST, BASE, ORIGIN, DIGEST, CARRIED, CLAIMS, NEXT_SUSPECT, AUDIT_TALLY = _numbered(10)
REQUEST_BLOCK = constexpr(16)  # how many requests' words of one field lie together
REQUEST_WORDS = constexpr(AUDIT_TALLY.value + TALLY_WORDS.value)
CLAIM_PREFIX = constexpr(1)
CLAIM_TOKENS = constexpr(2)

# The rows of WorkArgs.tokens. TOKEN_SLOT is -1 where nothing was stored.
TOKEN_SLOT, TOKEN_HEAD, TOKEN_CHAIN, TOKEN_KV_REASON, TOKEN_WORDS = _numbered(5)

# PoolArgs.tallies has WRITER_GROUPS tallies of each of these kinds.
KIND_RANGE, KIND_STATE, KIND_FORMAT, KIND_BYTES, KIND_NON_FINITE, KIND_POISON, KIND_CONSTANT, KINDS = _numbered(8)

# PoolArgs.mailbox: these words, then one for each bucket of the log, saying how many tickets the host has read.
MAIL_FLAG, MAIL_OVERFLOWS, MAIL_HEARTBEAT, MAIL_READ = _numbered(4)
HEARTBEAT_STEPS = constexpr(64)

# A bucket of the log keeps the first unread violations and the latest: a root cause, and proof that it goes on.
LOG_FIRST = constexpr(8)
LOG_LATEST = constexpr(16)
LOG_FIELDS = constexpr(9)
LOG_WORDS = constexpr(LOG_FIELDS.value + 2)  # then the ticket, from 1, and a checksum

# A row of KVArgs.families: pieces of KV rows that are addressed alike.
(
    FIRST_PIECE,
    END_PIECE,
    PAGE_SIZE,
    PAGE_STRIDE,
    TOKEN_STRIDE,
    INNER_SIZE,  # of a token dimension that is split
    OUTER_JUMP,  # how much further each outer step goes than TOKEN_STRIDE says
    OFFSETS_START,
    UNIT,  # 16, 4 or 1: how many bytes lie together, aligned
    UNITS,
    POISON_WORDS,
    FINITE_FLIP,
    FINITE_MASK,
    FINITE_CARRY,
    FINITE_ANY_SIGN,
    FINITE_TOP,
    MAGNITUDE_BITS,  # of each two words, those that are not the sign of a float
    FAMILY_WORDS,
) = _numbered(18)

# What a walk over KV can find in a slot. The higher wins.
FLAW_POISON, FLAW_NON_FINITE = constexpr(1), constexpr(2)

# A row of ConstantArgs.pieces.
PIECE_ADDRESS, PIECE_OFFSETS, PIECE_SIZE, PIECE_OWNER, PIECE_FIELDS = _numbered(5)
