"""A contract on one module, loss or other callable object, which stays the object it was."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import module_attributes
from tensor_contracts.backends.registry import backend_of
from tensor_contracts.enforce.call.declared_function import DeclaredFunction
from tensor_contracts.enforce.call.parameters import MANY_KEYWORDS, MANY_POSITIONS
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.enforce.targets import class_dispatch
from tensor_contracts.enforce.targets.functions import heir_of
from tensor_contracts.enforce.wrapper import Contract, contract_of, own_contract, wrap
from tensor_contracts.spec.errors import SpecError

ENTRIES = ("forward", "call", "update_state")
_HELD = "_tensor_contracts"
_ADAPTED = "_tensor_contracts_adapted"
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")


def entry_method(cls: type) -> str | None:
    """The method that does a class's work: one of `ENTRIES`, or else `__call__`."""
    for names in (ENTRIES, ("__call__",)):
        for base in cls.__mro__:
            for name in names:
                if name in base.__dict__:
                    return name
    return None


def entry_of(instance: Any) -> Any:
    """The bound method that does the work of `instance`, under its contracts; or `None`."""
    name = entry_method(type(instance))
    return None if name is None else class_dispatch.bound_method(instance, name)


def attach(
    instance: Any, name: str, contract_arguments: ContractArguments, replace: bool = False
) -> Any:
    """Put a contract on the method `name` of `instance` alone. An immutable one is copied."""
    cls = type(instance)
    if module_attributes.is_rebuilt(cls):
        return class_dispatch.attach(instance, name, contract_arguments, replace)
    if name != "__call__":
        return _set_method(instance, name, contract_arguments, replace)
    class_dispatch.attach(instance, name, contract_arguments, replace)
    if any(getattr(cls, one, None) is not getattr(object, one, None) for one in _PICKLING):
        # The class chooses what it stores, and would leave the contract out.
        instance.__dict__["__reduce_ex__"] = types.MethodType(_reduce_callable, instance)
    return instance


def _set_method(
    instance: Any, name: str, contract_arguments: ContractArguments, replace: bool
) -> Any:
    own = instance.__dict__
    earlier = tuple(one for _, one in own.get(_HELD, ()))
    function = _as_function(instance, getattr(instance, name))
    beneath = _beneath(function, len(earlier)) if earlier else function
    if beneath is not None:
        function, contracts = (
            beneath,
            (contract_arguments,) if replace else (*earlier, contract_arguments),
        )
    elif replace and _reaches_contract(function, earlier):
        raise SpecError(
            f"The earlier contract cannot be replaced, since other code has wrapped "
            f"{type(instance).__name__}.{name} around it. Undo that first, or make a new instance."
        )
    else:
        contracts = (contract_arguments,)
    unwrapped = None
    if name == "forward":
        plain = module_attributes.forward_without_autocast(instance)
        unwrapped = function if plain is None else _as_function(instance, plain)
    method = _contracted(function, contracts, unwrapped, heir_of(type(instance), function))
    contract = contract_of(method)
    assert contract is not None
    kinds = [slot.kind for slot in contract.parameters.written]
    if (
        kinds[-2:] == [MANY_POSITIONS, MANY_KEYWORDS]
        and len(contract_arguments.positional) > 1 >= len(kinds) - 2
    ):
        raise SpecError(
            f"{type(instance).__name__}.{name} takes only *args and **kwargs, so its arguments "
            "cannot be told apart. Put the contract on the method that it calls."
        )
    own[_HELD] = tuple(
        (name, one)
        for one in ((contract_arguments,) if replace else (*earlier, contract_arguments))
    )
    added = {name: method, "__reduce_ex__": _reduce}
    added |= backend_of(instance).adopt(
        instance, tuple(added), functools.partial(_dropped, contract)
    )
    own.update({key: types.MethodType(function, instance) for key, function in added.items()})
    return instance


def _beneath(function: Any, count: int) -> Any:
    """What lies beneath `count` contracts, or `None` if they are not the outermost wrappers."""
    for _ in range(count):
        contract = own_contract(function)
        if contract is None:
            return None
        function = contract.function
    return function


def _reaches_contract(function: Any, contracts: tuple[ContractArguments, ...]) -> bool:
    contract = contract_of(function) or contract_of(inspect.unwrap(function))
    return contract is not None and contract.arguments[:5] in [
        contract_arguments[:5] for contract_arguments in contracts
    ]


def _contracted(
    function: Any, contracts: tuple[ContractArguments, ...], unwrapped: Any, owner: str | None
) -> Any:
    # A function that was made for one instance must not keep that instance in the cache.
    is_own = any(getattr(one, _ADAPTED, False) for one in (function, unwrapped))
    return (_stack if is_own else _shared_stack)(function, contracts, unwrapped, owner)


