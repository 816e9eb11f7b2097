"""The predicates of a call that Dynamo traces.

The matcher runs outside the trace, so it cannot call them. It says which are due, and on what.
Traced code calls them, which puts their operations into the graph, and hands back the answers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensor_contracts.backends import registry
from tensor_contracts.enforce.call.verdict import Verdict
from tensor_contracts.enforce.match.predicate_matcher import value_at
from tensor_contracts.enforce.predicate_calls import spelled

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


# The rest runs as ordinary Python.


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
