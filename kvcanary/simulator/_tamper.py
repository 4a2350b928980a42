"""The faults that need no branch inside the engine's logic: they damage a finished plan, or the pool's bytes."""

from __future__ import annotations

import numpy as np

from ._config import Blueprint
from ._faults import FaultInjector
from ._memory import Memory
from ._model import LAYERS, Values
from ._pages import PagePool
from ._plan import Entry, Plan
from ._sample import Stream

_FREEING = ("freed-prefix", "sink-page-freed")


def tamper_with_plan(plan: Plan, config: Blueprint, injector: FaultInjector) -> None:
    if injector.armed:
        requests = plan.attending
        injector.random.shuffle(requests)
        for entry, stream, row in requests:
            _damage_table(plan, entry, stream, row, config, injector)
            _damage_entry(entry, stream, config, injector)
        _misdirect_write(plan, config, injector)


def _damage_table(
    plan: Plan, entry: Entry, stream: Stream, row: int, config: Blueprint, injector: FaultInjector
) -> None:
    """The damage is done to the scheduler's own table, so it lasts."""
    table = plan.tables[stream.group, row]
    columns = stream.columns(stream.window_start(entry.true_prefix_len), entry.true_prefix_len)
    if (column := injector.pick(columns)) is None:
        return
    old = int(table[column])
    distance = injector.random.choice((0, 1, 1000, (1 << 31) - 1 - config.num_pages))
    match injector.armed:
        case "foreign-entry":
            others = {page for _, other, _ in plan.requests if other is not stream for page in other.pages.values()}
            new = injector.pick(sorted(others - {old}))
        case "swapped-entries" if (second := injector.pick([c for c in columns if c != column])) is not None:
            new, table[second] = int(table[second]), old
        case "reserved-entry" if config.reserve_zero:
            new = 0
        case "entry-past-end":
            new = config.num_pages + distance
        case "negative-entry":
            new = -1 - distance
        case _:
            return
    if new is not None:
        table[column] = new
        injector.fire(config.slots_of(old, new))


def _damage_entry(entry: Entry, stream: Stream, config: Blueprint, injector: FaultInjector) -> None:
    if not entry.tokens:
        return
    rows, width = config.table_shape
    index = injector.random.randrange(len(entry.tokens))
    match injector.armed:
        case "row-past-end":
            entry.row = rows + injector.random.choice((0, 1 << 30))
        case "length-past-end" if stream.kind != "ring":
            entry.prefix_len = width * stream.page_size + injector.random.choice((1, 1 << 29))
        case "first-chunk-position" | "chunk-edge-position" as name:
            if (entry.prefix_len == 0) != (name == "first-chunk-position"):
                return
            shift = injector.random.choice((1, -1))
            entry.positions = [position + shift for position in entry.positions]
        case "wrong-token" | "wrong-token-later":
            entry.tokens[index] += 1
        case "write-slot-mismatch" | "last-write-mismatch" as name if stream.kind != "ring":
            if name == "last-write-mismatch" and not entry.last:
                return
            right = entry.slots[index]
            injector.fire([right])
            entry.slots[index] = injector.random.choice([slot for slot in range(config.num_slots) if slot != right])
        case _:
            return
    injector.fire(entry.slots)


def _misdirect_write(plan: Plan, config: Blueprint, injector: FaultInjector) -> None:
    if injector.armed == "padding-write":
        filler = injector.pick([entry for batch in plan.batches for entry in batch if entry.stream is None])
        if filler and (slot := injector.pick(plan.prefix_slots)) is not None:
            filler.slots[-1] = slot
            injector.fire([slot])
    elif injector.armed == "foreign-salt-write":
        # Write slot and table agree, and the page keeps its column, so that only the salt tells the two apart.
        clashes = [
            (entry, stream, row, column, victim.pages[column])
            for entry, stream, row in plan.attending
            for _, victim, _ in plan.requests
            if stream.kind != "ring" and victim.group == stream.group and victim.salt != stream.salt
            for column in stream.columns(entry.prefix_len, entry.prefix_len + len(entry.tokens))
            if column < victim.published and column in victim.pages and column * stream.page_size >= entry.prefix_len
        ]
        if clash := injector.pick(clashes):
            entry, stream, row, column, page = clash
            plan.tables[stream.group, row, column] = page
            detour = dict(zip(config.slots_of(stream.pages[column]), config.slots_of(page), strict=True))
            entry.slots = [detour.get(slot, slot) for slot in entry.slots]
            injector.fire([*detour, *detour.values()])


def _flip_bit(memory: Memory, injector: FaultInjector, slot: int, layer: int) -> None:
    values = memory.read([slot])
    head, element = (injector.random.randrange(size) for size in values.shape[2:])
    values.view(np.uint32)[layer, 0, head, element] ^= np.uint32(1 << injector.random.randrange(32))
    memory.write([slot], values)
    injector.fire([slot])


def _passed_sinks(plan: Plan) -> list[int]:
    """The slots of those sinks that their window has left behind."""
    return [
        slot
        for entry, stream, _ in plan.requests
        for slot in entry.prefix_slots[: min(stream.pinned, stream.window_start(entry.prefix_len))]
    ]


def tamper_with_prefix(plan: Plan, config: Blueprint, pool: PagePool, memory: Memory, injector: FaultInjector) -> None:
    """Just before a forward, damage something that it reads."""
    if injector.armed not in ("first-key-bit", "last-value-bit", "swapped-layers", *_FREEING):
        return
    written = {slot for entry, _, _ in plan.requests for slot in entry.slots}
    read = _passed_sinks(plan) if injector.armed == "sink-page-freed" else plan.prefix_slots
    if (slot := injector.pick([slot for slot in read if slot not in written])) is None:
        return
    if injector.armed in _FREEING:
        page = slot // config.sizing.page_size
        injector.fire(config.slots_of(page))
        pool.discard(page)
    elif injector.fires("swapped-layers", [slot]):
        values = memory.read([slot])
        values[[1, 2, LAYERS + 1, LAYERS + 2]] = values[[2, 1, LAYERS + 2, LAYERS + 1]]
        memory.write([slot], values)
    else:
        _flip_bit(memory, injector, slot, 0 if injector.armed == "first-key-bit" else -1)


def tamper_with_output(
    slots: list[int], values: Values, config: Blueprint, memory: Memory, injector: FaultInjector
) -> None:
    """Spoil the KV that the model is about to store."""
    if injector.armed not in ("nan-written", "infinity-written", "skipped-write"):
        return
    real = [i for i, slot in enumerate(slots) if slot != config.dummy]
    if injector.armed == "skipped-write":  # over older KV, a skipped write is one of wrong but finite values
        blank = memory.is_blank(slots)
        real = [i for i in real if blank[i]]
    if (index := injector.pick(real)) is None:
        return
    if injector.armed == "skipped-write":
        values[:, index] = memory.read([slots[index]])[:, 0]
    else:
        layer, _, head, element = (injector.random.randrange(size) for size in values.shape)
        infinity = injector.random.choice((np.inf, -np.inf))
        values[layer, index, head, element] = np.nan if injector.armed == "nan-written" else infinity
    injector.fire([slots[index]])


def tamper_with_idle_page(config: Blueprint, pool: PagePool, memory: Memory, injector: FaultInjector) -> None:
    if injector.armed != "idle-damage":
        return
    if (slot := injector.pick([slot for slot in config.slots_of(*pool.idle_pages) if slot in memory.live])) is not None:
        _flip_bit(memory, injector, slot, injector.random.randrange(2 * LAYERS))
