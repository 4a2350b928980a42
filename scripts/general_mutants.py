"""One-line changes by cosmic-ray's general operators. Only drawing a sample needs this, and so cosmic-ray."""

from collections.abc import Iterator

import parso
from cosmic_ray.ast import ast_nodes
from cosmic_ray.plugins import get_operator, operator_names
from mutants import KERNELS, Mutant, rank

# `is` on tensors, and `**` or `/` on indices, fail at once: counting them would flatter the score.
TOO_EASY = ("_Is", "_Pow", "_Div", "RemoveDecorator", "Variable", "NoOp")


def general_mutants(file: str) -> Iterator[Mutant]:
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
            yield min(options, key=lambda mutant: rank(mutant, "place"))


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
