"""A contract on one instance, for a method that cannot be set on that instance.

Python looks for `__call__` on the class alone, and a method bound to a JAX module would go on using
the old weights once the module is rebuilt. So the instance only holds its contracts, as data, and
the class gets a method that looks for them. Other instances are called as before.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import module_attributes
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.report.unchecked import warn_not_checked
from tensor_contracts.enforce.targets import borrowed
from tensor_contracts.enforce.targets.functions import on_function
from tensor_contracts.spec.errors import SpecError

HELD = "_tensor_contracts_held"
_patching = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Held:
    """The contracts of an instance of `cls` on its method `name`.

    `method` is the class's `original` under those contracts.
    """

    cls: type
    name: str
    contracts: tuple[ContractArguments, ...]
    original: Any = dataclasses.field(compare=False, repr=False)
    method: Any = dataclasses.field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_held, (self.cls, self.name, self.contracts)

    def is_for(self, instance: Any, cls: type) -> bool:
        """Whether the method of `cls` is the one to apply these contracts to `instance`."""
        # dill moves an object that it has loaded to the class of the same name in `__main__`.
        is_moved = type(instance) is cls and cls.__qualname__ == self.cls.__qualname__
        return self.cls is cls or is_moved

    def around(self, original: Any) -> Any:
        """`original` under the contracts. The class may have been given a new one."""
        if isinstance(original, borrowed.Borrowed):
            original = original.method_for(self.cls)
        return self.method if original is self.original else _contracted(original, self.contracts)


def can_attach(instance: Any) -> bool:
    """Whether `instance` takes a new attribute, and its class a new method."""
    is_immutable_type = type(instance).__flags__ & (1 << 8)
    return isinstance(getattr(instance, "__dict__", None), dict) and not is_immutable_type


def held_by(instance: Any) -> Held | None:
    """The contracts that `attach` gave to `instance`."""
    cls = type(instance)
    held = module_attributes.attribute_reader(cls, HELD)(instance) if can_attach(instance) else None
    return held if held is not None and held.is_for(instance, cls) else None


def attach(
    instance: Any, name: str, contract_arguments: ContractArguments, replace: bool = False
) -> Any:
    """Put a contract on the method `name` of `instance` alone. An immutable one is copied."""
    cls, earlier = type(instance), None if replace else held_by(instance)
    held = _hold(
        cls, name, (*earlier.contracts, contract_arguments) if earlier else (contract_arguments,)
    )
    instance = module_attributes.with_attribute(instance, HELD, held)
    if held_by(module_attributes.rebuilt_as_tree(instance)) is None:
        why = (
            "the copies that jax.jit, jax.grad and jax.tree.map make of this instance, which leave "
            "its contract behind. Put the contract on the class."
        )
        warn_not_checked(f"{cls.__name__}.{name}", [why])
    return instance


def restore_held(cls: type, name: str, contracts: tuple[ContractArguments, ...]) -> Held:
    """Rebuild a pickled `Held`. Users' pickles name this function, so it cannot change."""
    namesake = getattr(sys.modules.get("__main__"), cls.__name__, None)
    if cls.__module__ == "__main__" and isinstance(namesake, type) and namesake is not cls:
        with contextlib.suppress(AttributeError, SpecError):  # it is some other class
            _hold(namesake, name, contracts)
    return _hold(cls, name, contracts)


def _hold(cls: type, name: str, contracts: tuple[ContractArguments, ...]) -> Held:
    """Prepare `cls` for instances with these contracts."""
    with _patching:
        original = original_method(cls, name)
        method = _contracted(original, contracts)
        if not _dispatches(cls, name):
            # A borrowed method stays beneath the dispatcher, for the sake of the subclasses.
            own = vars(cls).get(name)
            beneath = own if isinstance(own, borrowed.Borrowed) else original
            setattr(cls, name, _dispatcher(cls, name, beneath, name not in vars(cls)))
            if cloning := module_attributes.cloning_method(cls):
                setattr(cls, cloning, _keeping_contracts(getattr(cls, cloning)))
    return Held(cls, name, contracts, original, method)


def change_method(cls: type, name: str, change: Callable[[Any], Any], source: Any = None) -> None:
    """Give `cls` what `change` makes of its method. Its instances keep their own contracts.

    With the `source` of a method that `cls` has from a base, the new one is `Borrowed`.
    """
    with _patching:
        own = borrowed.beneath_dispatcher(vars(cls).get(name))
        method = change(original_method(cls, name))
        if isinstance(method, functools.cached_property):
            method.__set_name__(cls, name)
        if source is None and isinstance(own, borrowed.Borrowed):
            source = borrowed.written_for(cls.__mro__, name)
        if source is not None:
            method = borrowed.borrow(name, source, method)
        elif own is not None:
            _tell_borrowers(cls, name, own, method)
        if _dispatches(cls, name):
            method = _dispatcher(cls, name, method, False)
        setattr(cls, name, method)


