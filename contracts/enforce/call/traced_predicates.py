"""The predicates of a call that Dynamo traces.

The matcher runs outside the trace, so it cannot call them. It says which are due, and on what.
Traced code calls them, which puts their operations into the graph, and hands back the answers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensor_contracts.backends import registry
from tensor_contracts.enforce.call.verdict import Verdict
from tensor_contracts.enforce.match.predicate_matcher import value_at
from tensor_contracts.enforce.predicate_calls import spelled
from tensor_contracts.spec.predicates import Predicate, predicates_in, with_predicates
from tensor_contracts.spec.structures import Written

_tracer = registry.tracer()


def answer(
    verdict: Verdict, functions: Sequence[Callable[..., Any]], values: dict[str, Any], last: bool
) -> None:
    """Call what `verdict` waits for. `functions` are those of its declaration's predicates."""
    answers = []
    for number, takes, places in _tracer.at_trace_time(_due, verdict):
        given = spelled(takes, [value_at(values[root], trail) for root, trail in places])
        answers.append(True if given is None else functions[number](*given[0], **given[1]))
    _tracer.at_trace_time(_judge, verdict, answers, last)


def take_functions(form: Written) -> tuple[list[Callable[..., Any]], Written]:
    """The functions of the predicates in `form`, and a form like it that can leave the trace."""
    predicates = predicates_in(form)
    if not predicates:
        return [], form
    outside = [
        _tracer.at_trace_time(_outside, one, number, getattr(one.function, "__name__", "partial"))
        for number, one in enumerate(predicates)
    ]
    return [one.function for one in predicates], with_predicates(form, outside)


# The rest runs as ordinary Python.


def _outside(predicate: Predicate, number: int, name: str) -> Predicate:
    """One that was made in compiled code has its attributes only in the trace."""
    return predicate if vars(predicate) else _stand_in(number, name)


@functools.lru_cache(maxsize=256)
def _stand_in(number: int, name: str) -> Predicate:
    predicate = Predicate(lambda value: True)  # which only the trace's own is called for
    predicate.name = name
    return predicate


def _due(verdict: Verdict) -> list[tuple[Any, ...]]:
    return [
        (
            verdict.declaration.predicates.index(one.call.predicate),
            one.call.takes,
            [(place.root, place.trail) for place in one.places],
        )
        for one in verdict.unanswered
    ]


def _judge(verdict: Verdict, answers: tuple[Any, ...], last: bool) -> None:
    verdict.judge_answers(answers)
    if last:
        verdict.announce()
