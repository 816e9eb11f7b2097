"""Stand-ins that check the samples of a dataset that someone else made, and leave it unchanged."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from tensor_contracts.backends import datasets
from tensor_contracts.backends.data import hugging_face
from tensor_contracts.backends.data.callers import calling_package, is_adding_in_place
from tensor_contracts.data import accessors, loaders
from tensor_contracts.data.samples import HELD, NO_SIZES, SampleContract
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.settings import settings
from tensor_contracts.spec.structures import without_requirements

_PASSED_ON = (
    *("__len__", "__length_hint__", "__bool__", "__contains__", "__setitem__", "__delitem__"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__"),
    *("__str__", "__format__", "__call__", "__enter__", "__exit__"),
    *("__iadd__", "__imul__", "__ior__"),
)
"""The special methods that hand out no sample. Python looks for them on the stand-in's class."""
_JOINING = tuple(
    f"__{side}{name}__"
    for name in ("add", "sub", "mul", "truediv", "matmul", "and", "or", "xor")
    for side in ("", "r")
)
_IN_MEMORY = (list, dict, set, collections.deque, collections.UserList, collections.UserDict)
_keep = object.__setattr__  # on the stand-in itself


class _Proxy:
    """The base of every stand-in. It passes attributes and `isinstance` on to the dataset."""

    _tc_source: Any
    _tensor_contracts_samples: SampleContract

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        cls: type = self._tc_source.__class__
        return cls

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        attributes: dict[str, Any] = self._tc_source.__dict__
        return attributes

    def __getattr__(self, name: str) -> Any:
        source = object.__getattribute__(self, "_tc_source")
        found = getattr(source, name)
        if name in hugging_face.STORAGE and calling_package() == "datasets":
            self._tensor_contracts_samples.unchecked(
                source,
                "a function such as concatenate_datasets or split_dataset_by_node made another "
                "dataset of its rows. Give the contract to the result instead",
            )
        is_own_method = inspect.ismethod(found) and found.__self__ is source
        if is_own_method and getattr(found, "__name__", None) == name:
            return types.MethodType(_like_method(found.__func__), self)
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

    def _tc_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the dataset. If that returns `self`, the contract stays on."""
        result = getattr(self._tc_source, name)(*args, **kwargs)
        return self if result is self._tc_source else result


@functools.lru_cache(maxsize=1024)
def _like_method(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: _Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return self._tc_call(function.__name__, *args, **kwargs)

    return method


class _Indexed(_Proxy):
    def __getitem__(self, key: Any) -> Any:
        source, contract = self._tc_source, self._tensor_contracts_samples
        sample, checker = source[key], contract.checker
        if settings.off or checker.fast(sample, NO_SIZES, checker.schedule) is not None:
            return sample
        try:
            contract.doubt(sample, source, key)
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

    def __reversed__(self) -> Any:
        return reversed(self._tc_source)


class _Iterable(_Proxy):
    def __iter__(self) -> Iterator[Any]:
        source = self._tc_source
        return CheckedIterator(iter(source), self._tensor_contracts_samples, source)


class _Reversible(_Proxy):
    def __reversed__(self) -> Iterator[Any]:
        backwards = reversed(self._tc_source)
        return CheckedIterator(backwards, self._tensor_contracts_samples, backwards)


class _Stepping(_Proxy):
    _tc_steps: CheckedIterator | None = None

    def __next__(self) -> Any:
        steps, source = self._tc_steps, self._tc_source
        if steps is None:
            steps = CheckedIterator(source, self._tensor_contracts_samples, source)
            _keep(self, "_tc_steps", steps)
        return next(steps)


class _Loader(_Proxy):
    @property
    def collate_fn(self) -> Any:
        collate, contract = self._tc_source.collate_fn, self._tensor_contracts_samples
        return loaders.collate_to_hand_on(collate, _unwrapped(self), contract)


class CheckedIterator(_Proxy):
    """An iterator that checks each sample. Unlike a generator, it can go on after a failure."""

    _tc_stream: Any
    _tc_position: int

    def __new__(cls, source: Any, contract: SampleContract, stream: Any) -> CheckedIterator:
        return object.__new__(_SizedIterator if hasattr(type(source), "__len__") else cls)

    def __init__(self, source: Any, contract: SampleContract, stream: Any) -> None:
        _keep(self, "_tc_source", source)
        _keep(self, HELD, contract)
        _keep(self, "_tc_stream", stream)
        _keep(self, "_tc_position", 0)

    def __iter__(self) -> Iterator[Any]:
        return self

    def send(self, value: Any) -> Any:
        return self._tc_check(self._tc_source.send(value))

    def throw(self, *error: Any) -> Any:
        return self._tc_check(self._tc_source.throw(*error))

    def __next__(self) -> Any:
        try:
            return self._tc_check(next(self._tc_source))
        except ContractError:
            frames.trim_traceback()
            raise

    def _tc_check(self, sample: Any) -> Any:
        position = self._tc_position
        _keep(self, "_tc_position", position + 1)
        self._tensor_contracts_samples.at_position(sample, self._tc_stream, position)
        return sample


class _SizedIterator(CheckedIterator):
    def __len__(self) -> int:
        return len(self._tc_source)


def checked(source: Any, contract: SampleContract) -> Any:
    """A stand-in for `source`. Users' pickles name this function."""
    cls = source.__class__
    if datasets.derives(cls, "datasets", "DatasetDict", "IterableDatasetDict"):
        return cls({split: checked(part, contract) for split, part in source.items()})
    if inspect.isgenerator(source):
        return CheckedIterator(source, contract, source)
    batched = datasets.is_map_style(cls) and callable(getattr(source, "__getitems__", None))
    actual: type = type(source)
    proxy: Any = object.__new__(_proxy_class(cls, actual, batched, contract))
    _keep(proxy, "_tc_source", source)
    return proxy


