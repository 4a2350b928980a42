"""Mutation-tests the kernels and the validation: `python scripts/mutate.py [--mutants N] [--jobs J]`.

cosmic-ray makes the mutants. Each runs in its own copy of the tree, in Triton's interpreter, against the quick profile.
A survivor must be explained in mutation-survivors.json as one that changes no behaviour; the score leaves those out.
"""

import argparse
import ast
import hashlib
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import parso
from cosmic_ray.ast import ast_nodes
from cosmic_ray.plugins import get_operator, operator_names

ROOT = Path(__file__).resolve().parents[1]
SURVIVORS = Path(__file__).with_name("mutation-survivors.json")

STEPS, FAULTS, CALLS = (f"kernels/test_spelled_out.py::test_{name}" for name in ("step", "fault", "slot_calls"))
ROTATION, RUNS, BYTES, LOG, SIZES = (
    f"kernels/test_{name}.py" for name in ("rotation", "runs", "kv_bytes", "log", "sizes")
)
ERRORS = [
    "core/test_arguments.py",
    "core/test_canary.py",
    "strategies/fuzz/test_properties.py::test_errors",
    SIZES,
    STEPS,
]
# Each file that is mutated, and the tests that run against its mutants. Leaving the rest of the suite out can only
# lower the score, and makes a survivor cost a minute instead of five.
TARGETS = {
    **{f"kernels/{name}.py": [STEPS, SIZES] for name in ("plan", "write")},
    "kernels/accounts.py": [STEPS, LOG],
    **{f"kernels/{name}.py": [STEPS, FAULTS] for name in ("read_back",)},
    **{f"kernels/{name}.py": [STEPS, RUNS, ROTATION] for name in ("verify", "prefixes", "workspace", "diagnose")},
    **{f"kernels/{name}.py": [CALLS, BYTES] for name in ("kv_walk", "kv_table")},
    "kernels/lifetimes.py": [CALLS, "core/test_slot_calls.py"],
    "kernels/fingerprint.py": [CALLS, "core/test_slot_calls.py", STEPS, RUNS],
    "kernels/primitives.py": [STEPS, CALLS, SIZES, RUNS],
    "kernels/findings.py": [CALLS, STEPS, LOG],
    **{f"{name}.py": ERRORS for name in ("validation", "capacities", "batch", "plans", "configure")},
}
# A test that takes this much processor time is in a loop that never ends.
TEST_SECONDS = 45
# `is` on tensors, and `**` or `/` on indices, fail at once: counting them would flatter the score.
TOO_EASY = ("_Is", "_Pow", "_Div", "RemoveDecorator", "Variable", "NoOp")


class Mutant(NamedTuple):
    file: str
    line: int
    before: str
    after: str

    @property
    def name(self) -> str:
        return f"{self.file}: {self.after.strip()}"


