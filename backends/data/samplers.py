"""Which loader and which samples lie behind a `DataLoader` that the audit is given."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensor_contracts.backends.datasets import derives, ranks


def unwrapped(source: Any) -> Any:
    """The plain loader inside one that Accelerate, or a `Trainer`, has prepared; or `source`.

    The wrapper moves batches to a device. A dispatcher also deals them out among the ranks.
    """
    cls = type(source)
    is_dealt = derives(cls, "accelerate", "DataLoaderDispatcher") and ranks()[1] == 1
    if is_dealt or derives(cls, "accelerate", "DataLoaderShard"):
        return getattr(source, "base_dataloader", source)
    return source


def chosen_by(loader: Any, total: int) -> Any:
    """For each of `total` samples, whether the sampler was given it; `None` if it was given all."""
    batches = loader.batch_sampler
    if derives(type(batches), "accelerate", "BatchSamplerShard"):
        batches = batches.batch_sampler
    sampler: Any = getattr(batches, "sampler", None)
    if derives(type(sampler), "torch", "WeightedRandomSampler") and len(sampler.weights) == total:
        return np.asarray(sampler.weights.cpu()) > 0
    is_subset = derives(type(sampler), "torch", "SubsetRandomSampler")
    indices = getattr(sampler, "indices", None) if is_subset else sampler
    if indices is not None and hasattr(indices, "tolist"):
        indices = indices.tolist()
    if not isinstance(indices, (list, tuple, range)):
        return None
    listed, chosen = np.asarray(indices, np.int64), np.zeros(total, bool)
    chosen[listed[(-total <= listed) & (listed < total)]] = True
    return chosen
