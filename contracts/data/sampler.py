"""`tc.BucketSampler`: batches whose samples share a key."""

from __future__ import annotations

import heapq
import math
import numbers
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from tensor_contracts.backends.datasets import ranks

_DRAWS_AT_ONCE = 4096  # so that a huge num_batches takes no memory


class BucketSampler:
    """A `batch_sampler` whose batches each hold samples of one key, such as one length.

    `keys[i]` is the key of sample `i`. By default each sample comes once an epoch. With `weights`,
    by key, each of `num_batches` batches draws its bucket anew. Call `set_epoch` before each epoch.
    """

    __module__ = "tensor_contracts"

    def __init__(
        self,
        keys: Iterable[Any],
        batch_size: int,
        *,
        weights: Mapping[Any, float] | None = None,
        num_batches: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self.seed, self.epoch, self.drop_last = whole_number(seed, "seed", 0), 0, drop_last
        buckets = _buckets(keys)
        self._buckets = [np.array(members) for members in buckets.values()]
        sizes = [len(members) for members in self._buckets]
        self._chances = None
        if weights is not None or num_batches is not None:
            shares = np.array(sizes if weights is None else _weights(weights, buckets), float)
            self._chances = shares / shares.max() / (shares / shares.max()).sum()
        self._count = sum(self._divided(size, self.batch_size) for size in sizes)
        if num_batches is not None:
            self._count = whole_number(num_batches, "num_batches", 1)
        if not self._count:
            raise ValueError(
                f"drop_last leaves no batch: the largest bucket has {max(sizes)} samples, "
                f"and batch_size is {batch_size}."
            )

    @property
    def sampler(self) -> BucketSampler:
        """Lightning and Accelerate call `set_epoch` on `batch_sampler.sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Each epoch has its own order, which is the same in every run and on every rank."""
        self.epoch = whole_number(epoch, "epoch", 0)

    def __len__(self) -> int:
        world = ranks()[1]
        if not (count := self._divided(self._count, world)):
            raise ValueError(
                f"drop_last leaves no batch: {self._count} do not go round {world} ranks."
            )
        return count

    def _divided(self, total: int, parts: int) -> int:
        rounds_down = self.drop_last and self._chances is None
        return total // parts if rounds_down else -(-total // parts)

    def __iter__(self) -> Iterator[list[int]]:
        rank, world = ranks()
        random = np.random.default_rng([self.seed, self.epoch])
        make = self._each_once if self._chances is None else self._drawn
        for number, batch in enumerate(make(random, len(self) * world)):
            if number % world == rank:
                yield batch.tolist()

    def _drawn(self, random: np.random.Generator, count: int) -> Iterator[Any]:
        for done in range(0, count, _DRAWS_AT_ONCE):
            some = min(_DRAWS_AT_ONCE, count - done)
            for bucket in random.choice(len(self._buckets), some, p=self._chances):
                members = self._buckets[bucket]
                yield random.choice(members, self.batch_size, len(members) < self.batch_size)

    def _each_once(self, random: np.random.Generator, count: int) -> Iterator[Any]:
        size, batches = self.batch_size, []
        for members in map(random.permutation, self._buckets):
            stop = len(members) - (size - 1) * self.drop_last
            batches += [members[start : start + size] for start in range(0, stop, size)]
        # For the ranks to have as many each, large batches are halved, so that no sample repeats.
        while len(batches) < count:
            largest = max(range(len(batches)), key=lambda i: len(batches[i]))
            if len(batches[largest]) == 1:
                batches += batches[: count - len(batches)]
            else:
                batches[largest : largest + 1] = np.array_split(batches[largest], 2)
        return (batches[i] for i in random.permutation(len(batches))[:count])


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def _listed(array: Any) -> Any:
    if hasattr(array, "tolist"):
        return array.tolist()
    return np.asarray(array).tolist() if hasattr(array, "__array__") else array


def _plain(key: Any) -> Hashable:
    """A tensor hashes by identity, so each would be a bucket of its own."""
    key = _listed(key)
    plain: Hashable = tuple(map(_plain, key)) if isinstance(key, (list, tuple)) else key
    return plain


def _buckets(keys: Any) -> dict[Hashable, list[int]]:
    if isinstance(keys, (str, Mapping, Set)) or not isinstance(keys, Iterable):
        raise TypeError(
            "keys must hold one key for each sample, in order, such as report.per_sample('n'), "
            f"not be a {type(keys).__name__}."
        )
    buckets: dict[Hashable, list[int]] = {}
    for index, key in enumerate(_listed(keys)):
        key = key if type(key) is int else _plain(key)
        if not isinstance(key, Hashable):
            raise TypeError(
                f"The key of sample {index} is a {type(key).__name__}, which has no hash."
            )
        if key != key:
            raise ValueError(f"The key of sample {index} is NaN, which equals no other key.")
        buckets.setdefault(key, []).append(index)
    if not buckets:
        raise ValueError("keys is empty, so there is no sample to draw.")
    return buckets


def _weights(weights: Any, buckets: Mapping[Hashable, Any]) -> list[float]:
    if not hasattr(weights, "items"):
        example = f"{{{reprlib.repr(next(iter(buckets)))}: 1.0}}"
        raise TypeError(f"weights must map keys to numbers, as {example} does.")
    shares = dict.fromkeys(buckets, 0.0)
    for given, weight in weights.items():
        key, weight = _plain(given), _plain(weight)
        if key not in shares:
            known = reprlib.repr(heapq.nsmallest(7, buckets, key=lambda k: (len(repr(k)), repr(k))))
            raise ValueError(
                f"weights has the key {key!r}, which no sample has. They have {known}."
            )
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"The weight of {key!r} is {weight!r}. It must be finite, and not negative."
            )
        shares[key] = float(weight)
    if not any(shares.values()):
        raise ValueError("All the weights are zero, so there is no bucket to draw.")
    return list(shares.values())
