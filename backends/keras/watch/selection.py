"""Choosing the probe for Keras's backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.backends.protocols.watch import Cut, Listener


class FailuresOnlyProbe(KerasProbe):
    """For a backend of Keras whose values and operations `watch` cannot see."""

    def attach(self) -> None:
        listener, backend = self.listener, keras.backend.backend()
        wanted = {"finite": listener.finite.is_on, "batch": Cut in listener.wanted}
        if listener.active and any(wanted.values()):
            names = " and ".join(name for name, on in wanted.items() if on)
            listener.unchecked(f"{names}: on Keras's {backend} backend only failures are explained")
        super().attach()


def probe_for(model: Any, optimizers: Sequence[Any], listener: Listener) -> KerasProbe:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from tensor_contracts.backends.keras.watch.on_tensorflow import TensorFlowProbe

        return TensorFlowProbe(model, optimizers, listener)
    if backend == "torch":
        from tensor_contracts.backends.keras.watch.on_torch import TorchBackedProbe

        return TorchBackedProbe(model, optimizers, listener)
    if backend == "jax":
        from tensor_contracts.backends.keras.watch.on_jax import JaxBackedProbe

        return JaxBackedProbe(model, optimizers, listener)
    return FailuresOnlyProbe(model, optimizers, listener)
