"""Stacking and padding samples into PyTorch tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from tensor_contracts.backends.private_names import optional
from tensor_contracts.backends.protocols.batching import Stacker

_KEPT = 2**14  # elements of padding that are kept from batch to batch
_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_}
# The documentation of default_collate tells users to add their classes here.
_RULES = optional("torch.utils.data._utils.collate:default_collate_fn_map", {})
_dtype = operator.attrgetter("dtype")


class TorchStacker(Stacker):
    tensor = torch.Tensor

    def stack_if_alike(self, values: Any) -> Any:
        try:
            if operator.countOf(map(_dtype, values), values[0].dtype) == len(values):
                return torch.stack(values) if get_worker_info() is None else default_collate(values)
        except (AttributeError, RuntimeError, TypeError):
            pass
        return None

    def stack(self, values: Sequence[Any]) -> Any:
        cls = type(values[0])
        if cls in _NUMBERS:
            return torch.from_numpy(np.array(values, _NUMBERS[cls]))
        if issubclass(cls, np.ndarray):
            values = self.convert(values)
        # In a worker this stacks straight into shared memory.
        return default_collate(values)  # type: ignore[arg-type]

    def has_rule_for(self, value: Any) -> bool:
        return isinstance(value, tuple(_RULES))

    def convert(self, values: Sequence[Any]) -> Sequence[Any]:
        return [value if isinstance(value, torch.Tensor) else _tensor(value) for value in values]

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def full(self, shape: Sequence[int], fill: Any, like: Any) -> Any:
        return like.new_full(shape, fill)

    def pad(
        self, values: Sequence[Any], by_axis: list[Any], to: list[int], fill: Any, left: bool
    ) -> Any:
        (lengths, *others), (longest, *rest) = by_axis, to
        if any(set(sizes) != {size} for sizes, size in zip(others, rest, strict=True)):
            if len({value.device for value in values}) > 1:
                raise RuntimeError("The tensors lie on several devices.")
            return super().pad(values, by_axis, to, fill, left)
        # One cat writes each element once, where pad_sequence fills the batch and then copies.
        first, widest = values[0], longest - min(lengths)
        if first.is_cpu and widest * max(math.prod(rest), 1) <= _KEPT:
            gaps = _kept_gaps(first.dtype, tuple(rest), fill)
        else:
            gaps = _Gaps(self.full((widest, *rest), fill, first))
        parts = []
        for value, length in zip(values, lengths, strict=True):
            if length == longest:  # an empty vector would send cat down its slow path
                parts.append(value)
            else:
                gap = gaps[longest - length]
                parts += (gap, value) if left else (value, gap)
        return torch.cat(parts).view(len(values), *to)

    def scatter(self, rows: Any, taken: Any, shape: Sequence[int], fill: Any) -> Any:
        batch = self.full(shape, fill, rows)
        try:
            batch.numpy()[taken] = rows.numpy()  # several times faster
        except (TypeError, RuntimeError):  # a dtype or device that NumPy lacks, or a gradient
            batch[torch.from_numpy(taken)] = rows
        return batch


class _Gaps(dict[int, torch.Tensor]):
    """The first rows of `filler`, by their number. To make a view costs more than a small copy."""

    def __init__(self, filler: torch.Tensor) -> None:
        self._filler = filler

    def __missing__(self, rows: int) -> torch.Tensor:
        gap = self[rows] = self._filler[:rows]
        return gap


@functools.lru_cache(maxsize=16)
def _kept_gaps(dtype: torch.dtype, row: tuple[int, ...], fill: Any) -> _Gaps:
    shape = (_KEPT // max(math.prod(row), 1), *row)
    return _Gaps(torch.full(shape, fill, dtype=dtype, device="cpu"))


def _tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, (np.ndarray, np.generic, int, float)):
        raise TypeError(f"A {type(value).__name__} does not go into a PyTorch batch.")
    if not isinstance(value, np.ndarray):
        value = np.array(value, _NUMBERS.get(type(value)))
    try:
        return torch.from_numpy(value)
    except ValueError:  # flipped, or in another byte order
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))


stacker = TorchStacker()
