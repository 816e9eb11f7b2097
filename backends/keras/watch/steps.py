"""On TensorFlow, the functions that `fit`, `evaluate` and `predict` run for each batch."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tensor_contracts.backends.keras.watch.layers import held_by
from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.backends.protocols.watch import NonFinite

MAX_NUMBERS = 2**15  # that XLA can leave: their variable is made before the step is traced
_KINDS = ("train", "test", "predict")
_EXPORTERS = ("keras.src.export", "tensorflow.python.saved_model", "tensorflow.lite")


class StepFunctions:
    """Traces them anew with the checks in, and drops those traces at the end."""

    def __init__(self, probe: KerasProbe, explain: Callable[[BaseException], None]) -> None:
        self._probe, self._model, self._explain = probe, probe.model, explain
        self.running: str | None = None
        self._sound: Any = None  # the verdict of the last step, where XLA compiles it
        self._wrapped: dict[str, Any] = {}
        self._outdated: Any = None  # a step that is left as it is
        self._kept: Any = None  # of a step that failed under XLA: its judge's index, its numbers
        self._judges: list[Callable[[Any, int], None]] = []

    def attach(self) -> None:
        if self._trains_other_weights():
            self._outdated = self._model.train_function
        for kind in _KINDS:
            if getattr(self._model, f"{kind}_function", None) not in (None, self._outdated):
                getattr(self._model, f"make_{kind}_function")(force=True)

    def _trains_other_weights(self) -> bool:
        """Whether `trainable` has changed since `fit` traced its step. A new trace would differ."""
        model = self._model
        if getattr(model, "train_function", None) is None or model.run_eagerly:
            return False
        built_for = set(map(id, held_by(model.optimizer)))
        is_stock = type(model).train_step is keras.Model.train_step
        return is_stock and bool(built_for) and built_for != set(map(id, model.trainable_weights))

    def detach(self) -> None:
        for kind in self._wrapped:
            setattr(self._model, f"{kind}_function", None)
        self._wrapped = {}

    def exporting(self) -> bool:
        """Whether the model is traced to be saved, which must give what it gives unwatched."""
        if self.running or tf.executing_eagerly():
            return False
        modules = (
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
        )
        return any(str(module).startswith(_EXPORTERS) for module in modules)

    @property
    def reads_verdicts(self) -> bool:
        """Whether one of our steps is running, after which what XLA leaves will be read."""
        return self.running is not None and self._sound is not None

    def note(self, sound: Any) -> None:
        """From inside XLA, leave a verdict to be read after the step."""
        self._sound.assign(self._sound * tf.cast(sound, tf.float32))

    def keep(self, sound: Any, numbers: list[Any], judge: Callable[[Any, int], None]) -> None:
        """From inside XLA, leave the `numbers` of a failed step, for `judge` to read after it."""
        row = tf.stack([float(len(self._judges)), *numbers])
        padded = tf.pad(row, [[0, self._kept.shape[0] - row.shape[0]]])
        self._kept.assign(tf.where(sound, self._kept, padded))
        self._judges.append(judge)

    def around_make(
        self, kind: str, run: Callable[..., Any], model: Any, /, *a: Any, **k: Any
    ) -> Any:
        self._probe.is_on()  # which closes a watch that was abandoned
        on = model is self._model and self._probe.is_open
        made = run(model, *a, **k)
        function = getattr(model, f"{kind}_function", None)
        if on and function is not None and function is self._outdated:
            self._probe.listener.unchecked(
                "fit: `trainable` has changed since its step was traced, and Keras goes on "
                "training the earlier weights. Call compile() again"
            )
        elif on and function is not None and function is not self._wrapped.get(kind):
            self._wrapped[kind] = functools.partial(self._run, kind, function, self._policy())
            setattr(model, f"{kind}_function", self._wrapped[kind])
        return made

    def _policy(self) -> tuple[bool, bool]:
        """The settings that decide what a graph does about a NaN, and so are traced into it."""
        return self._probe.listener.active, self._probe.listener.fatal

    def _run(self, kind: str, function: Callable[..., Any], policy: Any, batches: Any) -> Any:
        if policy != self._policy() and self._probe.is_open:
            getattr(self._model, f"make_{kind}_function")(force=True)
            return getattr(self._model, f"{kind}_function")(batches)
        model, outer, self.running = self._model, self.running, kind
        try:
            compiled = model.jit_compile and not model.run_eagerly and not self._distributed()
            if compiled and self._probe.listener.active and self._probe.listener.finite.is_on:
                return self._run_compiled(kind, function, batches)
            return function(batches)
        except Exception as error:
            if self._sound is not None and isinstance(error, AssertionError):
                self._sound.assign(1.0)  # a contract has spoken for this step
            self._explain(error)
            raise
        finally:
            self.running = outer

    def _distributed(self) -> bool:
        return bool(self._model.distribute_strategy.num_replicas_in_sync > 1)

    def _run_compiled(self, kind: str, function: Callable[..., Any], batches: Any) -> Any:
        if self._sound is None:
            self._sound = tf.Variable(1.0, trainable=False)
            self._kept = tf.Variable(tf.zeros(1 + MAX_NUMBERS), trainable=False)
        if kind == "predict":  # it is given a list of batches, and joins their results
            results = function(batches)
            self._check(kind, batches)
            return results
        results, batches = None, iter(batches)
        for _, batch in zip(range(self._model.steps_per_execution), batches, strict=False):
            results = function(iter([batch]))
            self._check(kind, [batch])
        if results is None:
            raise StopIteration
        return results

    def _check(self, kind: str, batches: list[Any]) -> None:
        if self._sound.numpy():
            return
        self._sound.assign(1.0)
        probe, step = self._probe, self._probe.current_step()
        probe.values.read()  # a label out of range may be the cause
        if not probe.listener.fatal:  # the step has run as it would unwatched, update included
            index, *numbers = self._kept.numpy().tolist()
            self._judges[int(index)](numbers, step - 1 if kind == "train" else step)
            return
        for batch in batches:
            absent = lambda x: None if isinstance(x, tf.experimental.Optional) else x  # noqa: E731
            getattr(self._model, f"{kind}_step")(tf.nest.map_structure(absent, batch))
        # It went well the second time, as with other dropout masks it can.
        model = probe.describe_model()
        probe.report(NonFinite(model, "unknown", "NaN or inf", "output"), step)
