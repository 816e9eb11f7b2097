"""Making one batch: the samples are taken apart into columns, and the structure is rebuilt."""

from __future__ import annotations

import copy
from collections.abc import MutableMapping
from itertools import chain, islice
from typing import Any

from tensor_contracts.backends.containers import parts_of
from tensor_contracts.data.batching.columns import Column, Level, Trail, kind_of
from tensor_contracts.data.batching.padding import fill_at
from tensor_contracts.data.batching.stacks import Stacks
from tensor_contracts.enforce.match import container_access, nests
from tensor_contracts.enforce.match.matcher import closeness
from tensor_contracts.spec import nodes
from tensor_contracts.spec.nodes import ANYTHING, Node, TensorSpec
from tensor_contracts.spec.sizes import Size

_WRAPPERS = (nodes.Either, nodes.Both, nodes.Own)
_PLAIN = (dict, tuple, list)


class Assembly(Stacks):
    """Makes one batch. Containers come out as from PyTorch's default collate: a tuple as a list."""

    _has_levels = False

    def gather(self, node: Node, column: Column, trail: Trail, fill: Any) -> Any:
        """The part of the batch that is made of `column`."""
        if not column:
            return self._from_nothing(node, trail, fill)
        first: Any = column[0]
        if type(first) is self.stacker.tensor and id(node) not in self.padding.varying:
            if (batch := self.stacker.stack_if_alike(column)) is not None:
                return self.regroup(batch, trail, fill) if self._has_levels else batch
        types = set(map(type, column))
        kind, one_type = kind_of(first.__class__), len(types) == 1
        if type(node) in _WRAPPERS:
            node = _option(node, next((value for value in column if value is not None), None))
        while type(node) is nodes.Leaves and nests.is_leaf(first, node.item):
            node = nodes.NOTHING if first is None else _option(node.item, first)
        if not one_type:
            self.uniform = False
            if len(set(map(kind_of, types))) > 1:
                return self._mixed(node, column, trail)
        if kind == "tensor":
            return self.regroup(self.tensors(node, column, trail, fill, one_type), trail, fill)
        if kind == "tensordict":
            return self._tensordicts(node, column, trail, fill)
        if kind == "text":
            return self.regroup(column, trail, fill)
        if type(first) not in _PLAIN and node == ANYTHING and self.stacker.has_rule_for(first):
            return self.regroup(self.stacker.stack(column), trail, fill)
        if kind == "mapping":
            return self._mappings(node, column, trail, fill)
        if type(node) is nodes.Each and container_access.is_collection(first):
            return self._each(node, column, trail, fill)
        if kind == "record" or (type(node) is nodes.Fields and container_access.is_record(first)):
            return self._records(node, column, trail, fill)
        if kind == "sequence":
            return self._sequences(node, column, trail, fill)
        if node == nodes.NOTHING:
            return None
        if any(type(step) is Level and step.to is None for step in trail):
            return self.regroup(column, trail, fill)
        return self.refuse("unstackable", trail, column)

    def _mixed(self, node: Node, column: Column, trail: Trail) -> Any:
        """Only a list has room for a sample that lacks an optional part."""
        present = [value for value in column if value is not None]
        roles = (self.padding.role(axis.size) for axis in getattr(node, "axes", ()))
        if "ragged" not in roles or any(kind_of(value.__class__) != "tensor" for value in present):
            return self.refuse("type", trail, column)
        converted = iter(self.stacker.convert(present))
        return self.regroup([None if v is None else next(converted) for v in column], trail, 0)

    def _tensordicts(self, node: Node, column: Column, trail: Trail, fill: Any) -> Any:
        """They stack by themselves, even if their parts differ. To be padded they become dicts."""
        self.uniform = False
        if any(id(part) in self.padding.varying for part in nodes.descendants(node)):
            return self._mappings(node, [value.to_dict() for value in column], trail, fill)
        return self.regroup(self.tensors(node, column, trail, fill, True), trail, fill)

    def _each(self, node: nodes.Each, column: Column, trail: Trail, fill: Any) -> Any:
        lengths, role = list(map(len, column)), self.padding.role(node.length)
        to = None if role == "ragged" else max(lengths)
        if role == "pad":
            to = self.length(node.length, lengths, trail, None)
            if self.padding.truncate and max(lengths) > to:
                column = [list(islice(items, to)) for items in column]
                lengths = list(map(len, column))
        elif role is None and min(lengths) != to:
            self.refuse("length", trail, lengths, node.length)
        items, self._has_levels = list(chain.from_iterable(column)), True
        return self.gather(node.item, items, (*trail, Level(lengths, to)), fill)

    def _mappings(self, node: Node, column: Column, trail: Trail, fill: Any) -> Any:
        first = column[0]
        declared = dict(node.fields) if type(node) is nodes.Fields else {}
        rest = node.item if type(node) is nodes.Each else _beneath(node)
        try:
            columns = {key: [value[key] for value in column] for key in first}
        except KeyError:
            columns = {}
        if set(map(len, column)) != {len(columns)}:
            keys = dict.fromkeys(chain.from_iterable(column))
            for key in keys:
                if key not in declared and not all(has := [key in value for value in column]):
                    return self.refuse("keys", (*trail, ("item", key)), has)
            columns = {key: [value.get(key) for value in column] for key in keys}
        parts = {}
        for key, part in columns.items():
            inner = (*trail, ("item", key))
            parts[key] = self.gather(declared.get(key, rest), part, inner, fill_at(fill, key))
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

    def _records(self, node: Node, column: Column, trail: Trail, fill: Any) -> Any:
        first = column[0]
        declared: dict[Any, Node] = dict(node.fields) if type(node) is nodes.Fields else {}
        names = _attributes(first)
        if not declared.keys() <= set(names):  # a property, which only the spec's check compares
            self.uniform = False
        parts = {}
        for name in names:
            part, inner = [getattr(v, name, None) for v in column], (*trail, ("attribute", name))
            if name in declared or any(value is not None for value in part):
                field = declared.get(name, _beneath(node))
                parts[name] = self.gather(field, part, inner, fill_at(fill, name))
        if isinstance(first, tuple):
            return first._make(map(parts.get, names))  # type: ignore[attr-defined]
        clone = copy.copy(first)
        for name, part in parts.items():
            object.__setattr__(clone, name, part)
        return clone

    def _sequences(self, node: Node, column: Column, trail: Trail, fill: Any) -> Any:
        first = column[0]
        try:
            columns = list(zip(*column, strict=True))
        except ValueError:
            kinds = set(map(kind_of, set(map(type, chain.from_iterable(column)))))
            if isinstance(first, list) and kinds == {
                "tensor"
            }:  # frames, of which one may be corrupt
                return self._each(nodes.Each(ANYTHING), column, trail, fill)
            return self.refuse("length", trail, list(map(len, column)))
        items = node.items if type(node) is nodes.Items and len(node.items) == len(first) else None
        parts = []
        for i, part in enumerate(columns):
            item = items[i] if items else _beneath(node)
            parts.append(self.gather(item, part, (*trail, ("item", i)), fill_at(fill, i)))
        if isinstance(first, tuple):
            return type(first)(*parts) if hasattr(first, "_fields") else parts
        try:
            return type(first)(parts)
        except TypeError:
            return parts

    def _from_nothing(self, node: Node, trail: Trail, fill: Any) -> Any:
        """The batch of an `Each` that is empty in every sample, made from the spec alone."""
        if isinstance(node, _WRAPPERS):
            return self._from_nothing(nodes.children(node)[0], trail, fill)
        if isinstance(node, nodes.Items):
            items = enumerate(node.items)
            return [self._from_nothing(item, trail, fill_at(fill, i)) for i, item in items]
        if isinstance(node, nodes.Fields):
            return {key: self._from_nothing(n, trail, fill_at(fill, key)) for key, n in node.fields}
        if isinstance(node, nodes.Each):
            level = Level([], self._declared(node.length))
            return self._from_nothing(node.item, (*trail, level), fill)
        if not isinstance(node, TensorSpec):
            return self.regroup([], trail, fill)
        names = node.dtypes.names if node.dtypes else frozenset()
        dtype = next((n for n in ("float32", "int64", *sorted(names)) if n in names), "float32")
        shape = (0, *(self._declared(axis.size) for axis in node.axes if not axis.many))
        return self.regroup(self.stacker.empty(shape, dtype), trail, fill)

    def _declared(self, size: Size | None) -> int:
        return (size is not None and self.padding.length(size, self.sizes)) or 0


def _beneath(node: Node) -> Node:
    """The spec of a part that `node` does not name."""
    return node if type(node) is nodes.Leaves else ANYTHING


def _attributes(record: Any) -> list[str]:
    if isinstance(record, tuple):
        return list(getattr(record, "_fields", ()))
    return [str(name) for name, _ in parts_of(record, "object")]


def _option(node: Node, value: Any) -> Node:
    """The alternative that says how `value` is laid out."""
    while isinstance(node, _WRAPPERS):
        # Of a class and its fields, which an annotation asks for together, the fields say more.
        node = max(
            nodes.children(node),
            key=lambda one: (closeness(one, value, True), type(one) is not nodes.Instance),
        )
    return node
