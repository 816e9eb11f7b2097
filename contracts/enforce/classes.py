"""A contract on a class: on the method that does its work, or on a dataclass's fields."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
from typing import Any

from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.instances import entry_method
from tensor_contracts.enforce.terms import Terms
from tensor_contracts.enforce.wrapper import ATTRIBUTE, contract_of, wrap
from tensor_contracts.spec import annotations
from tensor_contracts.spec.errors import SpecError


def on_class(cls: type, terms: Terms, on_method: Any) -> type:
    """Change `cls` in place. `on_method` puts a contract on whatever kind of method it has."""
    name = entry_method(cls)
    if not dataclasses.is_dataclass(cls):
        if name is None:
            raise SpecError(
                f"{cls.__name__} is no dataclass, and has no forward, call or __call__."
            )
        setattr(cls, name, on_method(inspect.getattr_static(cls, name), terms, True))
        return cls
    # A dataclass that is also a module, as in Equinox and Flax: the terms say which is meant.
    method = None if name is None else inspect.getattr_static(cls, name)
    fields = _fields_as_function(cls)
    if name is not None and method is not None and _is_for_method(method, terms):
        setattr(cls, name, on_method(method, terms, True))
        terms = Terms()
        if not any(annotations.read(fields, inspect.signature(fields))):
            return cls
    _check_fields(cls, wrap(fields, terms))
    return cls


def _is_for_method(method: Any, terms: Terms) -> bool:
    signature = inspect.signature(method)
    if terms.named:
        return all(name in signature.parameters for name, _ in terms.named)
    return bool(
        terms.positional or terms.returns != "..." or any(annotations.read(method, signature))
    )


def _fields_as_function(cls: type) -> Any:
    """A function that does nothing, whose parameters are the fields."""
    scope = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    function: Any = types.FunctionType(_nothing.__code__, scope, cls.__name__)
    function.__qualname__ = cls.__qualname__
    function.__annotations__ = {field.name: field.type for field in dataclasses.fields(cls)}
    function.__signature__ = inspect.Signature(
        [
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if field.default is None else inspect.Parameter.empty,
                annotation=field.type,
            )
            for field in dataclasses.fields(cls)
        ]
    )
    return function


def _nothing(**fields: Any) -> None:
    return None


def _check_fields(cls: Any, check: Any) -> None:
    original = cls.__init__
    names = tuple(check.__signature__.parameters)

    @functools.wraps(original)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        try:
            check(**{name: getattr(self, name, None) for name in names})
        except ContractError:
            frames.trim_traceback()
            raise

    __init__.__dict__[ATTRIBUTE] = contract_of(check)
    cls.__init__ = __init__
