"""Damage to layers in which the canary does not know which bytes of a page are whose."""

import numpy as np

from kvcanary import Reason

from ..pool import Edit
from .registry import Blame, Need, damage
from .victim import Victim


def _page_of(victim: Victim, slot: int) -> range:
    size = victim.step.opaque_pool.views[0].page_size
    return range(slot - slot % size, slot - slot % size + size)


def _flip(victim: Victim, slot: int) -> Edit:
    """Of one bit in the aimed opaque layer."""
    views = victim.step.opaque_pool.views
    layer = victim.aim.layer % len(views)
    byte = victim.aimed_byte(end=views[layer].row_bytes)
    return Edit(layer, slot, lambda row: np.bitwise_xor.at(row, byte, np.uint8(1)))


@damage(Need.OPAQUE | Need.ENTRY)
def changed_opaque_page(victim: Victim) -> Blame | None:
    """Any slot of the page may be blamed. It is sure to be seen only if all of the page is read, and none written."""
    victim.step.opaque_edits.append(_flip(victim, victim.slot))
    request, page = victim.request, frozenset(_page_of(victim, victim.slot))
    read, written = request.slots[victim.run.start : victim.run.stop], request.slots[request.prefix_len :]
    if page.issubset(read.tolist()) and page.isdisjoint(written.tolist()):
        return Blame(frozenset([Reason.KV_CHANGED]), page, victim.row)
    return None


@damage(Need.OPAQUE | Need.TOKEN, variants=2)
def rewritten_opaque_page(victim: Victim) -> Blame:
    """Writing a token may change any byte of its page, such as a scale that older tokens share."""
    page = _page_of(victim, victim.write_slot)
    victim.step.opaque_pool.after_forward.append(_flip(victim, victim.choose([page[0], page[-1]])))
    return victim.harmless()
