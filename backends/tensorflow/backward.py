"""The backward pass of a dry run in TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor_contracts.backends import numpy
from tensor_contracts.backends.leaves import leaves
from tensor_contracts.backends.protocols.backward import Backward, Forward, direction


class TensorFlow(Backward):
    def is_model(self, value: Any) -> bool:
        return isinstance(value, (tf.Module, tf.Variable))

    def weights(self, holder: Any) -> list[tuple[str, Any]]:
        if not isinstance(holder, tf.Module):
            found = leaves(holder, plain=False)
            variables = [one for one in found if isinstance(one.value, tf.Variable)]
            return [(one.path, one.value) for one in variables if _is_trained(one.value)]
        # A `tf.Module` does not list the weights of the Keras layers that it holds.
        modules = (holder, *holder.submodules)
        held = _flattened([vars(module) for module in modules])
        layers = [one for one in held if hasattr(one, "trainable_weights")]
        of_keras = [w for one in layers for w in one.trainable_weights if hasattr(w, "path")]
        names = {id(x): name for module in modules for name, x in vars(module).items()}
        own = filter(_is_trained, holder.trainable_variables)
        return [
            *((f".{names.get(id(one), one.name.removesuffix(':0'))}", one) for one in own),
            *((f".{one.path}", one.value) for one in of_keras),
        ]

    def gradients(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch(list(map(_stored, inputs)))
            outputs = [tf.convert_to_tensor(_stored(one)) for one in forward(weights, inputs)]
        sources = [*weights, *map(_stored, inputs)]
        if not (outputs and sources):
            return [None] * len(sources)
        factors = [
            tf.cast(tf.constant(direction(numpy.native(one.numpy()[...]), i)), one.dtype)
            for i, one in enumerate(outputs)
        ]
        return [_stored(one) for one in tape.gradient(outputs, sources, factors)]

    def added_losses(self, model: Any) -> list[Any]:
        is_legacy_keras = isinstance(model, tf.Module) and hasattr(model, "add_loss")
        return list(model.losses) if is_legacy_keras else []


def _flattened(value: Any) -> list[Any]:
    """As `tf.nest.flatten`, which refuses a dict whose keys cannot be sorted, as tf_keras has."""
    if not tf.nest.is_nested(value):
        return [value]
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, Sequence):
        return list(tf.nest.flatten(value))
    return [leaf for part in value for leaf in _flattened(part)]


def _is_trained(variable: Any) -> bool:
    return bool(variable.trainable and (variable.dtype.is_floating or variable.dtype.is_complex))


def _stored(tensor: Any) -> Any:
    """The elements that a ragged or sparse tensor stores; any other tensor itself."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, (tf.SparseTensor, tf.IndexedSlices)) else tensor


backward = TensorFlow()
