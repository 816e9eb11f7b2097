"""Stacking and padding samples into NumPy arrays. `torch/stacking.py` does the same for tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


class Stacker:
    def stack(self, values: Sequence[Any]) -> Any:
        """Arrays of one shape, or numbers, along a new first axis."""
        return np.stack(values)

    def convert(self, value: Any) -> Any:
        return np.asarray(value)

    def other(self, values: Sequence[Any]) -> Any:
        """Values that are neither arrays nor containers. Raises `TypeError` if nothing can."""
        raise TypeError

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, dtype)

    def full(self, shape: tuple[int, ...], fill: Any, like: Any) -> Any:
        return np.full(shape, fill, like.dtype)

    def positions(self, array: Any) -> Any:
        return array

    def pad(self, values: Sequence[Any], shapes: list[Any], to: tuple[int, ...], fill: Any) -> Any:
        """Arrays no larger than `to`, each filled out to that shape, along a new first axis."""
        batch = self.full((len(values), *to), fill, values[0])
        for row, (value, shape) in enumerate(zip(values, shapes, strict=True)):
            batch[(row, *map(slice, shape))] = value
        return batch

    def regroup(self, rows: Any, lengths: list[int], to: int, fill: Any) -> Any:
        """`rows` cut into runs of these lengths, each filled out to the length `to`."""
        rest = tuple(rows.shape[1:])
        if len(lengths) * to != rows.shape[0]:
            taken = (np.arange(to) < np.array(lengths)[:, None]).ravel().nonzero()[0]
            rows, given = self.full((len(lengths) * to, *rest), fill, rows), rows
            rows[self.positions(taken)] = given
        return rows.reshape((len(lengths), to, *rest))


def stacker() -> Stacker:
    """Batches are tensors in a program that uses PyTorch, as its default collate makes them."""
    return _stacker("torch" in sys.modules)


@functools.cache
def _stacker(has_torch: bool) -> Stacker:
    if not has_torch:
        return Stacker()
    from tensor_contracts.backends.torch.stacking import TorchStacker

    return TorchStacker()
