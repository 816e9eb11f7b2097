"""Following the shapes of a function's arguments through its source.

The code is never run. This finds the names that it gives to sizes, the sizes that it needs to be
equal, and the shape of its result.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from tensor_contracts.infer.code import operations, resizing
from tensor_contracts.infer.code.definitions import Definition, is_none, last_name, words_in
from tensor_contracts.infer.code.layers import ARITHMETIC, Layers
from tensor_contracts.infer.code.operations import OPERATIONS, Arguments, broadcast
from tensor_contracts.infer.code.patterns import Patterns
from tensor_contracts.infer.code.symbols import (
    Evidence,
    Repeated,
    Shaped,
    combine,
    is_read,
    is_size,
)
from tensor_contracts.spec.sizes import Operation, Size, names_in

_WITH_A_PATTERN = ("rearrange", "reduce", "repeat", "einsum")
_JOINS = ("cat", "concat", "concatenate", "stack")
_CONTAINERS = ("Sequential", "Functional")


class Reading(NamedTuple):
    evidence: Evidence
    result: Any  # a `Shaped`, a list or dict of values, or `None`
    words: set[str]  # the names that the function uses
    may_change_width: bool = False  # by way of layers that could not be followed


def read_stock_layer(kind: str, arguments: dict[str, Any], paths: Collection[str]) -> Reading:
    """A framework's own layer is known by its class and its widths. Its source is not read."""
    found = Evidence()
    layers = Layers(None, paths, found)
    layers.note_stock(kind)
    first, state, *_ = *arguments.values(), None, None
    result = layers.apply("self", first, state)
    return Reading(found, result if result is not first else None, set(), kind in _CONTAINERS)


def read_function(
    definition: Definition | None, arguments: dict[str, Any], paths: Collection[str]
) -> Reading:
    """`arguments` have symbols for their axes, and `paths` are the numbers that were recorded."""
    found = Evidence()
    if definition is None:
        return Reading(found, None, set())
    found.resizes = resizing.resizes(definition.node.name)
    found.selects = resizing.selects(definition.node.name)
    reader = _Reader(definition, arguments, paths, found)
    with contextlib.suppress(RecursionError):  # an expression of hundreds of terms
        reader.run(definition.node.body)
    result = functools.reduce(found.either, reader.results) if reader.results else None
    return Reading(found, result, words_in(definition.node), reader.layers.is_told_its_output)


class _Own(NamedTuple):
    """`self`, or an attribute of it that is no number."""

    path: str


