"""The layers of a Keras model, for `tc.record`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tensor_contracts.backends import class_patches
from tensor_contracts.backends.keras.watch.layers import Layers
from tensor_contracts.backends.protocols.recording import Around


def is_model(value: Any) -> bool:
    return isinstance(value, keras.Layer)


def entry_of(layer: Any) -> Callable[..., Any]:
    entry: Callable[..., Any] = type(layer).call
    return entry


@contextlib.contextmanager
def intercepted(model: Any, around: Around) -> Iterator[None]:
    layers = Layers(model)
    running: list[Any] = []

    def name_of(layer: Any) -> str | None:
        if running and layer not in layers:
            layers.refresh()  # a layer can make others when it is built
        return layers.named[id(layer)][0] if layer in layers else None

    def while_running(name: str, layer: Any, *call: Any) -> Any:
        running.append(layer)
        try:
            return around(name, layer, *call)
        finally:
            running.pop()

    if isinstance(model, keras.Model):  # a step that is traced already would call no layer
        model.train_function = model.test_function = model.predict_function = None
    with class_patches.patched([keras.Layer], "__call__", name_of, while_running):
        yield
