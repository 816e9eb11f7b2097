"""A contract on a class: on the method that does its work, or on a dataclass's fields."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
from typing import Any

from tensor_contracts.backends import module_attributes, tracing, unflattening
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.call.parameters import Parameters
from tensor_contracts.enforce.call.predicate_binding import open_parameters
from tensor_contracts.enforce.contract_arguments import ContractArguments
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.targets import class_dispatch, inheritance, init_arguments
from tensor_contracts.enforce.targets.functions import heir_of, on_function
from tensor_contracts.enforce.targets.instances import entry_method
from tensor_contracts.enforce.wrapper import ATTRIBUTE, contract_of, wrap
from tensor_contracts.spec.annotations import postponed, records
from tensor_contracts.spec.annotations.signatures import RECORD, has_checks, hook_checks_types
from tensor_contracts.spec.errors import SpecError

_CHECK = "__tensor_fields__"


def on_class(
    cls: type, contract_arguments: ContractArguments, replace: bool = False, inherit: bool = False
) -> type:
    """Change `cls` in place."""
    name = entry_method(cls)
    if not dataclasses.is_dataclass(cls):
        if name is None:
            advice = " Put the contract above @dataclass." if inspect.get_annotations(cls) else ""
            raise SpecError(
                f"{cls.__name__} is no dataclass, and has no forward, call or __call__.{advice}"
            )
        _on_method(cls, name, contract_arguments, replace, inherit)
        return cls
    # A dataclass that is also a module, as in Equinox and Flax: the specs say which is meant.
    fields = fields_as_function(cls)
    is_for_method = name and _is_for_method(getattr(cls, name), fields, contract_arguments)
    if inherit and not is_for_method:
        raise inheritance.not_a_method(f"a field of {cls.__name__}")
    if not checks_fields(cls):
        init_arguments.check(cls, contract_arguments.types or hook_checks_types(fields))
    if name is not None and is_for_method:
        _on_method(cls, name, contract_arguments, replace, inherit)
        contract_arguments = ContractArguments(types=contract_arguments.types)
        if not has_checks(fields):
            return cls
    if checks_fields(cls) and not replace:
        fields = getattr(cls, _CHECK)  # so that the earlier contracts hold too
    check_fields(cls, wrap(fields, contract_arguments))
    return cls


def _on_method(
    cls: type, name: str, contract_arguments: ContractArguments, replace: bool, inherit: bool
) -> None:
    owner = heir_of(cls, getattr(cls, name))
    if not (inherit and inheritance.is_a_placeholder(getattr(cls, name))):
        is_own = name in vars(cls)
        class_dispatch.change_method(
            cls, name, lambda method: on_function(method, contract_arguments, True, replace, owner)
        )
        if not is_own:
            inheritance.note_copy(cls, name)
    if replace:
        inheritance.revoke(cls, name)
    if inherit:
        inheritance.from_class(cls, name, contract_arguments)


def _is_for_method(method: Any, fields: Any, contract_arguments: ContractArguments) -> bool:
    names = [name for name, _ in contract_arguments.named]
    if not names and (contract_arguments.positional or contract_arguments.returns != "..."):
        return True
    taken = (one for each in contract_arguments.predicates for one in open_parameters(each))
    names = names or [one.name for one in taken if one.default is one.empty]
    if names:
        own = Parameters(method)
        others = {name for name in names if name not in (*own.slots, "returns")}
        are_fields = bool(others & inspect.signature(fields).parameters.keys())
        return not others or (own.rest is not None and not are_fields)
    return has_checks(method) and not (contract_arguments.require and has_checks(fields))


def fields_as_function(cls: type) -> Any:
    """A function that does nothing, whose parameters are the fields."""
    scope = postponed.globals_of(cls.__module__)
    function: Any = types.FunctionType(_nothing.__code__, scope, cls.__name__)
    function.__qualname__, function.__module__ = cls.__qualname__, cls.__module__
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if optional else inspect.Parameter.empty,
            annotation=hint,
        )
        for name, hint, optional in records.fields_of(cls)
    ]
    function.__annotations__ = {one.name: one.annotation for one in parameters}
    function.__signature__ = inspect.Signature(parameters)
    setattr(function, RECORD, cls)
    return function


def _nothing(*instance: Any, **fields: Any) -> None:
    return None


def checks_fields(cls: type) -> bool:
    """Whether `cls` itself has a contract on its fields."""
    return _CHECK in vars(cls)


def check_fields(cls: Any, check: Any) -> None:
    """Have `check` called with the fields of each new instance."""
    # Equinox converts fields after __init__, and then calls __check_init__.
    converts = any(field.metadata.get("converter") for field in dataclasses.fields(cls))
    converts = converts and module_attributes.converts_its_fields(cls)
    entry = "__check_init__" if converts else "__init__"
    original = cls.__init__ if entry == "__init__" else vars(cls).get(entry, _nothing)
    if checks_fields(cls) and contract_of(original) is contract_of(getattr(cls, _CHECK)):
        original = original.__wrapped__
    names, fields = tuple(check.__signature__.parameters), cls.__dataclass_fields__
    required = [p.name for p in check.__signature__.parameters.values() if p.default is not None]

    def is_like_ours(self: Any) -> bool:
        """Whether the fields of this instance of a subclass are to be checked here.

        They are not if the subclass has its own contract, annotates a field anew, or is half built.
        """
        theirs = type(self).__dataclass_fields__
        same = theirs is fields or all([theirs[name] is fields[name] for name in names])  # noqa: C419
        is_whole = all([hasattr(self, name) for name in required])  # noqa: C419
        return same and is_whole and getattr(type(self), _CHECK) is check

    @functools.wraps(original)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if type(self) is not cls and not is_like_ours(self):
            return
        if not tracing.compiling() and _is_being_rebuilt(type(self), args, kwargs):
            return
        try:
            # By way of the class: Dynamo cannot call what the closure of an __init__ holds.
            getattr(type(self), _CHECK)(**{name: getattr(self, name, None) for name in names})
        except ContractError:
            frames.trim_traceback()
            raise

    checked.__dict__[ATTRIBUTE] = contract_of(check)
    setattr(cls, entry, checked)
    setattr(cls, _CHECK, staticmethod(check))


@tracing.machinery
def _is_being_rebuilt(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    caller = sys._getframe(1).f_back
    return caller is not None and unflattening.is_being_rebuilt(cls, caller, args, kwargs)
