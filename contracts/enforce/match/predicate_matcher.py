"""Calling the predicates of a match once all else has passed, and judging their answers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensor_contracts.backends import predicates, tracing
from tensor_contracts.backends.device_errors import is_device_error
from tensor_contracts.backends.protocols.tensors import Facts, Unchecked
from tensor_contracts.backends.registry import describe
from tensor_contracts.backends.unknown import Unknown
from tensor_contracts.enforce.clauses.bad_values import BadValues
from tensor_contracts.enforce.clauses.clause import ValueClause
from tensor_contracts.enforce.clauses.truth import ALL_TRUE, Truth
from tensor_contracts.enforce.match import container_access
from tensor_contracts.enforce.match.match_state import MAX_VIOLATIONS, Mark, OpenClause, Skipped
from tensor_contracts.enforce.match.places import Place, Seen, show_value
from tensor_contracts.enforce.match.tensor_matcher import TensorMatcher
from tensor_contracts.enforce.predicate_calls import RESULT, Outcome, PredicateCall, handed_over
from tensor_contracts.spec.errors import SpecError
from tensor_contracts.spec.nodes import Required

_SEVERAL = Place("require")  # where a predicate of several arguments fails
_NEEDS_ELEMENTS = (
    "it needs the elements of a tensor that is being traced. Write it with the framework's "
    "operations, and return the tensor of truth values"
)


class Waiting(NamedTuple):
    """A predicate that is yet to be called, with each value that it takes and where that is."""

    call: PredicateCall
    places: tuple[Place, ...]
    values: tuple[Any, ...]

    def row(self, facts: Facts | None = None) -> Seen:
        """The row of a report for an answer with these facts. It stands for no argument."""
        node = Required((), (self.call.predicate,))
        place = self.places[0] if len(self.places) == 1 else _SEVERAL
        return Seen(Place(RESULT) if self.call.takes_the_result else place, node, node, None, facts)

    def skipped(self, why: str) -> Skipped:
        row = self.row()
        return Skipped(what_is_unchecked(row), row, why)


class PredicateMatcher(TensorMatcher):
    """Holds values to what `require=` asks of them.

    `run` calls the predicates at its end. In a graph they may have to stay in `waiting`: behind the
    checks of sizes that only the graph can make, or for Dynamo to trace.
    """

    waiting: list[Waiting]
    title: Callable[[], str] | None = None  # of the contract, if not that of its declaration
    has_failed = False  # earlier in this call, in the mode "warn"
    _outcomes: dict[Hashable, Outcome] | None = None

    def require_of_value(self, node: Required, value: Any, place: Place) -> None:
        """Note what a spec requires of the value at `place`."""
        if value is not None:
            seen = Seen(place, node, node, None, None)
            self.requirements += [(text, one, seen) for text, one in node.comparisons]
            for predicate in node.predicates:
                self._queue(Waiting(PredicateCall(predicate), (place,), (value,)))

    def require_of_call(self, calls: Sequence[PredicateCall], values: Mapping[str, Any]) -> None:
        """Note predicates of the contract, for the next `run`. `values` has all that they take."""
        for call in calls:
            names = [take.source for take in call.takes]
            self._queue(Waiting(call, tuple(map(Place, names)), tuple(map(values.get, names))))

    def _queue(self, one: Waiting) -> None:
        if self.values_now or (self.values_later and predicates.is_tracing()):
            self.waiting.append(one)

    def waiting_since(self, mark: Mark) -> list[Waiting]:
        return self.waiting[mark.lengths[-1] :]

    def settle_predicates(self, mark: Mark | None = None) -> None:
        """Call those that wait, unless a graph must come first. After a violation, drop them.

        With a `mark`, only those of the alternative that has been on trial since then.
        """
        since, first_open = (0, 0) if mark is None else (mark.lengths[-1], mark.lengths[2])
        if self.violations or self.has_failed:
            del self.waiting[since:]
        elif tracing.outbox.checks is None and not self.open[first_open:]:
            self.call_predicates({}, since)
        if mark is None:
            self.forget_outcomes()

    def forget_outcomes(self) -> None:
        """The values may change before the next `run`, so no answer holds beyond this one."""
        self._outcomes = handed_over.outcomes = None

    def call_predicates(self, stand_ins: Mapping[str, Any], since: int = 0) -> None:
        """Call those that wait. `stand_ins` has arguments to use in place of the originals."""
        waiting, self.waiting[since:] = self.waiting[since:], []
        if self._outcomes is None:
            self._outcomes, handed_over.outcomes = handed_over.outcomes or {}, None
        for one in waiting:
            if len(self.violations) >= MAX_VIOLATIONS:
                break
            values = [
                value_at(stand_ins[place.root], place.trail) if place.root in stand_ins else value
                for place, value in zip(one.places, one.values, strict=True)
            ]
            key = one.call.key(values)
            if key not in self._outcomes:
                self._outcomes[key] = one.call.run(values)
            if self._outcomes[key].error is None:
                self.judge_answer(one, self._outcomes[key].answer)
            elif self._is_its_own_fault(one, self._outcomes[key].error):
                raise self._noted(one, self._outcomes.pop(key).error)

    def _is_its_own_fault(self, one: Waiting, error: Any) -> bool:
        """False if the predicate raised for want of elements, or after another has failed."""
        if is_device_error(error):
            return True
        roots = {place.root for place in one.places}
        try:
            found = [describe(value) for value in one.values]
        except Unchecked as why:
            self.skipped.append(one.skipped(str(why)))
            return False
        found += [row.facts for row in self.seen if row.place.root in roots]
        if self.violations or any(map(_is_a_placeholder, filter(None, found))):
            return False
        if predicates.needs_elements(error):
            self.skipped.append(one.skipped(_NEEDS_ELEMENTS))
            return False
        return True

    def _noted(self, one: Waiting, error: Any) -> Exception:
        note = f"Raised by {self._naming(one)}."
        if isinstance(error, StopIteration):  # which would end the caller's loop in silence
            error, cause = RuntimeError("A requirement raised StopIteration."), error
            error.__cause__ = cause
        predicates.add_origin(error, note)
        return error  # type: ignore[no-any-return]

    def _naming(self, one: Waiting) -> str:
        title = self.declaration.title if self.title is None else self.title()
        return f"the requirement {one.call.predicate.name}" + (
            f" of the contract in {title}" if title else ""
        )

    def judge_answer(self, one: Waiting, answer: Any) -> None:
        """Hold what a predicate returned to be true throughout."""
        before = len(self.violations)
        for item, truth in _truths_in(answer, ()):
            try:
                self._judge_truth(one, Truth(one.call.predicate.name, item), truth)
            except Unchecked as why:
                self.skipped.append(one.skipped(str(why)))
            if len(self.violations) > before:
                break

    def _judge_truth(self, one: Waiting, clause: Truth, truth: Any) -> None:
        facts = describe(truth)
        if facts is None or facts.dtype != "bool":
            advice = " Does it lack a return?" if truth is None else ""
            raise SpecError(
                f"{show_value(truth, facts)} is no truth value, yet it is the answer of "
                f"{self._naming(one)}. Return a bool, or a tensor of bools.{advice}"
            )
        seen, where = one.row(facts), facts.backend.values_are(facts)
        before = len(self.violations), len(self.open)
        if where == "later":
            self._leave_truth_to_graph(seen, facts, clause)
        elif where == "here" and not self.postpone(seen, clause, (), ALL_TRUE):
            if not facts.backend.screen([(facts.value, ALL_TRUE)]):
                self._explain_values(seen, clause, clause.name, ALL_TRUE)
        if before != (len(self.violations), len(self.open)):
            self.seen.append(seen)

    def _leave_truth_to_graph(self, seen: Seen, facts: Facts, clause: Truth) -> None:
        message = (f"{_breaking(seen, clause)}.",)
        if facts.framework == "python":  # a comparison of symbolic sizes
            condition = facts.backend.size_of(facts.value)
            return self.demand(condition, "require", seen, message, actual="False")
        rank = None if facts.shape is None else len(facts.shape)
        holds = Unknown(facts.backend, "holds", facts.value, ALL_TRUE)
        open_clause = OpenClause(clause, (), "bool", rank, (clause.name,))
        self.demand(holds, "require", seen, message, clause=open_clause)

    def add_bad_values(
        self, seen: Seen, clause: ValueClause, wanted: str, found: BadValues
    ) -> None:
        if not isinstance(clause, Truth):
            return super().add_bad_values(seen, clause, wanted, found)
        self.add_false_answer(seen, clause, clause.explain(found))

    def add_false_answer(self, seen: Seen, clause: Truth, actual: str) -> None:
        sentence = f"{_breaking(seen, clause)}: it gives {actual}."
        self.add_violation("require", seen, sentence, clause.name, actual)


def what_is_unchecked(row: Seen) -> str:
    """For the row of a predicate, the words that come before its place in a warning."""
    assert isinstance(row.node, Required)
    return f"'{row.node.predicates[0].name}' {'in' if row.place == _SEVERAL else 'on'}"


def value_at(root: Any, trail: Sequence[tuple[str, Any]]) -> Any:
    """The part of `root` that the matcher reached by `trail`. Dynamo traces this."""
    for kind, key in trail:
        if kind == "attribute":
            root = getattr(root, key)
        elif isinstance(root, (Mapping, Sequence)):
            root = root[key]
        else:
            root = dict(container_access.entries(root))[key]
    return root


def _breaking(seen: Seen, clause: Truth) -> str:
    who = "The call" if seen.place == _SEVERAL else seen.place
    return f"{who} breaks the requirement {clause.name}"


def _truths_in(answer: Any, item: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if type(answer) in (list, tuple):
        for index, part in enumerate(answer):
            yield from _truths_in(part, (*item, index))
    elif answer is not True:
        yield item, answer


def _is_a_placeholder(facts: Facts) -> bool:
    try:
        return facts.backend.values_are(facts) == "absent"
    except Unchecked:
        return False
