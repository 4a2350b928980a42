"""Saves a campaign's findings as they come, and shows them."""

import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from kvcanary.strategies.campaigns import Failure, dumps, save_finding

from ._drawing import batch_table, brief
from ._process import printable

_EARLIER_SHOWN = 3


def _earlier_cases(failure: Failure) -> list[tuple[Any, str]]:
    return [(trial.case(), trial.property_name) for trial in failure.earlier]


class FindingFiles:
    """Keeps one file for each finding, from the moment it is made. A simpler case replaces the file before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept_from_before = set(folder.glob("*.json"))
        self._paths: dict[Failure, Path | None] = {}  # None where it could not be saved

    def update(self, failures: list[Failure]) -> None:
        if failures == list(self._paths):
            return
        paths = {failure: self._paths.get(failure) or self._save(failure) for failure in failures}
        if all(paths.values()):
            for path in set(self._paths.values()) - set(paths.values()) - self._kept_from_before:
                if path:
                    with suppress(OSError):
                        path.unlink()
        self._paths = paths

    def _save(self, failure: Failure) -> Path | None:
        return save_somewhere(self._folder, failure.trial.case(), failure.trial.property_name, _earlier_cases(failure))

    def show(self, replay_options: list[str]) -> None:
        for failure, path in self._paths.items():
            if path is None or not path.exists():
                path = self._save(failure)
            show(failure)
            if path is None:
                show_unsaved(failure.trial.case(), failure.trial.property_name, _earlier_cases(failure))
            else:
                print(printable(f"To run it again: {shlex.join(['kvcanary', 'replay', str(path), *replay_options])}"))


def save_somewhere(folder: Path, *content: Any) -> Path | None:
    """`content` is what `save_finding` takes. If the folder has gone, or its disk is full, a temporary one is tried."""
    with suppress(OSError):
        return save_finding(folder, *content)
    with suppress(OSError):
        return save_finding(Path(tempfile.mkdtemp(prefix="kvcanary-")), *content)
    return None


def show_unsaved(*content: Any) -> None:
    print(f"kv-canary: this finding could not be saved, so here is its file:\n{dumps(*content)}", file=sys.stderr)


def show(failure: Failure) -> None:
    case, console = failure.trial.case(), Console(markup=False, emoji=False, highlight=False)
    console.print(f"\nFAILED: {failure.trial.property_name}", style="bold red", soft_wrap=True)
    print(brief(case))
    try:
        if table := batch_table(case, failure.slots):
            console.print(table)
    except Exception as error:  # drawing runs the reference, which may be what is broken
        print(f"(the case cannot be drawn: {error!r})")
    print(printable(failure.message))
    if failure.earlier:
        print("This case passes alone: the code keeps state between calls. It fails after these, saved with it:")
        for trial in failure.earlier[:_EARLIER_SHOWN]:
            print(f"  {brief(trial.case())}")
        if more := len(failure.earlier[_EARLIER_SHOWN:]):
            print(f"  and {more} more")
