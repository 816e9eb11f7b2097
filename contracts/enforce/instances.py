"""A contract on one module or loss that someone else wrote, which stays the object it was."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends.lookup import backend_of
from tensor_contracts.enforce.parameters import MANY_KEYWORDS, MANY_POSITIONS
from tensor_contracts.enforce.terms import Terms
from tensor_contracts.enforce.verdict import warn_unchecked
from tensor_contracts.enforce.wrapper import Contract, contract_of, wrap
from tensor_contracts.spec.errors import SpecError

ENTRIES = ("forward", "call", "update_state")
_HELD = "_tensor_contracts"


def entry_method(cls: type) -> str | None:
    """The method that does a class's work: one of `ENTRIES`, or else `__call__`."""
    for names in (ENTRIES, ("__call__",)):
        for base in cls.__mro__:
            for name in names:
                if name in base.__dict__:
                    return name
    return None


# Instances of a class share a wrapper, so that torch.compile treats them as it did before.
_wrap_shared = functools.lru_cache(maxsize=256)(wrap)


def attach(instance: Any, name: str, terms: Terms) -> Any:
    """Put a contract on the method `name` of `instance` alone."""
    own = instance.__dict__
    current = getattr(instance, name)
    signature = backend_of(instance).signature_of(instance)
    if signature is None and isinstance(current, types.MethodType) and current.__self__ is instance:
        method = _wrap_shared(current.__func__, terms, True)
    else:  # a library has set a function of its own on the instance, or wrapped another module
        method = wrap(_as_method(current, signature or inspect.signature(current)), terms, True)
    contract = contract_of(method)
    assert contract is not None
    kinds = [slot.kind for slot in contract.parameters.slots.values()]
    if (
        kinds[-2:] == [MANY_POSITIONS, MANY_KEYWORDS]
        and len(terms.positional) > 1 >= len(kinds) - 2
    ):
        raise SpecError(
            f"{type(instance).__name__}.{name} takes only *args and **kwargs, so its arguments "
            "cannot be told apart. Put the contract on the method that it calls."
        )
    own[_HELD] = (*own.get(_HELD, ()), (name, terms))
    added = {name: method, "__reduce_ex__": _reduce}
    added |= backend_of(instance).adopt(
        instance, tuple(added), functools.partial(_dropped, contract)
    )
    own.update({key: types.MethodType(function, instance) for key, function in added.items()})
    return instance


def _as_method(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__dict__["__signature__"] = signature.replace(
        parameters=[first, *signature.parameters.values()]
    )
    return method


def _dropped(contract: Contract, why: str) -> None:
    warn_unchecked(contract.declaration, contract.declaration.title, [(why, why)])


def _reduce(instance: Any, protocol: int) -> tuple[Any, ...]:
    """Pickled, a bound method comes back as the class's own. So the contract travels as data."""
    make, args, *rest = instance.__class__.__reduce_ex__(instance, protocol)
    if rest and isinstance(rest[0], dict):
        ours = (_HELD, "__reduce_ex__", *(name for name, _ in instance.__dict__[_HELD]))
        ours += tuple(backend_of(instance).adopt(instance, (), print))
        rest[0] = {key: value for key, value in rest[0].items() if key not in ours}
    held = tuple((name, tuple(terms)) for name, terms in instance.__dict__[_HELD])
    return (restore, (make, args, held), *rest)


def restore(make: Callable[..., Any], args: tuple[Any, ...], held: tuple[Any, ...]) -> Any:
    """Users' pickles name this function and hold its arguments, so neither may change."""
    instance = make(*args)
    for name, terms in held:
        attach(instance, name, Terms(*terms))
    return instance
