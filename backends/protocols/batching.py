"""Stacking and padding samples into NumPy arrays. `torch/stacking.py` does the same for tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np


class Stacker:
    """Makes the arrays of a batch. This class makes NumPy's, and a subclass another framework's.

    A method raises `TypeError` for a value that no batch can hold, and some other error for
    values that do not fit together.
    """

    tensor: type = np.ndarray

    def stack_if_alike(self, values: Sequence[Any]) -> Any:
        """Stack `values` quickly if they are `tensor`s of one dtype and shape; else give `None`."""
        return None

    def stack(self, values: Sequence[Any]) -> Any:
        """Arrays of one shape, or numbers, along a new first axis."""
        return np.array(values) if isinstance(values[0], (int, float)) else np.stack(values)

    def has_rule_for(self, value: Any) -> bool:
        """Whether the user has taught `stack` the class of `value`."""
        return False

    def convert(self, values: Sequence[Any]) -> Sequence[Any]:
        """Each of `values` as an array of the kind that batches are."""
        return list(map(np.asarray, values))

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return np.empty(shape, dtype)

    def full(self, shape: Sequence[int], fill: Any, like: Any) -> Any:
        return np.full(shape, fill, like.dtype)

    def pad(
        self, values: Sequence[Any], by_axis: list[Any], to: list[int], fill: Any, left: bool
    ) -> Any:
        """Arrays, each filled out to the shape `to`, along a new first axis.

        `by_axis` has their sizes on each axis. With `left`, the fill comes before the values.
        """
        batch = self.full((len(values), *to), fill, values[0])
        for row, (value, *shape) in enumerate(zip(values, *by_axis, strict=True)):
            part = map(slice, map(operator.sub, to, shape), to) if left else map(slice, shape)
            batch[(row, *part)] = value
        return batch

    def regroup(self, rows: Any, lengths: Sequence[int], to: int, fill: Any, left: bool) -> Any:
        """`rows` cut into runs of these lengths, each filled out to the length `to`."""
        shape = (len(lengths), to, *rows.shape[1:])
        if len(lengths) * to == rows.shape[0]:
            return rows.reshape(shape)
        steps = np.arange(to)[::-1] if left else np.arange(to)
        return self.scatter(rows, steps < np.array(lengths)[:, None], shape, fill)

    def scatter(self, rows: Any, taken: Any, shape: Sequence[int], fill: Any) -> Any:
        """An array of `shape` with `rows` where the NumPy mask `taken` is true."""
        batch = self.full(shape, fill, rows)
        batch[taken] = rows
        return batch


stacker = Stacker()
