"""What the fingerprints of one run say of it, beside the receipts for its tokens.

Bytes that no receipt has are not always wrong: a writer that left no receipt may have rounded differently, and a store
may compress. But both of those change nearly every layer, and only a little. Damage is confined, or it is large.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto

import numpy as np
import torch

from .fingerprints import GroupReader
from .formats import NotePart, Receipt, RunSource, Writer

# A change is confined if it touches no more than this share of the half layers, or of the positions.
_CONFINED_SHARE = 0.25
# It is large if that share of the changed positions are this far off. Zeros are off by 1, other KV by more than that,
# and 4-bit quantisation by about 0.1.
_FAR = 0.7
_LEAST_FAR_POSITIONS = 3  # a position's sample is a few numbers, and a routed expert may flip for one token


class RunFinding(Enum):
    EXACT = auto()
    # Bad
    CHANGED = auto()
    FOREIGN = auto()
    STALE = auto()
    # Unverified
    NO_RECEIPT = auto()
    ROUNDED = auto()
    TWIN = auto()  # it has the bytes of another request's KV, as an unknown writer's might
    PARTIAL = auto()  # only a part of the run arrived
    UNREAD = auto()
    UNANSWERED = auto()
    NO_ADAPTER = auto()


def judge_by_receipts(
    reader: GroupReader,
    found: np.ndarray,
    length: int,
    receipts: Sequence[Receipt],
    is_stale: Callable[[Writer], bool],
    may_mix_writers: bool,
) -> RunFinding:
    """`found` has a fingerprint for each of this rank's heads. `length` is how many positions the run has."""
    is_exact, is_old, is_known = np.zeros((3, len(found)), dtype=bool)
    present = []
    for receipt in receipts:
        ours, theirs = _shared_heads(reader, receipt.writer, len(receipt.heads))
        matches = found["whole"][ours] == receipt.heads["whole"][theirs]
        if is_stale(receipt.writer):
            is_old[ours] |= matches
        elif len(matches):
            is_exact[ours] |= matches
            is_known[ours] = True
            present.append((ours, receipt.heads[theirs]))
    if is_exact.all():
        return RunFinding.EXACT
    if (is_exact | is_old).all():
        return RunFinding.STALE
    if not (is_known & ~is_exact).any():
        # It needs no receipt to tell that no model wrote nothing but zeros, in every layer.
        return RunFinding.NO_RECEIPT if is_exact.any() or found["whole"].any() else RunFinding.CHANGED
    pairs = [(found[ours], written) for ours, written in present if not is_exact[ours].all()]
    is_confined = any(
        (_in_few_cells(*pair) and not _is_late_rounding(*pair, reader, length))
        or (not may_mix_writers and _in_few_positions(*pair, length))
        for pair in pairs
    )
    is_damaged = is_confined or all(_is_large(*pair, reader) for pair in pairs)
    return RunFinding.CHANGED if is_damaged else RunFinding.ROUNDED


def _shared_heads(reader: GroupReader, writer: Writer, count: int) -> tuple[slice, slice]:
    """The heads that both hold: among the reader's own, and among the writer's."""
    ours, theirs = reader.group.first_head, writer.first_head
    first = max(ours, theirs)
    end = max(first, min(ours + reader.heads, theirs + count))
    return slice(first - ours, end - ours), slice(first - theirs, end - theirs)


def _in_few_cells(found: np.ndarray, written: np.ndarray) -> bool:
    return bool((found["cells"] != written["cells"]).mean() <= _CONFINED_SHARE)


