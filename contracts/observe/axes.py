"""The axes of an inferred spec: which are fixed, which vary, and which share a name."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import numpy as np

from tensor_contracts.observe.layouts import NO_SIZE

_NAMES = ("n", "m", "k", "p", "q", "r")
_AT_ONCE = 8192
_MAX_COMPARED = 64  # axes that an axis is tried against for a shared name


def is_rare(count: float, total: float) -> bool:
    """Whether `count` of `total` are outliers, and no part of what the data is like."""
    return count <= total / 20 or (count <= 1 and total >= 5)


def commonest(sizes: Any, weights: Any) -> tuple[int, int]:
    """The size that has the most weight, and that weight."""
    if sizes.min() == sizes.max():
        return int(sizes[0]), int(weights.sum())
    counts: Counter[int] = Counter()
    for start in range(0, len(sizes), _AT_ONCE):  # sorting all would take ten times their memory
        distinct, where = np.unique(sizes[start : start + _AT_ONCE], return_inverse=True)
        totals = np.bincount(where, weights[start : start + _AT_ONCE]).astype(np.int64)
        counts.update(dict(zip(distinct.tolist(), totals.tolist(), strict=True)))
    return max(sorted(counts.items()), key=lambda pair: pair[1])


class Axis:
    """One axis, from arrays of the sizes seen, how often each was, and in which sample.

    `text` is a number or `_`; or `None` while it waits for a name, which is `wish` if that is free.
    """

    def __init__(self, sizes: Any, weights: Any, samples: Any, wish: str, may_vary: bool) -> None:
        self.wish = wish
        self.text: str | None = None
        (usual, count), total = commonest(sizes, weights), int(weights.sum())
        channels = wish == "c" and usual == 3 and sizes.min() >= 1 and sizes.max() <= 4
        if sizes.max() == NO_SIZE:
            self.text = "_"
        elif count == total or (not may_vary and (channels or is_rare(total - count, total))):
            self.text = str(usual)
        elif (samples[1:] > samples[:-1]).all():
            self._samples, self._sizes = samples, sizes
        else:
            self._samples, first, where = np.unique(samples, return_index=True, return_inverse=True)
            self._sizes = sizes[first]
            mixed = np.unique(samples[sizes != self._sizes[where]])
            if not is_rare(len(mixed), len(first)):
                self.text = "_"  # it differs between the items of one sample

    def agrees_with(self, other: Axis) -> bool:
        """Whether the two vary together, in nearly every sample that has both."""
        ours, theirs = self._sizes, other._sizes
        if not np.array_equal(self._samples, other._samples):
            ours = ours[np.isin(self._samples, other._samples)]
            theirs = theirs[np.isin(other._samples, self._samples)]
        agreed = ours[ours == theirs]
        varies = len(agreed) > 0 and bool(agreed.min() < agreed.max())
        return varies and is_rare(len(ours) - len(agreed), len(ours))


def name_axes(axes: list[Axis]) -> None:
    """Give each axis that varies a name. Those that agree share one."""
    named: list[Axis] = []
    spare = itertools.chain(_NAMES, (f"n{i}" for i in itertools.count(2)))
    for axis in axes:
        if axis.text is None:
            twin = next(filter(axis.agrees_with, named[:_MAX_COMPARED]), None)
            if twin is not None:
                axis.text = twin.text
                continue
            free = axis.wish and all(axis.wish != other.text for other in named)
            axis.text = axis.wish if free else next(spare)
            named.append(axis)


def customary_names(shape: list[int]) -> list[str]:
    """The names that the axes of an image would have, or else an empty one for each."""
    if len(shape) == 3 and NO_SIZE not in shape:
        first, middle, last = shape
        if first in (1, 3, 4) and min(middle, last) > first:
            return ["c", "h", "w"]
        if last in (1, 3, 4) and min(first, middle) > 4:
            return ["h", "w", "c"]
    return [""] * len(shape)
