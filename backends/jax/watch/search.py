"""Running a failed step again, one operation at a time, to find what made its NaN.

Sound code makes NaNs and infinities too, and masks them. So each bad array carries the blame for
its bad elements, and only the blame that arrives at a result counts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tensor_contracts.backends.jax.watch import causes, equations
from tensor_contracts.backends.jax.watch.graph import ENTER, Graph, Operation, Scope
from tensor_contracts.backends.jax.watch.plan import Plan
from tensor_contracts.backends.protocols.watch import Cause, Overflow

_ELEMENTWISE = ("add", "add_any", "sub", "mul", "div", "max", "min", "pow", "select_n")
_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "reduce_scatter")


class Blame(NamedTuple):
    """With neither an operation nor an argument, it lies on a constant."""

    value: str  # "NaN" or "inf"
    operation: Operation | None = None
    argument: int | None = None  # its position among the step's arrays
    cause: Cause | None = None
    overflow: Overflow | None = None
    order: float = 0  # the earlier of two is the first

    @property
    def is_of_a_mask(self) -> bool:
        return self.operation is None and self.argument is None and self.value == "inf"


class _Held(NamedTuple):
    array: Any
    blame: Blame | None = None


def on_host(array: Any) -> Any:
    """The elements of an array of floats, in a dtype that NumPy computes in. Else `None`."""
    if not jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.floating):
        return None
    elements = np.asarray(array)
    return elements.astype(np.float32) if elements.itemsize < 4 else elements


def bad_value(array: Any) -> str | None:
    elements = on_host(array)
    if elements is None or np.isfinite(elements).all():
        return None
    return "NaN" if np.isnan(elements).any() else "inf"


def _given(array: Any, argument: int | None = None) -> _Held:
    value = bad_value(array)
    return _Held(array, Blame(value, argument=argument) if value else None)


def _part_of(whole: _Held, part: Any) -> _Held:
    return _Held(part, whole.blame if whole.blame and bad_value(part) else None)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(array), jax.dtypes.extended))


def _record(
    closed: Any, arguments: Sequence[Any], scope: Scope, recorded: dict[Scope, list[Any]]
) -> list[Any]:
    """Run a jaxpr, and put the results of each equation in `recorded`. A loop counts as one."""
    jaxpr, constants = equations.opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    for index, equation in enumerate(jaxpr.eqns):
        operands = equations.read(values, equation.invars)
        if (called := equations.called_by(equation)) is not None:
            results = _record(called, operands, (*scope, index, 0), recorded)
        else:
            results = equations.run(equation, operands) if equation.outvars else []
            recorded[(*scope, index)] = results
        values.update(zip(equation.outvars, results, strict=True))
    return equations.read(values, jaxpr.outvars)


def _first(blames: Sequence[Blame | None]) -> Blame | None:
    known = [one for one in blames if one is not None]
    return min(known, key=lambda one: (one.is_of_a_mask, one.order), default=None)


class Search:
    def __init__(self, graph: Graph) -> None:
        self._operations = {
            (one.scope, one.index): one for one in graph.operations if one.name != ENTER
        }
        self._count = 0
        self._recorded: dict[Scope, list[Any]] = {}  # of one shard, by the way to an equation

    def blame_for(self, plan: Plan, arguments: Sequence[Any]) -> Blame | None:
        """What made the first bad element that reaches one of the tested results."""
        results = self._run(plan.jaxpr, [_given(one, i) for i, one in enumerate(arguments)], ())

        def is_as_before(position: int) -> bool:
            new, old = np.asarray(results[position].array), arguments[plan.old_weights[position]]
            return bool((np.isfinite(on_host(new)) | (new == np.asarray(old))).all())

        changed = [i for i in plan.tested if i not in plan.old_weights or not is_as_before(i)]
        return _first([results[position].blame for position in changed])

    def _run(self, closed: Any, arguments: Sequence[_Held], scope: Scope) -> list[_Held]:
        jaxpr, constants = equations.opened(closed)
        given = [*map(_given, constants), *arguments]
        held = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        readers = [*enumerate(one.invars for one in jaxpr.eqns), (-1, jaxpr.outvars)]
        last_use = {x: i for i, atoms in readers for x in atoms if not isinstance(x, Literal)}

        def read(atoms: Sequence[Any]) -> list[_Held]:
            return [_given(x.val) if isinstance(x, Literal) else held[x] for x in atoms]

        for index, equation in enumerate(jaxpr.eqns):
            if equation.outvars:  # one without is a print or a check, which has run already
                results = self._apply(equation, read(equation.invars), scope, index)
                pairs = zip(equation.outvars, results, strict=True)
                held.update((var, one) for var, one in pairs if var in last_use)
            for atom in equation.invars:
                if not isinstance(atom, Literal) and last_use[atom] == index:
                    held.pop(atom, None)
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[_Held], scope: Scope, index: int) -> list[_Held]:
        name, params, way = equation.primitive.name, equation.params, (*scope, index)
        if (called := equations.called_by(equation)) is not None:
            return self._run(called, operands, (*way, 0))
        if way in self._recorded:
            return self._with_blame(self._recorded[way], operands, scope, index)
        if name == "cond":
            which = min(max(int(operands[0].array), 0), len(params["branches"]) - 1)
            return self._run(params["branches"][which], operands[1:], (*way, which))
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(params, operands, way)
        if name == "scan" and params["length"]:
            return self._scan(params, operands, way)
        if name == "shard_map":
            return self._shard_map(params, operands, way)
        results = equations.run(equation, [one.array for one in operands])
        return self._with_blame(results, operands, scope, index)

    def _with_blame(
        self, results: list[Any], operands: list[_Held], scope: Scope, index: int
    ) -> list[_Held]:
        operation = self._operations.get((scope, index))
        if operation is None:  # in the test of a while_loop
            return list(map(_Held, results))
        return [_Held(one, self._blame(operation, operands, one)) for one in results]

    def _shard_map(self, params: Any, operands: list[_Held], way: Scope) -> list[_Held]:
        """The shards must run together. So all that they compute is recorded, and then followed."""

        def body(shards: Sequence[Any]) -> tuple[list[Any], Any]:
            recorded = {way: list(shards)}
            results = _record(params["jaxpr"], shards, (*way, 0), recorded)
            return results, jax.tree.map(lambda x: None if _is_key(x) else jnp.asarray(x), recorded)

        results, stacked = jax.jit(equations.in_shards(params, body))(*(x.array for x in operands))
        stacked, ends = jax.device_get(stacked), []
        for shard in range(len(jax.tree.leaves(stacked)[0])):
            self._recorded = jax.tree.map(operator.itemgetter(shard), stacked)
            parts = list(map(_part_of, operands, self._recorded[way]))
            ends.append(self._run(params["jaxpr"], parts, (*way, 0)))
        self._recorded = {}
        blames = [_first([end.blame for end in column]) for column in zip(*ends, strict=True)]
        return list(map(_Held, results, blames))

    def _while(self, params: Any, operands: list[_Held], way: Scope) -> list[_Held]:
        counts = params["cond_nconsts"], params["body_nconsts"]
        for_test, constants, carry = equations.split(operands, *counts)
        while self._run(params["cond_jaxpr"], [*for_test, *carry], (*way, 1))[0].array:
            carry = self._run(params["body_jaxpr"], [*constants, *carry], (*way, 0))
        return carry

    def _scan(self, params: Any, operands: list[_Held], way: Scope) -> list[_Held]:
        constants, carry, xs = equations.split(operands, params["num_consts"], params["num_carry"])
        order = -1 if params["reverse"] else 1
        ys = []
        for turn in range(params["length"])[::order]:
            rows = [_part_of(x, x.array[turn]) for x in xs]
            results = self._run(params["jaxpr"], [*constants, *carry, *rows], (*way, 0))
            carry = results[: len(carry)]
            ys.append(results[len(carry) :])
        stacked = [
            _Held(jnp.stack([y.array for y in column]), _first([y.blame for y in column]))
            for column in zip(*ys[::order], strict=True)
        ]
        return [*carry, *stacked]

    def _blame(self, operation: Operation, operands: list[_Held], result: Any) -> Blame | None:
        value = bad_value(result)
        if value is None:
            return None
        elements = on_host(result)
        bad = np.isnan(elements) if value == "NaN" else np.isinf(elements)
        passing = [one for one in _passing_on(operation, operands, bad) if one.blame]
        alike = [one for one in passing if bad_value(one.array) == value]
        earlier = _first([one.blame for one in alike or passing])
        if earlier is not None and not (earlier.is_of_a_mask and value == "NaN"):
            maker = earlier.operation
            is_one_call = maker is not None and maker.origin.call == operation.origin.call
            return earlier._replace(value=value) if is_one_call else earlier
        self._count += 1
        floats = [x for one in operands if (x := on_host(one.array)) is not None]
        name = operation.name
        cause = causes.cause_of(name, floats, bad) if floats else None
        overflow = causes.overflow_of(name, floats, result.dtype) if cause == "overflow" else None
        is_from_other_shards = name.startswith(_COLLECTIVES)
        order = math.inf if is_from_other_shards else self._count
        return Blame(value, operation, None, cause, overflow, order)


def _passing_on(operation: Operation, operands: list[_Held], bad: Any) -> list[_Held]:
    """The operands whose own bad elements may be those that `bad` marks in the result."""
    if operation.name not in _ELEMENTWISE:
        return operands
    passing = []
    for position, one in enumerate(operands):
        if one.blame is not None:
            reaches = bad & ~np.isfinite(on_host(one.array))
            if operation.name == "select_n":
                reaches = reaches & (np.asarray(operands[0].array) == position - 1)
            passing += [one] if reaches.any() else []
    return passing
