"""Tracing a jaxpr again, with readings that are carried out of its calls, loops and branches.

An equation that holds no reading is bound as it is. `checkify` does not serve here: it rewrites
every equation, keeps only the first failure, and can give no summary of an array.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tensor_contracts.backends.jax.watch import equations
from tensor_contracts.backends.jax.watch.graph import Operation, Scope, Value
from tensor_contracts.backends.jax.watch.readings import Reading, first_flagged

Outcome = tuple[list[Any], dict[int, Any]]
"""The results of a jaxpr, and the row of each of its readings by that one's position."""


class Rewriter:
    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._beside: dict[Scope, list[tuple[Any, int]]] = collections.defaultdict(list)
        self._instead: dict[tuple[Scope, int], int] = {}
        self._within: dict[Scope, list[int]] = collections.defaultdict(list)  # by an equation's way

    def read_beside(self, value: Value, reading: Reading) -> None:
        self._beside[value.scope].append((value.atom, self._add(value.scope, reading)))

    def read_instead_of(self, operation: Operation, reading: Reading) -> None:
        """The operation has no outputs. The reading is given its operands."""
        self._instead[operation.scope, operation.index] = self._add(operation.scope, reading)

    def _add(self, scope: Scope, reading: Reading) -> int:
        for end in range(1, len(scope), 2):
            self._within[scope[:end]].append(len(self.readings))
        self.readings.append(reading)
        return len(self.readings) - 1

    def trace(self, closed: Any, arguments: Sequence[Any], scope: Scope = ()) -> Outcome:
        jaxpr, constants = equations.opened(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        rows: dict[int, Any] = {}
        for index, equation in enumerate(jaxpr.eqns):
            operands = equations.read(values, equation.invars)
            if (position := self._instead.get((scope, index))) is not None:
                rows[position] = self.readings[position].row(*operands)
                continue
            if (*scope, index) in self._within:
                with equations.at_its_line(equation), equation.ctx.manager:
                    results, inner_rows = self._enter(equation, operands, (*scope, index))
                rows.update(inner_rows)
            else:
                results = equations.run(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        for atom, position in self._beside.get(scope, ()):
            rows[position] = self.readings[position].row(*equations.read(values, [atom]))
        return equations.read(values, jaxpr.outvars), rows

    def _enter(self, equation: Any, operands: list[Any], way: Scope) -> Outcome:
        if equations.called_by(equation) is not None:
            return self._call(equation, operands, way)
        enter = {"scan": self._scan, "cond": self._cond, "while": self._while}
        return enter.get(equation.primitive.name, self._shard_map)(equation.params, operands, way)

    def _call(self, equation: Any, operands: list[Any], way: Scope) -> Outcome:
        """Gradients have been taken by now, so a call can be put in line, as XLA would do."""
        params = equation.params
        if params.get("differentiated") and params.get("prevent_cse"):  # of a checkpoint
            operands = jax.lax.optimization_barrier(operands)
        operands = _constrained(operands, params.get("in_shardings"))
        results, rows = self.trace(equations.called_by(equation), operands, (*way, 0))
        return _constrained(results, params.get("out_shardings")), rows

    def _scan(self, params: Any, operands: list[Any], way: Scope) -> Outcome:
        constants, first, xs = equations.split(operands, params["num_consts"], params["num_carry"])

        def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
            results, rows = self.trace(params["jaxpr"], [*constants, *carry, *x], (*way, 0))
            return results[: len(carry)], (results[len(carry) :], rows)

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, (ys, rows) = jax.lax.scan(body, first, xs, **options)
        return [*last, *ys], jax.tree.map(first_flagged, rows)

    def _cond(self, params: Any, operands: list[Any], way: Scope) -> Outcome:
        def branch(which: int) -> Outcome:
            results, rows = self.trace(params["branches"][which], operands[1:], (*way, which))
            return results, self._empty_rows(way) | rows

        branches = [functools.partial(branch, which) for which in range(len(params["branches"]))]
        outcome: Outcome = jax.lax.switch(operands[0], branches)
        return outcome

    def _while(self, params: Any, operands: list[Any], way: Scope) -> Outcome:
        counts = params["cond_nconsts"], params["body_nconsts"]
        for_test, constants, first = equations.split(operands, *counts)

        def goes_on(state: Outcome) -> Any:
            return self.trace(params["cond_jaxpr"], [*for_test, *state[0]], (*way, 1))[0][0]

        def body(state: Outcome) -> Outcome:
            carry, rows = self.trace(params["body_jaxpr"], [*constants, *state[0]], (*way, 0))
            return carry, jax.tree.map(lambda old, new: jnp.where(old[0], old, new), state[1], rows)

        return jax.lax.while_loop(goes_on, body, (first, self._empty_rows(way)))

    def _shard_map(self, params: Any, operands: list[Any], way: Scope) -> Outcome:
        body = functools.partial(self.trace, params["jaxpr"], scope=(*way, 0))
        results, rows = equations.in_shards(params, body)(*operands)
        return results, jax.tree.map(first_flagged, rows)

    def _empty_rows(self, way: Scope) -> dict[int, Any]:
        return {position: self.readings[position].empty_row() for position in self._within[way]}


def _constrained(arrays: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """`arrays`, with the shardings that a jitted function has declared for them."""
    return [
        jax.lax.with_sharding_constraint(array, sharding)
        if isinstance(sharding, jax.sharding.Sharding)
        else array
        for array, sharding in zip(arrays, shardings or [None] * len(arrays), strict=True)
    ]
