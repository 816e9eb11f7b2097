"""Telling the checks what a step's graph does, and collecting what they ask about its elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from tensor_contracts.backends.jax.watch import lookups, losses
from tensor_contracts.backends.jax.watch.gradients import Gradients
from tensor_contracts.backends.jax.watch.graph import Operation, Value
from tensor_contracts.backends.jax.watch.masks import Masks
from tensor_contracts.backends.jax.watch.nodes import Nodes, site_of
from tensor_contracts.backends.protocols import watch as events
from tensor_contracts.backends.protocols.flow import Allowed, Node, Summary
from tensor_contracts.backends.protocols.layers import Layer

Then = Callable[[Summary, int], None]
_IN_A_BRANCH = "labels and indices in a while_loop under vmap, or in one or a cond in a shard_map"


class Question(NamedTuple):
    """What a check wants to know of `value`. Without `allowed`, it is told in any case."""

    value: Value
    allowed: Allowed | None = None
    axis: int | None = None


class Inspection:
    """One walk over a graph. Meanwhile it is the `Values` that the checks ask."""

    def __init__(
        self, gradients: Gradients, listener: events.Listener, model: Layer, step: int
    ) -> None:
        self.asked: dict[Question, list[Then]] = {}
        self._gradients, self._listener, self._step = gradients, listener, step
        self._describe = lambda: model
        self._nodes, self._masks = Nodes(gradients, self._describe), Masks(gradients)
        self._can_read = True

    def run(self, only_lookups: bool) -> None:
        emit, gradients = self._listener.emit, self._gradients
        emit(events.Inspecting())
        for operation in gradients.graph.operations:
            self._can_read = operation.can_be_read
            if operation.origin.is_transposed or not operation.outputs:
                continue
            self._tell_of_lookups(operation)
            if not only_lookups:
                is_in_loss = operation.origin.loss in losses.KINDS
                (self._tell_of_loss if is_in_loss else self._tell_of_operation)(operation)
        if gradients.roots and not only_lookups:
            emit(events.Backward([self._nodes.of(root) for root in gradients.roots], ()))
        emit(events.Inspected())

    def _tell_of_operation(self, operation: Operation) -> None:
        result, site = operation.outputs[0], site_of(operation, self._describe)
        node, inputs = self._nodes.of(result), tuple(operation.inputs)
        self._listener.emit(events.Operation(operation.name, inputs, {}, result, node, site))

    def _tell_of_lookups(self, operation: Operation) -> None:
        if lookups.must_be_in_range(operation):
            if not self._masks.hide_part_of(operation.outputs[0]):
                for index, axis in lookups.indices_of(operation):
                    rows, site = operation.inputs[0].shape[axis], site_of(operation, self._describe)
                    self._listener.emit(events.Lookup(index, rows, -rows, site))

    def _tell_of_loss(self, operation: Operation) -> None:
        name = operation.origin.loss
        kind = losses.KINDS[name]
        found = kind.arguments_at(operation, self._nodes)
        if found is None:
            return
        scores, target = self._nodes.of(found.scores), self._nodes.of(found.target)
        # Only where the two meet element by element can their shapes show a wrong broadcast.
        shape = found.scores.shape if found.target_shape is None else found.target_shape
        target = Node("reshape", shape, (target,), target.site, target.is_float, target.is_learned)
        loss = events.Loss(
            name,
            kind.wants,
            kind.takes,
            found.scores,
            found.target,
            scores,
            target,
            site_of(operation, self._describe),
            found.axis,
            is_mean=False,
            is_masked=self._masks.hide_part_of(operation.outputs[0], is_loss=True),
        )
        self._listener.emit(loss)

    def summarise(self, tensor: Value, then: Then, axis: int | None = None) -> None:
        self._ask(Question(tensor, None, axis), then)

    def expect(self, tensor: Value, allowed: Allowed, then: Then) -> None:
        is_bounded = math.isfinite(allowed.low) or math.isfinite(allowed.high)
        if (number := tensor.number) is not None:
            seen = Summary(number, number, abs(number % 1), 1)
            if allowed.is_broken_by(seen):
                then(seen, self._step)
        elif is_bounded or tensor.is_float:
            self._ask(Question(tensor, allowed), then)

    def _ask(self, question: Question, then: Then) -> None:
        value = question.value
        if value.size and value.number is None and (value.is_float or value.is_a(jnp.integer)):
            if self._can_read:
                self.asked.setdefault(question, []).append(then)
            else:
                self._listener.unchecked(_IN_A_BRANCH)
