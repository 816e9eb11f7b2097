"""Checks inside a `tf.data` pipeline.

A pipeline's steps are reached through the undocumented `_inputs` and `_functions`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor_contracts.backends.tensorflow.adapter import backend
from tensor_contracts.backends.tracing import machinery
from tensor_contracts.backends.unknown import Unknown


def map_with_position(dataset: Any, function: Callable[[Any, Unknown], Any]) -> Any:
    """`dataset` with `function` of each element and its position. The cardinality is kept."""

    @machinery
    def step(position: Any, element: Any) -> Any:
        return function(element, Unknown(backend, "size", position))

    return dataset.enumerate().map(step)


def runs_python(dataset: Any) -> bool:
    """Whether a step calls a `py_function`, after which a static shape may be a mere claim."""
    for wrapper in dataset._functions():
        graph = wrapper.function.graph
        bodies = [one.cached_definition.node_def for one in graph._functions.values()]
        kinds = [op.type for op in graph.get_operations()] + [n.op for b in bodies for n in b]
        if any("PyFunc" in kind for kind in kinds):
            return True
    return any(map(runs_python, dataset._inputs()))


def doubting_shapes(element: Any, function: Callable[[Any], Any]) -> Any:
    """`function` of `element` with its static shapes hidden, and given back afterwards."""

    def hide(part: Any) -> Any:
        plain = isinstance(part, tf.Tensor)
        return tf.raw_ops.PlaceholderWithDefault(input=part, shape=None) if plain else part

    def restore(checked: Any, original: Any) -> Any:
        if isinstance(original, tf.Tensor):
            checked = tf.identity(checked)
            checked.set_shape(original.shape)
        return checked

    return tf.nest.map_structure(restore, function(tf.nest.map_structure(hide, element)), element)
