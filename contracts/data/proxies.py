"""Stand-ins that check the samples of a dataset that someone else made, and leave it unchanged."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tensor_contracts.backends import datasets
from tensor_contracts.data.origins import name_of
from tensor_contracts.data.samples import HELD, SampleContract


class _Proxy:
    """Attributes are the dataset's own, to read and to set, and so is what `isinstance` sees."""

    _tc_source: Any
    _tensor_contracts_samples: SampleContract

    def __init__(self, source: Any, contract: SampleContract) -> None:
        self.__dict__.update({"_tc_source": source, HELD: contract})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        cls: type = self._tc_source.__class__
        return cls

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._tc_source, name)
        if name in datasets.KEEPS_SAMPLES and datasets.is_hugging_face(self.__class__):
            return lambda *args, **kwargs: self._tc_like(found(*args, **kwargs))
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tc_source, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._tc_source, name)

    def __dir__(self) -> list[str]:
        return dir(self._tc_source)

    def __repr__(self) -> str:
        return repr(self._tc_source)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return checked, (self._tc_source, self._tensor_contracts_samples)

    def __copy__(self) -> Any:
        return self._tc_like(copy.copy(self._tc_source))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._tc_like(copy.deepcopy(self._tc_source, memo))

    def _tc_like(self, source: Any) -> Any:
        return checked(source, self._tensor_contracts_samples)


class _Sized(_Proxy):
    def __len__(self) -> int:
        return len(self._tc_source)


class _Indexed(_Proxy):
    def __getitem__(self, key: Any) -> Any:
        sample = self._tc_source[key]
        self._tensor_contracts_samples.at(sample, self._tc_source, key)
        return sample


class _Batched(_Proxy):
    def __getitems__(self, keys: Any) -> Any:
        samples = self._tc_source.__getitems__(keys)
        self._tensor_contracts_samples.each_at(samples, self._tc_source, keys)
        return samples


class _Columns(_Proxy):
    def __getitem__(self, name: Any) -> Any:
        return self._tc_source[name]


class _Keyed(_Proxy):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._tc_source)


class _Iterable(_Proxy):
    def __iter__(self) -> Iterator[Any]:
        source = self._tc_source
        return CheckedIterator(iter(source), self._tensor_contracts_samples, name_of(source))


class _Joinable(_Proxy):
    def __add__(self, other: Any) -> Any:
        return self.__class__.__add__(self, other)  # type: ignore[attr-defined]


class CheckedIterator(_Proxy):
    """Unlike a generator, it can go on after a sample that failed."""

    def __init__(self, source: Any, contract: SampleContract, name: str) -> None:
        super().__init__(source, contract)
        self.__dict__.update(_tc_name=name, _tc_position=0)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        sample, own = next(self._tc_source), self.__dict__
        position = own["_tc_position"]
        own["_tc_position"] = position + 1
        self._tensor_contracts_samples.at_position(sample, own["_tc_name"], position)
        return sample


def checked(source: Any, contract: SampleContract) -> Any:
    """A stand-in for `source`. Users' pickles name this function."""
    cls = source.__class__
    if hasattr(cls, "__next__") and not hasattr(cls, "__getitem__"):
        return CheckedIterator(source, contract, name_of(source))
    indexed = datasets.is_map_style(cls)
    abilities = {
        _Sized: hasattr(cls, "__len__"),
        _Indexed if indexed else _Columns: hasattr(cls, "__getitem__"),
        _Batched: indexed and callable(getattr(source, "__getitems__", None)),
        _Keyed if issubclass(cls, Mapping) else _Iterable: hasattr(cls, "__iter__"),
        _Joinable: datasets.derives(cls, "torch", "Dataset"),
    }
    return _proxy_class(tuple(base for base, has in abilities.items() if has))(source, contract)


@functools.cache
def _proxy_class(bases: tuple[type, ...]) -> type:
    """Loaders choose by the methods that a dataset has, so a proxy must have no others."""
    return type("CheckedDataset", bases, {})
