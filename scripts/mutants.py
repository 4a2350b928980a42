"""One-line changes to the kernels and their host side, for `mutate.py`.

Half of a sample comes from cosmic-ray's general operators. The rest are the mistakes that GPU kernels really suffer.
"""

import ast
import hashlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import parso
from cosmic_ray.ast import ast_nodes
from cosmic_ray.plugins import get_operator, operator_names

KERNELS = Path(__file__).resolve().parents[1] / "kvcanary" / "kernels"
# No result depends on the tuning, and the others do nothing on a CPU or only name things.
LEFT_OUT = ("__init__.py", "const.py", "launch.py", "overlap.py", "tuning.py")
# `is` on tensors, and `**` or `/` on indices, fail at once: counting them would flatter the score.
TOO_EASY = ("_Is", "_Pow", "_Div", "RemoveDecorator", "Variable", "NoOp")

NARROWER = {"tl.int64": "tl.int32", "tl.uint64": "tl.uint32", "tl.int32": "tl.int16"}
LOADS = ("tl.load", "load_index", "load_word")
# Where each of these takes its mask.
MASKED = {"tl.load": 1, "tl.store": 2, "tl.atomic_add": 2, "tl.atomic_min": 2, "tl.atomic_xchg": 2}
MASKED |= {"load_index": 2, "load_word": 3, "look_up": 3}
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
        lines = (KERNELS / self.file).read_text().split("\n")
        lines[self.line - 1] = self.after
        return "\n".join(lines)


def _code_only(source: str) -> str:
    """With no annotations, so that a mutant inside one is seen to change nothing."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None) is not None:
                setattr(node, field, ast.Constant(None))
    return ast.dump(tree)


def _general(file: str) -> Iterator[Mutant]:
    """One mutant for each place that has any, so that places with many operators weigh no more than others."""
    source = (KERNELS / file).read_text()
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
                    options.append(Mutant("general", file, first, before, after))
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


def _slips(node: ast.AST, parent: ast.AST, carried_round: bool) -> Iterator[tuple[str, ast.AST, str]]:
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


def _typical(file: str) -> Iterator[Mutant]:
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
                for kind, old, new in _slips(node, parent, bool(targets) and targets <= carried)
                if old.lineno == old.end_lineno and (line := lines[old.lineno - 1])
            ]
            for kind in {each.kind for each in options}:
                yield min((each for each in options if each.kind == kind), key=lambda each: _rank(each, "place"))
            yield from walk(node, set(named) if isinstance(node, ast.While) else carried, named)
            named |= targets

    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef) and {"jit", "Kernel"} & set(map(ast.unparse, function.decorator_list)):
            yield from walk(function, set(), {argument.arg for argument in function.args.args})


def _rank(mutant: Mutant, seed: str) -> bytes:
    """By content, so that an edit elsewhere leaves the sample as it was."""
    return hashlib.sha256(f"{seed} {mutant.file} {mutant.after.strip()}".encode()).digest()


def _changes_code(mutant: Mutant) -> bool:
    try:
        return _code_only(mutant.source()) != _code_only((KERNELS / mutant.file).read_text())
    except SyntaxError:
        return False


def sample(count: int, seed: str) -> list[Mutant]:
    files = [path.name for path in sorted(KERNELS.glob("*.py")) if path.name not in LEFT_OUT]
    pools = [
        filter(
            _changes_code, sorted({each for file in files for each in make(file)}, key=lambda each: _rank(each, seed))
        )
        for make in (_general, _typical)
    ]
    chosen: dict[str, Mutant] = {}
    for mutant in (each for pair in zip_longest(*pools) for each in pair if each):
        if len(chosen) == count:
            break
        chosen.setdefault(mutant.name, mutant)
    return list(chosen.values())
