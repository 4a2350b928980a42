"""`kvcanary fuzz` and `kvcanary replay`. Each returns its exit code, and raises ValueError for bad use."""

import shlex
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.columns import Columns
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from kvcanary import validation
from kvcanary.ledger import quiet

from . import _saved
from ._campaign import Failure, Results, failure_of, prepare, run_campaign
from ._drawing import batch_table, brief
from ._properties import PROPERTIES


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def _show(console: Console, failure: Failure) -> None:
    case, _ = _saved.loads(failure.document.encode())
    console.print(f"\nFAILED: {failure.property_name}", style="bold red")
    console.print(brief(case))
    try:
        if table := batch_table(case, failure.slots):
            console.print(table, soft_wrap=False)
    except Exception as error:  # drawing runs the reference, which may be what is broken
        console.print(f"(the case cannot be drawn: {error!r})")
    console.print(failure.message)


def _run_here(console: Console, seconds: float, seed: int, device: torch.device) -> Results:
    console.print("Preparing kernels; the first compile on a GPU takes about a minute.")
    prepare(device)
    start, begun = time.monotonic(), set()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=seconds)

        def progress(name: str, results: Results) -> None:
            elapsed = time.monotonic() - start
            bar.update(task, completed=elapsed, description=f"{name}: {results.cases[name]:,} cases")
            if name not in begun and not console.is_terminal:
                begun.add(name)
                console.print(f"{elapsed:4.0f} s  {name}")

        return run_campaign(seconds, str(seed), device, progress)


def _summarise(console: Console, results: Results) -> None:
    console.print(f"\nRan on: {'; '.join(sorted(results.ran_on))}\n\nCases per property:")
    for name in PROPERTIES:
        console.print(f"  {name:<20}{results.cases[name]:>10,}")
    console.print("\nCases that reached each edge:")
    edges = [f"  {edge:<28}{results.edges[edge]:>7,}" for edge in sorted(results.edges, key=str.lower)]
    console.print(Columns(map(Text, edges), column_first=True), soft_wrap=False)


def fuzz(seconds: float, seed: int, device: torch.device | str | None, gateways: Sequence[str], output: Path) -> int:
    """With gateways, `device` is only a type of device, or None for each worker's best."""
    console, errors = _console(), list[str]()
    console.print(f"Fuzzing for {seconds:g} s with --seed {seed}.")
    if isinstance(device, torch.device):
        results = _run_here(console, seconds, seed, device)
    elif find_spec("xdist") is None:
        raise validation.error("-n and --tx need pytest-xdist: install kvcanary with the extra [parallel]")
    else:
        from ._shards import run_shards

        console.print(f"Starting workers: {' '.join(gateways)}")
        results, errors = run_shards(seconds, seed, device, gateways)
    _summarise(console, results)
    for failure in results.failures:
        path = _saved.save_finding(output, *_saved.loads(failure.document.encode()))
        _show(console, failure)
        console.print(f"To run it again: kvcanary replay {shlex.quote(str(path))}")
    for error in errors:
        console.print(f"\nA worker failed:\n{error}")
    if results.failures or errors:
        return 1
    console.print(f"\nClean: {results.cases.total():,} cases, no finding.")
    return 0


def replay(path: Path, device: torch.device) -> int:
    case, name = _saved.read(path)
    if (name := name or next(iter(_saved.properties_of(case)), None)) is None:
        raise validation.error(f"a {type(case).__name__} runs in your own test: read it there with load_case")
    console, tested = _console(), PROPERTIES[name]
    console.print(f"Replaying on {prepare(device)}.")
    try:
        with quiet():
            tested.run(case, device)
    except Exception as error:
        _show(console, failure_of(tested, case, error))
        return 1
    console.print(f"{brief(case)}\nPassed: {tested.name}.")
    return 0