@functools.lru_cache(maxsize=256)
def _proxy_class(cls: Any, actual: Any, batched: bool, contract: SampleContract) -> type:
    """The class of stand-ins for a dataset whose `__class__` is `cls` and whose type is `actual`.

    Loaders choose by the methods that a dataset has, so a stand-in must have no others.
    """
    indexed, keyed = datasets.is_map_style(cls), datasets.is_keyed(cls)
    if datasets.is_frame(cls):
        indexed, keyed = False, True
    abilities = {
        _Indexed if indexed else _Columns: hasattr(cls, "__getitem__"),
        _Batched: batched,
        _Keyed if keyed else _Iterable: hasattr(cls, "__iter__"),
        _Reversible: not (indexed or keyed) and hasattr(cls, "__reversed__"),
        _Stepping: hasattr(cls, "__next__"),
        _Loader: datasets.is_loader(cls),
    }
    bases: list[type] = [base for base, has in abilities.items() if has]
    members: dict[str, Any] = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "__hash__": object.__hash__,
        HELD: contract,
        # Lightning reads the signature of `loader.__init__`, then calls `type(loader)` with it.
        "__init__": property(lambda self: self._tc_source.__init__),
        "_tc_make": staticmethod(
            lambda *args, **kwargs: checked(actual(*args, **kwargs), contract)
        ),
        **_methods(cls),
    }
    if dataclasses.is_dataclass(cls):
        members["__dataclass_fields__"] = cls.__dataclass_fields__
    if datasets.derives(actual, "accelerate", "DataLoaderAdapter"):
        # Its `__class__` is DataLoader already, and Accelerate asks for its real class as well.
        own = next(base for base in actual.__mro__ if not issubclass(base, _Proxy))
        members |= {name: _read_from_source(name) for name in dir(own) if name[0] != "_"}
        bases.append(own)
    # A C function that refuses the stand-in of a list should not call it a list.
    name = f"checked {cls.__name__}" if cls.__module__ == "builtins" else cls.__name__
    return _StandInClass(name, tuple(bases), members)


class _StandInClass(type):
    """Calling the type of a stand-in makes another dataset of its class, with the contract."""

    def __call__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return cls._tc_make(*args, **kwargs)


def _read_from_source(name: str) -> property:
    return property(lambda self: _Proxy.__getattr__(self, name))


