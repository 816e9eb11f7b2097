"""What a function may take or give on the paths that the recorded run did not go down."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Iterator

from tensor_contracts.backends import registry
from tensor_contracts.infer.code.definitions import (
    Definition,
    is_none,
    last_name,
    own_nodes,
    words_in,
)
from tensor_contracts.infer.code.operations import MAKERS, OPERATIONS

Path = tuple[Hashable, ...]
"""A parameter's name or "return", and then the keys and positions that lead into the value."""

_OFTEN_NONE = re.compile(r"mask$|att\w+_weights$")  # with no padding, or with a fused kernel
_NO_TENSORS = {"int", "float", "bool", "str", "list", "tuple", "dict", "List", "Tuple", "Dict"}
_TO_A_SCALAR = {"mean", "sum", "reduce_mean", "reduce_sum"}


def may_be_none(definition: Definition) -> set[Path]:
    """The places where the code or its annotations allow for `None`, or for a missing key."""
    nodes = list(own_nodes(definition.node))
    found: set[Path] = set()
    for parameter in definition.parameters:
        found.update(_allowed_by(parameter.annotation, (parameter.arg,)))
    found.update(_allowed_by(definition.node.returns, ("return",)))
    tested = {
        ast.unparse(x.left)
        for x in nodes
        if isinstance(x, ast.Compare) and is_none(x.comparators[0])
    }
    found.update((name,) for name in tested)
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            if node.func.attr in ("get", "pop"):
                found.add((ast.unparse(node.func.value), getattr(node.args[0], "value", None)))
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            found.add((ast.unparse(node.comparators[0]), getattr(node.left, "value", None)))
    nothing = definition.defaults_to_none() | {
        target.id
        for node in nodes
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None
        for target in _set_to_none(getattr(node, "targets", None) or [node.target], node.value)  # type: ignore[union-attr]
    }
    passed_on = set(filter(_OFTEN_NONE.search, _only_passed_on(definition, nodes)))
    found.update((name,) for name in passed_on)
    nothing |= passed_on
    returned = list(_returned(nodes))
    for value in returned:
        found.update(_none_in(value, ("return",), nothing))
    names = {value.id for value in returned if isinstance(value, ast.Name)}
    for node in (x for branch in nodes if isinstance(branch, ast.If) for x in ast.walk(branch)):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) in names and isinstance(node.slice, ast.Constant):
                found.add(("return", node.slice.value))
    dicts = [
        {getattr(k, "value", None) for k in x.keys} for x in returned if isinstance(x, ast.Dict)
    ]
    found.update(
        ("return", key) for keys in dicts for key in keys if not all(key in x for x in dicts)
    )
    return found


def _only_passed_on(definition: Definition, nodes: list[ast.AST]) -> set[str]:
    """The variables that are handed to other functions or returned, and not computed with."""
    handed: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Call) and last_name(node) not in OPERATIONS:
            # A framework's function computes with its first argument.
            package = definition.full_name(node).partition(".")[0]
            is_of_a_framework = any(package in x.packages for x in registry.FRAMEWORKS.values())
            handed += [*node.args[is_of_a_framework:], *(one.value for one in node.keywords)]
        elif isinstance(node, ast.Return) and node.value is not None:
            handed += getattr(node.value, "elts", [node.value])
    computed = [
        target
        for node in nodes
        if isinstance(node, ast.Assign)
        if not isinstance(node.value, ast.Call) or last_name(node.value) in {*OPERATIONS, *MAKERS}
        for target in node.targets
    ]
    loaded = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
    used = {last_name(x) for x in (*computed, *(name for name in loaded if name not in handed))}
    return {name.id for name in loaded} - used


def _allowed_by(hint: ast.expr | None, path: Path) -> Iterator[Path]:
    if isinstance(hint, ast.BinOp):
        yield from (x for side in (hint.left, hint.right) for x in _allowed_by(side, path))
    elif isinstance(hint, ast.Subscript):
        name = last_name(hint.value).lower()
        for at, part in enumerate(getattr(hint.slice, "elts", [hint.slice])):
            if name in ("optional", "union", "tuple"):
                yield from _allowed_by(part, (*path, at) if name == "tuple" else path)
        yield from [path] if name == "optional" else []
    elif is_none(hint):
        yield path


def _set_to_none(targets: list[ast.expr], value: ast.expr) -> Iterator[ast.Name]:
    for target in targets:
        for option in _options(value):
            if isinstance(target, ast.Name) and is_none(option):
                yield target
            elif isinstance(target, ast.Tuple) and isinstance(option, ast.Tuple):
                for part, item in zip(target.elts, option.elts, strict=False):
                    yield from _set_to_none([part], item)


