"""The imports that new contracts need, put where isort would have them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from tensor_contracts.backends import registry

_FUTURE, _STANDARD, _INSTALLED, _LOCAL = range(4)


class Imports:
    """Gives the names by which a file can refer to things from line `before` on."""

    def __init__(self, tree: ast.Module, before: int) -> None:
        self._bound: dict[str, str] = {}  # by full name
        self._taken = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)}
        self._stored = _names_bound_in(tree)
        for node in tree.body:
            for one in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                module = getattr(node, "module", None)
                full, name = ".".join(filter(None, [module, one.name])), one.asname or one.name
                if isinstance(node, ast.Import) and not one.asname:
                    full = name = one.name.partition(".")[0]
                if node.lineno < before and not getattr(node, "level", 0):
                    if self._stored.count(name) == self._imported_as(tree, name):
                        self._bound.setdefault(full, name)
        self._modules: dict[str, str] = {}
        self._names: dict[str, dict[str, str]] = {}

    def _imported_as(self, tree: ast.Module, name: str) -> int:
        """How often `name` is bound by a plain `import`, which is harmless, or at the top once."""
        plain = [x for node in ast.walk(tree) if isinstance(node, ast.Import) for x in node.names]
        return max(1, sum((x.asname or x.name.partition(".")[0]) == name for x in plain))

    def _free(self, *names: str) -> str:
        free = (x for x in names if x not in self._taken and x not in self._stored)
        return next(free, f"{names[-1]}_")

    def module(self, module: str, short: str) -> str:
        if module not in self._bound:
            self._bound[module] = self._modules[module] = self._free(short, module)
        return self._bound[module]

    def name_from(self, module: str, name: str) -> str:
        full = f"{module}.{name}"
        if full not in self._bound and module in self._bound:
            return f"{self._bound[module]}.{name}"
        if full not in self._bound:
            self._bound[full] = self._free(name, f"{name}Array")
            self._names.setdefault(module, {})[name] = self._bound[full]
        return self._bound[full]

    def member(self, module: str, name: str) -> str:
        """A class of a framework, such as `np.ndarray`."""
        prefixes = [x for x in registry.FRAMEWORKS[module].prefixes[:1] if len(x) == 2]
        known = self._bound.get(f"{module}.{name}")
        return known or f"{self.module(module, (prefixes or [module])[0])}.{name}"

    def lines(self) -> list[str]:
        """The statements that have to be added."""
        found = [f"import {_as(module, name)}" for module, name in self._modules.items()]
        for module, names in self._names.items():
            listed = ", ".join(_as(*pair) for pair in sorted(names.items()))
            found.append(f"from {module} import {listed}")
        return found


def _as(name: str, alias: str) -> str:
    return name if alias == name else f"{name} as {alias}"


def _names_bound_in(tree: ast.Module) -> list[str]:
    """Each name, as often as anything in the file binds it."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.append(node.id)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.arg)):
            found.append(node.arg if isinstance(node, ast.arg) else node.name)
    return found


def with_import(module: cst.Module, line: str, is_local: Callable[[str], bool]) -> cst.Module:
    """`module` with one more import, among those that it opens with."""
    body: list[Any] = list(module.body)
    new = cst.parse_statement(line, module.config_for_parsing)
    places = [_place(statement, is_local) for statement in body]
    ours = _place(new, is_local)
    assert ours is not None
    start = int(module.get_docstring() is not None)
    block = _opening_imports(body, places, start)
    peers = [at for at in block if (places[at] or ours)[0] == _INSTALLED]
    before = [at for at in peers or block if (places[at] or ours) <= ours]
    at = before[-1] + 1 if before else (peers or block or [start])[0]
    blank = [cst.EmptyLine()]
    if at == len(body):
        return module.with_changes(body=[*body, new])
    following = body[at]
    if peers and at == peers[0]:  # the blank lines above stay above; a comment stays with its line
        new = new.with_changes(leading_lines=[x for x in following.leading_lines if not x.comment])
        body[at] = following.with_changes(
            leading_lines=[x for x in following.leading_lines if x.comment]
        )
    elif not peers:
        new = new.with_changes(leading_lines=blank if at else [])
        is_definition = isinstance(following, (cst.FunctionDef, cst.ClassDef))
        gap = len(list(_leading_blanks(following.leading_lines)))
        more = blank * max(0, 1 + is_definition - gap)
        body[at] = following.with_changes(leading_lines=[*more, *following.leading_lines])
    return module.with_changes(body=[*body[:at], new, *body[at:]])


def _leading_blanks(lines: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    return list(lines[: next((at for at, line in enumerate(lines) if line.comment), len(lines))])


def _opening_imports(body: list[Any], places: list[Any], start: int) -> list[int]:
    """The positions of the first run of imports, unless a definition comes before it."""
    found: list[int] = []
    for at in range(start, len(body)):
        if places[at] is not None:
            found.append(at)
        elif found or not isinstance(body[at], cst.SimpleStatementLine):
            break
    return found


def _place(statement: Any, is_local: Callable[[str], bool]) -> tuple[int, bool, str] | None:
    """What isort sorts an import by: its section, whether it has `from`, and its module."""
    first = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
    if not isinstance(first, (cst.Import, cst.ImportFrom)):
        return None
    is_from = isinstance(first, cst.ImportFrom)
    node = first.module if isinstance(first, cst.ImportFrom) else first.names[0].name
    name = "" if node is None else cst.Module([]).code_for_node(node)
    package = name.partition(".")[0]
    if getattr(first, "relative", ()) or is_local(package):
        return _LOCAL, is_from, name.lower()
    section = _STANDARD if package in sys.stdlib_module_names else _INSTALLED
    return _FUTURE if package == "__future__" else section, is_from, name.lower()
