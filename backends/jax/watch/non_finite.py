"""Saying where the NaN or the infinity in a step's results came from."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tensor_contracts.backends.jax import shards
from tensor_contracts.backends.jax.watch.graph import LEAVE, Operation
from tensor_contracts.backends.jax.watch.plan import Plan
from tensor_contracts.backends.jax.watch.search import Blame, Search, bad_value
from tensor_contracts.backends.protocols.layers import Layer
from tensor_contracts.backends.protocols.watch import NonFinite


def unexplained(plan: Plan, model: Layer, outputs: Sequence[Any]) -> NonFinite:
    """What the results alone show."""
    found = {position: bad_value(_local(outputs[position])) for position in plan.tested}
    bad = [plan.graph.results[position] for position, value in found.items() if value]
    is_in_gradients = bool(bad) and plan.gradients.from_gradients.issuperset(bad)
    value = "NaN" if "NaN" in found.values() or not bad else "inf"
    seen_in: Any = "gradient" if is_in_gradients else "output"
    return NonFinite(model, "unknown", value, seen_in, replayed=False, is_of_a_step=True)


def _local(array: Any) -> Any:
    return shards.local_part(array) if shards.is_on_several_hosts(array) else array


def explained(
    seen: NonFinite, plan: Plan, arguments: Sequence[Any], named: Mapping[str, Any]
) -> NonFinite:
    """`seen`, after the step has been run again. `named` has the trees that hold `arguments`."""
    seen = dataclasses.replace(seen, replayed=True)
    try:
        with np.errstate(all="ignore"):
            blame = Search(plan.graph).blame_for(plan, arguments)
    except Exception:  # the fault is certain, also where its search fails, as for want of memory
        return seen
    if blame is None:
        return seen
    if blame.operation is not None:
        return _made_by(blame.operation, blame, seen, plan)
    if blame.argument is None:
        return dataclasses.replace(seen, source="forward", what="a constant", cause="literal")
    name = _name_of(arguments[blame.argument], named)
    is_weight = plan.graph.arguments[blame.argument] in plan.gradients.weights
    source: Any = "weight" if is_weight else "input"
    return dataclasses.replace(seen, source=source, value=blame.value, what=name)


def _made_by(operation: Operation, blame: Blame, seen: NonFinite, plan: Plan) -> NonFinite:
    origin, gradients = operation.origin, plan.gradients
    is_backward = origin.is_transposed or operation in gradients.residuals
    name = operation.equation.primitive.name if operation.name == LEAVE else operation.name
    if is_backward:
        name = gradients.primitive_called(origin.call) or name
    if origin.is_inside_jax or not origin.function.startswith("_"):
        name = origin.function.strip("_") or name
    source: Any = "backward" if is_backward else "forward"
    is_after_gradients = not gradients.from_gradients.isdisjoint(operation.inputs)
    if not is_backward and is_after_gradients and gradients.learned.isdisjoint(operation.outputs):
        source = "update"
    return dataclasses.replace(
        seen,
        source=source,
        value=blame.value,
        what=f"{name} in {origin.loss}" if origin.loss and not is_backward else name,
        line=origin.line,
        cause=blame.cause,
        overflow=blame.overflow,
        hidden=source == "forward" and seen.seen_in == "gradient" and _returns_loss(plan),
    )


def _returns_loss(plan: Plan) -> bool:
    tested = [plan.graph.results[position] for position in plan.tested]
    return not plan.gradients.from_gradients.issuperset(tested)


def _name_of(array: Any, named: Mapping[str, Any]) -> str | None:
    for name, tree in named.items():
        for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
            if leaf is array:
                way = jax.tree_util.keystr(path).removesuffix(".value")
                return f"{name}{way}".removeprefix(".")
    return None
