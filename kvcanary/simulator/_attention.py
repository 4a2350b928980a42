"""The simulator's own judge: read what attention would, through the same table, and compare it with the model."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ._memory import Memory
from ._model import is_right, next_state
from ._plan import Entry, Plan


@dataclass(frozen=True)
class WrongRead:
    """`position` and `slot` are None when the row or the length itself is out of range; `slot` alone, with no state."""

    step: int
    row: int
    position: int | None
    slot: int | None
    write_slot: int | None = None  # where this forward wrote that position, if it did

    def __str__(self) -> str:
        slot = "no slot" if self.slot is None else f"slot {self.slot}"
        where = "outside the table" if self.position is None else f"position {self.position}, {slot}"
        return f"wrong read at step {self.step}, request row {self.row}, {where}"


class _Read(NamedTuple):
    row: int
    position: int
    slot: int
    write_slot: int | None


def new_states(entry: Entry, tokens: list[int], positions: list[int]) -> list[int]:
    """The model's state after each of an entry's new tokens."""
    before = entry.stream.states[entry.true_prefix_len] if entry.stream else 0
    states: list[int] = []
    for token, position, parent in zip(tokens, positions, entry.parents, strict=True):
        states.append(next_state(states[parent] if parent >= 0 else before, token, position))
    return states


def attend(plan: Plan, memory: Memory, step: int, *, rings: bool, judge_inputs: bool) -> list[WrongRead]:
    """Read for the ring groups, which do so before the forward's writes, or for the others, which do so after.

    A read is wrong if its slot was freed or never written, or if any bit differs from the request's true KV. Without
    `judge_inputs`, a wrong input token counts only once a later step reads its KV.
    """
    wrong: list[WrongRead] = []
    reads: list[_Read] = []
    states: list[int] = []
    _, rows, width = plan.tables.shape
    for entry, stream, row in plan.attending:
        if (stream.kind == "ring") != rings:
            continue
        if row >= rows or (not rings and entry.prefix_len > width * stream.page_size):
            wrong.append(WrongRead(step, row, None, None))
            continue
        table = plan.tables[stream.group, row].tolist()
        visible = stream.visible(entry.prefix_len)
        states += [stream.states[position + 1] for position in visible]
        places: list[tuple[int, int, int | None]] = [(position, position, None) for position in visible]
        if not rings:
            states += new_states(entry, entry.true_tokens if judge_inputs else entry.tokens, entry.true_positions)
            places += zip(count(entry.prefix_len), entry.true_positions, entry.slots)
        for index, position, write_slot in places:
            column, offset = stream.locate(index)
            reads.append(_Read(row, position, table[column] * stream.page_size + offset, write_slot))
    if reads:
        live = [read.slot in memory.live for read in reads]
        found = memory.read([read.slot if is_live else 0 for read, is_live in zip(reads, live, strict=True)])
        right = is_right(found, states) & live
        wrong += [WrongRead(step, *read) for read, is_ok in zip(reads, right.tolist(), strict=True) if not is_ok]
    return wrong


def load_states(plan: Plan, memory: Memory, step: int) -> list[WrongRead]:
    """Load for the state groups. A state must be the one after the request's prefix; with no prefix, none or zeros."""
    wrong = []
    for entry, stream, row in plan.requests:
        if stream.kind != "state":
            continue
        slot, length = entry.loads, entry.prefix_len
        if length:
            right = slot in memory.live and bool(is_right(memory.read([slot]), [stream.states[length]])[0])
        else:
            right = slot < 0 or not memory.read([slot]).any()
        if not right:
            wrong.append(WrongRead(step, row, max(0, length - 1), None if slot < 0 else slot))
    return wrong
