"""Dry runs of Keras layers. Their tensors are those of the backend."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import keras

from tensor_contracts.backends.keras.backward import backward
from tensor_contracts.backends.keras.declared_inputs import declared_inputs
from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.verify import DryRun, Undo
from tensor_contracts.backends.registry import dry_run_named

_SEEDS = "global_seed_generator"
_ADDED = ("name", "trainable", "dtype")


def _set_generator(generator: Any) -> None:
    write = optional("keras.src.backend.common.global_state:set_global_attribute")
    if write is not None:
        write(_SEEDS, generator)


class Keras(DryRun):
    backward = backward
    takes_dict_subclasses = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(keras.backend.backend())

    def declared_inputs(self, model: Any) -> Any:
        return declared_inputs(model)

    def holds_state(self, value: Any) -> bool:
        kinds = (keras.Layer, keras.Metric, keras.Optimizer, keras.Variable)
        return isinstance(value, (*kinds, keras.random.SeedGenerator))

    def snapshot(self, value: Any) -> Undo | None:
        return None  # a variable's attributes hold the backend's own, which its DryRun records

    def parts_of(self, value: Any) -> Iterable[Any]:
        return dry_run_named(self.name).parts_of(value)

    def training_keywords(self, holder: Any) -> dict[str, Any]:
        takes_it = isinstance(holder, keras.Layer)
        takes_it = takes_it and "training" in inspect.signature(holder.call).parameters
        return {"training": True} if takes_it else {}

    def is_unbuilt(self, holder: Any) -> bool:
        return isinstance(holder, keras.Layer) and not holder.built

    def twin(self, holder: Any) -> Any:
        classes, waiting = {}, [keras.Layer]
        while waiting:
            classes[waiting[-1].__name__] = waiting[-1]
            waiting += waiting.pop().__subclasses__()
        own = {k: cls for k, cls in classes.items() if not cls.__module__.startswith("keras.")}
        with keras.saving.custom_object_scope(own):
            config, takes = holder.get_config(), inspect.signature(holder.__init__).parameters
            # Keras adds name, trainable and dtype, which an __init__ without **kwargs refuses.
            if not any(one.kind == one.VAR_KEYWORD for one in takes.values()):
                config = {k: v for k, v in config.items() if k in takes or k not in _ADDED}
            return type(holder).from_config(config)

    def own_randomness(self) -> Undo:
        # The generator behind `keras.random` has no public name.
        read = optional("keras.src.backend.common.global_state:get_global_attribute")
        if read is None:
            return lambda: None
        undo = functools.partial(_set_generator, read(_SEEDS))
        _set_generator(None)
        return undo

    def reseed(self) -> None:
        _set_generator(keras.random.SeedGenerator(0))


dry_run = Keras()
