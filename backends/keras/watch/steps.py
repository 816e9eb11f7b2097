"""On TensorFlow, the functions that `fit`, `evaluate` and `predict` run for each batch."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensor_contracts.backends.findings import NonFinite

if TYPE_CHECKING:
    from tensor_contracts.backends.keras.watch.on_tensorflow import TensorFlowProbe

_KINDS = ("train", "test", "predict")
_EXPORTERS = ("keras.src.export", "tensorflow.python.saved_model", "tensorflow.lite")


class StepFunctions:
    """Traces them anew with the checks in, and drops those traces at the end."""

    def __init__(self, probe: TensorFlowProbe) -> None:
        self._probe, self._model = probe, probe.model
        self.running: str | None = None
        self._sound: Any = None  # the verdict of the last step, where XLA compiles it
        self._wrapped: dict[str, Any] = {}

    def attach(self) -> None:
        for kind in _KINDS:
            if getattr(self._model, f"{kind}_function", None) is not None:
                getattr(self._model, f"make_{kind}_function")(force=True)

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

    def note(self, sound: Any) -> bool:
        """From inside XLA, leave a verdict to be read after the step, if one of ours is running."""
        if self.running is None or self._sound is None:
            return False
        self._sound.assign(self._sound * tf.cast(sound, tf.float32))
        return True

    def around_make(
        self, kind: str, run: Callable[..., Any], model: Any, /, *a: Any, **k: Any
    ) -> Any:
        on = model is self._model and self._probe.is_on()
        made = run(model, *a, **k)
        function = getattr(model, f"{kind}_function", None)
        if on and function is not None and function is not self._wrapped.get(kind):
            self._wrapped[kind] = functools.partial(self._run, kind, function)
            setattr(model, f"{kind}_function", self._wrapped[kind])
        return made

    def _run(self, kind: str, function: Callable[..., Any], batches: Any) -> Any:
        model, outer, self.running = self._model, self.running, kind
        try:
            compiled = model.jit_compile and not model.run_eagerly and not self._distributed()
            if compiled and self._probe.listener.finite_due(None):
                return self._run_compiled(kind, function, batches)
            return function(batches)
        except Exception as error:
            self._probe.explain(error)
            raise
        finally:
            self.running = outer

    def _distributed(self) -> bool:
        return bool(self._model.distribute_strategy.num_replicas_in_sync > 1)

    def _run_compiled(self, kind: str, function: Callable[..., Any], batches: Any) -> Any:
        if self._sound is None:
            self._sound = tf.Variable(1.0, trainable=False)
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
        probe, step = self._probe, self._probe.step()
        for batch in batches:
            absent = lambda x: None if isinstance(x, tf.experimental.Optional) else x  # noqa: E731
            getattr(self._model, f"{kind}_step")(tf.nest.map_structure(absent, batch))
        if probe.listener.fatal:  # it went well the second time, as with other dropout masks it can
            model = probe.layers.describe(self._model)
            probe.report(NonFinite(model, "unknown", "NaN or inf", "output"), step)
