"""`watch` as a Keras callback."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import keras

from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.training.watch import watch
from tensor_contracts.training.watch.finding import WatchFinding
from tensor_contracts.training.watch.options import options_of

__all__ = ["Watch"]

_LOOPS = ("fit", "evaluate", "predict")


class Watch(keras.callbacks.Callback):  # type: ignore[misc]
    """`tc.watch` as a Keras callback, for `fit`, `evaluate` or `predict`.

    Args:
        finite: Whether to look for NaNs and infinities in outputs and gradients.
        batch: Whether to look for a reshape that cuts samples into several rows.
        devices: Whether to look for a layer whose weights lie on several devices.
        ignore: The names of the checks to leave out, such as "logits" or "mode".
        strict: Whether to raise a `ContractError` in the place of each warning.
        defer: Whether to read the value clauses of contracts once a step.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.predict(np.ones((2, 4)), verbose=0, callbacks=[Watch()]).shape
        (2, 1)
    """

    def __init__(
        self,
        *,
        finite: bool = True,
        batch: bool = True,
        devices: bool = True,
        ignore: str | Iterable[str] = (),
        strict: bool = False,
        defer: bool = False,
    ) -> None:
        super().__init__()
        switches = {"finite": finite, "batch": batch, "devices": devices}
        ignored = sorted(options_of(ignore, strict, defer, **switches).ignored)
        self._checks: dict[str, Any] = {
            **switches,
            "ignore": ignored,
            "strict": strict,
            "defer": defer,
        }
        self._open: tuple[str, watch.Watch] | None = None

    @property
    def findings(self) -> list[WatchFinding]:
        """What was found in every loop that this callback has watched."""
        # A callback that was pickled by an earlier release comes without the list.
        found: list[WatchFinding] = self.__dict__.setdefault("_findings", [])
        return found

    def set_model(self, model: Any) -> None:
        # Refuse a legacy tf_keras model here, before its fit fails on a callback of Keras 3.
        watch.watch(model, **self._checks)
        super().set_model(model)

    def _begin(self, loop: str) -> None:
        if self._open is not None:
            probe = self._open[1].probe
            if isinstance(probe, KerasProbe) and probe.is_on():
                return  # fit is validating
            self._open[1].__exit__(None, None, None)
        opened = watch.watch(self.model, **self._checks)
        opened._go_on_from(self.findings, self.__dict__.setdefault("_warned", set()))
        self._open = loop, opened.__enter__()
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((frame for frame in frames if frame.f_code.co_name in _LOOPS), None)
        if isinstance(opened.probe, KerasProbe) and caller is not None:
            # Keras tells no callback of an exception, so the probe looks if the loop still runs.
            opened.probe.is_abandoned = _Finished(caller)

    def _end(self, loop: str) -> None:
        if self._open is not None and self._open[0] == loop:
            (_, opened), self._open = self._open, None
            opened.__exit__(None, None, None)

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("fit")

    def on_train_end(self, logs: Any = None) -> None:
        self._end("fit")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("evaluate")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("evaluate")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict")


class _Finished:
    """Whether a frame has left its thread's stack."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._thread = frame, threading.get_ident()

    def __call__(self) -> bool:
        top = sys._current_frames().get(self._thread)
        return top is None or all(one is not self._frame for one, _ in traceback.walk_stack(top))
