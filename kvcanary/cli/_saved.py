"""Reads the saved cases that `replay` and `fuzz --known` are given, and runs one."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvcanary.strategies.campaigns import CASE_TYPES, Campaign, Results, Trial, WorkerConfig, read_file

from . import _targets


class SavedTrials(NamedTuple):
    path: Path
    trials: tuple[Trial, ...]  # the last is the file's case, and any others lead up to it


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(path.glob("*.json"))):
        raise ValueError(f"kv-canary: the folder {str(path)!r} has no .json file")
    return files


def _trial(path: Path, case: Any, property_name: str | None, options: Sequence[str]) -> Trial:
    names = [property_name] if property_name else CASE_TYPES[type(case)]
    if not names:
        kind = type(case).__name__
        raise ValueError(f"kv-canary: {path}: a {kind} runs in your own test: read it there with load_case")
    for name in names:
        option = _targets.option_for(name)
        if option in options or (option is None and not options):
            return Trial.of(case, name)
    needed = _targets.option_for(names[0])
    advice = (
        f"name the {'server' if needed == '--server' else 'code'} to run it on with {needed}"
        if needed
        else f"it takes no {' or '.join(options)}"
    )
    raise ValueError(f"kv-canary: {path}: this is a case of {names[0]!r}: {advice}")


def read_all(paths: Sequence[Path], options: Sequence[str]) -> list[SavedTrials]:
    """Every file, and each folder's files. Raises ValueError if one is no case for any target that `options` name."""
    found = []
    for path in dict.fromkeys(file for each in paths for file in _files(each)):
        saved = read_file(path)
        cases = [*saved.earlier, (saved.case, saved.property_name)]
        found.append(SavedTrials(path, tuple(_trial(path, case, name, options) for case, name in cases)))
    return found


def replay(
    saved: SavedTrials, options: argparse.Namespace, seats: list[int | None], gateways: Sequence[str] = ()
) -> Results:
    """Run it in one new worker, or with no place for one in this process. Raises ValueError for no verdict."""
    option = _targets.option_for(saved.trials[-1].property_name)
    target = getattr(options, option) if option else None
    config = WorkerConfig(None, 0, _targets.worker_device(options.device, seats), target, cases=1, given=saved.trials)
    campaign = Campaign(_targets.suite_maker(option), config)
    campaign.run(seats, gateways)
    if campaign.results.errors and not campaign.results.findings:
        raise ValueError(f"kv-canary: the worker failed: {campaign.results.errors[0]}")
    return campaign.results