def _code_only(source: str) -> str:
    """With no annotations, so that a mutant inside one is seen to change nothing."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None) is not None:
                setattr(node, field, ast.Constant(None))
    return ast.dump(tree)


def _candidates(file: str) -> Iterator[Mutant]:
    """One mutant for each place that has any, so that places with many operators weigh no more than others."""
    source = (ROOT / "kvcanary" / file).read_text()
    lines = source.splitlines()
    operators = [get_operator(name)() for name in operator_names() if not any(part in name for part in TOO_EASY)]
    for node in ast_nodes(parso.parse(source)):
        options = []
        for operator in operators:
            for index, _ in enumerate(operator.mutation_positions(node)):
                (first, start), (last, end) = node.start_pos, node.end_pos
                twin = _copy(node)
                changed = operator.mutate(twin, index)
                text = "".join(changed.get_code().splitlines(keepends=True)[_lead(node) :]).lstrip() if changed else ""
                before = lines[first - 1]
                head = text.split("\n")[0]
                after = before[:start] + head + (lines[last - 1][end:] if first == last else "")
                if after != before:
                    options.append(Mutant(file, first, before, after))
        if options:
            yield min(options, key=lambda mutant: _rank(mutant, "place"))


def _lead(node: parso.tree.NodeOrLeaf) -> int:
    """How many lines of comments and blanks `get_code` puts before the node."""
    return node.get_first_leaf().prefix.count("\n")


def _copy(node: parso.tree.NodeOrLeaf) -> parso.tree.NodeOrLeaf:
    """Operators change the node that they are given."""
    twin = object.__new__(type(node))
    for name in (slot for kind in type(node).__mro__ for slot in getattr(kind, "__slots__", ())):
        if hasattr(node, name):
            setattr(twin, name, getattr(node, name))
    if hasattr(node, "children"):
        twin.children = [_copy(child) for child in node.children]
    return twin


def _rank(mutant: Mutant, seed: str) -> bytes:
    """By content, so that an edit elsewhere leaves the sample as it was."""
    return hashlib.sha256(f"{seed} {mutant.name}".encode()).digest()


def mutated_source(mutant: Mutant) -> str:
    lines = (ROOT / "kvcanary" / mutant.file).read_text().split("\n")
    lines[mutant.line - 1] = mutant.after
    return "\n".join(lines)


def sample(count: int, seed: str) -> list[Mutant]:
    chosen: dict[str, Mutant] = {}
    for mutant in sorted((each for file in TARGETS for each in _candidates(file)), key=lambda each: _rank(each, seed)):
        try:
            if _code_only(mutated_source(mutant)) != _code_only((ROOT / "kvcanary" / mutant.file).read_text()):
                chosen[mutant.name] = mutant
        except SyntaxError:
            continue
        if len(chosen) == count:
            break
    return list(chosen.values())


class _Watchdog:
    def pytest_runtest_setup(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, TEST_SECONDS)


def _run_tests(folder: Path, tests: list[str]) -> None:
    """In a child process, which a stray access may kill."""
    import pytest

    os.chdir(folder)
    sys.path.insert(0, str(folder))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    assert Path(importlib.import_module("kvcanary").__file__).is_relative_to(folder)
    paths = [f"tests/{each}" for each in tests]
    os._exit(pytest.main(["-x", "--tb=no", "--assert=plain", *paths], plugins=[_Watchdog()]))


def survives(mutant: Mutant | None) -> tuple[Mutant | None, bool]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for source, target in (("kvcanary", "kvcanary"), ("strategies", "kvcanary/strategies"), ("tests", "tests")):
            shutil.copytree(ROOT / source, folder / target)
        for file in ("pyproject.toml", "conftest.py"):
            shutil.copy(ROOT / file, folder)
        if mutant:
            (folder / "kvcanary" / mutant.file).write_text(mutated_source(mutant))
        if not (child := os.fork()):
            try:
                _run_tests(folder, TARGETS[mutant.file] if mutant else list(dict.fromkeys(chain(*TARGETS.values()))))
            finally:
                os._exit(1)
        return mutant, os.waitpid(child, 0)[1] == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=160)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", type=Path, help="run just the mutants that this earlier output lists as surviving")
    options = parser.parse_args()
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    for module in ("torch", "triton", "hypothesis"):  # once, for every child
        importlib.import_module(module)
    mutants, explained = sample(options.mutants, options.seed), json.loads(SURVIVORS.read_text())
    if options.only:
        earlier = options.only.read_text().splitlines()
        mutants = [
            mutant
            for mutant in mutants
            if any(line.startswith("SURVIVED") and line.endswith(mutant.name) for line in earlier)
        ]
    tally = Counter[str]()
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for mutant, survived in pool.imap_unordered(survives, [None, *mutants]):
            if mutant is None:
                if not survived:
                    sys.exit("The tests fail with no mutant.")
                continue
            verdict = "killed" if not survived else "equivalent" if mutant.name in explained else "SURVIVED"
            tally[verdict] += 1
            print(f"{verdict:<11}line {mutant.line:<4}{mutant.name}", flush=True)
    score = tally["killed"] / max(1, tally["killed"] + tally["SURVIVED"])
    print(f"{len(mutants)} mutants: {dict(tally)}. {score:.1%} of those that change behaviour are killed.")
    return int(score < 0.95)


if __name__ == "__main__":
    sys.exit(main())