def _tell_borrowers(cls: type, name: str, old: Any, new: Any) -> None:
    """The method of `cls` has gained or lost a contract, and is still the one that they borrow."""
    heirs: list[type] = type.__subclasses__(cls)
    for heir in heirs:
        entry = borrowed.beneath_dispatcher(vars(heir).get(name))
        if isinstance(entry, borrowed.Borrowed) and entry.source is old:
            entry.source = new
        _tell_borrowers(heir, name, old, new)


def _dispatches(cls: type, name: str) -> bool:
    """Whether `cls` has a dispatcher of its own. It may have borrowed that of another class."""
    method = vars(cls).get(name)
    is_dispatcher = borrowed.beneath_dispatcher(method) is not method
    return is_dispatcher and getattr(method, borrowed.DISPATCH_MARK)[2] is cls


def original_method(cls: type, name: str) -> Any:
    """The method of `cls`, as it would be if no instance had a contract."""
    definer = borrowed.definer_of(cls, name)
    method = inspect.getattr_static(cls, name) if definer is None else vars(definer)[name]
    method = borrowed.beneath_dispatcher(method)
    return method.checked if isinstance(method, borrowed.Borrowed) else method


@functools.lru_cache(maxsize=256)
def _contracted(method: Any, contracts: tuple[ContractArguments, ...]) -> Any:
    """`method` under `contracts`. It is cached, so that a compiler treats instances alike."""
    for contract_arguments in contracts:
        method = on_function(method, contract_arguments, True)
    return method


def _bound(method: Any, instance: Any) -> Any:
    bind = getattr(type(method), "__get__", None)
    return method if bind is None else bind(method, instance, type(instance))


def bound_method(instance: Any, name: str) -> Any:
    """The method `name` of `instance`, under the contracts that `attach` gave to it."""
    held = held_by(instance)
    if held is not None and held.name == name:
        return _bound(held.around(original_method(type(instance), name)), instance)
    return getattr(instance, name)


def _dispatcher(cls: Any, name: str, original: Any, is_inherited: bool) -> Any:
    """A method that calls an instance's contracted method, or else what `cls` called before."""
    read = module_attributes.attribute_reader(cls, HELD)
    is_function = isinstance(original, types.FunctionType)

    def plain(self: Any) -> Any:
        return getattr(super(cls, self), name) if is_inherited else _bound(original, self)

    def dispatch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        held = read(self)
        try:
            if held is None or not (held.cls is cls or held.is_for(self, cls)):
                if is_function and not is_inherited:
                    return original(self, *args, **kwargs)
                return plain(self)(*args, **kwargs)
            if is_function and held.original is original:
                return held.method(self, *args, **kwargs)
            return _bound(held.around(original), self)(*args, **kwargs)
        except ContractError:
            frames.trim_traceback()
            raise

    # Dynamo counts compilations by code object, so each class gets one of its own.
    dispatch.__code__ = dispatch.__code__.replace(co_name=name)
    functools.update_wrapper(dispatch, original, updated=("__dict__",) if is_function else ())
    suspends = (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    )
    is_ordinary = is_function and not any(test(original) for test in suspends)
    dispatcher = dispatch if is_ordinary else _Binder(cls, original, dispatch, plain)
    setattr(dispatcher, borrowed.DISPATCH_MARK, (dispatcher, original, cls))
    return dispatcher


class _Binder:
    """Stands for a method whose kind matters, as that of a `tf.function` does to a SavedModel."""

    def __init__(
        self, cls: type, original: Any, dispatch: Any, plain: Callable[[Any], Any]
    ) -> None:
        self._cls, self._original, self._dispatch, self._plain = cls, original, dispatch, plain

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:  # AutoGraph calls type(instance).__call__(instance, ...)
            return self._dispatch
        held = held_by(instance)
        if held is None or not held.is_for(instance, self._cls):
            return self._plain(instance)
        return _bound(held.around(self._original), instance)


def _keeping_contracts(clone: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clone)
    def keeping(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        twin, held = clone(self, *args, **kwargs), held_by(self)
        return twin if held is None else module_attributes.with_attribute(twin, HELD, held)

    return keeping
