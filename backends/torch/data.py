"""PyTorch's loaders and process groups, as the audit and collate use them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler


class _Stream(IterableDataset[Any]):
    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def fetch_in_progress() -> tuple[Any, list[Any], list[Any]] | None:
    """The dataset, indices and samples of the batch that a loader is collating on this thread.

    A collate function is told none of these, so they are read from the frame of the loader's
    fetcher, which is undocumented.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "fetch" and "possibly_batched_index" in frame.f_code.co_varnames:
            known = frame.f_locals
            fetcher, samples = known.get("self"), known.get("data")
            if type(fetcher).__name__ != "_MapDatasetFetcher" or not isinstance(samples, list):
                return None
            assert fetcher is not None
            if not fetcher.auto_collation:
                return None
            return fetcher.dataset, list(known["possibly_batched_index"]), samples
        frame = frame.f_back
    return None


def is_plain_loader(source: Any) -> bool:
    """Whether `source` is a loader whose batches can be made again from its parts."""
    return isinstance(source, DataLoader) and type(source).__iter__ is DataLoader.__iter__


def is_in_order(loader: Any) -> bool:
    return isinstance(getattr(loader.batch_sampler, "sampler", loader.batch_sampler), SequentialSampler)


def through_workers(
    source: Any,
    draws: Iterable[list[Any]] | None,
    finish: Callable[[Any], Any],
    workers: int,
    like: Any = None,
) -> Iterator[Any]:
    """`finish` of each list of samples at `draws`; or, with no draws, of a stream's items.

    `like` is a loader whose way of starting workers, and of batching a stream, is to be kept.
    """
    options: dict[str, Any] = {"batch_sampler": draws}
    if draws is None:
        source, size = _Stream(source), like and like.batch_size
        options = {"batch_size": size, "drop_last": bool(size and like.drop_last)}
    if like is not None and workers:
        options |= {
            name: getattr(like, name)
            for name in ("worker_init_fn", "multiprocessing_context", "timeout")
        }
    # With a generator of its own, the loader leaves the global random state alone.
    seeds = torch.Generator()
    return iter(DataLoader(source, num_workers=workers, collate_fn=finish, generator=seeds, **options))


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in order of rank."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def extremes(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The least and greatest element of an ordinary tensor, at less cost than NumPy's two passes."""
    least, greatest = tensor.aminmax()
    return least.item(), greatest.item()
