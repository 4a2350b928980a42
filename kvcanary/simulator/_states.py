"""A recurrent layer group: which tokens leave a state, which state is loaded, and the faults in both."""

from __future__ import annotations

from ._faults import Switch
from ._memory import Memory
from ._plan import Entry, Plan, Shape
from ._sequence import Stream


def place_chunk(entry: Entry, stream: Stream, switch: Switch) -> None:
    """The last token overwrites its page's state, and each that fills a page leaves a checkpoint there."""
    entry.slots = [-1] * len(entry.tokens)
    for home, index in _last_of_each_page(entry, stream, len(entry.tokens)).items():
        is_checkpoint = 0 < index < len(entry.tokens) - 1 and stream.page_size > 1
        entry.slots[index - (is_checkpoint and switch.fires("early-checkpoint", [home]))] = home


def roll_back(entry: Entry, stream: Stream, shape: Shape, plan: Plan, switch: Switch, seen: set[str]) -> None:
    """Each draft leaves a state in its own slot. After the forward, the accepted ones are copied to their pages'."""
    for home, index in _last_of_each_page(entry, stream, len(shape.accepted)).items():
        source = entry.slots[shape.accepted[index]]
        if index == len(shape.accepted) - 1 and source != entry.slots[-1]:
            seen.add("state-rollback")
            source = entry.slots[-1] if switch.fires("rejected-state-kept", [home]) else source
        plan.moves += [(source, home)] * (source != home)


def _last_of_each_page(entry: Entry, stream: Stream, count: int) -> dict[int, int]:
    """For each page that the next `count` positions touch: its state's slot, and the index of the last of them."""
    return {stream.home(entry.prefix_len + index): index for index in range(count)}


def choose_load(entry: Entry, stream: Stream, row: int, switch: Switch) -> None:
    """A new request starts from nothing in an odd row, and from a zeroed slot in an even one: engines do both."""
    if entry.prefix_len:
        home = stream.home(entry.prefix_len - 1)
        entry.loads = -1 if switch.fires("state-not-loaded", [home]) else home
    elif entry.tokens and (row % 2 == 0 or switch.armed == "stale-state"):
        entry.loads = stream.home(0)


def zero_new_states(plan: Plan, memory: Memory, switch: Switch, seen: set[str]) -> None:
    for entry, _, _ in plan.requests:
        if entry.loads >= 0 and not entry.prefix_len and (old := memory.read([entry.loads])).any():
            seen.add("state-zeroed")
            if not switch.fires("stale-state", [entry.loads]):
                old.fill(0)
                memory.write([entry.loads], old)
