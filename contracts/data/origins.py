"""Naming a sample by where it came from."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends import datasets


class Origin(NamedTuple):
    """`label` is short, for a list of samples; `title` also names the dataset."""

    label: str
    title: str
    index: int | None


def name_of(dataset: Any) -> str:
    cls = dataset.__class__
    return f"the {cls.__name__}" if cls.__module__ == "builtins" else str(cls.__name__)


def origin_in(dataset: Any, key: Any) -> Origin:
    """The origin of `dataset[key]`, beneath any `Subset`."""
    dataset, key = datasets.beneath_subsets(dataset, key)
    noun = "batch" if datasets.derives(dataset.__class__, "keras", "PyDataset") else "sample"
    label = f"{noun} {reprlib.repr(key)}"
    title = f"{label} of {name_of(dataset)}"
    held = datasets.part_holding(dataset, key)
    if held is not None:
        title += f" (in its part {held[0]}, {origin_in(*held[1:]).title})"
    return Origin(label, title, key if type(key) is int else None)


def origins_of_batch(samples: Sequence[Any]) -> list[Origin]:
    """The origin of each sample that a loader is collating; else its place in the batch."""
    origins = [Origin(f"item {i}", f"item {i} of the batch", None) for i in range(len(samples))]
    if "torch" not in sys.modules:
        return origins
    from tensor_contracts.backends.torch.data import fetch_in_progress

    dataset, keys, fetched = fetch_in_progress() or (None, [], [])
    if len(keys) != len(fetched):
        return origins
    # The user's own collate function may have dropped or sorted samples before it called ours.
    keys_of: dict[int, list[Any]] = {}
    for key, sample in zip(keys, fetched, strict=True):
        keys_of.setdefault(id(sample), []).append(key)
    dataset = getattr(dataset, "_tc_guarded", dataset)
    for i, sample in enumerate(samples):
        if keys_of.get(id(sample)):
            origins[i] = origin_in(dataset, keys_of[id(sample)].pop(0))
    return origins
