"""The layers of a watched PyTorch model: their names, their tensors and where those lie."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tensor_contracts.backends import fault_signs, user_frames
from tensor_contracts.backends.leaves import leaves
from tensor_contracts.backends.protocols.layers import Channels, Layer
from tensor_contracts.backends.torch import private
from tensor_contracts.backends.torch.watch import internals

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_RANKS = {"1d": 3, "2d": 4, "3d": 5}


def inside_model(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. The frames outside this one are no part of the model's code."""
    return function(*args, **kwargs)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model beneath `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    inner = module.module if isinstance(module, _PARALLEL) else private.compiled_module(module)
    return module if inner is None else unwrapped(inner)


def destination_of_inputs(module: nn.Module) -> torch.device | None:
    """Where `module` moves its inputs, if it is a `DataParallel`, compiled or not."""
    if not isinstance(module, nn.DataParallel):
        inner = private.compiled_module(module)
        return None if inner is None else destination_of_inputs(inner)
    return next((one.device for one in module.parameters()), None)


class Site(NamedTuple):
    """A place in the model's code."""

    layer: Layer
    line: str | None


def _is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is PyTorch's. A subclass with its own may take other inputs."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner.__module__.startswith("torch.")


def _channels(module: Any) -> Channels | None:
    if isinstance(module, nn.Linear):
        return Channels(-1, module.in_features)
    if isinstance(module, nn.LayerNorm) and module.normalized_shape:
        return Channels(-1, module.normalized_shape[-1])
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        return Channels(-1, module.input_size)
    for name in ("in_channels", "num_features", "num_channels"):
        size = vars(module).get(name)
        stock = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn"))
        if isinstance(size, int) and stock is not nn.Module:
            return Channels(1, size, _RANKS.get(stock.__name__[-2:]))
    return None


def _is_placed(tensor: Any) -> bool:
    """A CPU scalar mixes with tensors on any device."""
    return isinstance(tensor, torch.Tensor) and not (tensor.is_cpu and tensor.ndim == 0)


class Layers:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules: dict[int, tuple[str, nn.Module]] = {}
        self._tables: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
        self.called: dict[int, None] = {}  # the ids of layers, in the order of their first calls
        self.refresh()

    def refresh(self) -> None:
        """Take in the layers that were added, wrapped or replaced."""
        named = [(internals.plain_name(k), one) for k, one in self.model.named_modules()]
        self.modules = {id(module): (name, module) for name, module in named}
        self.called = {key: None for key in list(self.called) if key in self.modules}
        self.sharded = any(internals.is_sharded(module) for _, module in named)
        # FSDP and Accelerate keep weights away from their layer's device until it runs.
        parked = self.sharded or private.is_offloaded(self.model)
        tables = [(module, internals.own_tensors(module)) for _, module in named]
        self._tables = [
            (module, *own)
            for module, own in tables
            if not parked and sum(map(len, own)) > 1 and not internals.prepares_its_call(module)
        ]

    def __contains__(self, module: object) -> bool:
        return id(module) in self.modules

    def note_call(self, module: nn.Module) -> None:
        if id(module) in self.modules:
            self.called[id(module)] = None

    def in_order_of_calls(self) -> list[nn.Module]:
        """The layers that have been called, in the order of their first calls."""
        return [self.modules[key][1] for key in list(self.called) if key in self.modules]

    def running(self, with_inputs: bool = True) -> Site | None:
        """The innermost layer that this thread is in, and the user's line, in the watched call."""
        # A frame in its own list would be a cycle, which keeps every activation on the stack.
        stack, edge = traceback.walk_stack(sys._getframe(1)), inside_model.__code__
        frames = list(itertools.takewhile(lambda one: one[0].f_code is not edge, stack))
        for module, args, kwargs in internals.calls_in(frames):
            if module in self:
                layer = self.describe(module, *((args, kwargs) if with_inputs else ()))
                return Site(layer, user_frames.users_line(frames))
        return None

    def site(self, with_inputs: bool = True) -> Site:
        """As `running`, or else the model."""
        return self.running(with_inputs) or Site(self.describe(self.model), None)

    def name_of(self, module: nn.Module) -> str:
        return self.modules[id(module)][0] if module in self else ""

    def weights(self, module: nn.Module) -> dict[str, Any]:
        tables = internals.own_tensors(module)
        return {name: one for table in tables for name, one in table.items() if one is not None}

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(internals.plain_name(k), one) for k, one in self.model.named_parameters()]

    def owner_of(self, tensor: torch.Tensor) -> nn.Module:
        for _, module in self.modules.values():
            for table in internals.own_tensors(module):
                if id(tensor) in map(id, table.values()):
                    return module
        return self.model

    def describe(
        self, module: nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Layer:
        stock = _is_stock(module)
        is_table = stock and isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        return Layer(
            self.name_of(module),
            type(module).__name__.removeprefix("FSDP"),
            fault_signs.named_inputs(module.forward, args, kwargs or {}),
            self.weights(module),
            _channels(module) if stock else None,
            vars(module).get("num_embeddings") if is_table else None,
            module.training,
        )

    def scattered(self) -> nn.Module | None:
        """The first layer whose own parameters and buffers lie on several devices."""
        if self._first_scattered() is None:
            return None
        self.refresh()  # the model may have been offloaded or sharded since
        return self._first_scattered()

    def _first_scattered(self) -> nn.Module | None:
        for module, parameters, buffers in self._tables:
            tensors = (*parameters.values(), *buffers.values())
            if len({one.device for one in tensors if one is not None}) > 1:
                if len({one.device for one in tensors if _is_placed(one)}) > 1:
                    return module
        return None

    def left_behind(
        self, module: nn.Module, devices: set[torch.device]
    ) -> list[tuple[nn.Module, str, torch.Tensor]]:
        """The plain tensor attributes in `module` that lie on none of `devices`."""
        return [
            (owner, f"{self.name_of(owner)}.{name}{leaf.path}".lstrip("."), leaf.value)
            for owner in (module.modules() if devices else ())
            for name, value in vars(owner).items()
            if isinstance(value, (torch.Tensor, tuple, list, dict))
            or dataclasses.is_dataclass(value)
            if not any(value is table for table in internals.own_tensors(owner))
            for leaf in leaves(value, plain=False)
            if _is_placed(leaf.value) and not isinstance(leaf.value, nn.Parameter)
            if leaf.value.device not in devices
        ]
