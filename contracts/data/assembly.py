"""Making one batch: each part of the samples is taken as a column, and stacked."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

from tensor_contracts.backends.lookup import backend_of, describe
from tensor_contracts.backends.stacking import stacker
from tensor_contracts.data.padding import Padding, fill_at, holds
from tensor_contracts.enforce import containers
from tensor_contracts.enforce.matcher import FITS, closeness
from tensor_contracts.spec import nodes
from tensor_contracts.spec.nodes import ANYTHING, Node, TensorSpec
from tensor_contracts.spec.sizes import Size

_dtype, _shape = operator.attrgetter("dtype"), operator.attrgetter("shape")


class Level(NamedTuple):
    """An `Each`, whose items have been laid end to end in the columns beneath it."""

    lengths: list[int]
    to: int | None  # None where they stay in lists


Trail = tuple[Any, ...]
"""The way to a column: ("item", key), ("attribute", name) and `Level`s."""


class Disagreement(NamedTuple):
    """A column that cannot be stacked. `found` has `what` of each of its values."""

    what: str  # type, keys, length, rank, size, dtype, device, fill, excess or unstackable
    trail: Trail
    found: list[Any]
    size: Size | None = None
    axis: int | None = None  # None for the length of a sequence
    allowed: Any = None


class Assembly:
    """`uniform` stays true while the values of each column are of one type."""

    def __init__(self, padding: Padding, sizes: Mapping[str, Any]) -> None:
        self.padding, self.sizes, self.stacker = padding, sizes, stacker()
        self.disagreements: list[Disagreement] = []
        self.uniform = True

    def _refuse(self, *details: Any) -> None:
        self.disagreements.append(Disagreement(*details))

    def gather(self, node: Node, column: Sequence[Any], trail: Trail, fill: Any) -> Any:
        if not column:
            return self._from_nothing(node, trail, fill)
        first = column[0]
        kind, one_type = _kind(type(first)), len(set(map(type, column))) == 1
        if type(node) is not TensorSpec and node is not ANYTHING:
            node = _option(node, next((value for value in column if value is not None), None))
        if not one_type:
            self.uniform = False
            if any(_kind(type(value)) != kind for value in column):
                return self._mixed(node, column, trail)
        if kind == "tensor":
            return self._tensors(node, column, trail, fill, one_type)
        if isinstance(node, nodes.Every) and kind != "mapping":
            return self._every(node, column, trail, fill)
        if kind == "mapping":
            return self._mappings(node, column, trail, fill)
        if isinstance(node, nodes.Fields) or kind == "record":
            return self._records(node, column, trail, fill)
        if kind == "sequence":
            return self._sequences(node, column, trail, fill)
        if first is None and node is not ANYTHING:
            return None
        if kind == "text" or self._in_lists(node, trail):
            return self._regroup(column, trail, fill)
        try:
            return self._regroup(self.stacker.other(column), trail, fill)
        except TypeError:
            return self._refuse("unstackable", trail, list(column))

    def _in_lists(self, node: Node, trail: Trail) -> bool:
        ragged = isinstance(node, TensorSpec) and "ragged" in self._roles(node)
        return ragged or any(type(step) is Level and step.to is None for step in trail)

    def _mixed(self, node: Node, column: Sequence[Any], trail: Trail) -> Any:
        if isinstance(node, TensorSpec) and "ragged" in self._roles(node):
            kept = [None if value is None else self.stacker.convert(value) for value in column]
            return self._regroup(kept, trail, 0)
        return self._refuse("type", trail, list(column))

    def _roles(self, spec: TensorSpec) -> list[str | None]:
        return [self.padding.role(axis.size) for axis in spec.axes]

    def _tensors(
        self, node: Node, column: Sequence[Any], trail: Trail, fill: Any, one_type: bool
    ) -> Any:
        is_number = not hasattr(column[0], "dtype")
        if not (one_type and (is_number or len(set(map(_dtype, column))) == 1)):
            dtypes = [_facts(value).dtype for value in column]
            if len(set(dtypes)) > 1:
                self._refuse("dtype", trail, dtypes)
        varies = self.padding.pad or self.padding.ragged
        try:
            if not one_type:
                column = list(map(self.stacker.convert, column))
            if varies and isinstance(node, TensorSpec) and any(roles := self._roles(node)):
                stacked = self._uneven(node, roles, column, trail, fill)
            else:
                stacked = self.stacker.stack(column)
        except (RuntimeError, ValueError, TypeError):
            if self._compare(node, column, trail):
                raise
            return None
        return None if stacked is None else self._regroup(stacked, trail, fill)

    def _compare(self, node: Node, column: Sequence[Any], trail: Trail) -> bool:
        """Whether the tensors agree in all that they must."""
        facts, before = list(map(_facts, column)), len(self.disagreements)
        if len({len(one.shape) for one in facts}) > 1:
            self._refuse("rank", trail, [one.shape for one in facts])
            return False
        sizes = _sizes_by_axis(node, len(facts[0].shape))
        in_lists = "ragged" in map(self.padding.role, sizes)
        for axis, found in enumerate(zip(*(one.shape for one in facts), strict=True)):
            free = self.padding.role(sizes[axis]) or (in_lists and sizes[axis] is None)
            if not free and len(set(found)) > 1:
                self._refuse("size", trail, list(found), sizes[axis], axis, len(sizes))
        if len({one.device for one in facts}) > 1:
            self._refuse("device", trail, [str(one.device) for one in facts])
        elif facts[0].dtype in ("string", "object") and len(self.disagreements) == before:
            self._refuse("unstackable", trail, list(column))
        return len(self.disagreements) == before

    def _uneven(
        self, spec: TensorSpec, roles: list[Any], column: Sequence[Any], trail: Trail, fill: Any
    ) -> Any:
        if backend_of(column[0]).name != "torch":
            column = list(map(self.stacker.convert, column))
        shapes = list(map(_shape, column))
        by_axis = list(zip(*shapes, strict=True))
        sizes, to, cut = _sizes_by_axis(spec, len(by_axis)), [], False
        in_lists, devices_differ = "ragged" in roles, not getattr(column[0], "is_cpu", True)
        for axis, (size, found) in enumerate(zip(sizes, by_axis, strict=True)):
            role, longest = self.padding.role(size), max(found)
            if (devices_differ or role is None and min(found) != longest) and not self._compare(spec, column, trail):
                return None
            length = self._length(size, found, trail, axis) if role == "pad" else None
            cut |= length is not None and longest > length
            to.append(length if in_lists or length is not None else longest)
        if cut:
            if not self.padding.truncate:
                return None
            column = [value[tuple(map(slice, to))] for value in column]
            shapes = list(map(_shape, column))
        if "pad" in roles and not self._can_fill(column[0], fill, trail):
            return None
        if not in_lists:
            return self.stacker.pad(column, shapes, tuple(to), fill)  # type: ignore[arg-type]
        if "pad" not in roles:
            return list(column)
        own = (tuple(n if t is None else t for n, t in zip(s, to, strict=True)) for s in shapes)
        return [
            self.stacker.pad([value], [shape], full, fill)[0]
            for value, shape, full in zip(column, shapes, own, strict=True)
        ]

    def _length(self, size: Any, found: Sequence[int], trail: Trail, axis: int | None) -> int:
        """What a padded size goes to."""
        longest, fixed = max(found), self.padding.length(size, self.sizes)
        if fixed is not None and longest > fixed and not self.padding.truncate:
            self._refuse("excess", trail, list(found), size, axis, fixed)
        return longest if fixed is None else fixed

    def _can_fill(self, tensor: Any, fill: Any, trail: Trail) -> bool:
        if type(fill) is int and fill == 0 or holds(dtype := _facts(tensor).dtype, fill):
            return True
        self._refuse("fill", trail, [dtype], None, None, fill)
        return False

    def _every(self, node: nodes.Every, column: Sequence[Any], trail: Trail, fill: Any) -> Any:
        lengths, role = list(map(len, column)), self.padding.role(node.length)
        to = None if role == "ragged" else max(lengths)
        if role == "pad":
            to = self._length(node.length, lengths, trail, None)
            if max(lengths) > to:
                column = [list(islice(items, to)) for items in column]
                lengths = list(map(len, column))
        elif role is None and min(lengths) != to:
            self._refuse("length", trail, lengths, node.length)
        items = list(chain.from_iterable(column))
        return self.gather(node.item, items, (*trail, Level(lengths, to)), fill)

    def _regroup(self, rows: Any, trail: Trail, fill: Any) -> Any:
        """Give each `Each` on the trail its axis, from the innermost."""
        for level in reversed(trail):
            if type(level) is not Level or self.disagreements and self._hopeless():
                continue
            if level.to is None or not hasattr(rows, "shape"):
                rows = [rows[a:b] for a, b in pairwise(accumulate(level.lengths, initial=0))]
            elif min(level.lengths, default=0) == level.to or self._can_fill(rows, fill, trail):
                rows = self.stacker.regroup(rows, level.lengths, level.to, fill)
        return rows

    def _hopeless(self) -> bool:
        return any(one.what != "dtype" for one in self.disagreements)

    def _mappings(self, node: Node, column: Sequence[Any], trail: Trail, fill: Any) -> Any:
        first = column[0]
        keys, declared = first.keys(), dict(node.fields) if isinstance(node, nodes.Fields) else {}
        rest = node.item if isinstance(node, nodes.Every) else ANYTHING
        try:
            columns = {key: [value[key] for value in column] for key in keys}
            same = len(set(map(len, column))) == 1
        except KeyError:
            same = False
        if not same:
            every = dict.fromkeys(chain.from_iterable(column))
            for key in every:
                if key not in declared and not all(key in value for value in column):
                    return self._refuse("keys", (*trail, ("item", key)), [key in v for v in column])
            columns = {key: [value.get(key) for value in column] for key in every}
        parts = {
            key: self.gather(declared.get(key, rest), part, (*trail, ("item", key)), fill_at(fill, key))
            for key, part in columns.items()
        }
        if type(first) is dict:
            return parts
        try:
            if not isinstance(first, MutableMapping):
                return type(first)(parts)
            clone = copy.copy(first)
            clone.update(parts)
        except TypeError:
            return parts
        return clone

    def _records(self, node: Node, column: Sequence[Any], trail: Trail, fill: Any) -> Any:
        first = column[0]
        declared: dict[Any, Node] = dict(node.fields) if isinstance(node, nodes.Fields) else {}
        if dataclasses.is_dataclass(first):
            names = [field.name for field in dataclasses.fields(first)]
        else:
            names = list(getattr(first, "_fields", None) or getattr(first, "__dict__", declared))
        parts = {
            name: self.gather(
                declared.get(name, ANYTHING),
                [getattr(value, name, None) for value in column],
                (*trail, ("attribute", name)),
                fill_at(fill, name),
            )
            for name in names
        }
        if isinstance(first, tuple):
            return type(first)(*parts.values())
        clone = copy.copy(first)
        for name, part in parts.items():
            object.__setattr__(clone, name, part)
        return clone

    def _sequences(self, node: Node, column: Sequence[Any], trail: Trail, fill: Any) -> Any:
        first = column[0]
        try:
            columns = list(zip(*column, strict=True))
        except ValueError:
            return self._refuse("length", trail, list(map(len, column)))
        items = node.items if isinstance(node, nodes.Items) else (ANYTHING,) * len(columns)
        parts = [
            self.gather(items[i], part, (*trail, ("item", i)), fill_at(fill, i))
            for i, part in enumerate(columns)
        ]
        if isinstance(first, tuple):
            return type(first)(*parts) if hasattr(first, "_fields") else parts
        try:
            return type(first)(parts)
        except TypeError:
            return parts

    def _from_nothing(self, node: Node, trail: Trail, fill: Any) -> Any:
        """Every `Each` of the batch is empty, so only the spec tells what its items are."""
        if isinstance(node, nodes.Items):
            return [self._from_nothing(n, trail, fill_at(fill, i)) for i, n in enumerate(node.items)]
        if isinstance(node, nodes.Fields):
            return {key: self._from_nothing(n, trail, fill_at(fill, key)) for key, n in node.fields}
        if isinstance(node, nodes.Every):
            return self._from_nothing(node.item, (*trail, Level([], self._declared(node.length))), fill)
        if not isinstance(node, TensorSpec):
            return self._regroup([], trail, fill)
        names = node.dtypes.names if node.dtypes else frozenset()
        dtype = next((n for n in ("float32", "int64", *sorted(names)) if n in names), "float32")
        shape = (0, *(self._declared(axis.size) for axis in node.axes if not axis.many))
        return self._regroup(self.stacker.empty(shape, dtype), trail, fill)

    def _declared(self, size: Size | None) -> int:
        return (size is not None and self.padding.length(size, self.sizes)) or 0


@functools.lru_cache(maxsize=256)
def _kind(cls: type) -> Hashable:
    if issubclass(cls, (str, bytes)):
        return "text"
    if issubclass(cls, (int, float)) or (hasattr(cls, "shape") and hasattr(cls, "dtype")):
        return "tensor"
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, Sequence):
        return "sequence"
    return "record" if dataclasses.is_dataclass(cls) else cls


def _facts(value: Any) -> Any:
    return describe(value)


def _option(node: Node, value: Any) -> Node:
    """The part of `node` that says how `value` is laid out."""
    if isinstance(node, (nodes.Either, nodes.Both, nodes.Own)):
        return _option(max(nodes.children(node), key=lambda n: closeness(n, value, True)), value)
    if isinstance(node, nodes.Items) and isinstance(value, (tuple, list)):
        return node if len(value) == len(node.items) else ANYTHING
    if isinstance(node, nodes.Fields) and containers.is_record(value):
        return node
    fits = node != ANYTHING and (isinstance(node, TensorSpec) or closeness(node, value, True) == FITS)
    return node if fits else ANYTHING


def _sizes_by_axis(node: Node, rank: int) -> list[Size | None]:
    if not (isinstance(node, TensorSpec) and node.takes_rank(rank)):
        return [None] * rank
    run = rank - len(node.axes) + 1
    return [axis.size for axis in node.axes for _ in range(run if axis.many else 1)]
