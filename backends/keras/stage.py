"""Dry runs of Keras layers. Their tensors are those of the backend."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.stage import Stage, Undo, restoring

_STATE = "keras.src.backend.common.global_state"
_SEEDS = "global_seed_generator"
_ADDED = ("name", "trainable", "dtype")


class Keras(Stage):
    @property
    def name(self) -> str:  # type: ignore[override]
        return str(keras.backend.backend())

    def holds_state(self, value: Any) -> bool:
        kinds = (keras.Layer, keras.Metric, keras.Optimizer, keras.Variable)
        return isinstance(value, (*kinds, keras.random.SeedGenerator))

    def snapshot(self, holder: Any) -> Undo:
        if isinstance(holder, keras.random.SeedGenerator):
            return restoring([holder.state])
        variables = [holder] if isinstance(holder, keras.Variable) else holder.variables
        of_optimizer = getattr(getattr(holder, "optimizer", None), "variables", ())
        return restoring([*variables, *getattr(holder, "metrics_variables", ()), *of_optimizer])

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

    @contextlib.contextmanager
    def own_randomness(self) -> Iterator[None]:
        """The generator behind `keras.random` has no public name."""
        state = optional(_STATE)
        if state is None:
            yield
            return
        before = state.get_global_attribute(_SEEDS)
        state.set_global_attribute(_SEEDS, None)
        try:
            yield
        finally:
            state.set_global_attribute(_SEEDS, before)

    def reseed(self) -> None:
        if (state := optional(_STATE)) is not None:
            state.set_global_attribute(_SEEDS, keras.random.SeedGenerator(0))


stage = Keras()
