"""The optimizers of a watched PyTorch model: what they hold, and the moment before they step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensor_contracts.backends.findings import Foreign, Idle
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.tracing import machinery

_STEPS_BEFORE_IDLE = 200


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
    """Calls `before_update(parameters, own, skipped)` when the gradients are about to be used."""

    def __init__(
        self,
        given: Sequence[Any],
        layers: Layers,
        before_update: Callable[[Sequence[Any], bool, Any], None],
    ) -> None:
        self.given = [_innermost(one) for one in given]
        self._layers, self._before_update = layers, before_update
        self._handle: Any = None
        self._unfed = {id(one): one for one in self.parameters() if one.requires_grad}
        self._steps = 0

    def parameters(self) -> list[Any]:
        return [one for optimizer in self.given for one in _held(optimizer)]

    def foreign(self) -> Foreign | None:
        known, held = set(map(id, self._layers.model.parameters())), self.parameters()
        foreign = tuple(one for one in held if id(one) not in known)
        if not foreign:
            return None
        return Foreign(self._layers.describe(self._layers.model), foreign, len(held))

    def idle(self, early: bool = False) -> Idle | None:
        """The trainable parameters that no step has had a gradient for. Each is told once."""
        if not self._unfed or self._steps < (_STEPS_BEFORE_IDLE if early else 1):
            return None
        unfed, self._unfed = self._unfed, {}
        named = self._layers.named_parameters()
        # With FSDP's flat parameters, a rank's part of a parameter can be empty.
        names = tuple(k for k, p in named if id(p) in unfed and p.requires_grad and p.numel())
        return Idle(self._layers.describe(self._layers.model), names) if names else None

    def attach(self) -> None:
        self._handle = register_optimizer_step_pre_hook(self._stepping)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()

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
            self._gradients_ready(optimizer, next(runs, False))  # L-BFGS runs it many times a step
            return loss

        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    @machinery
    def _gradients_ready(self, optimizer: Any, first: bool) -> None:
        held = _held(optimizer)
        own = first and bool(self.given) and optimizer is self.given[0]
        if not self.given:
            known = set(map(id, self._layers.model.parameters()))
            held = [one for one in held if id(one) in known]
        if self._unfed:
            self._unfed = {key: one for key, one in self._unfed.items() if one.grad is None}
        self._steps += own
        if held:
            # A scaler lets a fused optimizer step on an overflow, and tells it to do nothing.
            self._before_update(held, own, getattr(optimizer, "found_inf", None))
