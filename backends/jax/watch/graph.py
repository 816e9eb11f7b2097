"""A jaxpr and all those within it, as one list of operations that can be walked both ways."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tensor_contracts.backends.jax.watch import equations
from tensor_contracts.backends.jax.watch.origins import Origin, is_function_of_jax, origin_of

Scope = tuple[int, ...]
"""The way to a jaxpr: in turn the index of an equation, and which of its jaxprs is entered."""

CASTS = frozenset({"convert_element_type", "copy", "copy_p", "name", "pvary", "device_put"})
CASTS |= {"sharding_constraint", "reshard", "mesh_cast", "reduce_precision"}
REARRANGING = CASTS | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
ENTER, LEAVE = "enter", "leave"  # what stands for a value's way into a loop or a branch, and out


class Call(NamedTuple):
    """A call of a function that JAX itself has jitted."""

    name: str
    inputs: Sequence[Value]
    operations: Sequence[Operation]


@dataclass(eq=False, slots=True)
class Value:
    """One array. `atom` stands for it in the jaxpr at `scope`."""

    atom: Any
    scope: Scope
    maker: Operation | None = None  # None for an argument and a constant
    users: list[Operation] = field(default_factory=list)
    result_of: Call | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.atom.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def made_by(self) -> str:
        return self.maker.name if self.maker else ""

    @property
    def inputs(self) -> Sequence[Value]:
        return self.maker.inputs if self.maker else ()

    @property
    def is_float(self) -> bool:
        return self.is_a(jnp.floating)

    def is_a(self, kind: Any) -> bool:
        return hasattr(self.atom.aval, "dtype") and jnp.issubdtype(self.atom.aval.dtype, kind)

    def before(self, names: Collection[str] = REARRANGING) -> Value:
        """The first value before this one, or itself, that none of those operations has made."""
        value = self
        while value.made_by in names:
            value = value.inputs[0]
        return value

    @property
    def number(self) -> float | None:
        """The constant that all its elements are, if the jaxpr shows one."""
        source = self.before(REARRANGING | {"stop_gradient"})
        is_real = source.is_float or source.is_a(jnp.integer)
        if isinstance(source.atom, Literal) and is_real and not source.shape:
            return float(np.asarray(source.atom.val))
        return None


@dataclass(eq=False, slots=True)
class Operation:
    name: str  # of its primitive
    equation: Any
    origin: Origin
    scope: Scope
    index: int  # of the equation in its jaxpr
    inputs: Sequence[Value]
    outputs: list[Value] = field(default_factory=list)
    can_be_read: bool = True  # numbers that are computed beside it can leave the step

    @property
    def params(self) -> Any:
        return self.equation.params


def upstream(start: Iterable[Value], through: Callable[[Value], bool]) -> set[Value]:
    """`start`, and the inputs of each value on the way for which `through` is true."""
    found = set(start)
    waiting = list(found)
    while waiting:
        value = waiting.pop()
        new = set(value.inputs if through(value) else ()) - found
        found |= new
        waiting += new
    return found


class _Place(NamedTuple):
    scope: Scope
    origin: Origin  # of the equation that holds the jaxpr
    can_be_read: bool = True
    is_per_shard: bool = False


class Graph:
    """`operations` are in the order in which they run. The body of a loop comes once."""

    def __init__(self, jaxpr: Any) -> None:
        self.operations: list[Operation] = []
        self.arguments = [Value(var, ()) for var in equations.opened(jaxpr)[0].invars]
        self.results = self._add(jaxpr, self.arguments, _Place((), Origin()))

    def downstream(self, is_start: Callable[[Operation], bool]) -> set[Value]:
        """The outputs of the operations for which `is_start` is true, and all made from them."""
        found: set[Value] = set()
        for one in self.operations:
            if is_start(one) or not found.isdisjoint(one.inputs):
                found.update(one.outputs)
        return found

    def _add(self, closed: Any, arguments: Sequence[Value], place: _Place) -> list[Value]:
        jaxpr = equations.opened(closed)[0]
        values = {var: Value(var, place.scope) for var in jaxpr.constvars}
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [Value(x, place.scope) if isinstance(x, Literal) else values[x] for x in atoms]

        for index, equation in enumerate(jaxpr.eqns):
            name, origin = equation.primitive.name, origin_of(equation, place.origin)
            inputs = read(equation.invars)
            operation = Operation(name, equation, origin, place.scope, index, inputs)
            operation.can_be_read = place.can_be_read
            values.update(zip(equation.outvars, self._expand(operation, place), strict=True))
        return read(jaxpr.outvars)

    def _expand(self, whole: Operation, place: _Place) -> list[Value]:
        """Add an operation, or else those of its jaxprs. Gives its outputs."""
        equation, params = whole.equation, whole.params
        inner = place._replace(scope=(*place.scope, whole.index, 0), origin=whole.origin)
        if (called := equations.called_by(equation)) is not None:
            start = len(self.operations)
            results = self._add(called, whole.inputs, inner)
            if is_function_of_jax(equation) and results and results[0] not in whole.inputs:
                results[0].result_of = Call(params["name"], whole.inputs, self.operations[start:])
            return results
        # What a branch or an open loop gives on one shard must vary like that of the others.
        uneven = inner._replace(can_be_read=place.can_be_read and not place.is_per_shard)
        if whole.name == "scan":
            bodies = [(params["jaxpr"], whole.inputs, inner)]
        elif whole.name == "shard_map":
            bodies = [(params["jaxpr"], whole.inputs, uneven._replace(is_per_shard=True))]
        elif whole.name == "while":
            if params["cond_jaxpr"].out_avals[0].shape:  # under vmap, samples that are done run on
                uneven = uneven._replace(can_be_read=False)
            bodies = [(params["body_jaxpr"], whole.inputs[params["cond_nconsts"] :], uneven)]
        elif whole.name == "cond":
            bodies = [
                (branch, whole.inputs[1:], uneven._replace(scope=(*inner.scope[:-1], which)))
                for which, branch in enumerate(params["branches"])
            ]
        else:
            return self._append(whole, equation.outvars)
        ends = [self._add_body(whole, *body) for body in bodies]
        return [
            self._link(LEAVE, whole, sources, var, place.scope)
            for var, *sources in zip(equation.outvars, *ends, strict=True)
        ]

    def _add_body(
        self, whole: Operation, body: Any, operands: Sequence[Value], place: _Place
    ) -> list[Value]:
        pairs = zip(equations.opened(body)[0].invars, operands, strict=True)
        arguments = [self._link(ENTER, whole, [x], var, place.scope) for var, x in pairs]
        return self._add(body, arguments, place)

    def _link(
        self, name: str, whole: Operation, sources: Sequence[Value], var: Any, scope: Scope
    ) -> Value:
        link = Operation(name, whole.equation, whole.origin, scope, whole.index, sources)
        return self._append(link, [var])[0]

    def _append(self, operation: Operation, variables: Sequence[Any]) -> list[Value]:
        operation.outputs = [Value(var, operation.scope, operation) for var in variables]
        for value in operation.inputs:
            value.users.append(operation)
        self.operations.append(operation)
        return operation.outputs
