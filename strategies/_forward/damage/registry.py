"""The registry of damage, and what a kind can ask for."""

from collections.abc import Callable
from enum import Enum, Flag, auto
from typing import Any, NamedTuple, TypeVar

from kvcanary import Reason


class Need(Flag):
    """What a kind of damage needs."""

    NOTHING = 0

    # Of its victim, which grows until it has these.
    ENTRY = auto()  # a position of its prefix that is read
    LINK = auto()  # two of those in a row
    PAGES = auto()  # such positions in two of the table's columns
    GAP = auto()  # pinned positions, then some that it skips, and then more that it reads
    NO_PREFIX = auto()
    LONG_PREFIX = auto()  # of two tokens or more
    TOKEN = auto()  # a new one
    DIGEST = auto()
    TREE = auto()  # of drafts, which may be a single one
    DRAFTS = auto()  # two or more, of which the last step accepted only some

    # Other requests, which join the batch as the victim's `stranger`.
    STRANGER = auto()  # with the victim's prefix length and another salt. It is only read from
    CULPRIT = auto()  # the same with new tokens, and then a padding request
    FORK = auto()  # it loads the victim's state

    # Of the batch. Where one is lacking, the victim stays healthy.
    TABLE = auto()  # or a list: anything but states
    SLOT_TABLE = auto()  # with an entry for each position
    ROWS = auto()  # `req_pool_indices`
    POSITIONS = auto()
    EXPECTED_TOKENS = auto()
    RANGES = auto()  # `read_from` and `pinned_lens`
    STATES = auto()
    LIST = auto()
    CUMULATIVE = auto()
    CARRIED = auto()
    CARRIED_ROWS = auto()

    # Of the KV. Where one is lacking, the victim stays healthy.
    KV = auto()
    WORDS = auto()  # the aimed layer's rows have four bytes or more
    FLOATS = auto()
    LIKE_LAYERS = auto()  # the last two
    OPAQUE = auto()  # layers with opaque pages

    # Without these the damage is done, but only the reference says what is to be reported.
    NO_RING = auto()  # nor states: there a write slot is not compared with the table
    ROW_TABLE = auto()  # a table whose height and width bound the rows and lengths

    # Without these options of the canary the damage is done, but need not be seen.
    TRACKING = auto()
    FINITE_CHECK = auto()
    POISON = auto()
    STATE_WRITE_CHECK = auto()


# Damage that needs one of these is done after the batch has been put in its form, to the tensors that only it has.
AFTER_THE_FORM = Need.LIST | Need.CUMULATIVE | Need.CARRIED | Need.CARRIED_ROWS
# What a plain table over a plain pool lacks.
SPECIAL_FORMS = AFTER_THE_FORM | Need.RANGES | Need.STATES | Need.OPAQUE
ANY_KV = Need.KV | Need.WORDS | Need.FLOATS | Need.LIKE_LAYERS


class Affects(Enum):
    """Which requests a kind of damage may make wrong. All others must go unreported."""

    VICTIM = auto()  # and its stranger
    LATER_REQUESTS = auto()  # which get other tokens than their own if the victim's number of them changes
    BATCH = auto()


class Blame(NamedTuple):
    """A violation must have one of these reasons and slots, and this row unless it is None.

    With no reasons, the damage only looks like a fault, and the row must not be reported.
    """

    reasons: frozenset[Reason]
    slots: frozenset[int | None]
    row: int | None


# It takes a `Victim`. It returns None where only the reference can say what is to be reported.
Plant = TypeVar("Plant", bound=Callable[[Any], Blame | None])


class DamageKind(NamedTuple):
    plant: Callable[[Any], Blame | None]
    needs: Need
    variants: int
    repeats: bool
    affects: Affects
    public: bool


DAMAGE: dict[str, DamageKind] = {}


def damage(
    needs: Need, *, variants: int = 1, repeats: bool = False, affects: Affects = Affects.VICTIM, public: bool = False
) -> Callable[[Plant], Plant]:
    """Register a kind of damage under its function's name. Saved cases hold that name.

    Args:
        needs: What it needs of its victim, the batch, the KV and the canary.
        variants: The product of the lengths of its calls to `victim.choose`, with int64 tensors.
        repeats: Whether one victim can take it in several places, and still be blamed as it says.
        affects: Which requests it may make wrong.
        public: Whether users can ask for it, through `faults` or a case's `plant`.
    """

    def register(plant: Plant) -> Plant:
        DAMAGE[plant.__name__] = DamageKind(plant, needs, variants, repeats, affects, public)
        return plant

    return register
