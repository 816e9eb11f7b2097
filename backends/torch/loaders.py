"""PyTorch's loader workers and process groups, as the engines of an audit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, WeightedRandomSampler


class _Stream(IterableDataset[Any]):
    """A `worker_init_fn` reads and sets the attributes of the dataset that it finds."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.__dict__["_tc_items"] = items

    def __iter__(self) -> Iterator[Any]:
        items: Iterable[Any] = self._tc_items
        return iter(items)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_tc_")):
            raise AttributeError(name)
        return getattr(self._tc_items, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tc_items, name, value)


def is_plain(loader: Any) -> bool:
    """Whether the batches of `loader` can be made again from its dataset, sampler and collate."""
    return type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None


def chooses_samples(loader: Any) -> bool:
    """Whether the sampler is one that is given the samples to leave out."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return isinstance(sampler, (SubsetRandomSampler, WeightedRandomSampler))


def load(
    dataset: Any,
    draws: Iterable[Any] | None,
    finish: Callable[[Any], Any],
    workers: int,
    like: Any = None,
) -> Generator[Any, None, None]:
    """`finish` of the samples of each draw; or, with no draws, of each batch of a stream.

    `like` is the loader whose way of starting workers, and of batching a stream, is kept.
    """
    options: dict[str, Any] = {"batch_sampler": draws}
    if draws is None:
        dataset = _Stream(dataset)
        options = {"batch_size": like.batch_size, "drop_last": like.drop_last}
    if like is not None and workers:
        for name in ("worker_init_fn", "multiprocessing_context", "timeout"):
            options[name] = getattr(like, name)
    # With a generator of its own, the loader leaves the global random state alone.
    seeds = torch.Generator()
    yield from DataLoader(
        dataset, num_workers=workers, collate_fn=finish, generator=seeds, **options
    )


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in order of rank."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """Join the other processes that `torchrun` started, unless the user's code has."""
    if torch.distributed.is_initialized() or "MASTER_ADDR" not in os.environ:
        yield
        return
    torch.distributed.init_process_group("gloo")
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
