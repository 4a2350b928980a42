"""Turns single checks off, aloud, when a release lacks a name that they need. The other checks run on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .probing import missing_names
from .versions import ESSENTIAL, MISMATCHES, Release, unsupported


class OptionalChecks:
    """Probes a release once, and is then asked about each check in `release.needs` but the essential one."""

    def __init__(self, release: Release, announce: Callable[[str], None]) -> None:
        """`announce` gets a phrase that completes "does not check:". Raises ValueError if no check can run."""
        self._release, self._announce = release, announce
        missing = missing_names(release.needs)
        if ESSENTIAL in missing:
            lacks = f"{release.name()}, which lacks {', '.join(missing[ESSENTIAL][:3])}"
            raise unsupported(lacks, f"use a tested release ({release.tested}), or a newer kvcanary")
        self._off: set[str] = set()
        for check, names in missing.items():
            self._turn_off(check, f"lacks {', '.join(names[:3])}")

    def is_on(self, check: str) -> bool:
        if check not in self._release.needs:
            raise LookupError(f"{check!r} is not among the checks of {self._release.package}")
        return check not in self._off

    @contextmanager
    def trying(self, check: str) -> Iterator[None]:
        """For set-up or work of a check that `is_on`. If a name turns out to have moved, only that check ends."""
        try:
            yield
        except MISMATCHES as error:
            self._turn_off(check, f"differs from what kvcanary knows: {error!r}")

    def _turn_off(self, check: str, why: str) -> None:
        if check not in self._off:
            self._off.add(check)
            self._announce(f"{check}, since {self._release.name()} {why}")
