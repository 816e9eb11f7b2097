"""The functions in a source file, and which of them can be given a contract."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tensor_contracts.backends import tracing

FunctionNode: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

GIVES_SAMPLES = ("__getitem__", "__iter__")
_SPECIAL_METHODS = ("__init__", "__call__", *GIVES_SAMPLES)
_READS_ITS_CALLER = {"_getframe", "currentframe", "f_back"}
_NEVER_RUNS = re.compile(r"(pytest|_pytest)\.|.*\.overload$")
_CONTRACTS = re.compile(
    r"tensor_contracts\.(contract|dataset)$|check_shapes\.|.*\.(jaxtyped|check_shapes)$"
)
_SPEC_IN_ANNOTATION = re.compile(r"(jaxtyping|tensor_contracts)\.")


class Definition(NamedTuple):
    """One `def`, with what lies around it."""

    node: FunctionNode
    name: str  # such as "Block.forward"
    owner: ast.ClassDef | None = None
    outer: FunctionNode | None = None  # the function that it is defined in
    imports: dict[str, str] = {}  # the full name of each name that the file imports

    @property
    def parameters(self) -> list[ast.arg]:
        found = self.node.args
        every = [*found.posonlyargs, *found.args, found.vararg, *found.kwonlyargs, found.kwarg]
        return [one for one in every if one is not None]

    def first_line(self) -> int:
        return min([self.node.lineno, *(one.lineno for one in self.node.decorator_list)])

    def positional(self) -> list[str]:
        """The parameters that `tc.contract` takes specs for by position."""
        names = [one.arg for one in (*self.node.args.posonlyargs, *self.node.args.args)]
        return names[1:] if names[:1] in (["self"], ["cls"]) else names

    def yields(self) -> bool:
        return any(isinstance(x, (ast.Yield, ast.YieldFrom)) for x in own_nodes(self.node))

    def defaults(self) -> dict[str, ast.expr]:
        found = self.node.args
        positional = [*found.posonlyargs, *found.args][::-1]
        pairs = [
            *zip(positional, found.defaults[::-1], strict=False),
            *zip(found.kwonlyargs, found.kw_defaults, strict=True),
        ]
        return {one.arg: default for one, default in pairs if default is not None}

    def defaults_to_none(self) -> set[str]:
        return {name for name, default in self.defaults().items() if is_none(default)}

    def full_name(self, node: ast.expr) -> str:
        """A dotted name as it was imported: "torch.nn.Linear" for `nn.Linear`."""
        first, dot, rest = dotted_name(node).partition(".")
        return self.imports.get(first, first) + dot + rest

    def decorators(self) -> list[str]:
        return [self.full_name(one) for one in self.node.decorator_list]

    def is_test(self) -> bool:
        return self.name.startswith(("test_", "Test")) or self.node.name.startswith("test_")

    def may_be_recorded(self) -> bool:
        """False for tests, and for special methods such as `__getattr__`."""
        name = self.node.name
        is_special = name.startswith("__") and name.endswith("__") and name not in _SPECIAL_METHODS
        return not (is_special or self.is_test() or any(map(_NEVER_RUNS.match, self.decorators())))

    def has_contract(self) -> bool:
        """Whether it or its class is declared by a decorator, or an annotation has a spec."""
        is_entry = self.node.name in ("forward", "call", "update_state", *_SPECIAL_METHODS[1:])
        of_class = self.owner.decorator_list if self.owner and is_entry else []
        if any(_CONTRACTS.match(self.full_name(x)) for x in (*self.node.decorator_list, *of_class)):
            return True
        hints = filter(None, [*(one.annotation for one in self.parameters), self.node.returns])
        names = (x for hint in hints for x in ast.walk(hint) if isinstance(x, ast.Name))
        return any(_SPEC_IN_ANNOTATION.match(self.full_name(name) + ".") for name in names)

    def why_not_wrapped(self) -> str:
        """Why a decorator, the recorder's or a contract, would harm it; or else ""."""
        compilers = (*(f"{name}." for name in tracing.SOURCE_COMPILERS), tracing.SCRIPT_COMPILER)
        if any(name.startswith(compilers) for name in self.decorators()):
            return "its compiler takes it only as it was written"
        if _READS_ITS_CALLER & words_in(self.node):
            return "it looks at the frame of its caller"
        return ""


def definitions_in(tree: ast.Module) -> list[Definition]:
    return list(_beneath(tree, "", None, None, _imports(tree)))


def _beneath(
    node: ast.AST,
    prefix: str,
    owner: ast.ClassDef | None,
    outer: FunctionNode | None,
    imports: dict[str, str],
) -> Iterator[Definition]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FunctionNode):
            yield Definition(child, prefix + child.name, owner, outer, imports)
            yield from _beneath(child, f"{prefix}{child.name}.", None, child, imports)
        elif isinstance(child, ast.ClassDef):
            yield from _beneath(child, f"{prefix}{child.name}.", child, outer, imports)
        elif not isinstance(child, ast.expr):
            yield from _beneath(child, prefix, owner, outer, imports)


def _imports(tree: ast.Module) -> dict[str, str]:
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update({one.asname: one.name for one in node.names if one.asname})
        elif isinstance(node, ast.ImportFrom):
            found.update({x.asname or x.name: f"{node.module}.{x.name}" for x in node.names})
    return found


def dotted_name(node: ast.expr) -> str:
    """The name that an expression refers to or calls, such as "torch.no_grad"; or else ""."""
    if isinstance(node, ast.Call):
        return dotted_name(node.func)
    if isinstance(node, ast.Attribute):
        return f"{dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.expr) -> str:
    return dotted_name(node).rpartition(".")[2]


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def words_in(node: ast.AST) -> set[str]:
    """All the names and attributes that are used beneath `node`."""
    return {getattr(x, "id", None) or getattr(x, "attr", "") for x in ast.walk(node)}


def own_nodes(function: FunctionNode) -> Iterator[ast.AST]:
    """The nodes of a function's body, without those of the functions and classes in it."""
    waiting: list[ast.AST] = list(function.body)
    while waiting:
        node = waiting.pop()
        if not isinstance(node, (FunctionNode, ast.Lambda, ast.ClassDef)):
            yield node
            waiting += ast.iter_child_nodes(node)
