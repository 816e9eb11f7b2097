"""A contract on a function of any kind: plain, a method, a property or compiled."""

from __future__ import annotations

import functools
import types
from typing import Any

from tensor_contracts.backends.registry import FRAMEWORKS, backend_of
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.wrapper import own_contract, wrap
from tensor_contracts.spec.errors import SpecError

DESCRIPTORS = (classmethod, staticmethod, property, functools.cached_property)


def on_function(
    target: Any,
    contract_arguments: ContractArguments,
    is_method: bool = False,
    replace: bool = False,
    owner: str | None = None,
) -> Any:
    """A new function of the same kind as `target`, which checks its calls."""

    def inside(function: Any, is_method: bool = is_method) -> Any:
        return on_function(function, contract_arguments, is_method, replace, owner)

    if isinstance(target, types.FunctionType):
        if replace and (bare := without_contracts(target)) is not target:
            return inside(bare)
        return wrap(target, contract_arguments, is_method, owner)
    if isinstance(target, (classmethod, staticmethod)):
        return type(target)(inside(target.__func__, isinstance(target, classmethod)))
    if isinstance(target, property):
        return target.getter(inside(target.fget, True))
    if isinstance(target, functools.cached_property):
        return functools.cached_property(inside(target.func, True))
    if isinstance(target, types.MethodType):
        return types.MethodType(inside(target.__func__, True), target.__self__)
    if not callable(target):
        raise SpecError(
            f"A contract goes on a function, a class or a module, not {type(target).__name__}."
        )
    compiled = backend_of(target).rewrap(target, inside)
    if compiled is not None:
        return compiled
    wrapper = wrap(target, contract_arguments, is_method)
    for name in dir(type(target)):  # such as jax.jit's lower, or lru_cache's cache_clear
        member = getattr(type(target), name, None)
        is_data = isinstance(member, (types.GetSetDescriptorType, types.MemberDescriptorType))
        if not name.startswith("_") and (callable(member) or (is_data and hasattr(target, name))):
            setattr(wrapper, name, getattr(target, name))
    return wrapper


def heir_of(cls: type, method: Any) -> str | None:
    """The name of `cls`, if it inherits `method` from a class of a framework."""
    package = str(getattr(method, "__module__", "")).partition(".")[0]
    is_inherited = not str(getattr(method, "__qualname__", "")).startswith(f"{cls.__qualname__}.")
    return cls.__name__ if is_inherited and package in FRAMEWORKS else None


def without_contracts(function: Any) -> Any:
    """What lies beneath the contracts that `tc.contract` put directly around `function`."""
    while (contract := own_contract(function)) is not None and not contract.arguments.implicit:
        function = contract.function
    return function
