"""Stacking and padding samples into PyTorch tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from tensor_contracts.backends.stacking import Stacker

_SMALL = 512  # elements a sample; below this a copy costs less than the call that makes it


class TorchStacker(Stacker):
    def stack(self, values: Sequence[Any]) -> Any:
        # In a worker this stacks straight into shared memory.
        return default_collate(values)  # type: ignore[arg-type]

    other = stack

    def convert(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        return torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def full(self, shape: tuple[int, ...], fill: Any, like: Any) -> Any:
        return like.new_full(shape, fill)

    def positions(self, array: Any) -> Any:
        return torch.from_numpy(array)

    def pad(self, values: Sequence[Any], shapes: list[Any], to: tuple[int, ...], fill: Any) -> Any:
        lengths, *others = zip(*shapes, strict=True)
        if all(sizes.count(size) == len(sizes) for sizes, size in zip(others, to[1:], strict=True)):
            if math.prod(to) <= _SMALL:
                return self.regroup(torch.cat(tuple(values)), list(lengths), to[0], fill)
            if max(lengths) == to[0] and not isinstance(fill, complex) and float(fill) == fill:
                return pad_sequence(list(values), True, float(fill))
        return super().pad(values, shapes, to, fill)


