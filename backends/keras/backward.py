"""The backward pass of a dry run of Keras layers. Their backend takes the gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tensor_contracts.backends.protocols.backward import Backward, Forward, StandIns
from tensor_contracts.backends.registry import dry_run_named


def _of_the_backend() -> Backward:
    found = dry_run_named(keras.backend.backend()).backward
    assert found is not None  # `verify` refuses a backend that has no gradients
    return found


def _trainable(holder: Any) -> list[Any]:
    variables = holder.trainable_variables if isinstance(holder, keras.Layer) else [holder]
    return [one for one in variables if one.trainable]


class Keras(Backward):
    def is_model(self, value: Any) -> bool:
        return isinstance(value, (keras.Layer, keras.Variable))

    def weights(self, holder: Any) -> list[tuple[str, Any]]:
        prefix = f"{holder.name}/"
        return [(f".{one.path.removeprefix(prefix)}", one.value) for one in _trainable(holder)]

    def gradients(
        self, forward: Forward, weights: Sequence[Any], inputs: Sequence[Any]
    ) -> list[Any]:
        return _of_the_backend().gradients(forward, weights, inputs)

    @contextlib.contextmanager
    def lending(self, models: Sequence[Any], stand_ins: StandIns) -> Iterator[None]:
        with contextlib.ExitStack() as contexts:
            if keras.backend.backend() == "jax":
                variables = [one for model in models for one in _trainable(model)]
                lent = [(one, stand_ins.get(id(one.value), one.value)) for one in variables]
                contexts.enter_context(keras.StatelessScope(lent, collect_losses=True))
                contexts.enter_context(_of_the_backend().lending(models, stand_ins))
            yield

    def added_losses(self, model: Any) -> list[Any]:
        return list(model.losses) if isinstance(model, keras.Layer) else []


backward = Keras()
