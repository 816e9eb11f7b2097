"""`tc.contract`."""

from __future__ import annotations

import functools
import types as _types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tensor_contracts.backends import module_attributes
from tensor_contracts.enforce.contract_arguments import ContractArguments, read_contract_arguments
from tensor_contracts.enforce.targets import (
    class_dispatch,
    classes,
    inheritance,
    instances,
    proxies,
)
from tensor_contracts.enforce.targets.functions import DESCRIPTORS, on_function

if TYPE_CHECKING:
    from tensor_contracts.spec.predicates import RequireLike
    from tensor_contracts.spec.structures import SpecLike

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def contract(target: Target, /) -> Target: ...
@overload
def contract(
    *specs: SpecLike,
    returns: SpecLike = ...,
    device: SpecLike = None,
    require: RequireLike | SpecLike = None,
    types: bool | SpecLike = False,
    replace: bool | SpecLike = False,
    inherit: bool | SpecLike = False,
    **named: SpecLike,
) -> Callable[[Target], Target]: ...
def contract(
    *specs: Any,
    returns: Any = ...,
    device: Any = None,
    require: Any = None,
    types: Any = False,
    replace: Any = False,
    inherit: Any = False,
    **named: Any,
) -> Any:
    """Hold a function, a class or a module to the specs of its arguments and its result.

    Annotations that hold a spec count too, so a bare `@tc.contract` may be enough.

    Args:
        *specs: A spec for each parameter in order, leaving out `self`.
        returns: The spec of the result.
        device: The device of every tensor that has no `@` of its own: a name such as "cuda",
            "self", the name of an argument, or "same".
        require: A comparison of sizes, such as "d % heads == 0", or a function, or a list of
            them. A function's parameters name arguments, or `returns`. It gives a truth value, or
            a tensor of them that must all hold.
        types: Whether beartype checks the annotations that hold no spec.
        replace: Whether this contract takes the place of the target's earlier ones.
        inherit: Whether the contract also holds for the overrides of the method in subclasses.
        **named: A spec for each parameter of that name, or keyword that `**kwargs` takes.

    Returns:
        A decorator. A call of what it decorates raises `ContractError` if it breaks the contract.

    Example:
        >>> @tc.contract(points="float[n 2]", returns="float[n]")
        ... def lengths(points):
        ...     return np.linalg.norm(points, axis=1)
        >>> lengths(np.array([[3.0, 4.0]]))
        array([5.])
    """
    bare = bool(specs) and (callable(specs[0]) or isinstance(specs[0], DESCRIPTORS))
    if not isinstance(replace, bool):  # it is the spec of a parameter of that name
        named, replace = {**named, "replace": replace}, False
    if not isinstance(inherit, bool):
        named, inherit = {**named, "inherit": inherit}, False
    contract_arguments = read_contract_arguments(
        specs[bare:], named, returns, device, require, types
    )
    decorate = functools.partial(
        _decorate, contract_arguments=contract_arguments, replace=replace, inherit=inherit
    )
    return decorate(specs[0]) if bare else decorate


def _decorate(
    target: Any, contract_arguments: ContractArguments, replace: bool, inherit: bool
) -> Any:
    if issubclass(type(target), type):
        return classes.on_class(target, contract_arguments, replace, inherit)
    if not inherit:
        checked = apply(target, contract_arguments, replace)
    elif isinstance(target, DESCRIPTORS) or hasattr(target, "__qualname__"):
        checked = inheritance.on_method(target, contract_arguments, replace)
    else:
        raise inheritance.not_a_method(f"an instance of {type(target).__name__}")
    if replace:
        inheritance.exempt(checked)
    return checked


def apply(target: Any, contract_arguments: ContractArguments, replace: bool = False) -> Any:
    """`target` under the contract."""
    cls = type(target)
    if issubclass(cls, type):
        return classes.on_class(target, contract_arguments, replace)
    if issubclass(cls, functools.partial):
        return proxies.on_partial(target, contract_arguments, replace)
    if issubclass(cls, proxies.StandIn):
        return proxies.stand_in(target, contract_arguments, replace)
    name = instances.entry_method(cls)
    if name is None or not callable(target) or cls in (_types.FunctionType, _types.MethodType):
        return on_function(target, contract_arguments, replace=replace)
    if _can_hold_a_contract(target, name):
        return instances.attach(target, name, contract_arguments, replace)
    if _stands_for_a_function(target) and (
        module_attributes.is_framework_function(cls) or not class_dispatch.can_attach(target)
    ):
        return on_function(target, contract_arguments, replace=replace)
    return proxies.stand_in(target, contract_arguments)


def _can_hold_a_contract(instance: Any, name: str) -> bool:
    if not class_dispatch.can_attach(instance):
        return False
    if (
        name != "__call__"
        or module_attributes.holds_weights(type(instance))
        or class_dispatch.held_by(instance)
    ):
        return True
    return not _stands_for_a_function(instance)


def _stands_for_a_function(target: Any) -> bool:
    """Whether `target` is shared as a function is, like `jax.nn.relu`, and so must not change."""
    return any(hasattr(target, name) for name in ("__wrapped__", "__name__", "__signature__"))
