"""A contract on a class: on the method that does its work, or on a dataclass's fields."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
from typing import Any

from tensor_contracts.backends import tracing
from tensor_contracts.enforce import frames
from tensor_contracts.enforce.errors import ContractError
from tensor_contracts.enforce.instances import entry_method
from tensor_contracts.enforce.terms import Terms
from tensor_contracts.enforce.wrapper import ATTRIBUTE, contract_of, wrap
from tensor_contracts.spec import annotations, postponed, records
from tensor_contracts.spec.errors import SpecError

_OWNER = "__tensor_fields_of__"
_TREE_LIBRARIES = ("jax.", "torch.utils._pytree", "tensorflow.python.util.nest")


def on_class(cls: type, terms: Terms, on_method: Any) -> type:
    """Change `cls` in place. `on_method` puts a contract on whatever kind of method it has."""
    name = entry_method(cls)
    if not dataclasses.is_dataclass(cls):
        if name is None:
            advice = " Put the contract above @dataclass." * bool(inspect.get_annotations(cls))
            raise SpecError(
                f"{cls.__name__} is no dataclass, and has no forward, call or __call__.{advice}"
            )
        setattr(cls, name, on_method(inspect.getattr_static(cls, name), terms, True))
        return cls
    # A dataclass that is also a module, as in Equinox and Flax: the terms say which is meant.
    fields = fields_as_function(cls)
    if name is not None and _is_for_method(getattr(cls, name), fields, terms):
        setattr(cls, name, on_method(inspect.getattr_static(cls, name), terms, True))
        terms = Terms(types=terms.types)
        if not is_annotated(fields):
            return cls
    check_fields(cls, wrap(fields, terms))
    return cls


def is_annotated(function: Any) -> bool:
    """Whether the annotations of `function` hold a spec, or may once they resolve."""
    signature = inspect.signature(function)
    found = annotations.read(function, signature)
    return bool(
        found.forms or (found.skipped and annotations.worth_reporting(function, signature, False))
    )


def _is_for_method(method: Any, fields: Any, terms: Terms) -> bool:
    if terms.named:
        return all(name in inspect.signature(method).parameters for name, _ in terms.named)
    if terms.positional or terms.returns != "...":
        return True
    return is_annotated(method) and not (terms.require and is_annotated(fields))


def fields_as_function(cls: type) -> Any:
    """A function that does nothing, whose parameters are the fields."""
    scope = postponed.globals_of(cls.__module__)
    function: Any = types.FunctionType(_nothing.__code__, scope, cls.__name__)
    function.__qualname__, function.__module__ = cls.__qualname__, cls.__module__
    # Equinox converts such a field after __init__, so its annotation does not hold there yet.
    late = {field.name for field in dataclasses.fields(cls) if field.metadata.get("converter")}
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if optional else inspect.Parameter.empty,
            annotation=Any if name in late else hint,
        )
        for name, hint, optional in records.fields_of(cls)
    ]
    function.__annotations__ = {one.name: one.annotation for one in parameters}
    function.__signature__ = inspect.Signature(parameters)
    setattr(function, annotations.RECORD, cls)
    return function


def _nothing(**fields: Any) -> None:
    return None


def checks_fields(cls: type) -> bool:
    """Whether `cls` itself has a contract on its fields."""
    return _OWNER in vars(cls)


def check_fields(cls: Any, check: Any) -> None:
    """Have `check` called with the fields of each new instance."""
    original, earlier = cls.__init__, contract_of(cls.__init__)
    if checks_fields(cls) and earlier is not None and earlier.terms.implicit:
        original = original.__wrapped__
    names = tuple(check.__signature__.parameters)
    required = [p.name for p in check.__signature__.parameters.values() if p.default is not None]

    @functools.wraps(original)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if type(self) is not cls:  # a subclass may have a contract of its own, or be half built
            if getattr(self, _OWNER) is not cls or not all([hasattr(self, n) for n in required]):  # noqa: C419
                return
        if not tracing.compiling() and _is_being_rebuilt():
            return
        try:
            check(**{name: getattr(self, name, None) for name in names})
        except ContractError:
            frames.trim_traceback()
            raise

    __init__.__dict__[ATTRIBUTE] = contract_of(check)
    cls.__init__ = __init__
    setattr(cls, _OWNER, cls)


@tracing.machinery
def _is_being_rebuilt() -> bool:
    """`jax.tree.map` and its like rebuild a class around anything: batches, shapes, None."""
    frame = sys._getframe(1).f_back
    for _ in range(2):  # the library's frame, or that of the class's own unflatten before it
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).startswith(_TREE_LIBRARIES):
            return True
        frame = frame.f_back if "unflatten" in frame.f_code.co_name else None
    return False
