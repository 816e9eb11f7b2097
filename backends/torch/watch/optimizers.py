"""The optimizers of a watched PyTorch model: what they hold, and the events of their steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tensor_contracts.backends.flow import INSPECTED_STEPS
from tensor_contracts.backends.protocols.layers import Layer
from tensor_contracts.backends.protocols.watch import Gradient, Listener, Milestone, Update
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.updates import Updates
from tensor_contracts.backends.tracing import machinery


def _held(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Lightning and Accelerate hand out wrappers, and it is the optimizer inside that steps."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"The optimizer of a PyTorch model must be a torch.optim.Optimizer, "
            f"not {type(optimizer).__name__}."
        )
    return optimizer


class Optimizers:
    """Tells the probe of each step of an optimizer, and answers the checks' questions on weights.

    `before_update(parameters, own, skipped)` is called when the gradients are about to be used.
    `after_update(optimizer, is_compiled)` is called when they have been used.
    `emits()` says whether a step at this moment is the user's, and so an event.
    """

    optimizers_hold_weights = True
    shows_idle_weights = True

    def __init__(
        self,
        given: Sequence[Any],
        layers: Layers,
        listener: Listener,
        before_update: Callable[[Sequence[Any], bool, Any], None],
        after_update: Callable[[Any, bool], None],
        emits: Callable[[], bool],
        updates: Updates,
    ) -> None:
        self._evidence = updates
        self.given = [_innermost(one) for one in given]
        self._layers, self._listener = layers, listener
        self._before_update, self._emits = before_update, emits
        self._after_update = after_update
        self._updates: dict[Any, int] = {}
        self._handles: list[Any] = []
        self.register_pre_hook: Callable[[Any], Any] = register_optimizer_step_pre_hook

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return self.given

    def parameters(self) -> list[Any]:
        return [one for optimizer in self.given for one in _held(optimizer)]

    def of_model(self) -> list[Any]:
        return list(self._layers.model.parameters())

    def of_optimizer(self, optimizer: Any) -> list[Any]:
        return _held(optimizer)

    def names_of(self, weights: Sequence[Any]) -> list[str]:
        asked = set(map(id, weights))
        return [name for name, one in self._layers.named_parameters() if id(one) in asked]

    def is_trainable(self, weight: Any) -> bool:
        return bool(weight.requires_grad)

    def shape_of(self, weight: Any) -> tuple[int, ...]:
        return tuple(weight.size())  # a lazy parameter has a size, but no `shape`

    def gradient_of(self, weight: Any) -> Any:
        return weight.grad

    def rate_of(self, optimizer: Any) -> float | None:
        rates = [group.get("lr") for group in optimizer.param_groups]
        return max(rates) if rates and all(isinstance(x, (int, float)) for x in rates) else None

    def layer_of(self, weight: Any) -> Layer:
        return self._layers.describe(self._layers.owner_of(weight))

    def has_custom_step(self, optimizer: Any) -> bool:
        return not type(optimizer).step.__module__.startswith("torch.")

    def _watched_parameters(self, optimizer: Any) -> list[Any]:
        """All that a given optimizer holds. If none was given, those that are the model's."""
        if self.given:
            return _held(optimizer) if optimizer in self.given else []
        known = set(map(id, self._layers.model.parameters()))
        return [one for one in _held(optimizer) if id(one) in known]

    def attach(self) -> None:
        self._handles = [
            self.register_pre_hook(self._stepping),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._updates = {}

    def emit_last_milestones(self) -> None:
        for optimizer, updates in self._updates.items():
            self._listener.emit(Milestone(optimizer, updates, is_last=True))

    @machinery
    def _after_step(
        self, optimizer: Any, args: Any, kwargs: Any, is_compiled: bool = False
    ) -> None:
        if self.given and optimizer not in self.given:
            return
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._after_step)(optimizer, args, kwargs, True)
            return
        if not self._emits() or not (self.given or self._watched_parameters(optimizer)):
            return
        self._evidence.after(optimizer)
        self._after_update(optimizer, is_compiled)
        if Update in self._listener.wanted:
            self._listener.emit(Update(optimizer))
        if getattr(optimizer, "found_inf", None) is None:  # or else a scaler may have skipped it
            updates = self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
            if updates in INSPECTED_STEPS:
                self._listener.emit(Milestone(optimizer, updates))

    @machinery
    def _stepping(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._stepping)(optimizer, args, kwargs)
        if self.given and optimizer not in self.given:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_ready(optimizer, True)
            return None
        runs = iter([True])

        @functools.wraps(closure)
        def checked() -> Any:
            loss = closure()
            if self._handles:  # the watch may have closed meanwhile
                self._gradients_ready(optimizer, next(runs, False))  # L-BFGS runs it many times
            return loss

        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    @machinery
    def _gradients_ready(self, optimizer: Any, first: bool) -> None:
        held = self._watched_parameters(optimizer)
        own = first and bool(self.given) and optimizer is self.given[0]
        if Gradient in self._listener.wanted and (held or self.given) and self._emits():
            self._listener.emit(Gradient(optimizer, held, [one.grad for one in held], own))
        if held and first and self._emits():
            self._evidence.before(optimizer)
        if held:
            # A scaler lets a fused optimizer step on an overflow, and tells it to do nothing.
            self._before_update(held, own, getattr(optimizer, "found_inf", None))
