"""Stand-ins that check the samples of a dataset that someone else made, and leave it unchanged."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from tensor_contracts.backends import datasets
from tensor_contracts.data.samples import HELD, NO_SIZES, SampleContract
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.settings import settings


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
            contract = self._tensor_contracts_samples
            return functools.wraps(found)(lambda *a, **k: _derived(found(*a, **k), self, contract))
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
        own = self.__dict__  # __getattr__ slows every other way to these
        sample, checker = own["_tc_source"][key], own[HELD].checker
        if settings.off or checker.fast(sample, NO_SIZES, checker.schedule) is not None:
            return sample
        try:
            own[HELD].doubt(sample, own["_tc_source"], key)
        except ContractError:
            frames.trim_traceback()
            raise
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
    def __iter__(self) -> Any:
        return iter(self._tc_source)


class _Iterable(_Proxy):
    def __iter__(self) -> Iterator[Any]:
        source = self._tc_source
        return CheckedIterator(iter(source), self._tensor_contracts_samples, source)


class _Stepping(_Proxy):
    def __next__(self) -> Any:
        if "_tc_steps" not in self.__dict__:
            source, contract = self._tc_source, self._tensor_contracts_samples
            self.__dict__["_tc_steps"] = CheckedIterator(source, contract, source)
        return next(self.__dict__["_tc_steps"])


class _Joinable(_Proxy):
    def __add__(self, other: Any) -> Any:
        return self.__class__.__add__(self, other)  # type: ignore[operator]


class CheckedIterator(_Proxy):
    """Unlike a generator, it can go on after a sample that failed."""

    def __init__(self, source: Any, contract: SampleContract, stream: Any) -> None:
        super().__init__(source, contract)
        self.__dict__.update(_tc_stream=stream, _tc_position=0)

    def __iter__(self) -> Iterator[Any]:
        return self

    def send(self, value: Any) -> Any:
        return self._tc_check(self._tc_source.send(value))

    def __next__(self) -> Any:
        try:
            return self._tc_check(next(self._tc_source))
        except ContractError:
            frames.trim_traceback()
            raise

    def _tc_check(self, sample: Any) -> Any:
        own = self.__dict__
        position = own["_tc_position"]
        own["_tc_position"] = position + 1
        self._tensor_contracts_samples.at_position(sample, own["_tc_stream"], position)
        return sample


def _derived(result: Any, source: Any, contract: SampleContract) -> Any:
    """A Hugging Face dataset made from `source`. Columns that it drops leave the spec too."""
    form, kept = contract.checker.form, getattr(result, "column_names", None)
    if isinstance(kept, list) and not isinstance(form, str) and form[0] == "fields":
        dropped = set(source.column_names or ()).difference(kept)
        if dropped:
            contract = SampleContract(("fields", *(f for f in form[1:] if f[0] not in dropped)))
    return checked(result, contract)


def checked(source: Any, contract: SampleContract) -> Any:
    """A stand-in for `source`. Users' pickles name this function."""
    cls = source.__class__
    if datasets.derives(cls, "datasets", "DatasetDict", "IterableDatasetDict"):
        return cls({split: checked(part, contract) for split, part in source.items()})
    if inspect.isgenerator(source):
        return CheckedIterator(source, contract, source)
    indexed = datasets.is_map_style(cls)
    abilities = {
        _Sized: hasattr(cls, "__len__"),
        _Indexed if indexed else _Columns: hasattr(cls, "__getitem__"),
        _Batched: indexed and callable(getattr(source, "__getitems__", None)),
        _Keyed if issubclass(cls, Mapping) else _Iterable: hasattr(cls, "__iter__"),
        _Stepping: hasattr(cls, "__next__"),
        _Joinable: datasets.derives(cls, "torch", "Dataset"),
    }
    return _proxy_class(tuple(base for base, has in abilities.items() if has))(source, contract)


@functools.cache
def _proxy_class(bases: tuple[type, ...]) -> type:
    """Loaders choose by the methods that a dataset has, so a proxy must have no others."""
    return type("CheckedDataset", bases, {})
