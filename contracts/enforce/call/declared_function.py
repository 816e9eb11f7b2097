"""A function with what its contract declares, which is read as soon as it can be."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tensor_contracts.backends.tracing import Sourceless
from tensor_contracts.enforce.call.overriding import Override
from tensor_contracts.enforce.call.parameters import Parameters, Slot
from tensor_contracts.enforce.call.value_schedule import Schedule
from tensor_contracts.enforce.contract_arguments import ContractArguments, declare, title_of
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.report.unchecked import warn_unchecked
from tensor_contracts.spec.annotations import signatures
from tensor_contracts.spec.errors import SpecError


class DeclaredFunction(Sourceless):  # type: ignore[misc]
    """The user's `function`, and the `declaration` that its calls are checked against.

    The declaration is made at once, so that a wrong spec raises where it is written. If an
    annotation names something that is not defined yet, it is made at the first call instead.

    A call runs `body`: the function itself or, with `types=True`, the function with beartype's
    checks around it. An inherited contract is read from the function that was overridden.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: ContractArguments,
        is_method: bool,
        owner: str | None = None,
    ) -> None:
        self.function = self.body = function
        self.arguments, self.is_method = arguments, is_method
        self.parameters, self.title = Parameters(function), title_of(function, owner)
        self._written_for, self._override = self.parameters, None
        if arguments.overridden is not None:
            self._written_for = Parameters(arguments.overridden)
            self._override = Override(self._written_for, self.parameters)
        # The functions of the declaration's predicates, where Dynamo has a path to them.
        self.predicates: tuple[Callable[..., Any], ...] = ()
        self.form = _form_of(function)
        self.suspends = self.form != "function"
        self.schedule = Schedule()
        self._declaration: Declaration | None = None
        self._declare_early()

    @property
    def declaration(self) -> Declaration:
        return self._declaration or self._declare_late()

    @functools.cached_property
    def needed(self) -> tuple[Slot, ...]:
        """The parameters that the contract checks or reads."""
        declaration, aliases = self.declaration, self.parameters.aliases
        calls = (*declaration.before_the_body, *declaration.after_the_body)
        names = {*declaration.nodes, *(take.source for call in calls for take in call.takes)}
        names |= {aliases.get(read.root, read.root) for read in declaration.reads}
        return tuple(slot for slot in self.parameters.slots.values() if slot.name in names)

    def needed_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The values of the `needed` parameters in one call, by name."""
        arguments = {slot.name: self.parameters.pick(slot, args, kwargs) for slot in self.needed}
        for alias, name in self.parameters.aliases.items():
            arguments[alias] = arguments[name]
        return arguments

    def _declare_early(self) -> None:
        """Raise for whatever is wrong already, and keep the declaration if it is complete."""
        annotated = signatures.NO_ANNOTATIONS
        if signatures.has_annotations(self._written_for.function):
            annotated = signatures.read(*self._source)
        declaration = self._declare(annotated)
        if not annotated.skipped:
            self._keep(declaration)
        elif self._has_specs() and not self._unread(annotated):
            self._declare(annotated._replace(skipped={}))

    def _declare_late(self) -> Declaration:
        """Read the annotations again, and warn of those that still cannot be read."""
        try:
            annotated = signatures.read(*self._source)
            declaration, unread = self._declare(annotated), self._unread(annotated)
            quiet = self._only_noted() if unread else set()
        except SpecError as error:
            if not self.arguments.implicit:  # the import hook must not break a package that works
                raise
            declaration = self._declare(signatures.NO_ANNOTATIONS)
            unread = {"the function": str(error).splitlines()[0].rstrip(".")}
            quiet = set()
        self._keep(declaration)
        notes = {name: f"the annotation of {name}: {why}" for name, why in unread.items()}
        declaration.unchecked += [notes.pop(name) for name in unread if name in quiet]
        warn_unchecked(declaration, declaration.title, list(notes.items()))
        return declaration

    def _declare(self, annotated: signatures.Annotated) -> Declaration:
        declared = declare(self.title, self._written_for, self.arguments, self.is_method, annotated)
        if self._override is None:
            return declared
        return self._override.declaration(declared, self.arguments)

    @property
    def _source(self) -> tuple[Callable[..., Any], inspect.Signature]:
        """Where the annotations are."""
        return self._written_for.function, self._written_for.signature

    def _keep(self, declaration: Declaration) -> None:
        if self.arguments.types:
            from tensor_contracts.enforce.call import type_checks

            declared = list(declaration.nodes)
            if declaration.returns_form != "...":
                declared.append("return")
            signature = self.parameters.signature
            self.body = type_checks.guard(self.function, signature, declared, declaration.title)
        self.predicates = tuple(one.function for one in declaration.predicates)
        self._declaration = declaration
        if self._override is not None:
            warn_unchecked(declaration, self.title, list(self._override.unchecked.items()))

    def _has_specs(self) -> bool:
        arguments = self.arguments
        return bool(arguments.positional or arguments.named or arguments.returns != "...")

    def _unread(self, annotated: signatures.Annotated) -> dict[str, str]:
        """The annotations that were not read, and that may hold something to check."""
        if self.arguments.types or not annotated.skipped:
            return annotated.skipped
        quiet = self._has_specs() or self.arguments.implicit
        return signatures.worth_reporting(*self._source, quiet)

    def _only_noted(self) -> set[str]:
        """The unread annotations that pytest's summary lists, but that give no warning."""
        if self.arguments.implicit or signatures.hook_checks_types(self.function):
            return signatures.only_noted(*self._source)
        return set()


def _form_of(function: Callable[..., Any]) -> str:
    if inspect.iscoroutinefunction(function):
        return "coroutine"
    if inspect.isasyncgenfunction(function):
        return "async generator"
    return "generator" if inspect.isgeneratorfunction(function) else "function"
