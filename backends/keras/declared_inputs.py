"""What the `Input` layers of a Keras model say about the argument of its call."""

from __future__ import annotations

import contextlib
from typing import Any

import keras

from tensor_contracts.backends.protocols.verify import DeclaredInput


def declared_inputs(model: Any) -> Any:
    """A `DeclaredInput`, or a list or dict of them; `None` if the model has no `Input`."""
    if not isinstance(model, keras.Model):
        return None
    try:
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):  # it is a subclass, or is not built
        return None
    if not hasattr(model, "inputs"):  # a subclass has the input of the model that has called it
        return None
    return _declared(model, inputs)


def _declared(model: Any, part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _declared(model, one) for key, one in part.items()}
    if isinstance(part, (list, tuple)):
        return [_declared(model, one) for one in part]
    shape = tuple(part.shape)
    is_open_at_the_end = shape[-1:] == (None,) and shape[1:2] != (None,)
    channels_first = is_open_at_the_end or keras.config.image_data_format() == "channels_first"
    return DeclaredInput(part.dtype, shape, channels_first, _vocabulary(model, part))


def _vocabulary(model: Any, tensor: Any) -> int | None:
    """The size of the least table that `tensor` is looked up in, if it holds ids."""
    sizes = []
    for layer in model.layers:
        with contextlib.suppress(AttributeError, ValueError):  # a layer that was never called
            if isinstance(layer, keras.layers.Embedding) and layer.input is tensor:
                sizes.append(layer.input_dim)
    return min(sizes, default=None)
