"""Planning the guards that pass values laid out like an example, which the matcher has passed.

The example fixes the types, the ranks and the alternatives, and the guards test that they are so.
This file walks a spec's containers. It leaves tensors, sizes and alternatives to the `*_guards`.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from tensor_contracts.backends.registry import backend_of, describe
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.fast import predicate_guards
from tensor_contracts.enforce.fast.alternative_guards import Exclusion, type_decides
from tensor_contracts.enforce.fast.constants import Constants
from tensor_contracts.enforce.fast.handover import Progress
from tensor_contracts.enforce.fast.plan import (
    RESULT,
    Call,
    Constant,
    Dict,
    Expression,
    Item,
    Local,
    Name,
    NoFastPath,
    Not,
    Operation,
    Plan,
    equal,
    length,
    method_call,
)
from tensor_contracts.enforce.fast.plan_builder import PlanBuilder
from tensor_contracts.enforce.fast.size_guards import SizePlanner
from tensor_contracts.enforce.fast.tensor_guards import Reference, TensorPlanner
from tensor_contracts.enforce.match import branches, container_access, nests
from tensor_contracts.enforce.match.matcher import FITS, closeness, length_of
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.enforce.match.reads import as_read, follow
from tensor_contracts.enforce.predicate_calls import PredicateCall
from tensor_contracts.spec import nodes
from tensor_contracts.spec.conditions import ABSENCE, FLAG_USES
from tensor_contracts.spec.nodes import Axis, Node, TensorSpec
from tensor_contracts.spec.sizes import Read


class Planner:
    """Makes one plan: for the arguments of a call, for its result, or for one value.

    Any of its methods may raise `NoFastPath`.
    """

    def __init__(self, declaration: Declaration, constants: Constants) -> None:
        self._sample, self._constants = declaration.sample, constants
        self._declaration = declaration
        self.arguments: dict[str, Expression] = {}  # where those of a call are, by name
        self.builder = PlanBuilder(constants)
        self.sizes = SizePlanner(self.builder, declaration.requirements)
        self._tensors = TensorPlanner(declaration, self.builder, self.sizes)

    def for_result(self) -> Planner:
        """A planner for the result, which knows what this one bound from the arguments."""
        planner = copy.copy(self)
        planner.builder = self.builder.for_result()
        planner.sizes = self.sizes.for_result(planner.builder)
        planner._tensors = self._tensors.for_result(planner.builder, planner.sizes)
        return planner

    def add_read(self, read: Read, argument: Expression, example: Any) -> None:
        """Plan a read such as `{self.width}` from `argument`. Reads come before all values."""
        value = argument
        for kind, key in read.steps:
            if example is None:
                break
            example = follow(example, (kind, key))
            if kind == "attribute":
                value = self.builder.attribute(value, str(key))
            elif kind == "len":
                value = length(value)
            else:
                value = Item(value, self._constants.literal(key))
        name, reads = self.builder.assign(value), self.sizes.bindings.reads
        if read.use in FLAG_USES:
            reads[read] = self._flag(read, name, example)
        elif example is None or read.use in ("dtype", "device"):
            self.builder.require_type(name, example)
            self._tensors.references[read] = Reference(name, example)
            reads[read] = None
        else:
            reads[read] = self.sizes.number(name, example, many=read.use == "sizes")

    def _flag(self, read: Read, name: Name, example: Any) -> bool:
        """Require the flag to be as it is in the example, and give its truth."""
        builder, truth = self.builder, as_read(read, example)
        if not isinstance(truth, bool):
            raise NoFastPath
        if example is None or (read.use != ABSENCE and type(example) is bool):
            builder.require_early(name, Operation("is", (name, example)))
        elif read.use == ABSENCE:
            builder.require_early(name, Operation("is not", (name, None)))
        else:
            access = backend_of(example).fast_access(example)
            if access is None and describe(example) is not None:
                raise NoFastPath
            if access is not None and access.recording is not None:
                builder.require_not_recording(access.recording)
            builder.require_type(name, example)
            builder.require(name if truth else Not(name))
        return truth

    def add_values(self, values: Iterable[tuple[str, Node, Expression, Any]]) -> None:
        """Plan all the values, each given as its name, its spec, where it is and its example."""
        reads = self.sizes.bindings.reads
        if branches.has_flags(reads):
            values = [(name, branches.choose(node, reads), *rest) for name, node, *rest in values]  # type: ignore[misc]
        # Those with loops come last, when the others have bound their names.
        for name, node, value, example in sorted(values, key=lambda one: _has_loop(one[1])):
            self._walk(node, value, example, Place(name))
        self.sizes.finish()

    def add_predicates(self, calls: Iterable[PredicateCall]) -> None:
        """Plan predicates of the contract. They come after all values."""
        sources = {**self.arguments, "return": RESULT}
        for call in calls:
            values = tuple(sources[take.source] for take in call.takes)
            predicate_guards.add_call(self.builder, self._declaration, call, values)

    def plan(self) -> Plan:
        return self.builder.plan()

    def progress(self) -> Expression:
        """The `Progress` from which the matcher can go on, once the plan has passed."""
        constants, sizes, tensors = self._constants, self.sizes, self._tensors
        reads = {read: sizes.expression(size) for read, size in sizes.bindings.reads.items()}
        reads.update({read: reference.name for read, reference in tensors.references.items()})
        claims = tuple(
            (
                constants.add(claim, (claim.axis, claim.seen.place, claim.index)),
                sizes.expression(claim.actual),
            )
            for claim in sizes.bindings.pending
        )
        return constants.call(
            Progress,
            sizes.bound_sizes(),
            Dict(tuple((constants.literal(read), value) for read, value in reads.items())),
            claims,
            constants.literal(tuple(sizes.requirements)),
            None if tensors.first_on_a_device is None else tensors.first_on_a_device.name,
        )

    def _walk(self, node: Node, value: Expression, example: Any, place: Place) -> None:
        if node == nodes.ANYTHING:
            return
        if isinstance(node, nodes.Branch):
            return self._walk(node.inner, value, example, place)
        if isinstance(node, nodes.Leaves):
            return self._leaves(node, value, example, place)
        if closeness(node, example, self._sample) < FITS:
            raise NoFastPath
        name = self.builder.assign(value)
        self.builder.require_type(name, example)
        is_structure = isinstance(node, (nodes.Items, nodes.Fields, nodes.Each))
        if is_structure and container_access.is_table(example):
            raise NoFastPath  # its type does not tell that it is a container
        if isinstance(node, TensorSpec):
            self._tensors.add(node, name, example, place)
        elif isinstance(node, nodes.Either):
            self._either(node, name, example, place)
        elif isinstance(node, nodes.Own):
            self._walk(node.inner, name, example, place._replace(owner=str(place)))
        elif isinstance(node, nodes.Both):
            for part in node.parts:
                self._walk(part, name, example, place)
        elif isinstance(node, nodes.Required):
            if example is not None:
                predicate_guards.add_required(
                    self.builder, self.sizes, self._declaration, node, name, place
                )
        elif isinstance(node, nodes.Items):
            for i, item in enumerate(self.builder.unpack(name, len(node.items))):
                self._walk(node.items[i], item, example[i], place.at("item", i))
        elif isinstance(node, nodes.Fields):
            self._fields(node, name, example, place)
        elif isinstance(node, nodes.Each):
            self._each(node, name, example, place)
        elif not isinstance(node, nodes.Instance):
            raise NoFastPath
        elif not type_decides(node.of, example):
            cls = self._constants.add(node.of)
            self.builder.require(self._constants.call(isinstance, name, cls))

    def _fields(self, node: nodes.Fields, name: Name, example: Any, place: Place) -> None:
        for key, field in node.fields:
            if field != nodes.ANYTHING:
                kind, item = container_access.field_of(example, key)
                self._walk(field, self._field(name, example, key, item), item, place.at(kind, key))

    def _field(self, name: Name, record: Any, key: Hashable, item: Any) -> Expression:
        """The field `key` of a record. One that is `None` in the example may also be absent."""
        literal = self._constants.literal
        if type(record) is dict and item is not None:
            return Item(name, literal(key))
        if isinstance(record, Mapping):
            return method_call(name, "get", literal(key))
        if item is None:
            return Call(Constant("getattr"), (name, literal(key), None))
        return self.builder.attribute(name, str(key))

    def _either(self, node: nodes.Either, name: Name, example: Any, place: Place) -> None:
        if example is None and nodes.NOTHING in node.options:
            return
        # The matcher takes the first alternative that fits, so the earlier ones are ruled out.
        at = [closeness(option, example, self._sample) for option in node.options].index(FITS)
        exclusion = Exclusion(node.options[at], name, example, self._constants, self._sample)
        tests = [test for option in node.options[:at] for test in exclusion.tests(option)]
        for test in dict.fromkeys(tests):
            self.builder.require(test)
        self._walk(node.options[at], name, example, place)

    def _each(self, node: nodes.Each, name: Name, example: Any, place: Place) -> None:
        builder, is_mapping = self.builder, isinstance(example, Mapping)
        len_counts_items = isinstance(example, dict) or not is_mapping
        count = length(name) if len_counts_items else self._constants.call(length_of, name)
        if node.length is not None:
            self.sizes.add_length(node, Axis(node.length), count, place)
        if node.item == nodes.ANYTHING:
            return
        if not length_of(example):
            return builder.require(equal(count, 0))
        pairs = method_call(name, "items") if is_mapping else Call(Constant("enumerate"), (name,))
        self._loop(node, pairs, next(iter(container_access.entries(example)))[1], place)

    def _leaves(self, node: nodes.Leaves, value: Expression, example: Any, place: Place) -> None:
        if nests.is_structure(node.item):
            raise NoFastPath
        found = nests.leaves_of(example)
        pairs = self.builder.assign(self._constants.call(nests.leaves_of, value))
        if node.length is not None:
            self.sizes.add_length(node, Axis(node.length), length(pairs), place)
        if found:
            self._loop(node, pairs, found[0][1], place)
        else:
            self.builder.require(Not(pairs))

    def _loop(
        self, node: nodes.Each | nodes.Leaves, pairs: Expression, first: Any, place: Place
    ) -> None:
        builder = self.builder
        entries = builder.assign(method_call(pairs, "__iter__"))
        # The first item binds the names, and a loop compares the other items with them.
        key, item = builder.unpack(method_call(entries, "__next__"), 2)
        self._item(node, key, item, first, place)
        with builder.for_each(entries) as (key, item), self._tensors.in_loop():
            self._item(node, key, item, first, place)

    def _item(
        self, node: nodes.Each | nodes.Leaves, key: Local, item: Local, example: Any, at: Place
    ) -> None:
        sizes, place = self.sizes, at.at("item", key, in_each=True)
        sizes.settle()
        earlier, waiting = set(sizes.bindings.sizes), sizes.waiting()
        self._walk(node.item, item, example, place)
        sizes.settle()
        if any(now > before for now, before in zip(sizes.waiting(), waiting, strict=True)):
            raise NoFastPath  # the item's locals will be gone by the time that the name is bound
        position: Any = place.position
        if isinstance(node, nodes.Leaves):  # whose key is a trail
            position = Operation("+", (position[:-1], self._constants.call(nests.position_of, key)))
        sizes.release_item_names(earlier, at, place, position)


def _has_loop(node: Node) -> bool:
    return any(isinstance(part, (nodes.Each, nodes.Leaves)) for part in nodes.descendants(node))
