"""`kvcanary faults`: print the fault matrix, or the reports behind some of its rows."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from .. import environment

if TYPE_CHECKING:
    import torch

    from ..simulator import Row

HELP = "plant each fault in a simulated engine, and show what is caught"
_JSON_VERSION = 1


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
        print(_matrix(rows, device))
    else:
        print("\n\n".join(_story(row) for row in rows))
    return 0 if passed else 1


def _table(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _shown(value: int | None) -> str:
    return "-" if value is None else str(value)


def _fault_line(row: Row) -> list[str]:
    lags = map(_shown, (row.steps_after_fault, row.steps_after_read))
    why = row.problem or ", ".join(row.reasons)
    return [_shown(row.kind), row.name, "FAILED" if row.problem else "caught", *lags, why]


def _overflow_line(rows: list[Row]) -> list[str]:
    """One line for all faults under overflow, with the worst delay of those that were read."""
    read = [row for row in rows if row.steps_after_read is not None]
    worst = [
        max((getattr(row, lag) or 0 for row in read), default=None) for lag in ("steps_after_fault", "steps_after_read")
    ]
    caught = sum(not row.problem for row in rows)
    verdict = "caught" if caught == len(rows) else "FAILED"
    why = f"{caught} of the {len(rows)} other faults, while the verify capacity overflows; the worst delay"
    return [_shown(rows[0].kind), "overflow/*", verdict, *map(_shown, worst), why]


def _matrix(rows: list[Row], device: torch.device | str) -> str:
    healthy, overflowing = [row for row in rows if row.healthy], [row for row in rows if row.overflows]
    faults = [row for row in rows if not row.healthy]
    lines = [_fault_line(row) for row in faults if row.problem or not row.overflows] + [_overflow_line(overflowing)]
    lines.sort(key=lambda line: int(line[0]) if line[0].isdigit() else len(lines) + len(rows))
    kinds = {row.kind for row in faults if row.kind}
    missed = {row.kind for row in faults if row.problem}
    extra = [row for row in faults if not row.kind]
    behaviours = [
        [row.name, "FAILED" if row.problem else "clean", str(row.outcome.report.steps), row.problem or row.description]
        for row in healthy
    ]
    return "\n\n".join(
        (
            _table([["#", "Fault", "Result", "Steps after fault", "after read", "Reported as"], *lines]),
            _table([["Healthy behaviour", "Result", "Steps", "What happens"], *behaviours]),
            f"On {device}: caught {len(kinds - missed)} of {len(kinds)} kinds of fault and "
            f"{sum(not row.problem for row in extra)} of {len(extra)} further faults; "
            f"{sum(not row.problem for row in healthy)} of {len(healthy)} healthy behaviours are clean.\n"
            "To read a report, run `kvcanary faults NAME` with a name or a number.",
        )
    )


def _story(row: Row) -> str:
    outcome = row.outcome
    lines = [f"{row.name}: {row.description}."]
    if outcome.fired_at is not None:
        lines.append(f"The simulator fired the fault in step {outcome.fired_at}.")
    if outcome.wrong_reads:
        lines.append(f"By its own check, attention first made a {outcome.wrong_reads[0]}.")
    verdict = f"FAILED: {row.problem}" if row.problem else "Clean." if row.healthy else "Caught."
    return "\n".join([*lines, "", str(outcome.report), "", verdict])
