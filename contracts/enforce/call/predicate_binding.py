"""Which arguments of a call each predicate of a contract takes, by the names of its parameters."""

from __future__ import annotations

import functools
import inspect

from tensor_contracts.enforce.call.passed_keywords import ArgumentNames
from tensor_contracts.enforce.predicate_calls import OMIT, PASS, RESULT, SKIP, PredicateCall, Take
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.predicates import Predicate, refuse_if_it_suspends


def bind(predicate: Predicate, title: str, names: ArgumentNames) -> PredicateCall:
    """Raises `SpecError` if a parameter of `predicate` can be given nothing."""
    refuse_if_it_suspends(predicate)
    takes = []
    for parameter in open_parameters(predicate):
        name, has_default = parameter.name, parameter.default is not parameter.empty
        keyword = None if parameter.kind is parameter.POSITIONAL_ONLY else name
        if name == "returns" and name not in names.parameters.slots:
            takes.append(Take(RESULT, keyword, PASS))
        elif names.admit(name):
            if_absent = OMIT if has_default else SKIP
            may_be_absent = name in names.parameters.passed_on
            takes.append(Take(name, keyword, if_absent if may_be_absent else PASS))
        elif not has_default or names.meant_by(name):
            raise SpecError(
                f"The requirement {predicate.name} takes {name!r}, but {title} has no parameter "
                f"of that name.{names.advice(name)}"
            )
    return PredicateCall(predicate, _by_position_if_possible(takes, predicate))


def _by_position_if_possible(takes: list[Take], predicate: Predicate) -> tuple[Take, ...]:
    """A plain function that gets each of its parameters needs no dict of keywords."""
    function = predicate.function
    is_plain = inspect.isfunction(function) and not vars(function)
    is_whole = (
        is_plain
        and function.__code__.co_argcount == len(takes)
        and not function.__code__.co_kwonlyargcount
    )
    if is_whole and all(take.if_none != OMIT for take in takes):
        return tuple(take._replace(keyword=None) for take in takes)
    return tuple(takes)


def open_parameters(predicate: Predicate) -> list[inspect.Parameter]:
    """The parameters that a call's arguments may be given to."""
    function, signature = predicate.function, predicate.signature()
    parameters = [] if signature is None else list(signature.parameters.values())
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    if signature is None or (parameters and not named):
        raise SpecError(
            f"The requirement {predicate.name} names no parameters, so no argument can be given "
            "to it. Call it from a function whose parameters are named as the arguments are."
        )
    fixed = function.keywords if isinstance(function, functools.partial) else ()
    return [
        one
        for one in named
        if one.name not in fixed and (one.kind != one.POSITIONAL_ONLY or one.default is one.empty)
    ]
