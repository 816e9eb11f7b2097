"""Stacking and padding samples into PyTorch tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.stacking import Stacker

_SMALL = 3000  # elements a sample; below this, copying one twice costs less than a call for it
_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_}
# The documentation of default_collate tells users to add their classes here.
_RULES = optional("torch.utils.data._utils.collate:default_collate_fn_map", {})
_device = operator.attrgetter("device")


class TorchStacker(Stacker):
    def stack(self, values: Sequence[Any]) -> Any:
        cls = type(values[0])
        if cls in _NUMBERS:
            return torch.from_numpy(np.array(values, _NUMBERS[cls]))
        if cls is torch.Tensor and get_worker_info() is None:
            return torch.stack(values)  # type: ignore[arg-type]
        if issubclass(cls, np.ndarray):
            values = self.convert(values)
        # In a worker this stacks straight into shared memory.
        return default_collate(values)  # type: ignore[arg-type]

    def has_rule_for(self, value: Any) -> bool:
        return isinstance(value, tuple(_RULES))

    def convert(self, values: Sequence[Any]) -> Sequence[Any]:
        return [value if isinstance(value, torch.Tensor) else _tensor(value) for value in values]

    def on_several_devices(self, values: Sequence[Any]) -> bool:
        return len(set(map(_device, values))) > 1

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def full(self, shape: Sequence[int], fill: Any, like: Any) -> Any:
        return like.new_full(shape, fill)

    def pad(self, values: Sequence[Any], by_axis: list[Any], to: list[int], fill: Any) -> Any:
        (lengths, *others), (longest, *rest) = by_axis, to
        if any(set(sizes) != {size} for sizes, size in zip(others, rest, strict=True)):
            return super().pad(values, by_axis, to, fill)
        if math.prod(to) <= _SMALL:
            return self.regroup(torch.cat(values), lengths, longest, fill)  # type: ignore[arg-type]
        # Each element is written once, where pad_sequence fills the whole batch and then copies.
        filler = self.full((longest - min(lengths), *rest), fill, values[0])
        parts = [
            part
            for v, n in zip(values, lengths, strict=True)
            for part in (v, filler[: longest - n])
        ]
        return torch.cat(parts).view(len(values), *to)

    def scatter(self, rows: Any, taken: Any, shape: Sequence[int], fill: Any) -> Any:
        batch = self.full(shape, fill, rows)
        try:
            batch.numpy()[taken] = rows.numpy()  # several times faster
        except (TypeError, RuntimeError):  # a dtype or device that NumPy lacks, or a gradient
            batch[torch.from_numpy(taken)] = rows
        return batch


def _tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, (np.ndarray, np.generic, int, float)):
        raise TypeError(f"A {type(value).__name__} does not go into a PyTorch batch.")
    if not isinstance(value, np.ndarray):
        value = np.array(value, _NUMBERS.get(type(value)))
    try:
        return torch.from_numpy(value)
    except ValueError:  # flipped, or in another byte order
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
