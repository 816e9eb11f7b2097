"""From the arguments of `tc.contract` and a function's annotations to a `Declaration`."""

from __future__ import annotations

import inspect
import os
from typing import Any, NamedTuple

from tensor_contracts.backends.locations import location
from tensor_contracts.backends.user_frames import is_generated
from tensor_contracts.enforce.call.parameters import MANY_KEYWORDS, MANY_POSITIONS, Parameters
from tensor_contracts.enforce.call.passed_keywords import ArgumentNames
from tensor_contracts.enforce.call.predicate_binding import bind
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.spec.annotations.signatures import Annotated
from tensor_contracts.spec.errors import SpecError, error_at
from tensor_contracts.spec.nodes import ANYTHING
from tensor_contracts.spec.predicates import Predicate, Requirements, read_require
from tensor_contracts.spec.structures import Spec, Written, any_of, as_code, node_of, written

_OURS = os.path.dirname(__file__)


class ContractArguments(NamedTuple):
    """The arguments of one `tc.contract(...)`."""

    positional: tuple[Written, ...] = ()
    named: tuple[tuple[str, Written], ...] = ()
    returns: Written = "..."
    device: str | None = None
    require: Requirements = ()
    types: bool = False
    implicit: bool = False  # put there by the import hook
    overridden: Any = None  # for an inherited contract, the function that it was written for

    @property
    def comparisons(self) -> list[str]:
        return [one for one in self.require if isinstance(one, str)]

    @property
    def predicates(self) -> list[Predicate]:
        return [one for one in self.require if isinstance(one, Predicate)]


def read_contract_arguments(
    specs: tuple[object, ...],
    named: dict[str, object],
    returns: object,
    device: object,
    require: object,
    types: object,
) -> ContractArguments:
    """Sort out the arguments of `tc.contract`. An option that is given a spec is a parameter."""
    options = {"device": device, "require": require, "types": types}
    named = {**named, **{name: value for name, value in options.items() if _is_spec(value)}}
    device, require, types = (None if name in named else value for name, value in options.items())
    requirements = read_require(require)
    if not isinstance(types, (bool, type(None))):
        raise SpecError(f"types is True or False, not {types!r}.")
    contract_arguments = ContractArguments(
        tuple(map(written, specs)),
        tuple([(name, written(spec)) for name, spec in named.items()]),
        written(returns),
        None if device is None else str(device),
        requirements,
        bool(types),
    )
    for form in (
        *contract_arguments.positional,
        *dict(contract_arguments.named).values(),
        contract_arguments.returns,
    ):
        node_of(form)
    return contract_arguments


def _is_spec(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_spec, value))
    if isinstance(value, str):
        return "[" in value.partition("{")[0]
    return isinstance(value, (Spec, dict))


def title_of(function: Any, owner: str | None = None) -> str:
    """`Net.forward (model.py:12)`. `owner` takes the place of the class that defines it."""
    inner = inspect.unwrap(function)
    name = str(getattr(function, "__qualname__", type(function).__name__))
    name = name.rpartition("<locals>.")[2]
    name = (name if owner is None else f"{owner}.{name.rpartition('.')[2]}")[:100]
    if not name.isprintable():
        name = "".join(c if c.isprintable() else " " for c in name)
    code = getattr(inner, "__code__", None)
    if code is None or code.co_filename.startswith(_OURS) or is_generated(code):
        return name
    return f"{name} ({location(code.co_filename, code.co_firstlineno)})"


def declare(
    title: str,
    parameters: Parameters,
    contract_arguments: ContractArguments,
    is_method: bool,
    annotated: Annotated,
) -> Declaration:
    """What the contract declares. A parameter with a spec and an annotation must meet both."""
    slots = parameters.slots
    names = ArgumentNames(parameters, dict(contract_arguments.named))
    forms = _explicit(title, names, contract_arguments, is_method)
    forms_given = dict(forms)
    declared = {*forms, *annotated.forms}
    if "returns" in slots and contract_arguments.returns != "..." and "returns" not in declared:
        raise SpecError(
            f"returns= is ambiguous, since {title} has a parameter of that name. "
            "Give that parameter its spec, or ..., by position or by annotation."
        )
    forms["return"] = contract_arguments.returns
    for name, form in annotated.forms.items():
        forms[name] = form if forms.get(name, "...") == "..." else ("both", forms[name], form)
    returns = forms.pop("return")
    final = {}
    for name, (_, kind, _) in slots.items():
        form = forms.get(name, "...")
        if form == "..." or node_of(form) is ANYTHING:
            continue
        if kind in (MANY_POSITIONS, MANY_KEYWORDS):
            form = _for_many(form, forms_given.get(name) == form)
        final[name] = any_of(form, "None") if parameters.defaults[name] is None else form
    if not (
        final
        or returns != "..."
        or contract_arguments.require
        or contract_arguments.types
        or contract_arguments.implicit
        or annotated.skipped
        or annotated.exempt
    ):
        raise SpecError(
            f"The contract on {title} declares nothing. Give it a spec, or annotate one."
        )
    # An annotation that was not read may be the one that binds a name.
    given = None if annotated.skipped else ()
    return Declaration(
        title,
        final,
        returns,
        device=contract_arguments.device,
        require=contract_arguments.comparisons,
        calls=[bind(one, title, names) for one in contract_arguments.predicates],
        parameters=slots,
        admit=names.admit if parameters.rest else None,
        given=given,
    )


def _for_many(form: Written, is_explicit: bool) -> Written:
    """The spec of `*args` or `**kwargs` as a whole, given the one that was written for it.

    That is the spec of each argument. A `tc.Each` may also be meant for the arguments together.
    """
    of_each = ("each", form, None)
    return any_of(of_each, form) if is_explicit and form[0] == "each" else of_each


def _explicit(
    title: str, known: ArgumentNames, contract_arguments: ContractArguments, is_method: bool
) -> dict[str, Written]:
    parameters = known.parameters
    names = [slot.name for slot in parameters.written]
    if names and (is_method or names[0] in ("self", "cls")):
        names = names[parameters.slots[names[0]].kind != MANY_POSITIONS :]
    if len(contract_arguments.positional) > len(names):
        raise SpecError(
            f"There are {len(contract_arguments.positional)} positional specs, but {title} "
            f"has only {len(names)} parameters for them. The result's spec is given as returns=."
        )
    forms = dict(zip(names, contract_arguments.positional, strict=False))
    for name, form in contract_arguments.named:
        if not known.admit(name):
            problem = f"{title} has no parameter {name!r}.{known.advice(name)}"
            raise error_at(f"{name}={as_code(form)}", 0, problem)
        if forms.get(name, "...") != "...":
            raise SpecError(f"{name} is given a spec both by position and by name.")
        forms[name] = form
    return forms
