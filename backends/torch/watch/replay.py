"""Running a call again as it first ran, and leaving the model as it was."""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tensor_contracts.backends import symptoms
from tensor_contracts.backends.torch.watch import internals
from tensor_contracts.backends.torch.watch.layers import Layers
from tensor_contracts.backends.torch.watch.trace import Trace, within
from tensor_contracts.backends.torch.watch.values import outputs_of, tensors_of

_INERT = (type(None), bool, int, float, complex, str, bytes, slice, torch.dtype, torch.device)


class Call:
    """An outermost call of the model or of a layer: its inputs, never its activations."""

    def __init__(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        step: int,
    ) -> None:
        self.module, self.args, self.kwargs, self.step = module, args, kwargs, step
        self.devices = {tensor.device for tensor in inputs}
        self.size = sum(x.numel() * x.element_size() for x in inputs)
        self.with_gradients = torch.is_grad_enabled()
        kinds = {"cpu", *(device.type for device in self.devices)}
        self.autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in kinds
            if torch.amp.is_autocast_available(kind)
        }
        self.random = _random_state(self.devices)
        self.peaks: list[torch.Tensor] = []  # the greatest element of each output
        self.arrived: dict[int, tuple[torch.Tensor, ...]] = {}  # extremes of an output's gradient

    def is_repeatable(self) -> bool:
        """Whether the arguments are free of objects, such as a cache, that a call may change."""
        strange: list[Any] = []
        _copied((self.args, self.kwargs), strange)
        return not strange


class Replay(NamedTuple):
    trace: Trace
    outputs: list[torch.Tensor]
    leaves: list[torch.Tensor]  # the stand-ins that a backward pass gives gradients to
    error: Exception | None


def _random_state(devices: set[torch.device]) -> dict[torch.device | None, torch.Tensor]:
    states: dict[torch.device | None, torch.Tensor] = {None: torch.get_rng_state()}
    for device in devices:
        if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state"):
            states[device] = getattr(torch, device.type).get_rng_state(device)
    return states


def _set_random_state(states: dict[torch.device | None, torch.Tensor]) -> None:
    for device, state in states.items():
        if device is None:
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)


def _copied(value: Any, strange: list[Any]) -> Any:
    """`value` with fresh tensors. What cannot be taken apart is noted in `strange`."""
    if isinstance(value, torch.Tensor):
        fresh = value.detach().clone()
        return fresh.requires_grad_().clone() if value.requires_grad else fresh
    if isinstance(value, (tuple, list)):
        parts = [_copied(part, strange) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if type(value) is dict:
        return {key: _copied(part, strange) for key, part in value.items()}
    if isinstance(value, (*_INERT, nn.Module)):
        return value
    strange.append(value)
    try:
        return copy.deepcopy(value)
    except Exception:  # it holds a lock, or a tensor with a history
        return value


@contextlib.contextmanager
def _stand_ins(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Give each layer attributes, buffers and parameter objects that can be thrown away.

    Restoring a buffer in place would break the backward pass that has saved it.
    """
    saved = [(module, dict(vars(module))) for module in model.modules()]
    made: dict[int, torch.Tensor] = {}

    def stand_in(value: Any) -> Any:
        if type(value) in (list, dict, set):
            return copy.copy(value)
        if type(value) not in (nn.Parameter, torch.Tensor) or value.grad_fn is not None:
            return value
        if id(value) not in made:
            shared = value.requires_grad and not value.is_inference()
            data = value.detach() if shared else value.detach().clone()
            is_parameter = type(value) is nn.Parameter
            made[id(value)] = nn.Parameter(data, value.requires_grad) if is_parameter else data
        return made[id(value)]

    try:
        for module, attributes in saved:
            vars(module).update({name: stand_in(value) for name, value in attributes.items()})
            for table in internals.own_tensors(module):
                if type(table) is dict:  # a scripted module's table is a view, and not copied
                    table.update({name: stand_in(value) for name, value in table.items()})
        yield [one for one in made.values() if one.requires_grad]
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


@contextlib.contextmanager
def _as_it_was(call: Call) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_set_random_state, _random_state(call.devices))
        _set_random_state(call.random)
        for name in ("random", "numpy.random"):  # layer drop and masking draw from these
            module = sys.modules.get(name)
            if module is not None:
                get, put = (
                    ("getstate", "setstate") if name == "random" else ("get_state", "set_state")
                )
                stack.callback(getattr(module, put), getattr(module, get)())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(call.with_gradients))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def replay(
    call: Call,
    layers: Layers,
    values: bool,
    seeds: dict[int, float] | None = None,
    alone: bool = True,
) -> Replay:
    """Run `call` eagerly under a trace. `seeds` has the size of the gradient for each output.

    With `alone`, a collective raises `NeedsOtherRanks`.
    """
    own: Any = contextlib.nullcontext([]) if layers.sharded else _stand_ins(call.module)
    with _as_it_was(call), own as leaves:
        args, kwargs = _copied((call.args, call.kwargs), [])
        trace = Trace(
            layers, symptoms.named_inputs(call.module.forward, args, kwargs), values, alone
        )
        outputs: list[torch.Tensor] = []
        try:
            with contextlib.ExitStack() as stack:
                for kind, dtype in call.autocast.items():
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, False))
                outputs = outputs_of(within(trace, call.module, *args, **kwargs))
            if seeds:
                ends = [outputs[position] for position in seeds]
                gradients = [
                    torch.rand_like(end) * size
                    for end, size in zip(ends, seeds.values(), strict=True)
                ]
                given = [x for x in tensors_of((args, kwargs)) if x.requires_grad]
                for tensor in given:
                    tensor.retain_grad()
                within(trace, torch.autograd.backward, ends, gradients)
                leaves = [*leaves, *given]
        except Exception as error:
            return Replay(trace, outputs, leaves, error)
        return Replay(trace, outputs, leaves, None)
