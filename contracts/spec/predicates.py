"""What `require=` is given: comparisons of sizes as text, and functions, here called predicates."""

from __future__ import annotations

import functools
import inspect
import os
import pickle
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensor_contracts.spec.errors import SpecError

RequireLike: TypeAlias = "str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None"
Requirements: TypeAlias = "tuple[str | Predicate, ...]"


class Predicate:
    """A function that was given to `require=`. Users' pickles name this class.

    It can be hashed and pickled even where the function cannot.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Predicate) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> object:
        # A method is a new object each time that it is looked up.
        return self.function if inspect.ismethod(self.function) else id(self.function)

    @functools.cached_property
    def name(self) -> str:
        """What a report calls it. A lambda is told by its parameters and its line."""
        function = _beneath_partials(self.function)
        name = str(getattr(function, "__name__", type(function).__name__))
        if name != "<lambda>":
            return name
        code = inspect.unwrap(function).__code__
        parameters = ", ".join(code.co_varnames[: code.co_argcount])
        return f"{name}({parameters}) at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"

    def signature(self) -> inspect.Signature | None:
        """`None` for a built-in that has none, and for a lambda that is made in compiled code."""
        try:
            return inspect.signature(self.function)
        except (TypeError, ValueError, AttributeError):
            return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Predicate:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if _copying.is_running or _pickles_by_name(_beneath_partials(self.function)):
            return Predicate, (self.function,)
        try:
            import cloudpickle  # type: ignore[import-untyped,import-not-found,unused-ignore]
        except ImportError:
            raise pickle.PicklingError(
                f"The requirement {self.name} has no name to be pickled by. Define it with def at "
                "the top level of a module, or pip install cloudpickle."
            ) from None
        _copying.is_running = True  # the function may refer to what it is a requirement of
        try:
            return restore_predicate, (cloudpickle.dumps(self.function), self.name)
        finally:
            _copying.is_running = False


class _Copying(threading.local):
    is_running = False


_copying = _Copying()


@functools.lru_cache(maxsize=64)
def restore_predicate(pickled: bytes, name: str) -> Predicate:
    """Rebuild a predicate that was copied by value. Users' pickles name this function.

    It is cached, so that specs which were equal in a loader are equal in its workers.
    """
    predicate = Predicate(pickle.loads(pickled))
    predicate.name = name  # cloudpickle may drop the name of the file
    return predicate


def _beneath_partials(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _pickles_by_name(function: Any) -> bool:
    try:
        return not isinstance(function, types.FunctionType) or bool(pickle.dumps(function))
    except (pickle.PicklingError, AttributeError):
        return False


def read_require(require: Any) -> Requirements:
    """The texts and the predicates in the value of a `require=`."""
    listed = () if require is None else require if isinstance(require, (list, tuple)) else [require]
    for one in listed:
        if not (isinstance(one, str) or callable(one)):
            raise SpecError(
                "require takes a comparison such as 'd % 8 == 0', a function, or a list of them, "
                f"not {type(one).__name__}."
            )
    return tuple([one if isinstance(one, str) else Predicate(one) for one in listed])


def predicates_in(form: object) -> list[Predicate]:
    """Those in the written form of a spec, or in a tuple of forms. Dynamo traces this."""
    if isinstance(form, Predicate):
        return [form]
    return [one for part in form for one in predicates_in(part)] if isinstance(form, tuple) else []


def with_predicates(form: Any, others: list[Any]) -> Any:
    """`form`, with its predicates replaced by `others`, which is used up. Dynamo traces this."""
    if isinstance(form, Predicate):
        return others.pop(0)
    if not isinstance(form, tuple):
        return form
    return tuple([with_predicates(part, others) for part in form])


def requirements_of_a_value(require: object) -> Requirements:
    """As `read_require`, for a spec or a dataset, whose predicates take one value."""
    requirements = read_require(require)
    for one in requirements:
        if isinstance(one, Predicate):
            _refuse_unless_of_one_value(one)
    return requirements


def _refuse_unless_of_one_value(predicate: Predicate) -> None:
    refuse_if_it_suspends(predicate)
    signature = predicate.signature()
    try:
        if signature is not None:
            signature.bind(None)
    except TypeError:
        raise SpecError(
            f"The requirement {predicate.name} takes {signature}, but that of a spec or a dataset "
            "is called with one argument: the whole value or sample."
        ) from None


def refuse_if_it_suspends(predicate: Predicate) -> None:
    """Raise `SpecError` for a function whose call gives a coroutine or a generator."""
    tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(predicate.function) for test in tests):
        raise SpecError(
            f"The requirement {predicate.name} must return its answer. It cannot yield or be async."
        )