def _methods(cls: type) -> dict[str, Any]:
    """The methods of a stand-in for a `cls` that `__getattr__` cannot supply."""

    def has(name: str) -> bool:
        found = next((vars(base)[name] for base in cls.__mro__[:-1] if name in vars(base)), None)
        return found is not None

    methods: dict[str, Any] = {name: _passing_on(name) for name in _PASSED_ON if has(name)}
    methods |= {name: _joining(getattr(cls, name)) for name in _JOINING if has(name)}
    named = {name: _accessing(name, one) for name, one in accessors.accessors_of(cls).items()}
    if issubclass(cls, (list, tuple, collections.deque)) and not has("__radd__"):
        methods["__radd__"] = _added_to
        methods[datasets.FUNCTION_HOOK] = classmethod(_with_plain_sequences)
    if issubclass(cls, _IN_MEMORY) and has("copy"):
        named["copy"] = lambda self: self._tc_like(self._tc_source.copy())
    if datasets.is_hugging_face(cls):
        named |= {name: _deriving(name) for name in hugging_face.KEEPS_SAMPLES if has(name)}
    return methods | {name: functools.wraps(getattr(cls, name))(f) for name, f in named.items()}


def _unwrapped(value: Any) -> Any:
    while issubclass(type(value), _Proxy):
        value = value._tc_source
    return value


def _passing_on(name: str) -> Callable[..., Any]:
    compares = name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")

    def method(self: _Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return self._tc_call(name, *(map(_unwrapped, args) if compares else args), **kwargs)

    return method


def _joining(operator: Any) -> Callable[..., Any]:
    """An operator such as `+`, whose result holds the samples and has no contract of its own."""
    if inspect.isfunction(operator) and operator.__module__ != "collections":
        return operator  # which then reads the samples through the stand-in

    def method(self: Any, other: Any) -> Any:
        result = operator(_unwrapped(self), _unwrapped(other))
        if result is not NotImplemented:
            _check_now(self)
            _check_now(other)
        return result

    return method


def _check_now(operand: Any) -> None:
    """Check all the samples of a container in memory, if it is a stand-in."""
    if issubclass(type(operand), _Proxy):
        samples = operand.values() if datasets.is_keyed(operand.__class__) else operand
        collections.deque(samples, maxlen=0)


def _added_to(self: Any, other: Any) -> Any:
    """`other + self`. Python also asks this for `other += self`, which must extend `other`."""
    if is_adding_in_place() and hasattr(other, "__iadd__"):
        return NotImplemented
    _check_now(self)
    return other + _unwrapped(self)


def _with_plain_sequences(_: Any, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
    """Call a PyTorch function such as `stack`, which takes only true lists, on checked samples."""

    def plain(value: Any) -> Any:
        _check_now(value)
        return _unwrapped(value)

    return function(*map(plain, args), **{key: plain(v) for key, v in (kwargs or {}).items()})


def _accessing(name: str, accessor: accessors.Accessor) -> Callable[..., Any]:
    def method(self: _Proxy, /, *args: Any, **kwargs: Any) -> Any:
        contract, result = self._tensor_contracts_samples, self._tc_call(name, *args, **kwargs)
        given = (*args, *kwargs.values())
        return accessor(accessors.Call(contract, self._tc_source, self, given, result))

    return method


def _deriving(name: str) -> Callable[..., Any]:
    """A method of a Hugging Face dataset that keeps the samples, and so the contract."""

    def method(self: _Proxy, /, *args: Any, **kwargs: Any) -> Any:
        source, contract = self._tc_source, self._tensor_contracts_samples
        result = getattr(source, name)(*args, **kwargs)
        if not issubclass(type(source), _Proxy):  # or else that stand-in has noted them
            for part in result.values() if isinstance(result, dict) else [result]:
                hugging_face.note_original_rows(part, source, name)
        form = without_requirements(contract.checker.form)
        if not isinstance(form, str) and form[0] == "fields":
            columns = args[0] if args else kwargs.get("column_names")
            dropped = hugging_face.dropped_columns(name, columns, [key for key, _ in form[1:]])
            if dropped and form != contract.checker.form:
                why = f"{name} took columns that its require may need. Give it to the result anew"
                contract.unchecked(source, why)
            if dropped:
                contract = SampleContract(("fields", *(f for f in form[1:] if f[0] not in dropped)))
        return checked(result, contract)

    return method
