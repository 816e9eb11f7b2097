"""`watch` on Keras's JAX backend: the steps of `fit`, `evaluate` and `predict` run as their twins.

Keras keeps each jitted step in the closure of a function on the model. While the watch is open the
model has a copy of that function, so nothing is traced again.
"""

from __future__ import annotations

import functools
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tensor_contracts.backends import user_frames
from tensor_contracts.backends.jax.watch import twins
from tensor_contracts.backends.jax.watch.plan import Wishes
from tensor_contracts.backends.jax.watch.probe import StepProbe
from tensor_contracts.backends.keras.watch.probe import KerasProbe
from tensor_contracts.backends.keras.watch.unread import Unread
from tensor_contracts.backends.protocols.watch import Cut, Listener

_KINDS = ("train", "test", "predict")
_STEPS_IN_CLOSURE = ("step_function", "multi_step_fn")
_TRAINER = "keras.src.backend.jax.trainer"


class _Steps(StepProbe):
    """Runs the steps of one kind. Each takes the model's state and a batch."""

    only_lookups = True  # Keras's losses are not Optax's

    def __init__(self, kind: str, probe: KerasProbe) -> None:
        super().__init__(type(probe.model).__name__, probe.listener)
        self._kind, self._probe, self._keras_model = kind, probe, probe.model
        self._state: Any = None
        self._held_back: list[Exception] = []

    def wishes(self) -> Wishes:
        """A metric may rightly be NaN."""
        return super().wishes()._replace(only_result="['loss']" if self._kind == "test" else "")

    def current_step(self) -> int:
        """While `fit` runs, the optimizer's count is only in the state."""
        if self._kind == "train" and self._state is not None:
            counts = [array for one, array in self._paired(self._state) if one.name == "iteration"]
            if counts and not counts[-1].is_deleted():
                accumulated = self._keras_model.optimizer.gradient_accumulation_steps or 1
                return int(counts[-1]) // int(accumulated) + 1
        return self._probe.current_step()

    def _paired(self, state: Any) -> list[tuple[Any, Any]]:
        """Each variable with its array in `state`."""
        model = self._keras_model
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if self._kind == "train" else []
        groups += [] if self._kind == "predict" else [model.metrics_variables]
        pairs = (zip(*both, strict=False) for both in zip(groups, state, strict=False))
        return [pair for group in pairs for pair in group]

    def raise_after_donation(self, error: Exception) -> None:
        self._held_back.append(error)

    def call(self, jitted: Any, state: Any, data: Any) -> Any:
        if not self._probe.is_on():
            return jitted(state, data)

        def names() -> dict[str, Any]:
            return {one.path: array for one, array in self._paired(state)} | {"data": data}

        self._state = state
        try:
            result = self.run(jitted, (state, data), {}, names)
            if self._held_back:
                self._state = result[1]
                raise self._held_back.pop()
            return result
        except Exception:
            self._give_back_state()
            raise
        finally:
            self._state = None

    def _give_back_state(self) -> None:
        """Keras empties the model's variables for a loop, and may leave them so after an error."""
        pairs = self._paired(self._state)
        if not any(isinstance(array, jax.Array) and array.is_deleted() for _, array in pairs):
            for variable, array in pairs:
                variable.assign(array)
            self._keras_model._jax_state_synced = True


class _Values(Unread):
    """The `index` check asks in an inspection of a step. No other is answered."""

    def __init__(self) -> None:
        self.running: _Steps | None = None

    def expect(self, tensor: Any, allowed: Any, then: Any) -> None:
        if self.running is not None:
            self.running.values.expect(tensor, allowed, then)


class JaxBackedProbe(KerasProbe):
    def __init__(self, model: Any, optimizers: Sequence[Any], listener: Listener) -> None:
        super().__init__(model, optimizers, listener)
        self.values = self._values = _Values()
        self._steps = {kind: _Steps(kind, self) for kind in _KINDS}
        self._copies: dict[str, Any] = {}
        for kind in _KINDS:
            setattr(self, f"around_make_{kind}", functools.partial(self._around_make, kind))

    def attach(self) -> None:
        if self.listener.active and Cut in self.listener.wanted:
            self.listener.unchecked("batch: on Keras's jax backend no reshape is followed")
        for steps in self._steps.values():
            steps.attach()
        super().attach()
        for kind in _KINDS:  # a callback opens its watch after the function was made
            self._replace(kind)

    def detach(self) -> None:
        for kind, copy in self._copies.items():
            if getattr(self.model, f"{kind}_function") is copy:
                setattr(self.model, f"{kind}_function", copy.unwatched)
        self._copies = {}
        super().detach()

    def _around_make(
        self, kind: str, run: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        made = run(model, *args, **kwargs)
        if model is self.model and self.is_on():
            self._replace(kind)
        return made

    def _replace(self, kind: str) -> None:
        function = getattr(self.model, f"{kind}_function", None)
        if function is None or function is self._copies.get(kind):
            return
        function = getattr(function, "unwatched", function)
        copy = _with_steps_replaced(function, functools.partial(self._run, kind))
        if copy is None:
            self._say_unchecked("no step of the model was found under jax.jit")
        else:
            copy.unwatched, self._copies[kind] = function, copy
            setattr(self.model, f"{kind}_function", copy)

    def _run(self, kind: str, jitted: Any, state: Any, data: Any) -> Any:
        self._values.running = steps = self._steps[kind]
        try:
            return steps.call(jitted, state, data)
        finally:
            self._values.running = None

    def call(self, run: Any, layer: Any, args: Any, kwargs: Any, outermost: bool) -> Any:
        if outermost and self.is_real_call(args, kwargs):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if _TRAINER not in map(user_frames.module_of, frames):
                self._say_unchecked("the model is called outside fit, evaluate and predict")
        return run(layer, *args, **kwargs)

    def _say_unchecked(self, why: str) -> None:
        if self.listener.active and self.listener.finite.is_on:
            self.listener.unchecked(f"finite: Keras's backend is jax, and {why}")


def _with_steps_replaced(function: Any, run: Callable[..., Any]) -> Any:
    """A copy of `function` that calls `run(step, ...)` for each jitted step. `None` without one."""
    if not isinstance(function, types.FunctionType):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    held = {name: cells[name].cell_contents for name in _STEPS_IN_CLOSURE if name in cells}
    steps = {name: step for name, step in held.items() if twins.is_jitted(step)}
    if not steps:
        return None
    cells |= {name: types.CellType(functools.partial(run, step)) for name, step in steps.items()}
    return types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(cells.values())
    )
