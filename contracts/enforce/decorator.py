"""`tc.contract`."""

from __future__ import annotations

import functools
import types as _types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tensor_contracts.backends.lookup import backend_of
from tensor_contracts.enforce import classes, instances
from tensor_contracts.enforce.terms import Terms, terms_of
from tensor_contracts.enforce.wrapper import wrap
from tensor_contracts.spec.errors import SpecError

if TYPE_CHECKING:
    from tensor_contracts.spec.structures import SpecLike

Target = TypeVar("Target", bound=Callable[..., Any])
_DESCRIPTORS = (classmethod, staticmethod, property, functools.cached_property)


@overload
def contract(target: Target, /) -> Target: ...
@overload
def contract(
    *specs: SpecLike,
    returns: SpecLike = ...,
    device: SpecLike = None,
    require: str | Sequence[str] | SpecLike = None,
    types: bool | SpecLike = False,
    **named: SpecLike,
) -> Callable[[Target], Target]: ...
def contract(
    *specs: Any,
    returns: Any = ...,
    device: Any = None,
    require: Any = None,
    types: Any = False,
    **named: Any,
) -> Any:
    """Hold a function, a class or a module to the specs of its arguments and its result.

    Positional specs go to the parameters in order, `self` aside, and keyword specs by name;
    annotations count too. `device` holds for every tensor that has no `@` of its own. `require`
    compares sizes. `types=True` has beartype check the other annotations.
    """
    bare = bool(specs) and (callable(specs[0]) or isinstance(specs[0], _DESCRIPTORS))
    terms = terms_of(specs[bare:], named, returns, device, require, types)
    return apply(specs[0], terms) if bare else functools.partial(apply, terms=terms)


def apply(target: Any, terms: Terms, is_method: bool = False) -> Any:
    """`target` under the contract."""
    if isinstance(target, _types.FunctionType):
        return wrap(target, terms, is_method)
    if isinstance(target, type):
        return classes.on_class(target, terms, apply)
    if isinstance(target, (classmethod, staticmethod)):
        return type(target)(apply(target.__func__, terms, isinstance(target, classmethod)))
    if isinstance(target, property):
        return target.getter(apply(target.fget, terms, True))
    if isinstance(target, functools.cached_property):
        return functools.cached_property(apply(target.func, terms, True))
    if isinstance(target, _types.MethodType):
        return _types.MethodType(apply(target.__func__, terms, True), target.__self__)
    if not callable(target):
        raise SpecError(
            f"A contract goes on a function, a class or a module, not {type(target).__name__}."
        )
    compiled = backend_of(target).rewrap(target, lambda function: apply(function, terms, is_method))
    if compiled is not None:
        return compiled
    name = instances.entry_method(type(target))
    if name in instances.ENTRIES and hasattr(target, "__dict__"):
        return instances.attach(target, name, terms)
    wrapper = wrap(target, terms, is_method)
    for attribute in dir(type(target)):  # such as jax.jit's lower, or lru_cache's cache_clear
        if not attribute.startswith("_") and callable(getattr(type(target), attribute, None)):
            setattr(wrapper, attribute, getattr(target, attribute))
    return wrapper
