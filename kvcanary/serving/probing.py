"""Looks for the names that each check needs in an engine's source, without importing it.

A name is written as `module:Thing`, `module:Class.member` or `module:Class.method(parameter, ...)`. A member may be a
method, a field, or an attribute that the class or one of its bases assigns to `self`. Where releases differ, `a | b`
needs either.
"""

import ast
import functools
import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

Needs = Mapping[str, Sequence[str]]  # for each check, by a phrase that completes "does not check:"

_NAME = re.compile(r"(?P<module>[\w.]+):(?P<thing>\w+)(?:\.(?P<member>\w+))?(?:\((?P<parameters>[\w, ]*)\))?")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Definition(NamedTuple):
    module: str
    node: ast.AST


def missing_names(needs: Needs) -> dict[str, list[str]]:
    """For each check that the installed release cannot serve, the names that it lacks."""
    was_collecting = gc.isenabled()
    gc.disable()  # each collection would walk the engine's whole heap, and parsing sets off many
    try:
        lacking = {check: [name for name in names if not is_present(name)] for check, names in needs.items()}
    finally:
        _parse.cache_clear()  # the trees take tens of megabytes
        _attributes_of.cache_clear()
        if was_collecting:
            gc.enable()
    return {check: names for check, names in lacking.items() if names}


def is_present(name: str) -> bool:
    return any(_is_present(each.strip()) for each in name.split("|"))


def _is_present(name: str) -> bool:
    if (parts := _NAME.fullmatch(name)) is None:
        raise ValueError(f"kv-canary: {name!r} is not written as module:Thing.member(parameters)")
    found = _in_module(parts["module"], parts["thing"])
    if found and parts["member"]:
        found = _in_class(found, parts["member"])
    if found is None or not (wanted := set(re.findall(r"\w+", parts["parameters"] or ""))):
        return found is not None
    if not isinstance(found.node, _FUNCTIONS):
        return False
    taken = found.node.args
    return wanted <= {each.arg for each in (*taken.posonlyargs, *taken.args, *taken.kwonlyargs)}


def _source_of(module: str) -> Path | None:
    package, *rest = module.split(".")
    spec = find_spec(package)  # which imports nothing, for a name with no dot
    for root in (spec and spec.submodule_search_locations) or ():
        for path in (Path(root, *rest, "__init__.py"), Path(root, *rest).with_suffix(".py")):
            if path.is_file():
                return path
    return None


@functools.cache
def _parse(module: str) -> list[ast.stmt]:
    """Its top-level statements, with those under `if` and `try`. A module that is not there has none.

    Nor has one that this Python cannot parse, and so could not import.
    """
    path = _source_of(module)
    try:
        return list(_flattened(ast.parse(path.read_bytes()).body)) if path else []
    except SyntaxError:
        return []


def _flattened(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for each in statements:
        if isinstance(each, ast.If | ast.Try):
            yield from _flattened([*each.body, *each.orelse])
        else:
            yield each


def _defines(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, (ast.ClassDef, *_FUNCTIONS)):
        return statement.name == name
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return any(isinstance(each, ast.Name) and each.id == name for target in targets for each in ast.walk(target))
    return False


def _in_module(module: str, name: str, seen: frozenset[str] = frozenset()) -> _Definition | None:
    """It follows imports within the engine's own package."""
    if module in seen or (path := _source_of(module)) is None:
        return None
    for statement in _parse(module):
        if _defines(statement, name):
            return _Definition(module, statement)
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for statement in _parse(module):
        if not isinstance(statement, ast.ImportFrom):
            continue
        origin = resolve_name("." * statement.level + (statement.module or ""), package)
        if origin.partition(".")[0] != module.partition(".")[0]:
            continue
        for alias in (each for each in statement.names if (each.asname or each.name) in (name, "*")):
            if found := _in_module(origin, name if alias.name == "*" else alias.name, seen | {module}):
                return found
    return None


def _in_class(owner: _Definition, member: str) -> _Definition | None:
    if not isinstance(owner.node, ast.ClassDef):
        return None
    for statement in _flattened(owner.node.body):
        if _defines(statement, member):
            return _Definition(owner.module, statement)
    if member in _attributes_of(owner.node):
        return _Definition(owner.module, ast.Name(member))
    for base in owner.node.bases:
        base_name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
        parent = _in_module(owner.module, base_name)
        if parent and parent.node is not owner.node and (found := _in_class(parent, member)):
            return found
    return None


@functools.cache
def _attributes_of(owner: ast.ClassDef) -> set[str]:
    """Those that its methods assign to `self`."""
    assigned = (node for node in ast.walk(owner) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in assigned if isinstance(node.value, ast.Name) and node.value.id == "self"}
