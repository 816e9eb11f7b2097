"""Planning and running the predicates of a fast path. They are queued with its value clauses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensor_contracts.backends import predicates
from tensor_contracts.backends.protocols.tensors import Unchecked
from tensor_contracts.backends.registry import describe
from tensor_contracts.enforce.clauses.truth import ALL_TRUE
from tensor_contracts.enforce.declaration import Declaration
from tensor_contracts.enforce.fast.plan import Name, NoFastPath, QueueValueTest
from tensor_contracts.enforce.fast.plan_builder import PlanBuilder
from tensor_contracts.enforce.fast.size_guards import SizePlanner
from tensor_contracts.enforce.match.places import Place
from tensor_contracts.enforce.predicate_calls import (
    PASS,
    Outcome,
    PredicateCall,
    handed_over,
    spelled,
)
from tensor_contracts.spec.nodes import Required


class PredicateSite:
    """One predicate in a plan. `guard_functions.screen` takes it for a `Site` and its backend.

    So it runs after the clauses that were queued before it, and only on calls that are due.
    """

    defers_by_the_matcher = True

    def __init__(self, call: PredicateCall, declaration: Declaration) -> None:
        self.call, self.backend = call, self
        self.can_be_deferred = declaration.can_be_deferred
        self._is_by_position = all(take[1:] == (None, PASS) for take in call.takes)

    def test(self, values: tuple[Any, ...], bounds: tuple[()]) -> object:
        return ALL_TRUE

    def screen(self, tests: Sequence[tuple[tuple[Any, ...], object]]) -> bool:
        """Whether the predicate surely holds. If not, its outcome is left for the matcher."""
        if handed_over.outcomes:  # by another layout, in this same call
            return False
        for values, _ in tests:
            given = (values, {}) if self._is_by_position else spelled(self.call.takes, values)
            if given is None:
                continue
            try:
                answer = predicates.call_unrecorded(self.call.predicate.function, *given)
            except Exception as error:
                return self._hand_over(Outcome(values, None, error))
            if not (answer is True or predicates.is_plainly_true(answer) or _holds(answer)):
                return self._hand_over(Outcome(values, answer))
        return True

    def _hand_over(self, outcome: Outcome) -> bool:
        handed_over.outcomes = {self.call.key(outcome.values): outcome}
        return False


def _holds(answer: Any) -> bool:
    """Whether an answer of any kind is surely true."""
    if type(answer) in (list, tuple):
        return all(one is True or _holds(one) for one in answer)
    try:
        facts = describe(answer)
        if facts is None or facts.dtype != "bool" or facts.backend.values_are(facts) != "here":
            return False
        return facts.backend.screen([(facts.value, ALL_TRUE)])
    except Unchecked:
        return False


def add_call(
    builder: PlanBuilder, declaration: Declaration, call: PredicateCall, values: tuple[Any, ...]
) -> None:
    """Plan a call of a predicate with the expressions `values`."""
    # No guard looks at an argument that has no spec, and a graph is checked whatever is due.
    builder.require_not_recording(predicates.is_tracing)
    site = builder.constants.add(PredicateSite(call, declaration), ("predicate", call))
    builder.add(QueueValueTest(site, builder.assign(values), ()))


def add_required(
    builder: PlanBuilder,
    sizes: SizePlanner,
    declaration: Declaration,
    node: Required,
    value: Name,
    place: Place,
) -> None:
    """Plan what a spec requires of `value`, whose other guards have been planned."""
    sizes.settle()
    for _, comparison in node.comparisons:
        condition = sizes.bindings.value_of(comparison, place)
        if condition is None:
            raise NoFastPath
        builder.require(sizes.expression(condition))
    for predicate in node.predicates:
        add_call(builder, declaration, PredicateCall(predicate), (value,))