def _is_late_rounding(found: np.ndarray, written: np.ndarray, reader: GroupReader, length: int) -> bool:
    """Other rounding may begin in a late layer. It then reaches most of the last one, and the last position.

    So does a last layer that was never loaded. Only a sample from the changed layers can tell the two apart.
    """
    cells, positions = found["cells"] != written["cells"], (found["tokens"] != written["tokens"]).any(0)
    if cells[:, reader.cell_layers == reader.cell_layers.max()].mean() <= 0.5 or not positions[length - 1]:
        return False
    first_layer = reader.cell_layers[cells.any(0)].min()
    are_far = [
        _is_far(found["samples"][:, at], written["samples"][:, at], reader.sampled_types[at])
        for at in np.flatnonzero(positions)
        if reader.sampled_layers[at] >= first_layer and reader.sampled_types[at].is_floating_point
    ]
    return bool(are_far) and not any(are_far)


def _in_few_positions(found: np.ndarray, written: np.ndarray, length: int) -> bool:
    # Other rounding may begin at any position, but it then reaches all the later ones.
    changed = (found["tokens"] != written["tokens"]).any(0)[:length]
    return bool(changed.mean() <= _CONFINED_SHARE and not changed[-1])


def _is_large(found: np.ndarray, written: np.ndarray, reader: GroupReader) -> bool:
    if (written["tokens"].any(0) & ~found["tokens"].any(0)).any():  # a position holds nothing but zeros
        return True
    changed = np.flatnonzero((found["tokens"] != written["tokens"]).any(0))
    far = sum(_is_far(found["samples"][:, at], written["samples"][:, at], reader.sampled_types[at]) for at in changed)
    return far >= max(_LEAST_FAR_POSITIONS, _CONFINED_SHARE * len(changed))


def _is_far(found: np.ndarray, written: np.ndarray, dtype: torch.dtype) -> bool:
    if not dtype.is_floating_point:
        return False
    now, then = (torch.from_numpy(words.copy()).view(dtype).double().numpy() for words in (found, written))
    with np.errstate(all="ignore"):  # NaN is far from any number
        distance, *sizes = np.linalg.norm([now - then, now, then], axis=1)
        is_near = distance / max(*sizes, 1e-30) <= _FAR
    return not is_near and bool(np.isfinite(then).all())


def judge_by_sources(own: RunSource, sources: Sequence[RunSource], may_be_alike: bool) -> RunFinding | None:
    """`sources` are the runs that had these very bytes. `may_be_alike` is whether other tokens could give them too."""
    if not sources or own in sources:
        return None
    is_twin = may_be_alike or any(source.chain == own.chain for source in sources)
    return RunFinding.TWIN if is_twin else RunFinding.FOREIGN


def judge_by_note(
    reader: GroupReader,
    expected: NotePart,
    parts: Sequence[NotePart],
    is_stale: Callable[[Writer], bool],
) -> Iterator[RunFinding]:
    """One finding for each run. `expected` is the note that this worker would send for what has arrived."""
    found = expected.runs["whole"]  # [runs, heads]
    is_known, is_right = np.zeros((2, *found.shape), dtype=bool)
    is_foreign, is_old = np.zeros((2, len(found)), dtype=bool)
    for part in parts:
        ours, theirs = _shared_heads(reader, part.writer, part.runs["whole"].shape[1])
        _, here, there = np.intersect1d(expected.runs["end"], part.runs["end"], return_indices=True)
        is_known[here, ours] = True
        # Several ranks may hold the same head, and its bytes come from any one of them.
        is_right[here, ours] |= found[here, ours] == part.runs["whole"][there, theirs]
        is_foreign |= part.owner != expected.owner
        if not (part.has_media or expected.has_media):
            is_foreign[here] |= expected.runs["chain"][here] != part.runs["chain"][there]
        is_old |= is_stale(part.writer)
    is_wrong = (is_known & ~is_right).any(1)
    for foreign, old, wrong, known in np.stack([is_foreign, is_old, is_wrong, is_known.all(1)], 1).tolist():
        if foreign:
            yield RunFinding.FOREIGN
        elif old or wrong:
            yield RunFinding.STALE if old else RunFinding.CHANGED
        else:
            yield RunFinding.EXACT if known else RunFinding.NO_RECEIPT
