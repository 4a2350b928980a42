"""A recurrent layer group: which tokens leave a state, which state is loaded, and the faults in both."""

from __future__ import annotations

from ._faults import FaultInjector
from ._memory import Memory
from ._model import Values
from ._plan import Entry, Plan, Shape
from ._sample import Stream


def place_chunk(entry: Entry, stream: Stream, injector: FaultInjector) -> None:
    """The last token overwrites its page's state, and each that fills a page leaves a checkpoint there."""
    entry.slots = [-1] * len(entry.tokens)
    for home, index in _last_of_each_page(entry, stream, len(entry.tokens)).items():
        is_checkpoint = 0 < index < len(entry.tokens) - 1 and stream.page_size > 1
        is_early = is_checkpoint and injector.fires("early-checkpoint", [home])
        entry.slots[index - 1 if is_early else index] = home


def roll_back(
    entry: Entry, stream: Stream, shape: Shape, plan: Plan, injector: FaultInjector, reached: set[str]
) -> None:
    """Each draft leaves a state in its own slot. After the forward, the accepted ones are copied to their pages'."""
    for home, index in _last_of_each_page(entry, stream, len(shape.accepted)).items():
        source = entry.slots[shape.accepted[index]]
        if index == len(shape.accepted) - 1 and source != entry.slots[-1]:
            reached.add("state-rollback")
            source = entry.slots[-1] if injector.fires("rejected-state-kept", [home]) else source
        if source != home:
            plan.moves.append((source, home))


def _last_of_each_page(entry: Entry, stream: Stream, count: int) -> dict[int, int]:
    """For each page that the next `count` positions touch: its state's slot, and the index of the last of them."""
    return {stream.home(entry.prefix_len + index): index for index in range(count)}


def choose_load(entry: Entry, stream: Stream, row: int, injector: FaultInjector) -> None:
    """A new request starts from nothing in an odd row, and from a zeroed slot in an even one: engines do both."""
    if entry.prefix_len:
        home = stream.home(entry.prefix_len - 1)
        entry.loads = -1 if injector.fires("state-not-loaded", [home]) else home
    elif entry.tokens and (row % 2 == 0 or injector.armed == "stale-state"):
        entry.loads = stream.home(0)


def zero_new_states(plan: Plan, memory: Memory, injector: FaultInjector, reached: set[str]) -> None:
    for entry, _, _ in plan.requests:
        if entry.loads >= 0 and not entry.prefix_len and (old := memory.read([entry.loads])).any():
            reached.add("state-zeroed")
            if not injector.fires("stale-state", [entry.loads]):
                old.fill(0)
                memory.write([entry.loads], old)


def skip_a_state(plan: Plan, slots: list[int], values: Values, memory: Memory, injector: FaultInjector) -> None:
    """Among the `values` that the forward is about to store in `slots`, put one old state back.

    The canary must let a state stay if the old one ended in the same token, or if it never knew what the slot held. So
    the victim is a loaded state that takes in another token, or one in a slot that has only ever held zeros. A running
    state goes before a checkpoint, which may never be read.
    """
    if injector.armed != "state-not-written":
        return
    running: list[int] = []
    checkpoints: list[int] = []
    for entry, stream, _ in plan.requests:
        for slot, token in zip(entry.slots, entry.tokens, strict=True):
            if stream.kind != "state" or slot < 0:
                continue
            if slot == entry.loads and entry.prefix_len:
                must_change = token != stream.tokens[entry.prefix_len - 1]
            else:
                must_change = token != 0 and slot not in memory.ever_written and not memory.read([slot]).any()
            if must_change:
                (running if slot == entry.slots[-1] else checkpoints).append(slot)
    if (victim := injector.pick(running or checkpoints)) is not None:
        values[:, slots.index(victim)] = memory.read([victim])[:, 0]
        injector.fire([victim])
