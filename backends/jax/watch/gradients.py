"""What each part of a step's graph has to do with its gradients.

A jaxpr marks no loss and no weight. But an equation of the backward pass has the traceback of the
call that it differentiates, and the rest follows from that.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

from tensor_contracts.backends.jax.watch.graph import (
    CASTS,
    ENTER,
    REARRANGING,
    Graph,
    Operation,
    Value,
)


class Gradients:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.calls = {x.origin.call for x in graph.operations if x.origin.is_transposed}
        self.from_gradients = graph.downstream(lambda one: one.origin.is_transposed)
        self.learned: set[Value] = set()  # of a forward pass, and a gradient may flow through them
        self.roots: list[Value] = []  # the sums that a loss is made of
        self.updated: dict[Value, Value] = {}  # the weight, by its sum with an update
        self.weights: set[Value] = set()
        self._arguments = set(graph.arguments)
        for operation in graph.operations:
            if not operation.origin.is_transposed:
                self._follow(operation)

    def _follow(self, operation: Operation) -> None:
        is_differentiated = operation.origin.call in self.calls
        is_passed_on = operation.name != "stop_gradient" and self.learned & {*operation.inputs}
        if is_passed_on or (is_differentiated and operation.name not in (*REARRANGING, ENTER)):
            self.learned.update(one for one in operation.outputs if one.is_float)
        if operation.name == "reduce_sum" and is_differentiated:
            self.roots += [one for one in operation.outputs if one.is_float and not one.shape]
        if operation.name in ("add", "sub") and self.from_gradients & {*operation.inputs}:
            [result] = operation.outputs
            for source in (one.before(CASTS) for one in operation.inputs):
                if source in self._arguments and source.is_float and source.shape == result.shape:
                    self.weights.add(source)
                    self.updated[result] = source

    @functools.cached_property
    def residuals(self) -> set[Operation]:
        """The operations that run with a forward pass, but only for the sake of its gradient."""
        found: set[Operation] = set()
        results = set(self.graph.results)
        for operation in reversed(self.graph.operations):
            users = [user for value in operation.outputs for user in value.users]
            if users and results.isdisjoint(operation.outputs):
                if all(user.origin.is_transposed or user in found for user in users):
                    found.add(operation)
        return found

    def primitive_called(self, call: Hashable) -> str | None:
        """The first operation of the forward pass that does the work of a call."""
        names = (
            one.name
            for one in self.graph.operations
            if one.origin.call == call and one.name not in (*REARRANGING, ENTER)
            if not one.origin.is_transposed
        )
        return next(names, None)
