"""Dry runs in TensorFlow. The seeds of eager operations come from the undocumented `_rng`."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.verify import DryRun, Undo
from tensor_contracts.backends.tensorflow.backward import backward

_FUNCTION = tf.types.experimental.PolymorphicFunction
_SEALED = (
    *(tf.Tensor, tf.Variable, tf.Graph, tf.Operation, tf.TypeSpec, tf.GradientTape),
    *(tf.types.experimental.ConcreteFunction, tf.distribute.Strategy, tf.train.Checkpoint),
)


def _restoring(variable: Any) -> Undo:
    before = np.array(variable.numpy())

    def undo() -> None:
        now = np.asarray(variable.numpy())
        if now.shape != before.shape or now.tobytes() != before.tobytes():
            variable.assign(before)

    return undo


class TensorFlow(DryRun):
    name = "tensorflow"
    backward = backward
    integer = "int32"
    takes_dict_subclasses = False
    traces = True
    has_ragged_tensors = True

    def tensor(self, array: Any, dtype: str, device: Any) -> Any:
        def make() -> Any:
            return tf.constant(array) if dtype == "string" else tf.cast(tf.constant(array), dtype)

        if device is None:
            return make()
        kind = "GPU" if device.kind in ("cuda", "gpu") else device.kind.upper()
        with tf.device(f"{kind}:{device.number or 0}"):
            return tf.identity(make())

    def ragged(self, tensor: Any, lengths: tuple[int, ...], like: Any) -> Any:
        return tf.RaggedTensor.from_tensor(tensor, lengths=list(lengths))

    def holds_state(self, value: Any) -> bool:
        return isinstance(value, (tf.Module, tf.Variable, tf.random.Generator))

    def snapshot(self, value: Any) -> Undo | None:
        return _restoring(value) if isinstance(value, tf.Variable) else None

    def parts_of(self, value: Any) -> Iterable[Any]:
        """A module's `tf.function` methods: a trace would keep weights that a trial has made."""
        if not isinstance(value, tf.Module):
            return ()
        members = (member for base in type(value).__mro__ for member in vars(base).values())
        return [member for member in members if _FUNCTION in type(member).__mro__]

    def is_sealed(self, value: Any) -> bool:
        return not set(_SEALED).isdisjoint(type(value).__mro__)

    def is_unbuilt(self, holder: Any) -> bool:
        try:
            return isinstance(holder, tf.Module) and not holder.variables
        except ValueError:  # an unbuilt model of tf_keras, or a dict whose keys cannot be sorted
            return getattr(holder, "built", True) is False

    def own_randomness(self) -> Undo:
        undos = contextlib.ExitStack()
        with contextlib.suppress(RuntimeError):  # there is none where ops must be deterministic
            undos.callback(_restoring(tf.random.get_global_generator().state))
        context = optional("tensorflow.python.eager.context:context", dict)()
        for name in {"_seed", "_rng"} & set(getattr(context, "__dict__", ())):
            undos.callback(setattr, context, name, getattr(context, name))
        if hasattr(context, "_rng"):
            # Not the user's next seeds: a kernel is cached by seed, and counts its draws.
            context._rng = random.Random()
        return undos.close

    def reseed(self) -> None:
        tf.random.set_seed(0)
        with contextlib.suppress(RuntimeError):
            tf.random.get_global_generator().reset_from_seed(0)

    def traced(self, call: Any, inputs: Any, unknown: dict[int, set[int]]) -> Any:
        flat = tf.nest.flatten(inputs)
        places = [i for i, part in enumerate(flat) if isinstance(part, tf.Tensor)]
        tensors = [flat[i] for i in places]

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def arguments(given: Any) -> Any:
            symbolic = dict(zip(places, given, strict=True))
            return tf.nest.pack_sequence_as(inputs, [symbolic.get(*one) for one in enumerate(flat)])

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def only_tensors(result: Any) -> Any:
            return [part for part in tf.nest.flatten(result) if tf.is_tensor(part)]

        def step(*given: Any) -> Any:
            args, kwargs = arguments(given)
            return only_tensors(call(*args, **kwargs))

        specs = [
            tf.TensorSpec(
                [None if i in unknown.get(id(one), ()) else n for i, n in enumerate(one.shape)],
                one.dtype,
            )
            for one in tensors
        ]
        return tf.function(step).get_concrete_function(*specs)(*tensors)


dry_run = TensorFlow()
