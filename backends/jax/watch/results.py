"""Choosing the results of a step that must be finite.

Only results are tested: they are in memory anyway, so XLA computes the step as it would have. A
training step may also return metrics and state that are rightly NaN or infinite, as the best loss
so far is at first. So of such a step only the loss and what the gradients went into are tested.
"""

from __future__ import annotations

import math

from tensor_contracts.backends.jax.watch.gradients import Gradients
from tensor_contracts.backends.jax.watch.graph import (
    CASTS,
    ENTER,
    LEAVE,
    REARRANGING,
    Graph,
    Operation,
    Value,
    upstream,
)

_ARITHMETIC = CASTS | {"add", "sub", "mul", "div", "neg"}
_FROM_TERMS_TO_LOSS = _ARITHMETIC | {"sqrt", "reduce_sum", "psum", "psum_invariant", LEAVE}
_KEEP_A_FILLING = REARRANGING | {"select_n", "add", "sub", "neg", "concatenate", "pad", "slice"}
_KEEP_A_FILLING |= {"dynamic_slice", "dynamic_update_slice", "gather", "scatter", "sort", "top_k"}
_KEEP_A_FILLING |= {"mul", "div", "stop_gradient", ENTER, LEAVE}


def to_test(graph: Graph, gradients: Gradients) -> list[int]:
    """The positions of the results in which a NaN or an infinity is a fault."""
    computed = {one for one in graph.results if one.is_float and one.maker and one.size}
    chosen = _of_training(computed, gradients) if gradients.calls else computed - _filled(graph)
    return list({one: i for i, one in enumerate(graph.results) if one in chosen}.values())


def _of_training(results: set[Value], gradients: Gradients) -> set[Value]:
    graph, from_gradients = gradients.graph, gradients.from_gradients
    shapes = {one.shape for one in graph.arguments if one.is_float and one.shape}
    roots = set(gradients.roots)
    # A step that tests its own gradients or loss, as for loss scaling, may mean to return bad ones.
    tested = (one.inputs[0] for one in graph.operations if _tests_for_nan(one))
    is_guarded = any(one in from_gradients or _is_loss(one, roots) for one in tested)
    updated = {one for one in results if one.before(CASTS) in gradients.updated}
    like_weights = {one for one in results & from_gradients if one.shape in shapes}
    if is_guarded:
        chosen = {one for one in like_weights if one.before(CASTS).made_by in ("select_n", LEAVE)}
        return {one for one in updated | chosen if one.shape}
    # An optimizer's moments need no test of their own: a NaN in them goes on into the weights.
    moments = upstream(updated, lambda one: one.made_by in _ARITHMETIC or one.made_by == "sqrt")
    losses = {one for one in results - from_gradients if _is_loss(one, roots)}
    return updated | (like_weights - moments) | set(filter(_is_gradient, results)) | losses


def _tests_for_nan(operation: Operation) -> bool:
    is_isnan = operation.name == "ne" and operation.inputs[0] is operation.inputs[1]
    return is_isnan or operation.name == "is_finite"


def _is_gradient(value: Value) -> bool:
    return value.maker is not None and value.maker.origin.is_transposed


def _is_loss(value: Value, roots: set[Value]) -> bool:
    def is_a_sum_of_terms(one: Value) -> bool:
        return one.made_by in _FROM_TERMS_TO_LOSS and len(one.shape) < 2

    return not value.shape and not roots.isdisjoint(upstream([value], is_a_sum_of_terms))


def _filled(graph: Graph) -> set[Value]:
    """The values into which the code has put a NaN or an infinity on purpose, as by a mask."""
    found: set[Value] = set()
    for operation in graph.operations:
        if operation.name in _KEEP_A_FILLING:
            is_asked_for = (
                not operation.origin.is_inside_jax or "where" in operation.origin.function
            )
            numbers = [one.number for one in operation.inputs] if is_asked_for else []
            is_filled = any(one is not None and not math.isfinite(one) for one in numbers)
            if is_filled or not found.isdisjoint(operation.inputs):
                found.update(operation.outputs)
    return found