def _stack(
    function: Any, contracts: tuple[ContractArguments, ...], unwrapped: Any, owner: str | None
) -> Any:
    """`function` under `contracts`.

    Accelerate takes mixed precision off a `forward` by following `__wrapped__` to its end. Given
    `unwrapped`, the function that it should find, that end is under the contracts too.
    """
    for contract_arguments in contracts:
        function = wrap(function, contract_arguments, True, owner)
    if unwrapped is not None:
        end = inspect.unwrap(
            unwrapped, stop=lambda one: own_contract(one) or hasattr(one, _ADAPTED)
        )
        if not isinstance(end, types.FunctionType):
            end = unwrapped
        for contract_arguments in contracts:
            end = Contract(DeclaredFunction(end, contract_arguments, True)).wrapper
        end.__signature__ = inspect.signature(end)
        del end.__wrapped__
        function.__signature__, function.__wrapped__ = inspect.signature(function), end
    return function


# Instances of a class share a wrapper, so that torch.compile treats them as it did before.
_shared_stack = functools.lru_cache(maxsize=256)(_stack)


def _as_function(instance: Any, method: Any) -> Any:
    """A function that takes `instance` first, and does what its attribute `method` does."""
    is_bound = isinstance(method, types.MethodType) and method.__self__ is instance
    if is_bound and own_contract(method.__func__) is not None:
        return method.__func__
    signature = backend_of(instance).signature_of(instance)
    if is_bound and signature is None:
        return method.__func__
    # A library has set a function of its own on the instance, or wrapped another module.
    return _as_method(method, signature or inspect.signature(method))


def _as_method(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__dict__["__signature__"] = signature.replace(
        parameters=[first, *signature.parameters.values()]
    )
    method.__dict__[_ADAPTED] = True
    return method


def _dropped(contract: Contract, why: str) -> None:
    warn_unchecked(contract.declaration, contract.declaration.title, [(why, why)])


def _reduce(instance: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle `instance` with its contracts as data.

    A bound method cannot carry them, since it is unpickled as the class's own method.
    """
    make, args, *rest = instance.__class__.__reduce_ex__(instance, protocol)
    held = tuple(
        (name, tuple(contract_arguments)) for name, contract_arguments in instance.__dict__[_HELD]
    )
    if rest and isinstance(rest[0], dict):
        name = held[0][0]
        own = _own_method(instance, name, len(held)) if name in rest[0] else None
        ours = (_HELD, "__reduce_ex__", name, *backend_of(instance).adopt(instance, (), print))
        rest[0] = {key: value for key, value in rest[0].items() if key not in ours}
        if own is not None:
            rest[0][name] = own
            return (restore_after_state, (make, args, held), *rest)
    return (restore, (make, args, held), *rest)


def _own_method(instance: Any, name: str, count: int) -> Any:
    """What was set on `instance` in the place of its class's method, before its contracts."""
    function = _beneath(getattr(instance.__dict__[name], "__func__", None), count)
    inherited = getattr(type(instance), name, None)
    if function is None or inspect.unwrap(function) is inspect.unwrap(inherited or function):
        return None
    is_adapted = hasattr(function, _ADAPTED)
    return function.__wrapped__ if is_adapted else types.MethodType(function, instance)


def _reduce_callable(instance: Any, protocol: int) -> Any:
    cls: Any = type(instance)
    reduced = cls.__reduce_ex__(instance, protocol)
    held = class_dispatch.held_by(instance)
    if isinstance(reduced, str) or held is None:
        return reduced
    make, args, *rest = reduced
    if rest and isinstance(rest[0], dict):
        rest[0] = {key: value for key, value in rest[0].items() if key != "__reduce_ex__"}
    return (restore, (make, args, [(held.name, tuple(one)) for one in held.contracts]), *rest)


def restore(make: Callable[..., Any], args: tuple[Any, ...], held: tuple[Any, ...]) -> Any:
    """Rebuild a pickled instance. Users' pickles name this function, so it cannot change."""
    instance = make(*args)
    for name, contract_arguments in held:
        attach(instance, name, ContractArguments(*contract_arguments))
    return instance


def restore_after_state(
    make: Callable[..., Any], args: tuple[Any, ...], held: tuple[Any, ...]
) -> Any:
    """As `restore`, where the method to check is itself part of the state, which comes later."""
    instance = make(*args)

    def set_state(state: dict[str, Any]) -> None:
        del instance.__dict__["__setstate__"]
        getattr(instance, "__setstate__", instance.__dict__.update)(state)
        restore(lambda: instance, (), held)

    instance.__dict__["__setstate__"] = set_state
    return instance
