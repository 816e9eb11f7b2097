"""The decorator that the import hook puts on each annotated definition."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types as _types
import typing
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends import tracing
from tensor_contracts.enforce.contract_arguments import ContractArguments, title_of
from tensor_contracts.enforce.report.unchecked import warn_not_checked
from tensor_contracts.enforce.targets import classes, init_arguments
from tensor_contracts.enforce.wrapper import wrap
from tensor_contracts.spec.annotations.postponed import Scope, globals_of
from tensor_contracts.spec.annotations.signatures import has_checks
from tensor_contracts.spec.annotations.translation import IN_CALLABLE, Translator
from tensor_contracts.spec.errors import SpecError

_READ_ANNOTATIONS = ("tensor_contracts.enforce.decorator", "tensor_contracts.data.dataset")

unchecked: dict[str, None] = {}
"""Each module or function that a hook could give no contract, with the reason."""


def note(where: str, why: str) -> None:
    """Keep for pytest's summary that the annotations of `where` are not checked."""
    unchecked[f"{where}: the annotations: {why.splitlines()[0].rstrip('.')}"] = None


def warn(where: str, why: str) -> None:
    """As `note`, with a warning as well."""
    note(where, why)
    warn_not_checked(where, [f"the annotations: {why}"])


class _Decorator:
    """What a module under the hook knows as `__tensor_contracts__`."""

    def __init__(self, types: bool) -> None:
        self.types = types
        self._contract_arguments = ContractArguments(types=types, implicit=True)

    @tracing.machinery
    def __call__(
        self, module: str, title: str, hints: tuple[str, ...], *above: Any
    ) -> Callable[[Any], Any]:
        """The decorator for one definition. `above` are those that it has already."""
        if tracing.compiling():  # Dynamo cannot trace the making of a contract
            _leave(module, title, hints, self.types, "it is defined inside compiled code.")
            return _unchanged
        if any(map(_decides_for_itself, above)):
            return _unchanged
        if any(_home_of(one).partition(".")[0] in tracing.SOURCE_COMPILERS for one in above):
            _leave(
                module, title, hints, self.types, "its compiler takes it only as it was written."
            )
            return _unchanged
        return self._apply

    @tracing.machinery
    def _apply(self, target: Any) -> Any:
        try:
            if isinstance(target, _types.FunctionType):
                wanted = has_checks(target, self.types)
                return wrap(target, self._contract_arguments) if wanted else target
            if isinstance(target, type) and dataclasses.is_dataclass(target):
                self._on_dataclass(target)
        except SpecError as error:
            warn(title_of(target), str(error))
        return target

    def _on_dataclass(self, cls: type) -> None:
        is_new = "__dataclass_fields__" in vars(cls) or "__init__" in vars(cls)
        if is_new and not classes.checks_fields(cls):
            init_arguments.check(cls, self.types)
            fields = classes.fields_as_function(cls)
            if has_checks(fields, self.types):
                classes.check_fields(cls, wrap(fields, self._contract_arguments))


@tracing.machinery
def _unchanged(target: Any) -> Any:
    return target


def _home_of(decorator: Any) -> str:
    if isinstance(decorator, functools.partial):  # as tc.contract(...) gives
        decorator = decorator.func
    return str(getattr(decorator, "__module__", ""))


def _decides_for_itself(decorator: Any) -> bool:
    """Whether the hook must leave alone a definition that has this decorator.

    `tc.contract` and `tc.dataset` read the annotations themselves; the other two forbid that.
    """
    if decorator is typing.overload or decorator is typing.no_type_check:
        return True
    return _home_of(decorator) in _READ_ANNOTATIONS


def _leave(module: str, title: str, hints: tuple[str, ...], types: bool, why: str) -> bool:
    """Warn if these annotations hold a spec that a contract would check. Other types get a note."""
    translator = Translator(frozenset(), frozenset(), guess=True)
    with contextlib.suppress(SpecError):
        found = [translator.read(hint, Scope(globals_of(module)), False) for hint in hints]
        lost = {one for _, problems in found for one in problems if one.evident} - {IN_CALLABLE}
        if not (lost or any(form for form, _ in found)):
            if hints and types:
                note(title, why)
            return False
    warn(title, why)
    return True


_leave._dynamo_marked_constant = True  # type: ignore[attr-defined]

without_types, with_types = _Decorator(False), _Decorator(True)
