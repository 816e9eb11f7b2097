"""Finding out how the unknown sizes of a traced call relate to each other.

A trace shows `None` both for an axis that keeps its size and for one that does not. So the call's
operations are copied into a scratch graph, with numbers for the arguments' unknown sizes, and
TensorFlow works out the shapes. Nothing runs, and the user's graph stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.protocols.recording import OpenAxis

_DEPENDS_ON_VALUES = ("Where", "Unique", "NonMaxSuppression", "DynamicPartition")
_MAX_OPERATIONS = 20_000
_TRIALS = ((192, 128), (704, 192), (37, 22), (3, 2), (9024, 64))
"""The first size of each trial, and the step to the next. The first two suit any U-Net. The last
two lie on either side of a limit, such as that of `ids[:512]`."""

_GROUPINGS: tuple[Callable[[Any, int], Hashable], ...] = (
    lambda tensor, axis: (id(tensor), axis),
    lambda tensor, axis: (id(tensor), axis) if axis else 0,
    lambda tensor, axis: axis,
)
"""Which open axes get the same size: none, then the first ones, then all in the same place. A later
grouping is tried only if the operations refuse an earlier one, which shows that they need it."""


def try_sizes(taken: Sequence[OpenAxis], given: Sequence[OpenAxis]) -> list[list[int]]:
    """The `SizeTrials` of TensorFlow."""
    if not taken or not all(tf.is_symbolic_tensor(tensor) for tensor, _ in (*taken, *given)):
        return []
    operations = _between([tensor for tensor, _ in taken], [tensor for tensor, _ in given])
    if operations is None:
        return []
    for grouping in _GROUPINGS:
        groups = list(dict.fromkeys(grouping(*axis) for axis in taken))
        trials = []
        for first, step in _TRIALS:
            sizes = [first + step * groups.index(grouping(*axis)) for axis in taken]
            try:
                trials.append(sizes + _sizes_given(operations, taken, sizes, given))
            except ValueError:
                if len(trials) < 2:
                    break
        else:
            return trials
    return []


def _between(inputs: list[Any], outputs: list[Any]) -> list[Any] | None:
    """The call's operations that depend on `inputs`, in the order in which they were made."""
    graph = inputs[0].graph
    if any(tensor.graph is not graph for tensor in (*inputs, *outputs)):
        return None
    made = graph.get_operations()
    since = made[max(made.index(tensor.op) for tensor in inputs) + 1 :]
    reached, operations = {id(tensor) for tensor in inputs}, []
    for operation in since:
        if any(id(tensor) in reached for tensor in operation.inputs):
            reached.update(map(id, operation.outputs))
            operations.append(operation)
    return operations if len(operations) <= _MAX_OPERATIONS else None


def _sizes_given(
    operations: list[Any], taken: Sequence[OpenAxis], sizes: list[int], given: Sequence[OpenAxis]
) -> list[int]:
    """The sizes of the axes `given`. Raises `ValueError` if an operation refuses its shapes."""
    shapes = {id(tensor): (tensor, tensor.shape.as_list()) for tensor, _ in taken}
    for (tensor, axis), size in zip(taken, sizes, strict=True):
        shapes[id(tensor)][1][axis] = size
    with tf.Graph().as_default():
        copies = {key: _placeholder(x, shape) for key, (x, shape) in shapes.items()}
        for operation in operations:
            copies.update(zip(map(id, operation.outputs), _copy(operation, copies), strict=True))
    keeps_batch = taken[0][1] == 0 and not any(
        operation.type.startswith(_DEPENDS_ON_VALUES) for operation in operations
    )
    found: list[int] = []
    unrelated: dict[tuple[int, int], int] = {}
    for tensor, axis in given:
        copy: Any = copies.get(id(tensor), tensor)
        size = copy.shape[axis]
        if size is None and axis == 0 and keeps_batch:  # as through the loop of an RNN
            size = sizes[0]
        elif size is None:
            size = unrelated.setdefault((id(tensor), axis), sizes[0] ** 2 + 7 * len(found) + 11)
        found.append(size)
    return found


def _placeholder(like: Any, shape: Any) -> Any:
    return tf.compat.v1.placeholder(like.dtype.base_dtype, shape)


def _copy(operation: Any, copies: dict[int, Any]) -> list[Any]:
    """The outputs of `operation` in the scratch graph."""
    attributes = dict(operation.node_def.attr)
    calls_a_function = any(x.HasField("func") or x.list.func for x in attributes.values())
    if calls_a_function or any(x.dtype in (tf.resource, tf.variant) for x in operation.inputs):
        return [_placeholder(x, x.shape) for x in operation.outputs]
    inputs = [copies[id(x)] if id(x) in copies else _from_outside(x) for x in operation.inputs]
    dtypes = [x.dtype for x in operation.outputs]
    graph = tf.compat.v1.get_default_graph()
    outputs = graph.create_op(operation.type, inputs, dtypes, attrs=attributes).outputs
    for copy, original in zip(outputs, operation.outputs, strict=True):
        copy.set_shape(original.shape)
    return list(outputs)


def _from_outside(tensor: Any) -> Any:
    """A tensor that does not depend on the arguments. Small integers may say what shape to make."""
    is_small = tensor.dtype.is_integer and (tensor.shape.num_elements() or 0) <= 64
    value = tf.get_static_value(tensor) if is_small else None
    return _placeholder(tensor, tensor.shape) if value is None else tf.constant(value, tensor.dtype)
