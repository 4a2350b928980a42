"""Draws a failing case for a terminal: its batch as a small table, with the bad slots marked."""

from collections.abc import Collection, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from rich.table import Table
from rich.text import Text

from kvcanary import Batch
from kvcanary.strategies.campaigns import damaged_batch
from kvcanary.violation_log import quiet

_MAX_ROWS, _MAX_TEXT = 12, 1500


def _brief(value: Any) -> str:
    if is_dataclass(value):
        given = [(field.name, getattr(value, field.name), field.default) for field in fields(value)]
        shown = [f"{name}={_brief(item)}" for name, item, default in given if default is MISSING or item != default]
        return f"{type(value).__name__}({', '.join(shown)})"
    if isinstance(value, tuple):
        items = ", ".join(map(_brief, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)


def brief(case: Any) -> str:
    """The case as Python, with defaults left out."""
    text = _brief(case)
    return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + " ..."


def _slots(slots: Sequence[int], marked: Collection[int]) -> Text:
    """The ends, and the first few marked slots with their neighbours."""
    hits = [index for index, slot in enumerate(slots) if slot in marked][:3]
    kept = {0, 1, 2, len(slots) - 2, len(slots) - 1} | {hit + off for hit in hits for off in (-1, 0, 1)}
    words, last = [], -1
    for index in sorted(kept & set(range(len(slots)))):
        if index > last + 1:
            words.append(Text("..."))
        words.append(Text(f">{slots[index]}<", "bold red") if slots[index] in marked else Text(str(slots[index])))
        last = index
    return Text(" ").join(words)


def _prefix_slots(batch: Batch, row: int, prefix: int) -> list[int]:
    if not 0 <= row < len(batch.req_to_token):
        return []
    entries, size, window = batch.req_to_token[row].tolist(), batch.page_size, batch.sliding_window
    start = max(0, prefix - window + 1) if window else 0
    positions = range(start, min(prefix, start + len(entries) * size))
    columns = [position % window if batch.ring and window else position for position in positions]
    return [entries[column // size] * size + column % size for column in columns if column // size < len(entries)]


def batch_table(case: Any, marked: Collection[int]) -> Table | None:
    """None for a case that has no batch."""
    with quiet():
        batch = damaged_batch(case)
    if batch is None:
        return None
    table = Table("request", "row", "prefix", "new", "slots read", "slots written", caption="bad slots are >marked<")
    lengths = zip(
        *(x.tolist() for x in (batch.req_pool_indices, batch.prefix_lens, batch.extend_seq_lens)), strict=True
    )
    write_slots, first, marked = batch.out_cache_loc.tolist(), 0, set(marked)
    for index, (row, prefix, extend) in enumerate(lengths):
        read, written = _prefix_slots(batch, row, prefix), write_slots[first : first + max(extend, 0)]
        first += max(extend, 0)
        if table.row_count < _MAX_ROWS or (marked & {*read, *written} and table.row_count < 2 * _MAX_ROWS):
            table.add_row(*map(str, (index, row, prefix, extend)), _slots(read, marked), _slots(written, marked))
    return table
