"""Saves a campaign's findings as they come, and shows them."""

import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from kvcanary.strategies.campaigns import Failure, Results, decode_case, dumps, save_finding

from ._drawing import batch_table, brief
from ._process import printable


class Findings:
    """Keeps one file for each finding, from the moment it is made. A simpler case replaces the file before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept_from_before = set(folder.glob("*.json"))
        self._failures: list[Failure] = []
        self.saved: list[tuple[Failure, Path | None]] = []

    def update(self, results: Results) -> None:
        if results.failures != self._failures:
            paths = {id(failure): path for failure, path in self.saved}
            saved = [(failure, paths.get(id(failure)) or self._save(failure)) for failure in results.findings]
            if all(path for _, path in saved):
                for path in {path for _, path in self.saved} - {path for _, path in saved}:
                    if path and path not in self._kept_from_before:
                        with suppress(OSError):
                            path.unlink()
            self._failures, self.saved = list(results.failures), saved

    def _save(self, failure: Failure) -> Path | None:
        case = decode_case(failure.case)
        with suppress(OSError):
            return save_finding(self._folder, case, failure.property_name)
        with suppress(OSError):  # the folder has gone, or its disk is full
            return save_finding(Path(tempfile.mkdtemp(prefix="kvcanary-")), case, failure.property_name)
        return None

    def show(self, replay_options: list[str]) -> None:
        for failure, path in self.saved:
            if path is None or not path.exists():
                path = self._save(failure)
            show(failure)
            if path is None:
                print("kv-canary: this finding could not be saved, so here is its file:", file=sys.stderr)
                print(dumps(decode_case(failure.case), failure.property_name), file=sys.stderr)
            else:
                print(printable(f"To run it again: {shlex.join(['kvcanary', 'replay', str(path), *replay_options])}"))


def show(failure: Failure) -> None:
    case, console = decode_case(failure.case), Console(markup=False, emoji=False, highlight=False)
    console.print(f"\nFAILED: {failure.property_name}", style="bold red", soft_wrap=True)
    print(brief(case))
    try:
        if table := batch_table(case, failure.slots):
            console.print(table)
    except Exception as error:  # drawing runs the reference, which may be what is broken
        print(f"(the case cannot be drawn: {error!r})")
    print(printable(failure.message))
