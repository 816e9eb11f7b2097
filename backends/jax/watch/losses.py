"""Finding the scores and the target of each of Optax's losses in a step's graph.

A loss is known by its frame in the tracebacks, so it is found however it was imported, and also in
a step that was traced before the watch. Its arguments are the operands of one telling operation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensor_contracts.backends.jax.watch import lookups
from tensor_contracts.backends.jax.watch.graph import CASTS, Operation, Value
from tensor_contracts.backends.jax.watch.nodes import Nodes, as_written


class Arguments(NamedTuple):
    scores: Value
    target: Value
    axis: int | None = None  # of the classes
    target_shape: tuple[int, ...] | None = None  # as it met the scores, if they met by broadcasting


def _given(value: Value, loss: Operation) -> Value:
    """`value` before the loss has cast, reshaped or negated it."""
    moves = (*CASTS, "broadcast_in_dim", "neg")
    while value.maker and value.made_by in moves and value.maker.origin.loss == loss.origin.loss:
        value = value.inputs[0]
    return value


def _is_given(value: Value, loss: Operation) -> bool:
    maker = _given(value, loss).maker
    return value.number is None and (maker is None or maker.origin.loss != loss.origin.loss)


def _picked(operation: Operation, nodes: Nodes) -> Arguments | None:
    """The score of each label is picked."""
    if operation.origin.function == "take_along_axis":
        for labels, axis in lookups.indices_of(operation):
            return Arguments(operation.inputs[0], labels, axis)
    return None


def _weighed(operation: Operation, nodes: Nodes) -> Arguments | None:
    """The target is multiplied by the logarithm of the softmax or the sigmoid of the scores."""
    if operation.name != "mul":
        return None
    target, logarithms = (as_written(one, operation) for one in operation.inputs)
    call = logarithms.result_of
    if call is None or call.name not in ("log_softmax", "log_sigmoid"):
        return None
    if not _is_given(target, operation) or call.inputs[0].made_by == "neg":
        return None
    axis = nodes.of(logarithms).axis
    shape = target.shape if axis is None else None
    return Arguments(call.inputs[0], _given(target, operation), axis, shape)


def _diverged(operation: Operation, nodes: Nodes) -> Arguments | None:
    """The target is multiplied by its logarithm less the scores."""
    if operation.name != "mul" or operation.inputs[1].made_by != "sub":
        return None
    target, scores = operation.inputs[0], operation.inputs[1].inputs[1]
    if not (_is_given(target, operation) and _is_given(scores, operation)):
        return None
    return Arguments(_given(scores, operation), _given(target, operation))


def _compared(operation: Operation, nodes: Nodes) -> Arguments | None:
    """The target is subtracted from the scores, or for a hinge multiplied by them."""
    if operation.name != ("mul" if operation.origin.loss == "hinge_loss" else "sub"):
        return None
    scores, target = (as_written(one, operation) for one in operation.inputs)
    if not (_is_given(scores, operation) and _is_given(target, operation)):
        return None
    return Arguments(scores, _given(target, operation), None, target.shape)


class Kind(NamedTuple):
    wants: Any  # these two as in a `Loss`
    takes: Any
    arguments_at: Callable[[Operation, Nodes], Arguments | None]


KINDS = {
    "softmax_cross_entropy_with_integer_labels": Kind("logits", "classes", _picked),
    "softmax_cross_entropy": Kind("logits", "distribution", _weighed),
    "safe_softmax_cross_entropy": Kind("logits", "distribution", _weighed),
    "poly_loss_cross_entropy": Kind("logits", "distribution", _weighed),
    "sigmoid_binary_cross_entropy": Kind("logits", "binary", _weighed),
    "sigmoid_focal_loss": Kind("logits", "binary", _weighed),
    "kl_divergence": Kind("log-probabilities", "distribution", _diverged),
    **dict.fromkeys(
        ("huber_loss", "log_cosh", "hinge_loss"), Kind("numbers", "numbers", _compared)
    ),
}
