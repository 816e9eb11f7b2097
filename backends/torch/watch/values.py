"""The cheap test for NaNs and infinities: a scalar for each tensor, and one read for all."""

from __future__ import annotations

import gc
import math
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from tensor_contracts.backends import symptoms
from tensor_contracts.backends.torch import private, values
from tensor_contracts.backends.torch.watch import internals

FINITE, MINUS_INFINITY, INFINITY, NAN = range(4)
NAMES = ("finite", "-inf", "inf", "NaN")
_LOWEST_USEFUL_SCALE = 2.0**-8
_PLAIN = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_OUTPUTS = (torch.Tensor, torch.distributions.Distribution, types.SimpleNamespace)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for _, tensor in symptoms.tensors_in(value, _is_tensor)]


def outputs_of(result: Any) -> list[torch.Tensor]:
    """As `tensors_of`, and also those that an object holds, such as a policy's distribution."""
    found = []
    for _, part in symptoms.tensors_in(result, lambda x: isinstance(x, _OUTPUTS)):
        found += [part] if isinstance(part, torch.Tensor) else outputs_of(vars(part))
    if found or isinstance(result, torch.nn.Module):
        return found
    return tensors_of(getattr(result, "__dict__", None))


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return [tensor for value in (*args, *kwargs.values()) for tensor in tensors_of(value)]


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's elements as an ordinary real tensor; `None` if none of them can be a NaN."""
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        if private.is_symbolic(tensor):
            return None
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        tensor = values.elements(tensor, False)
    if tensor.dtype not in _PLAIN:
        tensor = tensor.abs() if tensor.is_complex() else tensor.float()
    return tensor if tensor.numel() else None


def level_of(tensor: torch.Tensor) -> int:
    """The worst that `tensor` holds."""
    elements = readable(tensor)
    # FSDP frees the storage beneath a tensor and keeps the tensor.
    if elements is None or not elements.untyped_storage().nbytes():
        return FINITE
    least, greatest = (one.item() for one in elements.aminmax())
    return level_of_number(greatest) or level_of_number(least)


def level_of_number(number: float) -> int:
    if math.isfinite(number):
        return FINITE
    return NAN if math.isnan(number) else INFINITY if number > 0 else MINUS_INFINITY


def totals(gradients: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Scalars that are finite if the gradients are. A total can also overflow, so confirm."""
    on_cpu, elsewhere = [], []
    for gradient in gradients:
        plain = type(gradient) is torch.Tensor and gradient.layout is torch.strided
        if plain and gradient.is_cpu and gradient.dtype in _PLAIN:
            on_cpu.append(gradient.sum())
        elif (elements := readable(gradient)) is not None:
            elsewhere.append(elements)
    return on_cpu + (internals.norms(elsewhere) if elsewhere else [])


def read(scalars: Sequence[torch.Tensor]) -> list[float]:
    """All of `scalars`, by one transfer."""
    if not scalars:
        return []
    devices = {one.device for one in scalars}
    if len(devices) > 1:
        home = next(device for device in devices if device.type != "cpu")
        scalars = [one.to(home, non_blocking=True) for one in scalars]
    with torch.autocast(scalars[0].device.type, enabled=False):
        numbers: list[float] = torch.stack(list(scalars)).tolist()
    return numbers


class Scalers:
    """The gradient scalers in use. No optimizer knows its own, so they are found on the heap."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def expect_overflow(self) -> bool:
        """Whether one would skip a step and lower its scale, and has room left to do so."""
        if not self._known:
            gc.collect()
            scalers = (
                one for one in gc.get_objects() if issubclass(type(one), torch.amp.GradScaler)
            )
            self._known.update(one for one in scalers if internals.scale_of(one) is not None)
        scales = [float(scaler.get_scale()) for scaler in self._known]
        return bool(scales) and min(scales) >= _LOWEST_USEFUL_SCALE
