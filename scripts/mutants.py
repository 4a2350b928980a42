"""One-line changes to the kernels and their host side, for `mutate.py`.

These are the mistakes that GPU kernels really suffer. The other half of a sample comes from `general_mutants.py`.
"""

import ast
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).resolve().parents[1] / "kvcanary" / "kernels"
# No result depends on the tuning, and the others do nothing on a CPU or only name things.
LEFT_OUT = ("__init__.py", "const.py", "launch.py", "overlap.py", "tuning.py")

NARROWER = {"tl.int64": "tl.int32", "tl.uint64": "tl.uint32", "tl.int32": "tl.int16"}
LOADS = ("tl.load", "load_index", "load_word")
# Where each of these takes its mask.
MASKED = {"tl.load": 1, "tl.store": 2, "tl.atomic_add": 2, "tl.atomic_min": 2, "tl.atomic_xchg": 2}
MASKED |= {"load_index": 2, "load_word": 3, "look_up": 3, "read_table": 3}
STORES = ("tl.store", "tl.atomic", "store_pair", "clear_tally")
TILES = ("TILE", "BLOCK", "SLOTS", "FAN", "BATCH", "WIDTH", "PIECES")
SHAPED = ("tl.arange", "tl.zeros", "tl.full", "tl.reshape", "tl.broadcast_to", "tl.static_range")


class Mutant(NamedTuple):
    kind: str
    file: str
    line: int
    before: str
    after: str

    @property
    def name(self) -> str:
        return f"{self.file}:{self.line} {self.before.strip()}  ->  {self.after.strip()}"

    def source(self) -> str:
        """The changed file. If its line has moved since the sample was drawn, the nearest one like it is changed."""
        lines = (KERNELS / self.file).read_text().split("\n")
        alike = [index for index, line in enumerate(lines) if line == self.before]
        if not alike:
            raise ValueError(f"{self.file} no longer has the line {self.before.strip()!r}: draw a new sample")
        lines[min(alike, key=lambda index: abs(index + 1 - self.line))] = self.after
        return "\n".join(lines)


def _code_only(source: str) -> str:
    """With no annotations, so that a mutant inside one is seen to change nothing."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None) is not None:
                setattr(node, field, ast.Constant(None))
    return ast.dump(tree)


def _mistakes(node: ast.AST, parent: ast.AST, carried_round: bool) -> Iterator[tuple[str, ast.AST, str]]:
    """The kind of each mistake that can be made at `node`, the node that it replaces, and with what."""
    text = ast.unparse
    if isinstance(node, ast.Call):
        called = text(node.func)
        if called.endswith(".to") and text(node.args[0]) in NARROWER:
            yield "narrowed", node.args[0], NARROWER[text(node.args[0])]
        if called in LOADS and not isinstance(parent, ast.Attribute):
            yield "narrowed", node, f"{text(node)}.to(tl.int32)"
        if len(node.args) > MASKED.get(called, len(node.args)):
            yield "unmasked", node.args[MASKED[called]], "True"
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
        yield from (
            ("unmasked", node, f"({text(side)})") for side in (node.left, node.right) if "const." not in text(side)
        )
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        bound = node.comparators[0]
        yield from (("off by one", bound, f"({text(bound)} {sign} 1)") for sign in "+-")
    elif isinstance(node, ast.Name) and node.id in TILES and isinstance(parent, ast.BinOp | ast.AugAssign):
        yield from (("off by one", node, f"({node.id} {change})") for change in ("+ 1", "- 1", "* 2"))
    elif isinstance(node, ast.AugAssign) and not text(node.value).endswith((*TILES, "1")):
        yield "lost carry", node, f"{text(node.target)} = {text(node.value)}"
    elif carried_round or (isinstance(node, ast.Expr) and text(node).startswith(STORES)):
        yield "lost carry", node, "pass"


def typical_mutants(file: str) -> Iterator[Mutant]:
    """Of device code. An assignment is dropped only where a loop would carry its value round."""
    source = (KERNELS / file).read_text()
    lines = source.splitlines()

    def walk(parent: ast.AST, carried: set[str], named: set[str]) -> Iterator[Mutant]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in SHAPED:
                continue
            targets = (
                {x.id for x in ast.walk(node.targets[0]) if isinstance(x, ast.Name)}
                if isinstance(node, ast.Assign)
                else set()
            )
            options = [
                Mutant(kind, file, old.lineno, line, line[: old.col_offset] + new + line[old.end_col_offset :])
                for kind, old, new in _mistakes(node, parent, bool(targets) and targets <= carried)
                if old.lineno == old.end_lineno and (line := lines[old.lineno - 1])
            ]
            for kind in {each.kind for each in options}:
                yield min((each for each in options if each.kind == kind), key=lambda each: rank(each, "place"))
            yield from walk(node, set(named) if isinstance(node, ast.While) else carried, named)
            named |= targets

    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef) and {"jit", "Kernel"} & set(map(ast.unparse, function.decorator_list)):
            yield from walk(function, set(), {argument.arg for argument in function.args.args})


def rank(mutant: Mutant, seed: str) -> bytes:
    """By content, so that an edit elsewhere leaves the sample as it was."""
    return hashlib.sha256(f"{seed} {mutant.file} {mutant.after.strip()}".encode()).digest()


def _changes_code(mutant: Mutant) -> bool:
    try:
        return _code_only(mutant.source()) != _code_only((KERNELS / mutant.file).read_text())
    except SyntaxError:
        return False


class Sample(NamedTuple):
    seed: int
    mutants: list[Mutant]

    def write(self, path: Path) -> None:
        mutants = [each._asdict() for each in self.mutants]
        path.write_text(json.dumps({"version": 1, "seed": self.seed, "mutants": mutants}, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Sample":
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("version") != 1:
            raise ValueError(f"{path} is not a sample of version 1")
        return cls(document["seed"], [Mutant(**each) for each in document["mutants"]])


def draw(count: int, seed: int, makers: Sequence[Callable[[str], Iterator[Mutant]]]) -> Sample:
    """Each of `makers` gives the mutants of a file, and they take turns."""
    files = [path.name for path in sorted(KERNELS.glob("*.py")) if path.name not in LEFT_OUT]
    pools = []
    for make in makers:
        every = {each for file in files for each in make(file)}
        pools.append(filter(_changes_code, sorted(every, key=lambda each: (rank(each, str(seed)), each))))
    chosen: dict[str, Mutant] = {}
    for mutant in (each for turn in zip_longest(*pools) for each in turn if each):
        if len(chosen) == count:
            break
        chosen.setdefault(mutant.name, mutant)
    return Sample(seed, list(chosen.values()))
