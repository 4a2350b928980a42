"""`kvcanary faults`: print the fault matrix, or the reports behind some of its rows."""

from __future__ import annotations

import argparse
import json
import math
from typing import TYPE_CHECKING, NamedTuple

from .. import environment

if TYPE_CHECKING:
    import torch

    from ..simulator import MatrixRow

HELP = "plant each fault in a simulated engine, and show what is caught"
_JSON_VERSION = 1
_LEAST_WIDTH, _PIPE_WIDTH = 100, 1000  # of a table, in columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="show the report of this fault or healthy behaviour")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(options: argparse.Namespace) -> int:
    """Return 0 if every selected fault is caught and every healthy behaviour clean, else 1."""
    environment.use_one_thread()
    from ..configure import checked_device
    from ..simulator import run_row, select

    name, device = options.name, checked_device(options.device, ())
    rows = [run_row(row_name, device) for row_name in select(name)]
    passed = not any(row.problem for row in rows)
    if options.json:
        faults, healthy = ([row.to_dict() for row in rows if row.healthy == side] for side in (False, True))
        document = {"format": "kvcanary-faults", "version": _JSON_VERSION, "device": str(device), "passed": passed}
        print(json.dumps({**document, "faults": faults, "healthy": healthy}, indent=2))
    elif name is None:
        _print_matrix(rows, device)
    else:
        print("\n\n".join(_story(row) for row in rows))
    return 0 if passed else 1


class _FaultLine(NamedTuple):
    kind: int | None
    name: str
    is_caught: bool
    steps_after_fault: int | None
    steps_after_read: int | None
    why: str

    def cells(self) -> list[str]:
        result = "caught" if self.is_caught else "FAILED"
        values = (self.kind, self.name, result, self.steps_after_fault, self.steps_after_read, self.why)
        return ["-" if value is None else str(value) for value in values]


def _fault_line(row: MatrixRow) -> _FaultLine:
    why = row.problem or ", ".join(row.reasons)
    return _FaultLine(row.kind, row.name, not row.problem, row.steps_after_fault, row.steps_after_read, why)


def _overflow_line(rows: list[MatrixRow]) -> _FaultLine:
    """One line for all faults under overflow, with the worst delay of those that were read."""
    read = [row for row in rows if row.steps_after_read is not None]
    caught = sum(not row.problem for row in rows)
    return _FaultLine(
        rows[0].kind,
        "overflow/*",
        is_caught=caught == len(rows),
        steps_after_fault=max((row.steps_after_fault or 0 for row in read), default=None),
        steps_after_read=max((row.steps_after_read or 0 for row in read), default=None),
        why=f"{caught} of the {len(rows)} other faults, while the verify capacity overflows; the worst delay",
    )


def _print_table(headings: list[str], lines: list[list[str]]) -> None:
    """Only the last column wraps, and only on a terminal: in a pipe, each row stays one line."""
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, no_wrap=True) for heading in headings[:-1]), headings[-1], box=None, pad_edge=False)
    for cells in lines:
        table.add_row(*cells, style="red" if "FAILED" in cells else None)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, _LEAST_WIDTH) if console.is_terminal else _PIPE_WIDTH
    console.print(table)
    console.print()


def _print_matrix(rows: list[MatrixRow], device: torch.device) -> None:
    healthy, faults = [row for row in rows if row.healthy], [row for row in rows if not row.healthy]
    lines = [_fault_line(row) for row in faults if row.problem or not row.overflows]
    lines.append(_overflow_line([row for row in faults if row.overflows]))
    lines.sort(key=lambda line: line.kind or math.inf)
    headings = ["#", "Fault", "Result", "Steps after fault", "after read", "Reported as"]
    _print_table(headings, [line.cells() for line in lines])

    behaviours = [
        [row.name, "FAILED" if row.problem else "clean", str(row.outcome.report.steps), row.problem or row.description]
        for row in healthy
    ]
    _print_table(["Healthy behaviour", "Result", "Steps", "What happens"], behaviours)

    kinds, missed = {row.kind for row in faults if row.kind}, {row.kind for row in faults if row.problem}
    further = [row for row in faults if not row.kind]
    print(
        f"On {device}: caught {len(kinds - missed)} of {len(kinds)} kinds of fault and "
        f"{sum(not row.problem for row in further)} of {len(further)} further faults; "
        f"{sum(not row.problem for row in healthy)} of {len(healthy)} healthy behaviours are clean.\n"
        "To read a report, run `kvcanary faults NAME` with a name or a number."
    )


def _story(row: MatrixRow) -> str:
    outcome = row.outcome
    lines = [f"{row.name}: {row.description}."]
    if outcome.fired_at is not None:
        lines.append(f"The simulator fired the fault in step {outcome.fired_at}.")
    if outcome.wrong_reads:
        lines.append(f"By its own check, attention first made a {outcome.wrong_reads[0]}.")
    verdict = f"FAILED: {row.problem}" if row.problem else "Clean." if row.healthy else "Caught."
    return "\n".join([*lines, "", str(outcome.report), "", verdict])
