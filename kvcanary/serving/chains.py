"""Each request's digest on the host, worked out from its own tokens."""

import weakref

from ..digest import PrefixTracker, Salt


class Trackers:
    """A `PrefixTracker` for each of an engine's requests, which need not be hashable, for as long as it lives."""

    def __init__(self) -> None:
        self._trackers: dict[int, PrefixTracker] = {}

    def of(self, request: object, prefix_len: int, salt: Salt) -> PrefixTracker:
        """Its tracker, which holds at most `prefix_len` tokens. The caller adds the rest."""
        if (tracker := self._trackers.get(id(request))) is None:
            tracker = self._trackers[id(request)] = PrefixTracker(salt)
            weakref.finalize(request, self._trackers.pop, id(request), None)
        elif len(tracker) > prefix_len:  # the engine rolled it back
            tracker.truncate(0)
        return tracker