def _options(value: ast.expr) -> Iterator[ast.expr]:
    if isinstance(value, ast.IfExp):
        yield from (*_options(value.body), *_options(value.orelse))
    else:
        yield value


def _returned(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    kind = ast.Yield if any(isinstance(node, ast.Yield) for node in nodes) else ast.Return
    for node in nodes:
        if isinstance(node, (ast.Yield, ast.Return)) and isinstance(node, kind):
            yield from _options(node.value or ast.Constant(None))


def _none_in(value: ast.expr, path: Path, nothing: set[str]) -> Iterator[Path]:
    for option in _options(value):
        if is_none(option) or (isinstance(option, ast.Name) and option.id in nothing):
            yield path
        elif isinstance(option, ast.Tuple):
            for at, item in enumerate(option.elts):
                yield from _none_in(item, (*path, at), nothing)
        elif isinstance(option, ast.Dict):
            for key, item in zip(option.keys, option.values, strict=True):
                yield from _none_in(item, (*path, getattr(key, "value", None)), nothing)


def may_give_more(definition: Definition, seen: set[int | str]) -> bool:
    """Whether a `return` gives another kind of result than those that were `seen`.

    A kind is the length of a tuple, "fields", "scalar", or "other".
    """
    nodes = list(own_nodes(definition.node))
    returned = [value for value in _returned(nodes) if not is_none(value)]
    names = {value.id for value in returned if isinstance(value, ast.Name)}
    for node in (x for branch in nodes if isinstance(branch, ast.If) for x in ast.walk(branch)):
        grows = isinstance(node, (ast.AugAssign, ast.Assign)) and names & words_in(node)
        value = getattr(node, "value", None)
        added = value.right if isinstance(value, ast.BinOp) else value
        if (
            grows
            and isinstance(added, ast.Tuple)
            and (added is not value or isinstance(node, ast.AugAssign))
        ):
            return any(type(kind) is int for kind in seen)
    kinds = set(map(_kind, returned))
    plain = {kind for kind in kinds if kind != "other"}
    if len(kinds) < 2 or len(seen) >= len(kinds):
        return False
    if not plain <= seen:
        return True
    # What else is returned may well be of the same kind, if it is the result of a call.
    return any(_kind(value) == "other" and not isinstance(value, ast.Call) for value in returned)


def _kind(value: ast.expr) -> int | str:
    if isinstance(value, ast.Tuple) and not any(isinstance(x, ast.Starred) for x in value.elts):
        return len(value.elts)
    if isinstance(value, ast.Dict):
        return "fields"
    if isinstance(value, ast.Call) and last_name(value) in _TO_A_SCALAR and not value.keywords:
        is_function = bool(value.args) and not isinstance(
            value.args[0], (ast.Constant, ast.UnaryOp)
        )
        return "scalar" if len(value.args) == is_function else "other"
    return "other"


def may_be_no_tensor(definition: Definition) -> set[str]:
    """The parameters whose default or annotation allows for more than tensors and `None`."""
    found = {name for name, default in definition.defaults().items() if not is_none(default)}
    for parameter in definition.parameters:
        if parameter.annotation and _NO_TENSORS & set(
            map(last_name, _members(parameter.annotation))
        ):
            if len([x for x in _members(parameter.annotation) if not is_none(x)]) > 1:
                found.add(parameter.arg)
    return found


def _members(hint: ast.expr) -> list[ast.expr]:
    if isinstance(hint, ast.BinOp):
        return [*_members(hint.left), *_members(hint.right)]
    if isinstance(hint, ast.Subscript) and last_name(hint.value) in ("Union", "Optional"):
        return [x for part in getattr(hint.slice, "elts", [hint.slice]) for x in _members(part)]
    return [hint.value if isinstance(hint, ast.Subscript) else hint]


def unpacked_parameters(definition: Definition) -> set[str]:
    """The names that the code unpacks, as in `x, y = batch`, and so expects to have one length."""
    return {name for name, _ in _unpackings(definition)}


def _unpackings(definition: Definition) -> Iterator[tuple[str, list[ast.expr]]]:
    for node in own_nodes(definition.node):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
            if isinstance(target := node.targets[0], (ast.Tuple, ast.List)):
                yield node.value.id, target.elts


def names_of_places(definition: Definition) -> dict[Path, str]:
    """The variables that arguments are unpacked into, and those that are returned, by place."""
    found: dict[Path, str] = {
        (name, at): last_name(target)
        for name, targets in _unpackings(definition)
        for at, target in enumerate(targets)
    }
    for value in _returned(list(own_nodes(definition.node))):
        items = {("return", at): x for at, x in enumerate(getattr(value, "elts", ()))}
        pairs: list[tuple[Path, ast.expr]] = [(("return",), value), *items.items()]
        found.update({path: last_name(x) for path, x in pairs if last_name(x)})
    return found