class _Reader:
    def __init__(
        self,
        definition: Definition,
        values: dict[str, Any],
        paths: Collection[str],
        found: Evidence,
    ) -> None:
        self.results: list[Any] = []
        self._paths, self._found = paths, found
        self.layers, self._patterns = Layers(definition.owner, paths, found), Patterns(found)
        self._values = {**{x: f"{{{x}}}" for x in paths if x.isidentifier()}, **values}
        self._values["self"] = _Own("self")
        self._branches = 0  # how many lie around the current statement
        self._kept: dict[str, str] = {}  # how many rows a mask keeps, by its source

    def run(self, statements: list[ast.stmt]) -> bool:
        """Read the statements, and say whether the code goes on after them."""
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
            value = self.value(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, value)
        elif isinstance(node, ast.AugAssign):
            self._assign(node.target, self.value(ast.BinOp(node.target, node.op, node.value)))
        elif isinstance(node, ast.Return):
            if node.value is not None and not is_none(node.value):
                self.results.append(self.value(node.value))
        elif isinstance(node, ast.Assert):
            self._insist(node.test, ast.Eq, ast.And)
        elif isinstance(node, ast.If):
            if isinstance(node.body[0], ast.Raise):
                self._insist(node.test, ast.NotEq, ast.Or)
            return self._branch(node.body, node.orelse)
        elif isinstance(node, (ast.For, ast.While)):
            if isinstance(node, ast.For):
                self._assign(node.target, None)
            self._branch(node.body, [])
        elif isinstance(node, (ast.With, ast.Try)):
            return self.run(node.body) or isinstance(node, ast.Try)
        elif isinstance(node, ast.Expr):
            value = self.value(getattr(node.value, "value", None) or node.value)
            self.results += [value] if isinstance(node.value, ast.Yield) else []
        return not isinstance(node, (ast.Return, ast.Raise))

    def _branch(self, *blocks: list[ast.stmt]) -> bool:
        before, ends = self._values, []
        self._branches += 1
        for block in blocks:
            self._values = dict(before)
            ends += [self._values] if self.run(block) else []
        self._branches -= 1
        self._values = ends[0] if ends else before
        for other in ends[1:]:
            for name, value in other.items():
                self._values[name] = self._found.either(self._values.get(name, value), value)
        return bool(ends)

    def _insist(self, test: ast.expr, operator: type, joiner: type) -> None:
        """Take note of the equalities that the function insists on in every call."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, joiner):
            for part in test.values:
                self._insist(part, operator, joiner)
        elif isinstance(test, ast.Compare) and isinstance(test.ops[0], operator):
            sides = [self.value(test.left), self.value(test.comparators[0])]
            left, right = (side if isinstance(side, list) else [side] for side in sides)
            for pair in zip(left, right, strict=False) if not self._branches else ():
                self._found.equate(*pair)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id] = value
            self._found.name(value, target.id)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part, item in zip(target.elts, _unpacked(target.elts, value), strict=True):
                self._assign(part.value if isinstance(part, ast.Starred) else part, item)

    def value(self, node: Any) -> Any:
        """The value of an expression, by the method that is named after its kind of node."""
        try:
            value = getattr(self, f"_{type(node).__name__.lower()}", lambda node: None)(node)
        except LookupError:
            return None
        if isinstance(value, Shaped) and value.sure:
            self._found.keep_apart(value.axes)
        return value

    def _name(self, node: ast.Name) -> Any:
        return self._values.get(node.id)

    def _constant(self, node: ast.Constant) -> Any:
        return node.value if type(node.value) is int else None

    def _tuple(self, node: Any) -> Any:
        values: list[Any] = []
        for part in node.elts:
            spread = self.value(part.value) if isinstance(part, ast.Starred) else [self.value(part)]
            if not isinstance(spread, list):
                raise LookupError(part)
            values += spread
        return values

    _list = _tuple

    def _dict(self, node: ast.Dict) -> Any:
        pairs = zip(node.keys, node.values, strict=True)
        return {key.value: self.value(x) for key, x in pairs if isinstance(key, ast.Constant)}

    def _ifexp(self, node: ast.IfExp) -> Any:
        return self._found.either(self.value(node.body), self.value(node.orelse))

    def _unaryop(self, node: ast.UnaryOp) -> Any:
        value = self.value(node.operand)
        if is_size(value):
            return combine("-", 0, value) if isinstance(node.op, ast.USub) else None
        return value if isinstance(value, Shaped) else None

    def _binop(self, node: ast.BinOp) -> Any:
        left, right = self.value(node.left), self.value(node.right)
        if isinstance(node.op, ast.MatMult):
            return operations.matmul(self._found, left, right)
        if is_size(left) and is_size(right):
            return combine(ARITHMETIC[type(node.op)], left, right)
        if isinstance(left, list) and isinstance(right, list) and isinstance(node.op, ast.Add):
            return left + right
        return broadcast(self._found, left, right)

    def _compare(self, node: ast.Compare) -> Any:
        both = broadcast(self._found, self.value(node.left), self.value(node.comparators[0]))
        return both and replace(both, is_mask=True)

    def _attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        if isinstance(owner, _Own):
            return self._own(f"{owner.path}.{node.attr}")
        if isinstance(owner, Shaped) and node.attr in ("T", "mT"):
            return OPERATIONS[node.attr](self._found, owner, Arguments([], {}))
        if isinstance(owner, Shaped) and node.attr == "shape":
            return self._shape_of(owner)
        if isinstance(owner, Repeated) and node.attr in ("values", "indices"):
            return owner.item
        return owner.get(node.attr) if isinstance(owner, dict) else None

    def _own(self, path: str) -> Any:
        return f"{{{path}}}" if path in self._paths else _Own(path)

    def _shape_of(self, x: Any) -> list[Any] | None:
        if not isinstance(x, Shaped) or not x.has_rank:
            return None
        return list(x.axes) if x.sure else [self._found.unknown() for _ in x.axes]

    def _subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.value(node.value), node.slice
        if isinstance(owner, Shaped):
            return self._indexed(owner, key.elts if isinstance(key, ast.Tuple) else [key])
        if isinstance(owner, dict):
            return owner.get(key.value) if isinstance(key, ast.Constant) else None
        if isinstance(key, ast.Slice) and isinstance(owner, list):
            ends = [(end, self.value(end)) for end in (key.lower, key.upper, key.step)]
            if all(end is None or (type(at) is int) for end, at in ends) and ends[2][1] != 0:
                return owner[slice(*(at for _, at in ends))]
        if owner is None:  # it may be a tensor, or a list that becomes one
            for cut in getattr(key, "elts", [key]):
                if isinstance(cut, ast.Slice):
                    self._sliced(self._found.unknown(), cut)
        at = self.value(key)
        if isinstance(owner, _Own) and type(at) is int:
            return self._own(f"{owner.path}[{at}]")
        if isinstance(owner, Repeated):
            return owner.item
        return owner[at] if isinstance(owner, list) and type(at) is int else None

    def _indexed(self, x: Shaped, keys: list[ast.expr]) -> Shaped:
        dots = [isinstance(key, ast.Constant) and key.value is ... for key in keys]
        adds = [is_none(key) or last_name(key) == "newaxis" for key in keys]
        skipped = len(x.axes) - len(keys) + sum(dots) + sum(adds)
        if skipped < 0 or not (x.has_rank or dots[0]):
            raise LookupError(keys)
        rest = list(x.axes)
        axes: list[Any] = []
        for key, is_dots, is_new in zip(keys, dots, adds, strict=True):
            if is_dots:
                axes, rest = axes + rest[:skipped], rest[skipped:]
            elif is_new:
                axes.append(1)
            elif isinstance(key, ast.Slice):
                axes.append(self._sliced(rest.pop(0), key))
            elif is_size(index := self.value(key)):
                rest.pop(0)
            elif isinstance(index, Shaped) or not axes:
                taken = self._taken(key, index)
                is_sure = x.sure and len(keys) == 1 and isinstance(index, Shaped) and index.sure
                is_sure = is_sure and not (index.is_mask and len(index.axes) != 1)
                return replace(x, axes=(*axes, *taken, *rest[1:]), sure=is_sure)
            else:  # most likely the counter of a loop
                x, rest = replace(x, sure=False), rest[1:]
        return x.with_axes(axes + rest)

    def _taken(self, key: ast.expr, index: Any) -> tuple[Any, ...]:
        """The axes that stand for one that is indexed by a mask, or by a tensor of indices."""
        if isinstance(index, Shaped) and index.sure and index.is_whole and not index.is_mask:
            return index.axes
        self._found.selects |= isinstance(index, Shaped) and index.is_mask
        return (self._kept.setdefault(ast.unparse(key), self._found.free()),)

    def _sliced(self, size: Any, cut: ast.Slice) -> Any:
        start = 0 if cut.lower is None else self.value(cut.lower)
        stop = size if cut.upper is None else self.value(cut.upper)
        if cut.step is not None:
            return self._found.decided()
        if (start, stop) in ((0, 1), (-1, size)):
            return 1
        if type(stop) is int and stop < 0:
            stop = combine("-", size, -stop)
        elif cut.upper is not None and is_size(stop) and all(map(is_read, names_in(stop))):
            stop = None  # a limit, which may lie past the last entry
        if not (is_size(start) and is_size(stop)) or _is_negative(start):
            self._found.resizes = True
            return self._found.free(size)
        return combine("-", stop, start)

    def _call(self, node: ast.Call) -> Any:
        name, found = last_name(node), self._found
        args = self._tuple(ast.Tuple(node.args))
        keywords = {one.arg: self.value(one.value) for one in node.keywords if one.arg}
        receiver = self.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        layer: Any
        if isinstance(receiver, _Own):
            layer = _Own(f"{receiver.path}.{name}")
        else:
            layer = None if isinstance(node.func, ast.Attribute) else self.value(node.func)
        first, second = [*args, *keywords.values(), None, None][:2]
        if isinstance(layer, _Own):
            found.selects |= resizing.selects(name)
            return self.layers.apply(layer.path, first, second)
        if isinstance(node.func, ast.Call) and name[:1].isupper():
            return self.layers.apply_new(node.func, first)
        texts = [x.value for x in node.args if isinstance(x, ast.Constant) and type(x.value) is str]
        if name in _WITH_A_PATTERN and texts:
            tensors = [
                x
                for x, at in zip(args, node.args, strict=False)
                if not isinstance(at, ast.Constant)
            ]
            return self._patterns.apply(texts[0], tensors, keywords)
        if name in operations.MAKERS:
            return operations.made(found, Arguments(args, keywords).sequence("size", "shape"))
        if isinstance(receiver, dict) and name in ("get", "pop") and texts:
            return receiver.get(texts[0])
        x, *rest = [receiver, *args] if isinstance(receiver, Shaped) else args or [None]
        is_collected = x == [] or any(isinstance(one, ast.ListComp) for one in node.args[:1])
        found.collects |= is_collected and name in (*_JOINS, "array", "tensor")
        if isinstance(x, list) and name in _JOINS:
            return operations.joined(
                found, x, Arguments(rest, keywords).axis(0, 0), name == "stack"
            )
        if name in ("size", "shape", "len"):
            shape, axis = self._shape_of(x), Arguments(rest, keywords).axis(0)
            axis = 0 if name == "len" else axis
            return shape[axis] if shape and type(axis) is int else None if rest else shape
        if name == "squeeze" and not (rest or keywords) and (isinstance(x, Shaped) or not args):
            return Shaped((), has_rank=False, is_squeezed=True)
        if resizing.selects(name):
            found.selects = True
            return None
        if resizing.resizes(name):
            found.resizes |= not isinstance(x, Shaped)
            call = Arguments(rest, keywords)
            return resizing.resized(found, name, x, call) if isinstance(x, Shaped) else None
        if isinstance(x, Shaped) and name in ("topk", "top_k"):
            return resizing.top(found, x, Arguments(rest, keywords))
        if isinstance(x, Shaped) and name in OPERATIONS:
            return OPERATIONS[name](found, x, Arguments(rest, keywords))
        if keywords and not args and (name[:1].isupper() or name == "dict"):
            return keywords  # a dataclass, such as a model's output
        return replace(x, sure=False) if isinstance(x, Shaped) else None


def _is_negative(size: Size) -> bool:
    """Whether it counts from the end, and so may reach past the first entry."""
    if isinstance(size, Operation):
        return size.operator == "-" and (size.left == 0 or _is_negative(size.left))
    return isinstance(size, int) and size < 0


def _unpacked(targets: list[ast.expr], value: Any) -> list[Any]:
    """The value of each target of `a, *b, c = value`."""
    if isinstance(value, Repeated):
        return [value.item] * len(targets)
    values = list(value) if isinstance(value, list) else []
    starred = [at for at, target in enumerate(targets) if isinstance(target, ast.Starred)]
    if starred and isinstance(value, list) and len(values) >= len(targets) - 1:
        end = starred[0] + len(values) - len(targets) + 1
        values[starred[0] : end] = [values[starred[0] : end]]
    return values if len(values) == len(targets) else [None] * len(targets)
