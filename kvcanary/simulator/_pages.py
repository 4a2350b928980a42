"""The page allocator, with reference counts and a prefix cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ._config import Blueprint
from ._faults import FaultInjector
from ._memory import Memory


class PageKey(NamedTuple):
    salt: str | None
    group: int
    column: int
    tokens: int  # a hash of all tokens up to the end of the page


class _Taking(NamedTuple):
    step: int
    group: int


class PagePool:
    """A page goes back to the free list when no request holds it, no queued work pins it and the cache drops it."""

    def __init__(self, config: Blueprint, memory: Memory, injector: FaultInjector, reached: set[str]) -> None:
        self._config, self._memory, self._injector, self._reached = config, memory, injector, reached
        self._free = dict.fromkeys(reversed(range(config.first_real, config.num_pages)))  # last freed, first reused
        self._idle: dict[int, None] = {}  # cached and unused, oldest first
        self._holders: Counter[int] = Counter()
        self._pins: Counter[int] = Counter()
        self._cache: dict[PageKey, int] = {}
        self._keys: dict[int, PageKey] = {}
        self._taken: dict[int, _Taking] = {}  # each page's latest

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle_pages(self) -> list[int]:
        return list(self._idle)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def key_of(self, page: int) -> PageKey | None:
        return self._keys.get(page)

    def take(self, group: int) -> int:
        page = self._wrongly_taken()
        if page is None:
            if not self._free:
                self._reached.add("eviction")
                self.discard(next(iter(self._idle)))
            page, _ = self._free.popitem()
            self._holders[page] = 1
        if page in self._taken and self._taken[page].group != group:
            self._reached.add("groups-take-turns")
        self._taken[page] = _Taking(self._injector.now, group)
        self._memory.allocate(self._config.slots_of(page))
        return page

    def _wrongly_taken(self) -> int | None:
        if self._injector.armed not in ("live-slot-reused", "slot-given-twice", "double-allocation"):
            return None
        same_step = self._injector.armed == "slot-given-twice"
        held = [page for page in +self._holders if (self._taken[page].step == self._injector.now) == same_step]
        if (page := self._injector.pick(held)) is not None:
            self._injector.fire(self._config.slots_of(page))
        return page

    def hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int, *, cancelled: bool = False) -> None:
        self._holders[page] = max(0, self._holders[page] - 1)
        in_flight = cancelled and self._pins[page] and not self._holders[page]
        if in_flight and self._injector.fires("freed-in-flight", self._config.slots_of(page)):
            self.discard(page)
        self._settle(page)

    def pin(self, pages: Iterable[int]) -> None:
        self._pins.update(pages)

    def unpin(self, pages: Iterable[int]) -> None:
        for page in pages:
            if self._pins[page]:
                self._pins[page] -= 1
                self._settle(page)

    def _settle(self, page: int) -> None:
        if self._holders[page] or self._pins[page] or page in self._free:
            return
        if page in self._keys:
            self._idle[page] = None
        else:
            self.discard(page)

    def discard(self, page: int) -> None:
        """Put a page on the free list, whoever uses it."""
        self.forget(page)
        self._idle.pop(page, None)
        self._holders[page] = self._pins[page] = 0
        self._free[page] = None
        slots = self._config.slots_of(page)
        if self._config.lifetimes != "untold" and 0 < len(self._memory.live.intersection(slots)) < len(slots):
            self._reached.add("partial-page-freed")
        self._memory.free(slots)
        if self._injector.fires("double-free", slots):
            self._memory.free(slots)

    def lookup(self, key: PageKey) -> int | None:
        if key not in self._cache and self._injector.armed in ("key-collision", "salt-ignored"):
            ignored = "tokens" if self._injector.armed == "key-collision" else "salt"
            for other, page in self._cache.items():
                if other._replace(**{ignored: getattr(key, ignored)}) == key:
                    self._injector.fire(self._config.slots_of(page))
                    return page
        return self._cache.get(key)

    def publish(self, key: PageKey, page: int) -> int:
        """Offer a full page to the cache. Return the page that the cache has for `key`, which may be an older one."""
        if key not in self._cache and page not in self._keys and page not in self._free:
            self._cache[key], self._keys[page] = page, key
        return self._cache.get(key, page)

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._cache[self._keys.pop(page)]
