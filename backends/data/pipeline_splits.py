"""The part of its samples that a batched `tf.data` pipeline keeps by `take`, `skip` or `shard`.

This rests on the names of the steps' classes, and on their undocumented attributes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

_CUTS = ("Take", "Skip", "Shard")
_BATCHES = ("Batch", "ParallelBatch", "PaddedBatch")
_KEEPS_PLACES = ("AssertCardinality", "Cache", "Map", "Options", "ParallelMap", "Prefetch")


class Split(NamedTuple):
    """The samples of a split are those of the step `whole`, after each of `cuts` in turn."""

    whole: Any
    cuts: list[Callable[[Any], Any]]
    is_filtered_later: bool  # between the last cut and the batches

    def cut(self, samples: Any) -> Any:
        return functools.reduce(lambda part, cut: cut(part), self.cuts, samples)


def split_of(pipeline: Any, samples: Any) -> Split | None:
    """The part of the step `samples` that gets into the batches of `pipeline`; `None` if all do."""
    steps = [pipeline]
    while steps[-1] is not samples:
        steps += steps[-1]._inputs()
    # A cut after a `repeat` only says how long an epoch is.
    later = list(itertools.takewhile(lambda step: _kind(step) != "Repeat", steps[-2::-1]))
    if not any(_kind(step) in _CUTS for step in later):
        return None
    while _kind(later[-1]) not in _CUTS:
        later.pop()
    is_filtered = "Filter" in map(_kind, steps[: -1 - len(later)])
    whole, size, batchings = samples, 1, 0
    cuts: list[Callable[[Any], Any]] = []
    for step in later:
        kind = _kind(step)
        batchings += kind in (*_BATCHES, "GroupByWindow")
        if kind in _CUTS:
            cuts.append(functools.partial(_cut_as, step, size))
        elif kind in _BATCHES:
            size *= int(step._batch_size)
        elif kind not in _KEEPS_PLACES:  # only this step itself knows where each sample goes
            if batchings:
                return Split(later[-1], [operator.methodcaller("unbatch")] * batchings, False)
            whole, cuts = step, []
    return Split(whole, cuts, is_filtered)


def _cut_as(step: Any, size: int, samples: Any) -> Any:
    """Cut `samples` as `step` cuts their batches of this `size`."""
    if _kind(step) == "Shard":
        shards, index = int(step._num_shards), int(step._index)
        kept = samples.enumerate().filter(lambda n, _: n // size % shards == index)
        return kept.map(lambda _, sample: sample)
    count = max(int(step._count) * size, -1)
    return samples.take(count) if _kind(step) == "Take" else samples.skip(count)


def _kind(step: Any) -> str:
    return type(step).__name__.strip("_").removesuffix("Dataset")
