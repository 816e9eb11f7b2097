"""The Keras adapter: placeholders, variables and layers. Real tensors are those of its backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from tensor_contracts.backends import registry
from tensor_contracts.backends.protocols.rows import Rows
from tensor_contracts.backends.protocols.tensors import RAGGED, Backend, Device, Facts, Unchecked
from tensor_contracts.backends.unknown import Unknown


class Keras(Backend):
    name = "keras"
    has_devices = False

    def describe(self, value: Any) -> Facts | None:
        if isinstance(value, keras.Variable):
            return registry.describe(value.value)
        if not isinstance(value, keras.KerasTensor):
            return None
        ragged = range(1, (getattr(value, "ragged_rank", None) or 0) + 1)
        shape = tuple(
            size if size is not None else RAGGED if axis in ragged else Unknown(self, "axis")
            for axis, size in enumerate(value.shape)
        )
        return Facts(value, self, keras.backend.backend(), value.dtype, shape, None)

    def dtype_of(self, value: Any) -> str | None:
        if isinstance(value, keras.Layer):
            return str(value.compute_dtype)
        return str(value.dtype) if isinstance(value, (keras.Loss, keras.Metric)) else None

    def device_of(self, value: Any) -> Device | None:
        weights = value.weights if isinstance(value, keras.Layer) else ()
        facts = self.describe(weights[0]) if weights else None
        if facts is not None and facts.device is None:
            raise Unchecked("the device of the layer's weights is not known in a trace")
        return None if facts is None else facts.device

    def adopt(
        self, instance: Any, methods: tuple[str, ...], dropped: Callable[[str], None]
    ) -> dict[str, Callable[..., Any]]:
        if methods and isinstance(instance, keras.Model):  # its steps were traced without them
            instance.train_function = instance.test_function = instance.predict_function = None
        return {}

    def has_property(self, value: Any, word: str) -> bool:
        return True  # a placeholder stands for any tensor

    def rows_of(self, value: Any, axis: int) -> Rows:
        return Rows(())  # a placeholder has none

    def values_are(self, facts: Facts) -> str:
        return "absent"

    def decide(self, condition: Unknown) -> bool | None:
        return True  # a placeholder's open size can be whatever is asked


backend = Keras()
