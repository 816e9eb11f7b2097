"""The record of one call of a watched model: enough to judge it, and to repeat it if it failed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tensor_contracts.backends.leaves import tensors_in
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.torch.watch.rows import shape_of

RandomState = dict[torch.device | None, torch.Tensor]
_CPU = torch.device("cpu")  # to compare with it is faster than to read `device.type`


class Call:
    """An outermost call of the model or of a layer: its inputs, never its activations."""

    def __init__(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        step: int,
        moved_to: torch.device | None = None,
    ) -> None:
        """`moved_to` is where a wrapper of `module` sends the inputs."""
        self.module, self.args, self.kwargs, self.step = module, args, kwargs, step
        self.moved_to = moved_to
        self.tensors = tensors = self._tensors()
        self.has_inputs = True
        self.computed: list[bool] = []
        self.shapes: list[tuple[int, ...]] = []
        self.devices: set[torch.device] = set()
        for tensor in tensors:
            self.computed.append(tensor.grad_fn is not None)
            self.devices.add(moved_to or tensor.device)
            if shape := shape_of(tensor):
                self.shapes.append(shape)
        self.with_gradients = torch.is_grad_enabled()
        self._autocast = _autocast(self.devices) if internals.names().any_autocast() else None
        self.random = random_state(self.devices)
        self.peaks: list[torch.Tensor] = []  # the greatest element of each output, until it is read
        # For each output, its gradient if that is small, or else the gradient's extremes.
        self.arrived: dict[int, torch.Tensor] = {}
        self.graph: weakref.ref[Any] | None = None  # dies with the autograd graph of the outputs

    @property
    def size(self) -> int:
        """The bytes of the inputs that are kept."""
        return sum(x.numel() * x.element_size() for x in self.tensors)

    @property
    def autocast(self) -> dict[str, torch.dtype | None]:
        """For each kind of device, the dtype of autocast during the call."""
        return self._autocast or dict.fromkeys(_autocast(self.devices))

    def _tensors(self) -> list[torch.Tensor]:
        if not self.kwargs and len(self.args) == 1 and type(self.args[0]) is torch.Tensor:
            return [self.args[0]]
        values = (*self.args, *self.kwargs.values())
        found = (tensor for value in values for tensor in tensors_in(value, torch.Tensor))
        return [tensor for tensor in found if not nn.parameter.is_lazy(tensor)]

    def detach_inputs(self) -> None:
        """Keep the values of the inputs, but not the graph and the activations behind them."""
        if any(self.computed):
            self.args, self.kwargs = mapped((self.args, self.kwargs), _detached, lambda x: x)
            self.tensors = self._tensors()

    def holds_a_graph(self) -> bool:
        """Whether an object among the inputs, such as a cache, holds tensors with a history."""
        return any(tensor.grad_fn is not None for tensor in self._tensors())

    def awaits_backward(self) -> bool:
        return not self.arrived and self.graph is not None and self.graph() is not None

    def release_inputs(self) -> None:
        self.args, self.kwargs, self.tensors, self.computed = (), {}, [], []
        self.has_inputs = False


def _autocast(devices: set[torch.device]) -> dict[str, torch.dtype | None]:
    return {
        kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in {"cpu", *(device.type for device in devices)}
        if torch.amp.is_autocast_available(kind)
    }


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


def mapped(value: Any, tensor: Callable[[torch.Tensor], Any], other: Callable[[Any], Any]) -> Any:
    """`value` rebuilt, with one function applied to its tensors and one to its other objects."""
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(part, tensor, other) for part in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(part, tensor, other) for part in value)
    if type(value) is dict:
        return {key: mapped(part, tensor, other) for key, part in value.items()}
    return other(value)


def random_state(devices: set[torch.device]) -> RandomState:
    states: RandomState = {None: torch.default_generator.get_state()}
    for device in devices:
        if (
            device != _CPU
            and device.type != "cpu"
            and hasattr(getattr(torch, device.type, None), "get_rng_state")
        ):
            states[device] = getattr(torch, device.type).get_rng_state(device)
    return states


def set_random_state(states: RandomState) -> None:
    for device, state in states.items():
        if device is None:
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
